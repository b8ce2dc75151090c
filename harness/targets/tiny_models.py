"""Generated stand-in models: a configuration and a tokenizer, run with dummy weights."""

import json
import math
from pathlib import Path
from typing import Any

from harness.core import cache
from harness.core.topology import Topology

_VOCABULARY = 2048
_HEAD_SIZE = 64
_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def tiny_model(name: str, topology: Topology, context: int) -> Path:
    files = tiny_files(name, topology, context)

    def write(folder: Path) -> None:
        for file, content in files.items():
            (folder / file).write_text(json.dumps(content))

    return cache.build_once(cache.entry_path("models", f"{name}-{cache.digest(files)}"), write)


def tiny_files(name: str, topology: Topology, context: int) -> dict[str, Any]:
    """Returns the files of a model that divides over the topology and holds `context` tokens."""
    return {
        "config.json": _config(name, topology, context),
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": "{% for m in messages %}{{ m['content'] }} {% endfor %}",
            **_SPECIAL_TOKENS,
        },
    }


def _config(name: str, topology: Topology, context: int) -> dict[str, Any]:
    heads = math.lcm(4, topology.tp)
    # The ranks of a DCP group have to hold the same KV head.
    kv_heads = max(1, topology.tp // topology.dcp) if topology.dcp > 1 else heads
    dense = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": heads * _HEAD_SIZE,
        "intermediate_size": heads * _HEAD_SIZE * 2,
        "head_dim": _HEAD_SIZE,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": max(2, topology.pp),
        "max_position_embeddings": context,
        "vocab_size": _VOCABULARY,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if name == "tiny-dense":
        return dense
    # With EP the experts are dealt out to the ranks; without it, each expert is sliced.
    ranks = topology.dp * topology.tp
    return dense | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": math.lcm(8, ranks),
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128 * max(2, ranks),
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
    }


def _tokenizer() -> dict[str, Any]:
    words = [*_SPECIAL_TOKENS.values()]
    words += [f"w{number}" for number in range(len(words), _VOCABULARY)]
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(words)},
            "unk_token": _SPECIAL_TOKENS["unk_token"],
        },
    }
