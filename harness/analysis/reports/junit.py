"""JUnit XML, with the same account of a failure as the terminal gets."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO

from junitparser import Error, Failure, JUnitXml, Properties, Property, Skipped, TestCase, TestSuite

from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.terminal import describe, headline, not_run_in_words
from harness.core.text import printable
from harness.core.verdict import Outcome, Verdict


def junit_xml(attempts: Sequence[Attempt], unfinished: Sequence[str] = ()) -> str:
    """Returns a run's XML, in which each case that is `unfinished` is an error."""
    cases = []
    numbers: Counter[str] = Counter()
    for attempt in attempts:
        numbers[attempt.case] += 1
        cases.append(attempt_case(attempt, numbers[attempt.case], {}))
        cases += not_run_cases(attempt.case, attempt.verdict, numbers[attempt.case])
    for name in unfinished:
        cases.append(bare_case(name, 1, 0.0, {}))
        cases[-1].result = [Error("the run has not come this far", "interrupted")]
    return as_xml(cases)


def not_run_cases(case_id: str, verdict: Verdict, number: int) -> list[TestCase]:
    """Returns a skipped test case for what --url left out, since CI shows no text of a pass."""
    if not verdict.not_run:
        return []
    case = bare_case(case_id, number, 0.0, {})
    case.name = f"{case.name}: the rest"
    skipped = Skipped(printable(not_run_in_words(verdict)), "not-run")
    skipped.text = printable("\n".join(map(": ".join, verdict.not_run.items())))
    case.result = [skipped]
    return [case]


def as_xml(cases: Iterable[TestCase]) -> str:
    suite = TestSuite("vllm-harness")
    for case in cases:
        for result in case.result:  # GitLab shows the text, and not the message
            result.text = result.text or result.message
        suite.append(case)
    document = JUnitXml()
    document.add_testsuite(suite)
    document.update_statistics()
    buffer = BytesIO()
    document.write(buffer)
    return buffer.getvalue().decode()


def bare_case(case_id: str, number: int, seconds: float, values: Mapping[str, str]) -> TestCase:
    """Returns a test case without a result. `number` counts the repeats of a case."""
    name = printable(case_id)
    repeat = f" #{number}" if number > 1 else ""
    case = TestCase(name + repeat, name.partition("[")[0], round(seconds, 3))
    properties = Properties()
    for key, value in values.items():
        properties.add_property(Property(key, printable(value)))
    case.append(properties)
    return case


def attempt_case(attempt: Attempt, number: int, extra: Mapping[str, str]) -> TestCase:
    verdict = attempt.verdict
    case = bare_case(attempt.case, number, attempt.seconds, {**attempt.properties, **extra})
    if verdict.outcome is Outcome.PASSED:
        case.system_out = describe(attempt)
        return case
    result: Skipped | Failure | Error
    if verdict.expected:  # as pytest writes it
        result = Skipped(f"known failure: {headline(attempt)}", "pytest.xfail")
    elif verdict.root_cause is None:
        result = Skipped(headline(attempt))
    else:
        element = Error if verdict.outcome is Outcome.ERROR else Failure
        result = element(headline(attempt), str(verdict.root_cause.kind))
    result.text = describe(attempt)
    case.result = [result]
    return case
