"""The one reader of lines and process events. A run feeds it live; the judge replays into it."""

from dataclasses import dataclass

from harness.dialect import xids
from harness.dialect.prefixes import parse_line
from harness.logs.evidence import Evidence
from harness.logs.findings import Finding, FindingList
from harness.logs.reader import FindingReader
from harness.logs.roster import Process, Roster
from harness.logs.rules import RuleBook
from harness.logs.timeline import Timeline
from harness.record.format import AnyEvent, EventKind, Line


@dataclass(frozen=True)
class Exit:
    process: Process
    time: float
    code: int | None  # negative for a signal; None where the kernel did not tell
    is_oom: bool = False  # the kernel's OOM killer took it


class Detector:
    def __init__(self, roster: Roster, rules: RuleBook, timeline: Timeline | None = None) -> None:
        self.roster = roster
        self.evidence = Evidence()
        self.timeline = timeline or Timeline()
        self.exits: list[Exit] = []  # of the processes that vLLM cannot do without
        self.has_crashed = False  # meaningful only until the server is asked to stop
        self.has_fatal_error = False  # in the log
        self.rules = rules
        self._findings = FindingList()
        self._readers: dict[Process, FindingReader] = {}

    @property
    def findings(self) -> list[Finding]:
        return self._findings.all()

    def feed_line(self, line: Line) -> Process:
        """Returns the process that the line belongs to."""
        for part in parse_line(line.text):
            process = self.roster.see_line(line, part)
            self.evidence.feed(part, process)
            reader = self._readers.get(process)
            if reader is None:
                reader = FindingReader(process, self.rules, self._findings, self.timeline)
                self._readers[process] = reader
            self.timeline.feed(line, part)
            reader.feed(line, part)
            self.has_fatal_error |= reader.has_fatal
            self.has_crashed |= reader.has_fatal
        return process

    def feed_event(self, event: AnyEvent) -> None:
        if EventKind.SPAWNED.matches(event):
            self.roster.get(event.fields["node"], event.fields["pid"]).is_top = True
        elif EventKind.PROCESS.matches(event):
            self.roster.see_process(
                event.fields["node"],
                event.fields["pid"],
                event.fields["ppid"],
                event.fields["title"],
            )
        elif EventKind.DRIVER.matches(event):
            self.roster.get(event.fields["node"], event.fields["pid"]).drives = event.fields[
                "engine"
            ]
        elif EventKind.EXIT.matches(event):
            process = self.roster.get(event.fields["node"], event.fields["pid"])
            process.has_exited = True
            if process.is_vital:
                self.exits.append(
                    Exit(process, event.time, event.fields["code"], "oom" in event.fields)
                )
                self.has_crashed = True
        elif EventKind.GPU_EVENT.matches(event):
            self.has_crashed |= xids.is_of_hardware(event.fields)
