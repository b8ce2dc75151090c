"""What a check is given to look at."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from harness.analysis.checks.problem import Problem
from harness.analysis.logs.detector import Detector
from harness.analysis.logs.roster import Process, Roster
from harness.analysis.logs.rules import RuleBook
from harness.core.compat.versions import NEWEST_CHECKED, is_checked
from harness.core.kinds import Kind, Phase
from harness.core.recording.format import (
    AnyEvent,
    EventKind,
    Fields,
    Line,
    Manifest,
    RequestEvent,
    TypedKind,
)
from harness.core.recording.reader import Recording
from harness.core.topology import Topology
from harness.core.verdict import Check
from harness.scenario.load import Load


class RecordedRun:
    """One launch's recording, replayed through the detector.

    `recording` has the events and lines, `detector` the errors in the log and the exits, and
    `roster` the processes and their ranks. `listening`, `ready`, `load_done`, `signalled` and
    `clean_up` are the times at which the run got that far, and are infinite if it never did.
    """

    def __init__(
        self, recording: Recording, rules: RuleBook, reference: Recording | None = None
    ) -> None:
        self.recording = recording
        self.manifest: Manifest = recording.manifest
        sizes = self.manifest["topology"]
        self.topology = Topology(
            sizes["dp"], sizes["tp"], sizes["pp"], sizes["ep"], sizes.get("dcp", 1)
        )
        self.scenario_keys: dict[str, Any] = self.manifest["scenario"]
        # The launch whose outputs, and whose score, this one's must match.
        self.reference = reference if asks_for_reference(self.manifest, "outputs") else None
        is_scored = asks_for_reference(self.manifest, "accuracy")
        self.accuracy_reference = reference if is_scored else None
        self.entrypoint: str = self.scenario_keys["entrypoint"]
        self.version: str = self.manifest.get("target", {}).get("version", "")
        self.listening = self._time_of(EventKind.LISTENING)
        self.ready = self._time_of(EventKind.READY)
        self.load_done = self._time_of(EventKind.LOAD_DONE)
        signal, fault = recording.first(EventKind.SIGNAL), recording.first(EventKind.FAULT)
        ends: list[AnyEvent | None] = [signal, fault, recording.first(EventKind.FINISHED)]
        self.end = min(filter(None, ends), key=lambda event: event.time, default=None)
        # The fields of `end`, if it is of that kind.
        self.stop = signal.fields if signal and signal is self.end else None
        self.fault = fault.fields if fault and fault is self.end else None
        self.signalled = self.end.time if self.end else math.inf
        self.clean_up = self._time_of(EventKind.CLEAN_UP)

        self.detector = Detector(Roster(self.topology), rules)
        self.last_line_before_stop: Line | None = None
        self.last_lines: dict[Process, Line] = {}
        for item in recording.replay():
            if not isinstance(item, Line):
                self.detector.feed_event(item)
                continue
            process = self.detector.feed_line(item)
            if item.time < self.signalled and item.text.strip():
                self.last_line_before_stop = self.last_lines[process] = item
        self.roster = self.detector.roster

    @property
    def has_fault(self) -> bool:
        """Whether the harness sent a rank the signal of the scenario's `fault`."""
        return self.fault is not None

    @property
    def was_evicted(self) -> bool:
        """Whether the cluster ended the job."""
        return any(e.fields.get("evicted") for e in self.recording.all(EventKind.MACHINE_ERROR))

    @property
    def stopped_when(self) -> str | None:
        """The `when` of the request to stop, if that is what ended the work."""
        return self.stop.get("when") if self.stop else None

    @property
    def was_stopped_starting(self) -> bool:
        """Whether the scenario had the server stopped during its startup."""
        return self.stopped_when == "startup"

    @property
    def has_finished_well(self) -> bool:
        """Whether offline work came to its end, and its top process exited with 0."""
        codes = [exit.code for exit in self.detector.exits if exit.process.is_top]
        return self.end is not None and self.end.kind == EventKind.FINISHED and codes == [0]

    @property
    def is_stop_judged(self) -> bool:
        """Whether leftovers count. A failed startup gets no time for a proper shutdown."""
        return self.listening < math.inf or self.was_stopped_starting

    @cached_property
    def loads(self) -> list[Load]:
        """The patterns of the scenario's load and of further ones, as far as there was time."""
        given = [] if self.entrypoint == "script" else self.scenario_keys["load"]
        listed = given if type(given) is list else [given]
        for further in self.recording.all(EventKind.NEXT_LOAD):
            listed = listed + further.fields["load"]
        cut = self.recording.first(EventKind.LOAD_CUT)
        return [
            Load.model_validate(keys) for keys in listed[: cut.fields["patterns"] if cut else None]
        ]

    @cached_property
    def pooling_api(self) -> str | None:
        return next((load.api for load in self.loads if load.is_pooling), None)

    @cached_property
    def requests_by_pattern(self) -> dict[int, list[RequestEvent]]:
        requests: dict[int, list[RequestEvent]] = {index: [] for index in range(len(self.loads))}
        for request in self.recording.all(EventKind.REQUEST):
            if request.fields["stage"] == "load":
                requests[request.fields["pattern"]].append(request)
        return requests

    @cached_property
    def was_broken_before_stop(self) -> bool:
        """Whether vLLM had crashed or hung, so that an unclean shutdown is to be expected."""
        if self.entrypoint == "script" and self.has_finished_well:
            return False  # it stops its engines before it exits
        times = [exit.time for exit in self.detector.exits]
        times += [finding.time for finding in self.detector.findings if finding.is_fatal]
        times += [event.time for event in self.recording.all(EventKind.GAVE_UP)]
        return any(time < self.signalled for time in times)

    def phase_of(self, problem: Problem) -> Phase | None:
        """Returns what the server was doing. It is serving from the moment that it answers."""
        is_of_the_run = problem.kind in (Kind.MACHINE, Kind.INTERRUPTED, Kind.BAD_CONFIG)
        if is_of_the_run and not problem.finding:
            return None
        is_of_the_start = (
            problem.kind in (Kind.WRONG_TOPOLOGY, Kind.UNPROVEN) and problem.time <= self.ready
        )
        if is_of_the_start or problem.time < min(self.listening, self.signalled):
            return "startup"
        return "shutdown" if problem.time >= self.signalled else "serving"

    def container_of(self, node: int) -> str | None:
        return None

    def file_of(self, node: int) -> str | None:
        return None  # all nodes share combined.log

    def check_of(self, problem: Problem) -> Check:
        """Returns the status that a problem counts towards.

        Unless the problem names one, its time decides. Startup lasts until every engine has
        generated.
        """
        if problem.check:
            return problem.check
        if problem.time >= self.signalled:
            return Check.SHUTDOWN
        return Check.LOAD if problem.time >= self.ready else Check.STARTUP

    def _time_of(self, kind: TypedKind[..., Fields]) -> float:
        event = self.recording.first(kind)
        return event.time if event else math.inf


def asks_for_reference(manifest: Manifest, *sections: str) -> bool:
    return any((manifest["scenario"].get(name) or {}).get("reference") for name in sections)


def not_shown(run: RecordedRun, failure: Problem, subject: str, looked_for: str) -> Problem:
    """Returns the problem for evidence that was looked for and not found.

    That never passes. It is `failure` for a release whose wording was checked, and for a newer one
    it is `unproven`, which is not vLLM's fault.
    """
    if is_checked(run.version):
        return failure
    message = (
        f"{subject} is unproven: found no {looked_for}. vLLM {run.version} is newer than "
        f"{NEWEST_CHECKED}, the newest whose wording was checked"
    )
    return replace(failure, kind=Kind.UNPROVEN, message=message, is_machine=True)
