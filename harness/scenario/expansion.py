"""Expanding `mode` lists, `matrix` and `variants` into one document for each case."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness.scenario.document import Document, KeyPath

MAX_CASES = 1000
EXPANDING_KEYS = ("matrix", "variants")

_Choice = tuple[KeyPath, Any, KeyPath]  # the key to set, its value, and where the file has it


def expand(document: Document) -> list[tuple[list[str], Document]]:
    """Each case's document, with the labels that tell it from its siblings."""
    variants = _section(document, "variants", "names, each with the keys that differ")
    base = _without(document, "variants")
    cases = list(_crossed(base))
    for name, changes in variants.items():
        source = ("variants", name)
        if not isinstance(changes, dict) or "variants" in changes:
            raise document.error(source, f"variant '{name}' must hold the keys that differ")
        variant = _without_axes_set_by(changes, base).overlaid((), changes, source)
        cases += [([_slug(name), *labels], case) for labels, case in _crossed(variant)]
        _refuse_too_many(len(cases), document, source)
    return cases


def _without_axes_set_by(changes: dict[str, Any], document: Document) -> Document:
    def is_set(axis: str) -> bool:
        key, _, inner = axis.partition(".")
        value = changes.get(key)
        return key in changes and (not inner or not isinstance(value, dict) or inner in value)

    matrix = {k: v for k, v in (document.data.get("matrix") or {}).items() if not is_set(k)}
    return replace(document, data=document.data | {"matrix": matrix})


def _crossed(document: Document) -> Iterator[tuple[list[str], Document]]:
    axes = [
        _axis(document, tuple(key.split(".", 1)), values, ("matrix", key))
        for key, values in _section(document, "matrix", "keys, each with a list").items()
    ]
    mode = document.data.get("mode")
    if mode is not None:
        if "mode" in (document.data.get("matrix") or {}):
            raise document.error(("matrix", "mode"), "mode is set outside the matrix too; keep one")
        modes = mode if isinstance(mode, list) else [mode]
        axes.append(_axis(document, ("mode",), modes, ("mode",)))
    _refuse_too_many(math.prod(map(len, axes)), document, ("matrix",))
    for choices in itertools.product(*axes):
        case = _without(document, "matrix")
        for choice in choices:
            case = case.overlaid(*choice)
        yield [_label(target, value) for target, value, _ in choices], case


def _axis(document: Document, target: KeyPath, values: Any, source: KeyPath) -> list[_Choice]:
    if not isinstance(values, list) or not values:
        raise document.error(source, f"{source[-1]} needs a list of values, such as [a, b]")
    if len(target) > 1 and isinstance(document.data.get(str(target[0])), list):
        cause = f"{target[0]} is a list, so {source[-1]} is ambiguous; vary {target[0]} as a whole"
        raise document.error(source, cause)
    return [(target, value, (*source, index)) for index, value in enumerate(values)]


def _label(target: KeyPath, value: Any) -> str:
    key = str(target[-1])
    if isinstance(value, dict):
        return "-".join(_label((*target, name), item) for name, item in value.items()) or "default"
    if isinstance(value, list) and target == ("load",):
        return "-".join(_label(target, item) for item in value)
    if target in (("mode",), ("load", "pattern")):
        return _slug(str(value).lower())
    if target[0] in ("model", "stand_in") and key in (target[0], "name"):
        return _slug(str(value).rstrip("/").rpartition("/")[2])
    if isinstance(value, bool):
        return _slug(key if value else f"no_{key}")
    return _slug(f"{key}{value}" if target[0] == "parallel" else f"{key}_{value}")


def _slug(text: str) -> str:
    """Only what `pytest -k` can spell and a folder's name can hold."""
    return re.sub(r"[^A-Za-z0-9.]+", "_", text).strip("_") or "_"


def _section(document: Document, key: str, holds: str) -> dict[str, Any]:
    value = document.data.get(key)
    if value is not None and not isinstance(value, dict):
        raise document.error((key,), f"{key} must be a mapping of {holds}")
    return value or {}


def _without(document: Document, key: str) -> Document:
    return replace(document, data={k: v for k, v in document.data.items() if k != key})


def _refuse_too_many(count: int, document: Document, path: KeyPath) -> None:
    if count > MAX_CASES:
        raise document.error(path, f"this makes {count} cases; a file may have {MAX_CASES}")
