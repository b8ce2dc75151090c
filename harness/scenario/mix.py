"""The requests of a mix, and the controls that show whether an adapter or a picture took effect."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.scenario.load import ANY_TOOL, Load, RequestKind
from harness.scenario.requests import GREEN_ON_BLACK, RED_ON_WHITE, Request, disc_url, picture_url
from harness.scenario.sections import Outputs

_CONTROL_PROMPTS, _CONTROL_TOKENS, _ALTERNATIVES = 4, 16, 5
_ABOUT_A_PICTURE = ["Describe this picture.", "Which colours does this picture have?"]


class Mixer:
    """Gives requests their kinds in proportion to the weights, beginning with one of each."""

    def __init__(self, load: Load, folder: Path, chance: random.Random) -> None:
        self._load, self._chance = load, chance
        self._dealt = [0] * len(load.mix)
        self._pictures = [_picture(kind.image, folder) for kind in load.mix]

    def mixed(self, plain: Request) -> Request:
        mix, chance = self._load.mix, self._chance
        number = min(range(len(mix)), key=lambda n: self._dealt[n] / mix[n].weight)
        self._dealt[number] += 1
        kind, body = mix[number], dict(plain.body)
        if prompts := kind.prompt or _fitting_prompts(kind):
            body = {key: value for key, value in body.items() if key not in ("prompt", "messages")}
            is_chat = self._load.api == "chat" or kind.is_structured
            body |= _asking(chance.choice(prompts), is_chat, self._pictures[number])
        if kind.is_structured:
            del body["ignore_eos"]
            body |= _structure(kind)
        body["max_tokens"] = chance.randint(*kind.answer_tokens(self._load.output_tokens))
        return replace(
            plain, body=body, model=kind.adapter, mix=number, keeps_answer=kind.is_structured
        )


@dataclass(frozen=True)
class Control:
    """Prompts that are asked with and without one input. The judge derives the same list."""

    varies: str  # adapter or image
    adapter: str | None
    image: str | bool | None
    prompts: tuple[str, ...]
    is_chat: bool
    tolerance: float

    def requests(self, folder: Path) -> Iterator[tuple[Request, int, bool]]:
        """Yields each request, its prompt's number, and whether it has the input under test."""
        own = (self.adapter, _picture(self.image, folder))
        other = (None, own[1]) if self.varies == "adapter" else (own[0], disc_url(*GREEN_ON_BLACK))
        for number, prompt in enumerate(self.prompts):
            for has_input, (model, picture) in ((True, own), (False, other)):
                body = _asking(prompt, self.is_chat, picture)
                body |= {"max_tokens": _CONTROL_TOKENS, "temperature": 0}
                if "messages" in body:
                    body |= {"logprobs": True, "top_logprobs": _ALTERNATIVES}
                else:
                    body["logprobs"] = _ALTERNATIVES
                request = Request(body, stream=False, wants_logprobs=True, model=model)
                yield request, number, has_input


def controls_of(loads: Sequence[Load]) -> list[Control]:
    """Returns the controls that the loads' mixes need, each once."""
    controls = (control for load in loads for kind in load.mix for control in _controls(kind, load))
    return list(dict.fromkeys(controls))


def _controls(kind: RequestKind, load: Load) -> Iterator[Control]:
    if kind.adapter:
        prompts = kind.prompt or (_ABOUT_A_PICTURE if kind.image else Outputs().prompts)
        is_chat, first = load.api == "chat" or kind.is_structured, prompts[:_CONTROL_PROMPTS]
        yield Control("adapter", kind.adapter, kind.image, tuple(first), is_chat, kind.tolerance)
    if kind.image:
        # Two pictures of one size, since another size alone would change the prompt's tokens.
        yield Control("image", kind.adapter, True, tuple(_ABOUT_A_PICTURE), True, kind.tolerance)


def _fitting_prompts(kind: RequestKind) -> list[str]:
    if kind.json_schema is not None:
        return [f"Give a short example of JSON with this schema: {json.dumps(kind.json_schema)}"]
    if kind.tools:
        return [f"Call the tool {tool.name}, with short arguments." for tool in kind.tools]
    return _ABOUT_A_PICTURE if kind.image else []


def _picture(image: str | bool | None, folder: Path) -> str | None:
    if isinstance(image, str):
        return picture_url(folder / image)
    return disc_url(*RED_ON_WHITE) if image else None


def _asking(text: str, is_chat: bool, picture: str | None) -> dict[str, Any]:
    if not (is_chat or picture):
        return {"prompt": text}
    parts = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": parts if picture else text}]}


def _structure(kind: RequestKind) -> dict[str, Any]:
    if not kind.tools:
        named = {"name": "answer", "schema": kind.json_schema}
        return {"response_format": {"type": "json_schema", "json_schema": named}}
    tools = [{"type": "function", "function": t.model_dump(exclude_none=True)} for t in kind.tools]
    one = {"type": "function", "function": {"name": kind.tool_choice}}
    return {
        "tools": tools,
        "tool_choice": kind.tool_choice if kind.tool_choice in ANY_TOOL else one,
    }
