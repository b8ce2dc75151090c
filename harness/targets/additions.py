"""Copies of a target that have further packages: `--with`, and FlashInfer's kernels."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.core import cache, downloads
from harness.core.compat import builds
from harness.core.compat.builds import variant_for
from harness.core.errors import MachineError, UnavailableError
from harness.core.text import progress
from harness.targets.probe import EnvironmentInfo
from harness.targets.uv import run_uv
from harness.targets.wheels import pip_install, require_reachable

# A shell script and a Python string at once, so that the environment can be moved.
_LAUNCHER = b"#!/bin/sh\n'''exec' \"$(dirname -- \"$0\")/python\" \"$0\" \"$@\"\n' '''\n"
_LONGEST_SCRIPT = 1 << 16


_INDEX = "https://flashinfer.ai/whl"
_ONLY_WHEELS = ("--only-binary", ":all:")


def environment_with(original: EnvironmentInfo, additions: Sequence[str]) -> Path:
    """Installs the `--with` packages into a copy of an environment, and returns its Python.

    A folder on PYTHONPATH would not do: torch finds NCCL by a path relative to itself, and would go
    on loading the old one.
    """

    def build(folder: Path) -> None:
        what = ", ".join(additions)
        progress(f"Adding {what} to a copy of vLLM {original.version}")
        pip_install(copy_into(folder, original), what, *additions)

    return cached_copy(original, additions, build, ", ".join(additions))


def cached_copy(
    original: EnvironmentInfo, recipe: object, build: Callable[[Path], None], what: str
) -> Path:
    """Returns the Python of the copy for this recipe, calling `build` if it is not cached."""
    # A developer's environment can be reinstalled without a change of version.
    changes = [site.stat().st_mtime_ns for site in original.sites]
    key = cache.digest([original.python, original.packages, changes, recipe])
    entry = cache.entry_path("environments", f"with-{original.version}-{key}")
    if not entry.exists():
        expected = original.as_target("", f"{entry}/bin/python")
        downloads.before_installing(what, replace(expected, executable=f"{entry}/bin/vllm"))
    cache.hold(entry)
    return cache.build_once(entry, build) / "bin/python"


def require_added(found: EnvironmentInfo, additions: Sequence[str]) -> None:
    """Raises MachineError unless the target sees each added package in a fitting version."""
    packages = {canonicalize_name(name): version for name, version in found.packages.items()}
    for requirement in map(Requirement, additions):
        version = packages.get(canonicalize_name(requirement.name))
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            raise MachineError(f"{requirement} was installed, but the target has {version}")


def copy_into(folder: Path, original: EnvironmentInfo) -> Path:
    """Copies an environment with hard links, and returns the copy's Python."""
    prefix = Path(original.python).parents[1]
    if (prefix / "pyvenv.cfg").is_file():
        _link_tree(prefix, folder)
    else:
        run_uv("create an environment", "venv", "--python", original.python, folder)
        for site in reversed(original.sites):
            _link_tree(site, next(folder.glob("lib/python*/site-packages")))
    command = folder / "bin/vllm"
    write_relocatable_script(command, Path(original.executable).read_bytes())
    for script in set(command.parent.iterdir()) - {command}:
        if os.fsencode(prefix / "bin/python") in (text := script_text(script))[:1000]:
            write_relocatable_script(script, text)
    return folder / "bin/python"


def script_text(file: Path) -> bytes:
    """Returns a script's content, or nothing if the file is no script."""
    is_plain = file.is_file() and not file.is_symlink() and os.access(file, os.R_OK)
    text = file.read_bytes() if is_plain and file.stat().st_size < _LONGEST_SCRIPT else b""
    return text if text.startswith(b"#!") else b""


def write_relocatable_script(script: Path, text: bytes) -> None:
    """Writes a script whose first line is replaced, so that it runs with the Python beside it."""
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


def with_kernels(original: EnvironmentInfo, added: Sequence[str]) -> Path | None:
    """Adds FlashInfer's precompiled kernels, which vLLM's image has, to a copy of an environment.

    Returns the copy's Python, or None if no kernels are needed or they cannot be had. `vllm
    download-kernels` exists only from 0.32, so uv installs the same two wheels. They go into a
    copy, so that the next run retries a failed download. It is both or neither: with the cubins
    alone, vLLM turns FlashInfer on even without nvcc.
    """
    missing = builds.missing_precompiled(original.version, original.packages)
    chosen = {canonicalize_name(Requirement(text).name) for text in added}  # --with outranks us
    missing = [name for name in missing if name not in chosen]
    if not (missing and (cuda := original.cuda)):
        return None
    version = builds.flashinfer_version(original.packages)

    def build(folder: Path) -> None:
        variant = _variant_for(cuda)
        progress(f"Adding {' and '.join(missing)} {version} to vLLM {original.version}")
        python = copy_into(folder, original)
        if builds.JIT_CACHE in missing:
            requirement = f"{builds.JIT_CACHE}=={version}+{variant}"
            pip_install(
                python, requirement, requirement, "--index", f"{_INDEX}/{variant}", *_ONLY_WHEELS
            )
        if builds.CUBIN in missing:
            requirement = f"{builds.CUBIN}=={version}"
            # The older ones are on the package index.
            either = ("--index", _INDEX, "--index-strategy", "unsafe-first-match", "--no-deps")
            pip_install(python, requirement, requirement, *either, *_ONLY_WHEELS)

    try:
        return cached_copy(original, {"kernels": missing}, build, " and ".join(missing))
    except MachineError as error:
        progress(f"Going on without FlashInfer's precompiled kernels ({error})")
        return None


def _variant_for(cuda: str) -> str:
    """Returns FlashInfer's build for the nearest minor version of CUDA at or below torch's."""
    major, minor = cuda.split(".")[:2]
    for lower in range(int(minor), -1, -1):
        variant = variant_for(f"{major}.{lower}")
        with suppress(UnavailableError):
            require_reachable(f"{_INDEX}/{variant}/{builds.JIT_CACHE}/")
            return variant
    raise UnavailableError(f"{_INDEX} has none for CUDA {cuda}")
