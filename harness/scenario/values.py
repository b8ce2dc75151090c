"""Kinds of value that several sections of a scenario share."""

import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|sec|m|min|h)?")
_SECONDS = {None: 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_SWITCH_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


def _seconds(value: Any) -> float:
    if type(value) is float and 0 < value < math.inf:  # Python may print it with an exponent
        return value
    found = _DURATION.fullmatch(str(value).strip().lower())
    if found is None or not 0 < float(found[1]) < math.inf:
        raise ValueError(f"{value!r} is not a positive duration; write it like 90s, 15m or 1h")
    return float(found[1]) * _SECONDS[found[2]]


def lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def switch(value: Any) -> Any:
    return _SWITCH_WORDS.get(value.lower(), value) if isinstance(value, str) else value


Duration = Annotated[float, BeforeValidator(_seconds)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
