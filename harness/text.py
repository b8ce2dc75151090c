"""Small helpers for text that people read."""

import math
import re
import signal
import sys
from collections.abc import Iterable

ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
# Control characters, those that reorder text, and what XML 1.0 or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_label = ""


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
