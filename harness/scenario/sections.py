"""The smaller sections of a scenario file. docs/scenarios.md is their manual."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    model_serializer,
    model_validator,
)

from harness.core.compat.versions import in_range
from harness.core.errors import UsageError
from harness.core.kinds import Kind
from harness.core.target_spec import is_image_file, parse_spec
from harness.core.topology import DECODE, PREFILL
from harness.scenario.privileges import Capabilities, Devices, Ulimits
from harness.scenario.values import (
    MOST_PROMPT_TOKENS,
    Section,
    Size,
    Switch,
    Text,
    matching,
    without_variables,
    words,
)

TINY_MODELS = ("tiny-dense", "tiny-moe")
_NO_MODELS = {
    r"(?i)https?://": "is a URL; write the hub id, which is the org/name at its end",
    r"[A-Za-z]:[\\/]|\.*\\": "is a Windows path; write the folder as Linux sees it",
    "[\u2018\u201c\u201e]": "is in curly quotes; use straight ones, or none",
}

_NEEDED_INSIDE = ("/", "/tmp", "/proc", "/sys", "/dev", "/dev/shm", "/.vllm-harness")

_Rank = Annotated[int, Field(strict=True, ge=0)]

ONE_RANK, ONE_SERVER, EAGER = "one_rank", "one_server", "eager"
OF_THE_SAME_VLLM = (ONE_RANK, ONE_SERVER, EAGER)  # any other reference is another vLLM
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

# What `outputs` has unless it is given, by `load.api`. docs/benchmarks.md has the measurements.
_POOLING_DEFAULTS: dict[str, dict[str, Any]] = {
    "embeddings": {"tolerance": 0.005},
    "score": {"tolerance": 0.05, "query": "What is the capital of France?"},
}

_OF_THE_MACHINE = (
    Kind.MACHINE,
    Kind.INTERRUPTED,
    Kind.UNPROVEN,
    Kind.DISK_FULL,
    Kind.SHM_EXHAUSTED,
)
_UNRELATED_TEXTS = ("Xy: zj", "Qw: vk")  # only a pattern that says nothing matches both


def _not_mistaken(name: str) -> str:
    """Refuses names that would otherwise fail only when the model is fetched."""
    for start, cause in _NO_MODELS.items():
        if re.match(start, name):
            raise ValueError(f"'{name}' {cause}")
    return name


class Model(Section):
    """The `model` or `stand_in` section: a hub id, a folder or a tiny model."""

    name: Annotated[
        str,
        AfterValidator(without_variables),
        AfterValidator(_not_mistaken),
        matching(r"[^\s\0-][^\0\n]*", "a hub id, a folder or a tiny model"),
    ]
    revision: Text | None = None
    weights: Literal["real", "dummy"] = "real"
    dtype: Annotated[str, matching(r"\w+", "a type such as float32")] | None = None
    layers: Annotated[int, Field(strict=True, ge=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _can_lose_layers(self) -> Self:
        if self.layers and self.is_tiny:
            raise ValueError("a tiny model has as few layers as it can; remove `layers`")
        if self.layers and self.weights == "real":
            raise ValueError("a checkpoint does not load into fewer layers; add `weights: dummy`")
        return self

    @property
    def is_tiny(self) -> bool:
        return self.name in TINY_MODELS

    @property
    def has_dummy_weights(self) -> bool:
        return self.is_tiny or self.weights == "dummy"


def _user(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _mount(value: Any) -> str:
    form = "write it like /srv/adapters:/adapters, or as one path"
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"this is no mount; {form}")
    source, *rest = without_variables(value).removesuffix(":ro").split(":")
    if rest[-1:] == ["rw"]:
        raise ValueError("a case cannot write to the host, so mounts are read-only; remove `:rw`")
    if not source or len(rest) > 1 or (rest and not rest[0].startswith("/")):
        raise ValueError(f"{value!r} is no mount; {form}")
    places = [os.path.normpath(place) for place in rest]
    if (place := places[0] if places else os.path.normpath(source)) in _NEEDED_INSIDE:
        raise ValueError(f"a container needs its own {place}; mount a folder below it")
    return ":".join([source, *places])


def _whole_path(image: str) -> str:
    if is_image_file(image) and not image.startswith("/"):
        raise ValueError(f"write the whole path of {image}, as in /images/vllm.sif")
    return os.path.normpath(image) if is_image_file(image) else image


Mount = Annotated[str, BeforeValidator(_mount)]
_Image = Annotated[
    str,
    AfterValidator(without_variables),
    matching(
        r"(?!\w+://)\w[\w.:/@-]*|/[^\0\n]+",
        "an image; write it like registry.example.com/vllm:1.2 or /images/vllm.sif",
    ),
    AfterValidator(_whole_path),
]
_User = Annotated[
    Text, BeforeValidator(_user), matching(r"\w[\w.-]*(:\w[\w.-]*)?", "a user such as 1000:1000")
]


class Container(Section):
    """The `container` section: the image that vLLM runs in, and how it is started there."""

    image: _Image | None = None
    entrypoint: Annotated[list[Text], BeforeValidator(words), Field(min_length=1)] | None = None
    user: _User | None = None
    ipc: Literal["private", "host"] = "private"
    devices: Devices = Field(default_factory=list)
    capabilities: Capabilities = Field(default_factory=list)
    ulimits: Ulimits = Field(default_factory=dict)

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: Callable[["Container"], dict[str, Any]]) -> Any:
        """Leaves out later keys that are empty, so that 0.1.0 can still replay the case."""
        later = ("devices", "capabilities", "ulimits")
        return {key: v for key, v in serialize(self).items() if v or key not in later}


def sources_by_place(mounts: Iterable[str], folder: Path) -> dict[str, str]:
    """Each mount's path on the host, by its path for vLLM."""
    sources = {}
    for source, _, place in (mount.partition(":") for mount in mounts):
        on_host = os.path.abspath(folder / os.path.expanduser(source))
        sources[place or on_host] = on_host
    return sources


