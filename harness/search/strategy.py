"""Which candidate to run next, or the answer, and a simulation that estimates the cost.

Candidates are ordered from the good end to the bad end, so for `--find-fix` from new to old.
"""

import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from harness.search.belief import Belief, CandidateEvidence, Counts, Floats
from harness.search.trial import Trial, TrialResult

_NEW_INSTALL = 0.9  # what a run is worth, beside one on a candidate that is here already
_FAVOURITE = 0.7
_AMID_UNTESTABLE = 0.2  # broken builds come in stretches
_SEARCHES = 15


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


@dataclass(frozen=True)
class Strategy:
    """Chooses a bisection's next step, as a pure function of the evidence."""

    confidence: float
    min_rate: float
    has_good_end: bool = True

    @property
    def runs_to_give_up(self) -> int:
        """The number of clean runs that rules out a bug that shows at `min_rate` or more."""
        if self.min_rate >= 1:
            return 1
        return math.ceil(math.log(1 - self.confidence) / math.log(1 - self.min_rate))

    def next_step(self, evidence: CandidateEvidence) -> int | SearchAnswer:
        """Returns the index of the candidate to run next, or the answer."""
        hits, misses, is_closed = evidence.hits, evidence.misses, evidence.is_closed
        last = len(hits) - 1
        if not hits[1:].any():
            return self._before_reproduction(evidence)
        if hits[0]:
            return SearchAnswer(SearchOutcome.GOOD_END_FAILS)
        if self.has_good_end and evidence.needs_first_run(0):
            return 0

        belief = Belief(hits, misses)
        # What lies between two candidates that can still be run is never told apart.
        bounds = np.append(np.flatnonzero(~is_closed[: belief.known_bad]), belief.known_bad)
        mass = belief.between(bounds)[-1]
        # Early, while that run still tells something about the rate too.
        is_favourite = mass > _FAVOURITE and not misses[belief.known_bad]
        if (is_favourite or mass >= self.confidence) and evidence.needs_confirmation(
            belief.known_bad
        ):
            return belief.known_bad
        if mass < self.confidence:
            worth = belief.gains(bounds) * _weights(evidence)[bounds]
            if not self.has_good_end:
                worth[bounds < _horizon(evidence, bounds, last)] = -1
            return int(bounds[worth.argmax()])
        # However likely, no candidate is named as the last good one without a run.
        if len(bounds) > 1 and not misses[bounds[-2]]:
            return int(bounds[-2])
        answer = self.so_far(evidence, SearchOutcome.UNTESTABLE)
        if retries := [index for index in answer.suspects if evidence.is_owed_retry[index]]:
            return retries[len(retries) // 2]
        return replace(answer, outcome=SearchOutcome.FOUND) if len(answer.suspects) == 1 else answer

    def so_far(self, evidence: CandidateEvidence, outcome: SearchOutcome) -> SearchAnswer:
        """Returns the fewest adjacent candidates that include the culprit at `confidence`."""
        if not evidence.hits.any():
            return SearchAnswer(outcome, range(1, len(evidence.hits)))
        culprit = Belief(evidence.hits, evidence.misses).culprit
        # An earlier candidate is never likelier than a later one, so these end at the last.
        from_here = np.cumsum(culprit[::-1])[::-1]
        first = int(np.flatnonzero(from_here >= min(self.confidence, from_here[0]))[-1])
        while first and not evidence.misses[first - 1]:
            first -= 1
        suspects, confidence = range(first, len(culprit)), min(1.0, float(from_here[first]))
        return SearchAnswer(outcome, suspects, confidence, tuple(map(float, culprit[first:])))

    def _before_reproduction(self, evidence: CandidateEvidence) -> int | SearchAnswer:
        misses, last = evidence.misses, len(evidence.hits) - 1
        if evidence.is_closed[last] and not evidence.is_owed_retry[last]:
            return SearchAnswer(SearchOutcome.BAD_END_UNTESTABLE)
        if evidence.hits[0]:
            return SearchAnswer(SearchOutcome.GOOD_END_FAILS)
        # Ends that were mixed up show early, and not only after every run at the bad end.
        is_due = misses[last] >= min(3, self.runs_to_give_up)
        if self.has_good_end and is_due and not (misses[0] or evidence.is_closed[0]):
            return 0
        return (
            last
            if misses[last] < self.runs_to_give_up
            else SearchAnswer(SearchOutcome.NOT_REPRODUCED)
        )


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
    strategy: Strategy, count: int, run: Callable[[int], TrialResult], max_runs: int
) -> tuple[SearchAnswer, list[int]]:
    """Searches with `run` in place of real runs. Returns the answer and the candidates tried."""
    evidence = CandidateEvidence([str(index) for index in range(count)])
    tried: list[int] = []
    while not isinstance(step := strategy.next_step(evidence), SearchAnswer):
        if len(tried) >= max_runs:
            return strategy.so_far(evidence, SearchOutcome.OUT_OF_BUDGET), tried
        tried.append(step)
        evidence.add(Trial(str(step), run(step)))
    return step, tried


def typical_cost(strategy: Strategy, count: int, rate: float) -> tuple[int, int]:
    """Returns the median numbers of runs and of builds to fetch, over simulated searches."""
    draw = random.Random(0).random

    def search(number: int) -> list[int]:
        culprit = 1 + (count - 1) * (2 * number + 1) // (2 * _SEARCHES)

        def run(index: int) -> TrialResult:
            return (
                TrialResult.REPRODUCED if index >= culprit and draw() < rate else TrialResult.CLEAN
            )

        return simulate(strategy, count, run, max_runs=1000)[1]

    searches = [search(number) for number in range(_SEARCHES)]
    runs, fetches = zip(*((len(tried), len(set(tried))) for tried in searches), strict=True)
    return statistics.median_high(runs), statistics.median_high(fetches)
