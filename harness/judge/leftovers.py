"""Shutdown: what was still there when every process should have gone."""

import math
from collections.abc import Iterator

from harness.judge.limits import leaked_gpu_memory
from harness.judge.story import Problem, Story
from harness.kinds import Kind
from harness.record.format import Event, EventKind
from harness.text import counted


def leftover_problems(story: Story) -> Iterator[Problem]:
    left = story.recording.first(EventKind.LEFTOVERS)
    if left is None:
        return
    lingering = list(_processes(story, left))
    yield from lingering
    # What a crashed or a surviving process holds is no news.
    is_explained = story.was_broken_before_stop or bool(lingering)
    for message in _resources(story, left):
        yield Problem(Kind.RESOURCE_LEAK, left.time, message, is_consequence=is_explained)


def _processes(story: Story, left: Event) -> Iterator[Problem]:
    alive = [story.roster.get(entry["node"], entry["pid"]) for entry in left["processes"]]
    waits = [e for e in story.recording.all(EventKind.GAVE_UP) if e["stage"] == "shutdown"]
    after = f"{waits[0]['seconds']:g} s after the signal" if waits else "at the end"
    if waits and not alive:
        message = f"a process was still running {after}"
        yield Problem(Kind.HANG, left.time, message, is_consequence=story.was_broken_before_stop)

    hung_nodes = {process.node for process in alive if process.is_top}
    has_vital = any(process.is_vital for process in alive)
    for process in sorted(alive, key=lambda process: not process.holds_rank):
        who = story.roster.label(process)
        if not process.is_vital:
            who += f" ({process.titles[-1][:80]})" if process.titles else ""
        # Helpers, such as Python's resource tracker, stay for as long as those they serve.
        is_consequence = has_vital and not process.is_vital
        if process.node in hung_nodes:
            kind, message = Kind.HANG, f"{who} was still running {after}"
            is_consequence |= story.was_broken_before_stop
        else:
            kind, message = Kind.RESOURCE_LEAK, f"{who} outlived its server: still running {after}"
            # A server that fails while it starts has not yet taken charge of its children.
            is_consequence |= story.listening == math.inf
        yield Problem(kind, left.time, message, process, is_consequence=is_consequence)


def _resources(story: Story, left: Event) -> Iterator[str]:
    for file in left["shm"]:
        owner = "" if file["held"] else "; it appeared during the run, with no owner in sight"
        yield f"/dev/shm/{file['name']} was left behind ({counted(file['bytes'], 'byte')}){owner}"
    for port in left["ports"]:
        yield f"port {port} is still open"
    memory = {event["when"]: event["bytes"] for event in story.recording.all(EventKind.GPU_MEMORY)}
    if "after" in memory:
        for uuid, grown in leaked_gpu_memory(memory["before"], memory["after"]).items():
            yield f"{grown >> 20} MiB more memory than before is in use on {uuid}"