def mounted_from(path: str, sources: dict[str, str]) -> Path | None:
    """Where the host has what vLLM knows by this path, if a mount holds it."""
    places = [place for place in sources if PurePath(path).is_relative_to(place)]
    place = max(places, key=len, default=None)
    return Path(sources[place], PurePath(path).relative_to(place)) if place else None


class Shutdown(Section):
    """The `shutdown` section: how and when the server is stopped."""

    signal: Literal["SIGTERM", "SIGINT"] | None = None
    to: Literal["server", "group"] = "server"
    when: Literal["idle", "load", "startup"] = "idle"
    restart: Switch = False


def _victim(value: Any) -> Any:
    if not (value in (PREFILL, DECODE) or (type(value) is int and value >= 0)):
        raise ValueError(f"{value!r} is neither a rank nor a role; write 1, {PREFILL} or {DECODE}")
    return value


_Victim = Annotated[_Rank | Literal["prefill", "decode"], BeforeValidator(_victim)]


class Fault(Section):
    """The `fault` section: a rank or a role's server that the harness kills or freezes."""

    kill: _Victim | None = None
    freeze: _Victim | None = None
    replica: _Rank | None = None
    rank: _Rank | None = None
    restart: Switch = False

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if (self.kill is None) == (self.freeze is None):
            raise ValueError("name one rank, as `kill: 1` or as `freeze: 1`")
        for key in ("replica", "rank", "restart"):
            if not self.role and getattr(self, key) is not Fault.model_fields[key].default:
                raise ValueError(f"`{key}` goes with a role, as in `{self.action}: {DECODE}`")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: Callable[["Fault"], dict[str, Any]]) -> Any:
        """Leaves out a role's keys, so that 0.1.0 can still replay the case."""
        return {k: v for k, v in serialize(self).items() if self.role or k in ("kill", "freeze")}

    @property
    def role(self) -> str | None:
        return next((one for one in (self.kill, self.freeze) if isinstance(one, str)), None)

    @property
    def victim_rank(self) -> int | None:
        """The rank that gets the signal, or None if every process of a server does."""
        return next((one for one in (self.kill, self.freeze) if isinstance(one, int)), self.rank)

    @property
    def action(self) -> str:
        return "freeze" if self.kill is None else "kill"


def _reference(value: Any) -> Any:
    choices = f"write {ONE_RANK}, {ONE_SERVER}, {EAGER}, or another vLLM, as for --vllm"
    if not isinstance(value, str):
        raise ValueError(choices)
    if value in OF_THE_SAME_VLLM:
        return value
    try:
        # An environment need exist only on the machine that runs the case.
        return value if value.lower().startswith("python:") else str(parse_spec(value))
    except UsageError:
        raise ValueError(f"{value!r} is no reference; {choices}") from None


def _under_load(value: Any) -> Any:
    if isinstance(value, bool):
        return "fail" if value else "off"
    return value


Reference = Annotated[Text, BeforeValidator(_reference)]


