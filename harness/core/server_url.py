"""The address of a server that somebody else has started, as --url gives it."""

import base64
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

UNKNOWN = "unknown"  # such a server's device and mode, which its API does not show

_FORM = "write it like http://localhost:8000 or https://gateway.example.com/canary"
# People copy the address that they give to a client, or to curl.
_ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/v1")


@dataclass(frozen=True)
class ServerUrl:
    """A server's URL, apart from the credentials that were written into it."""

    base: str  # what comes before /v1 and /metrics; it can be shown and recorded
    login: str = field(default="", repr=False)  # user:password, still percent-encoded

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError. No message quotes the text, since it may hold a password."""
        if not (text := text.strip()):
            raise ValueError("it has an empty value")
        try:
            parts = urlsplit(text)
            is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_whole = False
        if not is_whole or " " in text or not text.isprintable() or "@" in parts.path:
            encoding = ", with a password's / ? and # percent-encoded" if "@" in text else ""
            raise ValueError(f"this is no http or https URL; {_FORM}{encoding}")
        if parts.query or parts.fragment:
            raise ValueError("it cannot have a ? or a #; give an API key in VLLM_API_KEY")
        login, _, host = parts.netloc.rpartition("@")
        path = parts.path.rstrip("/")
        path = path.removesuffix(next(filter(path.endswith, _ENDPOINTS), ""))
        return cls(f"{parts.scheme}://{host.lower()}{path}", login)

    @property
    def basic_auth(self) -> str:
        """What follows `Basic` in the header."""
        user, _, password = self.login.partition(":")
        return base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()

    @property
    def secrets(self) -> list[str]:
        user, _, password = self.login.partition(":")
        secret = password or user  # a token can stand in the user's place
        return [secret, unquote(secret), self.basic_auth] if secret else []
