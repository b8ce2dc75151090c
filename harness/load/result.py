"""What came back for one request. Whether that is enough is for the judge to say."""

import math
from dataclasses import dataclass
from typing import Any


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

    @property
    def fields(self) -> dict[str, Any]:
        """For its event."""
        return {k: v for k, v in vars(self).items() if k != "logprobs" or v is not None}

    def note_token(self, seconds: float) -> None:
        self.last_token_seconds = round(seconds, 6)
        if self.first_token_seconds is None:
            self.first_token_seconds = self.last_token_seconds

    def add_logprobs(self, given: Any) -> None:
        """In the form of the completions API."""
        self.logprobs = self.logprobs or []
        if given:
            rows = zip(given["tokens"], given["token_logprobs"], given["top_logprobs"], strict=True)
            for token, logprob, top in rows:
                others = {name: _number(value) for name, value in (top or {}).items()}
                self.logprobs.append({"chosen": token, "logprob": _number(logprob), "top": others})


def _number(logprob: float | None) -> float | None:
    """None for NaN, which JSON cannot hold. -9999 is what vLLM's server makes of "impossible"."""
    if logprob is None or math.isnan(logprob) or logprob == math.inf:
        return None
    return round(max(logprob, -9999.0), 5)
