"""What the trials say about each candidate, and the posterior over where the bug begins."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import cache

import numpy as np
from numpy.typing import NDArray

from harness.search.trial import Trial, TrialResult

TRIES = 3  # in a row without evidence, before a candidate that could give some is left alone
MOST_LOADS = 30  # for one server
_RUNS_TO_CONFIRM = 20
_TOO_UNLIKELY = 0.01
_TOO_REGULAR = 4


Floats = NDArray[np.float64]
Counts = NDArray[np.int64]

# How often a bug shows in the first load of a fresh server.
_FLAKY = (np.arange(50) + 0.5) / 50
_RATES = np.append(_FLAKY, 1.0)
# The prior that a bug always shows. More saves runs on those, and is too sure about flaky ones.
_ALWAYS = 0.54
# Among flaky bugs it is Beta(1.5, 2.5), which leans to the low rates that mislead.
_SHAPE = _FLAKY**0.5 * (1 - _FLAKY) ** 1.5
_RATE_PRIOR = np.append((1 - _ALWAYS) * _SHAPE / _SHAPE.sum(), _ALWAYS)

# Loads on one server are not independent: some launches may be unable to show the bug at all. So a
# rate is the product of `rate ** x` for a launch and `rate ** (1 - x)` for each of its loads. These
# are the values of x with their priors. At 1, no load after the first tells anything, which also
# covers a bug that some cache hides from them.
_AT_LAUNCH = {0.0: 0.6, 0.5: 0.22, 1.0: 0.18}
_PER_LAUNCH = np.concatenate([_RATES**x for x in _AT_LAUNCH])
_PER_LOAD = np.concatenate([_RATES ** (1 - x) for x in _AT_LAUNCH])
_LOG_PRIOR = np.log(np.concatenate([_RATE_PRIOR * prior for prior in _AT_LAUNCH.values()]))
# For each kind of bug and each number of loads from 0, the chance that one server shows it.
_SHOWING = _PER_LAUNCH[:, None] * (1 - (1 - _PER_LOAD[:, None]) ** np.arange(MOST_LOADS + 1))


@cache
def _log_likelihood(hits: int, misses: int) -> Floats:
    """Returns for each kind of bug how likely one server's clean loads are, and then its hit."""
    chance: Floats = _PER_LAUNCH * (1 - _PER_LOAD) ** misses
    chance = chance * _PER_LOAD if hits else chance + (1 - _PER_LAUNCH)
    log: Floats = np.log(np.maximum(chance, 1e-300))
    return log


def chance_of_missing(clean: Iterable[int], shown: Iterable[tuple[int, int]]) -> float:
    """Returns the chance that a bug stays away on servers with these numbers of `clean` loads.

    `shown` has the hits and misses of each server that is known to have had the bug.
    """
    log = sum((_log_likelihood(*server) for server in shown), _LOG_PRIOR)
    weights = np.exp(log - log.max())
    missing = (1 - _SHOWING[:, list(clean)]).prod(axis=1)
    return float(weights @ missing / weights.sum())


