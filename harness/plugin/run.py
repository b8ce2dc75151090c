"""The hooks of a pytest run with scenarios: alone, as xdist's controller, or as a worker."""

import shutil
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.analysis.reports.attempt import Attempt, failure_rates
from harness.analysis.reports.terminal import describe
from harness.backends.agent.supervisor import scratch
from harness.core.errors import UsageError
from harness.core.live_view import live_view
from harness.core.recording.format import write_json
from harness.core.text import label_progress, printable, progress
from harness.core.verdict import Outcome
from harness.plugin.guard import fail_the_run
from harness.plugin.items import RUNNER, CaseItem, ScenarioFile
from harness.run.interrupts import signals_interrupt
from harness.run.order import shard_of
from harness.scenario.cases import MARKS, Case
from harness.scenario.options import OPTIONS
from harness.scenario.project import Project
from harness.scenario.settings import Settings, load_settings

if TYPE_CHECKING:
    from harness.run.session import Session

_FOR_WORKERS = "vllm_harness"


def scenario_file(parent: pytest.Collector, path: Path, project: Project) -> pytest.Collector:
    """Returns a file's collector. The first call registers the hooks that run cases."""
    plugins = parent.config.pluginmanager
    if not plugins.has_plugin(RUNNER):
        plugins.register(CaseRunner(parent.config, project), RUNNER)
        for mark, meaning in MARKS.items():
            parent.config.addinivalue_line("markers", f"{mark}: {meaning}")
    return ScenarioFile.from_parent(parent, path=path)


def settings_of(config: pytest.Config, project: Project) -> Settings:
    options = {o.attribute: config.getoption(o.pytest_dest) for o in OPTIONS}
    try:
        return load_settings(project, options)
    except UsageError as error:
        raise pytest.UsageError(printable(str(error))) from None


def new_session(config: pytest.Config, project: Project, joining: Path | None = None) -> "Session":
    """Starts a session, or with `joining` takes part in the one that has this results folder."""
    from harness.run.results import ResultsFolder
    from harness.run.session import Session

    try:
        return Session(
            settings_of(config, project), ResultsFolder.join(joining) if joining else None
        )
    except UsageError as error:
        raise pytest.UsageError(printable(str(error))) from None


class _Owner:
    """The hooks of the process that owns the results folder and decides the exit code."""

    session: "Session | None" = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not (self.session and (results := self.session.results).shared):
            return
        results.refresh()
        if session.exitstatus == pytest.ExitCode.INTERRUPTED:
            fail_the_run(session, "The run was interrupted.")
            return
        if results.exit_code:
            is_idle = all(a.verdict.outcome is Outcome.SKIPPED for a in results.attempts)
            which = "No selected scenario could run" if is_idle else "Not every case has passed"
            fail_the_run(session, f"{which}, so this run fails.")
        results.end()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self.session and (attempts := self.session.results.in_order)):
            return
        terminalreporter.section("vllm-harness")
        for attempt in attempts:
            lines = describe(attempt).splitlines()
            # pytest has shown these in full above.
            is_shown = attempt.verdict.root_cause and not attempt.verdict.expected
            terminalreporter.line("\n".join(lines[:1] if is_shown else lines))
        for rate in failure_rates(attempts):
            terminalreporter.line(printable(str(rate)))
        terminalreporter.line(printable(f"Results: {self.session.results.folder}"))


class Controller(_Owner):
    """The hooks of xdist's controller, which schedules the cases and runs none."""

    session: "Session"

    def __init__(self, config: pytest.Config, project: Project) -> None:
        self.session = new_session(config, project)
        self._collected = Path(scratch.create(), "collected.json")
        undo = ExitStack()
        config.add_cleanup(undo.close)
        undo.callback(shutil.rmtree, self._collected.parent, ignore_errors=True)
        # Otherwise SIGTERM would end this process at once, while its workers' servers still run.
        undo.enter_context(signals_interrupt())

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_FOR_WORKERS] = [str(self.session.results.folder), str(self._collected)]

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_xdist_make_scheduler(self) -> Generator[None, Any, Any]:
        from harness.plugin.scheduler import CaseScheduler

        return CaseScheduler(self.session, (yield), self._collected)


class CaseRunner(_Owner):
    """The hooks of a process that runs cases: pytest without xdist, or one of xdist's workers."""

    def __init__(self, config: pytest.Config, project: Project) -> None:
        self._config, self._project = config, project
        self._is_worker = hasattr(config, "workerinput")
        self._shared = getattr(config, "workerinput", {}).get(_FOR_WORKERS)
        self._joined: Session | None = None
        self._in_all_shards: list[str] = []

    def run(self, case: Case) -> list[Attempt]:
        if self.session:
            progress("")
            with live_view():
                return list(self.session.repeat(case))
        if not self._shared:
            pytest.fail("under xdist, name a scenario's file or its folder as an argument", False)
        label_progress(case.id)
        folder = Path(self._shared[0])
        self._joined = self._joined or new_session(self._config, self._project, folder)
        return list(self._joined.repeat(case))

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """Keeps this shard's cases. It comes after `-k` and `-m`, so shards split their choice."""
        yield
        cases = [item.case for item in items if isinstance(item, CaseItem)]
        self._in_all_shards = [case.id for case in cases]
        own = {case.id for case in shard_of(cases, settings_of(self._config, self._project).shard)}
        others = [item for item in items if isinstance(item, CaseItem) and item.name not in own]
        self._config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]
        if self._shared:
            file = Path(self._shared[1])
            origins = [[str(i.path), i.name] if isinstance(i, CaseItem) else None for i in items]
            draft = file.with_name(self._config.workerinput["workerid"])  # type: ignore[attr-defined]
            write_json(draft, [origins, self._in_all_shards])
            draft.replace(file)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        cases = [item.case for item in session.items if isinstance(item, CaseItem)]
        is_stopped = session.testsfailed and not self._config.option.continue_on_collection_errors
        if cases and not (self._config.option.collectonly or self._is_worker or is_stopped):
            self.session = new_session(self._config, self._project)
            try:
                self.session.begin(cases, self._in_all_shards)
            except OSError as error:
                pytest.exit(
                    f"the results cannot be written: {error}", pytest.ExitCode.INTERNAL_ERROR
                )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        """Runs a case once, though it arrives twice. `CaseScheduler` says why it does."""
        if not (self._shared and isinstance(item, CaseItem)):
            return None
        if nextitem is item:
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            item.is_done = True
        return item.is_done or None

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
