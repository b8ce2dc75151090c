"""Expanding `mode` lists, `matrix` and `variants` into one document for each case."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from harness.scenario.document import Document, KeyPath
from harness.scenario.values import written_secrets

MAX_CASES = 1000
EXPANDING_KEYS: dict[str, Any] = {"extends": str, "matrix": dict, "variants": dict}
_MOST_AXES = 20
_MOST_VALUES_IN_ALL = 5_000_000
_NAMED_BY_VALUE = (
    *(("mode",), ("entrypoint",), ("load", "pattern"), ("outputs", "reference")),
    ("parallel", "load_balancing"),
    *(("shutdown", key) for key in ("signal", "to", "when")),
    *(("accuracy", key) for key in ("task", "reference")),
    *(("args", flag) for flag in ("distributed-executor-backend", "all2all-backend")),
)
_NAMING_A_MIX = ("adapter", "image", "json_schema", "tools")
_AXES = "keys, each with a list"

_Choice = tuple[KeyPath, Any, KeyPath]  # the key to set, its value, and where the file has it


def expand(document: Document) -> list[tuple[list[str], Document]]:
    """Returns each case's document, with the labels that tell it from the file's other cases."""
    variants = _section(document, "variants", "names, each with the keys that differ")
    _refuse_too_many(len(variants), document, ("variants",))
    base = without(document, "variants")
    cases = list(_crossed(base))
    _check_exclusions(base)
    for name, changes in variants.items():
        source = ("variants", name)
        if not isinstance(changes, dict) or "variants" in changes:
            raise document.error(source, f"variant '{name}' must hold the keys that differ")
        variant = without_axes_set_by(changes, base).overlaid((), changes, source)
        cases += [([_slug(name), *labels], case) for labels, case in _crossed(variant)]
        _refuse_too_many(len(cases), document, source)
    return cases


def axis_path(axis: str) -> tuple[str, ...]:
    """Splits an axis into keys. The last may have dots of its own, as a flag does."""
    return tuple(axis.split(".", 3 if axis.lower().startswith("roles.") else 1))


def without_axes_set_by(changes: dict[str, Any], document: Document) -> Document:
    """Drops the matrix axes that a variant or an extending file sets, and their exclusions."""

    def is_set(axis: str) -> bool:
        value: Any = changes
        for key in axis_path(axis):
            if not isinstance(value, dict):
                return True
            if key not in value:
                return False
            value = value[key]
        return True

    axes = _section(document, "matrix", _AXES)
    matrix = {key: values for key, values in axes.items() if not is_set(key)}
    if isinstance(exclusions := matrix.get("exclude"), list):
        kept = [e for e in exclusions if not (isinstance(e, dict) and any(map(is_set, e)))]
        matrix["exclude"] = kept
    return replace(document, data=document.data | {"matrix": matrix})


def _crossed(document: Document) -> Iterator[tuple[list[str], Document]]:
    """Yields the labels and the document of each combination that is not excluded."""
    exclusions, combinations = _exclusions(document), _combinations(document)
    axes = {source: (target, value) for one in combinations for target, value, source in one}
    labels = {source: _label(*choice, int(source[-1]) + 1) for source, choice in axes.items()}
    for choices in combinations:
        if not any(_is_excluded(choices, exclusion) for exclusion in exclusions):
            case = without(document, "matrix")
            for choice in choices:
                case = case.overlaid(*choice)
            yield [labels[source] for _, _, source in choices], case


def _exclusions(document: Document) -> list[dict[str, Any]]:
    entries = _section(document, "matrix", _AXES).get("exclude") or []
    if not (isinstance(entries, list) and all(e and isinstance(e, dict) for e in entries)):
        cause = "exclude needs a list of combinations, such as [{mode: graph, parallel.tp: 4}]"
        raise document.error(("matrix", "exclude"), cause)
    return entries


def _check_exclusions(document: Document) -> None:
    """Refuses an exclusion that matches no case, which wastes GPU time, or leaves none."""
    remaining = combinations = _combinations(document)
    for index, exclusion in enumerate(_exclusions(document)):
        if not any(_is_excluded(choices, exclusion) for choices in combinations):
            axes = ", ".join(_name(target) for target, _, _ in combinations[0]) or "none"
            cause = f"this excludes no case; use the axes ({axes}) and their values"
            raise document.error(("matrix", "exclude", index), cause)
        remaining = [choices for choices in remaining if not _is_excluded(choices, exclusion)]
    if not remaining:
        raise document.error(("matrix", "exclude"), "this excludes every case")


def _is_excluded(choices: Sequence[_Choice], exclusion: dict[str, Any]) -> bool:
    return _holds({_name(target): value for target, value, _ in choices}, exclusion)


def _holds(value: Any, part: Any) -> bool:
    if isinstance(value, dict) and isinstance(part, dict):
        return all(key in value and _holds(value[key], item) for key, item in part.items())
    return bool(value == part)


def _name(target: KeyPath) -> str:
    return ".".join(map(str, target))


def _combinations(document: Document) -> list[tuple[_Choice, ...]]:
    axes = [
        _axis(document, axis_path(key), values, ("matrix", key))
        for key, values in _section(document, "matrix", _AXES).items()
        if key != "exclude"
    ]
    mode = document.data.get("mode")
    if mode is not None:
        if "mode" in _section(document, "matrix", _AXES):
            raise document.error(("matrix", "mode"), "mode is set outside the matrix too; keep one")
        modes = mode if isinstance(mode, list) else [mode]
        axes.append(_axis(document, ("mode",), modes, ("mode",)))
    if len(axes) > _MOST_AXES:
        raise document.error(("matrix",), f"matrix has more axes than the limit of {_MOST_AXES}")
    _refuse_too_many(math.prod(map(len, axes)), document, ("matrix",))
    _refuse_overlap(axes, document)
    return list(itertools.product(*axes))


def _refuse_overlap(axes: list[list[_Choice]], document: Document) -> None:
    """Refuses two axes that set one key: the later would win in a case named after both."""
    setters: dict[KeyPath, KeyPath] = {}
    for target, value, source in itertools.chain(*axes):
        for key in [(*target, inner) for inner in value] if isinstance(value, dict) else [target]:
            if setters.setdefault(key, target) != target:
                raise document.error(source, f"two axes of the matrix set {_name(key)}; keep one")


def _axis(document: Document, target: KeyPath, values: Any, source: KeyPath) -> list[_Choice]:
    if not isinstance(values, list) or not values:
        raise document.error(source, f"{source[-1]} needs a list of values, such as [a, b]")
    if len(target) > 1 and isinstance(document.data.get(str(target[0])), list):
        cause = f"{target[0]} is a list, so {source[-1]} is ambiguous; vary {target[0]} as a whole"
        raise document.error(source, cause)
    return [(target, value, (*source, index)) for index, value in enumerate(values)]


def _label(target: KeyPath, value: Any, number: int) -> str:
    """Returns a value's part of a case's name. A secret goes by its number on the axis."""
    key = str(target[-1])
    if target[0] == "roles" and len(target) > 2:
        return f"{_slug(str(target[1]))}_{_label(target[2:], value, number)}"
    if target == ("router",) and not isinstance(value, dict):
        return f"router{number}" if isinstance(value, list) else _slug(str(value or "no_router"))
    if isinstance(value, dict):
        parts = (_label((*target, name), item, number) for name, item in value.items())
        return "-".join(parts) or "default"
    if isinstance(value, list) and target == ("load",):
        return "-".join(_label(target, item, number) for item in value)
    if isinstance(value, list) and target == ("load", "mix"):
        keys = (key for kind in value if isinstance(kind, dict) for key in kind)
        return "_".join(["mix", *dict.fromkeys(key for key in keys if key in _NAMING_A_MIX)])
    if written_secrets({key: value}):
        return _slug(f"{key}_{number}")
    if target in _NAMED_BY_VALUE:
        return _slug(str(value).lower())
    if target[0] in ("model", "stand_in") and key in (target[0], "name"):
        return _slug(str(value).rstrip("/").rpartition("/")[2])
    if isinstance(value, bool) or value is None:
        return _slug(key if value else f"no_{key}")
    is_number = target[0] in ("parallel", "fault") and not isinstance(value, str)
    return _slug(f"{key}{value}" if is_number else f"{key}_{value}")


def _slug(text: str) -> str:
    """Keeps only what `pytest -k` can spell and a folder's name can hold."""
    return re.sub(r"[^A-Za-z0-9.]+", "_", text).strip("_") or "_"


def _section(document: Document, key: str, holds: str) -> dict[str, Any]:
    value = document.data.get(key)
    if value is not None and not isinstance(value, dict):
        raise document.error((key,), f"{key} must be a mapping of {holds}")
    return {name: item for name, item in (value or {}).items() if item is not None}


def without(document: Document, key: str) -> Document:
    return replace(document, data={k: v for k, v in document.data.items() if k != key})


def _refuse_too_many(count: int, document: Document, path: KeyPath) -> None:
    if count > MAX_CASES:
        raise document.error(path, f"this makes {count} cases; a file may have {MAX_CASES}")
    if count * len(document.lines) > _MOST_VALUES_IN_ALL:
        cause = f"{count} cases of this size exceed the limit of {_MOST_VALUES_IN_ALL:,} values"
        raise document.error(path, f"{cause}; split the file")
