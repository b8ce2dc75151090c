"""Which requests a case sends. The same seed gives the same requests."""

import random
from dataclasses import dataclass

from harness.scenario.schema import Load

# Token ids give prompts an exact length without a tokenizer. Every model has these.
_TOKEN_IDS = range(100, 2000)
_PROBE_PROMPT_TOKENS = 8
_PROBE_OUTPUT_TOKENS = 2  # the second token proves that decoding works, not only prefill


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int
    engine: int | None = None  # the DP engine that must serve it


def burst(load: Load, seed: int) -> list[Request]:
    chance = random.Random(seed)
    return [
        Request(chance.choices(_TOKEN_IDS, k=load.prompt_tokens), load.output_tokens)
        for _ in range(load.requests)
    ]


def probe(load: Load, engine: int | None) -> Request:
    """A request that proves startup. It is never longer than the load's, so it always fits."""
    prompt = list(_TOKEN_IDS[: min(load.prompt_tokens, _PROBE_PROMPT_TOKENS)])
    return Request(prompt, min(load.output_tokens, _PROBE_OUTPUT_TOKENS), engine)
