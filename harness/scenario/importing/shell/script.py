"""Following a script from statement to statement. Where a branch is open, both sides are read."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath

from tree_sitter import Node

from harness.core.errors import UsageError
from harness.scenario.importing.inputs import CHANGED, Inputs
from harness.scenario.importing.launch import Gap, count
from harness.scenario.importing.shell import conditions
from harness.scenario.importing.shell.conditions import Status
from harness.scenario.importing.shell.syntax import errors_in, parse, text_of
from harness.scenario.importing.shell.variables import ARGUMENTS, Values, Variables
from harness.scenario.importing.shell.words import Words
from harness.scenario.importing.unknowns import MARK, UNKNOWN, in_words, shown, unknown, variable_of

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
# In `a && b`, any other command is taken to succeed.
_PROBES = ("grep", "command", "which", "type", "hash", "pgrep", "curl", "nc", "nvidia-smi", "ls")
_SETS_UP_A_SHELL = re.compile(
    r"(?:^|/)(?:activate|(?:conda|mamba|setup-env)\.sh|\.?(?:bash[._]?)?(?:rc|profile)|bashrc)$"
    r"|/profile\.d/|/init/(?:ba)?sh$"
)
_PRINTS_A_SHELLS_SET_UP = re.compile(r"conda|mamba|pyenv|pixi|spack|brew|lmod|module|ssh-agent")
# These write the file that they name last.
_WRITES = re.compile(
    r"(?:sudo )?(?:cp|mv|ln|tee|install|(?:sed|yq|perl)(?= (?:.* )?-(?:-?\w?i)))\b"
)
_MOST_ROUNDS, _MOST_CALLS = 128, 12


@dataclass(frozen=True)
class ShellCommand:
    """One command of a script, split into words and with its variables expanded."""

    line: int
    words: list[str]
    own_env: dict[str, str]  # written before it
    exported: dict[str, str]
    condition: str  # the mark of an open branch around it
    names: list[str]  # its function, the comment before it and its log file
    stdin: str | None
    folder: str  # where `cd` has led, or else ""


class _Jump(Exception):
    """`break`, `continue`, `return` or `exit`. The arguments are that word and a status."""


class Shell:
    """Reads a script, and hands each command that is none of the shell's own to `on_command`."""

    def __init__(
        self,
        inputs: Inputs,
        on_command: Callable[[ShellCommand], None],
        given: Mapping[str, str],
        *,
        is_closed: bool = False,
        read_file: Callable[[str], str | None] | None = None,
    ) -> None:
        self.variables = Variables(inputs, given, is_closed)
        self.functions: dict[str, Node] = {}
        self.gaps: list[Gap] = []  # in what has been read so far
        self.reads_every_branch = False  # for a script that starts nothing with its defaults
        self._inputs, self._on_command = inputs, on_command
        self._read_file = read_file or inputs.text_of
        self._words = Words(self.variables, self._output_of)
        self._line, self._is_nested, self._remark = 1, False, ""
        self._errors: list[Node] = []
        self._conditions: list[str] = []
        self._jumps: list[tuple[str, Values, str]] = []  # taken on one side of an open branch
        self._calls: list[tuple[str, Values]] = []  # each with the values that `local` hides
        self._output: list[str] | None = None
        self._printing_within = 0  # of the open branches, how many lie around that output
        self._in_test = self._exports_all = False

    def read(self, text: str, first_line: int = 1) -> None:
        root, self._line = parse(text), first_line
        self._errors = [*errors_in(root)]
        try:
            with suppress(_Jump):
                self._run(root)
        except RecursionError:
            raise UsageError("the text's shell code is nested too deeply") from None
        self._note_errors(root.end_byte)

    def call(self, name: str, arguments: list[str]) -> Status:
        """Reads a function's body."""
        if len(self._calls) >= _MOST_CALLS:
            return unknown(f"cmd:{name}")
        values, jumps = self.variables.values, len(self._jumps)
        self._calls.append((name, {ARGUMENTS: values.get(ARGUMENTS, [unknown(ARGUMENTS)])}))
        had_arguments, values[ARGUMENTS] = ARGUMENTS in values, arguments
        try:
            status = self._until("return", partial(self._run, self.functions[name]))
            return self._land(jumps, "return") or status
        finally:
            for hidden, words in self._calls.pop()[1].items():
                self.variables.values[hidden] = words
                if words == [unknown(hidden)] and not (hidden == ARGUMENTS and had_arguments):
                    del self.variables.values[hidden]

    def _note_errors(self, before: int) -> None:
        while self._errors and self._errors[0].start_byte <= before and not self._is_nested:
            line = self._line + self._errors.pop(0).start_point.row
            self.gaps.append(Gap(f"line {line}", "it cannot be read as a shell's code"))

    def _run_text(self, text: str, name: str) -> Status:
        """Reads more code in this shell, as `eval` and `source` do."""
        root, was_nested = parse(text), self._is_nested
        if root.has_error or len(self._calls) >= _MOST_CALLS:
            self.gaps.append(Gap(name, "it cannot be read as a shell's code"))
        if len(self._calls) >= _MOST_CALLS:
            return True
        self._is_nested = True
        self._calls.append(("", {}))
        try:
            return self._run(root)
        finally:
            self._is_nested = was_nested
            self._calls.pop()

    def _run_all(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if node.type == "comment":
                self._remark = text_of(node)
            elif node.is_named:
                status = self._run(node)
        return status

    def _run(self, node: Node, redirections: Sequence[Node] = ()) -> Status:
        self._inputs.step()
        parts, field = node.named_children, node.child_by_field_name
        match node.type:
            case "command":
                return self._command(node, redirections)
            case "redirected_statement":
                return self._redirected(node, redirections)
            case "variable_assignment":
                self._assign(node)
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                for name in map(self._words.text, parts):
                    self.variables.values[name] = []
            case "function_definition" if body := field("body"):
                self.functions[text_of(field("name"))] = body
            case "test_command":
                return self._test(node)
            case "compound_statement" if text_of(node).startswith("(("):
                return _truth(self._words.number(node))
            case "negated_command":
                return conditions.negated(self._run_all(parts))
            case "list" if len(parts) > 1:
                return self._list(node, redirections)
            case "pipeline":
                output, self._output = self._output, None
                for part in parts:
                    status = self._run(part, redirections if part == parts[-1] else ())
                self._output = output
                self._print(unknown(f"cmd:{text_of(node).partition(' ')[0]}"))
                return status
            case "subshell":
                return self._in_subshell(parts)
            case "if_statement":
                clauses = [one for one in parts if one.type in ("elif_clause", "else_clause")]
                return self._if([node, *clauses])
            case "case_statement":
                items = [one for one in parts if one.type == "case_item"]
                return self._case(self._words.text(field("value")), items)
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self._loop(node)
            case _:
                return self._run_all(parts)
        return True

    def _assign(self, node: Node, hides: bool = False) -> str:
        target, value = node.child_by_field_name("name"), node.child_by_field_name("value")
        name, variables = text_of(target), self.variables
        if target and target.type == "subscript":
            index = self._words.text(target.child_by_field_name("index"))
            name = f"{text_of(target.child_by_field_name('name'))}[{index}]"
        was_used, is_appended = name in variables.used, any(c.type == "+=" for c in node.children)
        before = variables.values.get(name, []) if is_appended else []
        if value and value.type == "array":
            items = [one for one in value.named_children if one.type != "comment"]
            words = [*before, *self._words.fields(value, items)]
            for entry in filter(None, (re.fullmatch(r"(\[[^]]+\])=(.*)", w, re.S) for w in words)):
                variables.set(name + entry[1], [entry[2]])
        else:
            words = ["".join(before[:1]) + self._words.text(value), *before[1:]]
        if hides:
            self._hide(name)
        variables.set(name, words)
        if not was_used:  # as in A=${A:-1}
            variables.used.discard(name)
        if self._exports_all:
            variables.exported[name] = None
        return name

    def _hide(self, name: str) -> None:
        if self._calls:
            self._calls[-1][1].setdefault(name, self.variables.values.get(name, [unknown(name)]))

    def _declare(self, node: Node) -> None:
        keyword, variables = node.children[0].type, self.variables
        options = "".join(t for t in map(text_of, node.named_children) if t.startswith("-"))
        is_local = keyword in ("local", "declare") and bool(self._calls) and "g" not in options
        names = []
        for part in node.named_children:
            if part.type == "variable_assignment":
                names.append(self._assign(part, is_local))
                continue
            words = self._words.fields(node, [part]) if part.type != "comment" else []
            for word in words:
                if found := ASSIGNMENT.fullmatch(word):
                    variables.set(word := found[1], [found[2]])
                elif word in (":=", "?=", "+=", "=") and names:  # as in a Makefile
                    self.gaps.append(Gap(names[-1], "it cannot be read as a shell's code"))
                elif UNKNOWN in word and keyword == "export":
                    self.gaps.append(Gap(f"export {shown(word)}", "its variables are not known"))
                elif is_local or ("a" in options.lower() and word not in variables.values):
                    self._hide(word)
                    variables.set(word, [])
                names.append(word)
        if keyword == "export" and "n" in options:
            variables.exported = {name: None for name in variables.exported if name not in names}
        elif keyword == "export" or "x" in options:
            variables.exported |= dict.fromkeys(filter(str.isidentifier, names))

    def _test(self, node: Node) -> Status:
        if text_of(node).startswith("(("):
            return _truth(self._words.number(node.named_children[0]))
        operands = [*conditions.operands_of(node)][1:-1]
        words = [text_of(one) if one.type == "regex" else self._words.text(one) for one in operands]
        return conditions.tested(words, self.variables)

    def _condition(self, nodes: Sequence[Node]) -> Status:
        was_in_test, self._in_test = self._in_test, True
        try:
            return self._run_all(nodes)
        finally:
            self._in_test = was_in_test

    def _list(self, node: Node, redirections: Sequence[Node]) -> Status:
        first, *_, second = (one for one in node.named_children if one.type != "comment")
        is_or = any(one.type == "||" for one in node.children)
        left = self._run(first)
        if left is is_or:
            return left
        goes_on = conditions.negated(left) if is_or else left
        return self._branch(goes_on, partial(self._run, second, redirections), lambda: is_or)

    def _if(self, clauses: list[Node]) -> Status:
        if not clauses:
            return True
        parts = [one for one in clauses[0].children if one not in clauses]
        if clauses[0].type == "else_clause":
            return self._run_all(parts)
        then = next((place for place, one in enumerate(parts) if one.type == "then"), len(parts))
        taken, other = partial(self._run_all, parts[then:]), partial(self._if, clauses[1:])
        return self._branch(self._condition(parts[:then]), taken, other)

    def _case(self, text: str, items: list[Node]) -> Status:
        if not items:
            return True
        labels = items[0].children_by_field_name("value")
        status = conditions.matches(text, [*map(self._words.text, labels)], self.variables)
        body = partial(self._run_all, [one for one in items[0].children if one not in labels])
        return self._branch(status, body, partial(self._case, text, items[1:]))

    def _branch(self, status: Status, *sides: Callable[[], Status]) -> Status:
        """Reads the first side if the status is true, the second if it is false, or else both."""
        if isinstance(status, bool) and not self.reads_every_branch:
            return sides[not status]()
        cause = status if isinstance(status, str) else unknown("the:script's options")
        before, outcomes, statuses, jump = self.variables.values, [], [], _Jump()
        for side in sides:
            self.variables.values = dict(before)
            self._conditions.append(cause)
            try:
                statuses.append(side())
                outcomes.append(self.variables.values)
            except _Jump as taken:
                jump = taken
                self._jumps.append((taken.args[0], self.variables.values, cause))
            finally:
                self._conditions.pop()
        if not outcomes:
            raise jump
        if isinstance(status, bool) and len(outcomes) == 2:
            outcomes = [outcomes[not status]]
        self.variables.join(outcomes, cause)
        return statuses[0] if len({*statuses}) == 1 else cause

    def _until(self, word: str, read: Callable[[], Status]) -> Status:
        try:
            return read()
        except _Jump as jump:
            if jump.args[0] != word:
                raise
            status: Status = jump.args[1]
            return status

    def _land(self, since: int, word: str) -> str:
        """Joins the open branches that jumped here, and returns the cause of one if any did."""
        landing = [jump for jump in self._jumps[since:] if jump[0] == word]
        self._jumps[since:] = [jump for jump in self._jumps[since:] if jump[0] != word]
        for _, values, cause in landing:
            self.variables.join([self.variables.values, values], cause)
        return landing[0][2] if landing else ""

    def _loop(self, node: Node) -> None:
        field, jumps = node.children_by_field_name, len(self._jumps)
        items = self._words.fields(node, field("value"))
        if node.type == "for_statement" and not any(one.type == "in" for one in node.children):
            items = self.variables.get(ARGUMENTS) or []
        items = [item for item in items if variable_of(item) != ARGUMENTS]
        for start in field("initializer"):
            self._words.number(start)

        def goes_on() -> Status:
            if node.type == "c_style_for_statement":
                return _truth(self._words.number(next(iter(field("condition")), None)))
            if node.type == "while_statement":
                status = self._condition(field("condition"))
                return conditions.negated(status) if text_of(node).startswith("until") else status
            if not items:
                return False
            self.variables.set(text_of(field("variable")[0]), [item := items.pop(0)])
            return found[0] if (found := MARK.fullmatch(item)) else True

        def once() -> Status:
            self._until("continue", partial(self._run_all, field("body")))
            self._land(jumps, "continue")
            for update in field("update"):
                self._words.number(update)
            return True

        def rounds() -> Status:
            for _ in range(_MOST_ROUNDS):
                before, status = dict(self.variables.values), goes_on()
                if status is not True:
                    return status is False or self._branch(status, once, lambda: True)
                once()
                may_have_left = any(word == "break" for word, *_ in self._jumps[jumps:])
                if not items and (may_have_left or before == self.variables.values):
                    return True
            return self._branch(unknown("the:end of a long loop"), once, lambda: True)

        self._until("break", rounds)
        self._land(jumps, "break")

    def _in_subshell(self, nodes: Sequence[Node]) -> Status:
        variables = self.variables
        values, exported = dict(variables.values), dict(variables.exported)
        try:
            return self._until("exit", partial(self._run_all, nodes))
        finally:
            variables.values, variables.exported = values, exported

    def _output_of(self, node: Node) -> str:
        outer, self._output = (self._output, self._printing_within), []
        self._printing_within = len(self._conditions)
        try:
            if node.child_by_field_name("redirect"):  # $(<file)
                return unknown("the:text of a file")
            self._in_subshell(node.named_children)
            return "".join(self._output).rstrip("\n")
        finally:
            self._output, self._printing_within = outer

    def _print(self, text: str) -> None:
        if self._output is not None:
            is_certain = len(self._conditions) <= self._printing_within
            self._output.append(text if is_certain else unknown("the:output of a branch"))

    def _redirected(self, node: Node, outer: Sequence[Node]) -> Status:
        own = [one for one in node.named_children if one.type.endswith("_redirect")]
        # The grammar puts the rest of a here-document's first line within the document.
        inner = [part for one in own for part in one.named_children]
        own += [one for one in inner if one.type == "file_redirect"]
        body = node.child_by_field_name("body")
        status = self._run(body, [*own, *outer]) if body else True
        for rest in inner:
            if rest.type in ("pipeline", "command", "list"):
                status = self._run(rest, [one for one in own if one.type == "heredoc_redirect"])
        return status

    def _command(self, node: Node, redirections: Sequence[Node]) -> Status:
        redirections = [*node.children_by_field_name("redirect"), *redirections]
        own = [one for one in node.children if one.type == "variable_assignment"]
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        used = set(self.variables.used)
        words, stdin, target = self._words.fields(node, parts), None, ""
        for one in redirections:
            after = one.children_by_field_name("destination")  # a file, and then more arguments
            words += self._words.fields(one, after[1:])
            if after and (sign := re.match(r"[1&]?>(>?)(?!&)", text_of(one))):
                target = sign[1] + self._words.text(after[0])
            stdin = self._input_of(one) or stdin
        self._note_errors(max(one.end_byte for one in (node, *redirections)))
        if words[:1] in (["echo"], ["printf"]):
            self.variables.used = used
        outer = dict(self.variables.values)
        env = {name: self.variables.text(name) for name in map(self._assign, own)}
        try:
            if not words:
                return True
            if (status := self._built_in(words, stdin, target, env)) is not None:
                return status
        finally:
            for name in env if words else ():
                self.variables.values.pop(name, None)
                self.variables.values |= {name: outer[name]} if name in outer else {}
        names = [*(name for name, _ in self._calls), self._remark, target]
        line = self._line + (0 if self._is_nested else node.start_point.row)
        condition = "".join(self._conditions[-1:])
        exported = self.variables.environment
        self._on_command(
            ShellCommand(line, words, env, exported, condition, names, stdin, self._folder)
        )
        self._note_writes(words, target)
        result = unknown(f"cmd:{PurePath(words[0]).name}")
        self._print(result)
        if words[0] == "exec" and words[1:] and not self.reads_every_branch:
            raise _Jump("exit", True)
        return result if self._in_test or words[0] in _PROBES else True

    def _note_writes(self, words: list[str], target: str) -> None:
        """Marks the files that a program writes, so that no stale text is read in their place."""
        is_same_file = len({PurePath(word).name for word in words[-2:]}) == 1  # only moved
        files = [
            target,
            words[-1] if _WRITES.match(" ".join(words[:20])) and not is_same_file else "",
        ]
        for file in filter(None, files):
            self._write(CHANGED, file)

    @property
    def _folder(self) -> str:
        folder = "".join(self.variables.values.get("PWD", ())).replace(unknown("PWD"), ".")
        return "" if UNKNOWN in folder else folder

    def _change_folder(self, path: str) -> None:
        """A folder that is not known is taken for the script's own."""
        values, start = self.variables.values, unknown("PWD")
        path = path.replace(unknown("cmd:dirname"), start).replace(unknown("HOME"), "~")
        if path.startswith("-") or UNKNOWN in path.removeprefix(start):
            values.pop("PWD", None)
        elif path.startswith((start, "~")):
            values["PWD"] = [path]
        else:
            values["PWD"] = [os.path.join("".join(values.get("PWD", start)), path)[:5000]]

    def _input_of(self, redirection: Node) -> str | None:
        parts = {one.type: one for one in redirection.children}
        if redirection.type == "herestring_redirect":
            return self._words.text(redirection.named_children[-1])
        if not (body := parts.get("heredoc_body")):
            return None
        is_quoted = re.search(r"""['"\\]""", text_of(parts.get("heredoc_start")))
        indent = " " * body.start_point.column  # which the grammar leaves out of the first line
        return indent + (text_of(body) if is_quoted else self._words.here_document(body))

    def _built_in(
        self, words: list[str], stdin: str | None, target: str, env: dict[str, str]
    ) -> Status | None:
        """Follows a function or one of the shell's own commands. Returns None for any other."""
        variables = self.variables
        match words:
            case [name, *arguments] if name in self.functions:
                added = [one for one in env if one not in variables.exported]
                variables.exported |= dict.fromkeys(added)
                try:
                    return self.call(name, arguments)
                finally:
                    variables.exported = {k: None for k in variables.exported if k not in added}
            case ["true" | "false" | ":" as name, *_]:
                return name != "false"
            case ["test", *rest] | ["[", *rest, "]"]:
                return conditions.tested(rest, variables)
            case ["exit", code] if code != "0" and not (
                self._conditions or self._output is not None
            ):
                return False  # a check of the arguments, which the real run must have passed
            case ["exit", *_] if self.reads_every_branch and not self._conditions:
                pass
            case ["break" | "continue" | "return" | "exit" as name, *code]:
                raise _Jump(name, code in ([], ["0"]))
            case ["shift", *rest] if (given := variables.get(ARGUMENTS)) is not None:
                if not any(variable_of(one) == ARGUMENTS for one in given[:1]):
                    variables.set(ARGUMENTS, given[count("".join(rest) or 1) :])
            case ["set", "--", *rest]:
                variables.set(ARGUMENTS, rest)
            case ["set", *options]:
                for option in options:
                    if re.fullmatch(r"[-+][a-z]*a[a-z]*|allexport", option):
                        self._exports_all = not (option[0] == "+" or "+o" in options)
            case ["getopts", *_]:
                self._inputs.defaulted[ARGUMENTS] = None
                return bool(variables.get(ARGUMENTS)) and unknown("cmd:getopts")
            case ["cd" | "pushd", *_, path]:
                self._change_folder(path)
            case ["cd" | "popd"]:
                self._change_folder("-")
            case ["pwd"] if "PWD" in variables.values:
                self._print(variables.text("PWD"))
            case ["eval", code] if MARK.fullmatch(code):
                if not _PRINTS_A_SHELLS_SET_UP.search(code):
                    cause = f"it may set variables, and the text does not give {in_words(code)}"
                    self.gaps.append(Gap("eval", cause, marks=code))
            case ["eval", *rest]:
                added = [one for one in env if one not in variables.exported]
                variables.exported |= dict.fromkeys(added)
                return self._run_text(" ".join(rest), "eval")
            case ["source" | ".", name, *_]:
                self._source(name)
            case ["read" | "mapfile" | "readarray" as name, *rest]:
                self._read(name, rest, stdin, env.get("IFS", " \t\n"))
                return unknown(f"cmd:{name}") if self._in_test else True
            case ["printf", "-v", name, form, *values]:
                variables.set(name, [_formatted(form, values)])
            case ["printf", form, *values]:
                self._write(_formatted(form, values), target)
            case ["cat"] | ["tee", _] | ["sudo", "tee", _] if stdin is not None:
                self._write(stdin, target if words == ["cat"] else words[-1])
            case ["echo", *rest]:
                self._remark = " ".join(rest)
                self._write(" ".join(w for w in rest if w not in ("-n", "-e")) + "\n", target)
            case ["basename", path] if UNKNOWN not in path:
                self._print(PurePath(path).name)
            case ["seq", *ends] if 0 < len(ends) < 3 and all(count(e) is not None for e in ends):
                numbers = range(int(["1", *ends][-2]), int(ends[-1]) + 1)[: _MOST_ROUNDS + 1]
                self._print(" ".join(map(str, numbers)))
            case _:
                return None
        return True

    def _write(self, text: str, target: str) -> None:
        """Keeps what goes to a file. A `>` before its name appends."""
        if not target:
            self._print(text)
            return
        name = os.path.join(self._folder, target.removeprefix(">"))
        is_open = self._conditions and self._inputs.written.get(name, text) != text
        self._inputs.write(name, CHANGED if is_open else text, appends=target.startswith(">"))

    def _source(self, name: str) -> None:
        if _SETS_UP_A_SHELL.search(name):
            return
        if (text := self._read_file(os.path.join(self._folder, name))) is not None:
            self._until("return", partial(self._run_text, text, name))
        else:
            cause = f"it may set variables; {self._inputs.advice(name)}"
            self.gaps.append(Gap(shown(PurePath(name).name), cause))

    def _read(self, command: str, words: list[str], stdin: str | None, separators: str) -> None:
        names = [word for word in words if word.isidentifier()]
        is_array = any(re.fullmatch(r"-\w*a", word) for word in words)
        if command == "read" and is_array and names and stdin is not None and separators:
            parts = re.split(f"[{re.escape(separators)}]", stdin.partition("\n")[0])
            self.variables.set(names[-1], [*filter(None, parts)])
            return
        for name in names:
            self.variables.set(name, [unknown(f"{name}+")])


def _formatted(form: str, values: list[str]) -> str:
    """Gives printf's output for %s and %d. The format is used again while values are left."""
    places = len(re.findall("%[sd]", form))
    if re.search(r"%[^sd]|\\[^n]", form) or len(form) * len(values) > 100_000:
        return unknown("cmd:printf")
    rounds, rest = max(1, -(-len(values) // places)) if places else 1, iter(values)
    return re.sub("%[sd]", lambda _: next(rest, ""), form.replace("\\n", "\n") * rounds)


def _truth(number: int | str) -> Status:
    return number if isinstance(number, str) else number != 0
