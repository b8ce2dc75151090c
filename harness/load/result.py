"""What came back for one request. Whether that is enough is for the judge to say."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

IMPOSSIBLE = -9999.0  # what vLLM's server makes of a log-probability of minus infinity
_ON_REQUEST = ("logprobs", "text", "tool_calls")


@dataclass
class Result:
    asked: int
    tokens: int | None = None  # by the server's own count
    chunks: int = 0
    finish_reason: str | None = None
    error: str | None = None
    may_stop_early: bool = False
    hung_up: bool = False  # the client did, on purpose
    first_token_seconds: float | None = None
    last_token_seconds: float | None = None
    seconds: float = 0.0
    logprobs: list[dict[str, Any]] | None = None
    text: str | None = None
    tool_calls: list[dict[str, str]] | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """For its event."""
        return {k: v for k, v in vars(self).items() if k not in _ON_REQUEST or v is not None}

    def note_token(self, seconds: float) -> None:
        self.last_token_seconds = round(seconds, 6)
        if self.first_token_seconds is None:
            self.first_token_seconds = self.last_token_seconds

    def add_logprobs(self, given: Any) -> None:
        self.logprobs = self.logprobs or []
        for token, logprob, top in _rows(given) if given else ():
            others = {name: _number(value) for name, value in (top or {}).items()}
            self.logprobs.append({"chosen": token, "logprob": _number(logprob), "top": others})

    def add_answer(self, choice: Any) -> None:
        """A chat's whole message, or the next piece of it."""
        message = choice.get("delta") or choice.get("message") or {}
        self.text = (self.text or "") + (message.get("content") or "")
        for place, call in enumerate(message.get("tool_calls") or ()):
            calls = self.tool_calls = self.tool_calls or []
            index = call["index"] if "delta" in choice else place
            if not 0 <= index <= len(calls):
                raise ValueError(f"tool call {index} comes before call {len(calls)}")
            if index == len(calls):
                calls.append({"name": "", "arguments": ""})
            for key in ("name", "arguments"):  # joined as OpenAI's own client joins them
                calls[index][key] += (call.get("function") or {}).get(key) or ""


def _rows(given: Any) -> Iterable[tuple[str, float | None, dict[str, float] | None]]:
    if "tokens" in given:
        return zip(given["tokens"], given["token_logprobs"], given["top_logprobs"], strict=True)
    return (
        (step["token"], step["logprob"], {t["token"]: t["logprob"] for t in step["top_logprobs"]})
        for step in given["content"] or ()
    )


def _number(logprob: float | None) -> float | None:
    """None for NaN, which JSON cannot hold."""
    if logprob is None or math.isnan(logprob) or logprob == math.inf:
        return None
    return round(max(logprob, IMPOSSIBLE), 5)
