"""Startup time, latency and throughput, each beside its own recent spread."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from harness.history.flakiness import WINDOW
from harness.history.observation import Observation
from harness.history.series import Point
from harness.report.metric import OF_A_LOAD, Metric

LEAST_SAMPLES = 5
_LEAST_FACTOR = 1.1
_FACTOR_WITHOUT_SPREAD = 1.25
_LEAST_SECONDS = {"startup": 1.0, "throughput": 0.0}
_LEAST_LATENCY = 0.001
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Trend:
    case: str
    metric: Metric
    samples: list[float]  # before tonight, oldest first
    value: float | None  # tonight's
    usual: tuple[float, float] | None  # None while there are too few samples

    @property
    def median(self) -> float:
        return median(self.samples)

    @property
    def is_unusual(self) -> bool:
        return bool(self.value and self.usual and not self.usual[0] <= self.value <= self.usual[1])

    @property
    def ratio(self) -> float:
        return (self.value or self.median) / self.median

    @property
    def is_worse(self) -> bool:
        return (self.ratio < 1) == (self.metric.name == "throughput")


def trends(point: Point, earlier: Sequence[Point], is_pair: bool) -> Iterator[Trend]:
    """A night is one sample. Where only two runs are compared, each attempt is."""
    alike = [p for p in earlier[-3 * WINDOW :] if p.passes][-WINDOW:]
    groups = [[s] for p in alike for s in p.passes] if is_pair else [p.passes for p in alike]
    samples: dict[Metric, list[float]] = defaultdict(list)
    for group in groups:
        for metric, value in _medians(group).items():
            samples[metric].append(value)
    tonight = _medians(point.passes)
    for metric, values in samples.items():
        has_range = is_pair or len(values) >= LEAST_SAMPLES
        usual = usual_range(metric, values) if has_range else None
        yield Trend(point.case, metric, values, tonight.get(metric), usual)


def usual_range(metric: Metric, values: Sequence[float]) -> tuple[float, float]:
    """By the median and its deviation, which one odd night does not move; on a log scale."""
    logs = list(map(math.log, values))
    centre, factor = median(logs), _FACTOR_WITHOUT_SPREAD
    if len(values) >= LEAST_SAMPLES:
        sigma = _MAD_TO_SIGMA * median(abs(value - centre) for value in logs)
        # Few samples often understate the spread.
        factor = max(_LEAST_FACTOR, math.exp(min(50, sigma * (4 + 30 / len(values)))))
    middle, least = math.exp(centre), _LEAST_SECONDS.get(metric.name, _LEAST_LATENCY)
    return max(0, min(middle / factor, middle - least)), max(middle * factor, middle + least)


def _medians(attempts: Iterable[Observation]) -> dict[Metric, float]:
    values: dict[Metric, list[float]] = defaultdict(list)
    for seen in attempts:
        figures = {Metric("startup"): seen.startup_seconds}
        for number, load in enumerate(seen.verdict.load):
            figures |= {Metric(name, number): getattr(load, name) for name in OF_A_LOAD}
        for metric, value in figures.items():
            if value and 0 < value < math.inf:
                values[metric].append(value)
    return {metric: median(found) for metric, found in values.items()}
