"""One run of the campaign, and what a sound harness makes of it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Expected:
    outcomes: tuple[str, ...]
    kinds: tuple[str, ...] = ()  # of the root cause; none where it does not matter
    ranks: tuple[int | None, ...] = ()
    phase: str | None = None
    process: str = ""  # the end of its name


PASSES = Expected(("passed",))
MACHINE = Expected(("error",))
INTERRUPTED = Expected(("error",), ("interrupted",))


@dataclass(frozen=True)
class Trial:
    name: str
    runtime: str
    expected: Expected
    parallel: dict[str, int]
    faults: tuple[str, ...] = ()  # of the double
    timeouts: dict[str, float] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)  # further ones of the scenario
    node_per_rank: bool = False
    accident: str | None = None
    chance: float = 0.0  # between 0 and 1, for whatever its accident leaves to chance
