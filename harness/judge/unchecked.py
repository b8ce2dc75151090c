"""What an expected failure kept from being checked, since its case is green all the same."""

from collections.abc import Iterator

from harness.judge.outputs import answers_in, has_nan, steps_of
from harness.judge.story import Story
from harness.load.mix import controls_of
from harness.record.format import RESTART, EventKind


def unchecked_notes(story: Story) -> list[str]:
    unchecked = list(_unchecked(story))
    return [f"Never checked, after the known failure: {'; '.join(unchecked)}"] if unchecked else []


def _unchecked(story: Story) -> Iterator[str]:
    recording, keys = story.recording, story.scenario_keys
    if story.was_stopped_starting:
        return  # it was to get no load
    is_done = recording.first(EventKind.LOAD_DONE) is not None
    done = {event.fields["pattern"] for event in recording.all(EventKind.PATTERN_DONE)}
    if story.entrypoint == "script" and not is_done:
        yield "the rest of the script"
    if left := [index for index in range(len(story.loads)) if index not in done]:
        which = "the load" if len(story.loads) == 1 else f"the load from pattern {left[0] + 1} on"
        yield f"the rest of {which}" if story.requests_by_pattern[left[0]] else which
    if outputs := keys.get("outputs"):
        due = len(outputs["prompts"]) * story.topology.dp
        sound = sum(bool(steps_of(a)) and not has_nan(a) for a in answers_in(recording))
        if sound < due:
            yield f"{due - sound} of {due} outputs"
        if outputs.get("reference") and not (is_done and sound):
            yield "the comparison with the reference"
    failed = {r.fields["stage"] for r in recording.all(EventKind.REQUEST) if r.fields["error"]}
    if controls_of(story.loads) and ("control" in failed or not is_done):
        yield "the effect of adapters and pictures"
    has_drafts = story.manifest.get("model", {}).get("must_accept_drafts")
    if has_drafts and ("speculation" in failed or not is_done):
        yield "speculation"
    shutdown = keys.get("shutdown", {})
    if keys.get("fault") and not story.has_fault:
        yield "the fault"
    elif story.entrypoint == "serve" and (not is_done or story.was_broken_before_stop):
        yield "the stop of a healthy server"
    elif shutdown.get("when") == "load" and story.end and story.stopped_when != "load":
        yield "the stop under load"
    if shutdown.get("restart") and not is_done:
        yield f"the {RESTART}"
