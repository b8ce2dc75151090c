"""A night's report as JSON and as JUnit XML, which docs/nightly.md describes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from junitparser import Error, Failure, Skipped, TestCase

from harness.analysis.reports.failures import summary
from harness.analysis.reports.junit import as_xml, attempt_case, bare_case, not_run_cases
from harness.core.text import printable
from harness.core.verdict import Outcome
from harness.nightly.changes import CaseChange, command_for
from harness.nightly.culprits import FailureGroup
from harness.nightly.night_report import NightReport, Trend
from harness.nightly.nights import Point
from harness.nightly.observation import READ_ERRORS, Observation
from harness.nightly.slowdowns import Slowdown
from harness.scenario.project import Project

REPORT_FORMAT = 1


def merged_junit(report: NightReport) -> str:
    """Returns one JUnit file for a night, with a failure or an error exactly if it is red."""
    return as_xml(_test_cases(report))


def _test_cases(report: NightReport) -> Iterator[TestCase]:
    numbers: Counter[str] = Counter()
    for change in sorted(report.changes, key=lambda change: change.case):
        extra = {"change": str(change.state)}
        if change.point is None:
            case = bare_case(change.case, 1, 0.0, extra)
            reason = printable(change.reason or "")
            gone = Failure(f"it was failing, and is {reason}", "not-run")
            case.result = [gone if change.is_red else Skipped(reason)]
            yield case
            continue
        for seen in change.point.attempts:
            numbers[seen.case] += 1
            yield _attempt(seen, numbers[seen.case], change, extra)
            yield from not_run_cases(seen.case, seen.verdict, numbers[seen.case])
    for change in report.changes:
        if report.max_slowdown:  # also when it passes, so that CI sees a slowdown end
            yield from _speed_case(change, numbers)
    for number, problem in enumerate(report.problems, 1):
        case = bare_case("the night is complete", number, 0.0, {})
        case.result = [Error(printable(problem), "incomplete")]
        yield case


def _speed_case(change: CaseChange, numbers: Counter[str]) -> Iterator[TestCase]:
    """Yields a test case for the speed of a case that passed."""
    if change.point and change.point.figures and not change.point.failures:
        numbers[name := f"{change.case} keeps its speed"] += 1
        case = bare_case(name, numbers[name], 0.0, {"change": str(change.state)})
        if change.slowdowns:
            case.result = [Failure("; ".join(map(str, change.slowdowns)), change.state)]
        yield case


def _attempt(seen: Observation, number: int, change: CaseChange, extra: dict[str, str]) -> TestCase:
    """Makes an attempt's test case. A new skip fails, and an error that was retried is skipped."""
    outcome = seen.verdict.outcome
    try:
        case = attempt_case(seen.attempt, number, extra)
    except READ_ERRORS:  # it has no manifest, or not one that can be described
        case = bare_case(seen.case, number, seen.seconds, extra)
        if seen.verdict.expected or outcome is Outcome.SKIPPED:
            case.result = [Skipped(seen.headline)]
        elif outcome is not Outcome.PASSED:
            case.result = [(Failure if seen.has_failed else Error)(seen.headline)]
    assert change.point
    if outcome is Outcome.SKIPPED and change.is_red and not change.point.runs:
        case.result = [Failure(f"it ran before, and is now skipped: {seen.headline}", "not-run")]
    elif outcome is Outcome.ERROR and change.point.attempts[-1].verdict.outcome is not outcome:
        case.result = [Skipped(f"tried again after an error: {seen.headline}")]
    return case


def report_json(report: NightReport, project: Project) -> dict[str, Any]:
    return {
        "format": REPORT_FORMAT,
        "outcome": "red" if report.exit_code else "green",
        "exit_code": report.exit_code,
        "night": report.tonight.id,
        "runs": [str(run.folder) for run in report.tonight.runs],
        "earlier_nights": len(report.history.nights),
        "problems": report.problems,
        "warnings": report.warnings,
        "cases": [_case(change) for change in report.changes],
        "failures": [_failure(group, project) for group in report.groups],
        "speed": [_shift(trend) for trend in report.shifts],
    }


def _case(change: CaseChange) -> dict[str, Any]:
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
        "slowdowns": [_slowdown(slowdown) for slowdown in change.slowdowns],
        "recording": str(seen.folder) if seen and seen.folder else None,
    }


def _failure(group: FailureGroup, project: Project) -> dict[str, Any]:
    return {
        "signature": group.failure.signature,
        "state": group.state,
        "summary": summary(group.failure),
        "kind": group.failure.kind,
        "role": group.failure.role,
        "replica": group.failure.replica,
        "rank": group.failure.rank,
        "cases": [change.case for change in group.changes],
        "shared": group.shared,
        "culprit": group.culprit.model_dump(exclude={"format"}) if group.culprit else None,
        "rerun": command_for(group.lead, project),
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


def _slowdown(slowdown: Slowdown) -> dict[str, Any]:
    return {
        "figure": slowdown.metric.name,
        "load": slowdown.metric.load,
        "value": slowdown.value,
        "baseline": slowdown.baseline,
        "nights": len(slowdown.points),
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
