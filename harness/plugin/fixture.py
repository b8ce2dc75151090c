"""The `vllm_server` fixture. It loads in every project, so the rest is imported only on need."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from harness.plugin.names import CANNOT_RUN, FIXTURE, MARK

if TYPE_CHECKING:
    from harness import Server


def pytest_configure(config: pytest.Config) -> None:
    meaning = f"{MARK}(name, scope='function'): the scenario that the {FIXTURE} fixture starts"
    config.addinivalue_line("markers", meaning)
    config.pluginmanager.register(_SomeMustRun())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if mark := metafunc.definition.get_closest_marker(MARK):
        from harness.plugin.serving import parametrize

        parametrize(metafunc, mark)


@pytest.fixture
def vllm_server(request: pytest.FixtureRequest) -> Iterator["Server"]:
    """A running vLLM server, of the scenario that the test's `vllm_scenario` mark names.

    After the test, it gets the scenario's load, is stopped, and is judged.
    """
    from harness.plugin.serving import serve_for

    yield from serve_for(request)


class _SomeMustRun:
    """As with scenarios, a run in which no server could start is not green."""

    def __init__(self) -> None:
        self._has_skipped = self._has_run = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "setup" and MARK in report.keywords:
            self._has_run |= report.passed or hasattr(report, "wasxfail")
            self._has_skipped |= report.skipped and CANNOT_RUN in str(report.longrepr)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._has_skipped and not self._has_run and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._has_skipped and not self._has_run:
            terminalreporter.line(f"No {FIXTURE} could run, so this run fails.", red=True)
