"""Evidence that was not shown. It never passes, but is vLLM's fault only in a checked release."""

from dataclasses import replace

from harness.dialect.versions import NEWEST_CHECKED, is_checked
from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.kinds import Kind


def not_shown(story: Story, failure: Problem, subject: str, looked_for: str) -> Problem:
    """`failure` is what the silence means where vLLM's wording is known."""
    if is_checked(story.version):
        return failure
    message = (
        f"{subject} is unproven: found no {looked_for}. vLLM {story.version} is newer than "
        f"{NEWEST_CHECKED}, the newest whose wording was checked"
    )
    return replace(failure, kind=Kind.UNPROVEN, message=message, is_machine=True)
