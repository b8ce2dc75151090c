"""Which requests a pattern sends, and when. The same seed gives the same requests."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count
from pathlib import Path
from typing import Any

from harness.core.pooling import EMBEDDINGS, SCORE
from harness.core.recording.format import RequestLabels
from harness.scenario.cases import Case
from harness.scenario.load import Load
from harness.scenario.mix import Mixer
from harness.scenario.requests import Batch, Request, read_replay
from harness.scenario.sections import Outputs

# Token ids give prompts an exact length without a tokenizer. Every model has these.
_TOKEN_IDS = range(100, 2000)
# A chat takes only text. Most tokenizers have one token for each of these.
_WORDS = (
    *("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "was", "with", "be", "by"),
    *("on", "not", "he", "this", "are", "or", "his", "from", "at", "which", "but", "have", "an"),
)
_PROBE_PROMPT_TOKENS = 8
_PROBE_OUTPUT_TOKENS = 2  # the second token proves that decoding works, not only prefill
_STREAM_PROMPT_TOKENS, _STREAM_TOKENS = 16, 200
_ALTERNATIVES = 5
# A model's generation_config.json can set penalties, which choose other tokens than the likeliest.
_PLAIN = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_FOR_OUTPUTS = {"logprobs": _ALTERNATIVES, "skip_special_tokens": True, **_PLAIN}
_QUERY_WORDS = 8
_QUOTED_TOKENS = 12
_STRESS_INPUTS = 8
_REFRAIN, _REFRAIN_TOKENS = "one, two, three, four, five, " * 4 + "one,", 24


@dataclass(frozen=True)
class PatternContext:
    """What a pattern has to know beside its own keys."""

    seed: str
    folder: Path
    engines: int = 1
    can_pin_engine: bool = False
    longest_context: int = 0


def context_of(case: Case, index: int, can_pin_engine: bool, context: int = 0) -> PatternContext:
    """Gives a pattern's context, which is the same with and without a server."""
    own = case.scenario.load[index].seed
    seed = f"{case.scenario.seed}/{index}" if own is None else str(own)
    return PatternContext(
        seed, case.file.parent, case.scenario.parallel.dp, can_pin_engine, context
    )


def probe(loads: Sequence[Load], engine: int | None) -> Request:
    """Makes a request that proves startup. It is never longer than the load's, so it fits."""
    prompt = list(_TOKEN_IDS[: min(loads[0].prompt_tokens[1], _PROBE_PROMPT_TOKENS)])
    if loads[0].is_pooling:
        return _pooling_request(loads[0].api, prompt)
    body = _body(prompt, min(loads[0].output_tokens[1], _PROBE_OUTPUT_TOKENS))
    return Request(body, engine=engine)


def fresh(chance: random.Random, length: int) -> Request:
    """Makes a short request with a prompt that no cache has seen."""
    return Request(_body(chance.choices(_TOKEN_IDS, k=length), _PROBE_OUTPUT_TOKENS))


def of_one_token(with_logprobs: bool) -> Request:
    """Makes a request that adds no more to a decoder's computed tokens than a transfer may."""
    body = _body([_TOKEN_IDS[0]], _PROBE_PROMPT_TOKENS if with_logprobs else _PROBE_OUTPUT_TOKENS)
    return Request(body | _FOR_OUTPUTS if with_logprobs else body)


def engines_to_pin(engines: int, can_pin: bool) -> list[int | None]:
    """Gives the DP rank to name in one request to each engine, or None where that cannot be."""
    return [engine if can_pin else None for engine in range(engines)]


