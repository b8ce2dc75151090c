"""Requests from a JSONL file."""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.scenario.request import Request
from harness.scenario.values import MOST_HOURS, MOST_REQUESTS, MOST_TOKENS
from harness.text_file import read_text

_MOST_MIB = 256
_DEFAULT_OUTPUT_TOKENS = 256
_UNSET_IF_NULL = ("prompt", "messages", "max_tokens", "max_completion_tokens")
# Files that were joined with `cat` can each bring a byte-order mark.
_ROW = re.compile(r"[^\s\ufeff].*")


def read_replay(file: Path) -> list[Request]:
    """In the order of their times, and else in that of the file."""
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
    """In vLLM's spelling, since it passes over a `maxTokens` or a `Temperature`."""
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
    if not (prompt or messages) or ("prompt" in body and "messages" in body):
        raise ValueError("a request is an object with `prompt` or `messages`, and not both")
    if not (isinstance(prompt, str | list) or isinstance(messages, list)):
        raise ValueError("`prompt` must be a text or a list of tokens, and `messages` a list")
    has_several = isinstance(prompt, list) and not isinstance(prompt[0], int)
    if has_several or body.get("n") not in (None, 1):
        raise ValueError("the checks follow one answer; give each prompt a line, and drop `n`")
    at = row.get("at", body.get("at", 0))
    if type(at) not in (int, float) or not 0 <= at <= MOST_HOURS * 3600:
        raise ValueError(f"`at` must be the seconds since the replay's start, up to {MOST_HOURS}h")
    tokens = body.pop("max_completion_tokens", body.get("max_tokens", _DEFAULT_OUTPUT_TOKENS))
    if type(tokens) not in (int, float) or tokens % 1 or not 1 <= tokens <= MOST_TOKENS:
        limit = f"{MOST_TOKENS:,}"
        raise ValueError(f"`max_tokens` must be a positive whole number up to {limit}, unquoted")
    body = {key: value for key, value in body.items() if key not in ("at", "stream_options")}
    return Request(body | {"max_tokens": int(tokens)}, at=at)
