"""The page's tables of each case's speed and scores over the nights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from harness.analysis.reports.metric import OF_A_LOAD, Metric
from harness.analysis.reports.scores import bounds_of, subject_of
from harness.core.verdict import Score
from harness.nightly.changes import CaseChange
from harness.nightly.night_report import NightReport
from harness.nightly.nights import Night

NIGHTS_PLOTTED = 60
COLUMNS = [Metric(name) for name in ("startup", *OF_A_LOAD)]
_LEAST_SPAN = math.log(1.5)  # so that a little noise looks like little
_LEAST_SCORE_SPAN = 0.2  # of the highest score, for the same reason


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


class ScoreRow(NamedTuple):
    """One score of one case."""

    change: CaseChange
    subject: str
    cell: Sparkline
    bounds: str


def _nights(report: NightReport) -> list[Night]:
    return [*report.history.nights[1 - NIGHTS_PLOTTED :], report.tonight]


def score_rows(report: NightReport) -> list[ScoreRow]:
    """Failed nights count too, since a drop is what the line is there to show."""
    order, rows = {night: number for number, night in enumerate(_nights(report))}, []
    for change in report.changes:
        series: dict[str, dict[int, list[Score]]] = {}
        points = (p for p in (*change.earlier, change.point) if p and p.night in order)
        for point in points:
            for score in (score for seen in point.runs for score in seen.verdict.scores):
                series.setdefault(score.name, {}).setdefault(order[point.night], []).append(score)
        for nights in series.values():
            last = nights[max(nights)][-1]
            bounds = (f"{last.samples} samples; " if last.samples else "") + bounds_of(last)
            rows.append(
                ScoreRow(change, subject_of(last), _of_scores(nights, len(order) - 1), bounds)
            )
    return rows


def _of_scores(nights: Mapping[int, list[Score]], tonight: int) -> Sparkline:
    values = {x: fmean(score.value for score in scores) for x, scores in nights.items()}
    last, low, high = nights[max(nights)][-1], min(values.values()), max(values.values())
    bound = next(
        (b for b in (last.fails_below, last.reference_value, last.max) if b is not None), None
    )
    ends = [low, high, low if bound is None else bound]
    middle = (min(ends) + max(ends)) / 2
    span = max(max(ends) - min(ends), _LEAST_SCORE_SPAN * abs(high)) or 1

    def y(value: float) -> int:
        return round(50 - 100 * (value - middle) / span)

    once = "always" if len(values) > 1 else "once"
    return Sparkline(
        f"{values[tonight]:.4g}" if tonight in values else "none tonight",
        f"{once} {low:.4g}" if low == high else f"{low:.4g} to {high:.4g}",
        _path([(x, y(value)) for x, value in sorted(values.items())]),
        (tonight, y(values[tonight])) if tonight in values else None,
        None if bound is None else y(bound),
        "failed" if any(score.has_failed for score in nights.get(tonight, ())) else "",
    )


def speed_table(report: NightReport) -> SpeedTable:
    nights = _nights(report)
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
