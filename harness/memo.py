"""Floods repeat their lines, so what is worked out for a line is worth keeping for a while."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

_Result = TypeVar("_Result")
_LONGEST_REMEMBERED = 1000


def remembering(function: Callable[[str], _Result]) -> Callable[[str], _Result]:
    remembered = lru_cache(maxsize=2048)(function)
    return lambda text: (remembered if len(text) <= _LONGEST_REMEMBERED else function)(text)
