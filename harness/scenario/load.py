"""The keys of a scenario's `load`. docs/load.md is their manual."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    model_serializer,
    model_validator,
)

from harness.core.pooling import PATHS, SCORE
from harness.core.text import did_you_mean, shorten
from harness.scenario.values import (
    MOST_HOURS,
    MOST_PROMPT_TOKENS,
    MOST_REQUESTS,
    MOST_TOKENS,
    Duration,
    Section,
    Seed,
    Span,
    Switch,
    Text,
    matching,
    words,
    written_as,
)

ANY_TOOL = ("required", "auto")
FIGURE_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,63}"
_STRUCTURED_TOKENS = (256, 256)

SHORTEST_FOR_GROWTH = 30.0  # seconds of load
_MOST_AT_ONCE = 10_000
_CHAT_TEMPLATE_TOKENS = 64
_OPEN_ENDED_CONTEXT = 4096
# Either side of the sizes for which vLLM captures a graph: 1, 2, 4, and then every eighth.
AROUND_CAPTURE_SIZES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 25, 32, 33]

_SHAPE = ("prompt_tokens", "output_tokens", "api", "stream", "sampling", "seed")
KEYS_BY_PATTERN: dict[str, tuple[str, ...]] = {
    "burst": ("requests", *_SHAPE, "mix"),
    "concurrency": ("requests", "concurrency", *_SHAPE, "mix"),
    "poisson": ("requests", "rate", *_SHAPE, "mix"),
    "ramp": ("requests", "rate", *_SHAPE, "mix"),
    "soak": ("duration", "concurrency", *_SHAPE, "mix"),
    "waves": ("requests", "waves", "idle", *_SHAPE, "mix"),
    "one_rank": ("requests", "dp_rank", *_SHAPE, "mix"),
    "sweep": ("sizes", *_SHAPE, "mix"),
    "long_prompts": ("requests", "output_tokens", "stream", "sampling", "seed"),
    "shared_prefix": ("requests", "prefix_tokens", *_SHAPE),
    "disconnect": ("requests", "prompt_tokens", "output_tokens", "api", "sampling", "seed"),
    "offload": ("requests", "prompt_tokens", "output_tokens"),
    "replay": ("file", "concurrency", "stream"),
    "command": ("command", "timeout", "figures"),
}
_FOR_GENERATING = ("output_tokens", "stream", "sampling", "mix")
_NOT_FOR_POOLING = {
    "one_rank": "vLLM lets no pooling request choose its DP engine",
    "disconnect": "a pooling model has no stream to hang up on",
    "offload": "it compares generated answers, which a pooling model does not give",
}
_SHORTEST_TO_OFFLOAD = 256  # tokens: a chunk of LMCache, and two blocks on the CPU
_PAIR_TOKENS = 4  # that a tokenizer puts around a query and a document
REQUIRED_KEYS = ("rate", "duration", "file", "command")
# The checks count on one answer of a known length.
_OURS_TO_SET = {
    *("model", "prompt", "messages", "stream", "stream_options", "max_tokens", "ignore_eos"),
    *("max_completion_tokens", "n", "best_of", "stop", "stop_token_ids", "use_beam_search"),
}

_Count = Annotated[int, Field(strict=True, ge=1, le=_MOST_AT_ONCE)]
_Text = Annotated[str, Field(min_length=1)]
_Rate = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
_Pattern = Literal[
    "burst", "concurrency", "poisson", "ramp", "soak", "waves", "one_rank", "sweep",
    "long_prompts", "shared_prefix", "disconnect", "offload", "replay", "command",
]  # fmt: skip


def for_api(keys: dict[str, Any], api: str | None) -> dict[str, Any]:
    """Turns the keys of a load into those for a pooling model, if `api` is one's."""
    if api not in PATHS:
        return keys
    return {key: value for key, value in keys.items() if key not in _FOR_GENERATING} | {"api": api}


