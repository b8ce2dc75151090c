"""A night's news as JSON. docs/nightly.md is its manual."""

from dataclasses import asdict
from typing import Any

from harness.history.changes import Change
from harness.history.entries import Entry
from harness.history.news import News
from harness.history.rerun import command_for
from harness.history.series import Point
from harness.history.speed import Trend
from harness.project import Project
from harness.report.failures import summary

NEWS_FORMAT = 1


def news_json(news: News, project: Project) -> dict[str, Any]:
    return {
        "format": NEWS_FORMAT,
        "outcome": "red" if news.exit_code else "green",
        "exit_code": news.exit_code,
        "night": news.tonight.id,
        "runs": [str(run.folder) for run in news.tonight.runs],
        "earlier_nights": len(news.history.nights),
        "problems": news.problems,
        "warnings": news.warnings,
        "cases": [_case(change) for change in news.changes],
        "failures": [_failure(entry, project) for entry in news.entries],
        "speed": [_shift(trend) for trend in news.shifts],
    }


def _case(change: Change) -> dict[str, Any]:
    point = change.point
    setting, seen = point and point.setting, change.shown_by or (point and point.last)
    return {
        "case": change.case,
        "state": change.state,
        "red": change.is_red,
        "device": setting.device if setting else None,
        "model": setting.model if setting else None,
        "hardware": setting.hardware if setting else None,
        "version": point.build.version if point and point.build else None,
        "signature": change.failure.signature if change.failure else None,
        "since": _night(change.since),
        "last_good": _night(change.last_good),
        "rate": asdict(change.rate) if change.rate else None,
        "reason": change.reason,
        "notes": change.notes,
        "recording": str(seen.folder) if seen and seen.folder else None,
    }


def _failure(entry: Entry, project: Project) -> dict[str, Any]:
    return {
        "signature": entry.failure.signature,
        "state": entry.state,
        "summary": summary(entry.failure),
        "kind": entry.failure.kind,
        "rank": entry.failure.rank,
        "cases": [change.case for change in entry.changes],
        "shared": entry.shared,
        "culprit": entry.culprit.model_dump(exclude={"format"}) if entry.culprit else None,
        "rerun": command_for(entry.lead, project),
    }


def _night(point: Point | None) -> dict[str, Any] | None:
    if point is None:
        return None
    return {
        "run": point.last.run.name,
        "started": point.night.started.isoformat(timespec="seconds"),
        "target": point.build.spec if point.build else None,
        "version": point.build.version if point.build else None,
    }


def _shift(trend: Trend) -> dict[str, Any]:
    return {
        "case": trend.case,
        "figure": trend.metric.name,
        "load": trend.metric.load,
        "value": trend.value,
        "median": trend.median,
        "usual": trend.usual,
        "samples": len(trend.samples),
        "worse": trend.is_worse,
    }
