"""Why a log without a failure may still not be called healthy."""

from collections.abc import Iterator, Sequence

from harness.dialect.steps import TRAINING
from harness.judge.problem import Problem
from harness.judge.triage import LONGEST_PREFILL
from harness.kinds import Kind
from harness.logs.rules import RuleRole
from harness.logs.timeline import Stage, Timeline
from harness.pasted.lines import LogSet
from harness.record.format import Line
from harness.text import shorten

_ALL_OF_IT = "If the log was cut, give all of it, with stderr."
_IF_STUCK = "If it hangs, take `py-spy dump --native --pid PID` of every rank, and compare them."
_ADD_A_RULE = "If that line is harmless, or a failure, say so in a rule of your own (--rules)."

Doubt = tuple[str, list[str]]  # the reason, and what to do about it


def doubts(timeline: Timeline, logs: LogSet, remarks: Sequence[Problem]) -> Iterator[Doubt]:
    """The weightiest first."""

    def place(line: Line) -> str:
        file = f" of {logs.source_of(line.node).name}" if len(logs.sources) > 1 else ""
        return f"line {line.number}{file}"

    life, unfinished = timeline.life, [_ALL_OF_IT, _IF_STUCK]
    if timeline.last_step is None:
        yield "the log shows neither an error nor a step of vLLM's start or work", [_ALL_OF_IT]
    if timeline.is_headless:
        yield "a headless node does not see whether the server works", ["Add node 0's log."]
    if not (life.has_started or (life.was_let_go and not life.was_interrupted)):
        how = "was stopped" if timeline.stage is Stage.STOPPING else "just stops"
        yield f"the log {how} during startup, with no error", unfinished
    for launch in timeline.unopened.values():
        yield f"the server launched at {place(launch)} never finishes its startup", unfinished
    if life.open_batches:
        is_training = all(step == TRAINING for _, step in life.open_batches)
        work = "its first training step is" if is_training else "its prompts are"
        yield f"the log stops before {work} done, with no error", unfinished
    if timeline.last_error:
        line, words = timeline.last_error
        reason = f"the log ends on an unknown error, at {place(line)}: {shorten(words, 200)}"
        yield reason, [_ALL_OF_IT, _ADD_A_RULE]
    for stall in life.stalls.values():
        # A stream's 200 comes before its tokens, so further answers or time leave it open.
        if stall.unanswered or timeline.latest - stall.line.time >= LONGEST_PREFILL:
            yield f"requests get no token from {place(stall.line)} on", unfinished
    for remark in filter(_keeps_coming_back, remarks):
        yield f"line {remark.line} keeps coming back: {shorten(remark.message, 200)}", unfinished


def _keeps_coming_back(remark: Problem) -> bool:
    """A stream's status is logged before its first token, so a 200 in between proves little."""
    finding = remark.finding
    if finding is None or finding.role is not RuleRole.SYMPTOM or finding.count < 2:
        return False
    order, stage, life = finding.moment
    is_unanswered = finding.kind is Kind.HANG and life.last_tokens < order
    return stage is Stage.SERVING and (is_unanswered or finding.kind is Kind.REQUEST_FAILED)
