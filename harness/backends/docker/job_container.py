"""When the harness itself runs in a container, and starts its nodes beside it on the host."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from harness.core.errors import MachineError

if TYPE_CHECKING:
    import docker

# The engine mounts these from its folder for the container, which is named by its id.
_OWN_FILE = re.compile(r"/([0-9a-f]{64})/(hostname|hosts|resolv\.conf) /etc/\2 ")


@cache
def own_container_id() -> str | None:
    found = _OWN_FILE.search(Path("/proc/self/mountinfo").read_text(errors="replace"))
    return found[1] if found else None


@dataclass(frozen=True)
class JobContainer:
    """The container in which the harness itself runs, as in a CI job."""

    id: str
    network: str  # for a container that shares our loopback
    sources: dict[str, str | None]  # of each of our mounts on the host; a tmpfs has none

    def mounts_for(self, path: str) -> Iterator[tuple[str, str]]:
        """Pairs of a path here and on the host, which together show all that `path` holds."""
        real = PurePath(os.path.realpath(path))
        above = max((p for p in self.sources if real.is_relative_to(p)), key=len)
        if (source := self.sources[above]) is None:
            raise MachineError(
                f"{path} exists only inside this job's container, where the engine cannot reach "
                "it. Put it on a volume or on a folder that is mounted from the host"
            )
        yield path, str(source / real.relative_to(above))
        for below, source in self.sources.items():
            if source and real in PurePath(below).parents:
                yield str(path / PurePath(below).relative_to(real)), source


def job_container(client: "docker.DockerClient") -> JobContainer | None:
    """Describes our own container. Returns None on a host, or if the engine runs inside it."""
    from docker.errors import NotFound

    if not (own := own_container_id()):
        return None
    try:
        details = client.api.inspect_container(own)
    except NotFound:
        return None
    root = ((details.get("GraphDriver") or {}).get("Data") or {}).get("MergedDir")
    sources = dict.fromkeys(("/dev", *(details["HostConfig"].get("Tmpfs") or ())))
    sources |= {"/": root} | {m["Destination"]: m.get("Source") or None for m in details["Mounts"]}
    is_on_host = details["HostConfig"]["NetworkMode"] == "host"
    return JobContainer(own, "host" if is_on_host else f"container:{own}", sources)
