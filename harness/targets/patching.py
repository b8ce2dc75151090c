"""Laying patches over an environment, and proving that a target has them."""

import base64
import glob
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.backends.base import Runtime
from harness.core import cache, downloads
from harness.core.errors import MachineError, UnavailableError
from harness.core.plan import NodeNeeds
from harness.core.target import AppliedPatch, Target
from harness.core.text import counted, progress
from harness.targets import patch_script
from harness.targets.additions import script_text, write_relocatable_script
from harness.targets.patch import GitRefusal, Patch, git_apply, some_of
from harness.targets.probe import EnvironmentInfo, json_printed
from harness.targets.uv import run_uv

Files = dict[str, str | None]  # as patch_script has them


# setuptools' hook for an editable vLLM would bring back a module that the patch removes.
_EDITABLE_HOOK = re.compile(rb"import __editable___vllm_\d")
_WORTH_SHARING = 1 << 20


@dataclass(frozen=True)
class PatchedFiles:
    """The new content of each file that the patches change in one target."""

    package: str  # the original's folder, as the target sees it
    files: Files


def script_calling(call: str) -> str:
    """Returns the text of patch_script.py with a call appended."""
    return f"{Path(__file__).with_name('patch_script.py').read_text()}\n{call}\n"


def changes_for(patches: Sequence[Patch], runtime: Runtime, needs: NodeNeeds) -> PatchedFiles:
    """Applies patches to copies of a target's files.

    Raises UnavailableError if they do not fit, so that a search tries another version.
    """
    names = sorted({name for patch in patches for name in patch.files})
    found = _ask(runtime, needs, "read", names)
    if not found["package"]:
        raise MachineError(f"{needs.name} has no folder with vLLM's source, to patch")
    before: Files = found["files"]
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: Path(scratch, name) for name in names}
        for name, content in before.items():
            if content is not None:
                paths[name].parent.mkdir(parents=True, exist_ok=True)
                paths[name].write_bytes(base64.b64decode(content))
        for patch in patches:
            _apply(patch, Path(scratch), needs.name)
        after = {
            name: base64.b64encode(path.read_bytes()).decode() if path.is_file() else None
            for name, path in paths.items()
        }
    if after == before:
        raise UnavailableError(f"the patch {patches[-1].origin} changes nothing in {needs.name}")
    return PatchedFiles(found["package"], {n: after[n] for n in names if after[n] != before[n]})


def require_imported(changes: PatchedFiles, runtime: Runtime, needs: NodeNeeds) -> None:
    """Raises UnavailableError unless the target's Python would import the patched files."""
    hashes = {
        name: None if content is None else hashlib.sha256(base64.b64decode(content)).hexdigest()
        for name, content in changes.files.items()
    }
    if faults := _ask(runtime, needs, "faults", hashes):
        raise UnavailableError(f"{needs.name} cannot run with the patch: {faults[0]}")


def labelled(target: Target, patches: Sequence[Patch]) -> Target:
    """Records the patches in a target, and in its version, since every output shows that."""
    applied = []
    for patch in patches:
        progress(f"Patched {counted(len(patch.files), 'file')} with {patch.origin}")
        if patch.ignored:
            progress(f"  Ignored, as no part of a running vLLM: {some_of(list(patch.ignored))}")
        diff = patch.diff.decode(errors="backslashreplace")
        applied.append(
            AppliedPatch(patch.source, patch.origin, patch.digest, patch.files, patch.ignored, diff)
        )
    digests = [patch.digest for patch in patches]
    label = f"patch.{digests[0] if len(digests) == 1 else cache.digest(digests)}"
    version = f"{target.version}{'.' if '+' in target.version else '+'}{label}"
    return replace(target, version=version, patches=tuple(applied))


def _apply(patch: Patch, folder: Path, target: str) -> None:
    patterns = [glob.escape(name.replace("\\", "\\\\")) for name in patch.files]
    options = [f"-p{patch.strip}", *(f"--include={pattern}" for pattern in patterns)]
    try:
        git_apply(folder, patch.diff, *options)
    except GitRefusal as error:
        cause = re.sub(r"; \S+ patch does not apply", "", str(error))
        cause = cause.replace("patch failed: ", "its lines are not those at ")
        with suppress(GitRefusal):
            git_apply(folder, patch.diff, *options, "--reverse", "--check")
            cause = "it has these changes already"
        message = f"the patch {patch.origin} does not apply to {target}: {cause}"
        raise UnavailableError(message) from None


