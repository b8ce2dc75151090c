"""Keeping secrets out of every file and message."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from harness.record.secret_forms import secret_spans, secrets_within

MASK = "[masked]"
_CREDENTIALS = re.compile(
    r"(?<=Bearer )[\w.~+/=-]{6,}|(?<=://)[^/:@\s]{0,200}+:[^/@\s]{1,200}+(?=@)"
)
_NAMED_SECRET = re.compile(
    r"(?i)((?:(?:hf|hub|auth|access|session)[_-]token|secret|password|(?:api|access|secret)[_-]?key)"
    r"(?:['\"]?(?:=|: ?)\[?['\"]?|(?<=-key) |(?<=-token) ))"
    r"(?!(?:None|null|True|False)\b|[$\[-])[^\s'\",)\]}&]+"
)
_AFTER_A_FLAG = rb"(?<=-key )|(?<=-token )|(?<=-secret )|(?<=-password )|(?<=-[Kk]ey: )"
DISTINCTIVE_LENGTH = 8
_TELLING_START = 4


def secrets_in(settings: Mapping[str, Any]) -> set[str]:
    """The secrets among variables, flags or a scenario's keys, going by names and forms."""
    return set(secrets_within(settings))


def without_tokens(text: str) -> str:
    """For text from elsewhere, whose secrets can be told only by their form or their name."""
    pieces, done = [], 0
    for start, end in sorted(secret_spans(text)):
        if start >= done and not text.startswith("${", start):
            pieces += [text[done:start], MASK]
            done = end
        elif start < done:
            done = max(done, end)
    text = _CREDENTIALS.sub(MASK, "".join([*pieces, text[done:]]))
    return _NAMED_SECRET.sub(rf"\1{MASK}", text)


class Masker:
    def __init__(self, secrets: Iterable[str], named: Mapping[str, str] | None = None) -> None:
        """A secret in `named` gives way to `${NAME}`, and any other to the mask."""
        masks = dict.fromkeys(secrets, MASK)
        self._cut_ends: dict[str, str] = {}
        for name, secret in (named or {}).items():
            mask = f"${{{name}}}"
            parts = (secret, secret.strip(), *map(str.strip, secret.splitlines()))
            masks |= {part: mask for part in parts if len(part) >= DISTINCTIVE_LENGTH}
            self._cut_ends |= dict.fromkeys(_cut_short(secret), mask)
        spelt = {s: mask for secret, mask in masks.items() for s in _spellings(secret)}
        # A name stays whole, even if a value is a part of it.
        spelt |= {mask: mask for mask in masks.values() if mask != MASK}
        ordered = sorted(spelt, key=len, reverse=True)
        self.longest = len(_encoded(ordered[0])) if ordered else 0
        self._pattern = re.compile(b"|".join(map(_pattern_for, ordered))) if ordered else None
        self._masks = {_encoded(spelling): mask.encode() for spelling, mask in spelt.items()}
        self._ends = tuple(sorted(self._cut_ends, key=len, reverse=True))

    def may_change(self, data: bytes) -> bool:
        """A hundred times faster than the pattern, which a flood of output cannot wait for."""
        return any(spelling in data for spelling in self._masks)

    def bytes(self, data: bytes) -> bytes:
        if not (self._pattern and self.may_change(data)):
            return data
        return self._pattern.sub(lambda hit: self._masks[hit[0]], data)

    def text(self, text: str) -> str:
        text = self.bytes(_encoded(text)).decode(errors="surrogateescape")
        if not text.endswith(self._ends):
            return text
        end = next(filter(text.endswith, self._ends))
        return text.removesuffix(end) + self._cut_ends[end]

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


def _spellings(secret: str) -> set[str]:
    """As it stands in a URL, a shell's quotes, JSON or Python's repr, and in one within another."""

    def escaped(text: str) -> set[str]:
        in_json = (json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False))
        return {text, *in_json, repr(text)[1:-1], repr(f'"{text}')[2:-1]}

    quoted = {quote(_encoded(secret), safe=""), secret.replace("'", """'"'"'""")}
    return quoted | {twice for once in escaped(secret) for twice in escaped(once)}


def _cut_short(secret: str) -> Iterable[str]:
    """How a shortened message can end, and a process's title, which is cut between words."""
    for length in range(_TELLING_START, len(secret)):
        yield f"{secret[:length]}…"
        if secret[length] == " ":
            yield secret[:length]


def _pattern_for(secret: str) -> bytes:
    escaped = re.escape(_encoded(secret))
    if len(secret) >= DISTINCTIVE_LENGTH:
        return escaped
    # A short one, such as "test", may be a word of the log too. Mask it where it is a value.
    starts = rb"(?:^|(?<=['\"=:])|(?<=Bearer )|(?<=Basic )|" + _AFTER_A_FLAG + b")"
    return starts + escaped + rb"(?=$|[\s'\",;@&)])"


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
