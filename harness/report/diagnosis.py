"""The verdict on a pasted log, in words."""

from collections.abc import Iterator

from harness.judge.verdict import Outcome, Verdict
from harness.report.failures import evidence, place, row, summary
from harness.report.notes import excusing_rules, notes
from harness.text import printable


def describe_log(verdict: Verdict) -> str:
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
