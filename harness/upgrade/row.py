"""One line of the table."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Judgement(StrEnum):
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
