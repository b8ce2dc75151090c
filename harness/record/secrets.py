"""Keeping secrets out of every file and message."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

MASK = "[masked]"
_SECRET_NAME = re.compile(
    r"(?i)(?:^|[_.-])(?:token|secret|password|passwd|credentials?|(?:api|access|secret|private)[_-]?key)$"
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_NOT_A_SECRET = re.compile(r"(?i)\d{0,3}|true|false|yes|no|on|off|none|dummy|empty")
_DISTINCTIVE_LENGTH = 8


def secrets_in(settings: Mapping[str, Any]) -> set[str]:
    """The secret values among variables or flags, going by their names."""
    found = set()
    for name, value in settings.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Mapping):
                found |= secrets_in(item)
                continue
            if _SECRET_NAME.search(name):
                found |= {line.strip() for line in str(item).splitlines()}
            found |= set(_URL_PASSWORD.findall(str(item)))
    return {secret for secret in found if not _NOT_A_SECRET.fullmatch(secret)}


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {s for secret in secrets for s in (secret, json.dumps(secret)[1:-1])}
        ordered = sorted(spellings, key=len, reverse=True)
        self.longest = len(_encoded(ordered[0])) if ordered else 0
        self._pattern = re.compile(b"|".join(map(_pattern_for, ordered))) if ordered else None

    def bytes(self, data: bytes) -> bytes:
        return self._pattern.sub(MASK.encode(), data) if self._pattern else data

    def text(self, text: str) -> str:
        return self.bytes(_encoded(text)).decode(errors="surrogateescape")

    def value(self, value: Any) -> Any:
        """A copy of JSON-like data with every secret masked."""
        if isinstance(value, Mapping):
            return {
                key: MASK if isinstance(item, int) and secrets_in({key: item}) else self.value(item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _pattern_for(secret: str) -> bytes:
    escaped = re.escape(_encoded(secret))
    if len(secret) >= _DISTINCTIVE_LENGTH:
        return escaped
    # A short one, such as "test", may be a word of the log too. Mask it where it is a value.
    starts = rb"(?:^|(?<=['\"=:])|(?<=Bearer )|(?<=-key )|(?<=-token ))"
    return starts + escaped + rb"(?=$|[\s'\",@&)])"


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
