"""The check of an idle server: the load has left no request and no KV block behind."""

from collections.abc import Iterator

from harness.analysis.checks.crashes import has_crashed
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.compat.idle import holds_blocks, holds_requests, may_hold_blocks
from harness.core.compat.versions import Feature, has
from harness.core.kinds import Kind
from harness.core.recording.format import EngineGaugeFields, Event, EventKind, IdleFields
from harness.core.text import counted


def idle_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds requests and KV blocks that an engine still holds after the load."""
    for event, message, excuse in _held(run):
        if not excuse:
            yield Problem(Kind.RESOURCE_LEAK, event.time, message, is_consequence=has_crashed(run))


def idle_notes(run: RecordedRun) -> list[str]:
    """Says what was held and may have been someone's, and which engines could not be checked."""
    notes = [f"{message}; {excuse}" for _, message, excuse in _held(run) if excuse]
    looks = run.recording.all(EventKind.IDLE)
    if any(len(look.fields["engines"]) < run.topology.dp for look in looks):
        why = "/metrics lacks an engine's gauges"
        if not has(run.version, Feature.IDLE_GAUGES):
            why = f"that takes vLLM {Feature.IDLE_GAUGES.since}"
        notes.append(f"Not checked whether requests or KV blocks stay after the load: {why}")
    return notes


def _held(run: RecordedRun) -> Iterator[tuple[Event[IdleFields], str, str | None]]:
    for event in run.recording.all(EventKind.IDLE):
        for engine in event.fields["engines"]:
            if message := _describe(engine, run.topology.dp):
                after = f"{message} after {event.fields['seconds']:.0f} s"
                yield event, after, _excuse(run, event.fields, engine)


def _describe(engine: EngineGaugeFields, engines: int) -> str | None:
    """What comes before the semicolon is the signature."""
    who = f"DP engine {engine['engine']}" if engines > 1 else "the engine"
    if holds_requests(engine):
        return (
            f"requests stay after the load has ended; {who} has "
            f"{counted(engine['running'], 'request')} running and {engine['waiting']} waiting"
        )
    if holds_blocks(engine):
        share = 100 * (engine["kv_usage"] - engine["kv_usage_before"])
        return (
            f"KV blocks stay in use after the load has ended; {who} has no request, "
            f"but holds {share:.3g}% of its KV cache"
        )
    return None


def _excuse(run: RecordedRun, look: IdleFields, engine: EngineGaugeFields) -> str | None:
    if not holds_requests(engine):
        is_connected = may_hold_blocks(run.scenario_keys["args"])
        return "a KV connector may hold them" if is_connected else None
    # The harness ends a command's processes, but not what they have started in the background.
    has_command = any(load.command for load in run.loads)
    if run.recording.first(EventKind.EXTERNAL_CLIENT) or (has_command and look["is_generating"]):
        return "they may be your own client's"
    return None
