"""Patches and `--with` packages for an image file, as folders of the cache to mount over it."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.backends.base import Runtime
from harness.backends.image_file import ImageFile
from harness.core import cache, downloads
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.core.target import Target
from harness.core.text import progress
from harness.core.waiting import Wait
from harness.targets import patch_script
from harness.targets.containers import INSIDE, fetch_what_is_missing
from harness.targets.patching import PatchedFiles
from harness.targets.probe import EnvironmentInfo, json_printed

_SCRIPT = Path(__file__).with_name("overlay_script.py")
_FILES, _PLACES = "files", "places.json"


def with_additions(
    target: Target, runtime: Runtime, found: EnvironmentInfo, additions: Sequence[str]
) -> Target:
    """The host's uv fetches the packages, so the image needs no tools and no credentials."""
    what = ", ".join(additions)

    def fill(folder: Path) -> dict[str, str]:
        progress(f"Adding {what} to {target.image_name}")
        fetch_what_is_missing(found, additions, folder)
        needs = replace(_needs(target), placed={INSIDE: str(folder)})
        answer = _call(runtime, needs, f"place_packages({INSIDE!r})")
        if answer["left"]:
            cause = f"{answer['left'][0]} would have to go, and an image file cannot lose a file"
            raise MachineError(f"cannot add {what}: {cause}. Build an image that has it")
        return dict(answer["places"])

    return _overlaid(target, "with", additions, what, fill)


def with_changes(target: Target, runtime: Runtime, changes: PatchedFiles) -> Target:
    """Copies all of vLLM's package, since a mount cannot take a single file away."""

    def fill(folder: Path) -> dict[str, str]:
        needs = replace(_needs(target), volumes={str(folder): INSIDE})
        with Wait("copying vLLM out of its image"):
            site = _call(runtime, needs, f"copy_package({changes.package!r}, {INSIDE!r})")
        for inner, _, _ in os.walk(folder):
            os.chmod(inner, 0o755)  # the original may be read-only
        patch_script.write(str(folder), changes.files)
        patch_script.pin(str(folder), os.path.dirname(changes.package))
        pins = {f"{site}/{path.name}": path.name for path in folder.iterdir() if path.is_file()}
        return {changes.package: "vllm", **pins}

    return _overlaid(target, "patched", changes.files, "", fill)


def _overlaid(
    target: Target, kind: str, key: object, what: str, fill: Callable[[Path], dict[str, str]]
) -> Target:
    """`fill` puts the files into a folder, and returns their names there by their path inside."""

    def build(draft: Path) -> None:
        (draft / _FILES).mkdir()
        (draft / _PLACES).write_text(json.dumps(fill(draft / _FILES)))

    name = f"{kind}-{cache.digest([target.image_id, key])}"
    if not (entry := cache.entry_path("images", name)).exists():
        downloads.before_installing(what, target)
    cache.hold(entry)
    places = json.loads((cache.build_once(entry, build) / _PLACES).read_text())
    image = ImageFile.of(target.recipe)
    overlays = image.overlays | {place: str(entry / _FILES / n) for place, n in places.items()}
    return replace(target, image_id=name, recipe=replace(image, overlays=overlays).recipe)


def _needs(target: Target) -> NodeNeeds:
    return target.node_needs(f"the image {target.image_name}")


def _call(runtime: Runtime, needs: NodeNeeds, call: str) -> Any:
    return json_printed(runtime.run_python(needs, f"{_SCRIPT.read_text()}\n{call}\n"))
