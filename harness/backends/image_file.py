"""An image as one file, which Apptainer and Pyxis run as the user and without a daemon."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, Self

from harness.backends.base import SUPERVISOR_FOLDER
from harness.core.plan import NodeNeeds

AGENT_INSIDE = "/.vllm-harness"


@dataclass(frozen=True)
class ImageFile:
    """The `recipe` of such a target."""

    name: str
    path: str
    # The file never changes, so patches and added packages are mounted over what it has.
    overlays: dict[str, str] = field(default_factory=dict)  # host paths by path inside

    @classmethod
    def of(cls, recipe: str | None) -> Self:
        assert recipe
        return cls(**json.loads(recipe))

    @property
    def recipe(self) -> str:
        return json.dumps(asdict(self))


class Mount(NamedTuple):
    """A host's path in a container."""

    place: str
    source: str
    is_writable: bool = False


def mounts_of(needs: NodeNeeds) -> list[Mount]:
    """Lists a node's mounts, each after those above it. A volume is a folder of the host."""
    paths = {AGENT_INSIDE: str(SUPERVISOR_FOLDER.parent)} | {path: path for path in needs.read_only}
    paths |= ImageFile.of(needs.recipe).overlays | dict(needs.placed)
    for folder in needs.volumes:
        os.makedirs(folder, exist_ok=True)
    volumes = [Mount(place, folder, True) for folder, place in needs.volumes.items()]
    # The engines' own /tmp is in memory, and too small for compile caches and core dumps.
    return sorted([Mount("/tmp", "/tmp", True), *volumes, *(Mount(*one) for one in paths.items())])


def entering(needs: NodeNeeds, command: Sequence[str]) -> list[str]:
    """Returns the container's first command, which sets its limits and then runs `command`."""
    asked = {
        "devices": [device.partition(":")[0] for device in needs.devices],
        "ulimits": dict(needs.ulimits),
        "cores": [] if needs.host else needs.cores,  # Slurm has confined the job
    }
    script = f"{AGENT_INSIDE}/container_entry.py"
    return [needs.python, "-I", "-S", script, json.dumps(asked), *command]
