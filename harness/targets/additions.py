"""`--with`: a copy of a target that has further or other packages. The original stays as it is.

They are really installed. A folder on PYTHONPATH would not do: torch finds NCCL by a path
relative to itself, and would go on loading the old one.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness import cache
from harness.errors import MachineError
from harness.targets.probe import Description
from harness.targets.uv import run_uv
from harness.targets.wheels import pip_install
from harness.text import progress

# A shell script and a Python string at once, so that the environment can be moved.
_LAUNCHER = b"#!/bin/sh\n'''exec' \"$(dirname -- \"$0\")/python\" \"$0\" \"$@\"\n' '''\n"
_LONGEST_SCRIPT = 1 << 16


def environment_with(original: Description, additions: Sequence[str]) -> Path:
    """The Python of the copy."""

    def build(folder: Path) -> None:
        what = ", ".join(additions)
        progress(f"Adding {what} to a copy of vLLM {original.version}")
        pip_install(copy_into(folder, original), what, *additions)

    return cached_copy(original, additions, build)


def cached_copy(original: Description, recipe: object, build: Callable[[Path], None]) -> Path:
    # A developer's environment can be reinstalled without a change of version.
    changes = [site.stat().st_mtime_ns for site in original.sites]
    key = cache.digest([original.python, original.packages, changes, recipe])
    entry = cache.entry_path("environments", f"with-{original.version}-{key}")
    cache.hold(entry)
    return cache.build_once(entry, build) / "bin/python"


def require_added(found: Description, additions: Sequence[str]) -> None:
    packages = {canonicalize_name(name): version for name, version in found.packages.items()}
    for requirement in map(Requirement, additions):
        version = packages.get(canonicalize_name(requirement.name))
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            raise MachineError(f"{requirement} was installed, but the target has {version}")


def copy_into(folder: Path, original: Description) -> Path:
    """The Python of the copy."""
    prefix = Path(original.python).parents[1]
    if (prefix / "pyvenv.cfg").is_file():
        _link_tree(prefix, folder)
    else:
        run_uv("create an environment", "venv", "--python", original.python, folder)
        for site in reversed(original.sites):
            _link_tree(site, next(folder.glob("lib/python*/site-packages")))
    command = folder / "bin/vllm"
    point_here(command, Path(original.executable).read_bytes())
    for script in set(command.parent.iterdir()) - {command}:
        if os.fsencode(prefix / "bin/python") in (text := script_text(script))[:1000]:
            point_here(script, text)
    return folder / "bin/python"


def script_text(file: Path) -> bytes:
    """Nothing, if it is no script."""
    is_plain = file.is_file() and not file.is_symlink() and os.access(file, os.R_OK)
    text = file.read_bytes() if is_plain and file.stat().st_size < _LONGEST_SCRIPT else b""
    return text if text.startswith(b"#!") else b""


def point_here(script: Path, text: bytes) -> None:
    script.unlink(missing_ok=True)  # it shares its content with the original
    script.write_bytes(_LAUNCHER + text.partition(b"\n")[2])
    script.chmod(0o755)


def _link_tree(source: Path, destination: Path) -> None:
    def link(old: str, new: str) -> None:
        Path(new).unlink(missing_ok=True)
        try:
            os.link(old, new)
        except OSError:  # another file system, or another owner
            shutil.copy2(old, new)

    shutil.copytree(source, destination, symlinks=True, copy_function=link, dirs_exist_ok=True)
