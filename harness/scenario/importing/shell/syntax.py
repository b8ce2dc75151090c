"""Parsing shell code, also as people lay it out for reading."""

import re
from collections.abc import Iterator
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from harness.scenario.importing.unknowns import unknown

_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*+"|(?<![^\s])#[^\n]*"""
_LAID_OUT = re.compile(
    rf"""{_QUOTED}|(?P<ended>\\[ \t]*(?=\n[ \t]*\n))"""
    r"""|(?P<continued>\\[ \t]+(?=\n))|(?P<space>\\ (?!\s*-))|\\.|(?P<odd_space>\xa0)"""
    r"""|\$(?P<name>[A-Za-z_]\w*+|[1-9@*])|`(?P<output>[^`\n]*)`"""
    r"""|(?<![<\w])<(?P<placeholder>[A-Za-z][\w./-]*(?: [\w./-]+){0,5})>(?!>)""",
    re.DOTALL,
)


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(text: str) -> Node:
    return (
        _parser().parse(_LAID_OUT.sub(_as_meant, text).encode(errors="replace") + b"\n").root_node
    )


def _as_meant(found: re.Match[str]) -> str:
    if found["placeholder"]:  # a shell would take <model> for two redirections
        return unknown(f"the:placeholder {found['placeholder']}")
    if found["ended"]:  # a blank line ends a command, which the grammar does not know
        return ""
    # The grammar misreads these three in some places, and reads what they stand for.
    if (command := found["output"]) is not None:
        return f"$( {command})" if command.strip()[:1] not in ("", "#") else "$(:)"
    if found["name"] or found["space"]:
        return f"${{{found['name']}}}" if found["name"] else "' '"
    return "\\" if found["continued"] else " " if found["odd_space"] else found[0]


def text_of(node: Node | None) -> str:
    return node.text.decode(errors="replace") if node and node.text else ""


def between(parent: Node, start: int, end: int) -> str:
    """Returns the text between two byte offsets within a node."""
    inside = (parent.text or b"")[start - parent.start_byte : max(start, end) - parent.start_byte]
    return inside.decode(errors="replace")


def errors_in(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        one = pending.pop()
        if one.is_error or one.is_missing:
            yield one
        elif one.has_error:
            pending += reversed(one.children)
