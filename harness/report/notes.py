"""What failed nothing, and the rules that would excuse the ERROR lines that no rule knows."""

import json
from collections.abc import Iterator

from harness.judge.verdict import Failure, Verdict
from harness.kinds import Kind
from harness.record.secrets import MASK
from harness.report.failures import brief, listed, row
from harness.report.patterns import pattern_for

_RULES_SHOWN = 4
_LONGEST_PATTERN = 300


def notes(verdict: Verdict) -> Iterator[str]:
    return listed("note", [_label(note) + brief(note) for note in verdict.notes])


def excusing_rules(verdict: Verdict) -> Iterator[str]:
    """Lines that end a report. The TOML is not indented, so that it can be pasted as it is."""
    # Beside a crash, an ERROR line is evidence, and nobody wants to excuse it.
    if (
        any(cause.kind is not Kind.LOGGED_ERROR for cause in verdict.causes)
        and not verdict.expected
    ):
        return
    errors = [e for e in (*verdict.causes, *verdict.notes) if e.kind is Kind.LOGGED_ERROR]
    if errors:
        yield "  " + row(
            "rule", "if such an ERROR line is harmless, say so in the file of --rules:"
        )
    for error in errors[:_RULES_SHOWN]:
        yield from _rule_for(error)


def _label(note: Failure) -> str:
    return "ERROR, which fails under --strict: " if note.kind is Kind.LOGGED_ERROR else ""


def _rule_for(error: Failure) -> Iterator[str]:
    # The line itself: a message can be put together from several.
    line = error.excerpt[0][1]
    pattern = pattern_for(line)
    if len(line) > _LONGEST_PATTERN:
        is_in_a_mask = MASK in line[_LONGEST_PATTERN - len(MASK) + 1 :][: 2 * len(MASK) - 2]
        start = line[:_LONGEST_PATTERN]
        line = start.rpartition(" ")[0] or (start.rpartition("[")[0] if is_in_a_mask else start)
        pattern = pattern_for(line).removesuffix("$")
    yield "[[rule]]"
    yield f'name = "error-{error.signature[-8:]}"'
    yield 'role = "harmless"'
    yield f"pattern = {_toml(pattern)}"
    yield 'reason = "vLLM goes on after it."'
    yield f"examples = [{_toml(line)}]"


def _toml(text: str) -> str:
    if text.isprintable():
        return json.dumps(text, ensure_ascii=False) if "'" in text else f"'{text}'"
    return '"' + "".join(c if c.isalnum() else f"\\U{ord(c):08x}" for c in text) + '"'
