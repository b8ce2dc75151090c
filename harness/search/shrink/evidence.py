"""What the launches so far say about each step of a shrink."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from harness.core.verdict import Check
from harness.search.belief import chance_of_missing
from harness.search.trial import Trial, TrialResult

_LOOKS_BLIND = 0.02


class _Turn(NamedTuple):
    """The loads that one step had on one server."""

    trial: Trial
    is_first: bool  # no other step came before it


class StepEvidence:
    """The runs of each step, by its name. The first step to be run is the whole case.

    A later load is one that was not the first of its server. It may be blind to the bug, so it
    proves nothing until one has shown it.
    """

    def __init__(self) -> None:
        self.launches: list[Trial] = []
        self.load_seconds: dict[str, float] = {}  # of the steps whose load has come to its end
        self.trusts_later_loads = True
        self._turns: dict[str, list[_Turn]] = defaultdict(list)
        self._has_later_hit = False

    def add(self, launch: Trial) -> None:
        self.launches.append(launch)
        if is_ambiguous(launch):
            return
        for turn in _turns_of(launch):
            self._turns[turn.trial.candidate].append(turn)
        self._has_later_hit |= bool(launch.hits and launch.misses)
        self.load_seconds.update(zip(launch.names, launch.whole_loads or (), strict=False))

    @property
    def is_proven(self) -> bool:
        """Whether later loads count as much as first ones."""
        return self.trusts_later_loads and self._has_later_hit

    @property
    def may_be_proven(self) -> bool:
        """Whether later loads have not missed the bug too often, where it is known to be."""
        if self.is_proven or not self.trusts_later_loads:
            return self.is_proven
        turns = (turn for name in self._known() for turn in self._turns[name])
        missed = [trial.misses - is_first for trial, is_first in turns if trial.misses]
        return chance_of_missing(missed, self.shown()) > _LOOKS_BLIND

    def trials_of(self, name: str) -> list[Trial]:
        """Returns the step's runs that count, as one trial for each server."""
        return self._likely(name) if self.is_proven else self.first_loads(name)

    def _likely(self, name: str) -> list[Trial]:
        """Includes a step's unproven repeats. If they are blind, it looks decided at launch."""
        if not self.trusts_later_loads:
            return self.first_loads(name)
        return [trial for trial, is_first in self._turns[name] if is_first or self.is_proven]

    def clean_loads(self, name: str, must_be_proven: bool) -> list[int]:
        """Returns for each server how many loads of a step without a hit it has had."""
        trials = self.trials_of(name) if must_be_proven else self._likely(name)
        return [trial.loads for trial in trials if trial.is_run]

    def has_shown(self, name: str) -> bool:
        return any(trial.hits for trial in self.trials_of(name))

    def first_loads(self, name: str) -> list[Trial]:
        """Returns the step's runs on fresh servers."""
        return [_first_load(trial) for trial, is_first in self._turns[name] if is_first]

    def proof_of(self, name: str) -> Trial | None:
        """Returns a launch whose first load was this step's, and showed the bug."""
        return next((trial for trial in self.first_loads(name) if trial.hits), None)

    def shown(self, without: str | None = None) -> list[tuple[int, int]]:
        """Returns the hits and the misses on each server, of the steps that have the bug."""
        servers = []
        for place, name in enumerate(self._known()):
            own = [(trial.hits, trial.misses) for trial in self._likely(name) if name != without]
            # A step is given up after a miss or two, so its first hit would make any bug look
            # steady.
            servers += own[1:] if place and own[:1] == [(1, 0)] else own
        return [server for server in servers if any(server)]

    @property
    def record(self) -> tuple[int, int]:
        """The hits and the misses of the steps that have the bug."""
        shown = self.shown()
        return sum(hits for hits, _ in shown), sum(misses for _, misses in shown)

    def _known(self) -> Iterable[str]:
        return [name for name in self._turns if self.has_shown(name)]


def is_ambiguous(launch: Trial) -> bool:
    """Returns whether the bug showed in the stop, which any of several loads may have caused."""
    return bool(launch.loads > 1 and launch.bug and launch.bug.check == Check.SHUTDOWN)


def _first_load(trial: Trial) -> Trial:
    if trial.loads == 1 or trial.result is TrialResult.CLEAN:
        return replace(trial, loads=1) if trial.loads > 1 else trial
    return Trial(trial.candidate, TrialResult.CLEAN)


def _turns_of(launch: Trial) -> Iterator[_Turn]:
    """Splits a launch by its steps. A later load that fails in another way is no run."""
    if launch.loads == 1 or (launch.result is TrialResult.CLEAN and len({*launch.names}) == 1):
        yield _Turn(launch, is_first=True)
        return
    names = launch.names[: launch.misses + launch.hits]
    steps = [(name, len([*loads])) for name, loads in groupby(names)]
    for place, (name, loads) in enumerate(steps):
        is_hit = launch.hits and place == len(steps) - 1
        trial = launch if is_hit else Trial(name, TrialResult.CLEAN)
        yield _Turn(replace(trial, candidate=name, loads=loads), is_first=not place)
