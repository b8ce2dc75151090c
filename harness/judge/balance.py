"""DP engines that got none of a load which should have reached them all."""

from collections.abc import Iterator, Sequence

from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.kinds import Kind
from harness.record.format import EventKind, RequestEvent
from harness.text import counted

_LARGE = 8  # requests for each engine


def idle_engines(story: Story) -> Iterator[tuple[Problem, bool]]:
    """Each with whether the load is known to have had a request open for every engine.

    vLLM's balancer may rightly send requests that come one by one to the same engine.
    """
    engines = story.topology.dp
    for done in story.recording.all(EventKind.PATTERN_DONE):
        tokens = done.fields.get("by_engine", [])
        idle = [engine for engine, count in enumerate(tokens) if not count]
        if not (idle and any(tokens)):
            continue
        load, requests = (
            story.loads[done.fields["pattern"]],
            story.requests_by_pattern[done.fields["pattern"]],
        )
        if load.command:  # its running requests are only sampled
            sent = enough = done.fields.get("responses", {}).get("2xx", 0)
            is_concurrent = done.fields["most_running"] >= engines
        else:
            sent, enough, is_concurrent = len(requests), _sent_among(requests, engines), True
        if enough >= _LARGE * engines:
            who = " and ".join(f"DP engine {engine}" for engine in idle)
            message = f"{who} got none of the {counted(sent, 'request')} of the {load.pattern} load"
            message += "" if is_concurrent else ", which may have come one by one"
            yield Problem(Kind.WRONG_TOPOLOGY, done.time, message), is_concurrent


def _sent_among(requests: Sequence[RequestEvent], at_once: int) -> int:
    """How many made at least that many open at once."""
    changes = [(r.time - r.fields["seconds"], 1) for r in requests] + [
        (r.time, -1) for r in requests
    ]
    count = now_open = 0
    for _, change in sorted(changes):
        now_open += change
        count += change > 0 and now_open >= at_once
    return count
