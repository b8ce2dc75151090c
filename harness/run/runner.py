"""One attempt at a case: its recording, its verdict, and its place in the results."""

import json
import time
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from harness.analysis.checks.judge import judge, parts_owed
from harness.analysis.logs.rules import load_rules
from harness.analysis.reports.attempt import Attempt
from harness.backends import local
from harness.backends.backend import (
    Backend,
    Reservation,
)
from harness.core.errors import CannotRunHere, MachineError, UsageError
from harness.core.kinds import Kind
from harness.core.recording.format import (
    CROWDED,
    EVENTS,
    FOLLOW_UPS,
    VERDICT,
    EventKind,
    MachineErrorFields,
    Manifest,
    write_json,
)
from harness.core.recording.reader import Recording
from harness.core.recording.writer import Recorder, append
from harness.core.text import progress
from harness.core.verdict import Verdict, machine_verdict
from harness.run import manifest
from harness.run.environment import masker_for
from harness.run.evidence.gpu_monitor import set_aside_failed_gpus
from harness.run.follow_ups import FollowUps, Held, Launch
from harness.run.interrupts import DEADLINE, signals_interrupt
from harness.run.launcher import Launcher
from harness.run.parts import parts_of
from harness.run.placement import PreparedCase
from harness.run.preparer import Preparer
from harness.run.results import ResultsFolder
from harness.run.stages import ExternalClient
from harness.scenario.cases import Case
from harness.scenario.settings import Settings

#: Where cases have to share /dev/shm, a file that nobody was seen to hold may be a neighbour's.


def may_blame_a_neighbours_file(recording: Recording, verdict: Verdict) -> bool:
    launch = recording.part(verdict.part) if verdict.part else recording
    left = launch and launch.first(EventKind.LEFTOVERS)
    if not (left and verdict.root_cause and recording.manifest.get("runtime") == "local"):
        return False
    unowned = tuple(f"/dev/shm/{file['name']} " for file in left.fields["shm"] if not file["ours"])
    causes = verdict.causes
    return all(c.message.startswith(unowned) for c in causes) and not local.has_private_shm()


