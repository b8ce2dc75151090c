"""Placing cases on this host, under leases."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import psutil

from harness.backends.base import Runtime
from harness.backends.host import gpus
from harness.backends.host.gpus import Quarantine
from harness.backends.host.lease_folder import lease_folder
from harness.backends.host.leases import Claim, Lease, Memory, Usage
from harness.core.errors import MachineError
from harness.core.gpus import Gpu
from harness.core.plan import Allocation
from harness.run import requirements
from harness.run.placement import PreparedCase
from harness.scenario.cases import Case
from harness.scenario.settings import Settings

_CORES_FOR_A_RANK = 4
_BYTES_FOR_A_RANK = 3 << 30  # its processes and its KV cache, without the weights
_USABLE_MEMORY = 0.9


class HostPlacer:
    def __init__(self, settings: Settings, device: str) -> None:
        self._settings, self._device = settings, device
        self._cores = sorted(os.sched_getaffinity(0))
        self.quarantine = Quarantine()
        self.wants_solitude = False
        self.had_neighbours = False  # the last case that was placed

    def capacity(self) -> int:
        return len(self._gpus) if self._device == "cuda" else len(self._cores)

    def most_at_once(self) -> int:
        return self.capacity() // (1 if self._device == "cuda" else _CORES_FOR_A_RANK) or 1

    def share(self, case: Case) -> int:
        if self._device == "cuda":
            return self._fitting(case)[1]
        return min(len(self._cores), _CORES_FOR_A_RANK * case.scenario.parallel.topology.world_size)

    @contextmanager
    def place(self, prepared: PreparedCase) -> Iterator[tuple[Allocation, Runtime]]:
        is_cpu, cores = self._device == "cpu", {f"core-{core}": core for core in self._cores}
        while True:
            fitting = [] if is_cpu else self._sound_gpus(prepared.case)
            claim = Claim(
                who=prepared.case.id,
                choices=list(cores) if is_cpu else [gpu.uuid for gpu in fitting],
                count=self.share(prepared.case),
                memory=_memory_for(prepared) if is_cpu else 0,
                is_alone=self.wants_solitude,
            )
            memory = int(psutil.virtual_memory().total * _USABLE_MEMORY)
            with Lease(lease_folder(), claim, partial(_usage, fitting), memory) as lease:
                if self.quarantine.gpus.keys() & claim.held:
                    continue  # it failed while this case waited
                assert claim.port
                allocation = Allocation(
                    device=self._device,
                    gpus=[gpu for gpu in fitting if gpu.uuid in claim.held],
                    cores=[cores[name] for name in claim.held] if is_cpu else self._cores,
                    ports=[claim.port, claim.port + 1, claim.port + 2],
                    served_name="",
                    node_per_rank=self._settings.share_gpu,
                )
                yield allocation, prepared.runtime
                self.had_neighbours = lease.had_neighbours
                return

    def _sound_gpus(self, case: Case) -> list[Gpu]:
        (fitting, count), failed = self._fitting(case), self.quarantine.gpus
        sound = [gpu for gpu in fitting if gpu.uuid not in failed]
        if len(sound) < count:
            reasons = "; ".join(failed[gpu.uuid].reason for gpu in fitting if gpu.uuid in failed)
            raise MachineError(f"too few GPUs are left in this run, since earlier {reasons}")
        return sound

    @cached_property
    def _gpus(self) -> list[Gpu]:
        return gpus.visible_gpus()

    def _fitting(self, case: Case) -> tuple[list[Gpu], int]:
        return requirements.fitting_gpus(case.scenario, self._gpus, self._settings)


def _usage(fitting: list[Gpu]) -> Usage:
    used = gpus.memory_used(fitting)
    return {g.uuid: Memory(used[g.uuid], g.memory_bytes, f"GPU {g.index}") for g in fitting}


def _memory_for(prepared: PreparedCase) -> int:
    topology = prepared.case.scenario.parallel.topology
    weights = sum(file.stat().st_size for file in Path(prepared.model.folder).glob("*.safetensors"))
    return topology.world_size * _BYTES_FOR_A_RANK + topology.dp * weights
