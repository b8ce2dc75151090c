"""The keys of a scenario's `outputs`. docs/outputs.md is their manual."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from harness.errors import UsageError
from harness.scenario.values import MOST_PROMPT_TOKENS, Section, Text
from harness.target_spec import parse_spec

ONE_RANK, EAGER = "one_rank", "eager"
_PROMPTS = [
    "The three primary colours are",
    "Monday, Tuesday, Wednesday,",
    "def area_of_circle(radius):\n    return",
    "To make a cup of tea, first boil the water, and then",
    "1, 2, 3, 4, 5, 6,",
    "The river rises in the mountains and flows into the",
    "Question: What is the capital of France?\nAnswer:",
    "She unlocked the door, switched on the light and",
]


def _reference(value: Any) -> Any:
    choices = f"write {ONE_RANK}, {EAGER}, or another vLLM, as for --vllm"
    if not isinstance(value, str):
        raise ValueError(choices)
    if value in (ONE_RANK, EAGER):
        return value
    try:
        # An environment need exist only on the machine that runs the case.
        return value if value.lower().startswith("python:") else str(parse_spec(value))
    except UsageError:
        raise ValueError(f"{value!r} is no reference; {choices}") from None


class Outputs(Section):
    reference: Annotated[Text, BeforeValidator(_reference)] | None = None
    tolerance: Annotated[float, Field(strict=True, gt=0, le=5)] = 0.5
    prompts: Annotated[
        list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=1000)
    ] = _PROMPTS
    padding: Annotated[int, Field(strict=True, ge=0, le=1_000_000)] = 0
    tokens: Annotated[int, Field(strict=True, ge=1, le=1024)] = 32

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {} if value is True else value

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        if self.padding * len(self.prompts) > MOST_PROMPT_TOKENS:
            raise ValueError(f"its padded prompts exceed {MOST_PROMPT_TOKENS:,} tokens; send fewer")
        return self

    @property
    def context_wanted(self) -> int:
        """Of a generated model, whose tokenizer has a token for each word."""
        return self.padding + max(len(prompt.split()) for prompt in self.prompts) + self.tokens
