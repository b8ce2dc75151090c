"""Failure rules: reading the built-in ones and a user's own, and matching lines with them."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from harness.analysis.logs.keywords import PatternIndex, compiled
from harness.core.compat.prefixes import follows_a_key, parse_line, without_quoted
from harness.core.errors import UsageError
from harness.core.kinds import OF_A_KERNEL, Kind, Phase
from harness.core.text import did_you_mean, read_text

_LONGEST_REMEMBERED = 2000

RULES_FORMAT = 1
_MOST_MIB = 1
_BUILT_IN = Path(__file__).parents[2] / "core" / "compat" / "rules.toml"
_TEXT, _SWITCH = (str, "text in quotes"), (bool, "true or false")
_OWN_KEYS = {
    "name": _TEXT,
    "pattern": _TEXT,
    "reason": _TEXT,
    "examples": (list, 'a list of lines, such as ["…"]'),
    "kind": _TEXT,
    "role": _TEXT,
    "fatal": _SWITCH,
    "machine": _SWITCH,
    "advice": _TEXT,
}
_REQUIRED = ("name", "pattern", "reason", "examples")
_OF_THE_MACHINE = (Kind.GPU_HARDWARE, Kind.SHM_EXHAUSTED, Kind.DISK_FULL)
# Lines of any log. A rule that matches them all would match everything.
_ORDINARY_LINES = ("Starting to load model m...", "ValueError: 1")


class RuleRole(StrEnum):
    """What a line that matches a rule means for the verdict."""

    CAUSE = "cause"
    CONSEQUENCE = "consequence"
    HARMLESS = "harmless"
    SYMPTOM = "symptom"
    NOTE = "note"


@dataclass(frozen=True, eq=False)
class Rule:
    """A pattern, and what a line or an exception that matches it means.

    core/compat/rules.toml and docs/rules.md explain the fields.
    """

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
    """A rule, and where it matched."""

    rule: Rule
    found: re.Match[str]


class RuleBook:
    """The rules in their order, of which the first that matches decides."""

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
        """Returns each rule for lines, with the words of which a match must have one."""
        return list(zip(self._line_rules, self._line_index.words, strict=True))

    def for_line(self, text: str) -> Match | None:
        """Matches what the line says outside of the text that it quotes."""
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
        """Returns the rule by which a line only repeats a prompt, settings or source."""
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


_CHOICES: dict[str, set[str]] = {
    "role": {RuleRole.CAUSE, RuleRole.CONSEQUENCE, RuleRole.HARMLESS},
    # The others say what a run saw, and no line can.
    "kind": {*Kind}
    - {Kind.MACHINE, Kind.INTERRUPTED, Kind.UNPROVEN, Kind.WRONG_TOPOLOGY, Kind.TOO_SLOW},
}


@cache
def built_in_rules() -> RuleBook:
    return RuleBook([_rule(entry) for entry in tomllib.loads(_BUILT_IN.read_text("utf-8"))["rule"]])


def load_rules(own_file: Path | None) -> RuleBook:
    """Returns the user's rules and then the built-in ones, so that the user's overrule ours."""
    if own_file is None:
        return built_in_rules()
    text = read_text(own_file, "rules", _MOST_MIB)
    try:
        own = _own_rules(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{own_file}: the rules must be TOML: {error}") from error
    except UsageError as error:
        raise UsageError(f"{own_file}: {error}") from error
    return RuleBook([*own, *built_in_rules().rules])


def _rule(entry: dict[str, Any]) -> Rule:
    rule = Rule(**entry)
    return replace(rule, kind=Kind(rule.kind), role=RuleRole(rule.role))


def _own_rules(document: dict[str, Any]) -> list[Rule]:
    for key in document.keys() - {"format", "rule"}:
        raise UsageError(f"unknown key '{key}'; each rule starts with a line [[rule]]")
    if str(document.get("format", RULES_FORMAT)) != str(RULES_FORMAT):
        raise UsageError(f"this vllm-harness reads rules of format {RULES_FORMAT} only")
    entries = document.get("rule", [])
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise UsageError("each rule starts with a line [[rule]], in two pairs of brackets")
    rules: list[Rule] = []
    for number, entry in enumerate(entries, 1):
        try:
            rules.append(_own_rule(entry, [*rules, *built_in_rules().rules]))
        except UsageError as error:
            name = f" ({entry['name']})" if "name" in entry else ""
            raise UsageError(f"rule {number}{name}: {error}") from error
    return rules


def _own_rule(entry: dict[str, Any], others: list[Rule]) -> Rule:
    keywords = {key: entry[key] for key in _CHOICES if isinstance(entry.get(key), str)}
    entry = entry | {key: word.lower().replace("_", "-") for key, word in keywords.items()}
    _check_keys(entry)
    rule = replace(_rule({"machine": entry.get("kind") in _OF_THE_MACHINE} | entry), is_own=True)
    try:
        pattern = compiled(rule.pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"the pattern is no regular expression: {error}") from error
    if any(other.name == rule.name for other in others):
        raise UsageError("another rule has this name")
    if all(map(pattern.search, _ORDINARY_LINES)):
        raise UsageError("the pattern matches any line")
    if rule.fatal and rule.role is RuleRole.HARMLESS:
        raise UsageError("a harmless line cannot be fatal")
    for example in rule.examples:
        if not (isinstance(example, str) and pattern.search(example)):
            raise UsageError(f"the pattern does not match the example {example!r}")
        if not any(pattern.search(part.message) for part in parse_line(example)):
            raise UsageError(
                f"the pattern needs the prefix or the logger's header of {example!r}, "
                "but rules see a line without them"
            )
    return rule


def _check_keys(entry: dict[str, Any]) -> None:
    for key, value in entry.items():
        if key not in _OWN_KEYS:
            raise UsageError(f"unknown key '{key}'; {did_you_mean(key, _OWN_KEYS)}")
        expected_type, description = _OWN_KEYS[key]
        if not isinstance(value, expected_type):
            raise UsageError(f"{key} must be {description}")
        if key in _CHOICES and value not in _CHOICES[key]:
            choices = map(str, _CHOICES[key])
            raise UsageError(f"unknown {key} '{value}'; {did_you_mean(str(value), choices)}")
    for key in _REQUIRED:
        if not entry.get(key):
            raise UsageError(f"'{key}' is missing or empty")
