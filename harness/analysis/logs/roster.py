"""Which process is which rank, from prefixes, titles, parents and announcements."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from harness.core.compat import markers, ray
from harness.core.compat.prefixes import ParsedLine, ProcessName, Role, parse_name, parse_title
from harness.core.recording.format import Line
from harness.core.topology import Server, Topology

if TYPE_CHECKING:
    from harness.analysis.logs.findings import Finding


@dataclass(eq=False)
class Process:
    """One process of a run, with all that its titles and lines have shown about it."""

    node: int
    pid: int
    parent: "Process | None" = None
    titles: list[str] = field(default_factory=list)
    name: ProcessName | None = None
    is_top: bool = False  # the process that the harness started
    daemon: str | None = None  # which of Ray's it is, in a cluster that the harness started
    drives: int | None = None  # offline, the DP engine whose `LLM` it holds
    loads_model: bool = False
    announced: tuple[int, int] | None = None  # a rank, and the size of the world that it is in
    local_rank: int | None = None  # as it has announced it
    torch_rank: int | None = None
    is_shared: bool = False  # several ranks print under this one prefix
    is_unsigned: bool = False  # it stands for all output that does not say who wrote it
    uses_vllms_logger: bool = False
    has_exited: bool = False

    @property
    def role(self) -> Role | None:
        return self.name.role if self.name else None

    @property
    def holds_rank(self) -> bool:
        return self.role is Role.WORKER or self.loads_model or self.announced is not None

    @property
    def is_vital(self) -> bool:
        """False for helpers, such as compilers, which come and go as they please."""
        is_named = (self.name, self.drives, self.daemon) != (None, None, None)
        return self.is_top or self.holds_rank or is_named

    @property
    def is_rays(self) -> bool:
        """Whether it is a daemon of Ray's, or a child of one that runs nothing of vLLM's."""
        return bool(next((p.daemon for p in self.lineage() if p.is_vital), None))

    def learn_name(self, name: ProcessName | None) -> None:
        """Merges in a name: a worker's grows as its groups form, and a title can lag behind."""
        known = self.name
        if name is None or name is known:
            return
        if known and known.role is name.role:
            stated = {key: value for key, value in vars(name).items() if value is not None}
            stated["is_ray_worker"] |= known.is_ray_worker
            merged = replace(known, **stated)
            name = name if merged == name else merged
        self.name = name

    def lineage(self) -> Iterator["Process"]:
        """Yields the process and then its ancestors."""
        process: Process | None = self
        while process:
            yield process
            process = process.parent


