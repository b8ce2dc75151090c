"""Recognising secrets, and keeping them out of every file and message."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile(
    r"(?i)(?:(?:^|[_.-]|(?-i:(?<=[a-z])(?=[A-Z])))"
    r"(?:token|secret|credentials?|authorization|cookie|passphrase|secret[_-]key[_-]base)"
    r"|password|passwd|(?:api|auth|access)token|(?:api|access|secret|private)[_-]?keys?"
    r"|(?:account|auth|license|master|signing|encryption|subscription|wandb)[_-]?key"
    r"|SharedAccessSignature"
    # Only in a variable's name: flags have passes and keys too, and PWD alone is a folder.
    r"|(?-i:_(?:KEY|PASS|PAT|PWD?|AUTH|WEBHOOK(?:_URL)?)))$"
)
_NO_SECRETS_NAME = re.compile(
    r"(?i)^-*no[_-]|(?:^|[_.-])(?:[be]o[sti]|pad|unk|sep|cls|mask|stop|start|end|image|video|audio"
    r"|special|per|first|last|next|new|max|min|num|adapter|think|draft|prompt|input|output)"
    r"[_-]?token$"
)
_NOT_A_SECRET = re.compile(
    r"(?i)\d{0,3}|true|false|yes|no|on|off|none|null|dummy|empty|bearer|basic|\[?masked\]?"
    r"|<[^<>]*>|\{\w+\}|(?-i:\$[A-Z_][A-Z\d_]*)"  # these only stand for one
)
# In a shell's or Python's text, or in a regular expression.
_CODE = re.compile(
    r"""\$[({]|[`{(]|\[(?!\\?["'])|(?:os|args|self)\.|[a-z_.]{1,40}[(\[]|\\[dsSw]|\.[*+]"""
)
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|apikey)(?: +|%20)")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"(--?[A-Za-z][\w.-]*|[A-Z_][A-Z\d_]*)=(\S*)")
_LIKE_A_KEY = re.compile(r"(?=.*\d)\w[\w-]{7,}")
_LOGIN_FLAG = re.compile(r"-u|--(?:proxy-)?user|--(?:basic-)?auth")
_PASSWORD = r"(?!//|\d+(?:/|$)|\{port\})"  # after a colon, unlike an address's port
_LOGIN = re.compile(rf"[^:\s]+:{_PASSWORD}(.+)")

# It begins at the name's end, which is much faster than trying every word of a log.
_NAMED = re.compile(
    r"(?i)(?:token|secret|pass(?:wo?r?d|phrase)?|pwd?|pat|keys?|auth(?:orization)?|credentials?"
    r"""|cookie|signature)(?P<sign>\\?["']?(?: ?= ?|: ?)| +)"""
)
_NAME = re.compile(r"[\w.-]*$")
_VALUE = re.compile(
    r"""\[?(?:(?P<quote>\\?["'])(?P<quoted>.{1,4096}?)(?P=quote)"""
    r"""|(?P<bare>(?:(?i:bearer|basic|token) +)?"""
    r"""(?:(?![,&](?:[\w.-]+=|[\s&]|$)|\\["'n])[^\s"';]){1,8192}+))"""
)
_IN_CONNECTION_STRING = re.compile(
    r"""\{(?P<quoted>[^}\n]{1,200})\}|(?P<bare>[^;"'\n]{1,200}+)(?=;|$)"""
)
_FORMS = (
    re.compile(rf"""://[^/:@\s]{{0,200}}+:({_PASSWORD}[^\s/"',]{{0,200}}/[^\s"',@:]{{0,200}})@"""),
    re.compile(r"""://[^/:\s"']{0,200}+:([^/\s"]{1,400})@"""),
    re.compile(r"://([\w.~%-]{16,400}+)(?::|:x-oauth-basic)?@"),
    # A shorter key is told from a user's name by a digit within it, or by a Sentry DSN's form.
    re.compile(r"https?://(?=[A-Za-z\d]{0,14}\d[A-Za-z])([A-Za-z\d]{8,15}+)(?::|:x-oauth-basic)?@"),
    re.compile(r"https?://([\w-]{6,15}+)@[\w.:-]{1,250}+/\d++(?![\w/.-])"),
    re.compile(r":([^\s:/]{1,200})@tcp\("),
    re.compile(
        r"(?i)(?:[?&][\w-]{0,40}(?:key|token|sig|signature|secret|password)="
        r"""|hooks\.slack\.com/services/)(?![$\[])([^\s&'"]+)"""
    ),
    re.compile(r"Bearer +((?=[\w.~+/=-]{16}|[A-Za-z._-]*\d)[\w.~+/=-]{6,})"),
    re.compile(rf"""curl [^\n|;]{{0,400}}?(?:-u|--user)[ =]["']?[^:\s]+:{_PASSWORD}([^\s"']+)"""),
)
TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
    r"|xox[a-z]-[\w-]{16,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]+)"
)
_LONGEST_NAME = 80

MASK = "[masked]"
_CREDENTIALS = re.compile(
    r"(?<=Bearer )[\w.~+/=-]{6,}|(?<=://)[^/:@\s]{0,200}+:[^/@\s]{1,200}+(?=@)"
)
_NAMED_SECRET = re.compile(
    r"(?i)((?:(?:hf|hub|auth|access|session)[_-]token|secret|password|(?:api|access|secret)[_-]?key)"
    r"(?:['\"]?(?:=|: ?)\[?['\"]?|(?<=-key) |(?<=-token) ))"
    r"(?!(?:None|null|True|False)\b|masked\]|[$\[-])[^\s'\",)\]}&]+"
)
_AFTER_A_FLAG = rb"(?<=-key )|(?<=-token )|(?<=-secret )|(?<=-password )|(?<=-[Kk]ey: )"
DISTINCTIVE_LENGTH = 8
_TELLING_START = 4


def secrets_in(settings: Mapping[str, Any]) -> set[str]:
    """The secrets among variables, flags or a scenario's keys, going by names and forms."""
    return set(secrets_within(settings))


def secrets_within(value: Any, name: str = "") -> Iterator[str]:
    """Yields the secrets in JSON-like data, at any depth. A list may be a command's words."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_within(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_within(item, name)
        yield from _in_words([str(word) for word in value if isinstance(word, str | int)])
    else:
        yield from filter(_can_be_secret, _in_setting(name, str(value)))


def secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yields the spans of secrets in a shell line, a header, a URL or a connection string."""
    spans = [found.span(1) for form in (*_FORMS, TOKEN) for found in form.finditer(text)]
    place = 0
    while named := _NAMED.search(text, place):
        span = _named_value(text, named)
        spans += [span] if span else []
        place = max(named.end(), span[1] if span else 0)
    return (span for span in spans if _can_be_secret(text[slice(*span)]))


def is_secrets_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _NO_SECRETS_NAME.search(name)


def _can_be_secret(text: str) -> bool:
    return not _NOT_A_SECRET.fullmatch(text)


def _in_setting(name: str, text: str) -> Iterator[str]:
    if is_secrets_name(name):
        yield from (_without_scheme(line.strip()) for line in text.splitlines())
    if found := _ASSIGNMENT.fullmatch(text):
        is_whole = found[1].startswith("-") or ";" not in text
        yield from _in_words([found[1], found[2]], is_joined=True) if is_whole else ()
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            yield from secrets_within(json.loads(text))
    for start, end in secret_spans(text):
        yield from (text[start:end], unquote(text[start:end]))


def _in_words(words: Sequence[str], is_joined: bool = False) -> Iterator[str]:
    for place, (flag, word) in enumerate(pairwise(words)):
        if not (is_joined or (_FLAG.fullmatch(flag) and not _FLAG.fullmatch(word))):
            continue
        if is_secrets_name(flag):
            # vLLM's --api-key takes several, but a client's next word may be a file.
            more = takewhile(_LIKE_A_KEY.fullmatch, words[place + 2 :] if "key" in flag else ())
            yield from filter(_can_be_secret, (_without_scheme(word), *more))
        elif _LOGIN_FLAG.fullmatch(flag) and (login := _LOGIN.fullmatch(word)):
            is_group = flag != "--auth" and "curl" not in words[0]  # as in --user app:staff
            yield from () if is_group else filter(_can_be_secret, [login[1]])


def _without_scheme(value: str) -> str:
    """The token of `Bearer TOKEN` can also turn up alone."""
    found = _SCHEME.match(value)
    return value[found.end() :] if found else value


def _named_value(text: str, named: re.Match[str]) -> tuple[int, int] | None:
    """Returns the span of the value after a secret's name, unless it is code or prose."""
    end, sign = named.start("sign"), named["sign"]
    whole = _NAME.search(text, max(0, end - _LONGEST_NAME), end)
    assert whole
    name, before = whole[0], text[max(0, whole.start() - 2) : whole.start()]
    is_in_a_row = sign == "=" and before.rstrip().endswith(";") and "_" not in name
    is_in_a_row &= not text.startswith("PWD=/", whole.start())
    is_login = name.lower() in ("password", "pwd") and sign == "="
    if not (is_secrets_name(name) or (is_login and is_in_a_row)):
        return None
    if sign.isspace() and not _FLAG.fullmatch(name):
        return None
    # In a sentence or a log, "the token: x" and "token=5012" speak of other things.
    is_plain_word = name.lower() in ("token", "secret", "cookie", "credential", "credentials")
    if is_plain_word and sign.strip() == ":" and name != "Cookie":
        return None
    value = _IN_CONNECTION_STRING.match(text, named.end()) if is_login and is_in_a_row else None
    is_next_flag = sign.isspace() and text.startswith("-", named.end())
    if not value and (is_next_flag or _CODE.match(text, named.end())):
        return None
    if not (value := value or _VALUE.match(text, named.end())):
        return None
    group = "quoted" if value["quoted"] else "bare"
    secret = value[group]
    if group == "bare":
        if is_plain_word and secret.isdigit() and not name.startswith("-"):
            return None
        secret = secret.rstrip(")]} ")
    elif secret.startswith(("$(", "`")):
        return None
    stop = value.start(group) + len(secret)
    return stop - len(_without_scheme(secret)), stop


def without_tokens(text: str) -> str:
    """Masks text from elsewhere, whose secrets can be told only by their form or their name."""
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
    """Replaces known secrets, in any of their spellings, in bytes, text and JSON-like data."""

    def __init__(self, secrets: Iterable[str], named: Mapping[str, str] | None = None) -> None:
        """A secret in `named` is replaced with `${NAME}`, and any other with the mask."""
        masks = dict.fromkeys(secrets, MASK)
        self._secrets, self._named = [*masks], named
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

    def with_more(self, secrets: Iterable[str]) -> "Masker":
        return Masker([*self._secrets, *secrets], self._named)

    def may_change(self, data: bytes) -> bool:
        """Whether any secret occurs. For a flood, this is a hundred times faster than masking."""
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
    """Returns a secret as a URL, a shell, JSON or Python's repr would write it, also nested."""

    def escaped(text: str) -> set[str]:
        in_json = (json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False))
        return {text, *in_json, repr(text)[1:-1], repr(f'"{text}')[2:-1]}

    quoted = {quote(_encoded(secret), safe=""), secret.replace("'", """'"'"'""")}
    return quoted | {twice for once in escaped(secret) for twice in escaped(once)}


def _cut_short(secret: str) -> Iterable[str]:
    """Yields the ways in which a shortened message or process title can end within a secret."""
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
