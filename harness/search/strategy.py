"""Which candidate to run next, or the answer, and a simulation that estimates the cost.

Candidates are ordered from the good end to the bad end, so for `--find-fix` from new to old.
"""

import math
import random
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np

from harness.search.belief import MOST_LOADS, Belief, CandidateEvidence, Counts, Floats
from harness.search.trial import Trial, TrialResult

_NEW_INSTALL = 0.9  # what a run is worth, beside one on a candidate that is here already
_FAVOURITE = 0.7
_AMID_UNTESTABLE = 0.2  # broken builds come in stretches
_SEARCHES = 15
_LAUNCHES_OF_A_SEARCH = 12
_BAD_BEFORE_GOOD_END = 4
_SERVERS_TO_KEEP_AT_FIRST = 4
# Later loads also tell whether the bug is decided at launch, which saves launches at the end. One
# step's gain leaves that out, so they count as cheaper. The value is tuned in the benchmark.
_LOAD_DISCOUNT = 0.6
_BAD_END_SHOWS = 0.8
_WORTH_A_LAUNCH = 0.05  # the least chance that it will be needed


class SearchOutcome(StrEnum):
    """How a search ended. The values appear in journals and in the JSON output."""

    FOUND = "found"
    UNTESTABLE = "untestable"  # one of several that cannot be told apart
    NOT_REPRODUCED = "not-reproduced"
    GOOD_END_FAILS = "good-end-fails"
    MERGE_BASE = "merge-base"  # it differs from the older end, whose own branch made the change
    BAD_END_UNTESTABLE = "bad-end-untestable"
    OUT_OF_BUDGET = "out-of-budget"
    ERROR = "error"


@dataclass(frozen=True)
class SearchAnswer:
    """An outcome, with the indices of the candidates that could be the culprit."""

    outcome: SearchOutcome
    suspects: range = range(0)
    confidence: float | None = None  # that the culprit is among them
    chances: tuple[float, ...] = ()  # of each


class Step(NamedTuple):
    """A launch of the candidate with this index, which gets loads until one of them fails."""

    candidate: int
    loads: int = 1  # at most


@dataclass(frozen=True)
class Costs:
    """The seconds of starting and stopping a server and of one load, where servers are kept."""

    launch: float
    load: float

    @classmethod
    def of(cls, trials: Iterable[Trial]) -> Self | None:
        """Returns the medians of the servers that could have taken another load, if any."""
        if not (kept := [trial for trial in trials if trial.load_seconds is not None]):
            return None
        launch = statistics.median(trial.launch_seconds for trial in kept)
        # A load that has only ever failed may be a soak of hours.
        loads = [trial.load_seconds for trial in kept if trial.load_seconds]
        return cls(launch, statistics.median(loads) if loads else launch * MOST_LOADS)

    def most_loads(self, runs_left: float, seconds_left: float) -> int:
        """Returns the most loads for one server. They leave enough of the budget for others."""
        by_time = (seconds_left - self.launch) / self.load
        return max(1, int(min(MOST_LOADS, runs_left / _LAUNCHES_OF_A_SEARCH, by_time)))


