"""The launches that explain a failure, on the devices that are still reserved for the case."""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.analysis.checks.gpus import kernel_fault
from harness.analysis.checks.judge import judge
from harness.analysis.checks.preflight import (
    Collective,
    assess_folder,
    env_in_set_up,
    failed_in_set_up,
    server_in_set_up,
)
from harness.analysis.logs.rules import RuleBook
from harness.core.recording.format import BLOCKING, KNOWN_GOOD, PREFLIGHT, WITH_DUMPS, EventKind
from harness.core.recording.reader import Recording
from harness.core.text import progress
from harness.core.topology import Server
from harness.core.verdict import Verdict
from harness.run.interrupts import suppress_deadline
from harness.run.launcher import Launcher, OpenRecording, ReservedCase
from harness.run.parts import rerun_of, without_env, without_roles
from harness.run.preparer import Preparer
from harness.run.roles import share_of
from harness.scenario.cases import Case
from harness.scenario.settings import Settings


class FollowUps:
    """Reruns a case to name a faulting kernel, or tries a plain all-reduce after a failed start.

    The deadline ends only the launch that it meets. A signal raises KeyboardInterrupt.
    """

    def __init__(
        self, settings: Settings, preparer: Preparer, launcher: Launcher, rules: RuleBook
    ) -> None:
        self._settings, self._preparer, self._launcher = settings, preparer, launcher
        self._rules = rules
        self._explained: set[str] = set()

    def run(self, reserved: ReservedCase, folder: Path, verdict: Verdict) -> None:
        """Launches whatever the verdict calls for, which is usually nothing."""
        gpus = reserved.reservation.allocation.gpus
        if verdict.is_unexpected_failure and kernel_fault(verdict) and gpus:
            self._name_the_kernel(reserved, folder, verdict)
        elif failed_in_set_up(verdict):
            manifest = Recording(folder).manifest
            if server := server_in_set_up(manifest, verdict):
                reserved = _of_one_server(reserved, server)
            self.try_all_reduce(reserved, folder, env_in_set_up(manifest, verdict))

    def try_all_reduce(
        self, reserved: ReservedCase, folder: Path, env: dict[str, str] | None = None
    ) -> None:
        """Tries the plain all-reduce, and after an unexplained failure the known good vLLM's."""
        own = replace(reserved.prepared, case=without_env(reserved.prepared.case, PREFLIGHT))
        all_reduce = self._launcher.all_reduce
        self._launch(own.case, folder / PREFLIGHT, partial(all_reduce, own, reserved))
        recording, good = Recording(folder), self._settings.known_good
        part, found = recording.part(PREFLIGHT), assess_folder(recording, env)
        if good and part and Collective(part).failed_on_the_machine and found and not found.fix:
            case = without_env(reserved.prepared.case, KNOWN_GOOD)
            self._launch(
                case,
                folder / KNOWN_GOOD,
                lambda launch: all_reduce(self._preparer.prepare(case, good), reserved, launch),
            )

    def _name_the_kernel(self, reserved: ReservedCase, folder: Path, verdict: Verdict) -> None:
        """Reruns the case with core dumps, and then with blocking launches, until one names it."""
        case, until = reserved.prepared.case, time.time() + self._settings.follow_up
        recording = Recording(folder)
        first = recording.first(EventKind.CORE_DUMPS)
        if not (first and self._settings.follow_up) or case.id in self._explained:
            return
        self._explained.add(case.id)  # once, however often the case is repeated
        needs_dumps = first.fields["has_debugger"] and not first.fields["is_on"]
        for name in (WITH_DUMPS, BLOCKING) if needs_dumps else (BLOCKING,):
            if verdict.kernel or time.time() >= until:
                return
            rerun = replace(reserved.prepared, case=rerun_of(case, name))
            progress(f"{case.id} runs again, to name the kernel")
            deploy = partial(self._launcher.deploy, rerun, reserved)
            self._launch(rerun.case, folder / name, deploy, until)
            verdict = judge(recording, self._rules)

    def _launch(
        self,
        case: Case,
        folder: Path,
        work: Callable[[OpenRecording], None],
        until: float | None = None,
    ) -> None:
        try:
            folder.mkdir()
            recording = self._launcher.record(case, folder, until)
            with suppress_deadline(), recording as launch, launch.interruptible:
                work(launch)
        except OSError as error:  # a full disk must not cost the case its verdict
            progress(f"{case.id} could not be recorded: {error}")
            shutil.rmtree(folder, ignore_errors=True)


def _of_one_server(reserved: ReservedCase, server: Server) -> ReservedCase:
    """Gives the case as that of one replica, on that replica's devices."""
    case, reservation = reserved.prepared.case, reserved.reservation
    own = replace(case, scenario=without_roles(case.scenario, server.role))
    share = share_of(case.scenario, reservation.allocation, server.role, server.replica)
    return ReservedCase(
        replace(reserved.prepared, case=own), replace(reservation, allocation=share)
    )
