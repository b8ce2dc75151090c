"""Slowdowns that last, for `report --max-slowdown`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from statistics import median
from typing import Self

from harness.analysis.reports.metric import Metric
from harness.core.errors import UsageError
from harness.core.text import counted
from harness.nightly.nights import Point
from harness.scenario.settings import parse_day

LEAST_SAMPLES = 5
_LASTING = 3  # nights in a row
_WINDOW = 20  # nights
MAD_TO_SIGMA = 1.4826
_LEAST_SECONDS = {"startup": 1.0, "throughput": 0.0}
_LEAST_LATENCY = 0.001


@dataclass(frozen=True)
class SlowdownLimit:
    """How much slower a figure may stay, and the day up to which slowdowns are accepted."""

    percent: float
    accepted: date = date.min

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?)%(?:@(.*))?", text)
        if not (found and float(found[1])):
            raise UsageError(f"--max-slowdown: write it like 20% or 20%@2026-03-14, not '{text}'")
        day = date.min if found[2] is None else parse_day(found[2], "--max-slowdown")
        if day > datetime.now(UTC).date():
            raise UsageError(f"--max-slowdown: {day} would accept slowdowns that are yet to come")
        return cls(float(found[1]), day)


@dataclass(frozen=True)
class Slowdown:
    """A figure that has been worse than its baseline for several nights, tonight included."""

    metric: Metric
    baseline: float
    points: Sequence[Point]  # since it began

    @property
    def value(self) -> float:
        return self.points[-1].figures[self.metric]

    def __str__(self) -> str:
        show, nights = self.metric.format, counted(len(self.points), "night")
        return (
            f"{self.metric} has been slow for {nights}, and is {show(self.value)} against "
            f"{show(self.baseline)} ({self.value / self.baseline - 1:+.0%})"
        )


def least_difference(metric: Metric) -> float:
    """Returns the smallest change of a figure that is worth a word, in its own unit."""
    return _LEAST_SECONDS.get(metric.name, _LEAST_LATENCY)


def slowdowns_in(points: Sequence[Point], limit: SlowdownLimit) -> Iterator[Slowdown]:
    """Yields the slowdowns that last until the last of a case's `points`."""
    measured: dict[Metric, list[Point]] = defaultdict(list)
    for point in points:
        for metric in point.figures:
            measured[metric].append(point)
    for metric in points[-1].figures:
        watch = Watch(metric, limit.percent)
        for point in measured[metric]:
            watch.add(point.figures[metric], point.night.started.date() <= limit.accepted)
        if nights := watch.nights_slow:
            yield Slowdown(metric, watch.baseline, measured[metric][-nights:])


class Watch:
    """Follows one figure through its nights, on a log scale on which more is slower.

    The baseline is the best median that _WINDOW nights in a row have had, so that small steps add
    up. Slow nights never enter it.
    """

    def __init__(self, metric: Metric, percent: float) -> None:
        self._sign, self._least = -1 if metric.name == "throughput" else 1, least_difference(metric)
        self._allowed = math.log1p(percent / 100)
        self._usual: list[float] = []
        self._slow: list[float] = []
        self._is_accepted = False  # the slow nights
        self._level = math.inf

    @property
    def baseline(self) -> float:
        return math.exp(self._sign * self._level)

    @property
    def nights_slow(self) -> int:
        """For how many nights a slowdown has lasted, or 0 if there is none."""
        return len(self._slow) if len(self._slow) >= _LASTING else 0

    def add(self, value: float, is_accepted: bool = False) -> None:
        """Takes a night's value. A slowdown that begins on an accepted night is the baseline."""
        cost = self._sign * math.log(value)
        if not self._is_slow(cost):
            # The nights of a slowdown that has been fixed say nothing of the usual noise.
            self._admit([cost] if self.nights_slow else [*self._slow, cost])
            return
        self._is_accepted = self._is_accepted if self._slow else is_accepted
        self._slow.append(cost)
        if self.nights_slow and self._is_accepted:
            self._usual, self._level = [], math.inf
            self._admit(self._slow)

    def _is_slow(self, cost: float) -> bool:
        excess = cost - self._level
        if self.nights_slow:  # a lucky night must not end a slowdown that is near the limit
            gain = median(self._slow[-_WINDOW:]) - cost
            is_near = gain < self._allowed * 2 / 3 and excess > self._allowed / 3
            return excess > self._allowed or is_near
        if excess <= self._allowed or self.baseline * math.expm1(excess) <= self._least:
            return False
        recent = self._usual[-3 * _WINDOW :]
        centre = median(recent)
        sigma = MAD_TO_SIGMA * median(abs(usual - centre) for usual in recent)
        # Few samples often understate the spread.
        return excess > sigma * (3.5 + 10 / len(recent))

    def _admit(self, costs: list[float]) -> None:
        self._usual, self._slow = self._usual + costs, []
        if len(self._usual) >= LEAST_SAMPLES:
            level = median(self._usual[-_WINDOW:])
            # The median of a few nights may be lucky, and so is not kept.
            self._level = min(level, self._level) if len(self._usual) > _WINDOW else level