@dataclass(frozen=True)
class Strategy:
    """Chooses a bisection's next step, as a pure function of the evidence.

    With `costs`, a server can get up to `most_loads`, and a step is worth what it tells for each
    second. Without, every run has a server of its own.
    """

    confidence: float
    min_rate: float
    has_good_end: bool = True
    costs: Costs | None = None
    most_loads: int = 1

    @property
    def runs_to_give_up(self) -> int:
        """The number of clean runs that rules out a bug that shows at `min_rate` or more."""
        if self.min_rate >= 1:
            return 1
        return math.ceil(math.log(1 - self.confidence) / math.log(1 - self.min_rate))

    def next_step(self, evidence: CandidateEvidence) -> Step | SearchAnswer:
        """Returns the launch to make next, or the answer.

        What earlier loads did to a server is no part of the case, so every answer rests on a
        failure in the first load of a fresh one.
        """
        hits, misses, is_closed = evidence.hits, evidence.misses, evidence.is_closed
        if hits[0] and not evidence.fresh_hits[0]:
            return Step(0)
        if not hits[1:].any():
            return self._before_reproduction(evidence)
        if hits[0]:
            return SearchAnswer(SearchOutcome.GOOD_END_FAILS)
        # Where launches are dear, any clean candidate shows as well that the case can pass.
        may_wait = self.costs and (misses.any() or np.count_nonzero(hits) < _BAD_BEFORE_GOOD_END)
        if self.has_good_end and evidence.needs_first_run(0) and not may_wait:
            return Step(0)

        belief = Belief(evidence)
        # What lies between two candidates that can still be run is never told apart.
        bounds = np.append(np.flatnonzero(~is_closed[: belief.known_bad]), belief.known_bad)
        proven = evidence.proven()
        of_proven = belief if proven is evidence else Belief(proven)
        mass = of_proven.between(bounds)[-1]
        # Early, while these runs still tell something about the rate too.
        if mass >= min(_FAVOURITE, self.confidence) and not evidence.fresh_hits[belief.known_bad]:
            return Step(belief.known_bad, self._loads_worth_a_launch(evidence))
        is_favourite = mass > _FAVOURITE and not misses[belief.known_bad]
        if (is_favourite or mass >= self.confidence) and evidence.needs_confirmation(
            belief.known_bad
        ):
            return Step(belief.known_bad)
        if mass < self.confidence:
            # If only unproven loads make it look found, fresh servers have to add the rest.
            if belief.between(bounds)[-1] >= self.confidence:
                return self._most_telling(proven, of_proven, bounds)
            return self._most_telling(evidence, belief, bounds)
        # However likely, no candidate is named as the last good one without a run.
        if len(bounds) > 1 and not misses[bounds[-2]]:
            return Step(int(bounds[-2]))
        answer = self.so_far(evidence, SearchOutcome.UNTESTABLE)
        if retries := [index for index in answer.suspects if evidence.is_owed_retry[index]]:
            return Step(retries[len(retries) // 2])
        return replace(answer, outcome=SearchOutcome.FOUND) if len(answer.suspects) == 1 else answer

    def next_steps(self, evidence: CandidateEvidence, count: int) -> list[Step]:
        """Returns the next launch, and then those that are likeliest to follow, up to `count`.

        A candidate is listed twice if one course of the search would launch it twice.
        """
        # Once the bad end has passed, nothing else is worth a launch until it has failed.
        first = self.next_step(evidence)
        if isinstance(first, Step) and evidence.misses[-1] and not evidence.hits.any():
            owed = self.runs_to_give_up - evidence.fresh_misses[-1] if first.candidate else 1
            return [first] * min(count, int(owed))
        steps: list[Step] = []
        # A course has its chance, its evidence, and the candidates that it has launched.
        courses: list[tuple[float, CandidateEvidence, list[int]]] = [(1.0, evidence, [])]
        while courses and len(steps) < count:
            courses.sort(key=itemgetter(0))
            chance, supposed, launched = courses.pop()
            step = self.next_step(supposed)
            if isinstance(step, SearchAnswer) or chance < _WORTH_A_LAUNCH:
                continue
            index, loads = step
            if launched.count(index) == [other.candidate for other in steps].count(index):
                steps.append(step)
            showing = _chance_of_showing(supposed, step)
            for share, trial in (
                (1 - showing, Trial(evidence.names[index], TrialResult.CLEAN, loads=loads)),
                (showing, Trial(evidence.names[index], TrialResult.REPRODUCED)),
            ):
                courses.append((chance * share, supposed.supposing(trial), [*launched, index]))
        return steps

    def _most_telling(self, evidence: CandidateEvidence, belief: Belief, bounds: Counts) -> Step:
        """Returns the candidate and the number of loads that tell the most for each second."""
        costs = self.costs or Costs(launch=1, load=0)
        most = self._most_loads(evidence)
        loads_sent = np.cumsum(1 - belief.chances_of_showing(bounds, most - 1), axis=1)
        seconds = costs.launch + costs.load * _LOAD_DISCOUNT * loads_sent
        worth = belief.gains(bounds, most)[:, 1:] * _weights(evidence)[bounds, None] / seconds
        if not self.has_good_end:
            worth[bounds < _horizon(evidence, bounds, len(evidence.hits) - 1)] = -1
        place, further = divmod(int(worth.argmax()), most)
        return Step(int(bounds[place]), 1 + further)

    def _most_loads(self, evidence: CandidateEvidence) -> int:
        return self.most_loads if evidence.trusts_later_loads else 1

    def _loads_worth_a_launch(self, evidence: CandidateEvidence) -> int:
        """Returns how many loads take as long as a launch, for a server that should fail."""
        worth = self.costs.launch / self.costs.load if self.costs else 1
        return max(1, min(self._most_loads(evidence), round(worth)))

    def so_far(self, evidence: CandidateEvidence, outcome: SearchOutcome) -> SearchAnswer:
        """Returns the fewest adjacent candidates that include the culprit at `confidence`."""
        if not evidence.hits.any():
            return SearchAnswer(outcome, range(1, len(evidence.hits)))
        culprit = Belief(evidence.proven()).culprit
        # An earlier candidate is never likelier than a later one, so these end at the last.
        from_here = np.cumsum(culprit[::-1])[::-1]
        first = int(np.flatnonzero(from_here >= min(self.confidence, from_here[0]))[-1])
        while first and not evidence.misses[first - 1]:
            first -= 1
        suspects, confidence = range(first, len(culprit)), min(1.0, float(from_here[first]))
        return SearchAnswer(outcome, suspects, confidence, tuple(map(float, culprit[first:])))

    def _before_reproduction(self, evidence: CandidateEvidence) -> Step | SearchAnswer:
        misses, last = evidence.fresh_misses, len(evidence.hits) - 1
        if evidence.is_closed[last] and not evidence.is_owed_retry[last]:
            return SearchAnswer(SearchOutcome.BAD_END_UNTESTABLE)
        if evidence.hits[0]:
            return SearchAnswer(SearchOutcome.GOOD_END_FAILS)
        # Ends that were mixed up show early, and not only after every run at the bad end.
        is_due = misses[last] >= min(3, self.runs_to_give_up)
        if self.has_good_end and is_due and not (misses[0] or evidence.is_closed[0]):
            return Step(0)
        if misses[last] >= self.runs_to_give_up:
            return SearchAnswer(SearchOutcome.NOT_REPRODUCED)
        # After a few servers it is likelier that the bug is decided at launch, or is not there.
        is_early = 0 < misses[last] < _SERVERS_TO_KEEP_AT_FIRST
        return Step(last, self._loads_worth_a_launch(evidence) if is_early else 1)


def _chance_of_showing(evidence: CandidateEvidence, step: Step) -> float:
    """Returns the chance that a launch shows the bug. Before any has, the user's word counts."""
    if not evidence.hits.any():
        return _BAD_END_SHOWS if step.candidate else 0.0
    return float(Belief(evidence).chances_of_showing(np.array([step.candidate]), step.loads)[0, -1])


def _weights(evidence: CandidateEvidence) -> Floats:
    """Returns what a run on each candidate is worth, less if it is new or near broken builds."""
    has_worked = evidence.hits + evidence.misses > 0
    weights, places = np.full(len(has_worked), _NEW_INSTALL), np.arange(len(has_worked))
    broken = np.flatnonzero(evidence.is_closed & ~has_worked)
    working_before = np.cumsum(has_worked)[broken]
    for stretch in np.split(broken, np.flatnonzero(np.diff(working_before)) + 1):
        if len(stretch) > 1:  # the longer it is already, the further it may reach
            first, last = stretch[0], stretch[-1]
            away = np.maximum(first - places, places - last) / (last - first)
            weights = np.minimum(weights, np.maximum(away, _AMID_UNTESTABLE))
    return np.where(evidence.is_closed, 0.0, np.where(has_worked, 1.0, weights))


def _horizon(evidence: CandidateEvidence, bounds: Counts, last: int) -> int:
    """Returns how far back a search without a good end may go next.

    Old releases are the likeliest to be untestable, so each step back only doubles the distance.
    """
    frontier = min([bounds[-1], *np.flatnonzero(evidence.is_closed)[:1]])
    within = bounds[bounds <= 2 * frontier - last - 1]
    return int(within[-1]) if len(within) else 0


def simulate(
    strategy: Strategy, count: int, launch: Callable[[Step], Trial], max_runs: float = math.inf
) -> tuple[SearchAnswer, list[Trial]]:
    """Searches with `launch` in place of real servers. Each candidate is named by its index."""
    evidence = CandidateEvidence([str(index) for index in range(count)])
    trials: list[Trial] = []
    while True:
        runs_left = max_runs - sum(trial.loads for trial in trials)
        if costs := Costs.of(trials):
            most_loads = costs.most_loads(runs_left, math.inf)
            strategy = replace(strategy, costs=costs, most_loads=most_loads)
        if isinstance(step := strategy.next_step(evidence), SearchAnswer):
            return step, trials
        if runs_left <= 0:
            return strategy.so_far(evidence, SearchOutcome.OUT_OF_BUDGET), trials
        trials.append(launch(step))
        evidence.add(trials[-1])


@cache
def typical_cost(strategy: Strategy, count: int, rate: float) -> tuple[int, int]:
    """Returns the median numbers of runs and of builds to fetch, over simulated searches."""
    draw = random.Random(0).random

    def search(number: int) -> list[str]:
        culprit = 1 + (count - 1) * (2 * number + 1) // (2 * _SEARCHES)

        def launch(step: Step) -> Trial:
            shows = step.candidate >= culprit and draw() < rate
            return Trial(
                str(step.candidate), TrialResult.REPRODUCED if shows else TrialResult.CLEAN
            )

        return [trial.candidate for trial in simulate(strategy, count, launch, max_runs=1000)[1]]

    searches = [search(number) for number in range(_SEARCHES)]
    runs, fetches = zip(*((len(tried), len(set(tried))) for tried in searches), strict=True)
    return statistics.median_high(runs), statistics.median_high(fetches)
