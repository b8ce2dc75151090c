"""From what a job's nodes say of themselves to an allocation."""

import json
from dataclasses import fields
from ipaddress import ip_address
from typing import Any

from harness.deploy.placement import Prepared
from harness.deploy.plan import Allocation, Host
from harness.dialect.cuda_builds import cuda_of_number
from harness.errors import MachineError
from harness.gpu_memory import is_busy
from harness.runtime.base import SUPERVISOR_FOLDER, supervisor_command
from harness.schedule.gpus import Gpu
from harness.slurm import client
from harness.slurm.job import Job
from harness.slurm.steps import in_private_shm, step
from harness.targets.nvidia_driver import Driver, may_replace_libcuda
from harness.targets.probe import search_paths
from harness.text import counted

Report = dict[str, Any]  # of supervisor/survey.py

_PATIENCE = 900.0  # a node's prolog runs first


def survey(
    job: Job, addresses: dict[str, str], prepared: Prepared, wants_gpus: bool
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
        output = client.run(*step(job, list(addresses), paths, command), patience=_PATIENCE)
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


def require_drivers(reports: list[Report], prepared: Prepared) -> None:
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
