"""Which errors in a pasted log are failures. With no exit codes, what follows them must tell."""

import re
from collections.abc import Sequence

from harness.judge.problem import Problem
from harness.kinds import OF_A_FAULT, Kind
from harness.logs.findings import Finding, Form
from harness.logs.roster import Process
from harness.logs.rules import RuleRole
from harness.logs.timeline import Life, Stage, Timeline
from harness.logs.tracebacks import LONGEST_LINE
from harness.text import duration, shorten

LONGEST_PREFILL = 30.0  # seconds in which a healthy engine may report no token
_STARTING = (Stage.UNSEEN, Stage.STARTUP)
_OF_A_PEER = (Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.HANG)  # whose partner has failed
_OF_THE_SERVERS_DEATH = ("killed", "bad-exit", "crash-exit")  # a restart does not undo it
_BAD_EXIT = re.compile(r"exit code: (?!0|-15|None)")


def triage(
    findings: Sequence[Finding], timeline: Timeline, is_strict: bool = False
) -> tuple[list[Problem], list[Problem]]:
    """The problems, and the remarks that fail nothing by themselves."""
    problems: list[Problem] = []
    remarks: list[Problem] = []
    broken: set[Life] = set()  # a stop that follows a failure was not asked for
    past = (_habit(f) for f in findings if _is_anothers(f, timeline) and _is_minor(f, timeline))
    # Ray drops the lines that another actor has just printed, so either half may be missing.
    habits = {pair for n, at in filter(None, past) for pair in ((n, at), (n, ""), ("", at))}
    habits.discard(("", ""))
    errors_500 = [f for f in findings if f.matched.startswith('" 500 ')]
    for finding in findings:
        # A trainer's log can end on an error of its own that it has got past before.
        is_habit = _is_anothers(finding, timeline) and _habit(finding) in habits
        is_minor = _is_minor(finding, timeline) and not _was_no_refusal(finding, errors_500)
        if is_habit or is_minor or _belongs_to_stop(finding, broken):
            is_plain = finding.is_plain_error and not _is_anothers(finding, timeline)
            problem = (Problem.of_plain_error if is_plain else Problem.of)(finding)
            (problems if is_plain and is_strict else remarks).append(problem)
            continue
        problem = Problem.of(finding)
        problem.is_fatal = finding.role is not RuleRole.SYMPTOM
        if finding.moment.stage in _STARTING and _went_on(finding, timeline):
            problem.is_fatal = finding.ends_process
        elif not _is_a_wait(problem):  # vLLM does not stop itself over one
            broken.add(finding.moment.life)
        problem.is_second_hand |= finding.form is Form.BARE
        problem.is_consequence |= finding.form is Form.CUT_OFF
        problems.append(problem)
    _trust_first_relay(problems)
    return _in_order(_with_abandoned_hang(problems, timeline)), remarks


def _was_no_refusal(finding: Finding, errors_500: Sequence[Finding]) -> bool:
    """A bad request gets a 4xx. The access log's line comes right before or after the traceback."""
    if finding.rule is None or finding.rule.name != "bad-request":
        return False
    return any(
        answer.line - finding.line == 1 or finding.moment.order - answer.moment.order in (1, 2)
        for answer in errors_500
    )


def _habit(finding: Finding) -> tuple[str, str] | None:
    """The class and the place of an exception that was caught, and that no rule knows."""
    if finding.rule or finding.ends_process or finding.is_handled or finding.form is Form.PLAIN:
        return None
    name = "" if finding.form is Form.CUT_OFF else finding.message.partition(":")[0]
    return name, "".join(finding.frames[-1:])


def _is_a_wait(problem: Problem) -> bool:
    rule = problem.rule
    return rule is not None and rule.role is RuleRole.SYMPTOM and rule.kind is Kind.HANG


def _with_abandoned_hang(problems: list[Problem], timeline: Timeline) -> list[Problem]:
    """If vLLM stood still until somebody stopped it, what went wrong in the stop comes second."""
    life = timeline.life
    moments = ((p, p.finding.moment) for p in problems if p.finding)
    before = [p for p, at in moments if at.life is life and at.stage is not Stage.STOPPING]
    if timeline.stage is not Stage.STOPPING or any(p.is_fatal for p in before):
        return problems
    if wait := next(filter(_is_a_wait, before), None):
        wait.is_consequence = False
    elif life.was_interrupted and (silence := life.given_up):
        after = silence.after
        message = f"it was interrupted after {duration(round(silence.seconds))} without progress"
        excerpt = [(after.number, shorten(after.text, LONGEST_LINE))]
        process = Process(after.node, 0, is_unsigned=True)
        return [*problems, Problem(Kind.HANG, after.time, message, process, after.number, excerpt)]
    return problems


