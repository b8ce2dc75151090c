"""The keys of a scenario's `model` and `stand_in`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from harness.scenario.values import Section, Text, matching
from harness.scenario.variables import without_variables

TINY_MODELS = ("tiny-dense", "tiny-moe")
_NO_MODELS = {
    r"(?i)https?://": "is a URL; write the hub id, which is the org/name at its end",
    r"[A-Za-z]:[\\/]|\.*\\": "is a Windows path; write the folder as Linux sees it",
    "[\u2018\u201c\u201e]": "is in curly quotes; use straight ones, or none",
}


def _not_mistaken(name: str) -> str:
    """These would otherwise fail only when the model is fetched."""
    for start, cause in _NO_MODELS.items():
        if re.match(start, name):
            raise ValueError(f"'{name}' {cause}")
    return name


class Model(Section):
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
