"""The flags and variables of `vllm serve` that the harness has to understand."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from pydantic import JsonValue

SHORT_FLAGS = {
    "ac": "attention-config",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "dc": "diffusion-config",
    "dcp": "decode-context-parallel-size",
    "dp": "data-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpm": "data-parallel-multi-port-external-lb",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "O": "compilation-config",
    "pcp": "prefill-context-parallel-size",
    "pp": "pipeline-parallel-size",
    "q": "quantization",
    "r": "node-rank",
    "sc": "speculative-config",
    "spec-draft-tp": "speculative-draft-tensor-parallel-size",
    "tp": "tensor-parallel-size",
}

PARALLEL_FLAGS = {
    "data-parallel-size": "dp",
    "tensor-parallel-size": "tp",
    "pipeline-parallel-size": "pp",
    "enable-expert-parallel": "ep",
}

GRAPH_MODES = {"piecewise": "PIECEWISE", "full": "FULL"}

_ADDRESS = "the harness serves plain HTTP on a fresh loopback port; remove it"
_NODES = "the harness lays out the nodes; remove it"
RESERVED_FLAGS = {
    "model": "use the scenario's `model` key",
    "revision": "write `model: {name: ..., revision: ...}`",
    "seed": "use the scenario's `seed` key",
    "disable-log-stats": "the engines' counters prove that each one generates; remove it",
    "config": "the harness cannot check what that file sets; move its entries into `args`",
    "prefill-context-parallel-size": "the harness does not count its extra ranks; remove it",
    **dict.fromkeys(("host", "port", "uds", "ssl-keyfile", "ssl-certfile", "grpc"), _ADDRESS),
    **dict.fromkeys(
        (
            "headless",
            "nnodes",
            "node-rank",
            "master-addr",
            "master-port",
            "data-parallel-address",
            "data-parallel-rpc-port",
            "data-parallel-rank",
            "data-parallel-start-rank",
            "data-parallel-size-local",
            "data-parallel-external-lb",
            "data-parallel-hybrid-lb",
            "data-parallel-multi-port-external-lb",
        ),
        _NODES,
    ),
}

# These describe one model, so they would break the stand-in that replaces it.
MODEL_SPECIFIC_FLAGS = frozenset(
    {
        "chat-template",
        "code-revision",
        "config-format",
        "decode-context-parallel-size",
        "disable-mm-preprocessor-cache",
        "enable-auto-tool-choice",
        "gdn-prefill-backend",
        "hf-config-path",
        "hf-overrides",
        "language-model-only",
        "limit-mm-per-prompt",
        "load-format",
        "lora-modules",
        "quantization",
        "reasoning-parser",
        "rope-scaling",
        "speculative-config",
        "speculative-model",
        "tokenizer",
        "tokenizer-mode",
        "tokenizer-revision",
        "tool-call-parser",
    }
)

# These mean nothing to one rank, or keep it from starting.
MULTI_RANK_FLAGS = (
    *("all2all-backend", "api-server-count", "data-parallel-backend", "enable-dbo", "enable-eplb"),
    *("decode-context-parallel-size", "distributed-executor-backend", "eplb-config"),
)

# Other flags take a list as several words.
JSON_LISTS = ("allowed-origins", "allowed-methods", "allowed-headers")

# Each compiler's cache variable, and the folder that it gets.
COMPILE_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "TRITON_CACHE_DIR": "triton",
    "CUDA_CACHE_PATH": "cuda",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}


def canonical_flag(name: str) -> str:
    """`-tp`, `tensor_parallel_size` and `--tensor-parallel-size` are one flag."""
    flag, dot, field = name.lstrip("-").partition(".")
    flag = SHORT_FLAGS.get(flag, flag.replace("_", "-"))
    # vLLM accepts abbreviations, and they must not slip past the checks on these flags.
    checked = (*PARALLEL_FLAGS, *RESERVED_FLAGS, "enforce-eager", "served-model-name")
    completions = [known for known in checked if known.startswith(flag)]
    return (completions[0] if len(completions) == 1 else flag) + dot + field


def render_flags(flags: Mapping[str, JsonValue]) -> list[str]:
    words = []
    for name, value in flags.items():
        if isinstance(value, bool) and "." not in name:
            negated = name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
            words.append(f"--{name if value else negated}")
        elif isinstance(value, str) and re.match(r"-[^\d.]|-.*[^\d.]", value):
            words.append(f"--{name}={value}")  # as a word of its own, it would be read as a flag
        else:
            is_one_word = "." in name or name in JSON_LISTS
            values = value if isinstance(value, list) and not is_one_word else [value]
            words += [f"--{name}", *(v if isinstance(v, str) else json.dumps(v) for v in values)]
    return words


def is_model_specific(flag: str) -> bool:
    return flag.partition(".")[0] in MODEL_SPECIFIC_FLAGS


def sets_graph_mode(flag: str, value: JsonValue, mode: str = r"\w+") -> bool:
    setting = f"{flag} {value}"
    return bool(re.search(rf"(?i)^compilation-config.*cudagraph.mode\W+{mode}\b", setting))


def with_graph_mode(flags: Mapping[str, JsonValue], mode: str) -> dict[str, JsonValue]:
    """In the spelling that the scenario has, since vLLM lets one replace the other."""
    given = flags.get("compilation-config")
    if isinstance(given, str) and given.startswith("{"):
        with suppress(ValueError):
            given = json.loads(given)
    if isinstance(given, dict):
        return {**flags, "compilation-config": given | {"cudagraph_mode": GRAPH_MODES[mode]}}
    return {**flags, "compilation-config.cudagraph_mode": GRAPH_MODES[mode]}


def why_variable_is_reserved(name: str, value: str) -> str | None:
    if name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        return "the harness assigns GPUs (set CUDA_VISIBLE_DEVICES in your shell to limit it)"
    if name.startswith("VLLM_DP_") and name.endswith(("_SIZE", "_RANK", "_RANK_LOCAL")):
        return "`parallel` sets the topology"
    silences_log = (name == "VLLM_CONFIGURE_LOGGING" and value == "0") or (
        name == "VLLM_LOGGING_LEVEL" and value.upper() not in ("INFO", "DEBUG")
    )
    return "the checks need vLLM's INFO lines" if silences_log else None
