"""The back end that runs each case as a Slurm job."""

import json
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Literal

from harness.backends import apptainer
from harness.backends.backend import (
    Backend,
    CaseNeeds,
    ContainerUse,
    Reservation,
)
from harness.backends.base import SUPERVISOR_FOLDER, supervisor_command
from harness.backends.slurm import cluster
from harness.backends.slurm.cluster import Cluster, JobShape, Machine, read_cluster
from harness.backends.slurm.containers import PYXIS, Step, step_for
from harness.backends.slurm.job import (
    Job,
    SlurmRuntime,
    agent_folder,
    in_private_shm,
    run_step,
    submitted,
)
from harness.backends.survey import (
    Report,
    allocation_from,
    placeholders,
    question,
    require_drivers,
    require_fitting_gpus,
)
from harness.core.errors import CannotRunHere, MachineError
from harness.core.plan import Allocation
from harness.core.target import Target
from harness.core.text import counted
from harness.scenario.cases import Case
from harness.scenario.load import Load
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings

_COMMANDS = ("sinfo", "sbatch", "srun", "scontrol", "scancel")
# Each case at work is a few processes on a login node that others use too.
_MOST_AT_ONCE = {"cuda": 64, "cpu": 16}
_CORES_FOR_THE_FRONT_END = 2
_CORES_PER_RANK = 2


