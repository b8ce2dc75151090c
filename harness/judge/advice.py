"""What to try after each kind of failure."""

from harness.judge.verdict import Verdict
from harness.kinds import Kind
from harness.logs.rules import Rule

_NCCL_DEBUG = "Rerun with NCCL_DEBUG=INFO, and read the first NCCL WARN line."
_STACKS = "While it hangs, take `py-spy dump --native --pid PID` of every rank, and compare them."
_LAST_GOOD = "If another vLLM version works, name both in a report."
_BY_KIND = {
    Kind.ILLEGAL_MEMORY_ACCESS: (
        "The stack is a bystander's. CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1 names the kernel.",
        "Or rerun with --enforce-eager and CUDA_LAUNCH_BLOCKING=1.",
    ),
    Kind.DEVICE_ASSERT: (
        "Rerun with --enforce-eager and CUDA_LAUNCH_BLOCKING=1 to get the true stack.",
        "An index out of bounds often comes from a token id or a position beyond the model's.",
    ),
    Kind.CUDA_ERROR: (
        "Check that the build fits the GPU and the driver, and that every rank sees its GPU.",
    ),
    Kind.GPU_OOM: (
        "Lower --gpu-memory-utilization, --max-num-seqs or --max-num-batched-tokens, or add GPUs.",
    ),
    Kind.KV_CACHE_TOO_SMALL: ("Lower --max-model-len, or raise --gpu-memory-utilization.",),
    Kind.HOST_OOM: ("Look for the OOM killer in `dmesg`, and at the container's memory limit.",),
    Kind.NCCL_ERROR: (_NCCL_DEBUG,),
    Kind.COLLECTIVE_TIMEOUT: (_STACKS, _NCCL_DEBUG),
    Kind.KV_TRANSFER: (
        "Read the other instance's log of that time, and check the side channel and the fabric.",
    ),
    Kind.DEVICE_OVERLAP: (
        "Check that CUDA_VISIBLE_DEVICES gives each rank a GPU of its own.",
        "If symmetric memory raised it, VLLM_ALLREDUCE_USE_SYMM_MEM=0 avoids that path.",
    ),
    Kind.CUDA_GRAPH_CAPTURE: ("Rerun with --enforce-eager, to see whether only graphs fail.",),
    Kind.COMPILE_ERROR: (
        "Read the compiler's output at the error, and retry with an empty VLLM_CACHE_ROOT.",
        "--enforce-eager turns torch.compile off.",
    ),
    Kind.PORT_IN_USE: ("Find the port's holder with `ss -ltnp`, or choose another port.",),
    Kind.SHM_EXHAUSTED: ("Enlarge /dev/shm: docker's --shm-size, or a scenario's shm_size.",),
    Kind.MODEL_LOAD: ("Check that the model's files are whole, and that this vLLM supports it.",),
    Kind.BAD_CONFIG: ("Change the setting that the message names.",),
    Kind.NATIVE_CRASH: ("Rerun with PYTHONFAULTHANDLER=1 and core dumps on.", _LAST_GOOD),
    Kind.GPU_HARDWARE: ("Look for Xid lines in `dmesg`, and take the GPU out of service.",),
    Kind.HANG: (_STACKS,),
    Kind.PYTHON_EXCEPTION: (_LAST_GOOD,),
    Kind.WRONG_OUTPUT: (
        "events.jsonl has every token's log-probabilities. Try the other references too.",
    ),
    Kind.UNPROVEN: (
        "See whether this vLLM says it in other words. If so, the harness needs an update.",
    ),
    Kind.DISK_FULL: ("Free some space where the message points.",),
    Kind.PROCESS_DIED: ("Look for the OOM killer and for Xid lines in `dmesg`.",),
}
_WHEN_CAUSE_IS_MISSING = (
    "Collect stdout and stderr of every node, from the start.",
    "Look for the OOM killer and for Xid lines in `dmesg`, and at the process's exit code.",
    "Rerun with PYTHONFAULTHANDLER=1, VLLM_LOGGING_LEVEL=DEBUG and NCCL_DEBUG=WARN.",
)
# In this order.
_ON_ROCM = {
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1 names the kernel": "AMD_LOG_LEVEL=3 logs each kernel",
    "CUDA_LAUNCH_BLOCKING=1": "AMD_SERIALIZE_KERNEL=3",
    "CUDA_VISIBLE_DEVICES": "HIP_VISIBLE_DEVICES",
    "CUDA": "ROCm",
    "nvidia-smi": "amd-smi",
    "Xid lines": "amdgpu lines",
}


def next_steps(verdict: Verdict, rule: Rule | None, is_rocm: bool = False) -> list[str]:
    steps = _steps(verdict, rule)
    if is_rocm and not (rule and rule.is_own and rule.advice):
        for cudas, rocms in _ON_ROCM.items():
            steps = [step.replace(cudas, rocms) for step in steps]
    return steps


def _steps(verdict: Verdict, rule: Rule | None) -> list[str]:
    cause = verdict.root_cause
    if cause is None:
        return []
    if rule and rule.advice:
        return [rule.advice]
    if verdict.cause_is_missing and cause.kind not in (Kind.HANG, Kind.HOST_OOM):
        steps = list(_WHEN_CAUSE_IS_MISSING)
        if any(failure.rule == "store-lost" for failure in (cause, *verdict.consequences)):
            steps.insert(0, "Start with rank 0: it holds the TCPStore that the others lost.")
        return steps
    if cause.kind is Kind.PROCESS_DIED and "exited with" in cause.message:
        return ["Read the end of that process's own log."]
    return list(_BY_KIND.get(cause.kind, ()))
