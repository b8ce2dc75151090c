"""The kinds of failure that a verdict can name, and the phases in which they happen."""

from enum import StrEnum
from typing import Literal

Phase = Literal["startup", "serving", "shutdown"]


class Kind(StrEnum):
    """The kind of a failure, as verdicts, rules and `known_failure` name it."""

    ILLEGAL_MEMORY_ACCESS = "illegal-memory-access"
    DEVICE_ASSERT = "device-assert"
    CUDA_ERROR = "cuda-error"
    GPU_OOM = "gpu-oom"
    KV_CACHE_TOO_SMALL = "kv-cache-too-small"
    HOST_OOM = "host-oom"
    NCCL_ERROR = "nccl-error"
    COLLECTIVE_TIMEOUT = "collective-timeout"
    KV_TRANSFER = "kv-transfer"
    DEVICE_OVERLAP = "device-overlap"
    CUDA_GRAPH_CAPTURE = "cuda-graph-capture"
    COMPILE_ERROR = "compile-error"
    PORT_IN_USE = "port-in-use"
    SHM_EXHAUSTED = "shm-exhausted"
    MODEL_LOAD = "model-load"
    BAD_CONFIG = "bad-config"
    NATIVE_CRASH = "native-crash"
    GPU_HARDWARE = "gpu-hardware"
    HANG = "hang"
    PEER_LOST = "peer-lost"
    PYTHON_EXCEPTION = "python-exception"
    LOGGED_ERROR = "logged-error"  # an ERROR line without a traceback, which no rule knows
    RESOURCE_LEAK = "resource-leak"
    DISK_FULL = "disk-full"
    PROCESS_DIED = "process-died"  # ended without a word, as after SIGKILL
    FORCED_KILL = "forced-kill"  # would not stop, so vLLM killed it
    REQUEST_FAILED = "request-failed"
    STEP_FAILED = "step-failed"  # a step of the load got an error, or had no effect
    TOO_SLOW = "too-slow"  # outside the limits that the scenario sets
    WRONG_OUTPUT = "wrong-output"
    WRONG_TOPOLOGY = "wrong-topology"  # ran, but not as the scenario asked
    UNPROVEN = "unproven"  # a newer vLLM did not show what was looked for
    MACHINE = "machine"
    INTERRUPTED = "interrupted"


OF_A_KERNEL = (Kind.ILLEGAL_MEMORY_ACCESS, Kind.DEVICE_ASSERT)
OF_A_HANG = (Kind.HANG, Kind.COLLECTIVE_TIMEOUT)
# A fault of the GPU, a collective or a transfer fails, with or without a traceback.
OF_A_FAULT = (
    *OF_A_KERNEL,
    *(Kind.CUDA_ERROR, Kind.GPU_OOM, Kind.GPU_HARDWARE, Kind.CUDA_GRAPH_CAPTURE),
    *(Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.DEVICE_OVERLAP, Kind.KV_TRANSFER),
)
