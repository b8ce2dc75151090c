"""`${NAME}` in `args` and `env`. A scenario keeps the name; only a plan gets the value."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from harness.record.secrets import secrets_in

_REFERENCE = re.compile(r"\$(?P<escape>\$?)\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)\}")
_SHELLS_OWN = re.compile(
    r"(?<!\$)\$\{(?:\{ *(?:secrets|env|vars)\.)? *(?P<name>[A-Za-z_]\w*+)[^{}]*\}\}?"  # or GitHub's
    r"|^\$(?P<bare>[A-Z_]\w*)$"
)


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
    found = (one for text in texts_in(value) for one in _REFERENCE.finditer(text))
    return sorted({one["name"] for one in found if not one["escape"]})


def with_values(value: Any, variables: Mapping[str, str]) -> Any:
    def fill(found: re.Match[str]) -> str:
        return found[0][1:] if found["escape"] else variables[found["name"]]

    return with_texts(value, lambda text: _REFERENCE.sub(fill, text))


def written_secrets(keys: Mapping[str, Any]) -> set[str]:
    """Those that a scenario's keys hold themselves, wherever they stand."""
    written = {secret for secret in secrets_in(keys) if not names_in(secret)}
    return written | {with_values(secret, {}) for secret in written}


def misspelling_in(value: Any) -> str | None:
    """What a shell would fill in, and vLLM would get as it stands."""
    for text in texts_in(value):
        if found := _SHELLS_OWN.search(_REFERENCE.sub("x", text)):
            return f"{found[0]} is not filled in; write ${{{found['name'] or found['bare']}}}"
    return None


def without_variables(text: str) -> str:
    if names := names_in(text):
        raise ValueError(f"${{{names[0]}}} is filled in only in `args` and `env`; write its value")
    return text