class SlurmBackend(Backend):
    """A Slurm cluster. Slurm does the scheduling, and the harness limits how many jobs wait."""

    containers_share_host = True

    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings, device)
        cluster.check(settings.slurm_options)

    @classmethod
    def container_use(cls, settings: Settings) -> ContainerUse:
        if not settings.slurm_containers:
            return ContainerUse.NEVER
        return ContainerUse.ALWAYS if settings.base_image else ContainerUse.FOR_IMAGES

    @classmethod
    def image_source(cls, settings: Settings) -> str:
        name = "PyxisImages" if settings.slurm_containers == PYXIS else "ApptainerImages"
        return f"harness.targets.image_files:{name}"

    @cached_property
    def cluster(self) -> Cluster:
        found = read_cluster(cluster.partitions(self.settings.slurm_options))
        if self.device == "cuda" and not found.gpus:
            raise MachineError("no node of Slurm's has a GPU; choose the cpu device to go without")
        return found

    def capacity(self) -> int:
        """Counts GPUs, or nodes if the device is the CPU."""
        size = self.cluster.gpus if self.device == "cuda" else len(self.cluster.machines)
        return min(size, _MOST_AT_ONCE[self.device])

    def share(self, case: Case) -> int:
        shape = self.shape(case.scenario)
        share = shape.nodes * (shape.gpus_per_node or 1)
        if share > self.capacity():
            unit = "GPUs" if shape.gpus_per_node else "nodes"
            raise CannotRunHere(f"needs {share} {unit}, and a run takes {self.capacity()} at most")
        return share

    def shape(self, scenario: Scenario, further_loads: Sequence[list[Load]] = ()) -> JobShape:
        """Returns the nodes, GPUs, cores and time that a scenario's job asks for."""
        most = max((machine.gpus for machine in self.cluster.machines), default=0)
        nodes, ranks, gpus = self.spread(scenario, most)
        fitting = self._fitting(nodes, gpus)
        # No more than its GPUs' part of a node, so that cores keep no other GPU idle.
        fair = min(m.cores * gpus // m.gpus if gpus else m.cores for m in fitting)
        cores = min(_CORES_FOR_THE_FRONT_END + _CORES_PER_RANK * ranks, max(1, fair))
        minutes = cluster.minutes_for(scenario, further_loads)
        minutes = min(minutes, self.cluster.longest_minutes or minutes)
        return JobShape(nodes, gpus, cores, minutes)

    @contextmanager
    def reserve(self, needs: CaseNeeds) -> Iterator[Reservation]:
        case, settings = needs.case, self.settings
        shape = self.shape(case.scenario, case.further_loads)
        if shape.gpus_per_node:
            _require_torch_for_gpus(needs.target)
        # Slurm chooses the GPUs, so one that has failed takes its node out of the run.
        failed = {gpu.host for gpu in self.quarantine.gpus.values() if gpu.host}
        words = cluster.excluding(failed, settings.slurm_options)
        with submitted(cluster.sbatch_words(case.id, shape, words)) as job:
            addresses = job.wait(case.id)
            engine, in_image = settings.slurm_containers, bool(needs.target.image_id)
            reports = survey(job, addresses, needs, bool(shape.gpus_per_node), engine)
            allocation = allocation_from(reports, shape.gpus_per_node, job.id)
            if allocation.gpus:
                require_drivers(reports, needs)
                require_fitting_gpus(needs, allocation, settings, "ask for others in slurm-options")
            allocation = replace(allocation, node_per_rank=settings.share_gpu)
            with_private_shm = [(r["name"], in_image) for r in reports if r["has_private_shm"]]
            runtime = SlurmRuntime(job, allocation.hosts[0].name, with_private_shm, engine)
            yield Reservation(allocation, runtime)

    def preview(self, case: Case) -> tuple[Allocation, str | None]:
        """Only a running job has nodes, so placeholders stand for them."""
        allocation, shape = super().preview(case)[0], self.shape(case.scenario)
        words = cluster.sbatch_words(case.id, shape, self.settings.slurm_options)
        allocation = placeholders(
            allocation, shape.nodes, shape.gpus_per_node, shape.cores_per_node
        )
        return allocation, shlex.join(["sbatch", *words])

    def examine(self) -> tuple[Literal["ok", "warning", "error"], str]:
        if missing := [command for command in _COMMANDS if not shutil.which(command)]:
            return "error", f"Slurm's commands are not here: {', '.join(missing)}"
        machines, shape = (
            self.cluster.machines,
            self.shape(Scenario.model_validate({"model": "any"})),
        )
        version = cluster.run("sinfo", "--version").strip()
        detail = f"{version}; {counted(len(machines), 'node')}, {counted(self.cluster.gpus, 'GPU')}"
        if engine := self.settings.slurm_containers:
            detail += f"; {_examine_pyxis() if engine == PYXIS else apptainer.examine()}"
        words = cluster.sbatch_words("doctor", shape, self.settings.slurm_options)
        cluster.run("sbatch", "--test-only", *words, "--wrap=true")
        if down := [machine.name for machine in machines if not machine.is_up]:
            count = counted(len(down), "node")
            return "warning", f"{detail}; {count} out of service, such as {down[0]}"
        return "ok", f"{detail}; it would take a job with these options"

    def _fitting(self, nodes: int, gpus: int) -> list[Machine]:
        fitting = [machine for machine in self.cluster.machines if machine.gpus >= gpus]
        if len(fitting) < nodes:
            asked = counted(nodes, "node") + (f" with {counted(gpus, 'GPU')}" if gpus else "")
            raise CannotRunHere(f"needs {asked}, and Slurm has {len(fitting)}")
        return fitting


def _examine_pyxis() -> str:
    if "--container-image" not in cluster.run("srun", "--help"):
        raise MachineError("srun has no --container-image, so this cluster has no Pyxis")
    return "Pyxis"


def _require_torch_for_gpus(target: Target) -> None:
    """uv's `auto` goes by the driver of the machine that installs, and a login node has none."""
    if target.packages.get("torch", "").endswith("+cpu"):
        raise MachineError(
            f"{target.python} has torch for the CPU. Remove that environment, and install it "
            "again with UV_CUDA_DRIVER_VERSION set to the version of the nodes' driver"
        )


def survey(
    job: Job, addresses: dict[str, str], needs: CaseNeeds, wants_gpus: bool, engine: str | None
) -> list[Report]:
    """Asks each of the job's nodes for its GPUs, free ports and compilers, as vLLM sees them."""
    node, hosts = needs.launches[0], list(addresses)
    has_own_shm = node.image and engine != PYXIS
    trial = None if has_own_shm else in_private_shm(node)
    asked = json.dumps(question(needs, addresses, wants_gpus) | {"in_private_shm": trial})
    command = [*supervisor_command(node.python, agent_folder(node), "survey"), asked]
    step = step_for(engine, node, command, wants_gpus)
    paths = [str(job.pulse), str(SUPERVISOR_FOLDER), *step.paths, needs.model_folder]
    if step.options:  # from inside its container, the node's own paths are out of sight
        run_step(job, hosts, Step(["true"], paths, step.env))
    output = run_step(job, hosts, step._replace(paths=paths))
    rows = (row.partition("survey {") for row in output.splitlines())
    reports = {r["name"]: r for r in (json.loads("{" + rest) for _, mark, rest in rows if mark)}
    if silent := [name for name in addresses if name not in reports]:
        job.require_undisturbed()
        raise MachineError(f"node {silent[0]} did not describe itself")
    return [reports[name] for name in addresses]
