"""Reading a launch with roles, in which each server numbers its own ranks and has its own log."""

from collections.abc import Sequence

from harness.analysis.logs.detector import Detector
from harness.analysis.logs.findings import Finding
from harness.analysis.logs.roster import Process, Roster
from harness.analysis.logs.rules import RuleBook
from harness.core.compat.prefixes import ParsedLine
from harness.core.recording.format import AnyEvent, Line, Manifest
from harness.core.topology import Server, Topology


class RosterOfServers(Roster):
    """The processes of all servers. Each question goes to the roster of the one it is about."""

    def __init__(self, topology: Topology, servers: Sequence[Server]) -> None:
        super().__init__(topology)
        self._rosters = [Roster(server.topology, server) for server in servers]
        self._by_node = {
            node: roster
            for server, roster in zip(servers, self._rosters, strict=True)
            for node in server.nodes
        }

    @property
    def rosters(self) -> list[Roster]:
        return self._rosters

    @property
    def processes(self) -> list[Process]:
        return [process for roster in self._rosters for process in roster.processes]

    def of_node(self, node: int) -> Roster:
        return self._by_node[node]

    def get(self, node: int, pid: int) -> Process:
        return self.of_node(node).get(node, pid)

    def see_process(self, node: int, pid: int, ppid: int, title: str) -> None:
        self.of_node(node).see_process(node, pid, ppid, title)

    def see_line(self, line: Line, parsed: ParsedLine) -> Process:
        return self.of_node(line.node).see_line(line, parsed)

    def rank(self, process: Process) -> int | None:
        return self.of_node(process.node).rank(process)

    def blamed_rank(self, finding: Finding) -> int | None:
        return self.of_node(finding.process.node).blamed_rank(finding)

    def engine(self, process: Process) -> int | None:
        return self.of_node(process.node).engine(process)

    def label(self, process: Process) -> str:
        return self.of_node(process.node).label(process)


class DetectorOfServers(Detector):
    """A detector for each server, since one's stop or crash says nothing of another's errors."""

    def __init__(self, roster: RosterOfServers, rules: RuleBook) -> None:
        self._detectors = {own: Detector(own, rules) for own in roster.rosters}
        first_decoder = next(
            one for own, one in self._detectors.items() if own.server and own.server.is_decoder
        )
        super().__init__(roster, rules, first_decoder.timeline)

    @property
    def detectors(self) -> list[Detector]:
        return list(self._detectors.values())

    @property
    def findings(self) -> list[Finding]:
        found = (finding for detector in self.detectors for finding in detector.findings)
        return sorted(found, key=lambda finding: finding.time)

    def feed_line(self, line: Line) -> Process:
        own = self._detectors[self.roster.of_node(line.node)]
        process = own.feed_line(line)
        self.has_crashed |= own.has_crashed
        self.has_fatal_error |= own.has_fatal_error
        return process

    def feed_event(self, event: AnyEvent) -> None:
        node = event.fields.get("node")
        if not isinstance(node, int):
            super().feed_event(event)
            return
        own = self._detectors[self.roster.of_node(node)]
        known = len(own.exits)
        own.feed_event(event)
        self.exits += own.exits[known:]
        self.has_crashed |= own.has_crashed


def roster_for(topology: Topology, servers: Sequence[Server]) -> Roster:
    return RosterOfServers(topology, servers) if servers else Roster(topology)


def detector_for(topology: Topology, servers: Sequence[Server], rules: RuleBook) -> Detector:
    roster = roster_for(topology, servers)
    if isinstance(roster, RosterOfServers):
        return DetectorOfServers(roster, rules)
    return Detector(roster, rules)


def servers_in(manifest: Manifest) -> list[Server]:
    return [
        Server(
            one["role"],
            one["replica"],
            range(one["nodes"][0], one["nodes"][-1] + 1),
            Topology(**one["topology"]),
            one["is_restarted"],
        )
        for one in manifest.get("servers", ())
    ]


def node_names(manifest: Manifest) -> list[str]:
    """Names each node of a launch, such as `node 1`, `decode0` or `prefill0, node 1`."""
    return [
        f"{server.name}, node {number}" if len(server.nodes) > 1 else server.name
        for server in servers_in(manifest)
        for number in range(len(server.nodes))
    ] or [f"node {number}" for number in range(len(manifest["nodes"]))]
