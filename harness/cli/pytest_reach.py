"""What a project's pytest settings need, for plain `pytest` to collect a folder.

They are read and not tried, since to collect is to run the project's own code.
"""

import configparser
import glob
import json
import os
import shlex
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from harness.project import is_kept_from_pytest

# In pytest's order of precedence, each with its section.
_FILES = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}


def changes_to_reach(folder: Path, start: Path) -> Iterator[str]:
    """`start` is where pytest is run, at or above `folder`."""
    try:
        file, settings = next(_settings_above(start), (start / "pytest.ini", {}))
        paths, options = _words(settings, "testpaths"), _words(settings, "addopts")
        not_entered = _words(settings, "norecursedirs")
    except (configparser.Error, ValueError) as error:
        yield f"Mend pytest's settings, which cannot be read: {error}"
        return
    shown, relative = os.path.relpath(file), os.path.relpath(folder, file.parent)
    tops = [start]
    if paths and start == file.parent:
        tops = [start / top for p in paths for top in glob.glob(p, root_dir=start, recursive=True)]
        tops = tops or [start]  # as pytest does where none of them exists
    if not any(_is_entered(folder, top.resolve(), not_entered) for top in tops):
        paths = [*(paths or ["."]), relative]
        value = json.dumps(paths) if file.suffix == ".toml" else shlex.join(paths)
        yield f"In {shown}, among pytest's settings, write: testpaths = {value}"
    for previous, word in zip(["", *options], options, strict=False):
        option, _, value = word.partition("=") if word.startswith("--") else (previous, "", word)
        is_ignored = (
            option.startswith("--ignore")
            and value
            and any(fnmatch(str(place), str(start / value)) for place in (folder, *folder.parents))
        )
        if is_ignored or word.endswith("no:vllm-harness"):
            yield f"In {shown}, take `{f'{option} {value}'.strip()}` out of addopts"


def _is_entered(folder: Path, top: Path, not_entered: list[str]) -> bool:
    return folder == top or (top in folder.parents and not is_kept_from_pytest(folder, not_entered))


def _settings_above(start: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in (folder / name for folder in (start, *start.parents) for name in _FILES):
        if file.is_file():
            settings = _section(file, _FILES[file.name])
            if settings or "pytest" in file.name:  # pytest's own files count even when empty
                yield file, settings


def _section(file: Path, name: str) -> dict[str, Any]:
    text = file.read_text("utf-8-sig")
    if file.suffix != ".toml":
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        parser.read_string(text, file.name)
        return dict(parser[name]) if name in parser else {}
    table = tomllib.loads(text)
    for key in name.split("."):
        table = table.get(key, {})
    return dict(table.get("ini_options", table))


def _words(settings: dict[str, Any], key: str) -> list[str]:
    value = settings.get(key, [])
    return value if isinstance(value, list) else shlex.split(str(value))
