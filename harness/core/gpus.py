"""A GPU, and when it counts as busy or its memory as leaked. A run and the judge must agree."""

from collections.abc import Mapping
from dataclasses import dataclass

_BUSY_SHARE = 0.1  # a desktop takes less; someone else's model takes more
_GPU_MEMORY_NOISE = 128 << 20  # less than any process that still holds a CUDA context


@dataclass(frozen=True)
class Gpu:
    """One GPU, as NVML describes it."""

    index: int  # in PCI order
    uuid: str
    name: str
    memory_bytes: int
    driver: str
    compute_capability: str

    @property
    def is_simulated(self) -> bool:
        return self.name == "Simulated CUDA device"  # as fixtures/simulated_gpus names it


def is_busy(used: int, total: int) -> bool:
    return used > total * _BUSY_SHARE


def leaked_gpu_memory(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    """Returns the bytes by which each GPU's memory in use has grown beyond the noise."""
    growth = {uuid: after[uuid] - used for uuid, used in before.items()}
    return {uuid: grown for uuid, grown in growth.items() if grown > _GPU_MEMORY_NOISE}
