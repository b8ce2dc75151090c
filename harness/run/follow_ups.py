"""The launches that explain a failure, on the devices that the case still holds."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from harness.analysis.checks.gpus import kernel_fault
from harness.analysis.checks.preflight import Collective, assess_folder, failed_in_set_up
from harness.backends.base import Runtime
from harness.core.plan import Allocation
from harness.core.recording.format import (
    BLOCKING,
    KNOWN_GOOD,
    PREFLIGHT,
    WITH_DUMPS,
    EventKind,
    Manifest,
)
from harness.core.recording.reader import Recording
from harness.core.recording.writer import Recorder
from harness.core.text import progress
from harness.core.verdict import Verdict
from harness.run.interrupts import DEADLINE
from harness.run.launcher import Launcher
from harness.run.parts import rerun_of, without_env
from harness.run.placement import PreparedCase
from harness.run.preparer import Preparer
from harness.scenario.cases import Case
from harness.scenario.settings import Settings

Launch = Callable[[Recorder, Manifest], None]


class Record(Protocol):
    def __call__(
        self, case: Case, folder: Path, launch: Launch, until: float | None = None
    ) -> KeyboardInterrupt | None: ...


@dataclass(frozen=True)
class Held:
    """A case with its devices."""

    prepared: PreparedCase
    allocation: Allocation
    runtime: Runtime

    def runtime_for(self, other: PreparedCase) -> Runtime:
        # On this host, a target in an image needs Docker whatever the case itself runs in.
        return other.runtime if self.runtime is self.prepared.runtime else self.runtime


class FollowUps:
    """Its methods raise KeyboardInterrupt after a signal."""

    def __init__(
        self, settings: Settings, preparer: Preparer, launcher: Launcher, record: Record
    ) -> None:
        self._settings, self._preparer, self._launcher = settings, preparer, launcher
        self._record = record
        self._explained: set[str] = set()

    def run(self, held: Held, folder: Path, verdict: Verdict, judge: Callable[[], Verdict]) -> None:
        """`judge` gives the verdict with all that has been recorded by then."""
        if verdict.is_unexpected_failure and kernel_fault(verdict) and held.allocation.gpus:
            self._name_the_kernel(held, folder, verdict, judge)
        elif failed_in_set_up(verdict):
            self.preflight(held, folder, Recording(folder).manifest["nodes"][0]["env"])

    def preflight(self, held: Held, folder: Path, env: dict[str, str] | None = None) -> None:
        own = replace(held.prepared, case=without_env(held.prepared.case, PREFLIGHT))
        self._all_reduce(held, folder / PREFLIGHT, own.case, lambda: own)
        recording, good = Recording(folder), self._settings.known_good
        part, found = recording.part(PREFLIGHT), assess_folder(recording, env)
        if good and part and Collective(part).failed_on_the_machine and found and not found.fix:
            case = without_env(held.prepared.case, KNOWN_GOOD)
            self._all_reduce(
                held, folder / KNOWN_GOOD, case, lambda: self._preparer.prepare(case, good)
            )

    def _all_reduce(
        self, held: Held, folder: Path, case: Case, prepare: Callable[[], PreparedCase]
    ) -> None:
        def launch(recorder: Recorder, described: Manifest) -> None:
            prepared = prepare()
            runtime = held.runtime_for(prepared)
            self._launcher.all_reduce(prepared, held.allocation, runtime, recorder, described)

        self._launch(case, folder, launch)

    def _name_the_kernel(
        self, held: Held, folder: Path, verdict: Verdict, judge: Callable[[], Verdict]
    ) -> None:
        case, until = held.prepared.case, time.time() + self._settings.follow_up
        first = Recording(folder).first(EventKind.CORE_DUMPS)
        if not (first and self._settings.follow_up) or case.id in self._explained:
            return
        self._explained.add(case.id)  # once, however often the case is repeated
        wants_dumps = first.fields["has_debugger"] and not first.fields["is_on"]
        for name in (WITH_DUMPS, BLOCKING) if wants_dumps else (BLOCKING,):
            if verdict.kernel or time.time() >= until:
                return
            rerun = replace(held.prepared, case=rerun_of(case, name))
            progress(f"{case.id} runs again, to name the kernel")
            launch = partial(self._launcher.deploy, rerun, held.allocation, held.runtime)
            self._launch(rerun.case, folder / name, launch, until)
            verdict = judge()

    def _launch(self, case: Case, folder: Path, launch: Launch, until: float | None = None) -> None:
        try:
            folder.mkdir()
            interrupt = self._record(case, folder, launch, until)
        except OSError as error:  # a full disk must not cost the case its verdict
            progress(f"{case.id} could not be recorded: {error}")
            shutil.rmtree(folder, ignore_errors=True)
            return
        if interrupt and getattr(interrupt, "number", None) != DEADLINE:
            raise interrupt
