"""The checks of prefill and decode: the KV cache really travels, and its blocks are freed."""

import math
from collections.abc import Iterator, Mapping

from harness.analysis.checks.crashes import has_crashed
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun, not_shown
from harness.core.compat.markers import PROMPT_TOKEN_SOURCES_METRIC
from harness.core.kinds import Kind
from harness.core.recording.format import (
    EngineTransferFields,
    Event,
    EventKind,
    HeldBlocksFields,
    ServerFields,
    TransfersFields,
)
from harness.core.text import counted
from harness.core.topology import ROUTER, Server
from harness.core.verdict import TransferFigures

_OVER = {
    "pairs": "of long prompts from each prefiller",
    "router": "of long prompts through the router",
    "load": "of the load",
    "restart": "of long prompts after the restart",
}


def transfer_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds decoders that compute prompts themselves, and transfers that failed or expired."""
    if not run.has_roles:
        return
    events = run.recording.all(EventKind.TRANSFERS)
    since = run.ready
    for event in events:
        found = [*_recomputed(run, event), *_uncounted(run, event), *_failed(run, event)]
        if event.fields["over"] == "load":
            found += _bypassed(run, event, since)
            since = event.time
        for problem in found:
            problem.is_consequence = has_crashed(run)
            yield problem
    due = {"pairs", "load", *(["router"] if run.scenario_keys.get("router") else [])}
    if run.load_done < math.inf and (missing := due - {e.fields["over"] for e in events}):
        message = f"the transfer is not checked: no counters {_OVER[min(missing)]} are on record"
        yield Problem(Kind.MACHINE, run.load_done, message, is_machine=True, is_unchecked=True)


def block_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds blocks and requests that a server still holds when the connector's lease is over."""
    events = run.recording.all(EventKind.HELD_BLOCKS)
    looked_at = {event.fields["server"] for event in events if event.time <= run.load_done}
    for one in run.servers if run.load_done < math.inf else ():
        name = one.server.name if one.server and one.was_running_at(run.load_done) else None
        if name not in (None, ROUTER, *looked_at):
            why = f"the blocks of {name} are not checked: no gauges of the load are on record"
            yield Problem(Kind.MACHINE, run.load_done, why, is_machine=True, is_unchecked=True)
    for event in events:
        held, server = event.fields, run.server_named(event.fields["server"])
        if (message := _held(event, run)) and (held["requests"] or _has_a_lease(run)):
            problem = Problem(Kind.RESOURCE_LEAK, event.time, message, server=server)
            problem.is_consequence = has_crashed(run)
            yield problem
        elif held["kv_usage"] is None and event.time > run.signalled and not run.has_left(server):
            message = f"the blocks of {held['server']} are not checked: /metrics has no gauges"
            yield Problem(Kind.MACHINE, event.time, message, is_machine=True, is_unchecked=True)


def transfer_notes(run: RecordedRun) -> list[str]:
    """Says what was held or lost without failing the case."""
    notes = []
    for event in run.recording.all(EventKind.HELD_BLOCKS) if not _has_a_lease(run) else ():
        if not event.fields["requests"] and (message := _held(event, run)):
            notes.append(f"{message}; this connector's lease is not known")
    loads = (e for e in run.recording.all(EventKind.TRANSFERS) if e.fields["over"] == "load")
    used: dict[str, int] = {}
    for engine in (engine for event in loads for engine in event.fields["engines"]):
        used[engine["server"]] = used.get(engine["server"], 0) + engine["prompts"]
    return notes + [f"{name} got none of the load" for name, count in used.items() if not count]


def transfer_figures(run: RecordedRun) -> list[TransferFigures]:
    """Sums each decoder's counters over the whole run."""
    figures: dict[str, TransferFigures] = {}
    for event in run.recording.all(EventKind.TRANSFERS):
        for engine in _of_decoders(run, event):
            own = figures.setdefault(engine["server"], TransferFigures(engine["server"]))
            own.transferred += engine["transferred"]
            own.cached += engine["cached"]
            own.computed += engine["computed"]
    return list(figures.values())


def _of_decoders(run: RecordedRun, event: Event[TransfersFields]) -> list[EngineTransferFields]:
    return [e for e in event.fields["engines"] if run.server_named(e["server"]).is_decoder]


def has_recomputed(engine: EngineTransferFields, uses_nixl: bool, is_long: bool) -> bool:
    """Whether a decode engine did not fetch its prompts. Long ones are new to every cache.

    NIXL brings all of a prompt, at most without its last token. Others move whole chunks, so only
    long prompts say anything.
    """
    if is_long and engine["cached"] and not engine["transferred"]:
        return True
    if uses_nixl:
        return engine["computed"] > engine["prompts"]
    return is_long and engine["computed"] > max(engine["transferred"], engine["prompts"])


