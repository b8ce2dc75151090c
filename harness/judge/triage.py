"""Which errors in a pasted log are failures. With no exit codes, what follows them must tell."""

import re
from collections.abc import Sequence

from harness.judge.problem import Problem
from harness.kinds import Kind
from harness.logs.findings import Finding, Form
from harness.logs.rules import RuleRole
from harness.logs.timeline import Life, Stage, Timeline

_LONGEST_PREFILL = 30.0  # seconds in which a healthy engine may report no token
_BAD_EXIT = re.compile(r"exit code: (?!0|-15|None)")


def triage(findings: Sequence[Finding], timeline: Timeline) -> tuple[list[Problem], list[Problem]]:
    """The problems, and the remarks that fail nothing by themselves."""
    problems: list[Problem] = []
    remarks: list[Problem] = []
    broken: set[Life] = set()  # a stop that follows a failure was not asked for
    for finding in findings:
        if _is_minor(finding, timeline) or _belongs_to_stop(finding, broken):
            remarks.append(Problem.of(finding))
            continue
        broken.add(finding.moment.life)
        problem = Problem.of(finding)
        problem.is_fatal = finding.role is not RuleRole.SYMPTOM
        problem.is_second_hand |= finding.form is Form.BARE
        problem.is_consequence |= finding.form is Form.CUT_OFF
        problems.append(problem)
    return sorted(problems, key=_ranks_first), remarks


def _ranks_first(problem: Problem) -> tuple[float, bool]:
    """Stamps have whole seconds. Within one, a rank's error comes before what others make of it."""
    is_stamped = bool(problem.finding and problem.finding.is_logged)
    return problem.time, is_stamped and not (problem.is_on_a_rank or problem.is_consequence)


def _is_minor(finding: Finding, timeline: Timeline) -> bool:
    order, stage, life = finding.moment
    if finding.role in (RuleRole.HARMLESS, RuleRole.NOTE) or finding.kind is Kind.FORCED_KILL:
        return True
    if finding.rule and finding.rule.name == "no-tokens":
        return not _is_stuck(finding, timeline)
    if finding.role is RuleRole.SYMPTOM:
        # Compilation makes the others wait for minutes, so a slow start proves no hang.
        is_slow_start = finding.kind is Kind.HANG and stage is Stage.STARTUP
        # A headless node loses its head in a normal stop too.
        return is_slow_start or timeline.is_headless or life.last_progress > order
    if finding.is_fatal or (finding.rule and finding.rule.is_own):
        return False
    if finding.is_handled or finding.is_ignored:
        return True
    is_vllms = finding.passes_through_vllm
    if finding.is_uncaught and is_vllms:
        return False
    # vLLM logs what it cannot import before it prints its banner.
    went_on = (timeline.last_progress if finding.is_logged else life.last_progress) > order
    if not is_vllms:
        return timeline.last_progress > order
    # An error in a request's handling stays a failure, even if other requests succeed.
    return went_on and (stage in (Stage.UNSEEN, Stage.STARTUP) or finding.is_consequence)


def _is_stuck(finding: Finding, timeline: Timeline) -> bool:
    """Other engines' tokens excuse nothing. Answers without any tokens leave it open."""
    order, _, life = finding.moment
    return any(
        stall.order <= order
        and timeline.latest - stall.line.time >= _LONGEST_PREFILL
        and not life.last_tokens < stall.order < life.last_answer
        for stall in life.stalls.values()
    )


def _belongs_to_stop(finding: Finding, broken: set[Life]) -> bool:
    _, stage, life = finding.moment
    if life in broken or finding.kind is Kind.NATIVE_CRASH:
        return False
    if stage is Stage.STOPPING:
        return finding.is_consequence or finding.form in (Form.CUT_OFF, Form.BARE)
    # A script that has finished lets its engine go without a word.
    is_let_go = finding.rule and finding.rule.name in ("process-gone", "worker-died", "store-lost")
    return (
        stage is Stage.BATCH_DONE
        and bool(is_let_go and finding.form is Form.LINE)
        and not _BAD_EXIT.search(finding.message)
    )
