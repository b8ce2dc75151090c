"""Taking tokens, user and host names and addresses out of what is to be made public."""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from harness.core.recording.secrets import Masker, without_tokens

PLACEHOLDER = re.compile(r"\[(?:user|host|address|email|gpu|redacted)-\d+\]")
# They name nobody, and a log needs them as its own words.
_GENERIC = re.compile(
    r"(?i)root|user|admin|ubuntu|nobody|runner|localhost|vllm|python|torch|ray|cuda|nvidia|app|test"
    r"|worker|node|host|server|[gc]pu|model|engine|main|linux|debian|[\d.]*|.{0,2}"
)
_PUBLIC = re.compile(
    r"(?i)(?:.+\.)?(?:vllm\.ai|github\.com|github\.io|huggingface\.co|hf\.co|nvidia\.com|python\.org"
    r"|pytorch\.org|pypi\.org|pythonhosted\.org|ray\.io|docker\.io|ghcr\.io|nvcr\.io|quay\.io"
    r"|pydantic\.dev|json-schema\.org|public\.ecr\.aws)|localhost"
)
_HOST = r"([A-Za-z0-9][\w.-]{0,250}+)"
_NAMES = (
    ("user", re.compile(r"/(?:home|Users)/(\w[\w.-]*)")),
    ("host", re.compile(rf"(?m)(?:^|[ )]){_HOST}:\d+:\d+ \[\d+\] ")),  # NCCL's prefix
    ("host", re.compile(rf"\[{_HOST}\]:\d")),  # torch's sockets
    (
        "host",
        re.compile(rf"\b(?:https?|tcp|grpc|s3|gs|redis|ray)://(?:[^\s/@]{{0,400}}+@)?{_HOST}"),
    ),
    ("host", re.compile(r"\bimage:([\w-]+(?:\.[\w-]+)+)(?::\d+)?/")),
    ("host", re.compile(r"(?<![\w.-])((?:[\w-]++\.){2,}+(?:internal|local|lan|corp))(?![\w.(-])")),
)
_FORMS = re.compile(
    r"(?P<email>(?<![\w.+-])[\w.+-]++@[A-Za-z][\w-]*(?:\.[\w-]+)*\.[A-Za-z]{2,}\b)"
    r"|(?P<gpu>GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
    r"|(?P<mac>(?<![\w:])(?:[0-9A-Fa-f]{2}:){5}[0-9A-Fa-f]{2}(?![\w:]))"
    # A C++ name such as c10::add is an address too, by its form.
    r"|(?P<ip>(?<![\w.])(?<!==)(?<!\.so\.)[1-9]\d{0,2}(?:\.\d{1,3}){3}(?!\w|\.\d)"
    r"|(?<![0-9A-Za-z])[2fF][0-9A-Fa-f]{3}(?::[0-9A-Fa-f]{0,4}){2,7}(?![\w:]))"
)
_LONG_NAME = 5  # a shorter one may begin a flag, as `max` does


class Redactor:
    """Replaces private names with placeholders such as `[host-1]`.

    Each name keeps one number in all files, so that two hosts can still be told apart.
    """

    def __init__(self, masker: Masker, texts: Iterable[str], versions: Iterable[str]) -> None:
        """`texts` are taken out in any letter case. `versions` only look like addresses."""
        self._masker, self._versions = masker, set(versions)
        self._texts = sorted(filter(None, texts), key=len, reverse=True)
        self._kinds: dict[str, str] = {}
        self._pattern: re.Pattern[str] | None = None
        self._numbers: dict[str, dict[str, int]] = defaultdict(dict)

    def know(self, kind: str, name: str) -> None:
        """Adds a name to take out, unless it is generic or public."""
        name = name.rstrip(".").lower()
        if name in self._kinds or _GENERIC.fullmatch(name) or _PUBLIC.fullmatch(name):
            return
        self._kinds[name], self._pattern = kind, None

    def learn(self, text: str) -> None:
        """Finds the names that a text gives away, to take them out of all other texts too."""
        for kind, pattern in _NAMES:
            for name in dict.fromkeys(pattern.findall(text)):
                self.know(kind, name)

    def text(self, text: str) -> str:
        text = without_tokens(self._masker.text(text))
        for unwanted in self._texts:
            mark = partial(self._for_text, unwanted)
            text = re.sub(re.escape(unwanted), mark, text, flags=re.IGNORECASE)
        text = _FORMS.sub(self._for_form, text)
        if self._kinds:
            self._pattern = self._pattern or self._pattern_of_names()
            text = self._pattern.sub(self._for_name, text)
        return text

    def value(self, value: Any) -> Any:
        """A copy of JSON-like data. Of its keys, only those that can be data are redacted."""
        if isinstance(value, dict):
            return {
                key if re.fullmatch(r"[a-z_-]+", key) else self.text(key): self.value(item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [*map(self.value, value)]
        return self.text(value) if isinstance(value, str) else value

    @property
    def counts(self) -> dict[str, int]:
        return {kind: len(numbers) for kind, numbers in self._numbers.items()}

    def _pattern_of_names(self) -> re.Pattern[str]:
        names = sorted(self._kinds, key=len, reverse=True)
        ends = {True: r"(?![A-Za-z0-9])", False: r"(?![\w-])"}
        choices = "|".join(re.escape(name) + ends[len(name) >= _LONG_NAME] for name in names)
        # The end of a colour code is a letter too.
        return re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=\dm))(?:{choices})", re.I | re.A)

    def _for_text(self, unwanted: str, _: re.Match[str]) -> str:
        return self._placeholder("redacted", unwanted)

    def _for_name(self, found: re.Match[str]) -> str:
        name = found[0].lower()
        return self._placeholder(self._kinds.get(name, "redacted"), name)

    def _for_form(self, found: re.Match[str]) -> str:
        kind, text = str(found.lastgroup), found[0]
        if kind == "ip":
            try:
                if ipaddress.ip_address(text).is_loopback or text in self._versions:
                    return text
            except ValueError:
                return text
        return self._placeholder("address" if kind in ("ip", "mac") else kind, text)

    def _placeholder(self, kind: str, text: str) -> str:
        numbers = self._numbers[kind]
        return f"[{kind}-{numbers.setdefault(text, len(numbers) + 1)}]"
