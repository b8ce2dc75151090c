"""What the trials say about each candidate, and the posterior over where the bug begins."""

from collections.abc import Iterable, Sequence
from copy import deepcopy

import numpy as np
from numpy.typing import NDArray

from harness.search.trial import Trial, TrialResult

TRIES = 3  # in a row without evidence, before a candidate that could give some is left alone
_RUNS_TO_CONFIRM = 20


Floats = NDArray[np.float64]
Counts = NDArray[np.int64]

_FLAKY = (np.arange(50) + 0.5) / 50
_RATES = np.append(_FLAKY, 1.0)
# The prior that a bug always shows. More saves runs on those, and is too sure about flaky ones.
_ALWAYS = 0.54
# Among flaky bugs it is Beta(1.5, 2.5), which leans to the low rates that mislead.
_SHAPE = _FLAKY**0.5 * (1 - _FLAKY) ** 1.5
_LOG_PRIOR = np.log(np.append((1 - _ALWAYS) * _SHAPE / _SHAPE.sum(), _ALWAYS))
_LOG_HIT = np.log(_RATES)
_LOG_MISS = np.log(np.maximum(1 - _RATES, 1e-300))


class CandidateEvidence:
    """What the trials so far say about each candidate, in arrays with one entry for each.

    A hit is a run that showed the bug, and a miss is a clean run.
    """

    def __init__(self, names: Sequence[str], trials: Iterable[Trial] = ()) -> None:
        self.position = {name: index for index, name in enumerate(names)}
        self.hits = np.zeros(len(names), dtype=np.int64)
        self.misses = np.zeros_like(self.hits)
        self.one_offs = np.zeros_like(self.hits)  # single failures that never came again
        self.is_closed = np.zeros(len(names), dtype=bool)  # it is not to be tried again
        self.is_owed_retry = np.zeros_like(self.is_closed)  # unless it turns out to matter
        self._tries_without_evidence = np.zeros_like(self.hits)
        for trial in trials:
            self.add(trial)

    def add(self, trial: Trial) -> None:
        if (index := self.position.get(trial.candidate)) is None:
            return
        if trial.result in (TrialResult.REPRODUCED, TrialResult.CLEAN):
            (self.hits if trial.result is TrialResult.REPRODUCED else self.misses)[index] += 1
            (
                self._tries_without_evidence[index],
                self.is_closed[index],
                self.is_owed_retry[index],
            ) = 0, False, False
            is_lone = self.hits[index] == 1 and self.misses[index] >= _RUNS_TO_CONFIRM
            if is_lone and self._looks_steady_after(index):
                self.hits[index], self.one_offs[index] = 0, self.one_offs[index] + 1
            return
        self._tries_without_evidence[index] += 1
        has_worked = self.hits[index] + self.misses[index] > 0
        is_passing = trial.result is TrialResult.ERROR or (has_worked and trial.has_run)
        self.is_closed[index] = not is_passing or self._tries_without_evidence[index] >= TRIES
        self.is_owed_retry[index] = trial.may_differ and self._tries_without_evidence[index] == 1

    def needs_confirmation(self, index: int) -> bool:
        """Returns whether to run a candidate again because the answer rests on its one failure."""
        is_alone = self.hits[index] == 1 and not self.is_closed[index]
        is_first_repeat = not self.misses[index:].any()
        return bool(is_alone and (is_first_repeat or self._looks_steady_after(index)))

    def _looks_steady_after(self, index: int) -> bool:
        """Returns whether later candidates always fail, so that a one-off failure stands out."""
        return bool(self.hits[index + 1 :].any() and not self.misses[index + 1 :].any())

    def needs_first_run(self, index: int) -> bool:
        """Returns whether a candidate has given no evidence yet, and may still be tried."""
        is_open = not self.is_closed[index] or self.is_owed_retry[index]
        return bool(is_open and not self.hits[index] + self.misses[index])

    def supposing(self, trial: Trial) -> "CandidateEvidence":
        """Returns a copy with one more trial."""
        supposed = deepcopy(self, {id(self.position): self.position})
        supposed.add(trial)
        return supposed


class Belief:
    """The posterior over where a bug begins and how often it shows.

    Candidates before the culprit never show the bug. From it on, runs do at one unknown rate.
    `hits` and `misses` count each candidate's runs, and there must be at least one hit.
    """

    def __init__(self, hits: Counts, misses: Counts) -> None:
        self.known_bad = int(np.flatnonzero(hits)[0])
        misses_from = np.cumsum(misses[::-1])[::-1][: self.known_bad + 1]
        log = _LOG_PRIOR + hits.sum() * _LOG_HIT + np.outer(misses_from, _LOG_MISS)
        joint = np.exp(log - log.max())
        joint /= joint.sum()
        self.culprit: Floats = joint.sum(axis=1)  # for each candidate up to `known_bad`
        self._showing: Floats = joint @ _RATES  # it is the culprit, and a run on it shows the bug

    def chance_of_showing(self, candidate: int) -> float:
        return float(self._showing[: candidate + 1].sum())

    def between(self, testable: Counts) -> Floats:
        """Returns the chance that the culprit is after one of these, and no later than the next."""
        return _summed_up_to(self.culprit, testable)

    def gains(self, testable: Counts) -> Floats:
        """Returns what one more run on each is expected to tell about `between`, in nats."""
        mass, showing = self.between(testable), _summed_up_to(self._showing, testable)
        rates = np.divide(showing, mass, out=np.zeros_like(mass), where=mass > 0)
        return _entropy(np.cumsum(showing)) - np.cumsum(mass * _entropy(rates))


def chance_of_missing(runs: int, hits: int, misses: int) -> float:
    """Returns the chance that a bug with these hits and misses stays away for `runs` runs."""
    log = _LOG_PRIOR + hits * _LOG_HIT + misses * _LOG_MISS
    weights = np.exp(log - log.max())
    return float(weights @ (1 - _RATES) ** runs / weights.sum())


def _summed_up_to(values: Floats, ends: Counts) -> Floats:
    return np.add.reduceat(values, np.append(0, ends[:-1] + 1))


def _entropy(chance: Floats) -> Floats:
    chance = np.clip(chance, 1e-300, 1 - 1e-15)
    return -chance * np.log(chance) - (1 - chance) * np.log1p(-chance)
