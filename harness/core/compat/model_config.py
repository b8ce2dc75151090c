"""What vLLM refuses because of a model's config.json, where that is the same in every release.

A model type's Python class can rename, derive or ignore any key. So only the types listed here
are judged, and only by keys that their file spells out.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from harness.core.topology import Topology

ALLOW_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"

DENSE_TYPES = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_neox", "granite", "llama"),
    *("mistral", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen2_5_vl", "qwen2_5_vl_text"),
    *("qwen2_vl", "qwen2_vl_text", "qwen3", "qwen3_5_text", "qwen3_vl_text", "smollm3"),
    "starcoder2",
)
MOE_TYPES = (
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss", "granitemoe", "llama4_text", "mixtral"),
    *("olmoe", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next", "qwen3_vl_moe_text"),
)
# These keep their language model in `text_config`.
MULTIMODAL_TYPES = (
    *("gemma3", "llama4", "llava", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe"),
    *("qwen3_vl", "qwen3_vl_moe"),
)
_SCALED_BY_DEFAULT = ("gpt_oss",)
_OTHER_CONFIG_FLAGS = ("hf-overrides", "hf-config-path", "config-format", "rope-scaling")
# With these keys, vLLM serves another model, or takes its language model from elsewhere.
_OTHER_CONFIG_KEYS = ("speculators_config", "configuration_files", "decoder", "generator")
_UNITS = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}


class ModelFiles(NamedTuple):
    """A model's config.json, which is empty if it cannot be read, and the names beside it."""

    config: dict[str, Any]
    names: Collection[str]


def mismatches(
    model: ModelFiles, topology: Topology, flags: Mapping[str, Any], env: Mapping[str, str]
) -> Iterator[str]:
    """Yields each reason why vLLM is certain to refuse the model, with what would work."""
    text = _language_model(model, flags)
    if text is None:
        return
    heads = text.get("n_head" if text["model_type"] == "gpt2" else "num_attention_heads")
    if type(heads) is int and heads > 0 and heads % topology.tp:
        sizes = _tp_sizes(heads, text.get("num_key_value_heads"))
        yield (
            f"its {heads} attention heads are not divisible by tp={topology.tp}; "
            f"set parallel.tp to {_either(sizes)}"
        )
    if cause := _too_many_kv_heads(text, topology):
        yield cause
    has_experts = any(re.search("expert|moe|block_configs", key) for key in text)
    if topology.ep and text["model_type"] in DENSE_TYPES and not has_experts:
        yield "it has no experts to share; turn parallel.ep off, or use an MoE model"
    asked, longest = length_in(flags), _longest(text, model)
    if asked and longest and asked > longest and env.get(ALLOW_LONG, "") in ("", "0"):
        yield (
            f"max-model-len is {asked}, and its context has {longest} tokens; "
            f"ask for at most {longest}, or set {ALLOW_LONG}=1"
        )


def _too_many_kv_heads(text: dict[str, Any], topology: Topology) -> str | None:
    """Without MLA, only TP ranks that hold the same KV head can shard its cache."""
    kv_heads, tp, dcp = text.get("num_key_value_heads"), topology.tp, topology.dcp
    may_have_mla = text["model_type"].startswith("deepseek") or "kv_lora_rank" in text
    if dcp == 1 or may_have_mla or type(kv_heads) is not int or dcp * kv_heads <= tp:
        return None
    fix = f"set parallel.dcp to at most {tp // kv_heads}" if tp >= 2 * kv_heads else "remove dcp"
    return (
        f"with its {kv_heads} KV heads and no MLA, dcp={dcp} needs a tp of at least "
        f"{dcp * kv_heads}, not {tp}; raise parallel.tp, or {fix}"
    )


def length_in(flags: Mapping[str, Any]) -> int | None:
    """Reads --max-model-len, which can be written like 32k or 32K."""
    found = re.fullmatch(r"([0-9]{1,12})([kKmM]?)", str(flags.get("max-model-len")))
    return int(found[1]) * _UNITS[found[2]] if found else None


def is_replaced(model: ModelFiles, flags: Mapping[str, Any]) -> bool:
    """Whether vLLM may go by something other than the model's config.json."""

    def is_given(flag: str) -> bool:  # perhaps abbreviated, or as one field
        return any(flag.startswith(name.partition(".")[0]) for name in flags)

    config = model.config
    is_mistral_format = "params.json" in model.names
    has_own_code = "auto_map" in config and is_given("trust-remote-code")
    has_other = any(map(is_given, _OTHER_CONFIG_FLAGS)) or config.keys() & _OTHER_CONFIG_KEYS
    return bool(is_mistral_format or has_own_code or has_other)


def _language_model(model: ModelFiles, flags: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the part of config.json that vLLM goes by, or None if that is in doubt."""
    if is_replaced(model, flags):
        return None
    config = model.config
    text = config.get("text_config", config)
    if text is not config:
        if not (isinstance(text, dict) and config.get("model_type") in MULTIMODAL_TYPES):
            return None
        # Where both have a key, it depends on the release which one counts.
        if any(config[key] != text[key] for key in config.keys() & text if _is_judged(key)):
            return None
    return text if text.get("model_type") in (*DENSE_TYPES, *MOE_TYPES) else None


def _is_judged(key: str) -> bool:
    return key in ("num_attention_heads", "max_position_embeddings")


def _longest(text: dict[str, Any], model: ModelFiles) -> int | None:
    """Returns the context length, unless something can stretch it, as releases do differently."""
    parts = (model.config, text)
    ropes = [part.get(key) or {} for part in parts for key in ("rope_scaling", "rope_parameters")]
    is_stretched = text["model_type"] in _SCALED_BY_DEFAULT or not all(map(_is_unscaled, ropes))
    has_other_limit = any("model_max_length" in part for part in parts) or any(
        name.startswith("sentence_") for name in model.names
    )
    longest = text.get("n_positions" if text["model_type"] == "gpt2" else "max_position_embeddings")
    return longest if type(longest) is int and not (is_stretched or has_other_limit) else None


def _is_unscaled(rope: Any) -> bool:
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        return False
    kinds = [rope[key] for key in ("type", "rope_type") if key in rope]
    if kinds and all(kind == "llama3" for kind in kinds):  # its factor is in the length already
        return True
    return "factor" not in rope and all(kind in ("default", "mrope") for kind in kinds)


def _tp_sizes(heads: int, kv_heads: Any) -> list[int]:
    """The model's own code also has to deal out the KV heads, or copy each equally often."""
    kv = kv_heads if type(kv_heads) is int else heads
    sizes = range(1, min(heads, 64) + 1)
    return [n for n in sizes if heads % n == 0 and (kv % n == 0 or n % kv == 0)]


def _either(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