def _trust_first_relay(problems: Sequence[Problem]) -> None:
    """An engine's word for its worker's error beats the errors of peers that then miss it."""
    causes = [problem for problem in problems if not problem.is_consequence]
    own = [problem for problem in causes if not problem.is_second_hand]
    first = causes[0].finding if causes else None
    is_telling = first and first.is_relayed and first.is_fatal and first.kind not in _OF_A_PEER
    if is_telling and own and all(problem.kind in _OF_A_PEER for problem in own):
        causes[0].is_second_hand = False


def _in_order(problems: Sequence[Problem]) -> list[Problem]:
    """Stamps have whole seconds. Within one, a rank's error comes before what others make of it."""
    failed = {(p.time, _engine(p)) for p in problems if p.is_on_a_rank and not p.is_consequence}

    def key(problem: Problem) -> tuple[float, bool]:
        is_stamped = bool(problem.finding and problem.finding.is_logged)
        engine = _engine(problem)
        # Under DP, an engine's error is its own unless one of its own ranks has failed.
        is_own = engine is not None and not failed & {(problem.time, e) for e in (engine, None)}
        is_first = problem.is_on_a_rank or problem.is_consequence or is_own
        return problem.time, is_stamped and not is_first

    return sorted(problems, key=key)


def _engine(problem: Problem) -> int | None:
    names = (process.name for process in problem.process.lineage()) if problem.process else ()
    return next((name.dp for name in names if name and name.dp is not None), None)


def _is_minor(finding: Finding, timeline: Timeline) -> bool:
    order, stage, life = finding.moment
    if finding.is_excused or finding.kind in (Kind.FORCED_KILL, Kind.LOGGED_ERROR):
        return True
    if finding.rule and finding.rule.name == "no-tokens":
        return not _is_stuck(finding, timeline)
    if finding.role is RuleRole.SYMPTOM:
        # Compilation makes the others wait for minutes, so a slow start proves no hang.
        is_slow_start = finding.kind is Kind.HANG and stage is Stage.STARTUP
        is_slow_start &= not life.was_interrupted  # whoever watched it gave up
        # A headless node loses its head in a normal stop too.
        return is_slow_start or timeline.is_headless or life.last_progress > order
    if finding.is_fatal or (finding.rule and finding.rule.is_own):
        return False
    if finding.is_handled or (finding.is_ignored and finding.kind not in OF_A_FAULT):
        return True
    if finding.is_uncaught and finding.passes_through_vllm:
        return False
    if _is_anothers(finding, timeline):
        return timeline.last_progress > order
    # Triton catches its compiler's abort, and a lost connection can be a client's.
    is_compilers = finding.form is Form.LINE and finding.kind is Kind.COMPILE_ERROR
    is_cut_out = finding.form is Form.CUT_OFF and not finding.frames  # by whoever pasted the log
    is_slight = finding.is_plain_error or finding.is_consequence or is_compilers or is_cut_out
    return is_slight and not finding.is_broken_collective and _went_on(finding, timeline)


def _went_on(finding: Finding, timeline: Timeline) -> bool:
    # vLLM logs what it cannot import before it prints its banner.
    order, _, life = finding.moment
    is_own_life = finding.passes_through_vllm and not finding.is_logged
    is_own_life |= finding.rule is not None and finding.rule.name in _OF_THE_SERVERS_DEATH
    return (life if is_own_life else timeline).last_progress > order


def _is_anothers(finding: Finding, timeline: Timeline) -> bool:
    """Of a trainer's own Ray actor, of another container, or of what ran before vLLM."""
    process = finding.process
    if finding.passes_through_vllm or process.name or process.torch_rank is not None:
        return False
    if not timeline.first_word or finding.moment.order < timeline.first_word:
        return not finding.is_logged
    if process.pid:
        return not process.uses_vllms_logger
    return not timeline.is_vllms(process.node)


def _is_stuck(finding: Finding, timeline: Timeline) -> bool:
    """Other engines' tokens excuse nothing. Answers without any tokens leave it open."""
    order, _, life = finding.moment
    return any(
        stall.order <= order
        and timeline.latest - stall.line.time >= LONGEST_PREFILL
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
