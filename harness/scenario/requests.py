"""Single requests, the pictures in them, and files of requests to replay."""

import base64
import json
import re
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from harness.core.errors import UsageError
from harness.core.pooling import EMBEDDINGS, PATHS, SCORE
from harness.core.text import read_text
from harness.scenario.values import MOST_HOURS, MOST_REQUESTS, MOST_TOKENS

_MOST_BYTES = 20 << 20
_FORMATS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_SIDE = 224
_Colour = tuple[int, int, int]
RED_ON_WHITE = ((220, 20, 20), (255, 255, 255))
GREEN_ON_BLACK = ((20, 200, 20), (0, 0, 0))

_MOST_MIB = 256
_DEFAULT_OUTPUT_TOKENS = 256
_UNSET_IF_NULL = ("prompt", "messages", "max_tokens", "max_completion_tokens")
# Files that were joined with `cat` can each bring a byte-order mark.
_ROW = re.compile(r"[^\s\ufeff].*")


@dataclass(frozen=True)
class Request:
    """One request that the harness sends to a server."""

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
        return 0 if self.pooling_api else int(self.body["max_tokens"])

    @property
    def pooling_api(self) -> str | None:
        if "max_tokens" in self.body:
            return None
        return EMBEDDINGS if "input" in self.body else SCORE

    @property
    def path(self) -> str:
        if self.pooling_api:
            return PATHS[self.pooling_api]
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"

    @property
    def inputs(self) -> list[Any]:
        """The texts or lists of token ids for which a pooling model has to answer."""
        given = self.body["input" if self.pooling_api == EMBEDDINGS else "text_2"]
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given

    @property
    def ignores_eos(self) -> bool:
        """Whether nothing but its length can end the answer."""
        return bool(self.body.get("ignore_eos")) and not self.body.get("stop")


@dataclass(frozen=True)
class Batch:
    """Requests that go out together, once the batch before them has been answered."""

    requests: Iterable[Request]
    concurrency: int | None = None
    duration: float | None = None  # after which no more are started


def picture_url(file: Path) -> str:
    """Returns a picture as a data URL, so that the server needs no network and no mount."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from error
    if len(content) > _MOST_BYTES:
        raise UsageError(f"{file} is larger than {_MOST_BYTES >> 20} MiB; use a smaller picture")
    for start, name in _FORMATS.items():
        if content.startswith(start):
            return _url(name, content)
    raise UsageError(f"{file} is not a PNG, JPEG, GIF or WebP picture")


@cache
def disc_url(disc: _Colour, ground: _Colour) -> str:
    """Draws a disc on a plain ground, and returns the PNG as a data URL."""

    def pixel(x: int, y: int) -> bytes:
        return bytes(disc if abs(complex(x, y) - complex(_SIDE, _SIDE) / 2) < _SIDE / 3 else ground)

    rows = b"".join(b"\0" + b"".join(pixel(x, y) for x in range(_SIDE)) for y in range(_SIDE))
    header = struct.pack(">IIBBBBB", _SIDE, _SIDE, 8, 2, 0, 0, 0)  # eight bits each of R, G and B
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return _url("png", b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def _url(name: str, content: bytes) -> str:
    return f"data:image/{name};base64,{base64.b64encode(content).decode()}"


def read_replay(file: Path) -> list[Request]:
    """Reads a JSONL file's requests, in the order of their times and else of their lines."""
    text = read_text(file, "requests", _MOST_MIB)
    rows = list(islice(_ROW.finditer(text), MOST_REQUESTS + 1))
    if not rows:
        raise UsageError(f"{file} holds no request")
    if len(rows) > MOST_REQUESTS:
        raise UsageError(f"{file} has more requests than the limit of {MOST_REQUESTS:,}")
    requests = []
    for row in rows:
        try:
            requests.append(_request(_DECODER.decode(row[0])))
        except (ValueError, RecursionError) as error:
            number = text.count("\n", 0, row.start()) + 1
            raise UsageError(f"{file}:{number}: {_cause(error, row[0])}") from error
    return sorted(requests, key=lambda request: request.at)


def _cause(error: Exception, row: str) -> str:
    if row.startswith("["):
        return "this is a JSON list; write one request on each line, as `jq -c '.[]'` does"
    if row.startswith(("```", "#", "//")):
        return "JSON has no comments or Markdown fences; remove this line"
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON ({error.msg}); write one whole request on each line"
    return str(error)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"`{key}` is repeated; keep one")
        entries[key] = value
    return entries


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}; write a number")


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)


def _fields(value: Any) -> dict[str, Any]:
    """Respells an object's keys as vLLM has them, since it ignores `maxTokens` or `Temperature`."""
    pairs = value.items() if isinstance(value, dict) else ()
    return _without_repeats(
        [(re.sub(r"-|(?<=[a-z])(?=[A-Z])", "_", key).lower(), item) for key, item in pairs]
    )


def _request(row: Any) -> Request:
    row = _fields(row)
    body = _fields(row["body"]) if "body" in row else row  # as in OpenAI's batch files
    body = {
        key: value for key, value in body.items() if value is not None or key not in _UNSET_IF_NULL
    }
    prompt, messages = body.get("prompt"), body.get("messages")
    if not (prompt or messages) and body.keys() & {"input", "text_2"}:
        return Request(_pooling_body(body), stream=False, at=_time_of(row, body))
    if not (prompt or messages) or ("prompt" in body and "messages" in body):
        raise ValueError("a request is an object with `prompt` or `messages`, and not both")
    if not (isinstance(prompt, str | list) or isinstance(messages, list)):
        raise ValueError("`prompt` must be a text or a list of tokens, and `messages` a list")
    has_several = isinstance(prompt, list) and not isinstance(prompt[0], int)
    if has_several or body.get("n") not in (None, 1):
        raise ValueError("the checks follow one answer; give each prompt a line, and drop `n`")
    at = _time_of(row, body)
    tokens = body.pop("max_completion_tokens", body.get("max_tokens", _DEFAULT_OUTPUT_TOKENS))
    if type(tokens) not in (int, float) or tokens % 1 or not 1 <= tokens <= MOST_TOKENS:
        limit = f"{MOST_TOKENS:,}"
        raise ValueError(f"`max_tokens` must be a positive whole number up to {limit}, unquoted")
    body = {key: value for key, value in body.items() if key not in ("at", "stream_options")}
    return Request(body | {"max_tokens": int(tokens)}, at=at)


def _time_of(row: dict[str, Any], body: dict[str, Any]) -> float:
    at = row.get("at", body.get("at", 0))
    if type(at) not in (int, float) or not 0 <= at <= MOST_HOURS * 3600:
        raise ValueError(f"`at` must be the seconds since the replay's start, up to {MOST_HOURS}h")
    return float(at)


def _pooling_body(body: dict[str, Any]) -> dict[str, Any]:
    for key in ("input",) if "input" in body else ("text_1", "text_2"):
        if not (body.get(key) and isinstance(body[key], str | list)):
            raise ValueError(f"`{key}` must be a text or a list, and not empty")
    # The checks read plain numbers.
    left_out = ("at", "encoding_format", "max_tokens", "stream")
    return {key: value for key, value in body.items() if key not in left_out}
