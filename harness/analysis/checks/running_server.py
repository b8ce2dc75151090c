"""What differs in judging a server that somebody else started: much of it is out of sight.

Its counters also count other clients' requests, or only one of the servers behind a balancer.
They then prove nothing either way, and the verdict lists what rests on them as not run.
"""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.log_files.roster import LogOnlyRoster
from harness.analysis.logs.detector import Detector
from harness.analysis.logs.roster import Process
from harness.analysis.logs.rules import RuleBook
from harness.core.compat.idle import holds_requests
from harness.core.compat.prefixes import ParsedLine
from harness.core.kinds import Kind, Phase
from harness.core.recording.format import AnyEvent, EventKind, Line, Manifest
from harness.core.recording.reader import Recording
from harness.core.text import counted
from harness.core.verdict import Check, Status, Verdict

OUT_OF_SIGHT = {
    "startup": "the server was already up",
    "shutdown": "the server is left running",
    "its flags": "its API does not show TP, PP, EP, the mode, `args` or `env`",
    "its processes and GPUs": "only a launch sees exits, memory and Xids",
}
NO_LOG = {"its log": "none is followed; add --server-log or --server-log-command"}
_PINNED = "one_rank"  # the pattern that only the counters can check


class _JoinedRoster(LogOnlyRoster):
    """A roster for a log without the startup, so the parallel sizes come from the scenario."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        sizes = manifest["topology"]
        named = {"data": sizes["dp"], "tensor": sizes["tp"], "pipeline": sizes["pp"]}
        self._declared = {name: size for name, size in named.items() if size > 1}

    def see_line(self, line: Line, parsed: ParsedLine) -> Process:
        self.forget_conclusions()  # ranks are asked for while the log grows
        return super().see_line(line, parsed)


def detector_of_logs(manifest: Manifest, rules: RuleBook) -> Detector:
    return Detector(_JoinedRoster(manifest), rules)


class RunningServerRun(RecordedRun):
    """A recording of --url, without the counts that cannot be put down to its own requests."""

    def __init__(self, recording: Recording, rules: RuleBook) -> None:
        self.whole_recording = recording
        counters = recording.first(EventKind.COUNTERS)
        self.doubt = counters.fields["doubt"] if counters else None
        self.others = _other_clients(recording)
        shown = copy(recording)
        if self.doubt or self.others or not counters:
            own = (self._without_counts(event) for event in recording.events)
            shown.events = [event for event in own if event]
        super().__init__(shown, rules)

    def _new_detector(self, rules: RuleBook) -> Detector:
        return detector_of_logs(self.manifest, rules)

    def phase_of(self, problem: Problem) -> Phase | None:
        return super().phase_of(problem) and "serving"

    def check_of(self, problem: Problem) -> Check:
        return Check.LOAD

    def container_of(self, node: int) -> str | None:
        logs = (log.fields["writers"] for log in self.recording.all(EventKind.FOLLOWED_LOG))
        return next((writers[str(node)] for writers in logs if str(node) in writers), None)

    def _without_counts(self, event: AnyEvent) -> AnyEvent | None:
        # Whoever's tokens an engine of one server has generated, it works.
        if event.kind == EventKind.IDLE or (event.kind == EventKind.ENGINES and self.doubt):
            return None
        if event.kind not in (EventKind.PATTERN_DONE, EventKind.ACCURACY, EventKind.LOAD_DONE):
            return event
        fields: dict[str, Any] = dict(event.fields)
        for name in ("errors", "by_engine", "corrupted", "lacks_counter"):
            fields.pop(name, None)
        if "code" in fields:  # another program's requests, whose statuses the relay has counted
            fields["responses"] = {k: n for k, n in fields["responses"].items() if k != "error"}
            fields |= {"tokens": 0, "lacks_counter": "2xx" in fields["responses"]}
        elif "pattern" in fields and _patterns(self.whole_recording)[fields["pattern"]] == _PINNED:
            fields["tokens"] = sum(
                request.fields["tokens"] or 0
                for request in self.whole_recording.all(EventKind.REQUEST)
                if request.fields["stage"] == "load"
                and request.fields["pattern"] == fields["pattern"]
            )
        return replace(event, fields=fields)


def _patterns(recording: Recording) -> list[str]:
    loads = recording.manifest["scenario"]["load"]
    return [load["pattern"] for load in (loads if isinstance(loads, list) else [loads])]


def _other_clients(recording: Recording) -> str | None:
    """Says what shows that the server had requests of others, if anything does."""
    counters = recording.first(EventKind.COUNTERS)
    if counters and (more := counters.fields["finished"] - counters.fields["sent"]) > 0:
        return f"it finished {counted(more, 'request')} more than this run sent"
    if (server := recording.manifest.get("running_server")) and server["was_busy"]:
        return "it had requests before this run sent any"
    for look in recording.all(EventKind.IDLE):
        if look.fields["is_generating"] and any(map(holds_requests, look.fields["engines"])):
            return "it went on generating after this run's last request"
    return None


def has_other_engines(manifest: Manifest) -> bool:
    """Whether /metrics contradicts the scenario."""
    engines, size = manifest["running_server"]["engines"], manifest["topology"]["dp"]
    return bool(engines) and len(engines) != size


def server_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds another DP size than the scenario's, and a log that broke off."""
    if not (server := run.manifest.get("running_server")):
        return
    if has_other_engines(run.manifest):
        found = counted(len(server["engines"]), "DP engine")
        message = f"the scenario needs dp={run.topology.dp}, but /metrics shows {found}"
        yield Problem(Kind.WRONG_TOPOLOGY, run.listening, message)
    logs = run.recording.all(EventKind.FOLLOWED_LOG)
    endings = [(log.fields["name"], end) for log in logs if (end := log.fields["ending"])]
    if run.load_done < math.inf:
        unread = server["logs"][len(logs) :]
        endings += [(name, "it is not on record") for name in unread]
    for name, ending in endings:
        message = f"the server's log is not checked: `{name}` ended before the run did: {ending}"
        yield Problem(Kind.MACHINE, math.inf, message, is_machine=True, is_unchecked=True)