class Roster:
    """The processes of a run, and which rank each of them is."""

    def __init__(self, topology: Topology, server: Server | None = None) -> None:
        self.topology, self.server = topology, server
        self._processes: list[Process] = []
        self._by_pid: dict[tuple[int, int], Process] = {}

    @property
    def processes(self) -> list[Process]:
        return self._processes

    @property
    def rosters(self) -> list["Roster"]:
        """That of each server, of which there are several only with roles."""
        return [self]

    def of_node(self, node: int) -> "Roster":
        return self

    def get(self, node: int, pid: int) -> Process:
        return self._by_pid.get((node, pid)) or self._add(node, pid)

    def see_process(self, node: int, pid: int, ppid: int, title: str) -> None:
        process = self.get(node, pid)
        if process.has_exited:  # the pid has been given out again
            process = self._add(node, pid)
        process.parent = self._by_pid.get((node, ppid))
        process.titles.append(title)
        # A forked helper keeps its parent's title without being a second such process.
        if not self._has_inherited(process, title):
            process.learn_name(parse_title(title))
            if process.parent and process.parent.daemon:
                process.daemon = ray.daemon_in(title) or process.daemon

    def see_line(self, line: Line, parsed: ParsedLine) -> Process:
        """Learns from a line, and returns the process that it belongs to."""
        process = self.get(line.node, line.pid)
        # A forked child prints under its parent's prefix. Any other prefix outranks the writer,
        # since Ray's driver prints on behalf of its workers.
        is_inherited = any(p.pid == parsed.pid and p is not process for p in process.lineage())
        if parsed.name and parsed.pid and not is_inherited:
            process = self.get(line.node, parsed.pid)
            process.learn_name(parse_name(parsed.name))
        self._learn_from(process, parsed)
        return process

    @property
    def holders(self) -> list[Process]:
        """The processes that run a rank."""
        return [process for process in self.processes if process.holds_rank]

    @property
    def world_size(self) -> int | None:
        return self.topology.world_size

    def rank(self, process: Process) -> int | None:
        """The global rank, or None where the evidence does not decide it."""
        if not process.holds_rank:
            return None
        engine, within = self.engine(process), self._rank_within_engine(process)
        if engine is None or within is None:
            return None
        return engine * self.topology.ranks_per_engine + within

    def rank_of(self, finding: "Finding") -> int | None:
        """The rank on which an error happened."""
        return None if finding.is_relayed else self.rank(finding.process)

    def blamed_rank(self, finding: "Finding") -> int | None:
        """The rank that a line names."""
        writer, blamed = finding.process, finding.blamed
        if "pid" in blamed:
            named = self._by_pid.get((writer.node, blamed["pid"]))
            rank = self.rank(named) if named else None
        elif "worker" in blamed:
            rank = self.worker_rank(writer, blamed["worker"])
        else:
            rank = blamed.get("rank")
        return rank if rank is not None and rank < (self.world_size or rank + 1) else None

    def worker_rank(self, parent: Process, index: int) -> int | None:
        engine = self.engine(parent)
        return None if engine is None else engine * self.topology.ranks_per_engine + index

    def position(self, rank: int) -> str:
        return self.topology.position(rank)

    def engine(self, process: Process) -> int | None:
        """Returns the index of the DP engine that a process belongs to."""
        if self.topology.dp == 1:
            return 0
        for ancestor in process.lineage():
            if ancestor.drives is not None:
                return ancestor.drives
        # The engines of a dense model each number their ranks from 0, in a world of their own.
        if process.announced and process.announced[1] > self.topology.ranks_per_engine:
            return process.announced[0] // self.topology.ranks_per_engine
        names = (ancestor.name for ancestor in process.lineage())
        return next((name.dp for name in names if name and name.dp is not None), None)

    def label(self, process: Process) -> str:
        """A name for people and for the process's log file."""
        if not (server := self.server):
            return self._label(process, process.node)
        if server.is_router:
            return server.name if process.is_top else f"{server.name}-pid{process.pid}"
        return f"{server.name}-{self._label(process, process.node - server.nodes.start)}"

    def _label(self, process: Process, node: int) -> str:
        if (rank := self.rank(process)) is not None:
            return f"rank{rank}"
        if process.role is Role.ENGINE and (engine := self.engine(process)) is not None:
            return f"engine{engine}"
        if process.name and process.role is Role.API_SERVER:
            return f"api-server{process.name.index or 0}"
        if process.role is Role.COORDINATOR:
            return "coordinator"
        if process.drives is not None:
            return f"driver{process.drives}"
        if process.daemon:
            return f"node{node}-ray-{process.daemon}".replace("ray-raylet", "raylet")
        if process.is_top:
            return f"launcher{node}"
        return f"node{node}-pid{process.pid}"

    def _has_inherited(self, process: Process, title: str) -> bool:
        if process.parent:
            return any(title in ancestor.titles for ancestor in process.parent.lineage())
        # An orphan's parent can have gone before it was seen.
        others = (p for p in self.processes if p.node == process.node and p is not process)
        return not process.is_top and any(title in other.titles for other in others)

    def _learn_from(self, process: Process, parsed: ParsedLine) -> None:
        if parsed.site and not process.uses_vllms_logger:
            process.uses_vllms_logger = not markers.AT_IMPORT.match(parsed.message)
        if parsed.torch_rank is not None:
            process.torch_rank = parsed.torch_rank
        if parsed.level not in ("INFO", "DEBUG") or process.role is Role.COORDINATOR:
            return
        process.loads_model |= bool(markers.LOADS_MODEL.match(parsed.message))
        for pattern in markers.RANK_ANNOUNCEMENTS:
            if found := pattern.match(parsed.message):
                rank, size = int(found["rank"]), int(found["size"])
                known = process.announced
                process.is_shared |= known is not None and known[1] == size and known[0] != rank
                # Under DP a rank first announces its place within its engine.
                if known is None or size >= known[1]:
                    process.announced = (rank, size)
                if local := found.groupdict().get("local"):
                    process.local_rank = int(local)

    def _rank_within_engine(self, process: Process) -> int | None:
        size, name = self.topology.ranks_per_engine, process.name
        if size == 1:
            return 0
        if name and (name.tp is not None or name.pp is not None):
            return (name.pp or 0) * self.topology.tp + (name.tp or 0)
        if process.announced:
            return process.announced[0] % size
        if name and name.role is Role.WORKER and name.index is not None:
            return name.index
        if process.torch_rank is not None:
            return process.torch_rank % size
        # In V0 the driver is rank 0, and starts the other workers in the order of their ranks.
        if name and name.is_v0_worker and process.parent:
            workers = [p for p in self.processes if p.name and p.name.is_v0_worker]
            return 1 + workers.index(process)
        return None if process.role is Role.WORKER else 0

    def _add(self, node: int, pid: int) -> Process:
        process = self._by_pid[node, pid] = Process(node, pid)
        self.processes.append(process)
        return process
