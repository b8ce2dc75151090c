"""Runs inside an image that cannot be changed, and tells where to mount the changes instead."""

from __future__ import annotations

import json
import os
import shutil
import sysconfig
from importlib import metadata


def copy_package(package: str, folder: str) -> None:
    """Copies vLLM out of the image, and prints the folder in which packages are installed."""
    shutil.copytree(package, os.path.join(folder, "vllm"), ignore_dangling_symlinks=True)
    print("\n" + json.dumps(sysconfig.get_path("purelib")))


def place_packages(source: str) -> None:
    """Prints the paths that those of `source` go over, and the old code that stays in view."""
    site, places, replaced = sysconfig.get_path("purelib"), {}, set()
    records = [name for name in os.listdir(source) if name.endswith(".dist-info")]
    for record in records:
        name = metadata.Distribution.at(os.path.join(source, record)).metadata["Name"]
        for old in metadata.distributions(name=name):
            files = {os.path.normpath(str(file.locate())) for file in old.files or ()}
            replaced |= {file for file in files if file.startswith(f"{site}/")}
            # The old record cannot be removed, so the new one takes its name.
            ends = (file for file in files if file.endswith(".dist-info/METADATA"))
            places.update(dict.fromkeys(map(os.path.dirname, ends), record))

    def visit(name: str) -> None:
        place, new = os.path.join(site, name), os.path.join(source, name)
        if os.path.isdir(new) and _files_in(place) - replaced:  # others have a part in it
            for inner in os.listdir(new):
                visit(os.path.join(name, inner))
        else:
            places[place] = name

    for name in set(os.listdir(source)) - {*places.values(), ".lock", "__pycache__"}:
        visit(name)
    hidden = tuple(f"{place}/" for place in places)
    code = (f for f in replaced if f.endswith((".py", ".so")) and not f.endswith("/__init__.py"))
    left = sorted(file for file in code if not f"{file}/".startswith(hidden))
    print("\n" + json.dumps({"places": places, "left": left}))


def _files_in(top: str) -> set[str]:
    found = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
    return {path for path in found if not path.endswith(".pyc")}
