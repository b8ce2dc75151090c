"""Carrying a comparison out: case after case, on the same devices, into one results folder."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.terminal import headline, status_word
from harness.backends import local
from harness.backends.backend import (
    Backend,
    CaseNeeds,
    Reservation,
)
from harness.backends.base import Runtime
from harness.backends.host import gpus
from harness.backends.slurm.cluster import minutes_for
from harness.core.errors import CannotRunHere, MachineError, UsageError
from harness.core.gpus import leaked_gpu_memory
from harness.core.plan import Allocation
from harness.core.recording.format import INDEX, write_json
from harness.core.target import Target
from harness.core.text import progress
from harness.run.interrupts import DEADLINE, Interrupted
from harness.run.placement import backend_for, choose_device
from harness.run.results import ResultsFolder
from harness.scenario.cases import Case
from harness.search.compare.launch import MeasuredCase, measured, read_launch, translations
from harness.search.compare.options import ComparisonOptions, Sides
from harness.search.compare.pair import Pair, Side
from harness.search.runner import TrialRunner

_MEMORY_PATIENCE = 60.0


class HoldingBackend(Backend):
    """Keeps one reservation for all the launches of a case, on both sides."""

    def __init__(self, backend: Backend, launches: int) -> None:
        super().__init__(backend.settings, backend.device)
        self._backend, self._launches = backend, launches
        self.quarantine = backend.quarantine
        self._stack = ExitStack()
        self._held: tuple[Allocation, Runtime | None] | None = None
        self._memory: dict[str, int] = {}

    def capacity(self) -> int:
        return self._backend.capacity()

    def share(self, case: Case) -> int:
        return self._backend.share(case)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """From the first launch within, to its end."""
        try:
            with self._stack:
                yield
        finally:
            self._held = None

    @contextmanager
    def reserve(self, needs: CaseNeeds) -> Iterator[Reservation]:
        if self._held is None:
            self._held = self._take(needs)
        allocation, clusters_own = self._held
        self._wait_for_memory(allocation)
        yield Reservation(allocation, clusters_own or needs.runtime)

    def _take(self, needs: CaseNeeds) -> tuple[Allocation, Runtime | None]:
        # Another case's file in /dev/shm must not pass for a leak.
        is_local = self._backend.is_this_host and needs.runtime.name == "local"
        exclusive = is_local and not local.has_private_shm()
        needs = replace(needs, case=self._as_long_as_all(needs.case), exclusive=exclusive)
        reservation = self._stack.enter_context(self._backend.reserve(needs))
        allocation, runtime = reservation.allocation, reservation.runtime
        is_here = allocation.gpus and not allocation.hosts
        self._memory = gpus.memory_used(allocation.gpus) if is_here else {}
        return allocation, None if runtime is needs.runtime else runtime

    def _as_long_as_all(self, case: Case) -> Case:
        """A cluster takes a job's time limit from the case's timeouts."""
        scenario = case.scenario
        startup = scenario.timeouts.startup + 60 * minutes_for(scenario) * (self._launches - 1)
        timeouts = scenario.timeouts.model_copy(update={"startup": startup})
        return replace(case, scenario=scenario.model_copy(update={"timeouts": timeouts}))

    def _wait_for_memory(self, allocation: Allocation) -> None:
        """What one side left on a GPU must not shrink the other's KV cache."""
        deadline = time.monotonic() + _MEMORY_PATIENCE
        while self._memory and leaked_gpu_memory(self._memory, gpus.memory_used(allocation.gpus)):
            if time.monotonic() > deadline:
                raise MachineError("the GPUs have not got their memory back since the last launch")
            time.sleep(0.2)