def statuses(run: RunningServerRun, problems: list[Problem], is_error: bool) -> dict[Check, Status]:
    """Startup and shutdown are never run. No illegal access passes only on a whole log."""
    checks = dict.fromkeys(Check, Status.NOT_RUN)
    if run.listening == math.inf:
        return checks
    has_access = any(problem.kind is Kind.ILLEGAL_MEMORY_ACCESS for problem in problems)
    if run.load_done < math.inf and not problems:
        checks[Check.LOAD] = Status.PASSED
        if not (is_error or any(_of_the_logs(run))):
            checks[Check.ILLEGAL_MEMORY_ACCESS] = Status.PASSED
    else:
        checks[Check.LOAD] = Status.ERROR if is_error else Status.FAILED
    return checks | ({Check.ILLEGAL_MEMORY_ACCESS: Status.FAILED} if has_access else {})


def add_not_run(verdict: Verdict, run: RunningServerRun) -> None:
    """Lists all that a launch would have checked, and this run has not."""
    if verdict.unexpected_pass:  # the known failure may be in what was not run
        verdict.unexpected_pass, verdict.reason = False, None
    if not (server := run.manifest.get("running_server")):
        return
    verdict.not_run = OUT_OF_SIGHT | server["left_out"]
    for call in run.recording.all(EventKind.NOT_SENT):
        verdict.not_run[call.fields["call"]] = "your client's request could change the server"
    if not server["logs"]:
        verdict.not_run |= NO_LOG
    if run.load_done < math.inf:
        verdict.not_run |= dict([*_of_the_counters(run), *_of_the_logs(run)])
    if run.others:
        verdict.evidence_notes += _notes_on_others(run)


def _of_the_counters(run: RunningServerRun) -> Iterator[tuple[str, str]]:
    if not (reason := run.doubt or (run.others and "the server has other clients")):
        return
    if run.doubt:
        yield "each engine's counters", reason
        if run.manifest["model"].get("must_accept_drafts"):
            yield "speculation", reason
    else:
        yield "the counters of errors", reason
    yield "the idle check", reason
    if _PINNED in _patterns(run.recording):
        yield f"the engine of {_PINNED}", reason
    if any(load.command and load.limits.throughput for load in run.loads):
        yield "the command's throughput", reason


def _of_the_logs(run: RunningServerRun) -> Iterator[tuple[str, str]]:
    logs = [log.fields for log in run.recording.all(EventKind.FOLLOWED_LOG)]
    if not logs:
        yield from NO_LOG.items()
    elif silent := [log["name"] for log in logs if not log["lines"]]:
        which = "its log" if len(silent) == len(logs) else "a part of its log"
        yield which, f"no line came from {', '.join(silent)}"
    elif any(log["ending"] for log in logs):
        yield "a part of its log", "it ended before the run did"
    elif not any(log["has_end_mark"] for log in logs):
        lack = "no access log shows this run's last request, so it may be behind, or another's"
        yield "a part of its log", f"what came was checked, but {lack}"
    elif run.doubt:
        yield "a part of its log", "what came was checked, but other servers may have answered too"


def _notes_on_others(run: RunningServerRun) -> list[str]:
    notes = [f"The server has other clients, who share in its speed and its log: {run.others}"]
    whole = run.whole_recording
    done = [event.fields for event in whole.all(EventKind.PATTERN_DONE)]
    errors = sum(one.get("errors") or one.get("responses", {}).get("error", 0) for one in done)
    corrupted = sum(end.fields.get("corrupted", 0) for end in whole.all(EventKind.LOAD_DONE))
    for count, what in ((errors, "the finish reason error"), (corrupted, "NaN in the logits")):
        if count:
            notes.append(f"/metrics counts {counted(count, 'request')} with {what}, maybe theirs")
    return notes
