"""Cases as pytest items, and their verdicts as pytest's outcomes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import pytest

from harness.analysis.reports.attempt import Attempt, failure_rates
from harness.analysis.reports.terminal import describe, headline
from harness.core.errors import UsageError
from harness.core.text import printable
from harness.core.verdict import Outcome
from harness.scenario.cases import Case, load_cases

RUNNER = "vllm-harness-runner"
_RESERVED_MARKS = {"skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings"}


def progress_shown(config: pytest.Config) -> AbstractContextManager[object]:
    """Suspends pytest's capture, since pulls and installs take minutes."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else nullcontext()


class ScenarioFile(pytest.File):
    """A scenario file, which is collected as one item for each case."""

    def collect(self) -> Iterator[pytest.Item]:
        try:
            cases = load_cases(self.path)
        except UsageError as error:
            raise self.CollectError(printable(str(error))) from None
        for tag in {tag for case in cases for tag in case.scenario.tags} - _RESERVED_MARKS:
            self.config.addinivalue_line("markers", f"{tag}: a scenario's tag")
        for case in cases:
            yield CaseItem.from_parent(self, name=case.id, case=case)


class CaseItem(pytest.Item):
    """One case as a test. It reports the worst of the case's attempts."""

    def __init__(self, *, case: Case, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case = case
        self.attempt: Attempt | None = None
        self.is_done = False
        for mark in set(case.marks) - _RESERVED_MARKS:
            self.add_marker(mark)

    def runtest(self) -> None:
        runner = self.config.pluginmanager.get_plugin(RUNNER)
        assert runner
        with progress_shown(self.config):
            attempts: list[Attempt] = runner.run(self.case)
        self.attempt = attempt = max(attempts, key=_severity)
        self.user_properties += [("failure_rate", rate.rate) for rate in failure_rates(attempts)]
        self.user_properties += [(k, printable(v)) for k, v in attempt.properties.items()]
        verdict = attempt.verdict
        if verdict.outcome is Outcome.SKIPPED:
            raise pytest.skip.Exception(headline(attempt), _use_item_location=True)
        if verdict.expected:
            pytest.xfail(headline(attempt))
        if verdict.outcome is not Outcome.PASSED:
            pytest.fail(describe(attempt).partition(f"{attempt.case}: ")[2], pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def _severity(attempt: Attempt) -> tuple[bool, bool, bool]:
    verdict = attempt.verdict
    return verdict.is_unexpected_failure, verdict.outcome is Outcome.ERROR, verdict.expected
