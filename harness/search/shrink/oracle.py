"""Whether a step shows the bug, and how many runs it takes to say so."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from harness.search.belief import TRIES, chance_of_missing
from harness.search.shrink.evidence import StepEvidence
from harness.search.shrink.steps import ShrinkStep
from harness.search.strategy import Costs, Strategy
from harness.search.trial import Trial, TrialResult
from harness.search.trials import Trials

_SERVERS_FOR_A_RATE = 4
# A long step that is wrongly given up only costs runs, since the short ones are tried again.
_SURE_ENOUGH_TO_GO_ON = 0.8
_TOO_UNLIKELY = 0.01


class NeedsUsedServer(Exception):
    """Raised when a step that showed the bug in a later load does not on fresh servers."""


class Question(NamedTuple):
    """A step that has to be run once more."""

    step: ShrinkStep
    confidence: float | None = None  # with which to rule the bug out, unless it is expected
    is_need: bool = False  # the answer is part of the result


class Oracle:
    """Says whether a case shows the bug, from the journal where it can and else by a launch.

    It reads the journal's trials in their order, so a resumed search takes the same path. If
    `launch` returns None, the step is supposed to be clean.
    """

    def __init__(
        self,
        trials: Trials,
        launch: Callable[[Question], Trial | None],
        confidence: float,
        min_rate: float,
    ) -> None:
        self.evidence = StepEvidence()
        self.asked: dict[str, ShrinkStep] = {}
        self._trials, self._launch = trials, launch
        self._confidence, self._min_rate = confidence, min_rate
        self._launches: Counter[str] = Counter()
        self._tries_to_prove = 0

    @property
    def costs(self) -> Costs | None:
        """What a launch and a load take, if servers are to be kept."""
        costs = self._trials.costs_after([x for x in self.evidence.launches if x.is_run])
        return costs if costs and self.evidence.may_be_proven else None

    @property
    def is_time_to_confirm(self) -> bool:
        """Whether a fresh server should show the bug at once, and is needed for the rate anyway."""
        hits, misses = self.evidence.record
        return not misses and hits < _SERVERS_FOR_A_RATE - 1  # one is left for the result

    def shows_at_all(self, step: ShrinkStep) -> bool:
        """Returns whether the first case shows the bug, whose rate is not known yet."""
        runs = Strategy(self._confidence, self._min_rate).runs_to_give_up
        return self._shows(Question(step), lambda clean: len(clean) >= runs)

    def shows(self, step: ShrinkStep, is_need: bool) -> bool:
        """Returns whether a step shows the bug, after as many runs as its rate calls for."""
        confidence = self._confidence if is_need else _SURE_ENOUGH_TO_GO_ON

        def is_enough(clean: list[int]) -> bool:
            return bool(clean) and chance_of_missing(clean, self.evidence.shown()) <= 1 - confidence

        return self._shows(Question(step, confidence, is_need), is_enough)

    def confirm(self, step: ShrinkStep) -> None:
        """Runs a step that has shown the bug, until it does in the first load of a server.

        If it will not, an earlier load was to blame, and later loads count no more.
        """
        evidence, name = self.evidence, step.name
        while not evidence.proof_of(name):
            fresh = evidence.first_loads(name)
            clean = [1 for trial in fresh if trial.is_run]
            is_unlikely = chance_of_missing(clean, evidence.shown(without=name)) <= _TOO_UNLIKELY
            if is_unlikely or _cannot_be_run(fresh):
                evidence.trusts_later_loads = False
                raise NeedsUsedServer
            if not self._next_launch(Question(step)):
                return

    def measure_rate(self, step: ShrinkStep) -> None:
        """Runs a case that has the bug again, to learn how often it shows, and in which loads."""
        for _ in range(_SERVERS_FOR_A_RATE - len(self.evidence.shown())):
            self._next_launch(Question(step))
        while self._tries_to_prove < TRIES and self._would_proof_pay():
            self._tries_to_prove += 1
            self._next_launch(Question(step))

    def _would_proof_pay(self) -> bool:
        """Returns whether needs take several runs, which could be later loads if those counted."""
        costs, is_flaky = self.costs, self.evidence.record[1] > 0
        return bool(
            costs and costs.load < costs.launch and is_flaky and not self.evidence.is_proven
        )

    def _shows(self, question: Question, is_enough: Callable[[list[int]], bool]) -> bool:
        evidence, name = self.evidence, question.step.name
        self.asked[name] = question.step
        while not evidence.has_shown(name):
            own = evidence.trials_of(name)
            untestable = sum(trial.result is TrialResult.UNTESTABLE for trial in own)
            if _cannot_be_run(own) or (question.confidence is None and untestable >= TRIES):
                return False
            if is_enough(evidence.clean_loads(name, question.is_need)):
                return False
            if not self._next_launch(question):
                return False
        return True

    def _next_launch(self, question: Question) -> bool:
        """Takes the next launch that begins with the step from the journal, or else makes it."""
        name = question.step.name
        unseen = [x for x in self._trials.so_far if x.candidate == name][self._launches[name] :]
        if launch := unseen[0] if unseen else self._launch(question):
            self._launches[name] += 1
            self.evidence.add(launch)
        return launch is not None


def _cannot_be_run(trials: list[Trial]) -> bool:
    is_refused = any(t.result is TrialResult.UNTESTABLE and not t.has_run for t in trials)
    return is_refused or sum(trial.result is TrialResult.ERROR for trial in trials) >= TRIES
