"""One request, and requests that go out together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]  # without the model's name, and without how to stream
    stream: bool = True
    engine: int | None = None  # the DP engine that must serve it
    at: float = 0.0  # seconds after the start of its batch
    hang_up_after: int | None = None  # chunks
    wants_logprobs: bool = False
    model: str | None = None  # a served name or an adapter, in place of the client's own
    mix: int | None = None  # its kind's place in the load's mix
    keeps_answer: bool = False

    @property
    def output_tokens(self) -> int:
        return int(self.body["max_tokens"])

    @property
    def ignores_eos(self) -> bool:
        """Whether nothing but its length can end the answer."""
        return bool(self.body.get("ignore_eos")) and not self.body.get("stop")


@dataclass(frozen=True)
class Batch:
    """It starts once the batch before it has been answered."""

    requests: Iterable[Request]
    concurrency: int | None = None
    duration: float | None = None  # after which no more are started
