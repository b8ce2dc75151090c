"""Decoding files, formatting messages, and the `harness` logger."""

import codecs
import json
import logging
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from harness.core.errors import UsageError

ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
# Control characters, those that reorder text, and what XML 1.0 or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_Result = TypeVar("_Result")
_LONGEST_REMEMBERED = 1000
_label = ""
logger = logging.getLogger("harness")


def printable(text: str) -> str:
    """Make text from a log or a file inert in a terminal and legal in XML."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], ANSI_ESCAPE.sub("", text))


def _print_unless_handled(record: logging.LogRecord) -> bool:
    """Prints a record to stderr and drops it, unless a program has given the logger a handler.

    With a handler of our own, each line would show twice: records also reach the root logger's
    handlers, and pytest adds its handlers even to a logger that does not propagate.
    """
    if logger.handlers:
        return True
    print(printable(record.getMessage()) + "\n", end="", file=sys.stderr, flush=True)
    return False


logger.addFilter(_print_unless_handled)
logger.setLevel(logger.level or logging.INFO)  # a program may have set it before this import


def label_progress(label: str) -> None:
    """Puts a case's name before this process's indented lines, for when several run at once."""
    global _label
    _label = f"  {label}:"


def labelled(message: str) -> str:
    return _label + message[1:] if _label and message.startswith("  ") else message


def progress(message: str, level: int = logging.INFO) -> None:
    """Logs a message for the user, with its control characters escaped."""
    logger.log(level, printable(labelled(message)), stacklevel=2)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def percent_sure(chance: float) -> float:
    """Returns a probability in percent, rounded down and never 100."""
    return min(999, math.floor(chance * 1000 + 1e-9)) / 10


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Suggests the closest choice for a mistyped word, or else lists the choices."""
    import difflib  # slow to import, and needed only after a mistake

    ordered = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), ordered, n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from: {', '.join(ordered)}"


def remembering(function: Callable[[str], _Result]) -> Callable[[str], _Result]:
    """Caches a function's results for short lines, since a flood of output repeats its lines."""
    remembered = lru_cache(maxsize=2048)(function)
    return lambda text: (remembered if len(text) <= _LONGEST_REMEMBERED else function)(text)


def require_file(file: Path) -> None:
    """Refuses anything but a regular file: a pipe could block, and a device need not end."""
    if os.path.exists(file) and not os.path.isfile(file):
        raise UsageError(f"cannot read {file}: it is a folder, a pipe or a device, and no file")


def read_text(file: Path, what: str, most_mib: int) -> str:
    """Returns a small file's text with LF line ends, or raises a UsageError that says why not."""
    require_file(file)
    try:
        if file.stat().st_size > most_mib << 20:
            raise UsageError(f"{file} is larger than the limit of {most_mib} MiB")
        content = file.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"{file}: cannot read the {what}: {cause}") from error
    try:
        text = content.decode(_encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{file}:{line}: this line is not UTF-8; save the file as UTF-8"
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def as_utf8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Converts a stream to UTF-8 without a byte-order mark. UTF-8 passes as it is, valid or not."""
    rest, start = iter(chunks), b""
    while len(start) < 4 and (chunk := next(rest, b"")):
        start += chunk
    encoding = _encoding_of(start)
    if not encoding.startswith("utf-8"):
        decode = codecs.getincrementaldecoder(encoding)(errors="replace").decode
        start, rest = decode(start).encode(), (decode(chunk).encode() for chunk in rest)
    yield start.removeprefix(codecs.BOM_UTF8)
    yield from rest


def _encoding_of(start: bytes) -> str:
    """Tells UTF-8, UTF-16 and UTF-32 apart by a file's first four bytes."""
    # A log that was rotated while open starts with zeros, and is no UTF-32.
    return json.detect_encoding(start) if start[:4].strip(b"\0") else "utf-8"


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.{0 if count >= 1e7 else 1 if count >= 1e6 else 2}f} MB"


def with_paths(text: str, paths: Mapping[str, str]) -> str:
    """Replaces whole paths and the starts of longer ones, also within a flag's value or JSON."""
    if not paths:
        return text
    known = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    pattern = rf"""(?:^|(?<=[=:,"'\s]))(?:{known})(?=$|[/:,"'\s])"""
    return re.sub(pattern, lambda found: paths[found[0]], text)
