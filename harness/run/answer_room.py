"""How long an answer may be, whatever its request asks for."""

import json
from pathlib import Path
from typing import Any

from harness.dialect.flags import canonical_flag


def answer_room(context: int, prompt_tokens: int, model: Path, args: dict[str, Any]) -> int | None:
    """None if the scenario gives the server a limit of its own."""
    for name, value in args.items():
        flag = canonical_flag(name)
        has_own_file = flag == "generation-config" and value not in ("auto", "vllm")
        if has_own_file or "max_new_tokens" in f"{name} {value}".replace("-", "_"):
            return None
    room = context - prompt_tokens
    try:  # some releases take the model's default for a limit
        return min(room, int(_generation_config(model)["max_new_tokens"]))
    except (OSError, ValueError, LookupError, TypeError):
        return room


def _generation_config(model: Path) -> Any:
    return json.loads((model / "generation_config.json").read_bytes())
