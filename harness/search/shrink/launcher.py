"""A shrink's launches, each with the further loads that its server gets while it is healthy."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Protocol

from harness.core.kinds import Kind
from harness.core.text import counted, progress, shorten
from harness.scenario.load import KEYS_BY_PATTERN, Load
from harness.search.belief import MOST_LOADS, chance_of_missing
from harness.search.shrink.cases import StepCases
from harness.search.shrink.evidence import is_ambiguous
from harness.search.shrink.oracle import Oracle, Question
from harness.search.shrink.reduction import Reduction
from harness.search.shrink.steps import ShrinkStep
from harness.search.strategy import Costs, SearchOutcome
from harness.search.subjects import BugFilter
from harness.search.trial import Trial, TrialResult, count_runs
from harness.search.trials import Prepare, Trials

_REPEATS = (1, 2, 3, 4, 6, 8, 11, 15, 21, MOST_LOADS)
# A server's further loads take at most as long as so many launches. More would save little.
_LONGEST_STAY = 5


class Stopped(Exception):
    """Raised when the budget is spent or the machine keeps failing."""

    def __init__(self, outcome: SearchOutcome) -> None:
        self.outcome = outcome


class _ServerIsFull(Exception):
    """Ends a look ahead."""


class PrepareSteps(Protocol):
    """Prepares the launch of `step`, whose server goes on with the loads of `further`."""

    def __call__(self, name: str, step: ShrinkStep, /, *further: ShrinkStep) -> Prepare: ...


class Launcher:
    """Holds a search, and makes the launches that it asks for."""

    def __init__(
        self,
        start: ShrinkStep,
        cases: StepCases,
        trials: Trials,
        prepare: PrepareSteps,
        confidence: float,
        min_rate: float,
    ) -> None:
        self._start, self._cases, self._trials, self._prepare = start, cases, trials, prepare
        self._confidence, self._min_rate = confidence, min_rate
        self.oracle, self.reduction = self._search(self._launch)

    def _search(self, launch: Callable[[Question], Trial | None]) -> tuple[Oracle, Reduction]:
        oracle = Oracle(self._trials, launch, self._confidence, self._min_rate)
        return oracle, Reduction(self._start, oracle, self._cases)

    def _launch(self, question: Question) -> Trial:
        trials, step = self._trials, question.step
        if outcome := trials.reason_to_stop():
            raise Stopped(outcome)
        run, further = count_runs(trials.so_far) + 1, self._further_loads(question)
        progress(f"Run {run}: {shorten(step.label, 300)}")
        prepare = self._prepare(step.name, step, *further)

        def prepare_all() -> Callable[[BugFilter], Trial]:
            launch = prepare()
            return lambda bug_filter: _with_followers(launch(bug_filter), further)

        may_learn = not self.oracle.evidence.has_shown(self._start.name)
        trial = trials.carry_out(step.name, may_learn, prepare_all)
        _report(trial, run, [step, *further][: trial.loads])
        return trial

    def _further_loads(self, question: Question) -> list[ShrinkStep]:
        """Returns the steps whose loads the server gets after its first, while all are clean."""
        evidence, first, smallest = self.oracle.evidence, question.step, self.reduction.smallest
        costs = self.oracle.costs if evidence.has_shown(self._start.name) else None
        if not (costs and self._cases.can_follow(first, first)) or self._was_in_vain(first):
            return []
        steps = [first] * self._repeats(question, costs)
        if self._cases.can_follow(first, smallest) and question.confidence:
            if evidence.is_proven:
                steps += self._look_ahead(first, costs, MOST_LOADS - len(steps))
            steps += [self.reduction.again()] * self._loads_of_smallest(question, costs)
        return self._within_budget(steps, costs)[1:]

    def _loads_of_smallest(self, question: Question, costs: Costs) -> int:
        """Returns how often a server that is still clean gets the load that has the bug."""
        evidence, bug = self.oracle.evidence, self._trials.bug
        is_flaky = evidence.record[1] > 0
        if not evidence.is_proven:  # it tells whether a later load can show the bug
            return self._repeats(Question(self.reduction.smallest), costs) if is_flaky else 1
        # If the bug only looks steady, all needs on one server are wrong together. A hang is dear.
        is_hang = bool(bug and bug.summary.startswith(Kind.HANG))
        return int(question.is_need and not (is_flaky or is_hang))

    def _was_in_vain(self, step: ShrinkStep) -> bool:
        """Returns whether a launch of the step told nothing, maybe because of further loads."""
        own = (x for x in self.oracle.evidence.launches if x.candidate == step.name)
        return any(x.result is TrialResult.ERROR or is_ambiguous(x) for x in own)

    def _look_ahead(self, first: ShrinkStep, costs: Costs, room: int) -> list[ShrinkStep]:
        """Replays the search, and returns the steps that follow `first` if all are clean."""
        steps: list[ShrinkStep] = []

        def suppose_clean(question: Question) -> None:
            if question.confidence and question.step.name not in {x.name for x in (first, *steps)}:
                if len(steps) >= room or not self._cases.can_follow(first, question.step):
                    raise _ServerIsFull
                steps.extend([question.step] * self._repeats(question, costs))

        oracle, reduction = self._search(suppose_clean)
        with suppress(_ServerIsFull):
            oracle.shows_at_all(self._start)
            reduction.run()
        return steps

    def _repeats(self, question: Question, costs: Costs) -> int:
        """Returns the number of loads for each server that answers the question soonest."""
        evidence, trials = self.oracle.evidence, self._trials
        seconds = self._seconds_of(question.step)
        if seconds is None or (question.is_need and not evidence.is_proven):
            return 1
        own = Costs(costs.launch, max(seconds, 1e-3))
        most = own.most_loads(trials.runs_left, trials.seconds_left)
        if question.confidence is None:  # the bug is expected, and ends them
            return max(1, min(most, round(own.launch / own.load)))
        clean, shown = evidence.clean_loads(question.step.name, question.is_need), evidence.shown()
        best, least = 1, math.inf
        for loads in (loads for loads in _REPEATS if loads <= most):
            servers, each = 1, own.launch + loads * own.load
            while servers * each < least:
                if chance_of_missing(clean + [loads] * servers, shown) <= 1 - question.confidence:
                    best, least = loads, servers * each
                servers += 1
        return best

    def _seconds_of(self, step: ShrinkStep) -> float | None:
        """Returns how long the step's load took, or else the nearest larger one that has ended."""
        load, measured = self._cases.scenario(step).load, self.oracle.evidence.load_seconds
        ended = [
            (one, measured[name]) for name, one in self.oracle.asked.items() if name in measured
        ]
        for like in (step, *reversed(self.reduction.path)):
            times = [took for one, took in ended if one.keys["load"] == like.keys["load"]]
            # Fewer requests at a time are a smaller load, and can take far longer.
            if times and _fewest_at_once(load) >= _fewest_at_once(self._cases.scenario(like).load):
                return times[-1]
        return None

    def _within_budget(self, steps: list[ShrinkStep], costs: Costs) -> list[ShrinkStep]:
        """Cuts a server's loads off where they would take too long, or too many runs."""
        kept: list[ShrinkStep] = []
        stay, left = _LONGEST_STAY * costs.launch, self._trials.seconds_left - costs.launch
        for step, repeats in groupby(steps[: int(min(MOST_LOADS, self._trials.runs_left))]):
            took, planned = self._seconds_of(step), _planned(self._cases.scenario(step).load)
            for _ in repeats:
                stay -= (planned if took is None else took) if kept else 0
                # As in `Costs.of`, a load that has never ended may be a long one.
                left -= max(planned, costs.launch * MOST_LOADS) if took is None else took
                if min(stay, left) < 0:
                    return kept
                kept.append(step)
        return kept


