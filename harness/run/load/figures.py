"""The named figures that a load's own command reports, as JSON in a file."""

import json
import math
import re
from pathlib import Path
from typing import Any

from harness.core.recording.format import PatternCounts
from harness.core.text import shorten
from harness.scenario.load import FIGURE_NAME

_MOST_FIGURES, _MOST_BYTES = 100, 8 << 20


def figures_in(file: Path) -> PatternCounts:
    """Gives the event's fields for what the command wrote, if it wrote anything."""
    if not file.is_file():
        return {}
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        written = json.loads(file.read_bytes(), parse_int=float)
        if not isinstance(written, dict) or len(written) > _MOST_FIGURES:
            raise ValueError(f'it is no object of up to {_MOST_FIGURES} keys, like {{"f1": 0.8}}')
    except (OSError, ValueError, RecursionError) as error:
        return {"figures_error": shorten(str(error), 300)}
    fields: PatternCounts = {"figures": {}}
    for name, value in written.items():
        try:
            fields["figures"][name] = _figure(name, value)
        except ValueError as error:  # another figure may still be out of bounds
            fields.setdefault("figures_error", shorten(str(error), 300))
    return fields


def _figure(name: str, value: Any) -> float | list[float] | None:
    """Gives a number, each sample's score, or None for NaN and infinity."""
    if not re.fullmatch(FIGURE_NAME, name):
        raise ValueError(f"{name!r} is no name; use up to 64 letters, digits and _")
    numbers = value if isinstance(value, list) else [value]
    if not numbers or not all(one is None or isinstance(one, float | bool) for one in numbers):
        raise ValueError(f"{name} is neither a number nor a list of scores")
    if not all(one is not None and math.isfinite(one) for one in numbers):
        return None
    if not isinstance(value, list):
        return float(value)
    if not all(0 <= one <= 1 for one in numbers):
        raise ValueError(f"{name} is a list, so each sample must score between 0 and 1")
    return [*map(float, numbers)]
