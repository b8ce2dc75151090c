"""Requests from a JSONL file."""

import json
import math
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.load.request import Request

_MOST_BYTES = 256 << 20
_DEFAULT_OUTPUT_TOKENS = 256


def read_replay(file: Path) -> list[Request]:
    """In the order of their times, and else in that of the file."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise UsageError(f"{file} is larger than {_MOST_BYTES >> 20} MiB; replay a part of it")
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"{file} is not UTF-8: {error}") from error
    requests = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            requests += [_request(json.loads(line))] if line.strip() else []
        except json.JSONDecodeError as error:
            cause = f"not JSON ({error.msg}); write one whole request on each line"
            raise UsageError(f"{file}:{number}: {cause}") from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{file}:{number}: {error}") from error
    if not requests:
        raise UsageError(f"{file} holds no request")
    return sorted(requests, key=lambda request: request.at)


def _request(row: Any) -> Request:
    body = row.get("body", row) if isinstance(row, dict) else None  # as in OpenAI's batch files
    if not (isinstance(body, dict) and (body.get("prompt") or body.get("messages"))):
        raise ValueError("a request is an object with `prompt` or `messages`")
    at = row.get("at", 0)
    if type(at) not in (int, float) or not 0 <= at < math.inf:
        raise ValueError("`at` must be the seconds since the replay's start")
    body = {key: value for key, value in body.items() if key not in ("at", "stream_options")}
    tokens = body.pop("max_completion_tokens", None) or body.get("max_tokens")
    body["max_tokens"] = _DEFAULT_OUTPUT_TOKENS if tokens is None else tokens
    if type(body["max_tokens"]) is not int or body["max_tokens"] < 1:
        raise ValueError("`max_tokens` must be a positive whole number")
    prompt = body.get("prompt")
    has_several = isinstance(prompt, list) and not isinstance(prompt[0], int)
    if has_several or body.get("n") not in (None, 1):
        raise ValueError("the checks follow one answer; give each prompt a line, and drop `n`")
    return Request(body, at=at)
