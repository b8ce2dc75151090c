"""As much of a recording's log as a page can hold, by process, in one pass."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

from harness.analysis.logs.roster import Process, Roster
from harness.analysis.logs.servers import roster_for, servers_in
from harness.core.compat.prefixes import ParsedLine, parse_line
from harness.core.recording.format import (
    COMBINED_LOG,
    LINE_INDEX,
    Event,
    EventKind,
    ExitFields,
    Line,
    PidFields,
)
from harness.core.recording.reader import Recording
from harness.core.text import printable, shorten
from harness.core.topology import Topology

LONGEST_LINE = 2000
_LEAST_QUOTA = 10
_PARTS = 6  # of a writer's quota: head, tail, errors, marks of a rank, before and after a cause
_ERROR_WORDS = re.compile(r"\bERROR\b|\bCRITICAL\b|Traceback \(most|Error\b|Fatal|terminate called")

_Writer = tuple[bytes, bytes]  # a node and a pid
_Raw = tuple[int, float, bytes]


class ExcerptLine(NamedTuple):
    """One log line as the page shows it. page.js reads the fields by position."""

    number: int  # in combined.log
    time: float
    text: str
    head: int  # the length of its prefix and its logger's header
    is_error_line: bool
    left_out: int  # of its writer's lines, just before it


@dataclass
class Lane:
    """One process on the page: its log lines, its start and its exit. Helpers share a lane."""

    label: str
    position: str = ""
    lines: list[ExcerptLine] = field(default_factory=list)
    total: int = 0
    active: set[float] = field(default_factory=set)  # when it printed, the lines left out too
    started: float | None = None
    exit: Event[ExitFields] | None = None


class _LineSampler:
    """Keeps a process's first and last lines, its first errors, and those around the causes."""

    def __init__(self, quota: int) -> None:
        self.kept: dict[int, _Raw] = {}  # by their place among this writer's lines
        self.recent: deque[_Raw] = deque(maxlen=quota)
        self.active: set[float] = set()
        self.count = 0
        self.quota = self.to_keep = self.errors = self.marks = quota

    def add(self, row: _Raw) -> None:
        self.count += 1
        self.recent.append(row)
        text = row[2]
        if self.to_keep:
            self.to_keep -= 1
        elif self.errors and (b"ERROR" in text or b"Error" in text or b"Traceback" in text):
            self.errors -= 1
        elif self.marks and (b"world_size=" in text or b"load model" in text):
            self.marks -= 1
        else:
            self.active.add(round(row[1], 2))
            return
        self.kept[self.count] = row

    def keep_context(self) -> None:
        """Keeps the lines just before this moment, and as many after it."""
        self.kept.update(enumerate(self.recent, self.count - len(self.recent) + 1))
        self.to_keep = self.quota


def lanes_of(recording: Recording, lines: Collection[int], budget: int) -> list[Lane]:
    """Splits a recording's log by process, keeping about `budget` bytes.

    `lines` are the numbers of the causes' lines, whose context is always kept.
    """
    keys = recording.manifest["topology"]
    servers = servers_in(recording.manifest)
    roster = roster_for(Topology(keys["dp"], keys["tp"], keys["pp"], keys["ep"]), servers)
    started, exits = _starts_and_exits(recording, roster)
    samplers = _sample(recording, lines, budget)
    rows = [
        (Line(number, time, int(node), int(pid), raw.decode(errors="replace")), place - before - 1)
        for (node, pid), sampler in samplers.items()
        for places in [sorted(sampler.kept)]
        for before, place in zip([0, *places], places, strict=False)
        for number, time, raw in [sampler.kept[place]]
    ]
    shown: dict[Process, list[ExcerptLine]] = defaultdict(list)
    for line, left_out in sorted(rows, key=lambda row: row[0].number):
        parts = parse_line(line.text)
        process = [roster.see_line(line, part) for part in parts][-1]
        shown[process].append(_shown(line, parts, left_out))

    lanes: dict[str, Lane] = {}
    for process in roster.processes:
        if not (process.is_vital or process in shown):
            continue
        rank, label, own = roster.rank(process), roster.label(process), roster.of_node(process.node)
        is_helper = not (process.is_vital or any(s.number in lines for s in shown[process]))
        label = "others" if is_helper else label
        lane = lanes.setdefault(label, Lane(label, "" if rank is None else own.position(rank)))
        lane.lines = sorted([*lane.lines, *shown[process]])
        lane.total += sum(1 + line.left_out for line in shown[process])
        sampler = samplers.get((b"%d" % process.node, b"%d" % process.pid))
        lane.active |= {
            *(line.time for line in shown[process]),
            *(sampler.active if sampler else ()),
        }
        if not is_helper:
            lane.started, lane.exit = started.get(process), exits.get(process)
    for own in roster.rosters:  # a rank that never started gets a lane too
        if not (own.server and (own.server.is_router or own.server.is_restarted)):
            prefix = f"{own.server.name}-" if own.server else ""
            for rank in range(own.topology.world_size):
                label = f"{prefix}rank{rank}"
                lanes.setdefault(label, Lane(label, own.position(rank)))
    return sorted(lanes.values(), key=partial(_order, [server.name for server in servers]))


