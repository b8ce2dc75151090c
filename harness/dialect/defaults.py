"""The values that vLLM's flags have when they are not given."""

from typing import Any

from harness.dialect.flags import JSON_LISTS
from harness.dialect.versions import in_range

USUAL: dict[str, Any] = {
    **{flag: ["*"] for flag in JSON_LISTS},
    **dict.fromkeys(("max-loras", "max-prompt-adapters", "num-scheduler-steps"), 1),
    **dict.fromkeys(("max-num-partial-prefills", "max-long-partial-prefills"), 1),
    **dict.fromkeys(("decode-context-parallel-size", "prefill-context-parallel-size"), 1),
    **dict.fromkeys(("multi-step-stream-outputs", "use-tqdm-on-load"), True),
    "cpu-offload-gb": 0,
    "cuda-graph-sizes": [512],
    "data-parallel-backend": "mp",
    "lora-extra-vocab-size": 256,
    "max-logprobs": 20,
    "max-lora-rank": 16,
    "max-seq-len-to-capture": 8192,
    "response-role": "assistant",
    "scheduler-cls": "vllm.core.scheduler.Scheduler",
    "scheduling-policy": "fcfs",
    "spec-decoding-acceptance-method": "rejection_sampler",
    "swap-space": 4,
    "tokenizer-pool-type": "ray",
    "uvicorn-log-level": "info",
}
# The releases in which one of those flags has another default.
_UNUSUAL = {
    "allowed-origins": ">=0.32",
    "cuda-graph-sizes": ">=0.10",
    "multi-step-stream-outputs": "<0.6.3",
    "scheduler-cls": ">=0.11.1",
}
BY_VERSION: tuple[tuple[str, Any, str], ...] = (
    ("gpu-memory-utilization", 0.9, "<0.20"),
    ("gpu-memory-utilization", 0.92, ">=0.20,<0.34"),
    ("block-size", 16, "<0.6.5"),
    ("max-num-seqs", 256, "<0.6.5"),
    ("use-v2-block-manager", True, ">=0.6.3,<0.6.3.post1"),
    ("use-v2-block-manager", True, ">=0.6.5"),
    ("guided-decoding-backend", "outlines", "<0.6.5"),
    ("guided-decoding-backend", "xgrammar", ">=0.6.5,<0.8.4"),
    ("prefix-caching-hash-algo", "builtin", "<0.10.2"),
)
# A flag without a value of its own is on or off as the engine decides, so `false` says something.
_DECIDED_LATER = ("enable-prefix-caching", "enable-chunked-prefill", "async-scheduling")


def is_default(flag: str, value: Any, version: str | None) -> bool:
    """Without a version, only what is the default in nearly every one."""
    if value == "auto":
        return flag != "max-model-len"
    dated = (v for name, v, versions in BY_VERSION if name == flag and _is_in(version, versions))
    is_usual = flag in USUAL and not (flag in _UNUSUAL and _is_in(version, _UNUSUAL[flag]))
    known = [*dated, *([USUAL[flag]] if is_usual else [])]
    return any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in known)


def is_unset(flag: str, value: Any, version: str | None) -> bool:
    """In a dump of all arguments, where nothing tells a given one from the others."""
    if value is False:
        is_on = is_default(flag, True, version)
        return not (is_on or (flag in _DECIDED_LATER and _is_in(version, ">=0.6.5")))
    return not value


def _is_in(version: str | None, versions: str) -> bool:
    return version is not None and in_range(version, versions)
