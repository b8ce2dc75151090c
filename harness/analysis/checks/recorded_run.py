"""What a check is given to look at."""

import math
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from harness.analysis.checks.problem import Problem
from harness.analysis.checks.server_events import recording_of
from harness.analysis.logs.detector import Detector
from harness.analysis.logs.roster import Process
from harness.analysis.logs.rules import RuleBook
from harness.analysis.logs.servers import detector_for, servers_in
from harness.core.compat.flags import canonical_flag
from harness.core.compat.versions import NEWEST_CHECKED, is_checked
from harness.core.kinds import Kind, Phase
from harness.core.recording.format import (
    AnyEvent,
    EventKind,
    Fields,
    Line,
    Manifest,
    RequestEvent,
    ServerFields,
    TypedKind,
)
from harness.core.recording.reader import Recording
from harness.core.topology import DECODE, Server, Topology
from harness.core.verdict import Check
from harness.scenario.load import Load
from harness.scenario.roles import keys_of_role


class RecordedRun:
    """One launch's recording, replayed through the detector.

    `recording` has the events and lines, `detector` the errors in the log and the exits, and
    `roster` the processes and their ranks. `listening`, `ready`, `load_done`, `signalled` and
    `clean_up` are the times at which the run got that far, and are infinite if it never did.

    With roles, `topology` counts the DP engines of all decoders, as the load meets them. A check of
    processes looks at each of `servers` in turn.
    """

    topology: Topology
    signalled: float

    def __init__(
        self, recording: Recording, rules: RuleBook, reference: Recording | None = None
    ) -> None:
        self._read(recording)
        # The launch whose outputs, and whose score, this one's must match.
        self.reference = reference if asks_for_reference(self.manifest, "outputs") else None
        is_scored = asks_for_reference(self.manifest, "accuracy")
        self.accuracy_reference = reference if is_scored else None
        servers = servers_in(self.manifest)
        decoders = sum(one.is_decoder and not one.is_restarted for one in servers)
        self.topology = replace(self.topology, dp=self.topology.dp * (decoders or 1))
        self.server: Server | None = None
        self.nodes = range(len(self.manifest.get("nodes", ())))
        self.peer_fault: float | None = None  # the time at which another server had its fault

        self.detector = self._new_detector(rules)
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
        self._whole = self
        described = zip(self.manifest.get("servers", ()), self.detector.detectors, strict=False)
        self._servers = [self._of_one_server(*pair) for pair in described]

    def _new_detector(self, rules: RuleBook) -> Detector:
        return detector_for(self.topology, servers_in(self.manifest), rules)

    def _read(self, recording: Recording) -> None:
        self.recording = recording
        self.manifest: Manifest = recording.manifest
        sizes = self.manifest["topology"]
        self.topology = Topology(
            sizes["dp"], sizes["tp"], sizes["pp"], sizes["ep"], sizes.get("dcp", 1)
        )
        self.scenario_keys: dict[str, Any] = self.manifest["scenario"]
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

    def _of_one_server(self, described: ServerFields, detector: Detector) -> "RecordedRun":
        own, server = copy(self), detector.roster.server
        assert server
        own._read(recording_of(server, described, self.recording))
        own.server, own.nodes, own._servers = server, server.nodes, []
        own.detector, own.roster = detector, detector.roster
        own.peer_fault = self.signalled if self.has_fault and not own.has_fault else None
        return own

    @property
    def is_launch(self) -> bool:
        """False with --url, where somebody else has started the server."""
        return "url" not in self.manifest

    @property
    def has_roles(self) -> bool:
        return bool(self._servers)

    @property
    def servers(self) -> list["RecordedRun"]:
        """Each server that was started, as if it had run alone. Without roles, just this run."""
        return [one for one in self._servers if one.recording.first(EventKind.SPAWNED)] or [self]

    def around(self, process: Process | None) -> "RecordedRun":
        """Returns the run of the server that a process belongs to."""
        return next((one for one in self._servers if process and process.node in one.nodes), self)

    def server_named(self, name: str) -> Server:
        return next(one.server for one in self._servers if one.server and one.server.name == name)

    def has_left(self, server: Server) -> bool:
        """Whether a server had the scenario's fault, or exited before it was asked to."""
        own = next(one for one in self._servers if one.server == server)
        return own.has_fault or not own.was_running_at(own.signalled)

    def was_running_at(self, time: float) -> bool:
        spawned = self.recording.first(EventKind.SPAWNED)
        has_exited = any(e.process.is_top and e.time < time for e in self.detector.exits)
        return spawned is not None and spawned.time < time and not has_exited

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

    @property
    def answering_flags(self) -> dict[str, Any]:
        return answering_flags(self.manifest)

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
        if self._whole is not self and self._whole.was_broken_before_stop:
            return True  # it then gets little time for its own stop
        times = [exit.time for exit in self.detector.exits if self.peer_fault is None or exit.code]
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
        if self.has_roles and self.has_fault:  # the other servers go on
            stop, own = self.recording.first(EventKind.SIGNAL), self.around(problem.process)
            if own is self or not own.has_fault:
                return "shutdown" if stop and problem.time >= stop.time else "serving"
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


def answering_flags(manifest: Manifest) -> dict[str, Any]:
    """Returns the `args` of the server that generates, which with roles is a decoder."""
    keys = manifest["scenario"]
    args = (keys_of_role(keys, DECODE) if keys.get("roles") else keys)["args"]
    return {canonical_flag(name): value for name, value in args.items()}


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