def _fewest_at_once(loads: list[Load]) -> float:
    limited = (load for load in loads if "concurrency" in KEYS_BY_PATTERN[load.pattern])
    return min((load.concurrency for load in limited), default=math.inf)


def _planned(loads: list[Load]) -> float:
    """Returns the seconds that loads take by their own schedule, however fast the server is."""
    return sum(
        {
            "soak": load.duration,
            "poisson": load.requests / load.rate,
            "ramp": 2 * load.requests / load.rate,
            "waves": (load.waves - 1) * load.idle,
        }.get(load.pattern, 0)
        for load in loads
    )


def _with_followers(trial: Trial, further: list[ShrinkStep]) -> Trial:
    names = [step.name for step in further[: trial.loads - 1]]
    return replace(trial, followers=names) if {*names} - {trial.candidate} else trial


def _report(trial: Trial, run: int, sent: list[ShrinkStep]) -> None:
    """Says what came of each step that the server got. The first has been announced."""
    words = {TrialResult.REPRODUCED: "shows the bug", TrialResult.CLEAN: trial.reason or "passes"}
    turns = [(step, len([*loads])) for step, loads in groupby(sent)]
    for place, (step, loads) in enumerate(turns):
        if place:
            progress(f"Run {run}, on the same server: {shorten(step.label, 300)}")
        result = words.get(trial.result, trial.reason) if place == len(turns) - 1 else "passes"
        after = f", after {counted(loads, 'run')}" if loads > 1 else ""
        progress(f"  {shorten(result, 300)}{after}")
        run += loads