def long_stream(engine: int | None, context: int | None, pooling_api: str | None = None) -> Request:
    """Makes a request that is still open when a signal or a fault comes."""
    room = context or _STREAM_PROMPT_TOKENS + _STREAM_TOKENS
    if pooling_api:
        texts = [some_words(min(_STREAM_TOKENS, room // 2))] * _STRESS_INPUTS
        return Request(pooling_body(pooling_api, texts), stream=False)
    prompt = list(_TOKEN_IDS[: min(_STREAM_PROMPT_TOKENS, room // 2)])
    return Request(_body(prompt, min(_STREAM_TOKENS, room - len(prompt))), engine=engine)


def predictable(engine: int | None) -> Request:
    """Makes a request whose answer any draft can guess, even by looking the prompt up."""
    return Request(_body(_REFRAIN, _REFRAIN_TOKENS), engine=engine)


def with_token_lists(request: Request) -> list[Request]:
    """Gives the request with its tokens listed: by their ids or, before 0.10.2, by logprobs."""
    logprobs = {"logprobs": True, "top_logprobs": 1} if "messages" in request.body else {}
    return [
        replace(request, body=request.body | keys, stream=False, hang_up_after=None)
        for keys in ({"return_token_ids": True}, logprobs or {"logprobs": 1})
    ]


def for_outputs(
    outputs: Outputs, engines: Sequence[int | None]
) -> list[tuple[Request, RequestLabels]]:
    """Makes a request for every prompt and engine, each with the labels that its event gets."""
    return [
        (
            Request(body, engine=engine, wants_logprobs=True, keeps_answer=True),
            {"stage": "outputs", "prompt": index, "is_greedy": True},
        )
        for index, prompt in enumerate(padded(outputs))
        for body in [greedy_body(prompt, outputs.tokens)]
        for engine in engines
    ]


def padded(outputs: Outputs) -> list[str]:
    padding = f"{some_words(outputs.padding)} " if outputs.padding else ""
    return [padding + prompt for prompt in outputs.prompts]


def greedy_body(prompt: str, tokens: int) -> dict[str, Any]:
    """Makes the body of a request whose tokens and log-probabilities can be compared."""
    return _body(prompt, tokens) | _FOR_OUTPUTS


def for_offloading(load: Load, seed: str, engine: int | None, is_compared: bool) -> list[Request]:
    """Makes prompts that end as an early passage begins.

    A model goes on to copy that passage, so its answer depends on the KV that was loaded.
    """
    chance, requests = random.Random(f"{seed}/{engine}"), []
    keys = _FOR_OUTPUTS | {"return_tokens_as_token_ids": True} if is_compared else {}
    for _ in range(load.requests):
        tokens = chance.choices(_TOKEN_IDS, k=chance.randint(*load.prompt_tokens) - _QUOTED_TOKENS)
        start = chance.randrange(len(tokens) // 2)
        prompt = tokens + tokens[start : start + _QUOTED_TOKENS]
        body = _body(prompt, chance.randint(*load.output_tokens)) | keys
        requests.append(Request(body, engine=engine, wants_logprobs=is_compared))
    return requests


def some_words(number: int) -> str:
    return " ".join(random.Random(0).choices(_WORDS, k=number))


def pooling_body(api: str, texts: Sequence[str], query: str | None = None) -> dict[str, Any]:
    if api == EMBEDDINGS:
        return {"input": texts}
    return {"text_1": query or _WORDS[0], "text_2": texts}


def batches(load: Load, context: PatternContext) -> Iterator[Batch]:
    """Yields a pattern's batches. Each is sent when the one before it has been answered."""
    chance = random.Random(context.seed)
    mixer = Mixer(load, context.folder, chance) if load.mix else None
    new, numbers = _Maker(load, chance, mixer).request, range(load.requests)
    match load.pattern:
        case "burst" | "offload":  # with probes and in a bundle, nothing is evicted
            yield Batch([new() for _ in numbers])
        case "concurrency":
            yield Batch((new() for _ in numbers), load.concurrency)
        case "soak":
            yield Batch((new() for _ in count()), load.concurrency, load.duration)
        case "poisson":
            times = list(accumulate(chance.expovariate(load.rate) for _ in numbers))
            yield Batch(replace(new(), at=at) for at in times)
        case "ramp":
            # The rate grows evenly from nothing, and is reached with the last request.
            times = [2 * math.sqrt(load.requests * (n + 1)) / load.rate for n in numbers]
            yield Batch(replace(new(), at=at - times[0]) for at in times)
        case "waves":
            for wave in range(load.waves):
                yield Batch([replace(new(), at=load.idle if wave else 0) for _ in numbers])
        case "one_rank":
            yield Batch([replace(new(), engine=load.dp_rank) for _ in numbers])
        case "sweep":
            engines = engines_to_pin(context.engines, context.can_pin_engine)
            for size in load.sizes:
                yield Batch([replace(new(), engine=pin) for _ in range(size) for pin in engines])
        case "long_prompts":
            answer = 0 if load.is_pooling else load.output_tokens[1]
            longest = max(1, context.longest_context - answer)
            lengths = (longest - longest * n // (2 * load.requests) for n in numbers)
            # Only the server knows how many tokens it puts around a pair.
            cut = {"truncate_prompt_tokens": longest} if load.api == SCORE else {}
            made = (new(length=length) for length in lengths)
            yield Batch([replace(request, body=request.body | cut) for request in made])
        case "shared_prefix":
            prefix = chance.choices(_TOKEN_IDS, k=load.prefix_tokens)
            # The first goes alone, so that the others find its prefix in the cache.
            yield Batch([new(prefix)])
            yield Batch([new(prefix) for _ in numbers[1:]])
        case "disconnect":
            requests = [new() for _ in numbers]
            for number, request in list(enumerate(requests))[::2]:
                chunks = chance.randint(1, request.output_tokens // 2)
                requests[number] = replace(request, hang_up_after=chunks)
            yield Batch(requests)
            yield Batch([new()])  # the server has to outlive the last of those that left
        case "replay":
            replayed = read_replay(context.folder / load.file)
            is_timed = any(request.at for request in replayed)
            requests = [replace(request, stream=load.is_streamed) for request in replayed]
            yield Batch(requests, None if is_timed else load.concurrency)


@dataclass(frozen=True)
class _Maker:
    """Draws the requests of one load."""

    load: Load
    chance: random.Random
    mixer: Mixer | None

    def request(self, prefix: Sequence[int] = (), length: int | None = None) -> Request:
        load, chance = self.load, self.chance
        length = length or chance.randint(*load.prompt_tokens)
        tokens = [*prefix, *chance.choices(_TOKEN_IDS, k=length)]
        if load.is_pooling:
            return _pooling_request(load.api, tokens)
        body = _body(tokens, chance.randint(*load.output_tokens)) | load.sampling
        if load.api == "chat":
            del body["prompt"]
            body["messages"] = [{"role": "user", "content": _as_text(tokens)}]
        plain = Request(body, load.stream)
        return self.mixer.mixed(plain) if self.mixer else plain


def _as_text(tokens: Sequence[int]) -> str:
    return " ".join(_WORDS[token % len(_WORDS)] for token in tokens)


def _pooling_request(api: str, tokens: list[int]) -> Request:
    if api == EMBEDDINGS:
        return Request({"input": tokens}, stream=False)
    # A score takes only text, and neither half may be empty.
    split = min(_QUERY_WORDS, len(tokens) // 2)
    body = pooling_body(api, [_as_text(tokens[split:])], _as_text(tokens[:split]))
    return Request(body, stream=False)


def _body(prompt: list[int] | str, output_tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}