class BothResults(ResultsFolder):
    """One results folder for both sides.

    It leaves junit.xml to the comparison, since a failure of OLD does not fail this run.
    """

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.side = Side.OLD  # whose turn it is
        self._sides: dict[int, Side] = {}

    def begin(self, selected: list[str], shard: tuple[int, int] | None, night: str | None) -> None:
        super().begin(selected, shard, night)
        # One process runs it all, and two sides of one name must not share a pinned target.
        if self.shared:
            self.shared.rmdir()
        self.shared = None

    def new_folder(self, case_id: str, fill: Callable[[Path], None] | None = None) -> Path:
        return super().new_folder(f"{case_id} {self.side}", fill)

    def add(self, attempt: Attempt) -> None:
        self._sides[id(attempt)] = self.side
        super().add(attempt)

    def summary(self) -> dict[str, Any]:
        entries = zip(self._index(), self.in_order, strict=True)
        return {"attempts": [entry | {"side": self._sides[id(x)]} for entry, x in entries]}

    def _write(self) -> None:
        write_json(self.folder / INDEX, self._head() | {"comparison": True} | self.summary())


@dataclass
class ComparedCase:
    """A case in a comparison, with its launches and the target of each side."""

    case: Case
    pair: Pair
    is_done: bool = False
    targets: dict[Side, Target] = field(default_factory=dict)


class Comparison:
    """Runs each case on OLD and on NEW in turns, until its launches give an answer."""

    def __init__(self, cases: Sequence[Case], sides: Sides, options: ComparisonOptions) -> None:
        """Raises UsageError for settings that cannot work. Touches nothing yet."""
        self.sides, self.options, self.device = sides, options, choose_device(sides.new)
        self.results = BothResults(sides.new.results)
        self.cases = [ComparedCase(case, Pair(options)) for case in cases]
        self._backend = HoldingBackend(
            backend_for(sides.new, self.device), 2 * options.max_launches
        )
        self._runners = {
            side: TrialRunner(settings, self.results, self._backend)
            for side, settings in ((Side.OLD, sides.old), (Side.NEW, sides.new))
        }

    def begin(self) -> None:
        self.results.begin([one.case.id for one in self.cases], self.sides.new.shard, None)

    def run(self, one: ComparedCase) -> None:
        plan = measured(one.case, self.device, self.sides.new.tiny)
        one.pair.without_outputs, one.pair.max_drop = plan.without_outputs, plan.max_drop
        broken = [side for side in Side if not self._fetch(one, plan, side)]
        versions = {target.version_before_patches for target in one.targets.values()}
        if self.sides.is_patch and len(versions) > 1:  # `nightly` can move between two fetches
            listed = " and ".join(sorted(versions))
            raise MachineError(f"base and patch got different builds, {listed}; run it again")
        with self._backend.holding():
            for side in broken:  # the runner records why, and takes no device
                self._launch(one, plan, side)
            while turn := one.pair.next_side():
                self._launch(one, plan, turn)
        one.is_done = True

    def _fetch(self, one: ComparedCase, plan: MeasuredCase, side: Side) -> bool:
        """Fetches all that one side needs before any device is taken. Returns False on an error."""
        runner = self._runners[side]
        try:
            with suppress(CannotRunHere), runner.until_deadline():
                own = runner.prepare(plan.case)
                one.targets[side], one.pair.translated[side] = own.target, translations(own)
                runner.prepare_parts(own)
        except (MachineError, OSError):
            return False
        except UsageError:
            if not self.results.attempts:  # later, it is one case's error and costs no other
                raise
            return False
        except Interrupted as interrupt:
            if interrupt.number != DEADLINE:
                raise
        return True

    def _launch(self, one: ComparedCase, plan: MeasuredCase, side: Side) -> None:
        self.results.side, launches = side, one.pair.of(side)
        attempt = self._runners[side].run(plan.case)
        reference = next((launch.folder for launch in one.pair.old if launch.has_outputs), None)
        launches.append(read_launch(attempt, plan, reference))
        title = f"{status_word(attempt.verdict)} {attempt.case}, {side.upper()} #{len(launches)}"
        progress(": ".join(filter(None, (title, headline(attempt)))))
