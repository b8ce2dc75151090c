"""The back ends that run cases on this host."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import psutil

from harness.backends.backend import (
    Backend,
    CaseNeeds,
    ContainerUse,
    Reservation,
    fitting_gpus,
)
from harness.backends.host import gpus
from harness.backends.host.lease_folder import lease_folder
from harness.backends.host.leases import Claim, Lease, Memory, Usage, idle_gpus
from harness.core.errors import MachineError
from harness.core.gpus import Gpu
from harness.core.plan import Allocation
from harness.scenario.cases import Case
from harness.scenario.ports import port_blocks
from harness.scenario.settings import Settings

CORES_FOR_A_RANK = 4
BYTES_FOR_A_RANK = 3 << 30  # its processes and its KV cache, without the weights
_USABLE_MEMORY = 0.9


class HostBackend(Backend):
    """This host's GPUs or cores, under leases that every harness on the host respects."""

    containers = ContainerUse.FOR_IMAGES
    is_this_host = True

    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings, device)
        self._cores = sorted(os.sched_getaffinity(0))

    @classmethod
    def default_device(cls) -> str:
        return "cuda" if gpus.has_nvidia_hardware() else "cpu"

    def capacity(self) -> int:
        return len(self._gpus) if self.device == "cuda" else len(self._cores)

    def most_at_once(self) -> int:
        return self.capacity() // (1 if self.device == "cuda" else CORES_FOR_A_RANK) or 1

    def share(self, case: Case) -> int:
        if self.device == "cuda":
            return self._fitting(case)[1]
        return min(len(self._cores), CORES_FOR_A_RANK * case.scenario.ranks)

    def idle_share(self, case: Case) -> int:
        if self.device != "cuda":
            return 0
        return idle_count(self._healthy_gpus(case))

    @contextmanager
    def reserve(self, needs: CaseNeeds) -> Iterator[Reservation]:
        is_cpu, cores = self.device == "cpu", by_name(self._cores)
        while True:
            fitting = [] if is_cpu else self._healthy_gpus(needs.case)
            claim = Claim(
                who=needs.case.id,
                choices=list(cores) if is_cpu else [gpu.uuid for gpu in fitting],
                count=self.share(needs.case),
                memory=_memory_for(needs) if is_cpu else 0,
                is_alone=needs.exclusive,
                port_blocks=port_blocks(needs.case.scenario),
            )
            with lease_on(claim, fitting) as lease:
                if self.quarantine.gpus.keys() & claim.held:
                    continue  # it failed while this case waited
                assert claim.port
                allocation = Allocation(
                    device=self.device,
                    gpus=[gpu for gpu in fitting if gpu.uuid in claim.held],
                    cores=[cores[name] for name in claim.held] if is_cpu else self._cores,
                    ports=[claim.port, claim.port + 1, claim.port + 2],
                    served_name="",
                    node_per_rank=self.settings.share_gpu,
                )
                reservation = Reservation(allocation, needs.runtime)
                yield reservation
                reservation.had_neighbours = lease.had_neighbours
                return

    def preview(self, case: Case) -> tuple[Allocation, str | None]:
        """Gives the devices that the case gets on an idle host."""
        allocation, count = super().preview(case)[0], self.share(case)
        if self.device == "cpu":
            return replace(allocation, cores=self._cores[:count]), None
        return replace(allocation, gpus=self._fitting(case)[0][:count], cores=self._cores), None

    def _healthy_gpus(self, case: Case) -> list[Gpu]:
        (fitting, count), failed = self._fitting(case), self.quarantine.gpus
        healthy = [gpu for gpu in fitting if gpu.uuid not in failed]
        if len(healthy) < count:
            reasons = "; ".join(failed[gpu.uuid].reason for gpu in fitting if gpu.uuid in failed)
            raise MachineError(f"too few GPUs are left in this run, since earlier {reasons}")
        return healthy

    @cached_property
    def _gpus(self) -> list[Gpu]:
        return gpus.visible_gpus()

    def _fitting(self, case: Case) -> tuple[list[Gpu], int]:
        return fitting_gpus(case.scenario, self._gpus, self.settings)


class LocalBackend(HostBackend):
    """This host, with vLLM's processes outside any container."""

    containers = ContainerUse.NEVER


class DockerBackend(HostBackend):
    """This host, with every node in a Docker container."""

    containers = ContainerUse.ALWAYS


def lease_on(claim: Claim, fitting: list[Gpu]) -> Lease:
    """Returns a case's lease on some of these GPUs or, without any, on cores."""
    memory = int(psutil.virtual_memory().total * _USABLE_MEMORY)
    return Lease(lease_folder(), claim, partial(_usage, fitting), memory)


def idle_count(among: list[Gpu]) -> int:
    """Counts those of these GPUs or, without any, the cores that nobody holds or waits for."""
    cores = {name: Memory(0, 1, name) for name in by_name(sorted(os.sched_getaffinity(0)))}
    return len(idle_gpus(lease_folder(), _usage(among) if among else cores))


def lease_for_command(who: str, held: list[Gpu]) -> Lease:
    """Returns a lease on all of these GPUs or, without any, on all cores."""
    choices = [gpu.uuid for gpu in held] or list(by_name(sorted(os.sched_getaffinity(0))))
    claim = Claim(who=who, choices=choices, count=len(choices))
    return Lease(lease_folder(), claim, partial(_usage, held), 0, for_command=True)


def by_name(cores: list[int]) -> dict[str, int]:
    return {f"core-{core}": core for core in cores}


def _usage(fitting: list[Gpu]) -> Usage:
    used = gpus.memory_used(fitting)
    return {g.uuid: Memory(used[g.uuid], g.memory_bytes, f"GPU {g.index}") for g in fitting}


def _memory_for(needs: CaseNeeds) -> int:
    """Estimates the bytes of host memory that a case takes on the CPU."""
    scenario = needs.case.scenario
    engines = sum(replica.scenario.parallel.dp for replica in scenario.replicas)
    weights = sum(file.stat().st_size for file in Path(needs.model_folder).glob("*.safetensors"))
    return scenario.ranks * BYTES_FOR_A_RANK + engines * weights
