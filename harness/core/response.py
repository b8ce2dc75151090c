"""What came back for one request. Whether that is enough is for the judge to say."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

from harness.core.recording.format import (
    AnswerFields,
    LogprobFields,
    PooledFields,
    ReceivedFields,
    ToolCallFields,
)

IMPOSSIBLE = -9999.0  # what vLLM's server makes of a log-probability of minus infinity
_ON_REQUEST = (
    *("logprobs", "text", "tool_calls", "received", "stream_flaw"),
    *("prompt_tokens", "prompt_ids", "room", "negative_ids", "pooled", "servers"),
)


@dataclass
class Response:
    """An answer while it comes in. `AnswerFields` says what each field means."""

    asked: int
    tokens: int | None = None
    chunks: int = 0
    received: ReceivedFields | None = None
    finish_reason: str | None = None
    error: str | None = None
    may_stop_early: bool = False
    hung_up: bool = False
    first_token_seconds: float | None = None
    last_token_seconds: float | None = None
    seconds: float = 0.0
    logprobs: list[LogprobFields] | None = None
    text: str | None = None
    tool_calls: list[ToolCallFields] | None = None
    stream_flaw: str | None = None
    prompt_tokens: int | None = None
    prompt_ids: int | None = None
    room: int | None = None
    negative_ids: int | None = None
    pooled: PooledFields | None = None
    servers: list[str] | None = None
    vectors: list[list[float]] | None = None  # too large to record

    @property
    def fields(self) -> AnswerFields:
        """The fields of the request's event."""
        kept = {k: v for k, v in vars(self).items() if k not in _ON_REQUEST or v is not None}
        del kept["vectors"]
        return cast(AnswerFields, kept)

    @property
    def work(self) -> int:
        """The tokens that count towards the throughput."""
        return (self.prompt_tokens or 0) if self.pooled else self.tokens or self.chunks

    def delay(self, seconds: float) -> None:
        """Adds the time of an earlier step of the same request."""
        self.seconds = round(self.seconds + seconds, 6)
        if self.first_token_seconds is not None:
            self.first_token_seconds = round(self.first_token_seconds + seconds, 6)
        if self.last_token_seconds is not None:
            self.last_token_seconds = round(self.last_token_seconds + seconds, 6)

    def add_chunk(self, choice: Any) -> None:
        """Counts a chunk of a stream. A token may have no text, and a chunk several tokens."""
        text = len(_text(choice).encode(errors="replace"))
        logprobs = choice.get("logprobs") or {}
        listed = len(
            choice.get("token_ids") or logprobs.get("tokens") or logprobs.get("content") or ()
        )
        received = self.received = self.received or {"text": 0, "listed": 0, "most": 0}
        received["text"] += text  # in bytes
        received["listed"] += listed  # tokens, by their ids or their log-probabilities
        received["most"] += max(1, text, listed)  # tokens that it is likely to stand for
        if text and not (choice.get("delta") or {}).get("tool_calls"):  # a parser may split those
            received["text_chunks"] = received.get("text_chunks", 0) + 1
        self.chunks += 1

    def add_finish(self, choice: Any) -> None:
        """Takes a chunk's finish reason, and notes a stream that goes on after one."""
        reason, earlier = choice.get("finish_reason"), self.finish_reason
        if earlier and reason not in (None, earlier):
            self.note_flaw(f"a stream's finish reason {earlier} was followed by {reason}")
        elif earlier and _text(choice):
            self.note_flaw(f"a stream went on after its finish reason {earlier}")
        self.finish_reason = reason or earlier

    def note_flaw(self, flaw: str) -> None:
        self.stream_flaw = self.stream_flaw or flaw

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
        """Adds the text and the tool calls of a whole answer, or of its next chunk."""
        message = choice.get("delta") or choice.get("message") or {}
        self.text = (self.text or "") + (message.get("content") or choice.get("text") or "")
        for place, call in enumerate(message.get("tool_calls") or ()):
            calls = self.tool_calls = self.tool_calls or []
            index = call["index"] if "delta" in choice else place
            if not 0 <= index <= len(calls):
                raise ValueError(f"tool call {index} comes before call {len(calls)}")
            if index == len(calls):
                calls.append({"name": "", "arguments": ""})
            for key in ("name", "arguments"):  # joined as OpenAI's own client joins them
                calls[index][key] += (call.get("function") or {}).get(key) or ""


def lacks_tokens(answer: AnswerFields) -> bool:
    """Whether far less came than its `usage` claims, given the fields of a request's event."""
    if answer["error"] or answer["hung_up"] or not (received := answer.get("received")):
        return False
    return bool(2 * received["most"] < (answer["tokens"] or 0))


def may_have_text(answer: AnswerFields) -> bool:
    """Whether any text came. Where only chunks were counted, any chunk may have had some."""
    received = answer.get("received")
    return bool(received["text"] if received else answer["chunks"])


def has_tokens_without_text(answer: AnswerFields) -> bool:
    """Whether some tokens had no text, as special tokens and ids unknown to the tokenizer do."""
    received, tokens = answer.get("received"), answer["tokens"] or 0
    return bool(received and received["text"] < tokens <= received["listed"])


def _text(choice: Any) -> str:
    if not (message := choice.get("delta") or choice.get("message")):
        return choice.get("text") or ""
    pieces = [message.get("content"), message.get("reasoning") or message.get("reasoning_content")]
    for call in message.get("tool_calls") or ():
        pieces += (call.get("function") or {}).values()
    return "".join(piece for piece in pieces if isinstance(piece, str))


def _rows(given: Any) -> Iterable[tuple[str, float | None, dict[str, float] | None]]:
    if "tokens" in given:
        return zip(given["tokens"], given["token_logprobs"], given["top_logprobs"], strict=True)
    return (
        (step["token"], step["logprob"], {t["token"]: t["logprob"] for t in step["top_logprobs"]})
        for step in given["content"] or ()
    )


def _number(logprob: float | None) -> float | None:
    """Rounds a log-probability. NaN, which JSON cannot hold, becomes None."""
    if logprob is None or math.isnan(logprob) or logprob == math.inf:
        return None
    return round(max(logprob, IMPOSSIBLE), 5)
