"""What a plan needs beyond its scenario, so that there is evidence when something goes wrong."""

import shutil
import sysconfig
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.deploy.plan import NodePlan, Plan
from harness.runtime.supervisor import dumps, flight
from harness.runtime.supervisor.evidence import SCRATCH
from harness.topology import Topology

DRIVERS = Path(__file__).parents[1] / "driver"
DUMPS_ON = "CUDA_ENABLE_COREDUMP_ON_EXCEPTION"
# Without the GPU's memory a dump has about 100 MB, and holds no prompts or weights.
_LIGHT = (
    "skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory,skip_local_memory,"
    "skip_constbank_memory"
)


@cache
def py_spy() -> str:
    """A static program, so it also runs in an image."""
    schemes = (sysconfig.get_default_scheme(), "posix_user")
    beside_us = ":".join(sysconfig.get_path("scripts", scheme) for scheme in schemes)
    return shutil.which("py-spy", path=beside_us) or shutil.which("py-spy") or "py-spy"


def instrumented(plan: Plan, topology: Topology, wants_dumps: bool) -> Plan:
    return replace(plan, nodes=[_node(node, topology, wants_dumps) for node in plan.nodes])


def has_dumps(node: NodePlan) -> bool:
    return bool(node.needs.gpu_uuids) and node.env.get(DUMPS_ON) == "1"


def _node(node: NodePlan, topology: Topology, wants_dumps: bool) -> NodePlan:
    tools = {str(DRIVERS), py_spy()} - {"py-spy"}
    needs = replace(node.needs, read_only=tuple(sorted({*node.needs.read_only, *tools})))
    node = replace(node, needs=needs)
    if not needs.gpu_uuids:
        return node
    env = {"NCCL_DEBUG": "WARN"} | _flight_recorder(topology) | node.env
    node = replace(node, env=({DUMPS_ON: "1"} if wants_dumps else {}) | env)
    if not has_dumps(node):
        return node
    # With dumps on, the driver's progress lines are all that the log shows of a fault.
    ours = {"CUDA_COREDUMP_SHOW_PROGRESS": "1", "CUDA_COREDUMP_FILE": f"{SCRATCH}{dumps.FOLDER}/%p"}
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
