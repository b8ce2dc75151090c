"""Which step of its startup each rank is at, and which ranks are behind."""

import re
from dataclasses import dataclass, field

from harness.analysis.logs.roster import Process, Roster
from harness.core.compat.prefixes import ParsedLine
from harness.core.compat.steps import LOGS_ON_EVERY_RANK, Reach, StepKind, StepMarker

_PERCENT = re.compile(r": +(\d{1,3})%")
_UNSEEN, _UP = "starting its process", "finishing its startup"
_ANSWERING = "answering its first requests"


@dataclass
class _Rank:
    label: str = _UNSEEN
    steps_taken: int = 0
    begun: str = ""  # the last step that was no progress bar
    is_own_word: bool = False  # it logged that step itself, so it will also log its end
    percent: str = ""
    node: int | None = None
    passed: set[StepMarker] = field(default_factory=set)


class RankSteps:
    """Follows each rank through a startup.

    vLLM logs most steps on one rank only. So a silent rank goes along with the one that speaks
    for it, and is behind only if a line is missing that it would have logged itself.
    """

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._ranks = [_Rank() for _ in range(roster.topology.world_size)]
        self._of_all = "starting"  # what vLLM does before and after its ranks' steps

    @property
    def is_up(self) -> bool:
        return self._of_all == _ANSWERING

    @property
    def server(self) -> str | None:
        return self._roster.server.name if self._roster.server else None

    def feed(self, process: Process, step: StepMarker, parsed: ParsedLine) -> None:
        if step.reach is None:
            if step.sign is StepKind.READY:
                self._of_all = _ANSWERING
            elif step.sign is StepKind.ENGINE:  # its arguments are read by the time it logs them
                self._of_all = "starting the engine"
            elif step.sign is StepKind.OPENING:
                self._of_all = step.label
            return
        number = self._roster.rank(process)
        own = self._ranks[number] if number is not None and number < len(self._ranks) else None
        if own:
            own.node = process.node
        moved = self._moved_by(process, own, step, parsed)
        label = _UP if step.sign is StepKind.ENGINE_UP else step.label
        taken = max((rank.steps_taken + (rank.label != label) for rank in moved), default=0)
        bar = _PERCENT.search(parsed.message, 0, 100)
        for rank in moved:
            if not bar and rank.begun != label:
                rank.begun, rank.is_own_word = label, False
            rank.label, rank.steps_taken, rank.percent = label, taken, ""
            rank.passed.add(step)
        if own and own.begun == label and step.reach is Reach.WORLD:
            own.is_own_word = True
        if bar:
            for rank in self._world_of(process):
                rank.percent = f"{bar[1]}%" if rank.label == label else rank.percent
        if label == _UP:
            self._of_all = _UP

    def slowest(self) -> tuple[list[int], str, list[int], str]:
        """Returns the ranks furthest behind, their step, the other ranks, and the step's percent.

        Before any rank has begun, and once all are up, the step is vLLM's and there are no ranks.
        """
        last = min(self._ranks, key=lambda rank: (rank.label == _UP, rank.steps_taken))
        behind = [number for number, rank in enumerate(self._ranks) if rank.label == last.label]
        ahead = [number for number in range(len(self._ranks)) if number not in behind]
        if not ahead and last.label in (_UNSEEN, _UP):
            return [], self._of_all, [], ""
        return behind, last.label, ahead, last.percent

    def _moved_by(
        self, process: Process, own: _Rank | None, step: StepMarker, parsed: ParsedLine
    ) -> list[_Rank]:
        if step.reach is Reach.RANK:  # Ray prints some lines late
            return [own] if own and own.label == _UNSEEN else []
        if step.reach is Reach.ENGINE:
            return self._engine_of(process)
        world = [rank for rank in self._world_of(process) if rank.label != _UP]
        if step.reach is Reach.WORLD:
            return [rank for rank in world if step.recurs or step not in rank.passed]
        if own is None:
            return world
        if own.label == _UP:
            return []
        if LOGS_ON_EVERY_RANK.match(parsed.site or ""):
            return [own]
        silent = (rank for rank in world if rank.label == own.label and not rank.is_own_word)
        return [own, *(rank for rank in silent if rank.node in (None, process.node))]

    def _engine_of(self, process: Process) -> list[_Rank]:
        engine, size = self._roster.engine(process), self._roster.topology.ranks_per_engine
        return self._ranks if engine is None else self._ranks[engine * size : (engine + 1) * size]

    def _world_of(self, process: Process) -> list[_Rank]:
        """The engines of a dense model each have a world of their own."""
        size = self._roster.topology.ranks_per_engine
        is_one_world = process.announced is not None and process.announced[1] > size
        return self._ranks if is_one_world else self._engine_of(process)
