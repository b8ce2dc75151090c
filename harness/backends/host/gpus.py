"""This machine's GPUs as NVML reports them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pynvml

from harness.core.errors import MachineError
from harness.core.gpus import Gpu

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


def has_nvidia_hardware() -> bool:
    """Is true also if the driver is broken: that is an error, not a reason to use the CPU."""
    if Path("/dev/nvidiactl").exists() or any(
        (device / "vendor").read_text().startswith(_NVIDIA_VENDOR)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    ):
        return True
    try:  # WSL has neither of the above
        with _nvml():
            return bool(pynvml.nvmlDeviceGetCount())
    except MachineError:
        return False


def visible_gpus() -> list[Gpu]:
    """Returns the whole GPUs that CUDA_VISIBLE_DEVICES allows, and raises if there are none."""
    with _nvml():
        driver = pynvml.nvmlSystemGetDriverVersion()
        gpus, split = [], []
        for index in range(pynvml.nvmlDeviceGetCount()):
            with _unless_lost():
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                if _is_split(handle):
                    split.append(str(index))
                else:
                    gpus.append(_describe(index, handle, driver))
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = _only(gpus, allowed)
    if not gpus:
        hidden = "" if allowed is None else f" (CUDA_VISIBLE_DEVICES is '{allowed}')"
        hidden += f" (MIG mode rules out GPU {', '.join(split)})" if split else ""
        raise MachineError(f"no GPU is visible{hidden}; choose the cpu device to run without one")
    return gpus


def driver_cuda() -> int | None:
    """The newest CUDA that the driver supports, such as 12080."""
    # This call asks the libcuda that loads here, so it sees a forward-compatibility library.
    with _nvml(), suppress(pynvml.NVMLError):
        return int(pynvml.nvmlSystemGetCudaDriverVersion_v2())
    return None


def memory_used(gpus: Sequence[Gpu]) -> dict[str, int]:
    """Bytes in use, by UUID. A GPU that is lost counts as full."""
    used = {gpu.uuid: gpu.memory_bytes for gpu in gpus}
    if gpus:
        with _nvml():
            for gpu in gpus:
                with _unless_lost():
                    handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
                    used[gpu.uuid] = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    return used


def library() -> Any:
    return pynvml


def _is_split(handle: Any) -> bool:
    """Under MIG a process gets only a slice, and only root may ask for the whole GPU's memory."""
    try:
        current, _ = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError:  # most GPUs have no such mode
        return False
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _describe(index: int, handle: Any, driver: str) -> Gpu:
    return Gpu(
        index,
        pynvml.nvmlDeviceGetUUID(handle),
        pynvml.nvmlDeviceGetName(handle),
        pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        driver,
        "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
    )


def _only(gpus: list[Gpu], allowed: str) -> list[Gpu]:
    chosen: set[Gpu] = set()
    for entry in (part.strip() for part in allowed.split(",")):
        is_uuid = entry.startswith("GPU-")
        named = [g for g in gpus if entry == str(g.index) or (is_uuid and g.uuid.startswith(entry))]
        if len(named) != 1:  # like CUDA, ignore everything from the first bad entry on
            break
        chosen.add(named[0])
    return [gpu for gpu in gpus if gpu in chosen]


@contextmanager
def _unless_lost() -> Iterator[None]:
    """One GPU that has fallen off the bus must not take the others out of the run."""
    try:
        yield
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_GPU_IS_LOST:
            raise


@contextmanager
def _nvml() -> Iterator[None]:
    with nvml_errors():
        pynvml.nvmlInit()
        try:
            yield
        finally:
            pynvml.nvmlShutdown()


@contextmanager
def nvml_errors() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise MachineError(
            f"no working GPU: NVML says '{error}'. Fix the NVIDIA driver, "
            "or choose the cpu device to run without one"
        ) from error
