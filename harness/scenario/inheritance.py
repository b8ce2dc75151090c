"""`extends`: a scenario that starts from the keys of another, or from a deployment file."""

import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from harness.core.errors import UsageError
from harness.core.text import did_you_mean, read_text
from harness.scenario.document import Document
from harness.scenario.expansion import EXPANDING_KEYS, without, without_axes_set_by
from harness.scenario.project import SCENARIO_SUFFIXES
from harness.scenario.reading import MAX_MIB, read_document
from harness.scenario.schema import Scenario

_MOST_BASES = 20
_OF_THE_LONG_FORM = {"file": str, "nth": str, "set": dict, "ignore": list}


def read_extended(file: Path, children: tuple[Path, ...] = ()) -> Document:
    """Reads a file and all that it extends. `children` are the files that led to this one."""
    document = read_document(file)
    if document.data.get("extends") is None:
        return without(document, "extends")
    base_file = _base_of(document)
    if any(map(base_file.samefile, (file, *children))):
        raise document.error(("extends",), f"extends: {base_file.name} ends up extending itself")
    if len(children) == _MOST_BASES:
        cause = f"extends: this chain is longer than the limit of {_MOST_BASES} files"
        raise document.error(("extends",), cause)
    top, own = (file, *children)[-1], without(document, "extends")
    base = _deployment(document, base_file, top) or read_extended(base_file, (file, *children))
    load = base.data.get("load")
    if base_file.is_relative_to(bundled_folder()) and isinstance(load, dict) and "file" in load:
        load["file"] = str(base_file.parent / load["file"])  # it stays with the catalogue
    if isinstance(matrix := own.data.get("matrix"), dict) and "mode" in matrix:
        base = without(base, "mode")
    return without_axes_set_by(own.data, base).extended_by(own)


def _deployment(document: Document, file: Path, top: Path) -> Document | None:
    """Reads a base that is no scenario. `top` is the file that is run, where paths start."""
    given = _long_form(document)
    try:
        keys = read_document(file).data.keys()
        foreign, is_readable = keys - {*Scenario.model_fields, *EXPANDING_KEYS}, True
    except UsageError:
        foreign, is_readable = set(), False
    if is_readable and not foreign:
        if given.keys() - {"file"}:
            raise document.error(("extends",), f"extends: {file.name} is a scenario; only name it")
        return None
    from harness.scenario.importing.base import read_base  # slow to import

    try:
        nth, values = int(given["nth"]) if "nth" in given else None, given.get("set", {})
        values = {name: value or "" for name, value in values.items()}
        return read_base(
            file, Path(os.path.abspath(top.parent)), nth, values, given.get("ignore", [])
        )
    except UsageError as error:
        if _is_faulty_scenario(file):
            return None
        raise document.error(("extends",), f"extends: {error}") from None


def _is_faulty_scenario(file: Path) -> bool:
    """Whether a file that deploys nothing was meant as a scenario, whose mistakes then show."""
    try:
        text = read_text(file, "scenario", MAX_MIB)
    except UsageError:
        return file.suffix in SCENARIO_SUFFIXES
    is_others = re.search(r"(?m)^(?:apiVersion|services|#!)|\{\{|vllm serve", text)
    keys, ours = re.findall(r"(?m)^([\w-]+) *:", text), {*Scenario.model_fields, *EXPANDING_KEYS}
    is_ours = 2 * sum(key in ours for key in keys) >= len(keys)
    return not is_others and (is_ours if keys else file.suffix in SCENARIO_SUFFIXES)


def _long_form(document: Document) -> dict[str, Any]:
    given = document.data["extends"]
    if not isinstance(given, dict):
        return {"file": given}
    for key, value in given.items():
        if key not in _OF_THE_LONG_FORM:
            cause = f"unknown key 'extends.{key}'; {did_you_mean(key, _OF_THE_LONG_FORM)}"
            raise document.error(("extends", key), cause)
        inner = value.values() if isinstance(value, dict) else value or ()
        is_fit = isinstance(value, _OF_THE_LONG_FORM[key]) and all(
            isinstance(one, str | None) for one in inner
        )
        if not is_fit or (key == "nth" and not re.fullmatch(r"[0-9]{1,4}", value)):
            form = "{file: compose.yaml, nth: 2, set: {NAME: value}, ignore: [NAME]}"
            raise document.error(("extends", key), f"extends.{key}: write it as in {form}")
    return given


def bundled_folder() -> Path:
    """Returns the folder of the bundled scenarios, in a wheel or in a checkout."""
    package = Path(__file__).parents[1]
    in_wheel = package / "catalogue"
    return in_wheel if in_wheel.is_dir() else package.parent / "scenarios"


def _base_of(document: Document) -> Path:
    name, folder = _long_form(document).get("file"), document.file.parent
    if not isinstance(name, str) or not name or "\0" in name:
        raise document.error(("extends",), "extends takes one file, or one scenario's name")
    beside = [folder / f"{name}{suffix}" for suffix in ("", *SCENARIO_SUFFIXES)]
    # A file may take the name of the bundled scenario that it adapts.
    bundled = {file.stem: file for file in bundled_folder().rglob("*.yaml")}
    candidates = [file for file in beside if file != document.file]
    candidates += [bundled[name]] if name in bundled else []
    try:
        return next(file for file in (*candidates, *beside) if file.is_file())
    except (StopIteration, OSError):
        cause = f"extends: '{name}' is neither a file beside this one nor a bundled scenario"
        cause += "".join(
            f"; did you mean '{near}'?" for near in get_close_matches(name, bundled, 1)
        )
        raise document.error(("extends",), cause) from None
