"""Removing what killed runs have left on this host."""

from typing import NamedTuple

from harness.backends import local
from harness.core import cache
from harness.core.errors import MachineError
from harness.core.text import progress


class Removed(NamedTuple):
    """The names of containers, the pids of processes, and the paths of folders."""

    containers: list[str]
    processes: list[int]
    folders: list[str]


def remove_abandoned() -> Removed:
    from harness.backends.docker import engine  # the SDK is slow to import

    try:
        client = engine.connect()
    except MachineError:
        progress("No Docker engine can be reached, so no container was looked for.")
        containers = []
    else:
        containers = engine.remove_abandoned_containers(client)
    abandoned = local.abandoned_folders()
    processes = [pid for folder in abandoned for pid in local.remove(folder)]
    return Removed(containers, processes, [*map(str, abandoned + cache.remove_abandoned_drafts())])
