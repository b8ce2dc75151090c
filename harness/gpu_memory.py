"""When GPU memory counts as leaked, on which leases, a run and the judge must agree."""

from collections.abc import Mapping

_GPU_MEMORY_NOISE = 128 << 20  # less than any process that still holds a CUDA context


def leaked_gpu_memory(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    growth = {uuid: after[uuid] - used for uuid, used in before.items()}
    return {uuid: grown for uuid, grown in growth.items() if grown > _GPU_MEMORY_NOISE}
