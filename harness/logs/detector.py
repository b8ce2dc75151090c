"""The one reader of lines and process events. A run feeds it live; the judge replays into it."""

from dataclasses import dataclass

from harness.dialect.prefixes import parse_line
from harness.logs.evidence import Evidence
from harness.logs.findings import Finding, FindingReader
from harness.logs.roster import Process, Roster
from harness.record.format import Event, EventKind, Line
from harness.topology import Topology


@dataclass(frozen=True)
class Exit:
    process: Process
    time: float
    code: int | None  # negative for a signal; None where the kernel did not tell


class Detector:
    def __init__(self, topology: Topology) -> None:
        self.roster = Roster(topology)
        self.evidence = Evidence()
        self.exits: list[Exit] = []  # of the processes that vLLM cannot do without
        self.has_crashed = False  # meaningful only until the server is asked to stop
        self._readers: dict[Process, FindingReader] = {}

    @property
    def findings(self) -> list[Finding]:
        found = (finding for reader in self._readers.values() for finding in reader.findings)
        return sorted(found, key=lambda finding: (finding.time, finding.line))

    def feed_line(self, line: Line) -> Process:
        """Returns the process that the line belongs to."""
        for part in parse_line(line.text):
            process = self.roster.see_line(line, part)
            self.evidence.feed(part)
            reader = self._readers.get(process)
            if reader is None:
                reader = self._readers[process] = FindingReader(process)
            reader.feed(line, part)
            self.has_crashed |= reader.has_fatal
        return process

    def feed_event(self, event: Event) -> None:
        if event.kind == EventKind.SPAWNED:
            self.roster.get(event["node"], event["pid"]).is_top = True
        elif event.kind == EventKind.PROCESS:
            self.roster.see_process(event["node"], event["pid"], event["ppid"], event["title"])
        elif event.kind == EventKind.EXIT:
            process = self.roster.get(event["node"], event["pid"])
            process.has_exited = True
            if process.is_vital:
                self.exits.append(Exit(process, event.time, event["code"]))
                self.has_crashed = True
