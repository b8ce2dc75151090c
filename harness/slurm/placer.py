"""Placing each case as a job. Slurm does the scheduling, and we only limit how many jobs wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from harness.deploy import requirements
from harness.deploy.placement import Prepared
from harness.deploy.plan import Allocation
from harness.errors import CannotRunHere, MachineError
from harness.runtime.base import Runtime
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.schedule.quarantine import Quarantine
from harness.settings import Settings
from harness.slurm import options
from harness.slurm.cluster import Cluster, Machine, read_cluster
from harness.slurm.job import submitted
from harness.slurm.steps import SlurmRuntime
from harness.slurm.survey import allocation_from, require_drivers, survey
from harness.targets.target import Target
from harness.text import counted

# Each case at work is a few processes on a login node that others use too.
_MOST_AT_ONCE = {"cuda": 64, "cpu": 16}
_CORES_FOR_THE_FRONT_END = 2
_CORES_PER_RANK = 2


class SlurmPlacer:
    def __init__(self, settings: Settings, device: str) -> None:
        options.check(settings.slurm_options)
        self._settings, self._device = settings, device
        self.quarantine = Quarantine()

    @cached_property
    def cluster(self) -> Cluster:
        cluster = read_cluster(options.partitions(self._settings.slurm_options))
        if self._device == "cuda" and not cluster.gpus:
            raise MachineError("no node of Slurm's has a GPU; choose the cpu device to go without")
        return cluster

    def capacity(self) -> int:
        """GPUs, or on the CPU nodes."""
        size = self.cluster.gpus if self._device == "cuda" else len(self.cluster.machines)
        return min(size, _MOST_AT_ONCE[self._device])

    def share(self, case: Case) -> int:
        shape = self.shape(case.scenario)
        share = shape.nodes * (shape.gpus_per_node or 1)
        if share > self.capacity():
            unit = "GPUs" if shape.gpus_per_node else "nodes"
            raise CannotRunHere(f"needs {share} {unit}, and a run takes {self.capacity()} at most")
        return share

    def shape(self, scenario: Scenario) -> options.Shape:
        share_gpu = self._settings.share_gpu
        nodes = 1 if share_gpu else scenario.nodes
        gpus = requirements.gpu_count(scenario, share_gpu) // nodes if self._device == "cuda" else 0
        fitting = self._fitting(nodes, gpus)
        ranks = scenario.parallel.topology.world_size // nodes
        # No more than its GPUs' part of a node, so that cores keep no other GPU idle.
        fair = min(m.cores * gpus // m.gpus if gpus else m.cores for m in fitting)
        cores = min(_CORES_FOR_THE_FRONT_END + _CORES_PER_RANK * ranks, max(1, fair))
        minutes = options.minutes_for(scenario)
        minutes = min(minutes, self.cluster.longest_minutes or minutes)
        return options.Shape(nodes, gpus, cores, minutes)

    @contextmanager
    def place(self, prepared: Prepared) -> Iterator[tuple[Allocation, Runtime]]:
        case, settings = prepared.case, self._settings
        shape = self.shape(case.scenario)
        if shape.gpus_per_node:
            _require_torch_for_gpus(prepared.target)
        # Slurm chooses the GPUs, so one that has failed takes its node out of the run.
        failed = {gpu.host for gpu in self.quarantine.gpus.values() if gpu.host}
        words = options.excluding(failed, settings.slurm_options)
        with submitted(options.sbatch_words(case.id, shape, words)) as job:
            addresses = job.wait(case.id)
            reports = survey(job, addresses, prepared, wants_gpus=bool(shape.gpus_per_node))
            allocation = allocation_from(reports, shape.gpus_per_node, job.id)
            if allocation.gpus:
                require_drivers(reports, prepared)
                self._require_fitting_gpus(case.scenario, allocation)
            allocation = replace(allocation, node_per_rank=settings.share_gpu)
            with_private_shm = [report["name"] for report in reports if report["has_private_shm"]]
            yield allocation, SlurmRuntime(job, allocation.hosts[0].name, with_private_shm)

    def _fitting(self, nodes: int, gpus: int) -> list[Machine]:
        fitting = [machine for machine in self.cluster.machines if machine.gpus >= gpus]
        if len(fitting) < nodes:
            asked = counted(nodes, "node") + (f" with {counted(gpus, 'GPU')}" if gpus else "")
            raise CannotRunHere(f"needs {asked}, and Slurm has {len(fitting)}")
        return fitting

    def _require_fitting_gpus(self, scenario: Scenario, allocation: Allocation) -> None:
        """Slurm knows neither a GPU's memory nor its generation."""
        try:
            requirements.fitting_gpus(scenario, allocation.gpus, self._settings)
        except CannotRunHere as reason:
            given = f"Slurm gave it {allocation.gpus[0].name} on {allocation.hosts[0].name}"
            raise CannotRunHere(f"{reason}: {given}; ask for others in slurm-options") from None


def _require_torch_for_gpus(target: Target) -> None:
    """uv's `auto` goes by the driver of the machine that installs, and a login node has none."""
    if target.packages.get("torch", "").endswith("+cpu"):
        raise MachineError(
            f"{target.python} has torch for the CPU. Remove that environment, and install it "
            "again with UV_CUDA_DRIVER_VERSION set to the version of the nodes' driver"
        )
