"""The grid of cases and vLLM versions. A cell has a square for each night."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from harness.history.changes import Change
from harness.history.news import News
from harness.history.nights import Night
from harness.history.series import Point
from harness.judge.verdict import Outcome
from harness.text import shorten

NIGHTS_SHOWN, _VERSIONS_SHOWN = 30, 12
_NO_VERSION = "no vLLM"


class Square(NamedTuple):
    kind: str
    title: str
    is_tonight: bool


@dataclass
class Row:
    change: Change
    cells: list[list[Square]]


@dataclass
class Grid:
    versions: list[str]  # the last one used comes last
    rows: list[Row]
    has_several_settings: bool


def grid_of(news: News) -> Grid:
    nights = [*news.history.nights[1 - NIGHTS_SHOWN :], news.tonight]
    order = {night: number for number, night in enumerate(nights)}
    usual = {night: _first_version(night) for night in nights}
    last_used: dict[str, int] = {}
    rows = []
    for change in news.changes:
        cells: dict[str, list[Square]] = defaultdict(list)
        device = change.point.device if change.point else None
        idle = [p for p in news.history.named(change.case) if not p.runs and p.device == device]
        points = [*change.earlier, *idle, *filter(None, [change.point])]
        for point in sorted((p for p in points if p.night in order), key=lambda p: order[p.night]):
            version = str(point.build) if point.build else usual[point.night]
            last_used[version] = max(last_used.get(version, 0), order[point.night])
            cells[version].append(_square(point, point.night is news.tonight))
        rows.append((change, cells))
    versions = sorted(last_used, key=last_used.__getitem__)[-_VERSIONS_SHOWN:]
    cases = [change.case for change in news.changes]
    return Grid(
        versions,
        [Row(change, [cells[version] for version in versions]) for change, cells in rows],
        len(set(cases)) < len(cases),
    )


def _first_version(night: Night) -> str:
    """For the cases that never came as far as having one."""
    return next((str(seen.build) for seen in night.observations if seen.build), _NO_VERSION)


def _square(point: Point, is_tonight: bool) -> Square:
    seen = (point.failures or [point.last])[-1]
    if not point.runs:
        kind = "skipped" if seen.verdict.outcome is Outcome.SKIPPED else "error"
    elif not point.failures:
        kind = "passed"
    elif all(failure.verdict.expected for failure in point.failures):
        kind = "known"
    else:
        kind = "mixed" if point.passes else "failed"
    what = f"failed {len(point.failures)} of {len(point.runs)}" if kind == "mixed" else kind
    why = "" if kind == "passed" else f": {shorten(seen.headline, 160)}"
    return Square(kind, f"{point.night.day}, {what}{why}", is_tonight)
