"""In which order a run starts its cases, and how it splits them between machines."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness.scenario.cases import Case

_RUNS_READ = 30


@dataclass(frozen=True)
class QueuedCase:
    """A case by its index, with its share of the capacity and its expected duration."""

    number: int
    share: int
    seconds: float


class Queue:
    """Chooses the next case so that the devices stay busy. The back end keeps cases apart."""

    def __init__(self, jobs: Iterable[QueuedCase], capacity: int) -> None:
        self.waiting, self.capacity, self._committed = list(jobs), capacity, 0

    def take(self) -> QueuedCase | None:
        """Returns the best case that fits, or else one more, which fetches its model and waits."""
        if not self.waiting or self._committed > self.capacity:
            return None
        rest = sum(job.share * job.seconds for job in self.waiting) / self.capacity

        def rank(job: QueuedCase) -> tuple[bool, bool, bool, int, float]:
            # A case that outlasts all the rest together decides when the run ends.
            is_whole, is_late = job.share >= self.capacity, job.seconds >= rest
            return job.share == 0, is_whole, is_late, job.share, job.seconds

        ordered = sorted(self.waiting, key=rank, reverse=True)
        fitting = (job for job in ordered if self._committed + job.share <= self.capacity)
        job = next(fitting, ordered[0])
        self.waiting.remove(job)
        self._committed += job.share
        return job

    def finish(self, job: QueuedCase) -> None:
        self._committed -= job.share


def expected_seconds(cases: Sequence[Case], results: Path) -> list[float]:
    """Estimates each case's duration from the latest runs, or else from its scenario."""
    recorded: dict[str, list[float]] = {}
    for index in sorted(results.glob("*/index.json"))[-_RUNS_READ:]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            for attempt in json.loads(index.read_text())["attempts"]:
                if attempt["outcome"] in ("passed", "failed"):
                    seconds = float(attempt["seconds"])
                    recorded.setdefault(attempt["case"], []).append(seconds)
    known = {name: median(seconds[-5:]) for name, seconds in recorded.items()}
    scale = median([known[c.id] / guessed_seconds(c) for c in cases if c.id in known] or [1.0])
    return [known.get(case.id, guessed_seconds(case) * scale) for case in cases]


def guessed_seconds(case: Case) -> float:
    scenario = case.scenario
    launches = 1 + scenario.shutdown.restart + bool(scenario.reference)
    startup = 90 if scenario.mode == "eager" else 180
    load = sum(10 + load.requests * load.output_tokens[1] / 2000 for load in scenario.load)
    startup += 120 if scenario.accuracy else 0
    return launches * startup + load + (scenario.timeouts.stall if scenario.fault else 0)


def shard_of(cases: Sequence[Case], shard: tuple[int, int] | None) -> list[Case]:
    """Returns a shard's cases. It ignores past runs, so that all machines agree on the split."""
    if shard is None:
        return list(cases)

    def cost(case: Case) -> float:
        return guessed_seconds(case) * case.scenario.ranks

    loads, own = [0.0] * shard[1], set()
    for case in sorted(cases, key=lambda case: (-cost(case), case.id)):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(case)
        if lightest == shard[0] - 1:
            own.add(case.id)
    return [case for case in cases if case.id in own]
