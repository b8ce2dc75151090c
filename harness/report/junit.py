"""JUnit XML, with the same account of a failure as the terminal gets."""

from collections import Counter
from collections.abc import Sequence
from io import BytesIO

from junitparser import Error, Failure, JUnitXml, Properties, Property, Skipped, TestCase, TestSuite

from harness.judge.verdict import Outcome
from harness.report.attempt import Attempt
from harness.report.terminal import describe, headline
from harness.text import printable


def junit_xml(attempts: Sequence[Attempt]) -> str:
    suite = TestSuite("vllm-harness")
    numbers: Counter[str] = Counter()
    for attempt in attempts:
        numbers[attempt.case] += 1
        suite.add_testcase(_test_case(attempt, numbers[attempt.case]))
    document = JUnitXml()
    document.add_testsuite(suite)
    document.update_statistics()
    buffer = BytesIO()
    document.write(buffer)
    return buffer.getvalue().decode()


def _test_case(attempt: Attempt, number: int) -> TestCase:
    name, verdict = printable(attempt.case), attempt.verdict
    repeat = f" #{number}" if number > 1 else ""
    case = TestCase(name + repeat, name.partition("[")[0], round(attempt.seconds, 3))
    properties = Properties()
    for key, value in attempt.properties.items():
        properties.add_property(Property(key, printable(value)))
    case.append(properties)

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
        result = element(headline(attempt), verdict.root_cause.kind)
    result.text = describe(attempt)
    case.result = [result]
    return case
