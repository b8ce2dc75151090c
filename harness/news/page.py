"""A night's news as one HTML file that needs nothing else."""

import base64
import gzip
import hashlib
import json
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from harness.errors import UsageError
from harness.history.changes import Change
from harness.history.news import News
from harness.history.recordings import DAMAGE
from harness.history.rerun import command_for
from harness.news import wording
from harness.news.excerpt import Lane, lanes_of
from harness.news.grid import NIGHTS_SHOWN, grid_of
from harness.news.plots import Plot, latency_plots, trend_plot
from harness.news.timeline import Timeline, cause_lane, cause_time, timelines
from harness.project import Project
from harness.record.format import COMBINED_LOG
from harness.record.reader import Recording
from harness.report import failures
from harness.report.evidence import facts, group_in_words
from harness.text import counted, printable

# Bytes of log text, before compression. A browser unpacks a case's only when it is looked at.
_LOGS_OF_A_CASE, _LOGS_OF_A_PAGE = 8_000_000, 80_000_000
_TRENDS_OF_A_FAILURE = ("startup", "ttft_p99", "itl_p99", "throughput")
_MOST_SHIFTS_PLOTTED = 24


@dataclass
class Evidence:
    timelines: list[Timeline] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    logs: str | None = None  # JSON, compressed
    lines_shown: int = 0
    lines: int = 0
    trouble: str | None = None


class Page:
    """Keeps what it has read of the logs, since a search has the page written twice."""

    def __init__(self, news: News, project: Project) -> None:
        self._news, self._project = news, project
        failing = [change for change in news.changes if change.shown_by]
        budget = min(_LOGS_OF_A_CASE, _LOGS_OF_A_PAGE // max(1, len(failing)))
        self._evidence = {change: _evidence(change, budget) for change in failing}

    def html(self) -> str:
        news, style, script = self._news, _asset("page.css"), _asset("page.js")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        return (
            _environment()
            .get_template("page.html")
            .render(
                news=news,
                grid=grid_of(news),
                evidence=self._evidence,
                anchors={change: f"case-{n}" for n, change in enumerate(self._evidence, 1)},
                command_for=lambda change: command_for(change, self._project),
                trend_plots=self._trend_plots,
                shift_plots=[(t, trend_plot(t)) for t in news.shifts[:_MOST_SHIFTS_PLOTTED]],
                style=Markup(style),
                script=Markup(script),
                script_digest=digest,
            )
        )

    def _trend_plots(self, change: Change) -> list[Plot]:
        trends = self._news.trends.get(change, [])
        chosen = [t for t in trends if t.metric.name in _TRENDS_OF_A_FAILURE and not t.metric.load]
        return [trend_plot(trend) for trend in chosen if len(trend.samples) > 1]


def _evidence(change: Change, budget: int) -> Evidence:
    seen, failure = change.shown_by, change.failure
    if not (seen and failure and seen.folder):
        return Evidence(trouble="It has no recording that can be read.")
    folder = seen.folder / (seen.verdict.part or "")
    if not (folder / COMBINED_LOG).exists():
        return Evidence(trouble="Its logs have been pruned or removed.")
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
        return Evidence(
            views,
            list(latency_plots(recording)),
            base64.b64encode(gzip.compress(json.dumps(logs).encode(), 6, mtime=0)).decode(),
            sum(len(lane.lines) for lane in lanes),
            sum(lane.total for lane in lanes),
        )
    except (*DAMAGE, UsageError) as error:  # the verdict is still worth a page
        return Evidence(trouble=f"Its logs cannot be read ({type(error).__name__}: {error}).")


def _lane(lane: Lane, is_blamed: bool) -> dict[str, object]:
    return {
        "label": lane.label,
        "position": lane.position,
        "isBlamed": is_blamed,
        "lines": lane.lines,
    }


def _asset(name: str) -> str:
    return resources.files("harness.news").joinpath("templates", name).read_text("utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("harness.news"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.globals |= {"wording": wording, "failures": failures, "counted": counted}
    environment.globals |= {"NIGHTS_SHOWN": NIGHTS_SHOWN}
    environment.globals |= {"facts": facts, "group_in_words": group_in_words}
    return environment
