"""What went wrong, in words. A run's report and a log's share this."""

import re
from collections.abc import Iterator, Sequence

from harness.judge.verdict import Failure, Verdict
from harness.text import duration, shorten

_WIDTH = 200
_OTHERS_SHOWN = 4
_SOURCE_PLACE = re.compile(r"^.*?(?=NCCL WARN )|^/\S+:\d+: |^(?:\w+\.)+(?=\w+Error)")
_SITE_PACKAGES = re.compile(r'(?<=File ")[^"]*/(?:site|dist)-packages/')


def summary(failure: Failure) -> str:
    """One line: what failed, where and when."""
    text, comma = str(failure.kind), "," if failure.phase else ""
    if failure.container:
        text += f" in {failure.container}"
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


def brief(failure: Failure) -> str:
    where = [place(failure.line, failure.file)] if failure.line else []
    where += [failure.container] if failure.container else []
    where += [ranks(failure.ranks)] if failure.ranks else []
    where += [f"{failure.count} times"] if failure.count > max(1, len(failure.ranks)) else []
    message = shorten(_SOURCE_PLACE.sub("", " ".join(failure.message.split())), 140)
    return f"{message} ({', '.join(where)})" if where else message


def deciding_lines(failure: Failure) -> list[tuple[int, str]]:
    lines = (*failure.chain, *failure.excerpt)
    return [(number, shorten(_SITE_PACKAGES.sub("…/", text), _WIDTH)) for number, text in lines]


def evidence(verdict: Verdict) -> Iterator[str]:
    """The deciding lines, and all that is folded beside them."""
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
