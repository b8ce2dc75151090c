"""Running every rank as its own vLLM node, so that all of them fit on one GPU."""

from typing import Any

from harness.dialect.versions import Feature, has
from harness.targets.target import Target
from harness.topology import Topology

_SHARED_GPU_SHARE = 0.8
_SHARED_GPU_KV_BYTES = 1 << 30


def sharing_flags(target: Target, topology: Topology) -> dict[str, Any]:
    share = round(_SHARED_GPU_SHARE / topology.world_size, 3)
    flags: dict[str, Any] = {"gpu-memory-utilization": share}
    if has(target.version, Feature.KV_CACHE_BYTES):
        # Profiling would take the other ranks' allocations for its own.
        flags["kv-cache-memory-bytes"] = _SHARED_GPU_KV_BYTES
    return flags
