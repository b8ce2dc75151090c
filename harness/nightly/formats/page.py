"""A night's report as one HTML file that needs nothing else."""

import base64
import gzip
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from harness.analysis.reports import failures
from harness.analysis.reports.terminal import facts, group_in_words
from harness.core.errors import UsageError
from harness.core.recording.format import COMBINED_LOG
from harness.core.recording.reader import Recording
from harness.core.text import counted, printable, shorten
from harness.core.verdict import Outcome
from harness.nightly.changes import CaseChange, command_for
from harness.nightly.formats import summary
from harness.nightly.formats.command_logs import CommandLog, command_logs
from harness.nightly.formats.excerpt import Lane, lanes_of
from harness.nightly.formats.plots import (
    Plot,
    TimelinePlot,
    cause_lane,
    cause_time,
    latency_plots,
    memory_plots,
    timelines,
    trend_plot,
)
from harness.nightly.formats.sparklines import COLUMNS, score_rows, speed_table
from harness.nightly.night_report import NightReport
from harness.nightly.nights import Night, Point
from harness.nightly.observation import READ_ERRORS
from harness.scenario.project import Project

NIGHTS_SHOWN, _VERSIONS_SHOWN = 30, 12
_NO_VERSION = "no vLLM"


# Bytes of log text, before compression. A browser unpacks a case's only when it is looked at.
_LOGS_OF_A_CASE, _LOGS_OF_A_PAGE = 8_000_000, 80_000_000
_OUTPUT_OF_A_CASE, _OUTPUT_OF_A_PAGE = 50_000, 1_000_000  # of commands, which is plain text
_TRENDS_OF_A_FAILURE = ("startup", "ttft_p99", "itl_p99", "throughput")
_MOST_SHIFTS_PLOTTED = 24


class Square(NamedTuple):
    """One night of one case in the grid."""

    kind: str
    title: str
    is_tonight: bool


@dataclass
class GridRow:
    """One case in the grid, with a cell of squares for each vLLM version."""

    change: CaseChange
    cells: list[list[Square]]


@dataclass
class Grid:
    """The page's table of cases and vLLM versions."""

    versions: list[str]  # the last one used comes last
    rows: list[GridRow]
    has_several_settings: bool


def grid_of(report: NightReport) -> Grid:
    nights = [*report.history.nights[1 - NIGHTS_SHOWN :], report.tonight]
    order = {night: number for number, night in enumerate(nights)}
    usual = {night: _first_version(night) for night in nights}
    last_used: dict[str, int] = {}
    rows = []
    for change in report.changes:
        cells: dict[str, list[Square]] = defaultdict(list)
        device = change.point.device if change.point else None
        idle = [p for p in report.history.named(change.case) if not p.runs and p.device == device]
        points = [*change.earlier, *idle, *filter(None, [change.point])]
        for point in sorted((p for p in points if p.night in order), key=lambda p: order[p.night]):
            version = str(point.build) if point.build else usual[point.night]
            last_used[version] = max(last_used.get(version, 0), order[point.night])
            cells[version].append(_square(point, point.night is report.tonight))
        rows.append((change, cells))
    versions = sorted(last_used, key=last_used.__getitem__)[-_VERSIONS_SHOWN:]
    cases = [change.case for change in report.changes]
    return Grid(
        versions,
        [GridRow(change, [cells[version] for version in versions]) for change, cells in rows],
        len(set(cases)) < len(cases),
    )


def _first_version(night: Night) -> str:
    """Returns the night's first vLLM, for cases that ended before they had one of their own."""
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


@dataclass
class FailureDetails:
    """The timelines, plots and logs that the page shows for one failed case."""

    timelines: list[TimelinePlot] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    logs: str | None = None  # JSON, compressed
    lines_shown: int = 0
    lines: int = 0
    commands: list[CommandLog] = field(default_factory=list)
    problem: str | None = None


