"""Kinds of value that several sections of a scenario share, and `${NAME}` in them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)

from harness.core.recording.secrets import secrets_in

_NUMBER, _UNIT = r"\d+(?:\.\d+)?", "ms|sec|s|min|m|h"
# In 1h30, the last number could be minutes or seconds, so each of several needs its unit.
_DURATION = re.compile(rf"(?:{_NUMBER}|(?:{_NUMBER}\s*(?:{_UNIT})\s*)+)")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
MOST_TOKENS = 10_000_000
MOST_PROMPT_TOKENS = 50_000_000
MOST_REQUESTS = 100_000
MOST_HOURS = 1000

_REFERENCE = re.compile(r"\$(?P<escape>\$?)\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)\}")
_SHELLS_OWN = re.compile(
    r"(?<!\$)\$\{(?:\{ *(?:secrets|env|vars)\.)? *(?P<name>[A-Za-z_]\w*+)[^{}]*\}\}?"  # or GitHub's
    r"|^\$(?P<bare>[A-Z_]\w*)$"
)


def seconds(value: Any) -> float:
    """Parses a duration such as 90, 15m or 1h30m."""
    if type(value) is float and 0 < value < math.inf:  # Python may print it with an exponent
        return value
    text = str(value).strip().lower()
    parts = re.findall(rf"({_NUMBER})\s*({_UNIT}|)", text) if _DURATION.fullmatch(text) else []
    total = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if not 0 < total < math.inf:
        raise ValueError(f"{value!r} is not a positive duration; write it like 90s, 15m or 1h30m")
    return total


def _within_limit(duration: float) -> float:
    if duration > MOST_HOURS * _SECONDS["h"]:
        raise ValueError(f"it is longer than the limit of {MOST_HOURS}h")
    return duration


def words(value: Any) -> Any:
    """Checks that a command is a list of words, and not a line for a shell."""
    if isinstance(value, str):
        raise ValueError("no shell runs it, so write a list of words, such as [python, client.py]")
    for word in value if isinstance(value, list) else ():
        if isinstance(word, dict) and list(word.values()) == [None]:
            raise ValueError(f"YAML reads {{{next(iter(word))}}} as a mapping; put it in quotes")
    if isinstance(value, list) and any("\0" in word for word in value if isinstance(word, str)):
        raise ValueError("it holds a NUL character, which no command line can; remove it")
    return value


def _span(value: Any) -> tuple[int, int]:
    ends = value if isinstance(value, list | tuple) else [value, value]
    if len(ends) != 2 or any(type(end) is not int for end in ends):
        raise ValueError(f"{value!r} is no length; write a whole number, or a range like [16, 64]")
    if not 1 <= ends[0] <= ends[1] <= MOST_TOKENS:
        raise ValueError(f"{value!r} must lie between 1 and {MOST_TOKENS:,}, the shortest first")
    return ends[0], ends[1]


def matching(pattern: str, what: str) -> AfterValidator:
    """Returns a validator for text that must match a pattern. `what` names it in the error."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {what}")
        return text

    return AfterValidator(check)


def written_as(*forms: str | dict[str, Any]) -> WithJsonSchema:
    """Tells the JSON Schema which types, or schemas, a file may have for a value."""
    return WithJsonSchema({"anyOf": [{"type": f} if isinstance(f, str) else f for f in forms]})


_LENGTH = {"type": "integer", "minimum": 1, "maximum": MOST_TOKENS}
Duration = Annotated[
    float,
    BeforeValidator(seconds),
    AfterValidator(_within_limit),
    written_as(
        {"type": "number", "exclusiveMinimum": 0},
        {"type": "string", "pattern": f"^{_DURATION.pattern}$"},
    ),
]
Size = Annotated[int, Field(strict=True, ge=1, le=1024)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=1 << 32)]
Span = Annotated[
    tuple[int, int],
    BeforeValidator(_span),
    written_as(_LENGTH, {"type": "array", "items": _LENGTH, "minItems": 2, "maxItems": 2}),
]
# A file may have it without quotes, as in `revision: 1.10`.
Text = Annotated[str, written_as("string", "number")]
Switch = Annotated[bool, Field(strict=True)]


class Section(BaseModel):
    """A part of a scenario file. Unknown keys are refused, and a null key gets its default."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_dropped_keys(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {k: v for k, v in keys.items() if v is not None or k not in cls.model_fields}


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like data, with each of its texts changed."""
    if isinstance(value, Mapping):
        return {key: with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def names_in(value: Any) -> list[str]:
    """Lists the variables that JSON-like data refers to as `${NAME}`."""
    found = (one for text in texts_in(value) for one in _REFERENCE.finditer(text))
    return sorted({one["name"] for one in found if not one["escape"]})


def with_values(value: Any, variables: Mapping[str, str]) -> Any:
    """Fills in each `${NAME}`. A scenario keeps the name, and only a plan gets the value."""

    def fill(found: re.Match[str]) -> str:
        return found[0][1:] if found["escape"] else variables[found["name"]]

    return with_texts(value, lambda text: _REFERENCE.sub(fill, text))


def written_secrets(keys: Mapping[str, Any]) -> set[str]:
    """Returns the secrets that are written out in a scenario's keys, at any depth."""
    written = {secret for secret in secrets_in(keys) if not names_in(secret)}
    return written | {with_values(secret, {}) for secret in written}


def misspelling_in(value: Any) -> str | None:
    """Explains a variable that only a shell would fill in, such as `$NAME`, if there is one."""
    for text in texts_in(value):
        if found := _SHELLS_OWN.search(_REFERENCE.sub("x", text)):
            return f"{found[0]} is not filled in; write ${{{found['name'] or found['bare']}}}"
    return None


def without_variables(text: str) -> str:
    if names := names_in(text):
        raise ValueError(f"${{{names[0]}}} is filled in only in `args` and `env`; write its value")
    return text
