"""One JUnit file for a night. It holds a failure or an error exactly if the night is red."""

from collections import Counter
from collections.abc import Iterator

from junitparser import Error, Failure, Skipped, TestCase

from harness.history.changes import Change
from harness.history.news import News
from harness.history.observation import Observation
from harness.history.recordings import DAMAGE
from harness.judge.verdict import Outcome
from harness.report.junit import as_xml, attempt_case, bare_case
from harness.text import printable


def merged_junit(news: News) -> str:
    return as_xml(_test_cases(news))


def _test_cases(news: News) -> Iterator[TestCase]:
    numbers: Counter[str] = Counter()
    for change in sorted(news.changes, key=lambda change: change.case):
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
    for number, problem in enumerate(news.problems, 1):
        case = bare_case("the night is complete", number, 0.0, {})
        case.result = [Error(printable(problem), "incomplete")]
        yield case


def _attempt(seen: Observation, number: int, change: Change, extra: dict[str, str]) -> TestCase:
    outcome = seen.verdict.outcome
    try:
        case = attempt_case(seen.attempt, number, extra)
    except DAMAGE:  # it has no manifest, or not one that can be described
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
