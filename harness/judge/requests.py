"""Requests: each one finished, with the number of tokens that it asked for."""

import math
from collections.abc import Iterator

from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.kinds import Kind
from harness.record.format import Event, EventKind


def request_problems(story: Story, has_crashed: bool) -> Iterator[Problem]:
    requests = story.recording.all(EventKind.REQUEST)
    for request in requests:
        if request["error"]:
            message = f"a request failed: {request['error']}"
            yield Problem(Kind.REQUEST_FAILED, request.time, message, is_consequence=has_crashed)
        elif flaw := _flaw(request):
            # A dying server may also end its streams early.
            is_cut = has_crashed and request["finish_reason"] in ("abort", "error")
            yield Problem(Kind.REQUEST_FAILED, request.time, flaw, is_consequence=is_cut)

    done = sum(request["stage"] == "load" for request in requests)
    wanted = story.manifest["scenario"]["load"]["requests"]
    if story.load_done < math.inf and done != wanted:
        message = f"only {done} of {wanted} requests are on record"
        yield Problem(Kind.REQUEST_FAILED, story.load_done, message)
    for event in story.recording.all(EventKind.GAVE_UP):
        if event["stage"] == "load":
            message = (
                f"no token came for {event['seconds']:g} s, "
                f"with {wanted - done} of {wanted} requests unfinished"
            )
            yield Problem(Kind.HANG, event.time, message)


def _flaw(request: Event) -> str | None:
    if request["finish_reason"] != "length":
        return f"a request's finish reason is {request['finish_reason'] or 'missing'}, not length"
    if request["tokens"] != request["asked"]:
        return f"a request for {request['asked']} tokens got {request['tokens'] or 'none'}"
    return None
