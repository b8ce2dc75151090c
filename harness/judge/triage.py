"""Which errors in a pasted log are failures. With no exit codes, what follows them must tell."""

import re
from collections.abc import Sequence

from harness.judge.problem import Problem
from harness.kinds import OF_A_FAULT, Kind
from harness.logs.findings import Finding, Form
from harness.logs.rules import RuleRole
from harness.logs.timeline import Life, Stage, Timeline

_LONGEST_PREFILL = 30.0  # seconds in which a healthy engine may report no token
_STARTING = (Stage.UNSEEN, Stage.STARTUP)
_BAD_EXIT = re.compile(r"exit code: (?!0|-15|None)")


def triage(
    findings: Sequence[Finding], timeline: Timeline, is_strict: bool = False
) -> tuple[list[Problem], list[Problem]]:
    """The problems, and the remarks that fail nothing by themselves."""
    problems: list[Problem] = []
    remarks: list[Problem] = []
    broken: set[Life] = set()  # a stop that follows a failure was not asked for
    for finding in findings:
        if _is_minor(finding, timeline) or _belongs_to_stop(finding, broken):
            is_plain = finding.is_plain_error and not _is_anothers(finding, timeline)
            problem = (Problem.of_plain_error if is_plain else Problem.of)(finding)
            (problems if is_plain and is_strict else remarks).append(problem)
            continue
        problem = Problem.of(finding)
        problem.is_fatal = finding.role is not RuleRole.SYMPTOM
        if finding.moment.stage in _STARTING and _went_on(finding, timeline):
            problem.is_fatal = finding.ends_process
        else:
            broken.add(finding.moment.life)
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
    if finding.is_excused or finding.kind in (Kind.FORCED_KILL, Kind.LOGGED_ERROR):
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
    went_on = _went_on(finding, timeline)
    if finding.is_handled:  # a warning that quotes a crash may be all that there is of it
        return went_on or finding.kind is not Kind.NATIVE_CRASH
    if finding.is_ignored and finding.kind not in OF_A_FAULT:
        return True
    if finding.is_uncaught and finding.passes_through_vllm:
        return False
    if _is_anothers(finding, timeline):
        return timeline.last_progress > order
    # Triton catches its compiler's abort, and a lost connection can be a client's.
    is_compilers = finding.form is Form.LINE and finding.kind is Kind.COMPILE_ERROR
    is_cut_out = finding.form is Form.CUT_OFF and not finding.frames  # by whoever pasted the log
    is_slight = finding.is_plain_error or finding.is_consequence or is_compilers or is_cut_out
    return went_on and is_slight


def _went_on(finding: Finding, timeline: Timeline) -> bool:
    # vLLM logs what it cannot import before it prints its banner.
    order, _, life = finding.moment
    is_own_life = finding.passes_through_vllm and not finding.is_logged
    return (life if is_own_life else timeline).last_progress > order


def _is_anothers(finding: Finding, timeline: Timeline) -> bool:
    """Of a trainer's own Ray actor, of another container, or of what ran before vLLM."""
    process = finding.process
    if finding.passes_through_vllm or process.name or process.torch_rank is not None:
        return False
    if finding.moment.stage is Stage.UNSEEN:
        return not finding.is_logged
    if process.pid:
        return not process.uses_vllms_logger
    return not timeline.is_vllms(process.node)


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
        is_torn = finding.form in (Form.CUT_OFF, Form.BARE) and finding.kind not in OF_A_FAULT
        return finding.is_consequence or is_torn
    # A script that has finished lets its engine go without a word.
    is_let_go = finding.rule and finding.rule.name in ("process-gone", "worker-died", "store-lost")
    return (
        stage is Stage.BATCH_DONE
        and bool(is_let_go and finding.form is Form.LINE)
        and not _BAD_EXIT.search(finding.message)
    )
