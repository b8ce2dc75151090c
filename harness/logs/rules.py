"""The rules of dialect/rules.yaml, ready to be tried."""

import re
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Literal

from ruamel.yaml import YAML

from harness.kinds import Kind

Scope = Literal["line", "exception"]


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: re.Pattern[str]
    reason: str
    examples: list[str]
    kind: Kind
    scope: Scope = "exception"
    role: Literal["cause", "consequence", "harmless"] = "cause"
    fatal: bool = False
    machine: bool = False


@cache
def rules() -> list[Rule]:
    text = resources.files("harness.dialect").joinpath("rules.yaml").read_text("utf-8")
    return [
        Rule(
            pattern=re.compile(entry.pop("pattern"), re.MULTILINE),
            kind=Kind(entry.pop("kind", Kind.PYTHON_EXCEPTION)),
            **entry,
        )
        for entry in YAML(typ="safe", pure=True).load(text)
    ]


def first_match(text: str, scope: Scope) -> Rule | None:
    return next((r for r in rules() if r.scope == scope and r.pattern.search(text)), None)
