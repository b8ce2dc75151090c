"""The fields of a manifest that reports rely on, so that damage shows when it is first read."""

from typing import Any

from pydantic import BaseModel, Field


class _Topology(BaseModel, strict=True):
    dp: int = Field(ge=1, le=1024)
    tp: int = Field(ge=1, le=1024)
    pp: int = Field(ge=1, le=1024)
    ep: bool


class _Patch(BaseModel):
    source: str
    digest: str


class _Target(BaseModel):
    spec: str
    version: str
    packages: dict[str, Any] = {}
    additions: list[str] = []
    patches: list[_Patch] = []


class _Case(BaseModel):
    file: str = ""
    rules: str | None = None
    device: str
    topology: _Topology
    scenario: dict[str, Any]
    host: dict[str, Any] = {}


class _Launch(_Case):
    target: _Target
    runtime: str
    mode: str
    model: dict[str, Any]


def check_manifest(manifest: dict[str, Any]) -> None:
    (_Launch if "target" in manifest else _Case).model_validate(manifest)
