"""Where a scenario can run, and what is known of how it fails."""

import re
from typing import Annotated, Any, Literal, Self

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, model_validator

from harness.dialect.versions import in_range
from harness.kinds import Kind
from harness.scenario.values import Section, Size, Text

_OF_THE_MACHINE = (
    Kind.MACHINE,
    Kind.INTERRUPTED,
    Kind.UNPROVEN,
    Kind.DISK_FULL,
    Kind.SHM_EXHAUSTED,
)
_UNRELATED_TEXTS = ("Xy: zj", "Qw: vk")  # only a pattern that says nothing matches both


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
    device: Device | None = None
    gpus: Size | None = None
    gpu_memory: Annotated[ByteSize, AfterValidator(_memory)] | None = None
    compute_capability: Annotated[Text, BeforeValidator(_capability)] | None = None
    versions: VersionRange | None = None

    @property
    def concerns_gpus(self) -> bool:
        return bool(self.gpus or self.gpu_memory or self.compute_capability)


class Affected(Section):
    versions: VersionRange | None = None
    link: Annotated[str, Field(min_length=1)]


class KnownFailure(Section):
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
