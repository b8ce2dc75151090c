"""What each place of a scenario file expects, and the many ways to write it.

YAML alone would make 0.1 of the version 0.10, and 123 of the revision 0123. So a word's place
decides its type. This happens before files are merged and cases are named.
"""

import math
import re
import typing
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, JsonValue

from harness.core.compat.flags import canonical_flag
from harness.core.kinds import Kind
from harness.scenario.document import KeyPath
from harness.scenario.expansion import EXPANDING_KEYS, axis_path
from harness.scenario.load import Bounds
from harness.scenario.schema import Scenario
from harness.scenario.sections import OF_THE_SAME_VLLM, Outputs

_FREE_KEYS = (("args",), ("env",))
_TRUTHS = {"true": True, "false": False}
_SWITCHES = _TRUTHS | {"yes": True, "no": False, "on": True, "off": False}
_DECIMAL = re.compile(r"[-+]?(?!0\d)(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_LONGEST_NUMBER = 100
_FLAG_FOR_TEXT = re.compile(r"(^|[-._])(revision|name|key|token|tokenizer|model|dir|path|version)$")
# The harness reads these too, and would not know `Ray` or `Dummy`.
_FLAGS_FOR_KEYWORDS = ("distributed-executor-backend", "data-parallel-backend", "load-format")
_UPPER_CASE_VARIABLE = re.compile(r"(vllm|nccl|cuda|torch|pytorch|gloo|hf|omp)_", re.IGNORECASE)
# These take only numbers for switches. Others have words, such as TORCH_DISTRIBUTED_DEBUG=OFF.
_NUMERIC_SWITCHES = ("VLLM_", "NCCL_", "CUDA_")
_TYPESET = re.compile("^[\u2018\u201c\u201e\xa0\u200b\ufeff]|[\xa0\u200b\ufeff]$")


def setting_at(path: KeyPath) -> KeyPath:
    """The key that a place sets, as a file without `variants` and `matrix` would have it."""
    match path:
        case ("variants", _, _, *_):
            return setting_at(path[2:])
        case ("variants", _):
            return ()
        case ("matrix", "exclude", int(), str(axis), *rest) | ("matrix", str(axis), int(), *rest):
            return ("matrix",) if axis == "exclude" else (*axis_path(axis), *rest)
    return path


def _as_without_roles(setting: KeyPath) -> KeyPath:
    """A role's `args` and `env` are spelt like the scenario's own."""
    return setting[2:] if setting[:1] == ("roles",) and setting[2:3] in _FREE_KEYS else setting


def types_at(setting: KeyPath) -> list[Any]:
    """Lists the containers, classes and keywords that a key may have. An unknown key has none."""
    return _types_at(tuple(part for part in setting if isinstance(part, str)))


def section_at(setting: KeyPath) -> type[BaseModel] | None:
    """Returns the model of the section at a key, if there is one."""
    classes = (one for one in types_at(setting) if isinstance(one, type))
    return next((one for one in classes if issubclass(one, BaseModel)), None)


def keys_at(setting: KeyPath) -> dict[str, Any]:
    """Returns a section's keys with their annotations, or none where the user chooses the keys."""
    section = section_at(setting)
    return _keys_of(section) if section else {}


@cache
def _keys_of(section: type[BaseModel]) -> dict[str, Any]:
    keys = {name: field.annotation for name, field in section.model_fields.items()}
    return keys | EXPANDING_KEYS if section is Scenario else keys


@cache
def _types_at(keys: tuple[str, ...]) -> list[Any]:
    if not keys:
        return [Scenario]
    if JsonValue in types_at(keys[:-1]):
        return [JsonValue]
    if keys[-2:] == ("tools", "function"):  # the wrapper of OpenAI's API
        return types_at(keys[:-1])
    if keys[:2] == ("load", "figures") and len(keys) < 4:  # the user chooses these names
        return [dict] if len(keys) == 2 else [Bounds]
    return _flattened(keys_at(keys[:-1]).get(keys[-1]))


def _flattened(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _flattened(arguments[0])
    if origin is None:
        return [] if annotation is None else [annotation]
    return [origin, *(one for argument in arguments for one in _flattened(argument))]


def key_meant(parent: KeyPath, text: str) -> str:
    """Returns a key in its usual spelling."""
    match setting := _as_without_roles(setting_at(parent)):
        case ("matrix",) if _folded(text) == "exclude":
            return "exclude"
        case ("matrix",):
            keys: list[str] = []
            for key in axis_path(text):
                keys.append(key_meant(tuple(keys), key))
            return ".".join(keys)
        case ("args",):
            flag, dot, field = text.partition(".")
            return canonical_flag(flag.lower() + dot + field)
        case ("env",):
            return text.upper() if _UPPER_CASE_VARIABLE.match(text) else text
    return _keyword(text, keys_at(setting))


def value_meant(path: KeyPath, text: str, is_quoted: bool) -> Any:
    """Returns a scalar as its key's type, or raises ValueError if it is clearly a slip."""
    if not is_quoted and text in ("null", "Null", "NULL", "~"):
        return None
    match setting := _as_without_roles(setting_at(path)):
        case ("args" | "env", *_) if not is_quoted and (found := _TYPESET.search(text)):
            raise ValueError(f"it has {found[0]!a}, as from a web page; type it again, or quote it")
        case ("args", str(flag)) | ("args", str(flag), int()):
            return _flag_value(flag, text, is_quoted, is_alone=len(setting) == 2)
        case ("env", str(name)):
            words = _SWITCHES if name.startswith(_NUMERIC_SWITCHES) else _TRUTHS
            return text if is_quoted else words.get(text.lower(), text)
        case ("shutdown", "signal") if not text.upper().startswith("SIG"):
            text = f"SIG{text}"
        case ("outputs" | "accuracy", "reference"):
            return _keyword(text, OF_THE_SAME_VLLM)
        case ("outputs", "under_load") if text.lower() in _SWITCHES:
            return "fail" if _SWITCHES[text.lower()] else "off"
    types = types_at(setting)
    if JsonValue in types:
        return text if is_quoted else _json_value(setting, text)
    return _typed_value(types, text)


def is_mistakable(text: str) -> bool:
    """Whether it needs quotes to stay text, though YAML 1.2 would write none."""
    return text.lower() in _SWITCHES or _number(text) is not None or bool(_TYPESET.search(text))


def _typed_value(types: list[Any], text: str) -> Any:
    if {bool, Any, Outputs} & {*types} and text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    classes = [one if isinstance(one, type) else type(one) for one in types]
    if (number := _number(text)) is not None:
        if float in classes:
            return number
        if any(one is not bool and issubclass(one, int) for one in classes):
            # 1.000 may be a thousand.
            is_whole = number % 1 == 0 and not re.search(r"\.\d{3}$", text)
            return int(number) if is_whole else text
    keywords = [kind.value for kind in Kind] if Kind in types else types
    return _keyword(text, (one for one in keywords if isinstance(one, str)))


def _flag_value(flag: str, text: str, is_quoted: bool, is_alone: bool) -> Any:
    word = text.lower()
    if _FLAG_FOR_TEXT.search(flag):
        return _TRUTHS.get(word, text) if is_alone and not is_quoted else text
    if is_alone and word in _SWITCHES and not (is_quoted and word in ("on", "off")):
        return _SWITCHES[word]
    number = _number(text)
    if number is None or (is_quoted and str(number) != text):
        return word if flag in _FLAGS_FOR_KEYWORDS and "." not in text else text
    # vLLM refuses 1e3 and 1000.0 for a count, and takes 1000 for any number.
    is_count = "e" in word and number % 1 == 0 and not is_quoted and "." not in flag
    return int(number) if is_count else number


def _json_value(setting: KeyPath, text: str) -> Any:
    key = setting[-1]
    if setting[0] == "args" and str(key).endswith("revision"):
        return text
    # In a list, or in a schema, yes and no are more often answers to choose from.
    has_words = isinstance(key, int) or {"json_schema", "parameters"} & {*setting}
    number = _number(text)
    switches = _TRUTHS if has_words else _SWITCHES
    return switches.get(text.lower(), text) if number is None else number


def _number(text: str) -> int | float | None:
    """Parses a number. 010 gives None, since it is 8 to some readers of YAML and 10 to others."""
    if len(text) > _LONGEST_NUMBER or not text.isascii():
        return None
    with suppress(ValueError):
        return int(text, 0)
    with suppress(ValueError):
        if _DECIMAL.fullmatch(text) and math.isfinite(number := float(text)):
            return number
    return None


def _keyword(text: str, choices: Iterable[str]) -> str:
    folded = _folded(text)
    return next((choice for choice in choices if _folded(choice) == folded), text)


def _folded(text: str) -> str:
    return "".join(text.lower().replace("-", "").replace("_", "").split())
