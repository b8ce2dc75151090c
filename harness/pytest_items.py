"""Cases as pytest items, and their verdicts as pytest's outcomes."""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.errors import UsageError
from harness.judge.verdict import Outcome
from harness.options import OPTIONS
from harness.project import Project
from harness.report.attempt import Attempt
from harness.report.rates import failure_rates
from harness.report.terminal import describe, headline
from harness.scenario.cases import MARKS, Case, load_cases
from harness.settings import load_settings
from harness.text import printable, progress

if TYPE_CHECKING:
    from harness.run.session import Session

_RUNNER = "vllm-harness-runner"
_RESERVED_MARKS = {"skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings"}


def scenario_file(parent: pytest.Collector, path: Path, project: Project) -> pytest.Collector:
    plugins = parent.config.pluginmanager
    if not plugins.has_plugin(_RUNNER):
        plugins.register(_Runner(project), _RUNNER)
        for mark, meaning in MARKS.items():
            parent.config.addinivalue_line("markers", f"{mark}: {meaning}")
    return ScenarioFile.from_parent(parent, path=path)


class ScenarioFile(pytest.File):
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
    def __init__(self, *, case: Case, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case = case
        self.attempt: Attempt | None = None
        for mark in set(case.marks) - _RESERVED_MARKS:
            self.add_marker(mark)

    def runtest(self) -> None:
        runner = self.config.pluginmanager.get_plugin(_RUNNER)
        capture = self.config.pluginmanager.get_plugin("capturemanager")
        assert isinstance(runner, _Runner)
        if runner.session is None:
            pytest.fail("scenarios cannot share GPUs between xdist workers; use -n 0", False)
        # Pulls and installs take minutes, so their progress goes straight to the terminal.
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            progress("")
            attempts = list(runner.session.repeat(self.case))
        self.attempt = attempt = max(attempts, key=_gravity)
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


def _gravity(attempt: Attempt) -> tuple[bool, bool, bool]:
    verdict = attempt.verdict
    return verdict.is_unexpected_failure, verdict.outcome is Outcome.ERROR, verdict.expected


class _Runner:
    """The hooks that matter only once a scenario has been collected."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.session: Session | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        config = session.config
        is_selected = any(isinstance(item, CaseItem) for item in session.items)
        if not is_selected or config.option.collectonly or hasattr(config, "workerinput"):
            return
        from harness.run.session import Session

        options = {o.attribute: config.getoption(f"vllm_harness_{o.attribute}") for o in OPTIONS}
        try:
            self.session = Session(load_settings(self._project, options))
        except UsageError as error:
            raise pytest.UsageError(printable(str(error))) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CaseItem) and item.attempt and report.when == "call":
            verdict = item.attempt.verdict
            if verdict.outcome is Outcome.ERROR:
                report.when = "setup"  # pytest's only way to say "error, not failure"
            elif verdict.unexpected_pass:
                report.wasxfail = printable(verdict.reason or "")
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and self._has_only_skipped():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self.session and (results := self.session.results).attempts):
            return
        terminalreporter.section("vllm-harness")
        for attempt in results.attempts:
            lines = describe(attempt).splitlines()
            # pytest has shown these in full above.
            is_shown = attempt.verdict.root_cause and not attempt.verdict.expected
            terminalreporter.line("\n".join(lines[:1] if is_shown else lines))
        for rate in failure_rates(results.attempts):
            terminalreporter.line(printable(str(rate)))
        if self._has_only_skipped():
            terminalreporter.line("No selected scenario could run, so this run fails.", red=True)
        terminalreporter.line(printable(f"Results: {results.folder}"))

    def _has_only_skipped(self) -> bool:
        attempts = self.session.results.attempts if self.session else []
        return bool(attempts) and all(a.verdict.outcome is Outcome.SKIPPED for a in attempts)