def _recomputed(run: RecordedRun, event: Event[TransfersFields]) -> Iterator[Problem]:
    over = event.fields["over"]
    for engine in _of_decoders(run, event):
        server, computed = run.server_named(engine["server"]), engine["computed"]
        if has_recomputed(engine, _described(run, server)["uses_nixl"], is_long=over != "load"):
            tokens = engine["transferred"] + engine["cached"] + computed
            message = (
                f"a decoder computes prompts itself; {_who(server, engine)} fetched "
                f"{engine['transferred']} of the {counted(tokens, 'token')} {_OVER[over]}, "
                f"and computed {computed}"
            )
            yield Problem(Kind.KV_TRANSFER, event.time, message, server=server)


def _uncounted(run: RecordedRun, event: Event[TransfersFields]) -> Iterator[Problem]:
    """Every engine that was sent a prompt has to have counted it."""
    over, counts = event.fields["over"], event.fields["engines"]
    for one in run.servers:
        server = one.server
        if not (server and server.is_decoder) or not one.was_running_at(event.time):
            continue
        own = [engine for engine in counts if engine["server"] == server.name]
        is_due = over == "pairs" or (over == "restart" and server.is_restarted)
        shown = {engine["engine"] for engine in own if not is_due or _had_a_long_prompt(engine)}
        if lacking := sorted(set(range(server.topology.dp)) - shown):
            who = _who(server, {"engine": lacking[0]})
            message = f"a decoder shows no transfer; {who} counted no prompt tokens {_OVER[over]}"
            problem = Problem(Kind.KV_TRANSFER, event.time, message, server=server)
            looked_for = f"`{PROMPT_TOKEN_SOURCES_METRIC}` in /metrics"
            yield not_shown(run, problem, f"the transfer to {who}", looked_for)
    if over == "router" and not any(map(_had_a_long_prompt, _of_decoders(run, event))):
        message = f"a decoder shows no transfer; none counted any tokens {_OVER[over]}"
        yield Problem(Kind.KV_TRANSFER, event.time, message)


def _had_a_long_prompt(engine: EngineTransferFields) -> bool:
    return engine["transferred"] + engine["cached"] + engine["computed"] > engine["prompts"]


def _bypassed(run: RecordedRun, event: Event[TransfersFields], since: float) -> Iterator[Problem]:
    """A router can have a prefiller answer by itself. For a single token that is no flaw."""
    answers = (
        r.fields for r in run.recording.all(EventKind.REQUEST) if since < r.time < event.time
    )
    due = sum(a.get("servers") == [ROUTER] and (a["tokens"] or 0) > 1 for a in answers)
    decoders = _of_decoders(run, event)
    if decoders and (seen := sum(engine["prompts"] for engine in decoders)) < due:
        message = (
            f"requests are answered without a decoder; the decoders counted {seen} of the "
            f"{counted(due, 'request')} that went through the router"
        )
        yield Problem(Kind.KV_TRANSFER, event.time, message, server=run.server_named(ROUTER))


def _failed(run: RecordedRun, event: Event[TransfersFields]) -> Iterator[Problem]:
    """A fault, or a client that hangs up, can leave a transfer without its other side."""
    has_disconnects = event.fields["over"] == "load" and any(
        request.fields["hung_up"] for request in run.recording.all(EventKind.REQUEST)
    )
    for engine in () if has_disconnects else event.fields["engines"]:
        server = run.server_named(engine["server"])
        if event.time > run.signalled and not server.is_restarted:
            continue
        who = _who(server, engine)
        if failed := engine["failed"]:
            message = f"transfers failed; {who} counts {failed} {_OVER[event.fields['over']]}"
            yield Problem(Kind.KV_TRANSFER, event.time, message, server=server)
        if expired := engine["expired"]:
            requests = counted(expired, "request")
            message = f"blocks expired before a decoder took them; {who} counts {requests}"
            yield Problem(Kind.KV_TRANSFER, event.time, message, server=server)


def _held(event: Event[HeldBlocksFields], run: RecordedRun) -> str | None:
    """What comes before the semicolon is the signature."""
    held, since = event.fields, "the fault" if event.time > run.signalled else "the load"
    after = f"after {held['seconds']:.0f} s"
    if held["requests"]:
        requests = counted(held["requests"], "request")
        return f"requests stay after {since}; {held['server']} has {requests} {after}"
    if not held["kv_usage"]:
        return None
    share = f"{100 * held['kv_usage']:.3g}% of its KV cache"
    return f"KV blocks stay in use after {since}; {held['server']} holds {share} {after}"


def _has_a_lease(run: RecordedRun) -> bool:
    servers = (one for one in run.manifest.get("servers", ()) if one["role"] != ROUTER)
    return all(one["kv_lease"] is not None for one in servers)


def _described(run: RecordedRun, server: Server) -> ServerFields:
    return next(one for one in run.manifest["servers"] if one["nodes"][0] == server.nodes.start)


def _who(server: Server, engine: Mapping[str, object]) -> str:
    return (
        f"DP engine {engine['engine']} of {server.name}" if server.topology.dp > 1 else server.name
    )