class Page:
    """A night's HTML page. It reads the logs once, since a bisection has it written twice."""

    def __init__(self, report: NightReport, project: Project) -> None:
        self._news, self._project = report, project
        failing = [change for change in report.changes if change.shown_by]
        budget = min(_LOGS_OF_A_CASE, _LOGS_OF_A_PAGE // max(1, len(failing)))
        output = min(_OUTPUT_OF_A_CASE, _OUTPUT_OF_A_PAGE // max(1, len(failing)))
        self._details = {change: _details(change, budget, output) for change in failing}

    def html(self) -> str:
        report, style, script = self._news, _asset("page.css"), _asset("page.js")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        return (
            _environment()
            .get_template("page.html")
            .render(
                report=report,
                grid=grid_of(report),
                speed=speed_table(report),
                scores=score_rows(report),
                details=self._details,
                anchors={change: f"case-{n}" for n, change in enumerate(self._details, 1)},
                command_for=lambda change: command_for(change, self._project),
                trend_plots=self._trend_plots,
                memory_plots=memory_plots,
                soaks=self._soaks(),
                shift_plots=[(t, trend_plot(t)) for t in report.shifts[:_MOST_SHIFTS_PLOTTED]],
                style=Markup(style),
                script=Markup(script),
                script_digest=digest,
            )
        )

    def _soaks(self) -> list[tuple[str, list[Plot]]]:
        """Returns the memory plots of cases that passed a load long enough to have them."""
        points = (change.point for change in self._news.changes if not change.shown_by)
        passes = (point.passes[-1] for point in points if point and point.passes)
        return [(s.case, memory_plots(s.verdict.memory)) for s in passes if s.verdict.memory]

    def _trend_plots(self, change: CaseChange) -> list[Plot]:
        trends = self._news.trends.get(change, [])
        chosen = [t for t in trends if t.metric.name in _TRENDS_OF_A_FAILURE and not t.metric.load]
        return [trend_plot(trend) for trend in chosen if len(trend.samples) > 1]


def _details(change: CaseChange, budget: int, output: int) -> FailureDetails:
    """Reads a failed case's recording: `budget` bytes of its logs and `output` of its commands'."""
    seen, failure = change.shown_by, change.failure
    if not (seen and failure and seen.folder):
        return FailureDetails(problem="It has no recording that can be read.")
    folder = seen.folder / (seen.verdict.part or "")
    if not (folder / COMBINED_LOG).exists():
        return FailureDetails(problem="Its logs have been pruned or removed.")
    try:
        recording = Recording(folder)
        deciding = [number for number, _ in (*failure.chain, *failure.excerpt)]
        lanes = lanes_of(recording, {failure.line} if failure.line else set(), budget)
        views, blamed = timelines(recording, lanes, failure), cause_lane(lanes, failure)
        logs = {
            "origin": views[0].start,
            "moment": cause_time(recording, lanes, failure),
            "cause": failure.line,
            "deciding": deciding,
            "lanes": [_lane(lane, lane is blamed) for lane in lanes],
        }
        return FailureDetails(
            views,
            list(latency_plots(recording)),
            base64.b64encode(gzip.compress(json.dumps(logs).encode(), 6, mtime=0)).decode(),
            sum(len(lane.lines) for lane in lanes),
            sum(lane.total for lane in lanes),
            command_logs(recording, output),
        )
    except (*READ_ERRORS, UsageError) as error:  # the verdict is still worth a page
        return FailureDetails(problem=f"Its logs cannot be read ({type(error).__name__}: {error}).")


def _lane(lane: Lane, is_blamed: bool) -> dict[str, object]:
    return {
        "label": lane.label,
        "position": lane.position,
        "isBlamed": is_blamed,
        "lines": lane.lines,
    }


def _asset(name: str) -> str:
    return resources.files("harness.nightly.formats").joinpath("templates", name).read_text("utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("harness.nightly.formats"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.globals |= {"wording": summary, "failures": failures, "counted": counted}
    environment.globals |= {"NIGHTS_SHOWN": NIGHTS_SHOWN, "COLUMNS": COLUMNS}
    environment.globals |= {"facts": facts, "group_in_words": group_in_words}
    return environment
