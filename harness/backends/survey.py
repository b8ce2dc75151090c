"""Making an allocation from other machines' answers to agent/supervisor/survey.py."""

from dataclasses import fields, replace
from ipaddress import ip_address
from typing import Any

from harness.backends.backend import CaseNeeds, fitting_gpus
from harness.core.compat import builds
from harness.core.errors import CannotRunHere, MachineError
from harness.core.gpus import Gpu, is_busy
from harness.core.plan import Allocation, Host
from harness.core.text import counted
from harness.scenario.ports import port_blocks
from harness.scenario.settings import Settings

Report = dict[str, Any]


def question(needs: CaseNeeds, addresses: dict[str, str], wants_gpus: bool) -> dict[str, Any]:
    """Returns the survey's argument. Outside of Slurm, add the `name` of the node that is asked."""
    return {
        "addresses": addresses,
        "wants_gpus": wants_gpus,
        "port_blocks": port_blocks(needs.case.scenario),
        "search_paths": dict(needs.search_paths),
    }


def placeholders(allocation: Allocation, nodes: int, gpus: int, cores: int) -> Allocation:
    """Gives a dry run's allocation hosts that nobody has chosen yet, each with these devices."""
    numbers = list(range(cores))
    hosts = tuple(
        Host(f"<node {n}>", f"<address of node {n}>", "<interface>", numbers, "", "", str(n))
        for n in range(nodes)
    )
    own = [
        replace(allocation.gpus[0], index=n % gpus, uuid=f"gpu-{n}") for n in range(nodes * gpus)
    ]
    return replace(allocation, gpus=own, cores=numbers, hosts=hosts)


def allocation_from(reports: list[Report], gpus_per_node: int, job: str | None) -> Allocation:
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
        hosts=tuple(Host(*(r.get(f.name, f.default) for f in fields(Host))) for r in reports),
        job=job,
        missing_tools=tuple(dict.fromkeys(t for r in reports for t in r.get("missing_tools", ()))),
    )
    for host in () if allocation.shares_loopback else allocation.hosts:
        if ip_address(host.address).is_loopback:
            cause = (
                "takes another node's address for its own loopback; fix its address or /etc/hosts"
            )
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


def require_fitting_gpus(
    needs: CaseNeeds, allocation: Allocation, settings: Settings, fix: str
) -> None:
    """Skips a case whose GPUs are too small or too old, which a scheduler cannot know."""
    try:
        fitting_gpus(needs.case.scenario, allocation.gpus, settings)
    except CannotRunHere as reason:
        given = f"it was given {allocation.gpus[0].name} on {allocation.hosts[0].name}"
        raise CannotRunHere(f"{reason}: {given}; {fix}") from None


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
