"""From the syntax of a shell's words to their values: quotes, expansions and arithmetic."""

import fnmatch
import operator
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tree_sitter import Node

from harness.scenario.importing.shell.syntax import between, text_of
from harness.scenario.importing.shell.variables import ARGUMENTS, Variables
from harness.scenario.importing.unknowns import MARK, UNKNOWN, unknown, variable_of

_BARE = re.compile(r"\\\n(?=-)|\\\n|\\(.)|(\s+)|[^\\\s]+|\\", re.DOTALL | re.ASCII)
_IN_QUOTES = re.compile(r'\\\n|\\(["\\$`])')
_IN_HERE_DOCUMENT = re.compile(r"\\\n|\\([\\$`])")
_SUBSTITUTIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_LONGEST_RANGE, _LONGEST_TRIMMED = 1024, 2000
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "%": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    "**": lambda a, b: int(a ** min(b, 64)),
    "<<": lambda a, b: a << min(b, 64),
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
    ",": lambda _, b: b,
}


class _Piece(NamedTuple):
    """A part of a word. Without `text`, it ends the word."""

    text: str | None
    is_split: bool = False  # at its white space, as the value of an unquoted variable is


_BREAK = _Piece(None)


class Words:
    """Expands words. A number or a text that depends on something unknown has its mark."""

    def __init__(self, variables: Variables, output_of: Callable[[Node], str]) -> None:
        self._variables, self._output_of = variables, output_of

    def fields(self, parent: Node, nodes: Sequence[Node]) -> list[str]:
        """Returns the words of nodes that follow each other in `parent`."""
        words: list[str | None] = [None]
        for piece in self._of_neighbours(parent, nodes):
            parts = re.split(r"[ \t\n]+", piece.text or "") if piece.is_split else [piece.text]
            for place, part in enumerate(parts):
                if place or part is None:
                    words.append(None)
                if part or (part is not None and not piece.is_split):
                    words[-1] = (words[-1] or "") + part
        return [word for word in words if word is not None]

    def text(self, node: Node | None) -> str:
        """Returns a word that is not split, as in an assignment."""
        return _joined(self._pieces(node)) if node else ""

    def here_document(self, body: Node) -> str:
        return _joined(self._quoted(body, body.start_byte, body.end_byte, _IN_HERE_DOCUMENT))

    def _of_neighbours(self, parent: Node, nodes: Sequence[Node]) -> Iterator[_Piece]:
        end = None
        for node in nodes:
            if end is not None and end < node.start_byte:
                gap = between(parent, end, node.start_byte)
                # Anything else between two words is a redirection or a comment.
                is_plain = not gap.replace("\\", "").strip()
                yield from _bare(gap + text_of(node)[:1], gap) if is_plain else [_BREAK]
            yield from self._pieces(node)
            end = node.end_byte

    def _pieces(self, node: Node) -> Iterator[_Piece]:
        self._variables.inputs.step()
        text = text_of(node)
        if node.type in (*_SUBSTITUTIONS, "string", "raw_string"):  # it may own the space before it
            yield from _bare(text[: len(text) - len(text.lstrip())])
            text = text.lstrip()
        match node.type:
            case "raw_string":
                yield _Piece(text[1:-1])
            case "ansi_c_string":
                yield _Piece(re.sub(r"\\(.)", lambda one: _escaped(one[1]), text[2:-1]))
            case "string":
                start = node.end_byte - len(text.encode()) + 1
                pieces = [*self._quoted(node, start, node.end_byte - 1, _IN_QUOTES)]
                yield from pieces or ([] if re.search(r"[@*]", text) else [_Piece("")])
            case kind if kind in _SUBSTITUTIONS:
                yield from self._substituted(node, is_quoted=False)
            case "brace_expression" if found := re.fullmatch(r"\{(\d{1,9})\.\.(\d{1,9})\}", text):
                numbers = range(int(found[1]), int(found[2]) + 1)[:_LONGEST_RANGE]
                yield _Piece(" ".join(map(str, numbers)), is_split=True)
            case "process_substitution":
                yield _Piece(unknown("the:output of a command"))
            case _ if node.child_count:
                yield from self._of_neighbours(node, node.children)
            case _:
                yield from _bare(text)

    def _quoted(
        self, node: Node, start: int, end: int, escapes: re.Pattern[str]
    ) -> Iterator[_Piece]:
        for child in [*(one for one in node.children if one.type in _SUBSTITUTIONS), None]:
            stop = child.end_byte - len((child.text or b"").lstrip()) if child else end
            if literal := between(node, start, stop):
                yield _Piece(escapes.sub(lambda one: one[1] or "", literal))
            if child:
                yield from self._substituted(child, is_quoted=True)
                start = child.end_byte

    def _substituted(self, node: Node, is_quoted: bool) -> Iterator[_Piece]:
        if node.type == "command_substitution":
            result: Sequence[str | _Piece] = [self._output_of(node)]
        elif node.type == "arithmetic_expansion":
            result = [str(self.number(node))]
        else:
            result = self._parameter(node)
        is_one_word = bool(re.match(r"\s*\$(?:\*|\{(?:\*|\w+\[\*))", text_of(node)))
        for place, item in enumerate(result):
            if isinstance(item, _Piece):
                yield _Piece(_joined([item])) if is_quoted else item
                continue
            if place:
                yield _Piece(" ") if is_one_word and is_quoted else _BREAK
            yield _Piece(item, is_split=not is_quoted)

    def _parameter(self, node: Node) -> list[str] | list[_Piece]:
        inner = node.children[1:] if node.type == "simple_expansion" else node.children[1:-1]
        prefix = text_of(inner.pop(0)) if len(inner) > 1 and not inner[0].is_named else ""
        if not inner:
            return [unknown("")]
        name, words = self._looked_up(inner[0])
        if prefix == "!" and words and inner[0].type != "subscript":
            name, words = words[0], self._variables.get(words[0])
        elif prefix:
            return [_length(prefix, name, words, is_array=inner[0].type == "subscript")]
        sign, rest = text_of(inner[1]) if inner[1:] else "", inner[2:]
        if sign.lstrip(":") in ("-", "=", "+"):
            return self._with_default(node, name, words, sign, rest)
        if words is None:
            return [unknown(name)]
        if not sign or sign.endswith("?"):
            return words or ([] if _is_list(inner[0]) else [""])
        if marked := [word for word in words if UNKNOWN in word and not _is_list(inner[0])]:
            return [_first_mark(marked[0])]
        return self._changed(words, sign, rest, _is_list(inner[0]))

    def _looked_up(self, node: Node) -> tuple[str, list[str] | None]:
        name = text_of(node.child_by_field_name("name") or node).replace("*", ARGUMENTS)
        if name == "#":  # a script that takes options is read with its defaults
            if (arguments := self._variables.get(ARGUMENTS)) is None:
                self._variables.inputs.defaulted[ARGUMENTS] = None
            return name, [str(sum(variable_of(one) != ARGUMENTS for one in arguments or ()))]
        words = self._variables.get(name)
        if _is_list(node):
            return name, words
        if node.type != "subscript":
            return name, words and words[:1]
        index = node.child_by_field_name("index")
        if (entry := self._variables.get(f"{name}[{self.text(index)}]")) is not None:
            return name, entry
        place = self.number(index)
        if words is None or isinstance(place, str) or any(UNKNOWN in one for one in words):
            return name, [unknown(f"{name}+")]
        return name, words[place:][:1]

    def _with_default(
        self, node: Node, name: str, words: list[str] | None, sign: str, rest: list[Node]
    ) -> list[str] | list[_Piece]:
        variables, text = self._variables, "".join(words or ())
        if words is None or variable_of(text):
            variables.inputs.defaulted[variable_of(text) or name] = None
            words, text = None, ""
        is_set = bool(text if sign.startswith(":") else words)
        if sign.endswith("+") and MARK.fullmatch(text):  # which may be empty
            return [text]
        if is_set != sign.endswith("+"):
            return words or [] if is_set else []
        pieces = [*self._of_neighbours(node, rest)]
        if sign.endswith("="):
            variables.set(name, [_joined(pieces)])
        return pieces or [""]

    def _changed(self, words: list[str], sign: str, rest: list[Node], is_list: bool) -> list[str]:
        operands = [one for one in rest if one.is_named]
        if sign == ":":
            numbers = [self.number(one) for one in operands]
            if numbers and all(isinstance(one, int) and one >= 0 for one in numbers):
                start, length = (*map(int, numbers), None)[:2]
                start = (start or 0) - (is_list and words == self._variables.get(ARGUMENTS))
                return words[max(0, start) :][:length] if is_list else [words[0][start:][:length]]
        elif sign in (",,", "^^"):
            return [word.lower() if sign == ",," else word.upper() for word in words]
        elif sign == "@" and [*map(text_of, rest)] == ["Q"]:
            return [*map(shlex.quote, words)]
        elif operands and not any({"$", "'", '"'} & {*text_of(one)} for one in operands[:1]):
            pattern = text_of(operands[0])
            if sign in ("#", "##", "%", "%%") and all(len(w) < _LONGEST_TRIMMED for w in words):
                return [_trimmed(word, sign, pattern) for word in words]
            if sign in ("/", "//") and not {*"*?["} & {*pattern}:
                old, new = re.sub(r"\\(.)", r"\1", pattern), "".join(map(self.text, operands[1:]))
                if len(new) < _LONGEST_TRIMMED:
                    return [word.replace(old, new, -1 if sign == "//" else 1) for word in words]
        return [unknown("the:result of an expansion")]

    def number(self, node: Node | None) -> int | str:
        """Evaluates arithmetic, and applies its assignments."""
        self._variables.inputs.step()
        failed = unknown("the:result of a calculation")
        if node is None or node.has_error:
            return failed
        operands = node.named_children
        sign = next((one.type for one in node.children if not one.is_named), "")
        match node.type:
            case "arithmetic_expansion" | "parenthesized_expression" | "compound_statement":
                return [failed, *map(self.number, operands)][-1]
            case "variable_assignment":
                return self._assigned(operands[0], self.number(operands[-1]))
            case "ternary_expression":
                test = self.number(operands[0])
                return test if isinstance(test, str) else self.number(operands[1 if test else 2])
            case "unary_expression" | "postfix_expression":
                if isinstance(value := self.number(operands[-1]), str):
                    return value
                if sign in ("++", "--"):
                    changed = self._assigned(operands[-1], value + (1 if sign == "++" else -1))
                    return value if node.type == "postfix_expression" else changed
                return {"-": -value, "+": value, "!": int(not value), "~": ~value}.get(sign, failed)
            case "binary_expression" if sign == "=":
                return self._assigned(operands[0], self.number(operands[-1]))
            case "binary_expression":
                is_assignment = sign not in _OPERATORS and sign[:-1] in _OPERATORS
                left, right = self.number(operands[0]), self.number(operands[-1])
                result = _calculated(sign[:-1] if is_assignment else sign, left, right, failed)
                return self._assigned(operands[0], result) if is_assignment else result
            case "subscript":
                text = "".join(self._looked_up(node)[1] or [failed])
            case _:
                text = self.text(node).strip()
        text = self._variables.text(text).strip() if text.isidentifier() else text
        if re.fullmatch(r"-?(?:0|[1-9][0-9]{0,18})?", text) and text != "-":
            return int(text or 0)
        return _first_mark(text) if UNKNOWN in text else failed

    def _assigned(self, target: Node, value: int | str) -> int | str:
        self._variables.set(text_of(target), [str(value)])
        return value