class Runner:
    def __init__(
        self, settings: Settings, device: str, results: ResultsFolder, backend: Backend
    ) -> None:
        self._settings, self._device, self.results = settings, device, results
        self._rules = load_rules(settings.rules)
        self.preparer = Preparer(settings, device, results, backend)
        self._launcher = Launcher(settings, backend, self._rules)
        self._follow_ups = FollowUps(settings, self.preparer, self._launcher, self._record)
        backend.quarantine.share_through(lambda: results.shared)
        self._exclusive = False
        self._reservation: Reservation | None = None  # of the latest attempt

    @property
    def deadline(self) -> float | None:
        return self._settings.deadline and self.results.started + self._settings.deadline

    @property
    def is_past_deadline(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    def run(self, case: Case, guest: ExternalClient | None = None) -> Attempt:
        """Always gives a verdict. After a signal, it keeps one and raises Interrupted."""
        attempt, interrupt = self._attempt(case, guest)
        is_repeatable = not (interrupt or guest)
        if is_repeatable and self._is_in_doubt(attempt):
            progress(f"A file left in /dev/shm may be a neighbour's, so {case.id} runs again alone")
            with suppress(OSError):  # the next attempt meets it again, and reports it
                attempt.write_verdict()
            self._exclusive = True
            attempt, interrupt = self._attempt(case, None, crowded=attempt.folder)
            self._exclusive = False
        self._add(attempt)
        if interrupt and getattr(interrupt, "number", None) != DEADLINE:
            raise interrupt
        return attempt

    def give_up(self, case: Case, cause: str) -> None:
        """For a case whose process has died. What it had recorded is kept, and never passes."""
        attempt = self._blank(case)
        attempt.verdict, attempt.folder = machine_verdict(cause), self.results.unlisted(case.id)
        if attempt.folder:
            with suppress(OSError, ValueError):
                last = max((event.time for event in Recording(attempt.folder).events), default=0)
                event = {"time": last, "kind": EventKind.INTERRUPTED, "reason": cause}
                append(attempt.folder / EVENTS, json.dumps(event).encode() + b"\n")
                self._judge(attempt, Recording(attempt.folder))
        self._add(attempt)

    def _blank(self, case: Case) -> Attempt:
        described = manifest.describe_case(case, self._settings, self._device)
        return Attempt(case.id, masker_for(case.scenario).value(described))

    def _new_recording(self, case: Case, crowded: Path | None) -> Path:
        """With the verdict that holds if this process is killed."""

        def begin(folder: Path) -> None:
            Recorder(folder, masker_for(case.scenario)).write_manifest(self._blank(case).manifest)
            verdict = machine_verdict("the run has not come to its end", Kind.INTERRUPTED)
            write_json(folder / VERDICT, verdict.as_json())
            if crowded:  # last, since a draft that fails is removed
                crowded.rename(folder / CROWDED)

        return self.results.new_folder(case.id, begin)

    def all_reduce(self, case: Case) -> Recording:
        """Only the plain all-reduce, on the devices that the case would get."""
        folder, held = self.results.new_folder(case.id), list[Held]()
        with ExitStack() as devices:
            interrupt = self._record(case, folder, partial(self._place, case, held, devices))
            if interrupt and getattr(interrupt, "number", None) != DEADLINE:
                raise interrupt
            if held:
                self._follow_ups.preflight(held[0], folder)
        return Recording(folder)

    def _attempt(
        self, case: Case, guest: ExternalClient | None, crowded: Path | None = None
    ) -> tuple[Attempt, KeyboardInterrupt | None]:
        attempt, interrupt, held = self._blank(case), None, list[Held]()
        parts: dict[str, PreparedCase] = {}
        try:
            with ExitStack() as devices:
                folder = attempt.folder = self._new_recording(case, crowded)
                launch = partial(self._launch, case, guest, parts, held, devices)
                interrupt = self._record(case, folder, launch)
                # Before the lease ends, so that no other case is given a GPU that has failed.
                devices.callback(set_aside_failed_gpus, folder, self.preparer.backend.quarantine)
                for name in parts_owed(Recording(folder), self._rules) if parts else ():
                    interrupt = interrupt or self._run_part(held[0], parts[name], folder / name)
                self._judge(attempt, Recording(folder))
                if held and not (interrupt or self.is_past_deadline):
                    interrupt = self._follow_up(held[0], folder, attempt)
        except Exception as error:
            attempt.verdict = _failed_to_record(masker_for(case.scenario).text(_cause(error)))
        return attempt, interrupt

    def _run_part(self, held: Held, part: PreparedCase, folder: Path) -> KeyboardInterrupt | None:
        folder.mkdir()
        launch = partial(self._launcher.deploy, part, held.allocation, held.runtime_for(part))
        return self._record(part.case, folder, launch)

    def _follow_up(self, held: Held, folder: Path, attempt: Attempt) -> KeyboardInterrupt | None:
        interrupt, recording = None, Recording(folder)
        try:
            self._follow_ups.run(
                held, folder, attempt.verdict, lambda: judge(recording, self._rules)
            )
        except KeyboardInterrupt as received:
            interrupt = received
        if any(map(recording.part, FOLLOW_UPS)):
            self._judge(attempt, recording)
        return interrupt

    def _judge(self, attempt: Attempt, recording: Recording) -> None:
        attempt.seconds = recording.seconds
        attempt.manifest, attempt.verdict = recording.manifest, judge(recording, self._rules)

    def _is_in_doubt(self, attempt: Attempt) -> bool:
        had_neighbours = self._reservation and self._reservation.had_neighbours
        if not (attempt.folder and attempt.verdict.is_unexpected_failure and had_neighbours):
            return False
        return may_blame_a_neighbours_file(Recording(attempt.folder), attempt.verdict)

    def _add(self, attempt: Attempt) -> None:
        try:
            self.results.add(attempt)
        except OSError as error:
            attempt.verdict = _failed_to_record(_cause(error))

    def _launch(
        self,
        case: Case,
        guest: ExternalClient | None,
        parts: dict[str, PreparedCase],
        held: list[Held],
        devices: ExitStack,
        recorder: Recorder,
        described: Manifest,
    ) -> None:
        """The parts are prepared first, so that no GPU time goes before their skip or error."""
        own = self.preparer.prepare(case)
        later = {n: self.preparer.prepare_part(part, own) for n, part in parts_of(case).items()}
        held.append(self._hold(own, devices))
        recorder.event(EventKind.PLACED)
        parts |= later
        self._launcher.deploy(own, held[0].allocation, held[0].runtime, recorder, described, guest)

    def _place(self, case: Case, held: list[Held], devices: ExitStack, *_: object) -> None:
        held.append(self._hold(self.preparer.prepare(case), devices))

    def _hold(self, own: PreparedCase, devices: ExitStack) -> Held:
        reserving = self.preparer.backend.reserve(own.needs(self._exclusive))
        self._reservation = devices.enter_context(reserving)
        return Held(own, self._reservation.allocation, self._reservation.runtime)

    def _record(
        self, case: Case, folder: Path, launch: Launch, until: float | None = None
    ) -> KeyboardInterrupt | None:
        described = manifest.describe_case(case, self._settings, self._device)
        recorder = Recorder(folder, masker_for(case.scenario))
        recorder.write_manifest(described)
        try:
            if self.is_past_deadline:
                self.preparer.share(case)  # what could never have run here is still a skip
            with signals_interrupt(min(filter(None, (self.deadline, until)), default=None)):
                launch(recorder, described)
        except CannotRunHere as reason:
            recorder.event(EventKind.SKIPPED, reason=str(reason))
        except KeyboardInterrupt as interrupt:
            with suppress(OSError):
                recorder.event(EventKind.INTERRUPTED, reason=str(interrupt) or "stopped by Ctrl-C")
                recorder.event(EventKind.CLOSED)
            return interrupt
        except Exception as error:
            is_foreseen = isinstance(error, MachineError | UsageError | OSError)
            fields = MachineErrorFields(message=_cause(error))
            if not is_foreseen:
                fields["traceback"] = traceback.format_exc()
            recorder.event(EventKind.MACHINE_ERROR, **fields)
        recorder.event(EventKind.CLOSED)
        return None


def _cause(error: Exception) -> str:
    if isinstance(error, MachineError | UsageError | OSError):
        return str(error)
    return f"the harness itself failed: {type(error).__name__}: {error}"


def _failed_to_record(cause: str) -> Verdict:
    return machine_verdict(f"the case could not be recorded and judged: {cause}")
