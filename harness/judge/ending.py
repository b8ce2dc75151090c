"""How a server that was put under stress came to its end, in figures."""

from harness.judge.story import Story
from harness.judge.verdict import Ending
from harness.record.format import EventKind


def ending_figures(story: Story) -> Ending | None:
    end, left = story.end, story.recording.first(EventKind.LEFTOVERS)
    if not (end and left):
        return None
    if story.fault:
        signal, to = story.fault["signal"], f"rank {story.fault['rank']}"
    elif story.stop and story.stopped_when in ("load", "startup"):
        signal, to = story.stop["signal"], story.stop["to"]
    else:
        return None
    requests = story.recording.all(EventKind.REQUEST)
    stressed = [r for r in requests if r.fields["stage"] == "stress" and r.time >= end.time]
    whole = sum(request.fields["finish_reason"] == "length" for request in stressed)
    exits = [exit.time for exit in story.detector.exits if exit.time <= left.time]
    return Ending(
        signal=signal,
        to=to,
        completed=whole,
        failed=len(stressed) - whole,
        seconds=None if left.fields["processes"] or not exits else round(exits[-1] - end.time, 3),
    )
