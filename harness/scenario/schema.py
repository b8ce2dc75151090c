"""The keys of a scenario file. docs/scenarios.md is their manual."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    WrapSerializer,
    model_validator,
)

from harness.dialect.flags import canonical_flag
from harness.kinds import Kind
from harness.scenario.load import Load
from harness.scenario.values import Duration, Section, lower, switch
from harness.topology import Topology

SCENARIO_FORMAT = 1
TINY_MODELS = ("tiny-dense", "tiny-moe")
_OF_THE_MACHINE = (Kind.MACHINE, Kind.INTERRUPTED, Kind.DISK_FULL, Kind.SHM_EXHAUSTED)


def _ep(value: Any) -> Any:
    if not isinstance(chosen := switch(value), int):
        raise ValueError(f"{value!r} is not allowed; write true, false or the size dp x tp")
    return chosen


def _flag_value(value: Any) -> Any:
    # "on" and "off" stay text here, since some of vLLM's flags take them as values.
    is_switch = isinstance(value, str) and value.lower() in ("yes", "no", "true", "false")
    return switch(value) if is_switch else value


def _env_value(value: Any) -> str:
    if isinstance(value, bool):
        # vLLM reads most switches with int(), and "1" satisfies the others too.
        return str(int(value))
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError('the value must be text or a number; write "" for an empty one')
    return str(value)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value


def _unlisted(items: list[Any], serialize: Callable[[list[Any]], list[Any]]) -> Any:
    return serialize(items)[0] if len(items) == 1 else serialize(items)


def _matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {what}")
        return text

    return AfterValidator(check)


def _regex(pattern: str) -> str:
    try:
        matches_anything = re.search(pattern, "")
    except re.error as error:
        raise ValueError(f"not a regular expression ({error}); escape ( [ * with \\") from error
    if matches_anything:
        raise ValueError("this pattern matches every failure; quote a part of the error")
    return pattern


def _version_range(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError('write a range in quotes, such as ">=0.10,<0.11" or "==0.10.2"')
    text = f"=={value}" if re.match(r"v?\d", value) else value
    try:
        if len(SpecifierSet(text)) > 0:
            return text
    except InvalidSpecifier:
        pass
    raise ValueError(f'{value!r} is not a version range; write it like ">=0.10,<0.11"')


Size = Annotated[int, Field(strict=True, ge=1, le=1024)]
Mode = Annotated[Literal["eager", "graph"], BeforeValidator(lower)]
Device = Annotated[Literal["cuda", "cpu"], BeforeValidator(lower)]
VersionRange = Annotated[str, BeforeValidator(_version_range)]
Pattern = Annotated[str, AfterValidator(_regex)]
_FlagName = Annotated[
    str, _matching(r"-{0,2}[A-Za-z][\w.+-]*", "a flag's name; write `name: value`")
]
_EnvName = Annotated[str, _matching(r"[A-Za-z_]\w*", "a variable's name; write `NAME: value`")]
_Tag = Annotated[str, _matching(r"[A-Za-z]\w*", "a tag; use letters, digits and _")]


class Model(Section):
    name: Annotated[str, _matching(r"[^\s\0-][^\0\n]*", "a hub id, a folder or a tiny model")]
    revision: str | None = None
    weights: Annotated[Literal["real", "dummy"], BeforeValidator(lower)] = "real"

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def is_tiny(self) -> bool:
        return self.name in TINY_MODELS


class Parallel(Section):
    dp: Size = 1
    tp: Size = 1
    pp: Size = 1
    ep: Annotated[bool | int, BeforeValidator(_ep)] = False

    @property
    def topology(self) -> Topology:
        return Topology(self.dp, self.tp, self.pp, bool(self.ep))


class Timeouts(Section):
    startup: Duration = 900.0
    stall: Duration = 60.0
    shutdown: Duration = 60.0


class KnownFailure(Section):
    device: Device | None = None
    versions: VersionRange | None = None
    kind: Annotated[Kind, BeforeValidator(lower)]
    message: Pattern
    reason: str | None = None
    link: str | None = None

    @model_validator(mode="after")
    def _scoped_and_explained(self) -> "KnownFailure":
        if self.kind in _OF_THE_MACHINE:
            raise ValueError(f"{self.kind} is the machine's fault and always an error; remove it")
        if self.device is None and self.versions is None:
            raise ValueError("it does not say where it is known; add `device` or `versions`")
        if not (self.reason or self.link):
            raise ValueError("it does not say why; add `reason` or `link`")
        return self

    @property
    def explanation(self) -> str:
        return " ".join(filter(None, (self.reason, self.link)))


class Scenario(Section):
    """The settings of one case: a scenario file after `matrix` and `variants` are expanded."""

    format: Literal[1] = 1
    description: str = ""
    model: Model
    stand_in: Model | None = None
    parallel: Parallel = Parallel()
    mode: Mode | None = None
    entrypoint: Annotated[Literal["serve"], BeforeValidator(lower)] = "serve"
    args: dict[_FlagName, Annotated[JsonValue, BeforeValidator(_flag_value)]] = {}
    env: dict[_EnvName, Annotated[str, BeforeValidator(_env_value)]] = {}
    load: Annotated[
        list[Load], BeforeValidator(_listed), Field(min_length=1), WrapSerializer(_unlisted)
    ] = [Load()]
    timeouts: Timeouts = Timeouts()
    shm_size: Annotated[ByteSize, Field(ge=1 << 20)] = ByteSize(16 << 30)
    seed: Annotated[int, Field(strict=True, ge=0, lt=1 << 32)] = 0
    tags: list[_Tag] = []
    known_failure: Annotated[list[KnownFailure], BeforeValidator(_listed)] = []

    @model_validator(mode="before")
    @classmethod
    def _without_empty_sections(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """YAML reads a section whose entries are all commented out as null."""
        return {k: v for k, v in keys.items() if v is not None or k not in cls.model_fields}

    @property
    def flags(self) -> dict[str, JsonValue]:
        """`args` under the long, dashed names of its flags."""
        return {canonical_flag(name): value for name, value in self.args.items()}
