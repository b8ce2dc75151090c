"""The checks after one replica was killed or frozen: the others go on, and a restart serves."""

import math
from collections.abc import Iterable, Iterator

from harness.analysis.checks.nonsense import has_real_outputs
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.kinds import Kind
from harness.core.logprobs import has_nan, match, or_rounding, steps_of
from harness.core.recording.format import EventKind, RequestEvent
from harness.core.topology import DECODE, PREFILL, ROUTER, Server


def may_fail(request: RequestEvent, run: RecordedRun) -> bool:
    """Whether a request was open during a planned stop, or needed a server that has gone.

    The others have to go on serving. Which ones a router chose is not known.
    """
    fields = request.fields
    if request.time < run.signalled:
        return False
    if not (run.fault and run.has_roles):
        return fields["stage"] == "stress"
    names = fields.get("servers", [])
    if names == [ROUTER]:
        return fields["stage"] in ("stress", "retry") or not _has_a_pair(_servers_left(run))
    return any(run.has_left(run.server_named(name)) for name in names)


def recovery_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds a restart that did not serve in time, and what a role's fault left unchecked."""
    if not (run.fault and run.has_roles and (stop := run.recording.first(EventKind.SIGNAL))):
        return
    restart = run.recording.first(EventKind.RESTART)
    if restart and not restart.fields["is_serving"]:
        name, seconds = restart.fields["server"], restart.time - restart.fields["spawned"]
        message = f"the restart did not bring requests through {name} in {seconds:.0f} s"
        server = run.server_named(name)
        yield Problem(Kind.HANG, restart.time, message, server=server, is_consequence=True)
    if missing := next(_not_on_record(run), None):
        message = f"the recovery is not checked: the recording lacks {missing}"
        yield Problem(Kind.MACHINE, stop.time, message, is_machine=True, is_unchecked=True)


def _not_on_record(run: RecordedRun) -> Iterator[str]:
    """Names what has to follow a role's fault, as far as the recording does not show it."""
    recording, restart = run.recording, run.recording.first(EventKind.RESTART)
    is_back = restart is not None and restart.fields["is_serving"]
    left = [server for server in _servers_left(run) if is_back or not server.is_restarted]
    held = (e for e in recording.all(EventKind.HELD_BLOCKS) if e.time > run.signalled)
    looked_at = {event.fields["server"] for event in held}
    yield from (f"the blocks of {server.name}" for server in left if server.name not in looked_at)

    def is_counted(over: str, since: float) -> bool:
        events = recording.all(EventKind.TRANSFERS)
        return any(event.fields["over"] == over and event.time > since for event in events)

    has_a_pair = _has_a_pair(server for server in left if not server.is_restarted)
    if has_a_pair and not is_counted("pairs", run.signalled):
        yield "a transfer between the servers that are left"
    if run.scenario_keys["fault"].get("restart") and not restart:
        yield "the restart"
    since = run.signalled
    if restart and is_back:
        name, since = restart.fields["server"], restart.fields["spawned"]
        sent = (r.fields for r in recording.all(EventKind.REQUEST))
        has_a_peer = any(r["stage"] == "transfer" and name in r["servers"] for r in sent)
        if not (has_a_peer and is_counted("restart", since)):
            yield f"a transfer with {name}"
    if run.scenario_keys.get("router") and _has_a_pair(left) and not is_counted("router", since):
        yield "a transfer through the router"


def changed_output_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds a pair whose answers after the fault are not those from before it."""
    if not (run.has_roles and run.has_fault and has_real_outputs(run)):
        return
    tolerance = or_rounding((run.scenario_keys["outputs"] or {}).get("tolerance", 0))
    before: dict[int, RequestEvent] = {}
    for answer in run.recording.all(EventKind.REQUEST):
        fields = answer.fields
        if fields["stage"] != "transfer" or "prompt" not in fields or fields["error"]:
            continue
        first = before.setdefault(fields["prompt"], answer)
        if has_nan(answer) or not steps_of(answer):
            flaw: str | None = "its log-probabilities are NaN or missing"
        else:
            flaw = (
                None if has_nan(first) else match(steps_of(answer), steps_of(first), tolerance).flaw
            )
        if flaw:
            what = "after the fault" if answer.time > run.signalled else "from pair to pair"
            message = f"outputs differ {what}; through {' and '.join(fields['servers'])}: {flaw}"
            yield Problem(Kind.WRONG_OUTPUT, answer.time, message)


def recovery_seconds(run: RecordedRun) -> float | None:
    """Gives the time from the fault until requests passed through the restarted server."""
    restart = run.recording.first(EventKind.RESTART)
    is_back = restart is not None and restart.fields["is_serving"] and run.signalled < math.inf
    return round(restart.time - run.signalled, 3) if restart and is_back else None


def recovery_notes(run: RecordedRun) -> list[str]:
    others = (one.server for one in run.servers if one.server and one.peer_fault)
    gone = (server for server in others if run.has_left(server) and not server.is_router)
    return [f"{server.name} stopped by itself after the fault" for server in gone]


def _servers_left(run: RecordedRun) -> list[Server]:
    """Returns the prefillers and decoders that ran until the stop, a restarted one included."""
    servers = (one.server for one in run.servers if one.server)
    return [server for server in servers if not (server.is_router or run.has_left(server))]


def _has_a_pair(servers: Iterable[Server]) -> bool:
    return {server.role for server in servers} >= {PREFILL, DECODE}
