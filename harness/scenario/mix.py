"""The keys of one kind of request in a load's `mix`. docs/load.md is their manual."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from harness.scenario.values import Section, Span, matching
from harness.text import did_you_mean, shorten

ANY_TOOL = ("required", "auto")
_STRUCTURED_TOKENS = (256, 256)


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
    name: Annotated[str, matching(r"[\w.-]+", "a tool's name")]
    description: str | None = None
    parameters: Annotated[dict[str, JsonValue], AfterValidator(_usable_schema)] = {"type": "object"}
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_in_a_request(cls, keys: Any) -> Any:
        is_wrapped = isinstance(keys, dict) and keys.keys() - {"type"} == {"function"}
        return keys["function"] if is_wrapped else keys


_Text = Annotated[str, Field(min_length=1)]


class RequestKind(Section):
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
        """Of its longest request. Only a tokenizer knows the length of a prompt of its own."""
        has_own_prompt = self.prompt or self.image or self.is_structured
        return (1 if has_own_prompt else prompt_of_load) + self.answer_tokens(answer_of_load)[1]
