"""Requests: each one finished, with the number of tokens that it asked for."""

import math
from collections.abc import Iterator

from harness.dialect.markers import GENERATED_TOKENS_METRIC
from harness.judge.answers import BROKEN_OFF, answer_problems
from harness.judge.balance import idle_engines
from harness.judge.command import refusals, server_errors
from harness.judge.controls import control_problems
from harness.judge.counters import counter_problems
from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.judge.unproven import not_shown
from harness.kinds import Kind
from harness.record.format import AnswerFields, Event, EventKind, PatternDoneFields, RequestEvent
from harness.scenario.load import Load
from harness.text import counted


def request_problems(story: Story, has_crashed: bool) -> Iterator[Problem]:
    for request in story.recording.all(EventKind.REQUEST):
        if request.fields["stage"] == "stress" and request.time >= story.signalled:
            # It may fail now, but must not pass for whole when it is not.
            is_open_failure = (
                request.fields["error"] or request.fields["finish_reason"] in BROKEN_OFF
            )
            if not is_open_failure and (flaw := _flaw(request.fields)):
                yield Problem(Kind.REQUEST_FAILED, request.time, f"{flaw}, and no error")
        elif message := request_failure(request.fields):
            # A dying server may also end its streams early.
            is_cut = has_crashed and bool(
                request.fields["error"] or request.fields["finish_reason"] in BROKEN_OFF
            )
            yield Problem(Kind.REQUEST_FAILED, request.time, message, is_consequence=is_cut)

    for event in story.recording.all(EventKind.GAVE_UP):
        if event.fields["stage"] == "load":
            unfinished = counted(event.fields["unfinished"], "request")
            message = (
                f"no token came for {event.fields['seconds']:g} s, with {unfinished} unfinished"
            )
            if story.entrypoint == "script":
                message = (
                    f"the script printed nothing for {event.fields['seconds']:g} s (timeouts.stall)"
                )
            yield Problem(Kind.HANG, event.time, message, is_consequence=has_crashed)
    for stress in story.recording.all(EventKind.STRESS_DONE):
        if (still_open := stress.fields["unfinished"]) and not story.was_broken_before_stop:
            message = f"{counted(still_open, 'request')} neither ended nor failed in time"
            yield Problem(Kind.HANG, stress.time, message)

    # One of an exploration's many patterns may be answered too fast.
    must_hang_up = not story.manifest.get("load_seconds")
    done = {event.fields["pattern"]: event for event in story.recording.all(EventKind.PATTERN_DONE)}
    for index, load in enumerate(story.loads):
        if end := done.get(index):
            requests = story.requests_by_pattern[index]
            for kind, message in _shortfalls(load, end, requests, must_hang_up):
                is_consequence = has_crashed and load.pattern == "command"
                yield Problem(kind, end.time, message, is_consequence=is_consequence)
            if uncounted := _uncounted_tokens(story, load, end, requests):
                uncounted.is_consequence = has_crashed and load.pattern == "command"
                yield uncounted
        elif story.load_done < math.inf:
            yield Problem(Kind.REQUEST_FAILED, story.load_done, f"{load.pattern} is not on record")
    yield from answer_problems(story)
    yield from control_problems(story)
    yield from counter_problems(story, has_crashed)
    yield from server_errors(story, has_crashed)
    yield from (problem for problem, fails in _oddities(story) if fails)


def request_failure(request: AnswerFields) -> str | None:
    """Given the fields of its event."""
    return f"a request failed: {request['error']}" if request["error"] else _flaw(request)


def command_failure(code: int, last_line: str | None) -> str:
    return f"the load's command exited with {code}" + (f": {last_line}" if last_line else "")


def load_notes(story: Story) -> list[str]:
    return [problem.message for problem, fails in _oddities(story) if not fails]


def _oddities(story: Story) -> list[tuple[Problem, bool]]:
    """What fails only under --strict, each with whether it does."""
    found = [*idle_engines(story), *((problem, True) for problem in refusals(story))]
    return [(problem, is_sure and story.manifest["strict"]) for problem, is_sure in found]


def _shortfalls(
    load: Load, done: Event[PatternDoneFields], requests: list[RequestEvent], must_hang_up: bool
) -> Iterator[tuple[Kind, str]]:
    """A pattern must show that it did what it is for."""
    if load.pattern == "command":
        if done.fields["code"] is None:
            yield Kind.HANG, f"the load's command was still running after {load.timeout:g} s"
        elif done.fields["code"]:
            yield (
                Kind.REQUEST_FAILED,
                command_failure(done.fields["code"], done.fields["last_line"]),
            )
        return
    if not requests or len(requests) != done.fields["sent"]:
        yield (
            Kind.REQUEST_FAILED,
            f"only {len(requests)} of {done.fields['sent']} requests are on record",
        )
    was_cut = any(request.fields["hung_up"] or request.fields["error"] for request in requests)
    if load.pattern == "disconnect" and must_hang_up and not was_cut:
        yield Kind.REQUEST_FAILED, "every answer ended before its client could hang up"


def _uncounted_tokens(
    story: Story, load: Load, done: Event[PatternDoneFields], requests: list[RequestEvent]
) -> Problem | None:
    """For these patterns, only the server's counter shows that they did their work."""
    if load.pattern == "command" and done.fields["code"] == 0 and not done.fields["tokens"]:
        message = "the load's command succeeded, but vLLM generated nothing"
        problem = Problem(Kind.REQUEST_FAILED, done.time, message)
    elif load.pattern == "one_rank" and done.fields["tokens"] < sum(
        r.fields["tokens"] or 0 for r in requests
    ):
        message = f"requests for DP engine {load.dp_rank} went to others"
        problem = Problem(Kind.WRONG_TOPOLOGY, done.time, message)
    else:
        return None
    if done.fields.get("lacks_counter"):
        looked_for = f"`{GENERATED_TOKENS_METRIC}` in /metrics"
        return not_shown(story, problem, f"the {load.pattern} load", looked_for)
    return problem


def _flaw(request: AnswerFields) -> str | None:
    reason, tokens, asked = request["finish_reason"], request["tokens"], request["asked"]
    if flaw := request.get("stream_flaw"):
        return str(flaw)
    if request["hung_up"]:
        return None
    sent, used = request.get("prompt_ids"), request.get("prompt_tokens")
    if sent and used not in (None, sent) and reason not in BROKEN_OFF:
        return f"a prompt of {counted(sent, 'token id')} has {used} tokens by its answer's usage"
    if request["may_stop_early"] and reason in ("stop", "tool_calls", "length") and tokens:
        is_short = reason == "length" and tokens < min(asked, request.get("room", 0))
        if not is_short and tokens <= asked:
            return None
        return f"a request for {asked} tokens got {tokens}, with the finish reason {reason}"
    if reason != "length":
        return f"a request's finish reason is {reason or 'missing'}, not length"
    if tokens != asked:
        return f"a request for {asked} tokens got {tokens or 'none'}"
    return None
