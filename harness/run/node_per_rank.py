"""Running every rank as its own vLLM node, so that all of them fit on one GPU."""

from typing import Any

from harness.dialect.versions import Feature, has
from harness.schedule.ports import LOOPBACK
from harness.targets.target import Target
from harness.topology import Topology

_SHARED_GPU_SHARE = 0.8
_SHARED_GPU_KV_BYTES = 1 << 30


def sharing_settings(
    target: Target, topology: Topology, device: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """The flags and variables that every node needs."""
    flags: dict[str, Any] = {}
    if topology.ranks_per_engine > 1:
        flags["distributed-executor-backend"] = "mp"
    if device == "cpu":
        return flags, {}
    flags["gpu-memory-utilization"] = round(_SHARED_GPU_SHARE / topology.world_size, 3)
    if has(target.version, Feature.KV_CACHE_BYTES):
        # Profiling would take the other ranks' allocations for its own.
        flags["kv-cache-memory-bytes"] = _SHARED_GPU_KV_BYTES
    if topology.tp > 1:
        flags["disable-custom-all-reduce"] = True
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    return flags, env


def node_flags(index: int, topology: Topology, ports: list[int]) -> dict[str, Any]:
    _, handshake_port, master_port = ports
    flags: dict[str, Any] = {"headless": True} if index > 0 else {}
    if topology.dp > 1:
        flags |= {
            "data-parallel-size-local": 1,
            "data-parallel-address": LOOPBACK,
            "data-parallel-rpc-port": handshake_port,
        }
    if topology.ranks_per_engine > 1:
        flags |= {
            "nnodes": topology.world_size,
            "node-rank": index,
            "master-addr": LOOPBACK,
            "master-port": master_port,
        }
    elif index > 0:
        flags["data-parallel-start-rank"] = index
    return flags
