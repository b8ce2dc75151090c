"""Failures that vLLM counts in /metrics, although its answers may look whole."""

from collections.abc import Iterator

from harness.dialect.markers import CORRUPTED_REQUESTS
from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.kinds import Kind
from harness.record.format import EventKind
from harness.text import counted


def counter_problems(story: Story, has_crashed: bool) -> Iterator[Problem]:
    for done in story.recording.all(EventKind.PATTERN_DONE):
        if not (errors := done.fields.get("errors")):
            continue
        requests = story.requests_by_pattern[done.fields["pattern"]]
        seen = sum(
            bool(r.fields["error"] or r.fields["finish_reason"] == "error") for r in requests
        )
        if errors > seen:
            load = story.loads[done.fields["pattern"]].pattern
            message = (
                f"/metrics counts {counted(errors, 'request')} of the {load} load "
                f"with the finish reason error, but clients were told of {seen}"
            )
            yield Problem(Kind.REQUEST_FAILED, done.time, message, is_consequence=has_crashed)
    for end in story.recording.all(EventKind.LOAD_DONE):
        if corrupted := end.fields.get("corrupted"):
            message = f"logits were NaN in {counted(corrupted, 'request')} ({CORRUPTED_REQUESTS})"
            yield Problem(Kind.WRONG_OUTPUT, end.time, message)
