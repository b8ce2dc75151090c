"""Nodes in Apptainer, on this host or as the steps of a Slurm job.

A container has its own /dev/shm, and neither the user's variables nor their home folder. It shares
the host's network, pids and numbering of GPUs, and runs as the user.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from harness.backends.backend import ContainerUse
from harness.backends.base import supervisor_command
from harness.backends.host.backend import HostBackend
from harness.backends.image_file import AGENT_INSIDE, ImageFile, entering, mounts_of
from harness.backends.local import LocalRuntime
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.scenario.settings import Settings

DRIVER_LIBRARIES = "/.singularity.d/libs"
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
_SYSTEM_SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs")
# Every flag can also be a variable. Only these leave alone what a container sees.
_OF_THE_SITE = (
    "CONFIGDIR",
    "TMPDIR",
    "USERNS",
    "UNSQUASH",
    "NOHTTPS",
    "NO_HTTPS",
    "MKSQUASHFS_ARGS",
)
_FLAGS = ("--contain", "--no-home", "--cleanenv", "--no-eval", "--writable-tmpfs", "--pwd=/")
# What only the node itself knows. CUDA makes nvidia-uvm with a setuid helper, which fails inside.
_START = """
command -v apptainer >/dev/null || { echo "$(uname -n) has no apptainer on its PATH" >&2; exit 1; }
if [ "$1" = --nv ] && [ ! -e /dev/nvidia-uvm ]; then nvidia-modprobe -u -c=0 2>/dev/null; fi
for device in /dev/infiniband /dev/gdrdrv /dev/cxi*; do
    if [ -e "$device" ]; then set -- "--bind=$device" "$@"; fi
done
if [ -d "$TMPDIR" ] && [ "$TMPDIR" != /tmp ]; then
    export APPTAINERENV_TMPDIR="$TMPDIR"
    set -- "--bind=$TMPDIR" "$@"
fi
for name in USER SLURMD_NODENAME CUDA_VISIBLE_DEVICES HARNESS_NODE_ID; do
    if value=$(printenv $name); then export "APPTAINERENV_$name=$value"; fi
done
exec apptainer --quiet exec "$@"
"""


def in_apptainer(needs: NodeNeeds, command: Sequence[str], has_gpus: bool) -> list[str]:
    """Returns the command that runs `command` in the node's container."""
    words = ["--nv"] if has_gpus else []
    words += _FLAGS if needs.has_host_ipc else [*_FLAGS, "--ipc"]
    for place, source, is_writable in mounts_of(needs):
        fields = ["type=bind", f"src={source}", f"dst={place}", *([] if is_writable else ["ro"])]
        quoted = (field.replace('"', '""') for field in fields)  # it is a row of CSV
        words.append("--mount=" + ",".join(f'"{field}"' for field in quoted))
    words += [f"--bind={device}" for device in needs.devices]
    image = ImageFile.of(needs.recipe).path
    return ["/bin/sh", "-c", _START, "sh", *words, image, *entering(needs, command)]


def without_flags(env: Mapping[str, str]) -> dict[str, str]:
    """Drops the variables with which a shell's own use of Apptainer would reach a case."""
    return {
        name: value
        for name, value in env.items()
        if not name.startswith(("APPTAINER", "SINGULARITY"))
        or name.removeprefix("APPTAINER_").removeprefix("SINGULARITY_") in _OF_THE_SITE
    }


def require_program() -> str:
    if not (program := shutil.which("apptainer")):
        raise MachineError("there is no apptainer on PATH; install it, or load its module")
    return program


def write_skeleton(folder: Path) -> None:
    """Makes a nearly empty image, which borrows `system_paths` from this host."""
    for name in ("etc", "tmp", "var/tmp", "dev", "proc", "sys"):
        (folder / name).mkdir(parents=True)
    for name in ("passwd", "group"):  # Apptainer adds the user only to files that are there
        (folder / "etc" / name).touch()
    for path in filter(os.path.islink, _SYSTEM_FOLDERS):
        (folder / path.lstrip("/")).symlink_to(os.readlink(path))


def system_paths() -> list[str]:
    folders = [path for path in _SYSTEM_FOLDERS if not os.path.islink(path)]
    return list(filter(os.path.exists, [*folders, *_SYSTEM_SETTINGS]))


def examine() -> str:
    """Starts a container and returns Apptainer's version. Raises MachineError if it cannot."""
    done = subprocess.run([require_program(), "--version"], capture_output=True, text=True)
    python = os.path.realpath(sys.executable)
    with tempfile.TemporaryDirectory() as folder:
        write_skeleton(Path(folder))
        paths, recipe = (*system_paths(), sys.base_prefix), ImageFile("", folder).recipe
        needs = NodeNeeds("doctor", python, folder, read_only=paths, recipe=recipe)
        ApptainerRuntime().run_python(needs, "")
    return done.stdout.strip()


class ApptainerRuntime(LocalRuntime):
    """Runs each node in an Apptainer container on this host."""

    name = "apptainer"

    def __init__(self, is_login_node: bool = False) -> None:
        super().__init__()
        self._is_login_node = is_login_node

    def _supervisor(self, needs: NodeNeeds) -> list[str]:
        return self._placed(needs, supervisor_command(needs.python, AGENT_INSIDE))

    def _placed(self, needs: NodeNeeds, command: list[str]) -> list[str]:
        require_program()
        if self._is_login_node:  # whose devices and limits say nothing about the nodes'
            needs = replace(needs, devices=(), ulimits={})
        return in_apptainer(needs, command, bool(needs.gpu_uuids))

    def _environment(self) -> dict[str, str]:
        return without_flags(super()._environment())

    def _failure(self, needs: NodeNeeds) -> str:
        return f"Apptainer cannot run {needs.python} for {needs.name}"


class ApptainerBackend(HostBackend):
    """This host, with every node in an Apptainer container."""

    containers = ContainerUse.ALWAYS
    containers_share_host = True

    @classmethod
    def image_source(cls, settings: Settings) -> str:
        return "harness.targets.image_files:ApptainerImages"

    def examine(self) -> tuple[Literal["ok", "warning", "error"], str]:
        return "ok", f"{examine()} starts containers"
