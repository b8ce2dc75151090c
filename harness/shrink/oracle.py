"""Whether a case shows the bug: by the journal where it can tell, and else by running it."""

from collections import defaultdict
from collections.abc import Callable

from harness import cache
from harness.search.belief import chance_of_missing
from harness.search.evidence import TRIES
from harness.search.strategy import Outcome, Strategy
from harness.search.trial import Result, Trial
from harness.search.trials import Prepare, Trials
from harness.shrink.steps import Step
from harness.text import progress, shorten

_RUNS_FOR_A_RATE = 4


class Stopped(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Oracle:
    """It meets the journal's trials in their order, so a resumed search takes the same way."""

    def __init__(self, trials: Trials, prepare: Callable[[str, Step], Prepare]) -> None:
        self._trials, self._prepare = trials, prepare
        self._met: dict[str, list[Trial]] = defaultdict(list)

    def trials_of(self, step: Step) -> list[Trial]:
        return self._met[cache.digest(step.keys)]

    @property
    def record(self) -> tuple[int, int]:
        """Hits and misses, of the cases that are known to have the bug."""
        known = [own for own in self._met.values() if _has_shown(own)]
        # A step is given up after a miss or two, so its first hit would make any bug look steady.
        fair = (own[1:] if n and _has_shown(own[:1]) else own for n, own in enumerate(known))
        results = [trial.result for own in fair for trial in own]
        return results.count(Result.REPRODUCED), results.count(Result.CLEAN)

    def shows_at_all(self, step: Step, confidence: float, min_rate: float) -> bool:
        runs = Strategy(confidence, min_rate).runs_to_give_up
        return self._shows(step, lambda clean: clean >= runs, may_learn=True)

    def shows(self, step: Step, confidence: float) -> bool:
        def is_enough(clean: int) -> bool:
            return clean > 0 and chance_of_missing(clean, *self.record) <= 1 - confidence

        return self._shows(step, is_enough, may_learn=False)

    def measure_rate(self, step: Step) -> None:
        """By running a case again that is known to have the bug."""
        for _ in range(_RUNS_FOR_A_RATE - sum(self.record)):
            self._meet_next(step, may_learn=False)

    def _shows(self, step: Step, is_enough: Callable[[int], bool], may_learn: bool) -> bool:
        own = self.trials_of(step)
        while not _has_shown(own):
            results = [trial.result for trial in own]
            is_refused = any(t.result is Result.UNTESTABLE and not t.has_run for t in own)
            is_hopeless = may_learn and results.count(Result.UNTESTABLE) >= TRIES
            if is_refused or is_hopeless or results.count(Result.ERROR) >= TRIES:
                return False
            if is_enough(sum(trial.is_run for trial in own)):
                return False
            self._meet_next(step, may_learn)
        return True

    def _meet_next(self, step: Step, may_learn: bool) -> None:
        name, own = cache.digest(step.keys), self.trials_of(step)
        unmet = [trial for trial in self._trials.so_far if trial.candidate == name][len(own) :]
        own.append(unmet[0] if unmet else self._run(name, step, may_learn))

    def _run(self, name: str, step: Step, may_learn: bool) -> Trial:
        if outcome := self._trials.reason_to_stop():
            raise Stopped(outcome)
        progress(f"Run {len(self._trials.runs) + 1}: {shorten(step.label, 300)}")
        trial = self._trials.carry_out(name, may_learn, self._prepare(name, step))
        words = {Result.REPRODUCED: "shows the bug", Result.CLEAN: trial.reason or "passes"}
        progress(f"  {shorten(words.get(trial.result, trial.reason), 300)}")
        return trial


def _has_shown(trials: list[Trial]) -> bool:
    return any(trial.result is Result.REPRODUCED for trial in trials)
