"""Placing each case as a job. Slurm does the scheduling, and we limit how many jobs wait."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property
from ipaddress import ip_address
from typing import Any

from harness.backends.base import SUPERVISOR_FOLDER, Runtime, supervisor_command
from harness.backends.host.gpus import Quarantine
from harness.backends.slurm import cluster
from harness.backends.slurm import cluster as options
from harness.backends.slurm.cluster import Cluster, Machine, read_cluster
from harness.backends.slurm.job import Job, SlurmRuntime, in_private_shm, step, submitted
from harness.core.compat.builds import cuda_of_number
from harness.core.errors import CannotRunHere, MachineError
from harness.core.gpus import Gpu, is_busy
from harness.core.plan import Allocation, Host
from harness.core.target import Target
from harness.core.text import counted
from harness.run import requirements
from harness.run.placement import PreparedCase
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings
from harness.targets.nvidia_driver import Driver, may_replace_libcuda
from harness.targets.probe import search_paths

Report = dict[str, Any]  # of supervisor/survey.py

_PATIENCE = 900.0  # a node's prolog runs first


# Each case at work is a few processes on a login node that others use too.
_MOST_AT_ONCE = {"cuda": 64, "cpu": 16}
_CORES_FOR_THE_FRONT_END = 2
_CORES_PER_RANK = 2


#: From what a job's nodes say of themselves to an allocation.


def survey(
    job: Job, addresses: dict[str, str], prepared: PreparedCase, wants_gpus: bool
) -> list[Report]:
    python = prepared.target.python
    trial = in_private_shm(python)
    asked = json.dumps(
        {
            "addresses": addresses,
            "wants_gpus": wants_gpus,
            "in_private_shm": trial,
            "search_paths": search_paths(prepared.case.scenario.env),
        }
    )
    command = [*supervisor_command(python, str(SUPERVISOR_FOLDER.parent), "survey"), asked]
    paths = [str(job.pulse), str(SUPERVISOR_FOLDER), python, prepared.model.folder]
    try:
        output = cluster.run(*step(job, list(addresses), paths, command), patience=_PATIENCE)
    except MachineError:
        job.require_undisturbed()
        raise
    rows = (row.partition("survey {") for row in output.splitlines())
    reports = {r["name"]: r for r in (json.loads("{" + rest) for _, mark, rest in rows if mark)}
    if silent := [name for name in addresses if name not in reports]:
        job.require_undisturbed()
        raise MachineError(f"node {silent[0]} did not describe itself")
    return [reports[name] for name in addresses]


def allocation_from(reports: list[Report], gpus_per_node: int, job: str) -> Allocation:
    for report in reports:
        if "error" in report:
            raise MachineError(f"node {report['name']}: {report['error']}")
    allocation = Allocation(
        device="cuda" if gpus_per_node else "cpu",
        gpus=[gpu for r in reports if gpus_per_node for gpu in _granted(r, gpus_per_node)],
        cores=reports[0]["cores"],
        ports=reports[0]["ports"],
        served_name="",
        hosts=tuple(Host(*(report[f.name] for f in fields(Host))) for report in reports),
        job=job,
        missing_tools=tuple(dict.fromkeys(t for r in reports for t in r.get("missing_tools", ()))),
    )
    for host in () if allocation.is_one_machine else allocation.hosts:
        if ip_address(host.address).is_loopback:
            cause = "takes another node's address for its own loopback; mend NodeAddr or /etc/hosts"
            raise MachineError(f"node {host.name} {cause}")
    return allocation


def require_drivers(reports: list[Report], prepared: PreparedCase) -> None:
    """Slurm does not know a node's driver, so this comes only once the job runs."""
    target, is_replaced = prepared.target, may_replace_libcuda(prepared.case.scenario)
    for report in reports:
        if target.cuda and (number := report.get("driver_cuda")):
            try:
                Driver(cuda_of_number(number), is_replaced=is_replaced).require(
                    target.cuda, target.spec
                )
            except MachineError as error:
                version = report["gpus"][0]["driver"]
                raise MachineError(
                    f"node {report['name']}: {error} With UV_CUDA_DRIVER_VERSION={version}, "
                    "the harness chooses a build for that driver before it submits a job."
                ) from None


def _granted(report: Report, count: int) -> list[Gpu]:
    """Where Slurm confines a job to its GPUs, both it and nvidia-smi number them from 0."""
    node, named, shown = report["name"], report["granted"], report["gpus"]
    if named is None and len(shown) != count:
        raise MachineError(f"node {node}: Slurm set no CUDA_VISIBLE_DEVICES, to say which GPUs")
    own = [g for g in shown if named is None or {str(g["index"]), g["uuid"]} & {*named.split(",")}]
    if len(own) < count:
        found = f"Slurm gave it '{named}', of which nvidia-smi shows {len(own)}"
        raise MachineError(f"node {node} needs {counted(count, 'whole GPU')}, but {found}")
    idle = [gpu for gpu in own if not is_busy(gpu["used_bytes"], gpu["memory_bytes"])]
    if len(idle) < count:
        held = ", ".join(
            f"{g['used_bytes'] >> 20} MiB of {g['uuid']}" for g in own if g not in idle
        )
        raise MachineError(f"node {node}: other processes hold {held}, which is this job's")
    return [Gpu(**{k: v for k, v in gpu.items() if k != "used_bytes"}) for gpu in idle[:count]]


#: Placing each case as a job. Slurm does the scheduling, and we only limit how many jobs wait.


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

    def shape(self, scenario: Scenario) -> options.JobShape:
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
        return options.JobShape(nodes, gpus, cores, minutes)

    @contextmanager
    def place(self, prepared: PreparedCase) -> Iterator[tuple[Allocation, Runtime]]:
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
