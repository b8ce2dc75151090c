"""What vLLM answered to the user's own client, which may exit with 0 whatever it gets."""

from collections.abc import Iterator

from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.kinds import Kind
from harness.record.format import Event, EventKind, PatternDoneFields
from harness.text import counted

_LOG_TRAILS_BY = 1.0  # seconds


def server_errors(story: Story, has_crashed: bool) -> Iterator[Problem]:
    """By the counters or the access log, since either can be missing."""
    for done in _succeeded(story):
        responses = done.fields.get("responses", {})
        began = done.fields.get("began", done.time - done.fields["seconds"])
        ended = min(done.time + _LOG_TRAILS_BY, story.signalled)
        logged = [
            found
            for found in story.detector.findings
            if found.rule and found.rule.name == "server-error" and began <= found.time < ended
        ]
        if logged or responses.get("5xx"):
            how = "answered with HTTP 5xx or an internal error"
            count = responses.get("5xx") or sum(found.count for found in logged)
        elif count := responses.get("error", 0):
            how = "ended with the finish reason error"
        else:
            continue
        message = f"the load's command succeeded, but vLLM {how} (failed requests: {count})"
        problem = Problem(Kind.REQUEST_FAILED, done.time, message, is_consequence=has_crashed)
        if logged:
            problem.line, problem.excerpt = logged[0].line, logged[0].excerpt
        yield problem


def refusals(story: Story) -> Iterator[Problem]:
    """A client may send bad requests on purpose."""
    for done in _succeeded(story):
        if refused := done.fields.get("responses", {}).get("4xx"):
            message = f"vLLM refused {counted(refused, 'request')} of the load's command (HTTP 4xx)"
            yield Problem(Kind.REQUEST_FAILED, done.time, message)


def _succeeded(story: Story) -> list[Event[PatternDoneFields]]:
    return [e for e in story.recording.all(EventKind.PATTERN_DONE) if e.fields.get("code") == 0]
