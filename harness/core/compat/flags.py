"""The flags and variables of `vllm serve` that the harness has to understand."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import JsonValue

from harness.core.compat.versions import in_range
from harness.core.errors import UsageError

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

# It is not among those, since a scenario may give it under `args` alone.
DCP_FLAG = "decode-context-parallel-size"

# In these releases, -O3 sets --compilation-config.
BEFORE_OPTIMIZATION_LEVEL = "<0.12"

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
            "data-parallel-multi-port-external-lb",
        ),
        _NODES,
    ),
    "data-parallel-external-lb": "write `load_balancing: external` under `parallel`",
    "data-parallel-hybrid-lb": "write `load_balancing: hybrid` under `parallel`",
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

# The values that flags have when they are not given.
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

ADAPTER, DRAFT, TOKENIZER = "adapter", "draft model", "tokenizer"
# Each flag that names one by itself, and the flag of its revision.
_PLAIN = {
    "tokenizer": (TOKENIZER, "tokenizer-revision"),
    "speculative-model": (DRAFT, ""),
    "speculative-config.model": (DRAFT, "speculative-config.revision"),
}


def canonical_flag(name: str) -> str:
    """Returns a flag's long name, such as tensor-parallel-size for `-tp`."""
    flag, dot, field = name.lstrip("-").partition(".")
    flag = SHORT_FLAGS.get(flag, flag.replace("_", "-"))
    # vLLM accepts abbreviations, and they must not slip past the checks on these flags.
    checked = (*PARALLEL_FLAGS, DCP_FLAG, *RESERVED_FLAGS, "enforce-eager", "served-model-name")
    completions = [known for known in checked if known.startswith(flag)]
    return (completions[0] if len(completions) == 1 else flag) + dot + field


def render_flags(flags: Mapping[str, JsonValue]) -> list[str]:
    """Returns flags as the words of a command line."""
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


def dcp_in(args: Mapping[str, Any]) -> int:
    """Returns the DCP size that these flags give, in any spelling."""
    given = next((str(v) for name, v in args.items() if canonical_flag(name) == DCP_FLAG), "")
    return int(given) if re.fullmatch(r"[1-9][0-9]{0,2}", given) else 1


def is_model_specific(flag: str) -> bool:
    return flag.partition(".")[0] in MODEL_SPECIFIC_FLAGS


def sets_graph_mode(flag: str, value: JsonValue, mode: str = r"\w+") -> bool:
    setting = f"{flag} {value}"
    return bool(re.search(rf"(?i)^compilation-config.*cudagraph.mode\W+{mode}\b", setting))


def with_graph_mode(flags: Mapping[str, JsonValue], mode: str) -> dict[str, JsonValue]:
    """Adds the graph mode in the scenario's spelling, since in vLLM one replaces the other."""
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


def is_default(flag: str, value: Any, version: str | None) -> bool:
    """Whether a flag has its default. Without a version, it must be that of nearly every one."""
    if value == "auto":
        return flag != "max-model-len"
    dated = (v for name, v, versions in BY_VERSION if name == flag and _is_in(version, versions))
    is_usual = flag in USUAL and not (flag in _UNUSUAL and _is_in(version, _UNUSUAL[flag]))
    known = [*dated, *([USUAL[flag]] if is_usual else [])]
    return any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in known)


def is_unset(flag: str, value: Any, version: str | None) -> bool:
    """Whether a value in vLLM's dump of all arguments means that the flag was not given."""
    if value is False:
        is_on = is_default(flag, True, version)
        return not (is_on or (flag in _DECIDED_LATER and _is_in(version, ">=0.6.5")))
    return not value


def _is_in(version: str | None, versions: str) -> bool:
    return version is not None and in_range(version, versions)


class Companion(NamedTuple):
    """Something that flags make vLLM load beside its model: an adapter, a draft or a tokenizer."""

    role: str
    source: str  # a path or a hub id
    revision: str | None = None
    name: str | None = None  # by which requests ask for an adapter

    @property
    def key(self) -> str:
        return f"{self.role} {self.source}"


def speculates(flags: Mapping[str, Any]) -> bool:
    return any(f.partition(".")[0] in ("speculative-config", "speculative-model") for f in flags)


def companions_in(flags: Mapping[str, Any]) -> list[Companion]:
    found = []

    def note(companion: Companion) -> str:
        found.append(companion)
        return companion.source

    with_sources(flags, note)
    return found


def with_sources(flags: Mapping[str, Any], locate: Callable[[Companion], str]) -> dict[str, Any]:
    """The flags, with the source that `locate` gives for each companion."""
    changed = dict(flags)
    for flag, (role, revision) in _PLAIN.items():
        if _is_source(source := flags.get(flag), role):
            changed[flag] = locate(Companion(role, str(source), flags.get(revision)))
    config = _parsed(flags.get("speculative-config"))
    if isinstance(config, dict) and _is_source(config.get("model"), DRAFT):
        draft = Companion(DRAFT, config["model"], config.get("revision"))
        changed["speculative-config"] = config | {"model": locate(draft)}
    if modules := flags.get("lora-modules"):
        listed = modules if isinstance(modules, list) else [modules]
        changed["lora-modules"] = [_adapter(_parsed(module), locate) for module in listed]
    return changed


def _is_source(value: Any, role: str) -> bool:
    """Whether a value is a path or a hub id. A draft's may also be a method, such as ngram."""
    return isinstance(value, str) and (role != DRAFT or "/" in value)


def _adapter(module: Any, locate: Callable[[Companion], str]) -> Any:
    if isinstance(module, dict) and all(type(module.get(key)) is str for key in ("name", "path")):
        return module | {"path": locate(Companion(ADAPTER, module["path"], name=module["name"]))}
    name, _, source = module.partition("=") if isinstance(module, str) else ("", "", "")
    if not (name and source) or {"=", ","} & {*source}:
        raise UsageError(
            "lora-modules takes a list, each entry NAME=PATH or {name: ..., path: ...}"
        )
    path = locate(Companion(ADAPTER, source, name=name))
    return {"name": name, "path": path} if {"=", ","} & {*path} else f"{name}={path}"


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value
