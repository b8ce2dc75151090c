"""The part of a recording with roles that concerns one of its servers."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from harness.core.recording.format import AnyEvent, Event, EventKind, ServerFields
from harness.core.recording.reader import Recording
from harness.core.topology import Server
from harness.scenario.roles import keys_of_role

# The fields that list things of every node.
_LISTS: dict[str, tuple[str, ...]] = {
    EventKind.LEFTOVERS: ("processes", "shm"),
    EventKind.STACKS: ("processes",),
    EventKind.GPU_PROCESSES: ("processes",),
    EventKind.CORE_DUMPS: ("dumps",),
}
_OF_THE_FIRST_START = (EventKind.LISTENING, EventKind.READY, EventKind.LOAD_DONE)


def recording_of(server: Server, described: ServerFields, whole: Recording) -> Recording:
    """Returns the recording as if the server had run alone. Nodes keep their numbers."""
    own, manifest = copy(whole), whole.manifest
    keys = manifest["scenario"]
    own.manifest = manifest | {
        "topology": described["topology"],
        "mode": described["mode"],
        "gpus": [gpu for gpu in manifest["gpus"] if gpu["uuid"] in described["gpus"]],
        "scenario": keys if server.is_router else keys_of_role(keys, server.role),
        "servers": [],
    }

    def is_its(fields: Mapping[str, Any]) -> bool:
        if "server" in fields:
            return bool(fields["server"] == server.name)
        if "node" in fields:
            return fields["node"] in server.nodes
        return "gpu" not in fields or fields["gpu"] in described["gpus"]

    def narrowed(event: AnyEvent) -> AnyEvent:
        fields: dict[str, Any] = dict(event.fields)
        for name in _LISTS.get(event.kind, ()):
            fields[name] = list(filter(is_its, fields[name]))
        if event.kind == EventKind.STACKS:  # the servers' ranks cannot be told apart there
            fields["collectives"] = {}
        return replace(event, fields=fields)

    events = (event for event in whole.events if is_its(event.fields))
    own.events = [narrowed(event) if event.kind in _LISTS else event for event in events]
    if server.is_restarted:
        own.events = [event for event in own.events if event.kind not in _OF_THE_FIRST_START]
        if (end := own.first(EventKind.RESTART)) and end.fields["is_serving"]:
            own.events += [Event(end.time, kind, {}) for kind in _OF_THE_FIRST_START]
    return own
