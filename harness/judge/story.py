"""A recording, replayed: when its stages began, and what can be wrong within them."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from harness.judge.verdict import Check, Phase
from harness.kinds import Kind
from harness.logs.detector import Detector
from harness.logs.roster import Process
from harness.record.format import EventKind, Line
from harness.record.reader import Recording
from harness.topology import Topology


@dataclass(eq=False)
class Problem:
    kind: Kind
    time: float
    message: str
    process: Process | None = None
    line: int | None = None
    excerpt: list[tuple[int, str]] = field(default_factory=list)
    function: str | None = None
    is_consequence: bool = False
    is_fatal: bool = False  # the server cannot have survived it
    is_machine: bool = False
    check: Check | None = None  # by default, that of the stage in which it happened

    def mentions(self) -> str:
        return "\n".join([self.message, *(text for _, text in self.excerpt)])


class Story:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.manifest: dict[str, Any] = recording.manifest
        self.topology = Topology(
            *(self.manifest["topology"][key] for key in ("dp", "tp", "pp", "ep"))
        )
        self.version: str = self.manifest.get("target", {}).get("version", "")
        # Each is infinite if it never came.
        self.listening = self._time_of(EventKind.LISTENING)
        self.ready = self._time_of(EventKind.READY)
        self.load_done = self._time_of(EventKind.LOAD_DONE)
        self.signalled = self._time_of(EventKind.SIGNAL)
        self.clean_up = self._time_of(EventKind.CLEAN_UP)

        self.detector = Detector(self.topology)
        self.last_line_before_stop: Line | None = None
        for item in recording.replay():
            if not isinstance(item, Line):
                self.detector.feed_event(item)
                continue
            self.detector.feed_line(item)
            if item.time < self.signalled and item.text.strip():
                self.last_line_before_stop = item
        self.roster = self.detector.roster

    @cached_property
    def was_broken_before_stop(self) -> bool:
        """It had crashed or hung, so an unclean stop is no news."""
        times = [exit.time for exit in self.detector.exits]
        times += [finding.time for finding in self.detector.findings if finding.is_fatal]
        times += [event.time for event in self.recording.all(EventKind.GAVE_UP)]
        return any(time < self.signalled for time in times)

    def phase_at(self, time: float) -> Phase:
        """By what the server was doing: it is serving from the moment that it answers."""
        if time >= self.signalled:
            return "shutdown"
        return "serving" if time >= self.listening else "startup"

    def check_at(self, time: float) -> Check:
        """By what had been proven: startup lasts until every engine has generated."""
        if time >= self.signalled:
            return Check.SHUTDOWN
        return Check.LOAD if time >= self.ready else Check.STARTUP

    def _time_of(self, kind: EventKind) -> float:
        event = self.recording.first(kind)
        return event.time if event else math.inf