def _ask(runtime: Runtime, needs: NodeNeeds, function: str, argument: object) -> Any:
    """Calls a function of patch_script.py inside the target."""
    script = script_calling(f"print('\\n' + json.dumps({function}({argument!r})))")
    printed = runtime.run_python(needs, script)
    try:
        return json_printed(printed)
    except ValueError as error:
        raise MachineError(f"cannot look at the files of {needs.name}") from error


def environment_patched(original: EnvironmentInfo, changes: PatchedFiles) -> Path:
    """Makes an environment with its own, patched `vllm`, and returns its Python.

    All else links to the original, which has to stay. A folder on PYTHONPATH would not do: a
    process that sets or drops that variable would silently run the original.
    """
    package = Path(changes.package)

    def build(folder: Path) -> None:
        run_uv("create an environment", "venv", "--relocatable", "-p", original.python, folder)
        site = next(folder.glob("lib/python*/site-packages"))
        shutil.copytree(package, site / "vllm", copy_function=_copy, ignore_dangling_symlinks=True)
        for inner, _, _ in os.walk(site / "vllm"):
            os.chmod(inner, 0o755)  # the original may be read-only
        patch_script.write(str(site), changes.files)
        patch_script.pin(str(site))
        _link_packages(original.sites, site)
        _link_commands(original, folder / "bin")
        prefix = Path(original.python).parents[1]
        for name in ("", "lib"):  # packages keep headers and libraries there too
            _link((p for p in (prefix / name).glob("*") if p.name != "conda-meta"), folder / name)

    try:
        # A developer's vLLM changes without a change of version.
        state = [[site.stat().st_mtime_ns for site in original.sites], _state_of(package)]
        key = cache.digest([original.python, original.packages, state, changes.files])
        entry = cache.entry_path("environments", f"patched-{original.version}-{key}")
        if not entry.exists():
            downloads.before_installing("", original.as_target("", original.python))
        cache.hold(entry)
        return cache.build_once(entry, build) / "bin/python"
    except OSError as error:
        raise MachineError(f"cannot make a patched copy of {package}: {error}") from error


def _state_of(package: Path) -> list[tuple[str, int, int]]:
    state = []
    for folder, folders, names in os.walk(package, followlinks=True):
        folders[:] = set(folders) - {"__pycache__"}
        for path in (os.path.join(folder, name) for name in names):
            with suppress(FileNotFoundError):
                status = os.stat(path)
                state.append((path, status.st_size, status.st_mtime_ns))
    return sorted(state)


def _copy(old: str, new: str) -> None:
    """Copies source, which an edit must not reach during a run, and links large binaries."""
    if os.path.getsize(old) > _WORTH_SHARING and not old.endswith(".py"):
        with suppress(OSError):  # another file system, or another owner
            os.link(os.path.realpath(old), new)
            return
    shutil.copy2(old, new)  # with its time, by which its bytecode stays valid


def _link_packages(sites: list[Path], site: Path) -> None:
    def is_hook(path: Path) -> bool:
        return path.suffix == ".pth" and bool(_EDITABLE_HOOK.match(path.read_bytes()))

    for original in sites:
        _link((p for p in original.iterdir() if p.name != "__pycache__" and not is_hook(p)), site)
    if len(sites) > 1:  # a namespace package can have a part in each
        (site / "~originals.pth").write_text("".join(f"{original}\n" for original in sites))


def _link_commands(original: EnvironmentInfo, folder: Path) -> None:
    """Links the original's commands. Scripts such as `ray` are rewritten to use the new Python."""
    write_relocatable_script(folder / "vllm", Path(original.executable).read_bytes())
    beside = Path(original.python).parent
    ways = (os.fsencode(beside / "python"), b"'''exec' \"$(dirname")
    for command in beside.iterdir():
        head = (text := script_text(command))[:1000]
        if any(way in head for way in ways) and not (folder / command.name).exists():
            write_relocatable_script(folder / command.name, text)
    _link(beside.iterdir(), folder)


def _link(originals: Iterable[Path], folder: Path) -> None:
    for original in originals:
        with suppress(FileExistsError):
            (folder / original.name).symlink_to(original)
