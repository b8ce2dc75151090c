"""How a server that was put under stress came to its end, in figures."""

from harness.judge.story import Story
from harness.judge.verdict import Ending
from harness.record.format import EventKind


def ending_figures(story: Story) -> Ending | None:
    end, left = story.end, story.recording.first(EventKind.LEFTOVERS)
    if not (end and left and (story.has_fault or story.stopped_when in ("load", "startup"))):
        return None
    requests = story.recording.all(EventKind.REQUEST)
    stressed = [r for r in requests if r.fields["stage"] == "stress" and r.time >= end.time]
    whole = sum(request.fields["finish_reason"] == "length" for request in stressed)
    exits = [exit.time for exit in story.detector.exits if exit.time <= left.time]
    return Ending(
        signal=end.fields["signal"],
        to=f"rank {end.fields['rank']}" if story.has_fault else end.fields["to"],
        completed=whole,
        failed=len(stressed) - whole,
        seconds=None if left.fields["processes"] or not exits else round(exits[-1] - end.time, 3),
    )
