"""The back end that runs each case as a Slurm job."""

import json
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property
from ipaddress import ip_address
from typing import Any, Literal

from harness.backends.backend import (
    Backend,
    CaseNeeds,
    Reservation,
    fitting_gpus,
    gpu_count,
)
from harness.backends.base import SUPERVISOR_FOLDER, supervisor_command
from harness.backends.slurm import cluster
from harness.backends.slurm.cluster import Cluster, JobShape, Machine, read_cluster
from harness.backends.slurm.job import Job, SlurmRuntime, in_private_shm, step, submitted
from harness.core.compat import builds
from harness.core.errors import CannotRunHere, MachineError
from harness.core.gpus import Gpu, is_busy
from harness.core.plan import Allocation, Host
from harness.core.target import Target
from harness.core.text import counted
from harness.scenario.cases import Case
from harness.scenario.load import Load
from harness.scenario.ports import port_blocks
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings

Report = dict[str, Any]  # of supervisor/survey.py

_PATIENCE = 900.0  # a node's prolog runs first
_COMMANDS = ("sinfo", "sbatch", "srun", "scontrol", "scancel")
# Each case at work is a few processes on a login node that others use too.
_MOST_AT_ONCE = {"cuda": 64, "cpu": 16}
_CORES_FOR_THE_FRONT_END = 2
_CORES_PER_RANK = 2


