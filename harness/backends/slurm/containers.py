"""Running a job's step in a container, with Apptainer or with Pyxis."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from harness.backends import apptainer
from harness.backends.image_file import ImageFile, entering, mounts_of
from harness.backends.slurm import cluster
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds

PYXIS = "pyxis"
# Pyxis splits its mounts at some of these, and writes them into a shell script.
_UNMOUNTABLE = re.compile(r"""[\s,:"$`\\]""")


class Step(NamedTuple):
    """A command as srun has to start it."""

    command: list[str]
    paths: list[str]  # that the node must see
    env: dict[str, str]  # of srun
    options: tuple[str, ...] = ()  # for srun; with any, the whole step runs in the container


def step_for(engine: str | None, needs: NodeNeeds, command: Sequence[str], has_gpus: bool) -> Step:
    """Returns the step that runs a command in the node's image, if it has one."""
    env = cluster.environment()
    if not needs.image:
        return Step(list(command), [needs.python, *needs.read_only], env)
    image, mounts = ImageFile.of(needs.recipe).path, mounts_of(needs)
    paths = [image, *(mount.source for mount in mounts)]
    if engine != PYXIS:
        words = apptainer.in_apptainer(needs, command, has_gpus)
        return Step(words, paths, apptainer.without_flags(env))
    for path in (path for mount in mounts for path in (mount.source, mount.place)):
        if found := _UNMOUNTABLE.search(path):
            raise MachineError(f"Pyxis cannot mount {path}, for its {found[0]!r}; rename it")
    listed = (f"{one.source}:{one.place}{'' if one.is_writable else ':ro'}" for one in mounts)
    # Enroot's hook reads these. An image asks for all GPUs, which fails on a node without any.
    nvidia = {
        "NVIDIA_VISIBLE_DEVICES": "all" if has_gpus else "void",
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    }
    exported = ["HOME", "USER", *nvidia, *(name for name in env if name.startswith("ENROOT_"))]
    # It has no name, since a named container would stay on the node after the job.
    options = (
        *(f"--container-image={image}", f"--container-mounts={','.join(listed)}"),
        *("--no-container-mount-home", "--no-container-entrypoint"),
        *("--container-remap-root", "--container-writable", f"--export={','.join(exported)}"),
    )
    return Step(entering(needs, command), paths, env | nvidia, options)
