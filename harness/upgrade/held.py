"""One allocation for all the launches of a case, on both sides."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from harness.deploy.placement import Placer, Prepared
from harness.deploy.plan import Allocation
from harness.errors import MachineError
from harness.gpu_memory import leaked_gpu_memory
from harness.run.host import HostPlacer
from harness.runtime import local
from harness.runtime.base import Runtime
from harness.scenario.cases import Case
from harness.schedule import gpus
from harness.slurm.options import minutes_for

_MEMORY_PATIENCE = 60.0


class HeldPlacer:
    def __init__(self, placer: Placer, launches: int) -> None:
        self._placer, self._launches = placer, launches
        self.quarantine = placer.quarantine
        self._stack = ExitStack()
        self._held: tuple[Allocation, Runtime | None] | None = None
        self._memory: dict[str, int] = {}

    def capacity(self) -> int:
        return self._placer.capacity()

    def share(self, case: Case) -> int:
        return self._placer.share(case)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """From the first launch within, to its end."""
        try:
            with self._stack:
                yield
        finally:
            self._held = None

    @contextmanager
    def place(self, prepared: Prepared) -> Iterator[tuple[Allocation, Runtime]]:
        if self._held is None:
            self._held = self._take(prepared)
        allocation, clusters_own = self._held
        self._wait_for_memory(allocation)
        yield allocation, clusters_own or prepared.runtime

    def _take(self, prepared: Prepared) -> tuple[Allocation, Runtime | None]:
        if isinstance(self._placer, HostPlacer):  # a neighbour's file must not pass for a leak
            is_local = prepared.runtime.name == "local"
            self._placer.wants_solitude = is_local and not local.has_private_shm()
        placing = self._placer.place(replace(prepared, case=self._as_long_as_all(prepared.case)))
        allocation, runtime = self._stack.enter_context(placing)
        is_here = allocation.gpus and not allocation.hosts
        self._memory = gpus.memory_used(allocation.gpus) if is_here else {}
        return allocation, None if runtime is prepared.runtime else runtime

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
