"""What the models expect at each place of a scenario file."""

import typing
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, JsonValue

from harness.scenario.document import KeyPath
from harness.scenario.expansion import EXPANDING_KEYS
from harness.scenario.schema import Scenario


def setting_at(path: KeyPath) -> KeyPath:
    """The key that a place sets, as a file without `variants` and `matrix` would have it."""
    match path:
        case ("variants", _, _, *_):
            return setting_at(path[2:])
        case ("variants", _):
            return ()
        case ("matrix", "exclude", int(), str(axis), *rest) | ("matrix", str(axis), int(), *rest):
            return ("matrix",) if axis == "exclude" else (*axis.split(".", 1), *rest)
    return path


def types_at(setting: KeyPath) -> list[Any]:
    """Each container, class and keyword that it may have. An unknown key has none."""
    return _types_at(tuple(part for part in setting if isinstance(part, str)))


def section_at(setting: KeyPath) -> type[BaseModel] | None:
    classes = (one for one in types_at(setting) if isinstance(one, type))
    return next((one for one in classes if issubclass(one, BaseModel)), None)


def keys_at(setting: KeyPath) -> dict[str, Any]:
    """With their annotations. Where the keys are the user's own, there are none."""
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
    return _flattened(keys_at(keys[:-1]).get(keys[-1]))


def _flattened(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _flattened(arguments[0])
    if origin is None:
        return [] if annotation is None else [annotation]
    return [origin, *(one for argument in arguments for one in _flattened(argument))]
