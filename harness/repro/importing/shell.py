"""Shell commands and variables among other text, read as a shell would, but never run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from harness.analysis.log_files.wrappers import log_starts_at
from harness.repro.importing.launch import UNKNOWN
from harness.run.environment import is_forwarded

_EXPANSION = re.compile(
    r"""\\(?P<escaped>["\\$`\n])|\$(?P<name>\w+)|\$\([^)]*\)|`[^`]*`|\$[@*]"""
    r"""|\$\{(?P<braced>\w+)(?:\[[@*]\]|:?[-=](?P<default>[^}]*))?\}|\$\{[^}]*\}"""
)
_LONGEST_VALUE = 20_000


_PIECE = re.compile(
    r"""(?P<joined>\\[ \t]*\n)|(?P<space>[^\S\n]+)|(?P<output>\$\([^)]*\)|`[^`\n]*`)"""
    r"""|(?P<array>(?<==)\((?:[^()'"]|'[^']*'|"(?:[^"\\]|\\.)*+")*+\))"""
    r"""|(?P<redirection>(?:(?<=\s)\d|&)?[<>]+&?\ ?[^\s;|&]*)|(?P<end>[\n;|&()])"""
    r"""|'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*+)"|\\(?P<escaped>.)"""
    r"""|(?P<bare>(?:\$\{[^}\n]*\}|\$(?!\()|[^\s'"\\;|&()<>`$])++)""",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL | re.ASCII)
_WHOLE_ARRAY = re.compile(r'"\$\{(\w+)\[@\]\}"')
# Which branch is taken is not known, so neither is what it sets.
_BRANCH_BEGINS = re.compile(r"^\s*(?:(?:if|for|while)\b.*; *(?:then|do)\b|then$|do$|case .* in$)")
_BRANCH_ENDS = re.compile(r"(?:^|;)\s*(?:fi|done|esac)\s*$")
_IN_A_BRANCH = re.compile(r"(?:^\s*|(?:then|else|do|export|[;)]|&&|\|\|) +)([A-Za-z_]\w*)\+?=")
_AFTER_A_TEST = re.compile(r"\] *(?:&&|\|\|)")
_PROMPT = re.compile(r"\s*(?:\([\w.-]+\) )?(?:\S{0,200}@[^$#\n]{1,200}[$#] |[$%>+\u276f] |!)?\s*")
_OF_INTEREST = re.compile(
    r"vllm\s+(?:serve|bench)\s|vllm\.entrypoints\S*\s|(?:docker|podman)\s+run\s"
    r"|^(?:export |unset |[A-Za-z_]\w*\+?=)"
    r"|(?:data_parallel\w*|benchmark_serving|api_server)\.py |^(?:command: +)?--[a-z]"
)
_INLINE_CODE = re.compile(r"(?<!`)(`+)([^`\n]+)\1")
_NEXT_FLAG = re.compile(r"[^\S\n]*--?[A-Za-z]")
_TYPESET = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"})
_LONGEST_COMMAND = 100_000


class Variables:
    """The variables that a text's shell code sets. This process's own are never among them."""

    def __init__(self) -> None:
        self.values: dict[str, list[str]] = {}  # several words for an array
        self._exported: dict[str, None] = {}
        self._in_block: list[str] = []

    def begin_block(self) -> None:
        self._in_block = []

    def assign(self, name: str, words: list[str]) -> None:
        self.values[name] = (
            words if sum(map(len, words)) + len(words) < _LONGEST_VALUE else [UNKNOWN]
        )
        if is_forwarded(name):  # in a report, it is as good as exported
            self._in_block.append(name)

    def export(self, names: list[str]) -> None:
        self._exported |= dict.fromkeys(names)

    @property
    def exported(self) -> dict[str, str]:
        names = (name for name in (*self._exported, *self._in_block) if name in self.values)
        return {name: " ".join(self.values[name]) for name in names}

    def expand(self, text: str) -> str:
        return _EXPANSION.sub(self._value, text)

    def _value(self, found: re.Match[str]) -> str:
        if found["escaped"]:
            return found["escaped"].strip("\n")
        default = found["default"]
        default = UNKNOWN if default is None or "$" in default else default
        return " ".join(self.values.get(found["name"] or found["braced"] or "", [default]))


@dataclass(frozen=True)
class ShellCommand:
    """One command of a text, split into words and with its variables expanded."""

    line: int
    words: list[str]
    own_env: dict[str, str]  # written before it
    exported: dict[str, str]


class Shell:
    """Finds the shell commands in a text and tracks their variables. It runs nothing."""

    def __init__(self) -> None:
        self.variables = Variables()
        self.unreadable: list[int] = []  # lines
        self._depth = 0  # of branches and loops

    def commands(self, text: str) -> Iterator[ShellCommand]:
        start, read_to = 0, 0
        for number, line in enumerate(text.split("\n"), 1):
            begin, start = start, start + len(line) + 1
            # vLLM's own messages suggest commands too.
            if begin < read_to or log_starts_at(line) is not None:
                continue
            if line.lstrip().startswith("```") and line.count("`") < 6:
                self.variables.begin_block()
                self._depth = 0
            self._depth += bool(_BRANCH_BEGINS.match(line))
            prompt = found.end() if (found := _PROMPT.match(line)) else 0
            if spans := _inline_commands(line):
                for span in spans:
                    yield from self._run(self._split(span, 0, number)[0], number)
            elif _OF_INTEREST.search(line[prompt:]) and not line[prompt:].startswith("#"):
                commands, read_to = self._split(text, begin + prompt, number)
                yield from self._run(commands, number)
            for name in (
                _IN_A_BRANCH.findall(line) if self._depth or _AFTER_A_TEST.search(line) else ()
            ):
                self.variables.assign(name, [UNKNOWN])
            self._depth -= bool(self._depth and _BRANCH_ENDS.search(line))

    def _split(self, text: str, start: int, line: int) -> tuple[list[list[str]], int]:
        """Returns one line's commands, their words still quoted, and the offset where it ends."""
        rest, place = text[start : start + _LONGEST_COMMAND] + "\n", 0
        if re.match(r"[^'\"]*[\u201c\u2018]", rest):  # an editor has curled its quotes
            rest = rest.translate(_TYPESET)
        commands: list[list[str]] = [[""]]
        while piece := _PIECE.match(rest, place):
            place, words = piece.end(), commands[-1]
            if piece["bare"] and piece["bare"].startswith("#") and not words[-1]:
                place = rest.index("\n", place)
            # People leave the backslashes out when they lay a command out for reading.
            elif piece["end"] == "\n" and not _NEXT_FLAG.match(rest, place):
                return commands, start + place
            elif piece["end"] and piece["end"] != "\n":
                commands.append([""])
            elif piece["joined"] and not _NEXT_FLAG.match(rest, place):
                continue
            elif piece.lastgroup in ("joined", "space", "redirection", "end"):
                if words[-1]:
                    words.append("")
            else:
                words[-1] += piece[0]
        if place >= len(rest) < _LONGEST_COMMAND:
            return commands, start + place
        self.unreadable.append(line)
        return [], start

    def _run(self, commands: list[list[str]], line: int) -> Iterator[ShellCommand]:
        """Applies assignments, `export` and `unset`, and yields the other commands."""
        variables = self.variables
        for quoted in ([*filter(None, command)] for command in commands):
            keyword = quoted.pop(0) if quoted[:1] in (["export"], ["unset"]) else None
            own = {}
            while quoted and (found := _ASSIGNMENT.fullmatch(quoted[0])):
                own[found[1]] = self._assigned(*found.groups())
                del quoted[0]
            if keyword == "unset":
                variables.values = {k: v for k, v in variables.values.items() if k not in quoted}
            elif keyword or not quoted:
                for name, words in own.items():
                    variables.assign(name, words)
                variables.export([*own, *quoted] if keyword else [])
            else:
                words = [word for one in quoted for word in self._expanded(one)]
                env = {name: " ".join(value) for name, value in own.items()}
                yield ShellCommand(line, words, env, variables.exported)

    def _assigned(self, name: str, plus: str, quoted: str) -> list[str]:
        before = self.variables.values.get(name, []) if plus else []
        if not quoted.startswith("("):
            return [" ".join(before) + " ".join(self._expanded(quoted))]
        rows = (self._split(row, 0, 0)[0] for row in quoted[1:-1].split("\n"))
        items = (item for row in rows for command in row or [[UNKNOWN]] for item in command)
        return before + [word for item in items for word in self._expanded(item)]

    def _expanded(self, quoted: str) -> list[str]:
        if found := _WHOLE_ARRAY.fullmatch(quoted):
            return self.variables.values.get(found[1], [UNKNOWN])
        words = [""]
        for piece in _PIECE.finditer(quoted):
            if piece["bare"]:
                first, *more = re.split(r"[ \t\n]+", self.variables.expand(piece["bare"]))
                words[-1:] = [words[-1] + first, *more]
            elif piece["double"] is not None or piece["output"]:
                words[-1] += self.variables.expand(piece["output"] or piece["double"])
            else:
                words[-1] += piece["single"] or piece["escaped"] or ""
        if not any(words) and quoted.startswith(("'", '"')):
            return [""]
        return [word for word in words if word]


def _inline_commands(line: str) -> list[str]:
    """Returns the commands in a sentence's code spans.

    Flags in other spans may belong to the command or may be a workaround, so `$@` marks it as
    incomplete.
    """
    if re.match(r"\s*(?:[A-Za-z_]\w*=|docker run -)", line):  # its backticks are a value's own
        return []
    spans = [span[2] for span in _INLINE_CODE.finditer(line)]
    commands = [span for span in spans if _OF_INTEREST.search(span)]
    if any(span.startswith("-") for span in spans):
        return [f"{span} $@" if "vllm" in span else span for span in commands]
    return commands


def assignment_in(word: str) -> dict[str, str]:
    return {found[1]: found[3]} if (found := _ASSIGNMENT.fullmatch(word)) else {}
