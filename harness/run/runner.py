"""Runs one case from start to finish. `Runner.run` shows all of the steps in order."""

import json
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

from filelock import FileLock

from harness.analysis.checks.judge import judge, parts_owed
from harness.analysis.logs.rules import load_rules
from harness.analysis.reports.attempt import Attempt
from harness.backends import local
from harness.backends.backend import Backend
from harness.core.kinds import Kind
from harness.core.recording.format import (
    EVENTS,
    FIRST_TRY,
    FOLLOW_UPS,
    VERDICT,
    EventKind,
    write_json,
)
from harness.core.recording.reader import Recording
from harness.core.recording.writer import Recorder, append
from harness.core.text import progress
from harness.core.verdict import Verdict, machine_verdict
from harness.run import manifest
from harness.run.environment import masker_for
from harness.run.evidence.gpu_monitor import set_aside_failed_gpus
from harness.run.follow_ups import FollowUps
from harness.run.interrupts import DeferredInterrupt, suppress_deadline
from harness.run.launcher import Launcher, OpenRecording, ReservedCase, describe_error
from harness.run.parts import parts_of
from harness.run.placement import PreparedCase
from harness.run.preparer import Preparer
from harness.run.results import ResultsFolder
from harness.run.stages import ExternalClient
from harness.scenario.cases import Case
from harness.scenario.settings import Settings


class Runner:
    """Runs cases one at a time, and adds each attempt to a results folder."""

    def __init__(
        self, settings: Settings, device: str, results: ResultsFolder, backend: Backend
    ) -> None:
        self._settings, self._device, self.results = settings, device, results
        self._rules = load_rules(settings.rules)
        self.deadline = settings.deadline and results.started + settings.deadline
        self.preparer = Preparer(settings, device, results, backend)
        self._launcher = Launcher(settings, device, self.preparer, self._rules, self.deadline)
        self._follow_ups = FollowUps(settings, self.preparer, self._launcher, self._rules)
        self._quarantine = backend.quarantine
        self._quarantine.share_through(lambda: results.shared)

    @property
    def is_past_deadline(self) -> bool:
        return self._launcher.is_past_deadline

    def run(
        self, case: Case, client: ExternalClient | None = None, first_try: Path | None = None
    ) -> Attempt:
        """Runs the case and always gives a verdict. A signal is raised once that is stored.

        `first_try` is the recording of an attempt that this one repeats alone on the host.
        """
        attempt, launcher = self._new_attempt(case), self._launcher
        reserved: ReservedCase | None = None
        with DeferredInterrupt() as interrupt:
            try:
                with ExitStack() as devices:  # they are released at the end of this block
                    folder = attempt.folder = self._new_recording(case, first_try)
                    with (
                        interrupt.step(),
                        launcher.record(case, folder) as launch,
                        launch.interruptible,
                    ):
                        if self._settings.url:
                            self._use_running_server(case, launch, client)
                        else:
                            prepared, alone = self.preparer.prepare(case), bool(first_try)
                            parts = self._prepare_parts(prepared)
                            reserved = self._reserve(prepared, devices, alone, parts.values())
                            launch.recorder.event(EventKind.PLACED)
                            launcher.deploy(prepared, reserved, launch, client)
                    # Before the release, so that no other case is given a GPU that has failed.
                    devices.callback(set_aside_failed_gpus, folder, self._quarantine)
                    if reserved and parts and not interrupt.is_pending:
                        with interrupt.step():
                            self._run_parts(parts, reserved, folder)
                    self._judge(attempt, Recording(folder))
                    if reserved and not (interrupt.is_pending or self.is_past_deadline):
                        with interrupt.step():
                            self._follow_ups.run(reserved, folder, attempt.verdict)
                        if any(map((recording := Recording(folder)).part, FOLLOW_UPS)):
                            self._judge(attempt, recording)
            except Exception as error:
                attempt.verdict = _not_recorded(
                    masker_for(case.scenario).text(describe_error(error))
                )
            may_repeat = not (interrupt.is_pending or client or first_try)
            if reserved and may_repeat and _must_run_alone(attempt, reserved):
                return self._run_alone(case, attempt)
            self._add_to_results(attempt)
        return attempt

    def all_reduce(self, case: Case) -> Recording:
        """Runs only the plain all-reduce, on the devices that the case would get."""
        folder = self.results.new_folder(case.id)
        reserved: ReservedCase | None = None
        with ExitStack() as devices:
            with (
                suppress_deadline(),
                self._launcher.record(case, folder) as launch,
                launch.interruptible,
            ):
                reserved = self._reserve(self.preparer.prepare(case), devices)
            if reserved:
                self._follow_ups.try_all_reduce(reserved, folder)
        return Recording(folder)

    def record_dead_case(self, case: Case, cause: str) -> None:
        """Lists a case whose process has died. What it had recorded is kept, and never passes."""
        attempt = self._new_attempt(case)
        attempt.verdict, attempt.folder = machine_verdict(cause), self.results.unlisted(case.id)
        if attempt.folder:
            with suppress(OSError, ValueError):
                last = max((event.time for event in Recording(attempt.folder).events), default=0)
                event = {"time": last, "kind": EventKind.INTERRUPTED, "reason": cause}
                append(attempt.folder / EVENTS, json.dumps(event).encode() + b"\n")
                self._judge(attempt, Recording(attempt.folder))
        self._add_to_results(attempt)

    def _use_running_server(
        self, case: Case, launch: OpenRecording, client: ExternalClient | None
    ) -> None:
        from harness.run.running_server.exercise import exercise  # slow to import

        # xdist's workers take turns, or each would be another client of the server to the rest.
        shared = self.results.shared
        with FileLock(shared / "server.lock") if shared else nullcontext():
            exercise(case, self._settings, self._rules, launch, client)

    def _new_attempt(self, case: Case) -> Attempt:
        described = manifest.describe_case(case, self._settings, self._device)
        return Attempt(case.id, masker_for(case.scenario).value(described))

    def _new_recording(self, case: Case, first_try: Path | None) -> Path:
        """Makes the case's folder, with the verdict that stands if this process is killed."""

        def begin(folder: Path) -> None:
            recorder = Recorder(folder, masker_for(case.scenario))
            recorder.write_manifest(self._new_attempt(case).manifest)
            verdict = machine_verdict("the run has not come to its end", Kind.INTERRUPTED)
            write_json(folder / VERDICT, verdict.as_json())
            if first_try:  # last, since a draft that fails is removed
                first_try.rename(folder / FIRST_TRY)

        return self.results.new_folder(case.id, begin)

    def _prepare_parts(self, prepared: PreparedCase) -> dict[str, PreparedCase]:
        """Comes before the reservation, so that a part's skip or error costs no GPU time."""
        parts = parts_of(prepared.case)
        return {name: self.preparer.prepare_part(part, prepared) for name, part in parts.items()}

    def _run_parts(
        self, parts: dict[str, PreparedCase], reserved: ReservedCase, folder: Path
    ) -> None:
        """Launches whichever of the restart and the reference the judge still needs."""
        for name in parts_owed(Recording(folder), self._rules) if parts else ():
            (folder / name).mkdir()
            with (
                self._launcher.record(parts[name].case, folder / name) as launch,
                launch.interruptible,
            ):
                self._launcher.deploy(parts[name], reserved, launch)

    def _judge(self, attempt: Attempt, recording: Recording) -> None:
        attempt.seconds = recording.seconds
        attempt.manifest, attempt.verdict = recording.manifest, judge(recording, self._rules)

    def _add_to_results(self, attempt: Attempt) -> None:
        try:
            self.results.add(attempt)
        except OSError as error:
            attempt.verdict = _not_recorded(describe_error(error))

    def _reserve(
        self,
        prepared: PreparedCase,
        devices: ExitStack,
        alone: bool = False,
        parts: Iterable[PreparedCase] = (),
    ) -> ReservedCase:
        """Waits for the case's devices, which stay reserved until `devices` is closed."""
        needs = prepared.needs(alone, parts)
        reservation = devices.enter_context(self.preparer.backend.reserve(needs))
        return ReservedCase(prepared, reservation)

    def _run_alone(self, case: Case, first: Attempt) -> Attempt:
        progress(f"A file left in /dev/shm may be a neighbour's, so {case.id} runs again alone")
        with suppress(OSError):  # the next attempt meets it again, and reports it
            first.write_verdict()
        return self.run(case, first_try=first.folder)