def _calculated(sign: str, left: int | str, right: int | str, failed: str) -> int | str:
    if isinstance(left, str) or isinstance(right, str):
        # No default can stand in for it, as one could for the variable itself.
        return _first_mark(left if isinstance(left, str) else str(right))
    try:
        result = int(_OPERATORS[sign](left, right))
    except (KeyError, ZeroDivisionError, ValueError):
        return failed
    return result if abs(result) < 1 << 63 else failed


def _first_mark(text: str) -> str:
    """Returns a mark for what was derived from a text's first one."""
    found = MARK.search(text)
    return unknown(f"{found['name'].partition('+')[0]}+" if found else "")


def _length(prefix: str, name: str, words: list[str] | None, is_array: bool) -> str:
    if words is None or any(UNKNOWN in word for word in words):
        return unknown(f"{name}+")
    if prefix == "!":
        return " ".join(map(str, range(len(words))))
    return str(len(words) if is_array or name == ARGUMENTS else len("".join(words)))


def _is_list(node: Node) -> bool:
    return text_of(node.child_by_field_name("index") or node) in ("@", "*")


def _trimmed(word: str, sign: str, pattern: str) -> str:
    cuts = range(len(word) + 1)
    for cut in reversed(cuts) if sign in ("##", "%") else cuts:
        gone, kept = (word[:cut], word[cut:]) if "#" in sign else (word[cut:], word[:cut])
        if fnmatch.fnmatchcase(gone, pattern):
            return kept
    return word


def _bare(text: str, part: str | None = None) -> Iterator[_Piece]:
    """Unquotes text outside of quotes, or only its first `part`."""
    for found in _BARE.finditer(text):
        if part is not None and found.start() >= len(part):
            return
        # People leave out the space before a backslash that only a flag follows.
        if found[2] or (found[0] == "\\\n" and text.startswith("-", found.end())):
            yield _BREAK
        elif found[0] != "\\\n":
            yield _Piece(found[1] or found[0])


def _escaped(letter: str) -> str:
    return {"n": "\n", "t": "\t", "r": "\r"}.get(letter, letter)


def _joined(pieces: Iterator[_Piece] | Sequence[_Piece]) -> str:
    return "".join(" " if piece.text is None else piece.text for piece in pieces)