class Outputs(Section):
    """The `outputs` section: prompts whose answers are checked, and what to compare them with."""

    reference: Reference | None = None
    tolerance: Annotated[float, Field(strict=True, gt=0, le=5)] = 0.5
    prompts: Annotated[
        list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=1000)
    ] = _PROMPTS
    padding: Annotated[int, Field(strict=True, ge=0, le=1_000_000)] = 0
    tokens: Annotated[int, Field(strict=True, ge=1, le=1024)] = 32
    under_load: Annotated[Literal["fail", "note", "off"], BeforeValidator(_under_load)] = "note"
    query: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {} if value is True else value

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        if self.padding * len(self.prompts) > MOST_PROMPT_TOKENS:
            raise ValueError(f"its padded prompts exceed {MOST_PROMPT_TOKENS:,} tokens; send fewer")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: Callable[["Outputs"], dict[str, Any]]) -> Any:
        """Leaves out an unset `query`, so that 0.1.0 can still replay the case."""
        return {key: v for key, v in serialize(self).items() if v or key != "query"}

    def for_api(self, api: str) -> Self:
        """Fills in the defaults that a pooling model has for itself."""
        defaults = _POOLING_DEFAULTS.get(api, {}).items()
        given = {key for key in self.model_fields_set if getattr(self, key) is not None}
        return self.model_copy(update={key: value for key, value in defaults if key not in given})

    @property
    def context_needed(self) -> int:
        """The context length that a generated model needs. It has a token for each word."""
        return self.padding + max(len(prompt.split()) for prompt in self.prompts) + self.tokens


def _regex(pattern: str) -> str:
    try:
        matches_anything = all(re.search(pattern, text) for text in _UNRELATED_TEXTS)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error}); escape ( [ * with \\") from error
    if matches_anything:
        raise ValueError("this pattern matches every failure; quote a part of the error")
    return pattern


def _version_range(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError('write a range in quotes, such as ">=0.10,<0.11" or "==0.10.2"')
    text = re.sub(r"(?i)(?<!\w)\s+|\s+(?!\w)|\bv(?=\d)", "", value)
    text = f"=={text}" if text[:1].isdigit() else text
    try:
        if len(SpecifierSet(text)) > 0:
            return text
    except InvalidSpecifier:
        pass
    raise ValueError(f'{value!r} is not a version range; write it like ">=0.10,<0.11"')


def _capability(value: Any) -> str:
    if not (found := re.fullmatch(r"([1-9]|1\d)(?:\.(\d))?", str(value))):
        raise ValueError(f"{value!r} is no compute capability; write the lowest, such as 9.0")
    return f"{found[1]}.{found[2] or 0}"


def _memory(size: ByteSize) -> ByteSize:
    if size < 1 << 20:
        raise ValueError(f"{int(size)} bytes is hardly meant; add the unit, as in 80GB")
    return size


Device = Literal["cuda", "cpu"]
VersionRange = Annotated[Text, BeforeValidator(_version_range)]
Pattern = Annotated[str, AfterValidator(_regex)]


class Requires(Section):
    """The `requires` section: what a case needs of the machine and of vLLM."""

    device: Device | None = None
    gpus: Size | None = None
    gpu_memory: Annotated[ByteSize, AfterValidator(_memory)] | None = None
    compute_capability: Annotated[Text, BeforeValidator(_capability)] | None = None
    versions: VersionRange | None = None

    @property
    def concerns_gpus(self) -> bool:
        return bool(self.gpus or self.gpu_memory or self.compute_capability)


class Affected(Section):
    """The `affected` section: the bug report behind a scenario, and the versions with the bug."""

    versions: VersionRange | None = None
    link: Annotated[str, Field(min_length=1)]


class KnownFailure(Section):
    """An entry of `known_failure`: a failure that is expected on some devices or versions."""

    device: Device | None = None
    versions: VersionRange | None = None
    kind: Kind
    message: Pattern
    reason: str | None = None
    link: str | None = None

    @model_validator(mode="after")
    def _scoped_and_explained(self) -> Self:
        if self.kind in _OF_THE_MACHINE:
            raise ValueError(f"{self.kind} is not vLLM's failure, and always an error; remove it")
        if self.device is None and self.versions is None:
            raise ValueError("it does not say where it is known; add `device` or `versions`")
        if not (self.reason or self.link):
            raise ValueError("it does not say why; add `reason` or `link`")
        return self

    def applies_to(self, device: str, version: str) -> bool:
        is_version = self.versions is None or in_range(version, self.versions)
        return is_version and self.device in (None, device)

    @property
    def explanation(self) -> str:
        return " ".join(filter(None, (self.reason, self.link)))