class SlurmBackend(Backend):
    """A Slurm cluster. Slurm does the scheduling, and the harness limits how many jobs wait."""

    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings, device)
        cluster.check(settings.slurm_options)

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
        nodes, ranks = self._nodes_and_their_ranks(scenario)
        gpus = ranks if scenario.roles and nodes > 1 else 0
        gpus = gpus or gpu_count(scenario, self.settings.share_gpu) // nodes
        gpus = gpus if self.device == "cuda" else 0
        fitting = self._fitting(nodes, gpus)
        # No more than its GPUs' part of a node, so that cores keep no other GPU idle.
        fair = min(m.cores * gpus // m.gpus if gpus else m.cores for m in fitting)
        cores = min(_CORES_FOR_THE_FRONT_END + _CORES_PER_RANK * ranks, max(1, fair))
        minutes = cluster.minutes_for(scenario, further_loads)
        minutes = min(minutes, self.cluster.longest_minutes or minutes)
        return JobShape(nodes, gpus, cores, minutes)

    def _nodes_and_their_ranks(self, scenario: Scenario) -> tuple[int, int]:
        """Roles share a node if they fit on one. Otherwise each replica has its own nodes."""
        servers = [replica.scenario for replica in scenario.replicas]
        fits = self.device == "cpu" or any(m.gpus >= scenario.ranks for m in self.cluster.machines)
        is_small = all(one.nodes == 1 for one in servers) and (fits or not scenario.roles)
        if self.settings.share_gpu or is_small:
            return 1, scenario.ranks
        if scenario.router:
            cause = "its router needs all servers on one node, since they listen on loopback"
            raise CannotRunHere(f"{cause}; without `router` they can have a node each")
        most = max(one.parallel.topology.world_size // one.nodes for one in servers)
        return sum(one.nodes for one in servers), most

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
            reports = survey(job, addresses, needs, wants_gpus=bool(shape.gpus_per_node))
            allocation = allocation_from(reports, shape.gpus_per_node, job.id)
            if allocation.gpus:
                require_drivers(reports, needs)
                self._require_fitting_gpus(case.scenario, allocation)
            allocation = replace(allocation, node_per_rank=settings.share_gpu)
            with_private_shm = [report["name"] for report in reports if report["has_private_shm"]]
            runtime = SlurmRuntime(job, allocation.hosts[0].name, with_private_shm)
            yield Reservation(allocation, runtime)

    def preview(self, case: Case) -> tuple[Allocation, str | None]:
        """Only a running job has nodes, so placeholders stand for them."""
        allocation, shape = super().preview(case)[0], self.shape(case.scenario)
        cores = list(range(shape.cores_per_node))
        hosts = tuple(
            Host(f"<node {n}>", f"<address of node {n}>", "<interface>", cores, "", "", str(n))
            for n in range(shape.nodes)
        )
        gpus = [
            replace(allocation.gpus[0], index=n % shape.gpus_per_node, uuid=f"gpu-{n}")
            for n in range(shape.nodes * shape.gpus_per_node)
        ]
        words = cluster.sbatch_words(case.id, shape, self.settings.slurm_options)
        return replace(allocation, gpus=gpus, cores=cores, hosts=hosts), shlex.join(
            ["sbatch", *words]
        )

    def examine(self) -> tuple[Literal["ok", "warning", "error"], str]:
        if missing := [command for command in _COMMANDS if not shutil.which(command)]:
            return "error", f"Slurm's commands are not here: {', '.join(missing)}"
        machines, shape = (
            self.cluster.machines,
            self.shape(Scenario.model_validate({"model": "any"})),
        )
        version = cluster.run("sinfo", "--version").strip()
        detail = f"{version}; {counted(len(machines), 'node')}, {counted(self.cluster.gpus, 'GPU')}"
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

    def _require_fitting_gpus(self, scenario: Scenario, allocation: Allocation) -> None:
        """Skips a case whose GPUs are too small or too old, which Slurm cannot know beforehand."""
        try:
            fitting_gpus(scenario, allocation.gpus, self.settings)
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


def survey(job: Job, addresses: dict[str, str], needs: CaseNeeds, wants_gpus: bool) -> list[Report]:
    """Asks each of the job's nodes for its GPUs, free ports and compilers."""
    python = needs.target.python
    trial = in_private_shm(python)
    asked = json.dumps(
        {
            "addresses": addresses,
            "wants_gpus": wants_gpus,
            "port_blocks": port_blocks(needs.case.scenario),
            "in_private_shm": trial,
            "search_paths": dict(needs.search_paths),
        }
    )
    command = [*supervisor_command(python, str(SUPERVISOR_FOLDER.parent), "survey"), asked]
    paths = [str(job.pulse), str(SUPERVISOR_FOLDER), python, needs.model_folder]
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
    """Turns the nodes' reports into an allocation, or raises what is wrong with a node."""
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
            cause = "takes another node's address for its own loopback; fix NodeAddr or /etc/hosts"
            raise MachineError(f"node {host.name} {cause}")
    return allocation


def require_drivers(reports: list[Report], needs: CaseNeeds) -> None:
    """Refuses a node whose driver is too old. Only a running job can tell."""
    built = needs.target.cuda
    if not built or needs.may_replace_libcuda:
        return
    for report in reports:
        number = report.get("driver_cuda")
        if number and not builds.runs(cuda := builds.cuda_of_number(number), built):
            cause, fix = builds.mismatch(cuda, built, needs.target.spec)
            version = report["gpus"][0]["driver"]
            raise MachineError(
                f"node {report['name']}: {cause}. {fix} With UV_CUDA_DRIVER_VERSION={version}, "
                "the harness chooses a build for that driver before it submits a job."
            )


def _granted(report: Report, count: int) -> list[Gpu]:
    """Returns the idle GPUs that Slurm gave the job on one node.

    Where Slurm confines a job to its GPUs, both it and nvidia-smi number them from 0.
    """
    node, named, shown = report["name"], report["granted"], report["gpus"]
    if named is None and len(shown) != count:
        raise MachineError(f"node {node}: Slurm set no CUDA_VISIBLE_DEVICES, to say which GPUs")
    own = [g for g in shown if named is None or {str(g["index"]), g["uuid"]} & {*named.split(",")}]
    if len(own) < count:
        found = f"Slurm gave it '{named}', of which nvidia-smi shows {len(own)}"
        raise MachineError(f"node {node} needs {counted(count, 'whole GPU')}, but {found}")
    idle = [gpu for gpu in own if not is_busy(gpu["used_bytes"], gpu["memory_bytes"])]
    if len(idle) < count:
        in_use = ", ".join(
            f"{g['used_bytes'] >> 20} MiB of {g['uuid']}" for g in own if g not in idle
        )
        raise MachineError(f"node {node}: other processes hold {in_use}, which is this job's")
    return [Gpu(**{k: v for k, v in gpu.items() if k != "used_bytes"}) for gpu in idle[:count]]
