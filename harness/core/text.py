"""Helpers for text: reading what people wrote, and writing what they read."""

import json
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from harness.core.errors import UsageError

ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
# Control characters, those that reorder text, and what XML 1.0 or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_label = ""


_Result = TypeVar("_Result")
_LONGEST_REMEMBERED = 1000


#: Small helpers for text that people read.


def printable(text: str) -> str:
    """Make text from a log or a file inert in a terminal and legal in XML."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], ANSI_ESCAPE.sub("", text))


def label_progress(label: str) -> None:
    """Where several cases run at once, an indented line has to say whose it is."""
    global _label
    _label = f"  {label}:"


def progress(message: str) -> None:
    message = _label + message[1:] if _label and message.startswith("  ") else message
    print(printable(message) + "\n", end="", file=sys.stderr, flush=True)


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
    """Rounded down, and never certain."""
    return min(999, math.floor(chance * 1000 + 1e-9)) / 10


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The likely fix for a word that is not among the choices."""
    import difflib  # slow to import, and needed only after a mistake

    ordered = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), ordered, n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from: {', '.join(ordered)}"


#: Floods repeat their lines, so what is worked out for a line is worth keeping for a while.


def remembering(function: Callable[[str], _Result]) -> Callable[[str], _Result]:
    remembered = lru_cache(maxsize=2048)(function)
    return lambda text: (remembered if len(text) <= _LONGEST_REMEMBERED else function)(text)


#: Reading a file that a person wrote: a scenario, requests to replay, or rules.


def require_file(file: Path) -> None:
    """A pipe could block for ever, and a device need not end."""
    if os.path.exists(file) and not os.path.isfile(file):
        raise UsageError(f"cannot read {file}: it is a folder, a pipe or a device, and no file")


def read_text(file: Path, what: str, most_mib: int) -> str:
    """From UTF-8, UTF-16 or UTF-32, with a plain line feed for each kind of line end."""
    require_file(file)
    try:
        if file.stat().st_size > most_mib << 20:
            raise UsageError(f"{file} is larger than the limit of {most_mib} MiB")
        content = file.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"{file}: cannot read the {what}: {cause}") from error
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{file}:{line}: this line is not UTF-8; save the file as UTF-8"
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
