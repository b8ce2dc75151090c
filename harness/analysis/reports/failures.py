"""What went wrong and what is only a note, in words, for a run and for a log alike."""

import json
import re
from collections.abc import Iterator, Sequence

from harness.core.kinds import Kind
from harness.core.recording.secrets import MASK
from harness.core.text import duration, printable, shorten
from harness.core.verdict import Failure, Outcome, Verdict

_WIDTH = 200
_OTHERS_SHOWN = 4
_SOURCE_PLACE = re.compile(r"^.*?(?=NCCL WARN )|^/\S+:\d+: |^(?:\w+\.)+(?=\w+Error)")
_SITE_PACKAGES = re.compile(r'(?<=File ")[^"]*/(?:site|dist)-packages/')

_WORD, _HEX, _NUMBER = r"\w+", "[0-9a-f-]+", r"\d+"
# What differs between two runs with the same failure, each with the pattern that replaces it.
# None keeps a number that says which failure it is.
_PARTS = (
    (re.escape(MASK), r"\S+"),  # the log itself has the secret there
    (r"\b(?:rank ?|engine|driver|launcher|node|code:? -?|Errno |error |signal )\d+", None),
    (r"(?:(?<=/psm_)|(?<=/sem\.mp-)|(?<=/nccl-)|(?<=/torch_))\w+", _WORD),
    (r"(?<=/vllm-harness-)\d+-\w+", r"\d+-\w+"),
    (r"(?<=/tmp)\w{8}\b", _WORD),
    (r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", _HEX),
    (r"(?<=\b0x)[0-9a-f]+", _HEX),
    (r"(?<![A-Za-z0-9])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,}(?![A-Za-z0-9])", _HEX),
    (r"(?<![A-Za-z0-9])\d{8,}(?![A-Za-z0-9])", _HEX),  # an id can happen to have no letter
    (r"(?:(?<![A-Za-z0-9])|(?<=pid)|(?<=api-server))(?!0x)\d+", _NUMBER),
)
_VARYING = re.compile("|".join(f"({found})" for found, _ in _PARTS))
# Whether a leaked file's owner was seen is a matter of timing.
_SIZE_AND_OWNER = re.compile(r"(?<= was left behind) \(\d+ bytes?\).*")

_RULES_SHOWN = 4
_LONGEST_PATTERN = 300


def summary(failure: Failure) -> str:
    """Says in one line what failed, where and when."""
    text, comma = str(failure.kind), "," if failure.phase else ""
    if failure.container:
        text += f" in {failure.container}"
    if failure.role:
        text += f" in {server_of(failure)}"
    if failure.rank is not None:
        text += f" on rank {failure.rank}" + (f" ({failure.position})" if failure.position else "")
        if others := [rank for rank in failure.ranks if rank != failure.rank]:
            text += f", then on {ranks(others)}{comma}"
    elif failure.ranks:
        text += f" on {ranks(failure.ranks)}"
        if failure.process:
            text += f" and on an unnamed one{comma}"
    elif failure.process and failure.line and not failure.process.endswith("unprefixed"):
        text += f", reported by {failure.process}{comma}"
    if failure.phase:
        text += " while serving" if failure.phase == "serving" else f" during {failure.phase}"
    message = shorten(" ".join(failure.message.split()), 400)
    return f"{text}: {message}" + (f" (in {failure.function})" if failure.function else "")


def server_of(failure: Failure) -> str:
    role, replica = failure.role, failure.replica
    return f"the {role}" if replica is None else f"{role} replica {replica}"


def brief(failure: Failure) -> str:
    """Returns a failure's message and place, for a list of consequences or notes."""
    where = [place(failure.line, failure.file)] if failure.line else []
    where += [failure.container] if failure.container else []
    where += [server_of(failure)] if failure.role else []
    where += [ranks(failure.ranks)] if failure.ranks else []
    where += [f"{failure.count} times"] if failure.count > max(1, len(failure.ranks)) else []
    message = shorten(_SOURCE_PLACE.sub("", " ".join(failure.message.split())), 140)
    return f"{message} ({', '.join(where)})" if where else message


def deciding_lines(failure: Failure) -> list[tuple[int, str]]:
    lines = (*failure.chain, *failure.excerpt)
    return [(number, shorten(_SITE_PACKAGES.sub("…/", text), _WIDTH)) for number, text in lines]


def evidence(verdict: Verdict) -> Iterator[str]:
    """Yields the root cause's lines, and then the other failures, consequences and silences."""
    if cause := verdict.root_cause:
        if cause.file:
            yield row("file", cause.file)
        yield from (f"{number:>6} | {text}" for number, text in deciding_lines(cause))
        if cause.rule_reason:
            yield row("rule", f"{cause.rule}: {cause.rule_reason}")
    if verdict.cause_is_missing:
        yield row("cause", "not in this log, which holds only what followed from it")
    if verdict.silent_ranks:
        yield row("silent", f"{ranks(verdict.silent_ranks)}, while others reported trouble")
    yield from listed("also", [_with_file(failure) for failure in verdict.other_failures])
    yield from listed("knock-on", [brief(failure) for failure in verdict.consequences])
    for gap in verdict.gaps:
        step = f" (last step: {gap.step})" if gap.step else ""
        yield row(
            "gap", f"{duration(gap.seconds)} of silence after {place(gap.line, gap.file)}{step}"
        )


def _with_file(failure: Failure) -> str:
    return summary(failure) + (f" ({place(failure.line, failure.file)})" if failure.file else "")


def listed(label: str, texts: Sequence[str]) -> Iterator[str]:
    yield from (row(label, text) for text in texts[:_OTHERS_SHOWN])
    if (more := len(texts) - _OTHERS_SHOWN) > 0:
        yield row(label, f"{more} more in the JSON verdict")


def place(line: int | None, file: str | None) -> str:
    return f"line {line}" + (f" of {file}" if file else "")


def ranks(numbers: Sequence[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"ranks {numbers[0]} to {numbers[-1]}"
    noun = "ranks" if len(numbers) > 1 else "rank"
    return f"{noun} {shorten(', '.join(map(str, numbers)), _WIDTH)}"


def row(label: str, text: str) -> str:
    return f"{label and label + ':':<9} {text}"


def pattern_for(text: str) -> str:
    """Returns a regular expression for one error, in this run and the next.

    It matches the whole text, with any numbers, ids, random names and secrets.
    """
    text, has_more = _SIZE_AND_OWNER.subn("", text)
    parts, position = [], 0
    for found in _VARYING.finditer(text):
        replacement = _PARTS[(found.lastindex or 1) - 1][1]
        parts += [_escaped(text[position : found.start()]), replacement or _escaped(found[0])]
        position = found.end()
    return f"^{''.join(parts)}{_escaped(text[position:])}{'' if has_more else '$'}"


def _escaped(text: str) -> str:
    """Escapes like `re.escape`, but leaves spaces and hyphens readable."""
    return re.sub(r"[\\.^$*+?()[\]{}|]", r"\\\g<0>", text)


def notes(verdict: Verdict) -> Iterator[str]:
    return listed("note", [_label(note) + brief(note) for note in verdict.notes])


def excusing_rules(verdict: Verdict) -> Iterator[str]:
    """Yields rules that would excuse the ERROR lines that no rule knows.

    The TOML is not indented, so that it can be pasted as it is.
    """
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


def describe_log(verdict: Verdict) -> str:
    """Returns the full report on log files."""
    lines = [f"{verdict.outcome.upper()}: {_headline(verdict)}"]
    lines += (f"  {line}" for line in _details(verdict))
    lines += excusing_rules(verdict)
    return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def _headline(verdict: Verdict) -> str:
    if verdict.root_cause:
        return summary(verdict.root_cause)
    return verdict.reason or "vLLM came up, and the log shows no failure"


def _details(verdict: Verdict) -> Iterator[str]:
    yield from evidence(verdict)
    if verdict.root_cause and verdict.reason:
        yield row("input", verdict.reason)
    cause = verdict.root_cause
    is_open = verdict.cause_is_missing and cause is not None and cause.phase == "startup"
    if (is_open or verdict.outcome is Outcome.UNKNOWN) and (step := verdict.last_step):
        yield row("reached", f"{step.step}, at {place(step.line, step.file)}")
    yield from notes(verdict)
    if verdict.vllm_version:
        yield row("vLLM", verdict.vllm_version)
    yield from (row("next", step) for step in verdict.next_steps)
