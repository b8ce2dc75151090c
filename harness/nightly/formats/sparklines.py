"""The page's table of each case's speed over the nights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.analysis.reports.metric import OF_A_LOAD, Metric
from harness.nightly.changes import CaseChange
from harness.nightly.night_report import NightReport
from harness.nightly.nights import Night

NIGHTS_PLOTTED = 60
COLUMNS = [Metric(name) for name in ("startup", *OF_A_LOAD)]
_LEAST_SPAN = math.log(1.5)  # so that a little noise looks like little


class Sparkline(NamedTuple):
    """One figure of one case. Its x is the night's number, and its y a percentage from the top."""

    now: str
    span: str
    line: str  # an SVG path
    tonight: tuple[int, int] | None
    baseline: int | None  # of a lasting slowdown
    remark: str  # in words, what its colour says


class SpeedRow(NamedTuple):
    """One load of one case, with a cell for each of COLUMNS."""

    change: CaseChange
    load: int
    cells: list[Sparkline | None]


class SpeedTable(NamedTuple):
    """The nights that the lines span, and the cases that have a figure in any."""

    nights: list[Night]
    rows: list[SpeedRow]


def speed_table(report: NightReport) -> SpeedTable:
    nights = [*report.history.nights[1 - NIGHTS_PLOTTED :], report.tonight]
    order = {night: number for number, night in enumerate(nights)}
    return SpeedTable(nights, [row for c in report.changes for row in _rows(report, c, order)])


def _rows(report: NightReport, change: CaseChange, order: dict[Night, int]) -> Iterator[SpeedRow]:
    series: dict[Metric, dict[int, float]] = {}
    for point in (*change.earlier, change.point):
        if point and point.night in order:
            for metric, value in point.figures.items():
                series.setdefault(metric, {})[order[point.night]] = value
    unusual = (trend for trend in report.trends.get(change, ()) if trend.is_unusual)
    remarks = {trend.metric: "worse" if trend.is_worse else "better" for trend in unusual}
    baselines = {slowdown.metric: slowdown.baseline for slowdown in change.slowdowns}
    remarks |= dict.fromkeys(baselines, "too slow")
    lines = {
        metric: _sparkline(metric, values, len(order) - 1, baselines.get(metric), remarks)
        for metric, values in series.items()
    }
    for number, load in enumerate(sorted({m.load for m in lines if m.load is not None}) or [0]):
        startup = None if number else lines.get(COLUMNS[0])
        cells = [startup, *(lines.get(Metric(name, load)) for name in OF_A_LOAD)]
        if any(cells):
            yield SpeedRow(change, load, cells)


def _sparkline(
    metric: Metric,
    values: Mapping[int, float],
    tonight: int,
    baseline: float | None,
    remarks: Mapping[Metric, str],
) -> Sparkline:
    low, high = min(values.values()), max(values.values())
    logs = [math.log(value) for value in (low, high, baseline or low)]
    middle, span = (min(logs) + max(logs)) / 2, max(_LEAST_SPAN, max(logs) - min(logs))

    def y(value: float) -> int:
        return round(50 - 100 * (math.log(value) - middle) / span)

    ends = metric.format(low).removesuffix(" tokens/s"), metric.format(high)
    is_flat = metric.format(low) == ends[1]
    return Sparkline(
        metric.format(values[tonight]) if tonight in values else "none tonight",
        f"{'always' if len(values) > 1 else 'once'} {ends[1]}" if is_flat else " to ".join(ends),
        _path([(x, y(value)) for x, value in sorted(values.items())]),
        (tonight, y(values[tonight])) if tonight in values else None,
        y(baseline) if baseline else None,
        remarks.get(metric, ""),
    )


def _path(dots: Sequence[tuple[int, int]]) -> str:
    """Joins nights that follow each other. A step of length 0 draws a lone night as a dot."""
    nights = {x for x, _ in dots}
    return "".join(f" {x} {y}" if x - 1 in nights else f"M{x} {y} {x} {y}" for x, y in dots)
