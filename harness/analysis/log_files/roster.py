"""The parallel sizes and the rank of each line, as far as the text proves them."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from harness.analysis.logs.findings import Finding, FindingForm
from harness.analysis.logs.roster import Process, Roster
from harness.analysis.logs.tracebacks import CUDA_HINT
from harness.core.compat import markers
from harness.core.compat.prefixes import ParsedLine, Role, parse_name
from harness.core.kinds import Kind
from harness.core.recording.format import Line
from harness.core.topology import Topology

_NCCL_LINE = re.compile(r"[\w.-]+:(?P<pid>\d{1,9}):\d+ \[\d+\] ")
# What torch prints below a `[rankN]:` line of its own, without a prefix.
_BELOW_TORCH_LINE = re.compile(rf"$|frame #|Exception raised from|{CUDA_HINT.pattern}")
_GROUP_RANK = re.compile(r"\[(?P<group>PG [^\]]*)?Rank (?P<rank>\d{1,5})\]")
_ON_A_DEVICE = {Kind.ILLEGAL_MEMORY_ACCESS, Kind.DEVICE_ASSERT, Kind.CUDA_ERROR, Kind.GPU_OOM}
_PARENTS = {Role.WORKER: Role.ENGINE, Role.ENGINE: Role.API_SERVER}
_UNPREFIXED = 0


@dataclass(frozen=True)
class Layout:
    """The parallel sizes of a run, as far as its log proves them. None stands for unknown."""

    tp: int | None
    pp: int | None
    dp: int | None
    has_dp: bool
    has_separate_worlds: bool  # the engines of a dense model each number their ranks from 0
    announced_world: int | None

    @property
    def ranks_per_engine(self) -> int | None:
        if self.tp and self.pp:
            return self.tp * self.pp
        return None if self.has_dp else self.announced_world

    @property
    def world_size(self) -> int | None:
        engines = self.dp if self.has_dp else 1
        if engines and self.ranks_per_engine:
            return engines * self.ranks_per_engine
        return None if self.has_separate_worlds else self.announced_world

    @property
    def topology(self) -> Topology | None:
        """A topology for naming positions, where it does not matter how many engines there are."""
        if not (self.tp and self.pp):
            return None
        return Topology(self.dp or (2 if self.has_dp else 1), self.tp, self.pp)


def infer_layout(declared: Mapping[str, int], processes: Sequence[Process]) -> Layout:
    """Completes the sizes that the log states from the names and ranks of its processes."""
    tp, pp, dp = (declared.get(key) for key in ("tensor", "pipeline", "data"))
    names = [process.name for process in processes if process.name]
    for name in names:
        if name.role is not Role.WORKER or (name.tp, name.pp, name.dp) == (None, None, None):
            continue
        # A worker's name has a part for each size above one.
        tp = tp or (1 if name.tp is None else None)
        pp = pp or (1 if name.pp is None else None)
        if not tp and name.dp and name.ep and name.ep > (name.tp or 0):
            tp = (name.ep - (name.tp or 0)) // name.dp or None
    # Only an engine without workers joins the world itself.
    announcers = [p for p in processes if p.announced]
    are_engines = all(p.role is Role.ENGINE and not p.is_shared for p in announcers)
    if announcers and are_engines and not any(name.role is Role.WORKER for name in names):
        tp, pp = tp or 1, pp or 1

    engines = max((name.dp + 1 for name in names if name.dp is not None), default=1)
    has_dp = max(dp or 1, engines) > 1
    world = max((p.announced[1] for p in announcers if p.announced), default=None)
    per_engine = tp * pp if tp and pp else None
    if world and per_engine and world > per_engine:
        dp, has_dp = world // per_engine, True
    is_dense = has_dp and world is not None and world == per_engine
    return Layout(tp, pp, dp if (dp or 0) >= engines else None, has_dp, is_dense, world)


class LogOnlyRoster(Roster):
    """A roster for log files, where only the text tells who wrote a line. It never guesses.

    Ask for ranks only once the whole log is read. Lines that have only torch's `[rankN]:` belong to
    a made-up process with the pid -1 - N.
    """

    def __init__(self) -> None:
        super().__init__(Topology())
        self.version: str | None = None
        self.ranks_by_node: Mapping[int, int] = {}  # for files that hold one rank each
        self.is_settled = False  # the sizes of a later start must not replace a failed one's
        self._declared: dict[str, int] = {}
        self._owed: deque[Process] = deque(maxlen=16)  # a prefix whose text has yet to come
        self._torch_writer: Process | None = None

    @cached_property
    def layout(self) -> Layout:
        return infer_layout(self._declared, self.processes)

    def forget_conclusions(self) -> None:
        """Lets ranks be asked for again, after more of the log has been read."""
        for name in ("layout", "_has_workers", "_v0_workers"):
            vars(self).pop(name, None)

    def see_line(self, line: Line, parsed: ParsedLine) -> Process:
        process = self._writer(line.node, parsed)
        if parsed.level:
            self._learn_settings(parsed.message)
        self._learn_from(process, parsed)
        return process

    def rank(self, process: Process) -> int | None:
        if process.node in self.ranks_by_node:
            return self.ranks_by_node[process.node]
        is_engine = process.role is Role.ENGINE
        if process.is_unsigned or process.is_shared:
            return None
        if not (process.holds_rank or process.pid < 0) or (is_engine and self._has_workers):
            return None
        layout, engine = self.layout, self.engine(process)
        size, within = layout.ranks_per_engine, self._within_engine(process)
        stated = process.announced[0] if process.announced else process.torch_rank
        if stated is not None and not layout.has_separate_worlds:
            is_whole_world = process.announced and size and process.announced[1] > size
            if is_whole_world or not (layout.has_dp and engine) or stated != within:
                return stated
        if within is None and stated is not None and layout.has_separate_worlds:
            within = stated
        return self._compose(engine, within)

    def rank_of(self, finding: Finding) -> int | None:
        process = finding.process
        if finding.is_relayed:
            return None
        if process.name is None and finding.process_name:
            process = Process(process.node, 1, name=parse_name(finding.process_name))
        runs_model = markers.RUNS_MODEL.search(finding.stack) is not None
        # A driver raises its workers' errors again, under its own `[rank0]:`.
        if process.pid < 0 and finding.form is not FindingForm.LINE and not runs_model:
            return None
        if (rank := self.rank(process)) is not None:
            return rank
        if process.role is Role.WORKER:
            return None
        if runs_model or finding.kind in _ON_A_DEVICE:
            if markers.DRIVES_OWN_WORKER.search(finding.stack) or self.layout.ranks_per_engine == 1:
                engine = self.engine(process)
                return engine if self.layout.ranks_per_engine in (1, None) else None
            if runs_model and markers.V0_DRIVER.search(finding.stack):
                return 0
        # torch gives the rank within a group, which need not be the whole world.
        if (found := _GROUP_RANK.search(finding.message)) and (
            (self.layout.pp == 1 and not self.layout.has_dp)
            or re.match(r"PG (?:ID )?0 ", found["group"] or "")
        ):
            return int(found["rank"])
        return None

    def worker_rank(self, parent: Process, index: int) -> int | None:
        return self._compose(self.engine(parent), index)

    def engine(self, process: Process) -> int | None:
        names = (ancestor.name for ancestor in process.lineage())
        named = next((name.dp for name in names if name and name.dp is not None), None)
        return named if self.layout.has_dp else 0

    def label(self, process: Process) -> str:
        if process.pid > _UNPREFIXED or self.rank(process) is not None:
            return super().label(process)
        who = "unprefixed" if process.pid == _UNPREFIXED else f"torch-rank{process.torch_rank}"
        return f"node{process.node}-{who}" if process.node else who

    def position(self, rank: int) -> str:
        if topology := self.layout.topology:
            return topology.position(rank)
        name = next((p.name for p in self.processes if p.name and self.rank(p) == rank), None)
        parts = (("DP", name.dp), ("PP", name.pp), ("TP", name.tp)) if name else ()
        return " ".join(f"{axis}{index}" for axis, index in parts if index is not None)

    @property
    def world_size(self) -> int | None:
        return self.layout.world_size

    @cached_property
    def _has_workers(self) -> bool:
        return any(process.role is Role.WORKER for process in self.processes)

    @cached_property
    def _v0_workers(self) -> list[Process]:
        workers = [p for p in self.processes if p.name and p.name.is_v0_worker]
        return sorted(workers, key=lambda worker: worker.pid)

    def _compose(self, engine: int | None, within: int | None) -> int | None:
        """Returns the global rank for a DP engine and a rank within it."""
        size = self.layout.ranks_per_engine
        if engine is None or within is None or (engine and not size):
            return None
        return engine * (size or 0) + within

    def _within_engine(self, process: Process) -> int | None:
        name, layout = process.name, self.layout
        size = layout.ranks_per_engine
        if size == 1:
            return 0
        if name is None or name.role is not Role.WORKER:
            return None
        if name.tp is not None or name.pp is not None:
            return (
                None
                if name.pp and not layout.tp
                else (name.pp or 0) * (layout.tp or 0) + (name.tp or 0)
            )
        if name.index is not None:
            return name.index
        # In V0 the driver is rank 0, and starts the other workers in the order of their ranks.
        if name.is_v0_worker and size == len(self._v0_workers) + 1:
            return 1 + self._v0_workers.index(process)
        has_driver = any(p.is_unsigned and p.loads_model for p in self.processes)
        return 1 if size == 2 and has_driver and name.is_ray_worker else None

    def _writer(self, node: int, parsed: ParsedLine) -> Process:
        torch_writer, self._torch_writer = self._torch_writer, None
        # The prefix of a Ray actor that is none of vLLM's covers all that vLLM prints in it.
        known = self._by_pid.get((node, parsed.pid or _UNPREFIXED))
        if parsed.pid and ((known and known.name) or parse_name(parsed.name or "")):
            process = self._named(node, parsed.pid, parsed.name)
            if parsed.outer and parse_name(parsed.outer[0]):
                self._place_outer(self._named(node, parsed.outer[1], parsed.outer[0]), process)
            return process
        if parsed.torch_rank is not None:
            self._torch_writer = self.get(node, -1 - parsed.torch_rank)
            return self._torch_writer
        if self._owed and parsed.message.strip():
            owed = self._owed.pop()
            if owed.node == node:
                return owed
        if torch_writer and torch_writer.node == node and _BELOW_TORCH_LINE.match(parsed.message):
            self._torch_writer = torch_writer
            return torch_writer
        nccl = _NCCL_LINE.match(parsed.message) if "NCCL " in parsed.message else None
        if nccl and (writer := self._by_pid.get((node, int(nccl["pid"])))):
            return writer
        process = known or self.get(node, parsed.pid or _UNPREFIXED)
        process.is_unsigned = True
        return process

    def _named(self, node: int, pid: int, name: str | None) -> Process:
        process = self.get(node, pid)
        process.learn_name(parse_name(name or ""))
        process.is_unsigned = False
        return process

    def _place_outer(self, outer: Process, inner: Process) -> None:
        """Handles a line with two prefixes: a parent's and its child's, or writes that collided."""
        if inner.role and outer.role is _PARENTS.get(inner.role):
            if inner.parent is None and inner not in outer.lineage():
                inner.parent = outer
        elif outer.role is inner.role:
            self._owed.append(outer)

    def _learn_settings(self, message: str) -> None:
        needs_version = not (self.is_settled and self.version)
        if needs_version and (found := markers.VERSION.search(message, 0, 140)):
            self.version = found[1]
        if "_parallel_size" in message and markers.SETTINGS_DUMP.search(message, 0, 80):
            # Nested settings, such as a draft model's, repeat some names further on.
            sizes = {k: int(v) for k, v in reversed(markers.PARALLEL_SIZE.findall(message))}
            # A dense model's engines each report a DP size of 1.
            if sizes.get("data") == 1:
                del sizes["data"]
            self._declared = sizes | self._declared if self.is_settled else self._declared | sizes
