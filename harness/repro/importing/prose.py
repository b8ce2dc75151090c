"""The shell commands among a report's sentences and logs."""

import re
from collections.abc import Iterator
from itertools import takewhile

from harness.analysis.log_files.wrappers import log_starts_at
from harness.scenario.importing import containers
from harness.scenario.importing.commands import STARTS_VLLM, Commands, bears_on_vllm
from harness.scenario.importing.launch import Gap, ImportedLaunch
from harness.scenario.importing.shell.syntax import parse

_PROMPT = re.compile(r"\s*(?:\([\w.-]+\) )?(?:\S{0,200}@[^$#\n]{1,200}[$#] |[$%>+\u276f] |!)?\s*")
_OF_INTEREST = re.compile(
    rf"{STARTS_VLLM.pattern}|vllm\s+bench\s|\bray start\s|^(?:export |unset |[A-Za-z_]\w*\+?=)"
    r"|(?:data_parallel\w*|benchmark_serving|api_server)\.py |^--[a-z]"
    r"|^(?:srun|cat|source|(?:sudo )?tee) \S"
    r"|^(?:if|for|while) .*; *(?:then|do)\b|^case .* in$|^\w+ ?\(\) ?\{|^\[\[? .*\] *(?:&&|\|\|)"
    r"|(?:apptainer|singularity) (?:exec|run) |\.(?:py|sh) .{0,200}--[a-z]|^kubectl .*<<"
)
_JSON_RECORD = re.compile(r'\{.*"(?:message|log|msg)": ?"')
_OF_A_CONTAINER = re.compile(r"[ -]*(?:env|environment|env_file|envFrom|image):")
_INLINE_CODE = re.compile(r"(?<!`)(`+)([^`\n]+)\1")
_NEXT_FLAG = re.compile(r"[^\S\n]*--?[A-Za-z]")
_TYPESET = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"})
_MOST_LINES, _LONGEST_COMMAND, _MOST_UNREADABLE = 300, 100_000, 20
_MOST_STATEMENTS = 3000


def read_prose(text: str, commands: Commands) -> None:
    around, options = ImportedLaunch(""), containers.batch_options(text)
    containers.take_slurm_options(options, around, commands.inputs)
    around.variables |= containers.job_variables(options, around)
    shell, lines, end = commands.shell(around), text.split("\n"), 0
    variables, as_good_as_exported = shell.variables, list[str]()
    read = 0
    for number, line in enumerate(lines):
        if line.lstrip().startswith("```") and line.count("`") < 6:
            for name in as_good_as_exported:
                variables.exported.pop(name, None)
            as_good_as_exported, shell.gaps = [], []
        if number < end or _is_logged(line):  # vLLM's own messages suggest commands too
            continue
        code = line[found.end() :] if (found := _PROMPT.match(line)) else line
        code = re.sub(r"^command: +(?=--)", "", code)
        is_call = code.partition(" ")[0] in shell.functions
        is_code = is_call or code.endswith("\\") or _OF_INTEREST.search(code)
        if not is_code or code.startswith("#"):
            continue
        passages = _inline_commands(line)
        if not passages and len(commands.unreadable) < _MOST_UNREADABLE:
            passage, length = _statement(code, lines[number + 1 : number + _MOST_LINES])
            passages, end = [passage] if length else [], number + length
            if not length and STARTS_VLLM.search(code):
                gap = Gap(f"a quote at line {number + 1} is never closed", "")
                commands.unreadable.append(gap)
            elif not length:
                commands.unreadable += [Gap(f"line {number + 1}", "it cannot be read")] * (
                    "=" in code
                )
        for passage in passages:
            # In a report, a line that sets one of vLLM's variables means to export it.
            name = re.split(r"\+?=", passage, maxsplit=1)[0]
            if name.isidentifier() and bears_on_vllm(name) and name not in variables.exported:
                as_good_as_exported.append(name)
                variables.exported[name] = None
            commands.end_passage()
            before = len(commands.launches)
            shell.read(passage, number + 1)
            if commands.launches[before:] and _is_within_yaml(lines, number):
                cause = "it is no whole file, so only the command was read; give the file"
                commands.launches[before].gaps.append(Gap("the YAML around the command", cause))
        read += len(passages)
        if read > _MOST_STATEMENTS:  # as in the trace of a shell
            commands.unreadable.insert(0, Gap(f"commands after line {number + 1}", "too many"))
            return


def _is_within_yaml(lines: list[str], number: int) -> bool:
    """Whether a line's code block or paragraph has the variables or the image of a container."""
    sides = (
        reversed(lines[max(0, number - _MOST_LINES) : number]),
        lines[number : number + _MOST_LINES],
    )
    near = (takewhile(lambda line: line.strip()[:3] not in ("", "```"), side) for side in sides)
    return any(_OF_A_CONTAINER.match(line) for side in near for line in side)


def _is_logged(line: str) -> bool:
    return bool(_JSON_RECORD.match(line)) or log_starts_at(line) is not None


def _statement(first: str, rest: list[str]) -> tuple[str, int]:
    """Returns the shortest run of lines that is a whole statement, and their number, or 0."""
    for text, length in _beginnings(first, rest):
        if len(text) > _LONGEST_COMMAND:
            break
        if re.match(r"[^'\"]*[\u201c\u2018]", text):  # an editor has curled its quotes
            text = text.translate(_TYPESET)
        if not parse(text).has_error:
            return text, length
    return "", 0


def _beginnings(text: str, rest: list[str]) -> Iterator[tuple[str, int]]:
    for length, line in enumerate(rest, 1):
        is_continued = text.rstrip(" \t").endswith("\\")
        if is_continued:  # a shell's second prompt, or a quoted block
            line = re.sub(r"^> (?=\s*(?:-|.*\\\s*$))", "", line)
        if line.lstrip().startswith("```") or _is_logged(line):
            yield text.rstrip(" \t\\"), length
            return
        # People leave the backslashes out when they lay a command out for reading, and comment it.
        if _NEXT_FLAG.match(line) and not re.search(r"<<|\(\s*$|^\w+\+?=\(", text):
            text = re.sub(r"(?:\s*\\)?(?:[ \t]+# [^'\"\n]*)?[ \t]*\Z", "", text) + " \\"
        elif not is_continued:
            yield text, length
        elif line.lstrip().startswith("#"):
            continue
        text += "\n" + line
    yield text.rstrip(" \t\\"), len(rest) + 1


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