class CandidateEvidence:
    """What the trials so far say about each candidate, in arrays with one entry for each.

    A hit is a run that showed the bug, and a miss is a clean run. The fresh ones among them were
    the first load of their server.
    """

    def __init__(self, names: Sequence[str], trials: Iterable[Trial] = ()) -> None:
        self.names = names
        self.position = {name: index for index, name in enumerate(names)}
        self.hits = np.zeros(len(names), dtype=np.int64)
        self.misses = np.zeros_like(self.hits)
        self.fresh_hits = np.zeros_like(self.hits)
        self.fresh_misses = np.zeros_like(self.hits)
        self.servers: list[tuple[int, int, int]] = []  # each one's candidate, hits and misses
        # A failure that only used servers have is another one, such as a leak that fills up.
        self.trusts_later_loads = True
        self.one_offs = np.zeros_like(self.hits)  # single failures that never came again
        self.is_closed = np.zeros(len(names), dtype=bool)  # it is not to be tried again
        self.is_owed_retry = np.zeros_like(self.is_closed)  # unless it turns out to matter
        self._tries_without_evidence = np.zeros_like(self.hits)
        self._borrowed_hits: list[Trial] = []
        for trial in trials:
            self.add(trial)

    def add(self, trial: Trial) -> None:
        if (index := self.position.get(trial.candidate)) is None:
            return
        # Until the bug has shown here too, a bad hour of the machine could convict a vLLM.
        if trial.hits and trial.is_borrowed and not self.hits.any():
            self._borrowed_hits.append(trial)
            return
        if trial.hits or trial.misses:
            self._count(index, trial.hits, trial.misses)
            self._tries_without_evidence[index] = 0
            self.is_closed[index] = self.is_owed_retry[index] = False
        else:
            self._tries_without_evidence[index] += 1
            has_worked = self.hits[index] + self.misses[index] > 0
            is_passing = trial.result is TrialResult.ERROR or (has_worked and trial.has_run)
            self.is_closed[index] = not is_passing or self._tries_without_evidence[index] >= TRIES
            self.is_owed_retry[index] = (
                trial.may_differ and self._tries_without_evidence[index] == 1
            )
        if self._needs_a_used_server(index):
            self._set_later_loads_aside()
        is_lone = self.hits[index] == 1 and self.fresh_misses[index] >= _RUNS_TO_CONFIRM
        if is_lone and self._looks_steady_after(index):
            self.one_offs[index] += 1
            self._recount([x for x in self.servers if x[:2] != (index, 1)])
        while self._borrowed_hits and self.hits.any():
            self.add(self._borrowed_hits.pop())

    def _count(self, index: int, hits: int, misses: int) -> None:
        fresh = (0, 1) if misses else (1, 0)
        if not self.trusts_later_loads:
            hits, misses = fresh
        self.servers.append((index, hits, misses))
        self.hits[index] += hits
        self.misses[index] += misses
        self.fresh_hits[index] += fresh[0]
        self.fresh_misses[index] += fresh[1]

    def _set_later_loads_aside(self) -> None:
        self.trusts_later_loads = False
        self._recount(self.servers)

    def _recount(self, servers: list[tuple[int, int, int]]) -> None:
        self.servers = []
        for counts in (self.hits, self.misses, self.fresh_hits, self.fresh_misses):
            counts.fill(0)
        for server in servers:
            self._count(*server)

    def _needs_a_used_server(self, index: int) -> bool:
        """Returns whether a candidate has failed only in later loads, too often to be chance."""
        if not self.hits[index] or self.fresh_hits[index]:
            return False
        # Chance would not pick the same load each time.
        failed_in = [misses for at, hits, misses in self.servers if at == index and hits]
        if self.is_closed[index] or (len(failed_in) >= _TOO_REGULAR and len({*failed_in}) == 1):
            return True
        shown = [
            (hits, misses)
            for at, hits, misses in self.servers
            if at > index or (at == index and hits)
        ]
        return chance_of_missing([1] * self.fresh_misses[index], shown) <= _TOO_UNLIKELY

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
        (supposed := self._copy()).add(trial)
        return supposed

    def proven(self) -> "CandidateEvidence":
        """Returns it without the later loads, unless one of them has shown the bug.

        Until then they may be blind to it, and no answer should gain confidence from them.
        """
        is_all_fresh = all(hits + misses == 1 for _, hits, misses in self.servers)
        if is_all_fresh or self.hits.sum() > self.fresh_hits.sum():
            return self
        (fresh := self._copy())._set_later_loads_aside()
        return fresh

    def _copy(self) -> "CandidateEvidence":
        other = copy(self)
        vars(other).update({name: copy(value) for name, value in vars(self).items()})
        return other


class Belief:
    """The posterior over where a bug begins and how often it shows.

    Candidates before the culprit never show the bug. From it on, it shows at one unknown rate for
    a launch and one for a load. The evidence must have at least one hit.
    """

    def __init__(self, evidence: CandidateEvidence) -> None:
        self.known_bad = int(np.flatnonzero(evidence.hits)[0])
        # Candidates between two that were tried are all alike, so they share a row.
        ends = sorted({min(index, self.known_bad) for index, _, _ in evidence.servers})
        self._rows = np.searchsorted(ends, np.arange(self.known_bad + 1))
        log = np.zeros((len(ends), len(_LOG_PRIOR)))
        for index, hits, misses in evidence.servers:
            log[self._rows[min(index, self.known_bad)]] += _log_likelihood(hits, misses)
        log = _LOG_PRIOR + np.cumsum(log[::-1], axis=0)[::-1]
        self._joint = np.exp(log - log.max())
        self._joint /= self._joint.sum(axis=1)[self._rows].sum()
        # For each candidate up to `known_bad`.
        self.culprit: Floats = self._joint.sum(axis=1)[self._rows]

    def chances_of_showing(self, candidates: Counts, most_loads: int) -> Floats:
        """Returns the chance that a server of each shows the bug, within 0, 1, 2 … loads."""
        return np.cumsum(self._showing(most_loads), axis=0)[np.minimum(candidates, self.known_bad)]

    def between(self, testable: Counts) -> Floats:
        """Returns the chance that the culprit is after one of these, and no later than the next."""
        return _summed_up_to(self.culprit, testable)

    def gains(self, testable: Counts, most_loads: int) -> Floats:
        """Returns what a server of each tells about `between`, in nats, with 0, 1, 2 … loads."""
        mass = self.between(testable)[:, None]
        showing = _summed_up_to(self._showing(most_loads), testable)
        rates = np.divide(showing, mass, out=np.zeros_like(showing), where=mass > 0)
        return _entropy(np.cumsum(showing, axis=0)) - np.cumsum(mass * _entropy(rates), axis=0)

    def _showing(self, most_loads: int) -> Floats:
        """Returns the chance that each candidate is the culprit and that its server shows it."""
        by_row: Floats = self._joint @ _SHOWING[:, : most_loads + 1]
        return by_row[self._rows]


def _summed_up_to(values: Floats, ends: Counts) -> Floats:
    return np.add.reduceat(values, np.append(0, ends[:-1] + 1))


def _entropy(chance: Floats) -> Floats:
    chance = np.clip(chance, 1e-300, 1 - 1e-15)
    return -chance * np.log(chance) - (1 - chance) * np.log1p(-chance)
