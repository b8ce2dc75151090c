"""Failure rules, and the first of them that matches a line or an exception."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Literal, NamedTuple

from harness.dialect.quotes import follows_a_key, without_quoted
from harness.kinds import OF_A_KERNEL, Kind, Phase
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
    scope: Literal["line", "error", "exception"] = "line"
    any_level: bool = False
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
        self._line_rules = [r for r in rules if r.scope != "exception" and r not in self._quotes]
        self._line_index = PatternIndex([rule.pattern for rule in self._line_rules])
        # Floods repeat their text.
        self._remembered = lru_cache(maxsize=256)(self._match_exception)

    def line_words(self) -> list[tuple[Rule, set[str] | None]]:
        return list(zip(self._line_rules, self._line_index.words, strict=True))

    def for_line(self, text: str) -> Match | None:
        """What the line says outside of the text that it quotes."""
        if not self._line_index.matches(text):
            return None
        echo = self.echo(text)
        own_words = without_quoted(text, every_string=echo is not None)
        matches = [Match(self._line_rules[i], at) for i, at in self._line_index.matches(own_words)]
        if not matches:
            return None
        first = matches[0]
        if first.rule.role is RuleRole.HARMLESS:
            # A broad excuse must not cover a fatal error that it does not name.
            fatal = (match for match in matches if match.rule.fatal)
            return next((match for match in fatal if not _overlap(match, first)), first)
        if echo and not follows_a_key(text, first.found.start()):
            # Bare text, of which nothing shows the end.
            return next((match for match in matches if match.rule.kind in OF_A_KERNEL), None)
        return first

    def echo(self, text: str) -> Rule | None:
        """The rule by which a line only repeats a prompt, settings or source."""
        return next((rule for rule in self._quotes if compiled(rule.pattern).search(text)), None)

    def for_exception(self, message: str, stack: str) -> Match | None:
        is_short = len(message) <= _LONGEST_REMEMBERED
        return (self._remembered if is_short else self._match_exception)(message, stack)

    def _match_exception(self, message: str, stack: str) -> Match | None:
        for index, found in self._index.matches(without_quoted(message)):
            rule = self.rules[index]
            # An exception that repeats a harmless line is still an exception.
            if rule in self._quotes or (rule.role is RuleRole.NOTE and rule.scope == "line"):
                continue
            if rule.stack is None or compiled(rule.stack).search(stack):
                return Match(rule, found)
        return None


def _overlap(one: Match, other: Match) -> bool:
    return one.found.start() < other.found.end() and other.found.start() < one.found.end()
