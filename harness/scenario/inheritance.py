"""`extends`: a scenario that starts from the keys of another file."""

from difflib import get_close_matches
from pathlib import Path

from harness.scenario.document import Document
from harness.scenario.expansion import without, without_axes_set_by
from harness.scenario.project import SCENARIO_SUFFIXES
from harness.scenario.reading import read_document

_MOST_BASES = 20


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
    base, own = read_extended(base_file, (file, *children)), without(document, "extends")
    load = base.data.get("load")
    if base_file.is_relative_to(bundled_folder()) and isinstance(load, dict) and "file" in load:
        load["file"] = str(base_file.parent / load["file"])  # it stays with the catalogue
    if isinstance(matrix := own.data.get("matrix"), dict) and "mode" in matrix:
        base = without(base, "mode")
    return without_axes_set_by(own.data, base).extended_by(own)


def bundled_folder() -> Path:
    """Returns the folder of the bundled scenarios, in a wheel or in a checkout."""
    package = Path(__file__).parents[1]
    in_wheel = package / "catalogue"
    return in_wheel if in_wheel.is_dir() else package.parent / "scenarios"


def _base_of(document: Document) -> Path:
    name, folder = document.data["extends"], document.file.parent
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
