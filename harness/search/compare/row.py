"""One line of a comparison's table, and the statistical tests that decide it."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from fractions import Fraction
from functools import cache
from typing import Any


class Judgement(StrEnum):
    """What a row, or a whole case, says about NEW beside OLD."""

    SAME = "same"
    NO_WORSE = "no-worse"
    BETTER = "better"
    CHANGED = "changed"
    UNCERTAIN = "uncertain"
    NOT_COMPARED = "not-compared"
    SUSPECT = "suspect"  # only NEW went wrong, but too seldom to show that OLD never does
    REGRESSION = "regression"
    # Only of verdicts:
    KNOWN = "known-failure"
    FAILS_ON_BOTH = "fails-on-both"
    ERROR = "error"
    FIXED = "fixed"
    NOT_FIXED = "not-fixed"
    FAILS_DIFFERENTLY = "fails-differently"
    UNPROVEN = "unproven"
    NOT_REPRODUCED = "does-not-reproduce"


@dataclass(frozen=True)
class Row:
    """One line of the table: what was compared, both values, and the judgement."""

    name: str
    label: str
    old: str
    new: str
    judgement: Judgement
    change: str = ""
    notes: list[str] = field(default_factory=list)
    numbers: dict[str, Any] = field(default_factory=dict)
    when: str | None = None  # how `bisect` tells the difference; empty for a plain failure
    is_open: bool = False  # one more launch of each side may change the answer
    is_missing: bool = False  # it is not compared, though the case should have given it


def student_tail(t: float, freedom: int) -> float:
    """Returns the tail of Student's distribution beyond `t`, for whole degrees of freedom."""
    angle, is_odd = math.atan(t / math.sqrt(freedom)), freedom % 2
    total, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = math.sin(angle) * total
    return (1 - (2 / math.pi * (angle + within) if is_odd else within)) / 2


@cache
def student_bound(tail: float, freedom: int) -> float:
    """Returns the `t` whose `student_tail` is `tail`."""
    low, high = 0.0, 1e9
    for _ in range(70):
        middle = (low + high) / 2
        low, high = (middle, high) if student_tail(middle, freedom) > tail else (low, middle)
    return high


def surely_more(failures: int, runs: int, other_failures: int, other_runs: int) -> float:
    """Returns the confidence that the first side fails more often, by Fisher's exact test.

    It holds whatever the rate is, so a rate that few runs have measured is not taken as known.
    """
    total = failures + other_failures
    ways = sum(
        math.comb(runs, own) * math.comb(other_runs, total - own)
        for own in range(failures, min(runs, total) + 1)
    )
    return float(1 - Fraction(ways, math.comb(runs + other_runs, total)))


def rate_ruled_out(clean_runs: int, confidence: float) -> float:
    """Returns the lowest failure rate that so many clean runs rule out."""
    return float(1 - (1 - confidence) ** (1 / clean_runs))
