"""Startup: it came in time, every engine generated, and what ran is what was asked for."""

import math
from collections.abc import Iterator

from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.judge.topology import topology_problems
from harness.kinds import Kind
from harness.record.format import EventKind
from harness.text import shorten


def startup_problems(story: Story, has_crashed: bool) -> Iterator[Problem]:
    for event in story.recording.all(EventKind.GAVE_UP):
        if event.fields["stage"] == "startup":
            state = "answers, but gave no tokens" if story.listening < math.inf else "was not ready"
            who = "the server" if story.entrypoint == "serve" else "vLLM"
            problem = Problem(
                Kind.HANG, event.time, f"{who} {state} in {event.fields['seconds']:g} s"
            )
            problem.is_consequence = has_crashed
            if last := story.last_line_before_stop:
                problem.excerpt = [(last.number, shorten(last.text, 1000))]
            yield problem
    yield from topology_problems(story)
