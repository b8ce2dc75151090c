"""Reading the built-in rules, and checking a user's own."""

import re
import tomllib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from harness.dialect.prefixes import parse_line
from harness.errors import UsageError
from harness.kinds import Kind
from harness.logs.keywords import compiled
from harness.logs.rules import Rule, RuleBook, RuleRole
from harness.text import did_you_mean
from harness.text_file import read_text

RULES_FORMAT = 1
_MOST_MIB = 1
_BUILT_IN = Path(__file__).parents[1] / "dialect" / "rules.toml"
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
_CHOICES: dict[str, set[str]] = {
    "role": {RuleRole.CAUSE, RuleRole.CONSEQUENCE, RuleRole.HARMLESS},
    # The others say what a run saw, and no line can.
    "kind": {*Kind}
    - {Kind.MACHINE, Kind.INTERRUPTED, Kind.UNPROVEN, Kind.WRONG_TOPOLOGY, Kind.TOO_SLOW},
}
_OF_THE_MACHINE = (Kind.GPU_HARDWARE, Kind.SHM_EXHAUSTED, Kind.DISK_FULL)
# Lines of any log. A rule that matches them all would match everything.
_ORDINARY_LINES = ("Starting to load model m...", "ValueError: 1")


@cache
def built_in_rules() -> RuleBook:
    return RuleBook([_rule(entry) for entry in tomllib.loads(_BUILT_IN.read_text("utf-8"))["rule"]])


def load_rules(own_file: Path | None) -> RuleBook:
    """The user's rules come first, so that they can overrule ours."""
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
        wanted, description = _OWN_KEYS[key]
        if not isinstance(value, wanted):
            raise UsageError(f"{key} must be {description}")
        if key in _CHOICES and value not in _CHOICES[key]:
            choices = map(str, _CHOICES[key])
            raise UsageError(f"unknown {key} '{value}'; {did_you_mean(str(value), choices)}")
    for key in _REQUIRED:
        if not entry.get(key):
            raise UsageError(f"'{key}' is missing or empty")
