"""Where cases have to share /dev/shm, a file that nobody was seen to hold may be a neighbour's."""

from harness.judge.verdict import Verdict
from harness.record.format import EventKind
from harness.record.reader import Recording
from harness.runtime import local


def may_blame_a_neighbours_file(recording: Recording, verdict: Verdict) -> bool:
    launch = recording.part(verdict.part) if verdict.part else recording
    left = launch and launch.first(EventKind.LEFTOVERS)
    if not (left and verdict.root_cause and recording.manifest.get("runtime") == "local"):
        return False
    unowned = tuple(f"/dev/shm/{file['name']} " for file in left.fields["shm"] if not file["ours"])
    causes = verdict.causes
    return all(c.message.startswith(unowned) for c in causes) and not local.has_private_shm()