def _usable_schema(schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
    # Slow to import, and most scenarios have no schema.
    from jsonschema import Draft202012Validator, SchemaError, validators

    try:
        validators.validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        where = error.json_path.removeprefix("$.")
        raise ValueError(f"no JSON schema, at {where}: {shorten(error.message, 120)}") from None
    for reference in _references(schema):
        if not _leads_somewhere(reference, schema):
            raise ValueError(f"$ref {reference!r} is not in this schema; put it under $defs")
    return schema


def _references(part: Any) -> Iterator[str]:
    if isinstance(part, dict) and isinstance(part.get("$ref"), str):
        yield part["$ref"]
    for item in part.values() if isinstance(part, dict) else part if type(part) is list else ():
        yield from _references(item)


def _leads_somewhere(reference: str, schema: dict[str, JsonValue]) -> bool:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        Registry().resolver_with_root(DRAFT202012.create_resource(schema)).lookup(reference)
    except Unresolvable:
        return False
    return True


def _answers_schema(schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
    # Unknown keywords are legal, so OpenAI's wrapper would be a schema that everything fits.
    if schema.keys() & {"schema", "json_schema"}:
        raise ValueError("this is the wrapper of a response_format; give the schema inside it")
    return _usable_schema(schema)


def _texts(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Tool(Section):
    """A function that a request offers the model."""

    name: Annotated[str, matching(r"[\w.-]+", "a tool's name")]
    description: str | None = None
    parameters: Annotated[dict[str, JsonValue], AfterValidator(_usable_schema)] = {"type": "object"}
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_in_a_request(cls, keys: Any) -> Any:
        is_wrapped = isinstance(keys, dict) and keys.keys() - {"type"} == {"function"}
        return keys["function"] if is_wrapped else keys


class RequestKind(Section):
    """One kind of request in a load's `mix`."""

    weight: Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)] = 1.0
    prompt: Annotated[list[_Text], BeforeValidator(_texts), Field(min_length=1)] | None = None
    output_tokens: Span | None = None
    adapter: _Text | None = None
    json_schema: Annotated[dict[str, JsonValue], AfterValidator(_answers_schema)] | None = None
    tools: Annotated[list[Tool], Field(min_length=1)] | None = None
    tool_choice: str = "required"
    image: Any = None  # a file, or True for a generated one
    tolerance: Annotated[float, Field(strict=True, gt=0, le=5)] = 0.5

    @model_validator(mode="after")
    def _can_be_checked(self) -> Self:
        names = [tool.name for tool in self.tools or ()]
        if not (self.image in (None, True) or (isinstance(self.image, str) and self.image)):
            raise ValueError("`image` takes a picture's file, or true for a generated one")
        if names and self.json_schema is not None:
            raise ValueError("an answer is JSON or a tool call; make two kinds of them")
        if len(set(names)) < len(names):
            raise ValueError("two tools have one name; rename one")
        if self.tool_choice != "required" and not names:
            raise ValueError("`tool_choice` needs `tools`; add them")
        if self.tool_choice not in (*ANY_TOOL, *names):
            fix = did_you_mean(self.tool_choice, (*ANY_TOOL, *names))
            raise ValueError(f"tool_choice: there is no tool '{self.tool_choice}'; {fix}")
        if self.tolerance != RequestKind.model_fields["tolerance"].default and not self.inputs:
            raise ValueError("`tolerance` needs an `adapter` or an `image`; remove it")
        return self

    @property
    def inputs(self) -> list[str]:
        """The keys whose check is that they change the answer."""
        return [key for key in ("adapter", "image") if getattr(self, key)]

    @property
    def features(self) -> list[str]:
        return self.inputs + [k for k in ("json_schema", "tools") if getattr(self, k) is not None]

    @property
    def is_structured(self) -> bool:
        return self.features != self.inputs

    def answer_tokens(self, of_load: tuple[int, int]) -> tuple[int, int]:
        return self.output_tokens or (_STRUCTURED_TOKENS if self.is_structured else of_load)

    def tokens_at_least(self, prompt_of_load: int, answer_of_load: tuple[int, int]) -> int:
        """Returns a lower bound for its longest request. A prompt of its own counts as 1 token."""
        has_own_prompt = self.prompt or self.image or self.is_structured
        return (1 if has_own_prompt else prompt_of_load) + self.answer_tokens(answer_of_load)[1]


def _only_a_size(text: Any) -> Any:
    """pydantic ignores whatever follows a size, and would read 5MB/s as 5MB."""
    if isinstance(text, str) and not re.fullmatch(r"\s*[\d.]+\s*[A-Za-z]*\s*", text):
        raise ValueError(f"got {text!r}, but expected the size of the whole growth, like 200MB")
    return text


def _with_a_unit(size: ByteSize) -> ByteSize:
    if size < 10**6:
        raise ValueError(f"{size:d} bytes is less than any process varies; write it like 200MB")
    return size


_Growth = Annotated[
    ByteSize,
    BeforeValidator(_only_a_size),
    AfterValidator(_with_a_unit),
    written_as("string", "integer"),
]


class CaseLimits(Section):
    """The limits that can hold for a scenario's whole load, as well as for one pattern."""

    memory_growth: _Growth | None = None

    @model_serializer(mode="wrap")
    def _without_unset_keys(self, serialize: Callable[["CaseLimits"], dict[str, Any]]) -> Any:
        """Leaves out those that 0.1.0 lacks, so that it can still replay the case."""
        kept = ("ttft", "itl", "throughput")
        return {k: v for k, v in serialize(self).items() if v is not None or k in kept}


class Limits(CaseLimits):
    """The slowest that a server may be under one load, and the most that it may grow."""

    ttft: Duration | None = None
    itl: Duration | None = None
    throughput: _Rate | None = None
    e2e: Duration | None = None
    ttft_p50: Duration | None = None
    itl_p50: Duration | None = None
    e2e_p50: Duration | None = None

    @property
    def needs_streams(self) -> bool:
        return any((self.ttft, self.itl, self.ttft_p50, self.itl_p50))

    @property
    def needs_requests(self) -> bool:
        """Whether it bounds a latency, which only the harness's own requests show."""
        return self.needs_streams or any((self.e2e, self.e2e_p50))


class Bounds(Section):
    """The least and the most that a figure of the user's own client may be."""

    min: Annotated[float, Field(strict=True, allow_inf_nan=False)] | None = None
    max: Annotated[float, Field(strict=True, allow_inf_nan=False)] | None = None

    @model_validator(mode="after")
    def _can_fail_and_pass(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("it has no bound; add `min` or `max`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`, so nothing could pass; swap them")
        return self


class Load(Section):
    """One pattern of requests. `KEYS_BY_PATTERN` says which keys each pattern takes."""

    pattern: _Pattern = "burst"
    requests: Annotated[int, Field(strict=True, ge=1, le=MOST_REQUESTS)] = 8
    prompt_tokens: Span = (64, 64)
    output_tokens: Span = (16, 16)
    api: Literal["completions", "chat", "embeddings", "score"] = "completions"
    stream: Switch = True
    sampling: dict[str, JsonValue] = {}
    seed: Seed | None = None
    mix: Annotated[list[RequestKind], Field(max_length=1000)] = []
    limits: Limits = Limits()
    concurrency: _Count = 8
    rate: _Rate = 1.0
    duration: Duration = 1.0
    waves: Annotated[int, Field(strict=True, ge=2, le=1000)] = 3
    idle: Duration = 5.0
    dp_rank: Annotated[int, Field(strict=True, ge=0)] = 0
    sizes: Annotated[list[_Count], Field(min_length=1, max_length=1000)] = AROUND_CAPTURE_SIZES
    prefix_tokens: Annotated[int, Field(strict=True, ge=1, le=MOST_TOKENS)] = 256
    file: str = ""
    command: Annotated[list[Text], BeforeValidator(words)] = []
    timeout: Duration = 3600.0
    figures: dict[Annotated[str, matching(FIGURE_NAME, "a name such as f1")], Bounds] = {}

    @model_validator(mode="before")
    @classmethod
    def _implied_pattern(cls, keys: Any) -> Any:
        is_implied = isinstance(keys, dict) and keys.get("command") is not None
        return {"pattern": "command"} | keys if is_implied else keys

    @model_validator(mode="after")
    def _fits_its_pattern(self) -> Self:
        own = self.own_keys
        name = f"{self.pattern} with `api: {self.api}`" if self.is_pooling else self.pattern
        if self.is_pooling and (cause := _NOT_FOR_POOLING.get(self.pattern)):
            raise ValueError(f"{cause}; use another pattern than {self.pattern}")
        for key in sorted(self.model_fields_set - {"pattern", "limits", *own}):
            raise ValueError(f"{name} takes no `{key}`; its keys are {', '.join(own)}")
        for key in own:
            if key in REQUIRED_KEYS and not (key in self.model_fields_set and getattr(self, key)):
                raise ValueError(f"{self.pattern} needs `{key}`; add it")
        for key in sorted(self.sampling.keys() & _OURS_TO_SET):
            raise ValueError(f"sampling cannot set `{key}`, on which the checks depend; remove it")
        if self.limits.needs_streams and not self.is_streamed:
            raise ValueError(
                "only the harness's own streams show ttft and itl; remove those limits"
            )
        if self.limits.needs_requests and self.command:
            raise ValueError("only the harness's own requests show e2e; remove that limit")
        if self.limits.memory_growth and self.longest < SHORTEST_FOR_GROWTH:
            raise ValueError(
                f"memory_growth needs {SHORTEST_FOR_GROWTH:g}s of load; make it longer"
            )
        has_itl = self.limits.itl or self.limits.itl_p50
        if has_itl and self.pattern != "replay" and self.output_tokens[1] == 1:
            raise ValueError("answers of one token have no itl; raise output_tokens")
        if self.pattern == "disconnect" and self.output_tokens[0] < 4:
            raise ValueError("nobody can hang up on so short an answer; raise output_tokens to 4")
        if self.pattern == "offload" and self.prompt_tokens[0] < _SHORTEST_TO_OFFLOAD:
            raise ValueError(
                f"only whole blocks are offloaded, so prompts need {_SHORTEST_TO_OFFLOAD} tokens "
                "or more; set prompt_tokens, such as to 1024"
            )
        if self.requests > _MOST_AT_ONCE and not {"rate", "concurrency"} & {*own}:
            raise ValueError(
                f"the limit is {_MOST_AT_ONCE:,} requests at once; use the pattern concurrency"
            )
        most = max(self.requests * (self.waves if "waves" in own else 1), self.concurrency)
        if (max(self.sizes) if "sizes" in own else most) * self._prompt > MOST_PROMPT_TOKENS:
            raise ValueError(f"its prompts exceed {MOST_PROMPT_TOKENS:,} tokens; send fewer")
        sent = sum(self.sizes) if "sizes" in own else self.requests
        sent *= self.waves if "waves" in own else 1
        if sent > MOST_REQUESTS:
            raise ValueError(f"its {sent:,} requests exceed the limit of {MOST_REQUESTS:,}")
        if "rate" in own and sent / self.rate > MOST_HOURS * 3600:
            raise ValueError(f"at this rate it lasts longer than the limit of {MOST_HOURS}h")
        if self.pattern != "soak" and sent < len(self.mix):
            raise ValueError(
                f"its mix has {len(self.mix)} kinds, and each needs a request; send more"
            )
        return self

    @model_serializer(mode="wrap")
    def _only_its_own_keys(self, serialize: Callable[["Load"], dict[str, Any]]) -> Any:
        keys = serialize(self)
        for name in ("prompt_tokens", "output_tokens"):
            keys[name] = keys[name][0] if len(set(keys[name])) == 1 else keys[name]
        # Left out unless set, so that a load from before these keys keeps its history.
        unset = [key for key in ("mix", "seed") if getattr(self, key) in ([], None)]
        unset += [] if self.figures else ["figures"]
        own = [key for key in self.own_keys if key not in unset]
        return {key: keys[key] for key in ("pattern", *own, "limits")}

    def plain(self, **keys: int) -> "Load":
        """Returns a burst with these keys, as far as this load's model takes them."""
        return Load.model_validate(for_api(keys, self.api))

    @property
    def is_pooling(self) -> bool:
        return self.api in PATHS

    @property
    def is_streamed(self) -> bool:
        return self.stream and not (self.command or self.is_pooling)

    @property
    def own_keys(self) -> tuple[str, ...]:
        """The keys that it takes. For a pooling model every pattern has `api`."""
        keys = KEYS_BY_PATTERN[self.pattern]
        if not self.is_pooling:
            return keys
        return tuple(key for key in dict.fromkeys((*keys, "api")) if key not in _FOR_GENERATING)

    @property
    def longest(self) -> float:
        """The seconds for which it sends requests at most, as far as the keys decide it."""
        return {"soak": self.duration, "command": self.timeout}.get(self.pattern, math.inf)

    @property
    def tokens_per_request(self) -> int:
        """The most tokens that one request takes, as far as the keys decide it."""
        if self.is_pooling:
            extra = _PAIR_TOKENS if self.api == SCORE else 0
            return self._prompt + extra if "prompt_tokens" in self.own_keys else 0
        if self.pattern == "long_prompts":
            return self.output_tokens[1] + 1
        if self.mix:
            return max(kind.tokens_at_least(self._prompt, self.output_tokens) for kind in self.mix)
        return (
            self._prompt + self.output_tokens[1] if self.pattern not in ("replay", "command") else 0
        )

    @property
    def context_needed(self) -> int:
        """The context length that a generated model needs for this load."""
        if self.mix or "prompt_tokens" not in KEYS_BY_PATTERN[self.pattern]:
            return max(_OPEN_ENDED_CONTEXT - 1, 2 * self.tokens_per_request)
        return self.tokens_per_request + (_CHAT_TEMPLATE_TOKENS if self.api == "chat" else 0)

    @property
    def _prompt(self) -> int:
        return self.prompt_tokens[1] + (
            self.prefix_tokens if self.pattern == "shared_prefix" else 0
        )
