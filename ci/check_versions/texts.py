"""The texts that a module can print, with a stand-in for each value that is filled in."""

import ast
import re
from collections.abc import Iterator, Mapping

HOLE = "\0"
WITH_TEXT = (
    *(ast.Constant, ast.JoinedStr, ast.BinOp),
    *(ast.Raise, ast.List, ast.keyword, ast.FunctionDef),
)
_FIELD = re.compile(r"%(?:\((\w+)\))?[-#0 +]*\d*(?:\.\d+)?([sdrif%])|\{\w*(?::[^{}]*?(f)?)?\}")
# Of Python's logging, as the harness's prefixes have to read them.
_RECORD = {"levelname": "INFO", "asctime": "01-01 00:00:00", "message": "said"}
_DECIMAL = "1.0"


def text_of(node: ast.AST, known: Mapping[str, str] | None = None) -> str | None:
    """Returns the text of a string expression, with HOLE for each value that is not `known`."""
    match node:
        case ast.FormattedValue(ast.Name(name)) if known and name in known:
            return known[name]
        case ast.Constant(value=str(text)):
            return _FIELD.sub(_stand_in, text) if "%" in text or "{" in text else text
        case ast.FormattedValue(format_spec=spec):
            return _DECIMAL if spec and (text_of(spec) or "").endswith("f") else HOLE
        case ast.JoinedStr(values=parts):
            return "".join(text_of(part, known) or "" for part in parts)
        case ast.BinOp(op=ast.Add(), left=left, right=right):
            first, second = text_of(left), text_of(right)
            return (first or HOLE) + (second or HOLE) if first or second else None
    return None


def texts_in(node: ast.AST) -> Iterator[str]:
    """Yields the texts that one node can print.

    An exception reads as in a traceback, a list of parts as one line, a progress bar's title as a
    full bar, and a function's parameter as its default.
    """
    match node:
        case ast.Raise(exc=ast.Call(func=ast.Name(id=kind), args=[message, *_])):
            yield f"{kind}: {text_of(message) or HOLE}"
        case ast.List(elts=[ast.Constant(value=str()), _, *_] as parts):
            yield ", ".join(text_of(part) or HOLE for part in parts)
        case ast.keyword("desc", title):
            yield f"{text_of(title) or HOLE}: 100%"
        case ast.FunctionDef(args=ast.arguments(args=names, defaults=values)):
            pairs = zip(reversed(names), map(text_of, reversed(values)), strict=False)
            if known := {name.arg: text for name, text in pairs if text}:
                formats = (part for part in ast.walk(node) if isinstance(part, ast.JoinedStr))
                yield from (text_of(part, known) or "" for part in formats)
        case _ if text := text_of(node):
            yield text


def _stand_in(field: re.Match[str]) -> str:
    if field[2] == "%":
        return "%"
    return _DECIMAL if "f" in (field[2], field[3]) else _RECORD.get(field[1], HOLE)
