"""Failure rules, and the first of them that matches a line or an exception."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Literal, NamedTuple

from harness.kinds import Kind, Phase
from harness.logs.keywords import PatternIndex, compiled

_LONGEST_REMEMBERED = 2000


class RuleRole(StrEnum):
    CAUSE = "cause"
    CONSEQUENCE = "consequence"
    HARMLESS = "harmless"
    SYMPTOM = "symptom"
    NOTE = "note"


@dataclass(frozen=True, eq=False)
class Rule:
    """dialect/rules.toml and docs/diagnosis.md explain the fields."""

    name: str
    pattern: str
    reason: str
    examples: Sequence[str]
    kind: Kind = Kind.PYTHON_EXCEPTION
    role: RuleRole = RuleRole.CAUSE
    fatal: bool = False
    machine: bool = False
    advice: str | None = None
    scope: Literal["line", "exception"] = "line"
    stack: str | None = None
    frames: Sequence[str] = ()
    phase: Phase | None = None
    identity: Literal["message", "match", "rule"] = "message"
    is_own: bool = False  # from the user's file


class Match(NamedTuple):
    rule: Rule
    found: re.Match[str]


class RuleBook:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._index = PatternIndex([rule.pattern for rule in rules])
        # What only quotes is looked at once something has matched in it.
        self._quotes = [r for r in rules if r.role is RuleRole.HARMLESS and not r.is_own]
        self._line_rules = [r for r in rules if r.scope == "line" and r not in self._quotes]
        self._line_index = PatternIndex([rule.pattern for rule in self._line_rules])
        # Floods repeat their text.
        self._remembered = lru_cache(maxsize=256)(self._match_exception)

    def line_words(self) -> list[tuple[Rule, set[str] | None]]:
        return list(zip(self._line_rules, self._line_index.words, strict=True))

    def for_line(self, text: str) -> Match | None:
        for index, found in self._line_index.matches(text):
            for rule in self._quotes:
                if quote := compiled(rule.pattern).search(text):
                    return Match(rule, quote)
            return Match(self._line_rules[index], found)
        return None

    def for_exception(self, message: str, stack: str) -> Match | None:
        is_short = len(message) <= _LONGEST_REMEMBERED
        return (self._remembered if is_short else self._match_exception)(message, stack)

    def _match_exception(self, message: str, stack: str) -> Match | None:
        for index, found in self._index.matches(message):
            rule = self.rules[index]
            # An exception that repeats a harmless line is still an exception.
            if rule in self._quotes or (rule.role is RuleRole.NOTE and rule.scope == "line"):
                continue
            if rule.stack is None or compiled(rule.stack).search(stack):
                return Match(rule, found)
        return None
