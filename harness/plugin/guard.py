"""Keeps pytest from reporting green where no server has passed. It loads in every project."""

from collections.abc import Generator
from typing import Any

import pytest

from harness.scenario.options import OPTIONS

FIXTURE, MARK = "vllm_server", "vllm_scenario"
CANNOT_RUN = "vllm-harness cannot run this here"
# In the stash while pytest is asked what it ignores, so that the plugin does not overrule it.
IS_ASKING_PYTEST: pytest.StashKey[bool] = pytest.StashKey()

# False from the first server's start on. A fixture sees no exception of its test's, nor Ctrl-C.
IS_INTERRUPTED: pytest.StashKey[bool] = pytest.StashKey()
_WHOLE_RUN = "vllm-harness::the run is complete"
_ONLY_FOR_SCENARIOS = ("repeat", "retries", "shard")


class ServerFault(pytest.fail.Exception):  # type: ignore[name-defined, misc]
    """A failure of the fixture's server or of its set-up, which no `xfail` mark excuses."""


def fail_the_run(session: pytest.Session, reason: str) -> None:
    """Sets the exit code, and reports an error, since `--junitxml` knows no exit code."""
    if session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    if not session.testsfailed:
        report = pytest.TestReport(
            _WHOLE_RUN, ("vllm-harness", 0, "the run"), {}, "failed", reason, "setup"
        )
        session.config.hook.pytest_runtest_logreport(report=report)


class Guard:
    """Hooks that fail a run whose servers were all skipped, interrupted or hidden by `xfail`."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._has_served = self._has_skipped = self._has_scenarios = self._has_others = False

    def pytest_keyboard_interrupt(self) -> None:
        if IS_INTERRUPTED in self._config.stash:
            self._config.stash[IS_INTERRUPTED] = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Keeps an `xfail` mark from excusing a test's server. Only a `known_failure` does."""
        report = yield
        if call.excinfo and hasattr(report, "wasxfail") and _holds_a_fault(call.excinfo.value):
            del report.wasxfail
            report.outcome = "failed"
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "setup" or report.nodeid == _WHOLE_RUN:
            return
        if MARK in report.keywords:
            self._has_served |= not report.skipped or hasattr(report, "wasxfail")
            self._has_skipped |= report.skipped and CANNOT_RUN in str(report.longrepr)
        elif report.nodeid.partition("::")[0].endswith(".py"):
            self._has_others = True
        else:
            self._has_scenarios = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workerinput"):
            return
        if self._has_skipped and not self._has_served:
            fail_the_run(session, f"No {FIXTURE} could run, so this run fails.")
        was_serving = self._has_served or IS_INTERRUPTED in self._config.stash
        if was_serving and session.exitstatus == pytest.ExitCode.INTERRUPTED:
            fail_the_run(session, "The run was interrupted.")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        given = [o for o in OPTIONS if self._config.getoption(o.pytest_dest)]
        if self._has_served or self._has_skipped:
            given = [option for option in given if option.attribute in _ONLY_FOR_SCENARIOS]
        elif not self._has_others:
            return
        if given and not self._has_scenarios:
            flags = ", ".join(option.pytest_flag for option in given)
            terminalreporter.line(
                f"No scenario was selected, so nothing used {flags}.", yellow=True
            )


def _holds_a_fault(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):  # of several fixtures' ends
        return any(map(_holds_a_fault, error.exceptions))
    return isinstance(error, ServerFault)
