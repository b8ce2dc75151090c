"""`[ … ]`, `[[ … ]]` and `case`: true, false, or the mark of what leaves them open."""

import fnmatch
import operator
import re
from collections.abc import Callable, Iterator

from tree_sitter import Node

from harness.scenario.importing.launch import count
from harness.scenario.importing.shell.variables import Variables
from harness.scenario.importing.unknowns import MARK, UNKNOWN, unknown, variable_of

Status = bool | str
_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")
_ORDERS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_OPEN = unknown("the:result of a test")


def operands_of(node: Node) -> Iterator[Node]:
    """Yields a test's words. The grammar's nesting is of no use, since `-a` has no precedence."""
    for child in node.children:
        yield from operands_of(child) if child.type in _EXPRESSIONS else [child]


def tested(words: list[str], variables: Variables) -> Status:
    for signs, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        depth = 0
        for place, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in signs and place and not depth:
                sides = (words[:place], words[place + 1 :])
                return combined([tested(side, variables) for side in sides], decisive)
    match words:
        case ["!", *rest] if rest:
            return negated(tested(rest, variables))
        case ["(", *rest, ")"]:
            return tested(rest, variables)
        case [word] | ["-n", word]:
            text = _as_compared(word, variables)
            return bool(MARK.sub("", text)) or (text if UNKNOWN in text else False)
        case ["-z", word]:
            return negated(tested([word], variables))
        case ["-f" | "-e" | "-r" | "-s", name] if name in variables.inputs.written:
            return True
        case [left, sign, right]:
            return _compared(_as_compared(left, variables), sign, _as_compared(right, variables))
    return unknown("the:presence of a file") if len(words) == 2 else _OPEN


def matches(text: str, patterns: list[str], variables: Variables) -> Status:
    text = _as_compared(text, variables)
    return "*" in patterns or combined([_compared(text, "==", one) for one in patterns], True)


def negated(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def combined(statuses: list[Status], decisive: bool) -> Status:
    """Gives `or` if True is decisive, and `and` if False is."""
    if any(status is decisive for status in statuses):
        return decisive
    return next((status for status in statuses if isinstance(status, str)), not decisive)


def _as_compared(text: str, variables: Variables) -> str:
    if variables.is_closed and (name := variable_of(text)):
        variables.inputs.defaulted[name] = None
        return ""
    return text


def _compared(left: str, sign: str, right: str) -> Status:
    if found := MARK.search(left + right):
        return found[0]
    if sign in ("=", "==", "!="):
        return (left == right or fnmatch.fnmatchcase(left, right)) != (sign == "!=")
    first, second = count(left), count(right)
    if sign in _ORDERS and first is not None and second is not None:
        return _ORDERS[sign](first, second)
    # Only a pattern that cannot take long: a choice of words, or one class.
    if sign == "=~" and re.fullmatch(r"\^?(?:\(?[\w|.-]+\)?|\[[\w-]+\][+*]?)\$?", right):
        try:
            return bool(re.search(right, left[:1000]))
        except re.error:
            return _OPEN
    return _OPEN
