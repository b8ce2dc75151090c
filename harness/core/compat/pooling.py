"""Whether vLLM runs a model for pooling or for generating, as far as flags and files decide it."""

from collections.abc import Mapping
from typing import Any

from harness.core.compat.model_config import ModelFiles, is_replaced
from harness.core.compat.versions import Feature, has

_POOLING_TASKS = ("embed", "embedding", "classify", "score", "reward")
_SCORING = ("classify", "score")
# Other names that end in Model can generate, such as ChatGLMModel and GPT2LMHeadModel.
_ENCODERS = ("BertModel", "RobertaModel")
_CLASSIFIER = "ForSequenceClassification"


def api_by_flags(flags: Mapping[str, Any]) -> str | None:
    """Returns the `load.api` that the flags call for, or None if they leave it to the model."""
    chosen = [flags.get("convert"), flags.get("task")]
    if "generate" in (flags.get("runner"), flags.get("task")):
        return "completions"
    if any(value in _SCORING for value in chosen):
        return "score"
    is_pooling = flags.get("runner") == "pooling" or any(v in _POOLING_TASKS for v in chosen)
    return "embeddings" if is_pooling else None


def api_by_files(model: ModelFiles, flags: Mapping[str, Any]) -> str | None:
    """Returns the `load.api` that the model calls for by itself, or None if that is in doubt."""
    names = model.config.get("architectures")
    is_chosen = any(flags.get(flag, "auto") != "auto" for flag in ("runner", "convert", "task"))
    if is_chosen or is_replaced(model, flags) or not (type(names) is list and len(names) == 1):
        return None
    if (name := str(names[0])).endswith(_CLASSIFIER):
        return "score"
    if name.endswith(_ENCODERS):
        return "embeddings"
    if not name.endswith(("ForCausalLM", "LMHeadModel")):
        return None
    if "modules.json" not in model.names:
        # A few such architectures are registered for pooling, but none of the usual types.
        return "completions" if name.startswith(("Llama", "Qwen3", "GPT2", "Mistral")) else None
    has_pooler = any(file.partition("/")[0].endswith("_Pooling") for file in model.names)
    return "embeddings" if has_pooler else None


def embedding_flags(version: str) -> dict[str, str | None]:
    """Returns the flags that make any language model embed and score. None removes a flag."""
    chosen = {"runner": "pooling"} if has(version, Feature.RUNNER) else {"task": "embed"}
    return {"runner": None, "convert": None, "task": None} | chosen
