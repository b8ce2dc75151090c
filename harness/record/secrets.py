"""Keeping secrets out of every file and message."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

MASK = "[masked]"
_SECRET_NAME = re.compile(
    r"(?i)(?:^|[_.-])(?:token|secret|password|passwd|credentials?|(?:api|access|secret|private)[_-]?key)$"
    # Only in a variable's name: flags have passes and keys too, and PWD alone is a folder.
    r"|(?-i:_(?:KEY|PASS|PASSPHRASE|PWD?|AUTH|WEBHOOK(?:_URL)?))$"
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_URL_KEY = re.compile(
    r"(?i)([?&][\w-]{0,40}(?:key|token|sig|signature|secret|password)=|hooks\.slack\.com/services/)"
    r"(?![$\[])([^\s&'\"]+)"
)
_NOT_A_SECRET = re.compile(r"(?i)\d{0,3}|true|false|yes|no|on|off|none|dummy|empty")
_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
    r"|xox[a-z]-[\w-]{16,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]+)"
    r"|(?<=Bearer )[\w.~+/=-]{6,}|(?<=://)[^/:@\s]{0,200}+:[^/@\s]{1,200}+(?=@)"
)
_NAMED_SECRET = re.compile(
    r"(?i)((?:(?:hf|hub|auth|access|session)[_-]token|secret|password|(?:api|access|secret)[_-]?key)"
    r"(?:['\"]?(?:=|: ?)\[?['\"]?|(?<=-key) |(?<=-token) ))"
    r"(?!(?:None|null|True|False)\b|[$\[-])[^\s'\",)\]}&]+"
)
DISTINCTIVE_LENGTH = 8
_TELLING_START = 4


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
            found |= {key for _, key in _URL_KEY.findall(str(item))}
    return {secret for secret in found if not _NOT_A_SECRET.fullmatch(secret)}


def without_tokens(text: str) -> str:
    """For text from elsewhere, whose secrets can be told only by their form or their name."""
    text = _URL_KEY.sub(rf"\1{MASK}", _TOKEN.sub(MASK, text))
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
    starts = rb"(?:^|(?<=['\"=:])|(?<=Bearer )|(?<=-key )|(?<=-token ))"
    return starts + escaped + rb"(?=$|[\s'\",@&)])"


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
