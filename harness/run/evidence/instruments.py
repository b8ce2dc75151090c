"""What a plan needs so that a failure leaves evidence, and collecting the core dumps."""

import asyncio
import base64
import shutil
import sysconfig
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import cast

from harness.backends.agent.supervisor import flight, tools
from harness.backends.agent.supervisor.evidence import SCRATCH
from harness.backends.host import gpus
from harness.core.kinds import OF_A_KERNEL
from harness.core.plan import NodePlan, Plan
from harness.core.recording.format import DUMPS, DumpFields, EventKind
from harness.core.recording.writer import append
from harness.core.text import progress
from harness.core.topology import Topology
from harness.core.waiting import Wait
from harness.run.deployment import Deployment

DRIVERS = Path(__file__).parents[2] / "backends" / "agent" / "driver"
DUMPS_ON = "CUDA_ENABLE_COREDUMP_ON_EXCEPTION"
# Without the GPU's memory a dump has about 100 MB, and holds no prompts or weights.
_LIGHT = (
    "skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory,skip_local_memory,"
    "skip_constbank_memory"
)
_WRITING_PATIENCE = 60.0
_MOST_READ = 2  # when all ranks fault, they do so in one kernel
_KEPT_FREE = 1 << 30


@cache
def py_spy() -> str:
    """Finds py-spy. It is a static program, so it also runs in an image."""
    schemes = (sysconfig.get_default_scheme(), "posix_user")
    beside_us = ":".join(sysconfig.get_path("scripts", scheme) for scheme in schemes)
    return shutil.which("py-spy", path=beside_us) or shutil.which("py-spy") or "py-spy"


def instrumented(plan: Plan, topology: Topology, wants_dumps: bool) -> Plan:
    """Adds the tools and variables with which a failure leaves stacks, traces and dumps."""
    services = [
        replace(service, nodes=[_node(node, own, wants_dumps) for node in service.nodes])
        for service in plan.services
        for own in [service.server.topology if service.server else topology]
    ]
    return replace(plan, services=services)


def has_dumps(node: NodePlan) -> bool:
    return bool(node.needs.gpu_uuids) and node.env.get(DUMPS_ON) == "1"


def _node(node: NodePlan, topology: Topology, wants_dumps: bool) -> NodePlan:
    paths = {str(DRIVERS), py_spy()} - {"py-spy"}
    if node.needs.host and node.needs.gpu_uuids:  # its supervisor watches them
        paths.add(gpus.library().__file__)
    needs = replace(node.needs, read_only=tuple(sorted({*node.needs.read_only, *paths})))
    node = replace(node, needs=needs)
    if not needs.gpu_uuids:
        return node
    env = {"NCCL_DEBUG": "WARN"} | _flight_recorder(topology) | node.env
    node = replace(node, env=({DUMPS_ON: "1"} if wants_dumps else {}) | env)
    if not has_dumps(node):
        return node
    # With dumps on, the driver's progress lines are all that the log shows of a fault.
    ours = {"CUDA_COREDUMP_SHOW_PROGRESS": "1", "CUDA_COREDUMP_FILE": f"{SCRATCH}{tools.FOLDER}/%p"}
    return replace(node, env={"CUDA_COREDUMP_GENERATION_FLAGS": _LIGHT} | node.env | ours)


def _flight_recorder(topology: Topology) -> dict[str, str]:
    # A dense model's DP engines each have a rank 0, and torch fails if two make one pipe at once.
    if topology.world_size == 1 or (topology.dp > 1 and not topology.ep):
        return {}
    folder = f"{SCRATCH}{flight.FOLDER}/"
    return {
        "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000",
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": folder + flight.PIPE,
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": folder + flight.DUMP,
    }


async def let_dumps_finish(deployment: Deployment) -> None:
    """Waits for faulted processes to exit, since the driver writes a dump after its report."""
    deadline = deployment.now() + _WRITING_PATIENCE
    with Wait("waiting for the driver to write its core dumps"):
        while deployment.now() < deadline and not deployment.broken.is_set():
            found = deployment.findings
            if all(f.process.has_exited for f in found if "Detected an exception" in f.matched):
                return
            await asyncio.sleep(0.05)


async def collect_dumps(deployment: Deployment, has_xid: bool, limit: int) -> None:
    """Copies core dumps of up to `limit` bytes into the recording, with cuda-gdb's reading."""
    nodes = deployment.plan.nodes
    faulted = [found.process for found in deployment.findings if found.kind in OF_A_KERNEL]
    is_on = any(map(has_dumps, nodes))
    if not (faulted or has_xid or (is_on and deployment.has_fatal_error)):
        return
    answers = [await deployment.ask(node, "dumps") for node in range(len(nodes))]
    found = [
        cast(DumpFields, {"node": n, **dump})
        for n, a in enumerate(answers)
        for dump in a.get("dumps", [])
    ]
    order = [(process.node, process.pid) for process in faulted]
    order += [(dump["node"], dump["pid"]) for dump in found]
    found.sort(key=lambda dump: order.index((dump["node"], dump["pid"])))
    ours = tools.find_debugger()
    for dump in found[:_MOST_READ]:
        progress("  reading a core dump")
        stem = (
            f"{DUMPS}/{deployment.roster.label(deployment.roster.get(dump['node'], dump['pid']))}"
        )
        file = deployment.recorder.folder / f"{stem}.nvcudmp"
        if dump["bytes"] <= limit and await _fetch(deployment, dump, file):
            limit, dump["file"] = limit - dump["bytes"], f"{stem}.nvcudmp"
        if theirs := answers[dump["node"]]["debugger"]:  # an image's own fits its CUDA
            answer = await deployment.ask(
                dump["node"], "debug", tools.PATIENCE, debugger=theirs, pid=dump["pid"]
            )
            dump["output"] = answer.get("output") or answer.get("trouble")
        elif ours and "file" in dump:
            dump["output"] = await asyncio.to_thread(tools.debug, ours, str(file), None)
        if output := dump.get("output"):
            deployment.recorder.write_text(f"{stem}.cuda-gdb.txt", output)
    has_debugger = bool(ours or any(answer.get("debugger") for answer in answers))
    deployment.record(EventKind.CORE_DUMPS, is_on=is_on, has_debugger=has_debugger, dumps=found)


async def _fetch(deployment: Deployment, dump: DumpFields, file: Path) -> bool:
    """Copies a dump from its node, unless that would leave no room for the verdict."""
    offset = 0
    with suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        has_room = shutil.disk_usage(file.parent).free > dump["bytes"] + _KEPT_FREE
        while has_room and offset < dump["bytes"]:
            answer = await deployment.ask(dump["node"], "dump", pid=dump["pid"], offset=offset)
            if not (data := base64.b64decode(answer.get("data", ""))):
                break
            append(file, data)
            offset += len(data)
    return _is_whole(file, dump["bytes"])


def _is_whole(file: Path, size: int) -> bool:
    """Whether the file has its full size. A partial file is removed."""
    if file.exists() and file.stat().st_size != size:
        file.unlink()
    return file.exists()
