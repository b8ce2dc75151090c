"""One run of the harness: one target and one results folder, in one process or in several."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from harness.analysis.reports.attempt import Attempt
from harness.backends.backend import Backend
from harness.core.errors import CannotRunHere, MachineError, UsageError
from harness.core.server_url import ServerUrl
from harness.core.verdict import Outcome
from harness.run.interrupts import signals_interrupt, suppress_deadline
from harness.run.order import Queue, QueuedCase, expected_seconds
from harness.run.parts import parts_of
from harness.run.placement import PreparedCase, backend_for, choose_device
from harness.run.results import ResultsFolder
from harness.run.runner import Runner
from harness.scenario.cases import Case
from harness.scenario.settings import Settings


class Session:
    """One run of the harness, in which the command, pytest or the API queue and run cases."""

    def __init__(
        self,
        settings: Settings,
        results: ResultsFolder | None = None,
        backend: Backend | None = None,
    ) -> None:
        """Raises UsageError for settings that cannot work. Touches nothing yet."""
        self._settings = settings
        self.results = results or ResultsFolder(settings.results)
        device = choose_device(settings)
        self._runner = Runner(
            settings, device, self.results, backend or backend_for(settings, device)
        )
        self._preparer = self._runner.preparer
        self.run, self.record_dead_case = self._runner.run, self._runner.record_dead_case

    def for_another_process(self) -> "Session":
        """Returns a session of the same run that shares no connection with this one."""
        return Session(self._settings, self.results)

    def begin(self, cases: Sequence[Case], in_all_shards: Sequence[str] = ()) -> None:
        settings = self._settings
        if settings.shard:
            self.results.note_all_shards([*in_all_shards])
        if settings.url:
            self.results.note_url(ServerUrl.parse(settings.url).base)
        self.results.begin([case.id for case in cases], settings.shard, settings.night)

    @property
    def deadline(self) -> float | None:
        return self._runner.deadline

    @property
    def is_past_deadline(self) -> bool:
        return self._runner.is_past_deadline

    def most_at_once(self) -> int:
        with suppress(MachineError):
            return 1 if self._settings.url else self._preparer.backend.most_at_once()
        return 1

    def queue(self, cases: Sequence[Case]) -> Queue:
        """Queues the cases. One that cannot start takes no share, and says why when it is run."""
        capacity, jobs = 1, []
        with suppress(MachineError):
            capacity = 1 if self._settings.url else self._preparer.backend.capacity()
        for number, seconds in enumerate(expected_seconds(cases, self._settings.results)):
            share = 0
            with suppress(CannotRunHere, MachineError, UsageError):
                share = self._preparer.share(cases[number])
            jobs.append(QueuedCase(number, share, seconds))
        return Queue(jobs, capacity)

    def resolve_targets(self, case: Case) -> None:
        """Resolves a case's targets before a child runs it. The child reports any error."""
        met_again = suppress(CannotRunHere, MachineError, UsageError, OSError)
        with suppress_deadline(), met_again, signals_interrupt(self._runner.deadline):
            for vllm in (None, *(part.vllm for part in parts_of(case).values())):
                self._preparer.target_for(case, vllm)

    def prepare(self, case: Case) -> PreparedCase:
        """Fetches ahead of `run`, and raises what would make that a skip or an error."""
        return self._preparer.prepare(case)

    def prepare_parts(self, prepared: PreparedCase) -> None:
        """Fetches what the case's further launches need, and raises as `prepare` does."""
        for part in parts_of(prepared.case).values():
            self._preparer.prepare_part(part, prepared)

    def repeat(self, case: Case) -> Iterator[Attempt]:
        """Runs a case as often as --repeat and --retries say, but only once if it is skipped."""
        attempts = []
        for _ in range(self._settings.repeat):
            attempts.append(self.run(case))
            yield attempts[-1]
            if attempts[-1].verdict.outcome is Outcome.SKIPPED or self.is_past_deadline:
                return
        # Only to tell a flaky failure from a steady one. The case has failed either way.
        for _ in range(self._settings.retries):
            if self.is_past_deadline or not all(a.verdict.is_unexpected_failure for a in attempts):
                return
            attempts.append(self.run(case))
            yield attempts[-1]
