"""Turning pydantic's errors into a line, a cause and the likely fix."""

import difflib
import re
from collections.abc import Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from harness.scenario.container import Container
from harness.scenario.document import Document, KeyPath, Mistake
from harness.scenario.places import keys_at, section_at
from harness.scenario.schema import SCENARIO_FORMAT, Scenario
from harness.text import did_you_mean, shorten

_EXPECTED = {
    "int_type": "a whole number, without leading zeros or separators",
    "string_type": "text",
    "bool_type": "true or false",
    "dict_type": "`key: value` entries",
    "model_type": "`key: value` entries",
    "list_type": "a list, such as [a, b]",
    "too_short": "at least one entry",
    "byte_size": "a size, such as 16GiB",
    "byte_size_unit": "a size, such as 16GiB",
}


def explain(error: ValidationError, document: Document) -> Iterator[Mistake]:
    missing = [str(d["loc"][-1]) for d in error.errors() if d["type"] == "missing"]
    for details in error.errors():
        path = tuple(part for part in details["loc"] if part != "[key]")
        details["input"] = document.masker.value(details["input"])  # before it is cut short
        yield document.mistake(path, _cause(details, path, missing))


def _cause(details: ErrorDetails, path: KeyPath, missing: list[str]) -> str:
    key = ".".join(part for part in path if isinstance(part, str))
    given = "nothing" if details["input"] is None else shorten(repr(details["input"]), 60)
    match details["type"]:
        case "extra_forbidden" if close := difflib.get_close_matches(str(path[-1]), missing):
            return f"unknown key '{key}'; {did_you_mean(close[0], close)}"
        case "extra_forbidden":
            return f"unknown key '{key}'; {_fix_for_unknown_key(path)}"
        case "missing":
            return f"'{key}' is missing; add it"
        case "value_error":
            return f"{key}: {details['ctx']['error']}"
        case "literal_error" if key == "format":
            return f"this vllm-harness reads format {SCENARIO_FORMAT}, not {given}; upgrade it"
        case "literal_error" | "enum":
            choices = re.findall(r"'([^']+)'", details["ctx"]["expected"])
            return f"{key}: {given} is not allowed; {did_you_mean(str(details['input']), choices)}"
        case kind if kind in _EXPECTED:
            return f"{key}: got {given}, but expected {_EXPECTED[kind]}"
    return f"{key}: got {given}, but {details['msg'].replace('Input', 'it', 1)}"


def _fix_for_unknown_key(path: KeyPath) -> str:
    key, section = str(path[-1]), section_at(path[:-1])
    if section is Container and key in ("mounts", "volumes", "env", "args", "shm_size"):
        return f"write '{key.replace('volumes', 'mounts')}' beside 'container', not under it"
    if section is Container and key == "command":
        return "did you mean 'entrypoint'?"
    if section is not Scenario:
        return did_you_mean(key, keys_at(path[:-1]))
    if key == "exclude":
        return "it belongs under 'matrix'"
    if key == "volumes":
        return "did you mean 'mounts'?"
    if key.startswith((".", "_")) or key in ("anchors", "common", "defaults"):
        return "a key that only holds anchors must start with x-"
    for name in Scenario.model_fields:
        if key in keys_at((name,)):
            return f"it belongs under '{name}'"
    return did_you_mean(key, keys_at(()))