def _must_run_alone(attempt: Attempt, reserved: ReservedCase) -> bool:
    """Whether the attempt may have failed only because another case ran beside it."""
    had_neighbours = reserved.reservation.had_neighbours
    if not (attempt.folder and attempt.verdict.is_unexpected_failure and had_neighbours):
        return False
    # Another machine's back end tells of neighbours only if they shared /dev/shm.
    is_elsewhere = bool(reserved.reservation.allocation.hosts)
    may_blame = _may_blame_a_neighbours_file(Recording(attempt.folder), attempt.verdict)
    return may_blame and (is_elsewhere or not local.has_private_shm())


def _may_blame_a_neighbours_file(recording: Recording, verdict: Verdict) -> bool:
    """Whether all causes are files in a shared /dev/shm that no process was seen to have open."""
    launch = recording.part(verdict.part) if verdict.part else recording
    left = launch and launch.first(EventKind.LEFTOVERS)
    if not (left and verdict.root_cause and recording.manifest.get("runtime") != "docker"):
        return False
    unowned = tuple(f"/dev/shm/{file['name']} " for file in left.fields["shm"] if not file["ours"])
    causes = verdict.causes
    return all(c.message.startswith(unowned) for c in causes)


def _not_recorded(cause: str) -> Verdict:
    return machine_verdict(f"the case could not be recorded and judged: {cause}")