def _starts_and_exits(
    recording: Recording, roster: Roster
) -> tuple[dict[Process, float], dict[Process, Event[ExitFields]]]:
    """Adds the recording's processes to the roster, and returns their starts and their exits."""
    started: dict[Process, float] = {}
    exits: dict[Process, Event[ExitFields]] = {}
    for event in recording.events:
        if EventKind.PROCESS.matches(event):
            roster.see_process(
                event.fields["node"],
                event.fields["pid"],
                event.fields["ppid"],
                event.fields["title"],
            )
        elif event.kind not in (EventKind.SPAWNED, EventKind.DRIVER, EventKind.EXIT):
            continue
        who = cast(PidFields, event.fields)
        process = roster.get(who["node"], who["pid"])
        started.setdefault(process, event.time)
        process.is_top |= event.kind == EventKind.SPAWNED
        if EventKind.DRIVER.matches(event):
            process.drives = event.fields["engine"]
        elif EventKind.EXIT.matches(event):
            exits.setdefault(process, event)
    return started, exits


def _sample(
    recording: Recording, lines: Collection[int], budget: int
) -> dict[_Writer, _LineSampler]:
    """Reads the log once, and returns the lines kept for each process."""
    writers = Counter(writer for _, writer in _index(recording))
    total, size = writers.total(), (recording.folder / COMBINED_LOG).stat().st_size
    room = budget // max(20, min(LONGEST_LINE, size // max(1, total)))
    busy_writers = sum(count > _LEAST_QUOTA for count in writers.values())
    quota = total if total <= room else max(_LEAST_QUOTA, room // max(1, busy_writers) // _PARTS)
    samplers = {writer: _LineSampler(quota) for writer in writers}
    # A hang has no line, so there the place to look at is where the harness stopped waiting.
    ends = (recording.first(kind) for kind in (EventKind.GAVE_UP, EventKind.FAULT))
    moment = min((event.time for event in ends if event), default=float("inf"))
    rows = zip(_index(recording), recording.raw_lines(), strict=False)
    for number, ((stamp, writer), raw) in enumerate(rows, 1):
        time = float(stamp)
        if number in lines or time >= moment:
            moment = moment if time < moment else float("inf")
            for sampler in samplers.values():
                sampler.keep_context()
        if writer in samplers:  # a run that is still going on may have a new one
            samplers[writer].add((number, time, raw[: 4 * LONGEST_LINE]))
    for sampler in samplers.values():
        sampler.keep_context()
    return samplers


def _index(recording: Recording) -> Iterator[tuple[bytes, _Writer]]:
    """Yields the time and the writer of each log line."""
    with (recording.folder / LINE_INDEX).open("rb") as rows:
        next(rows, None)
        for row in rows:
            if row.endswith(b"\n"):
                time, node, pid, *_ = row.split(b"\t")
                yield time, (node, pid)


def _shown(line: Line, parts: Sequence[ParsedLine], left_out: int) -> ExcerptLine:
    text, last = printable(line.text.rstrip("\r").replace("\r", " ⏎ ")), parts[-1]
    message = printable(last.message)
    head = len(text) - len(message) if len(parts) == 1 and text.endswith(message) else 0
    is_error = last.level in ("ERROR", "CRITICAL")
    is_error_line = is_error or (last.level is None and _ERROR_WORDS.search(text) is not None)
    return ExcerptLine(
        line.number, line.time, shorten(text, LONGEST_LINE), head, is_error_line, left_out
    )


def _order(servers: list[str], lane: Lane) -> tuple[int, int, int, str]:
    """Keeps each server's lanes together. The name of a restarted one is the longer match."""
    own = max((s for s in servers if f"{lane.label}-".startswith(f"{s}-")), key=len, default="")
    label = lane.label.removeprefix(f"{own}-")
    kinds = ("rank", "engine", "driver", "coordinator", "api-server", "launcher", "node", "")
    kind = next(number for number, kind in enumerate(kinds) if label.startswith(kind))
    return [*servers, ""].index(own), kind, len(label), label
