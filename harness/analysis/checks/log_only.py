"""The verdict on log files alone. It passes only on evidence that vLLM came up and stayed well."""

import re
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from pathlib import PurePath

from harness.analysis.checks.causes import independent_causes, mark_consequences
from harness.analysis.checks.conclusion import conclude
from harness.analysis.checks.problem import Problem
from harness.analysis.log_files.lines import LogSet, Splitter
from harness.analysis.log_files.roster import LogOnlyRoster
from harness.analysis.log_files.source import Source
from harness.analysis.logs.detector import Detector
from harness.analysis.logs.findings import Finding, FindingForm
from harness.analysis.logs.roster import Process
from harness.analysis.logs.rules import RuleBook, RuleRole
from harness.analysis.logs.timeline import ServerStart, Stage, Timeline
from harness.analysis.logs.tracebacks import LONGEST_LINE
from harness.core.compat import markers
from harness.core.compat.steps import TRAINING
from harness.core.kinds import OF_A_FAULT, Kind, Phase
from harness.core.recording.format import Line
from harness.core.text import duration, shorten
from harness.core.verdict import Check, LastStep, Outcome, Status, Verdict

LONGEST_PREFILL = 30.0  # seconds in which a healthy engine may report no token
_STARTING = (Stage.UNSEEN, Stage.STARTUP)
_OF_A_PEER = (Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.HANG)  # whose partner has failed
_OF_THE_SERVERS_DEATH = ("killed", "bad-exit", "crash-exit")  # a restart does not undo it
_BAD_EXIT = re.compile(r"exit code: (?!0|-15|None)")

_ALL_OF_IT = "If the log was cut, give all of it, with stderr."
_IF_STUCK = "If it hangs, take `py-spy dump --native --pid PID` of every rank, and compare them."
_ADD_A_RULE = "If that line is harmless, or a failure, say so in a rule of your own (--rules)."

Doubt = tuple[str, list[str]]  # the reason, and what to do about it

# Worth an answer even where the excerpt never says that it is vLLM's.
_OF_GPUS = {
    *(Kind.ILLEGAL_MEMORY_ACCESS, Kind.DEVICE_ASSERT, Kind.CUDA_ERROR, Kind.GPU_OOM),
    *(Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.DEVICE_OVERLAP, Kind.GPU_HARDWARE),
    *(Kind.CUDA_GRAPH_CAPTURE, Kind.KV_CACHE_TOO_SMALL, Kind.KV_TRANSFER),
}
_VLLMS_WORDS = re.compile(
    r"(?i)vllm|api_server\.py|Engine ?(?:Core|Dead|process|iteration)|WorkerProc"
)
_RANK_FILE = re.compile(r"rank(\d{1,5})\.log(?:\.gz)?")
_CHECKS: dict[Phase, Check] = {
    "startup": Check.STARTUP,
    "serving": Check.LOAD,
    "shutdown": Check.SHUTDOWN,
}


def judge_logs(
    sources: Sequence[Source],
    rules: RuleBook,
    splitter: Splitter | None = None,
    is_strict: bool = False,
) -> tuple[Verdict, LogOnlyRoster]:
    """Returns the verdict on log files, and the processes and ranks that they show."""
    run = LogOnlyRun(sources, rules, splitter, is_strict)
    return verdict_on(run)[0], run.roster


def verdict_on(run: "LogOnlyRun") -> tuple[Verdict, list[Problem]]:
    """Returns the verdict on what has been read, and its causes with the root cause first."""
    run.sort_findings()
    problems, remarks = run.problems, run.remarks
    if not run.is_vllm:
        problems, remarks = [], sorted([*problems, *remarks], key=lambda problem: problem.time)
    mark_consequences(problems)
    causes = independent_causes(problems, remarks)
    verdict = conclude(run, causes, problems, remarks)
    verdict.vllm_version = run.roster.version
    if step := run.timeline.last_step:
        verdict.last_step = LastStep(step[0], step[1].number, run.file_of(step[1].node))
    damage = next((source.damage for source in run.sources if source.damage), None)
    if causes:
        verdict.reason = damage
    elif doubt := (damage, []) if damage else run.doubt():
        verdict.outcome = Outcome.UNKNOWN
        verdict.reason, verdict.next_steps = doubt
    if not causes and (prose := run.error_in_prose):
        hint = f"An error is named at line {prose.number}, outside the code blocks: add its log."
        verdict.next_steps.insert(0, hint)
    verdict.checks = _statuses(verdict, run)
    return verdict, causes


class LogOnlyRun:
    """A run as far as its log files show it. It is their counterpart of `RecordedRun`."""

    def __init__(
        self, sources: Sequence[Source], rules: RuleBook, splitter: Splitter | None, is_strict: bool
    ):
        self.roster = LogOnlyRoster()
        self._logs = LogSet(sources, rules)
        self.timeline = Timeline(self._logs.label_of)
        self.detector = Detector(self.roster, rules, self.timeline)
        self.sources, self._splitter, self._is_strict = sources, splitter, is_strict
        self.problems: list[Problem] = []
        self.remarks: list[Problem] = []
        self._mentions_vllm = False
        self.read()

    def read(self) -> None:
        """Reads the logs, or of logs that grow, what is new."""
        splitter = self._splitter
        for entry in self._logs.entries(skim=splitter is None):
            process = self.detector.feed_line(entry.line)
            self.roster.is_settled = self.detector.has_crashed
            if not (self.timeline.is_vllm or self._mentions_vllm):
                self._mentions_vllm = _VLLMS_WORDS.search(entry.line.text) is not None
            if splitter:
                splitter.add(process, entry.raw)

    def sort_findings(self) -> None:
        self.roster.forget_conclusions()
        self.roster.ranks_by_node = {
            process.node: int(found[1])
            for process in self.roster.processes
            if (
                found := _RANK_FILE.fullmatch(
                    PurePath(self._logs.source_of(process.node).name).name
                )
            )
        }
        self.error_in_prose = self._logs.error_in_prose
        self.problems, self.remarks = triage(self.detector.findings, self.timeline, self._is_strict)

    @property
    def is_vllm(self) -> bool:
        """Whether the log is vLLM's, or at least shows a failure of a GPU or a rank."""
        if self.timeline.is_vllm or any(process.name for process in self.roster.processes):
            return True
        if self._mentions_vllm:
            return bool(self.problems)
        findings = [problem.finding for problem in self.problems if problem.finding]
        return any(found.kind in _OF_GPUS or found.torch_rank is not None for found in findings)

    def file_of(self, node: int) -> str | None:
        return self._logs.source_of(node).name if len(self._logs.sources) > 1 else None

    def container_of(self, node: int) -> str | None:
        return self._logs.container_of(node)

    def phase_of(self, problem: Problem) -> Phase | None:
        finding = problem.finding
        if finding is None:  # a silence
            return "serving" if self.timeline.server.has_started else "startup"
        order, stage, server = finding.moment
        if stage is Stage.STOPPING and server.has_started and not self._failed_before_stop(finding):
            return "shutdown"
        if phase := _phase_by_stack(finding):
            # Starting a model can be part of serving one, as with an adapter.
            return "serving" if stage is Stage.SERVING and server.is_server else phase
        if server.has_started:
            return "startup" if stage is Stage.STARTUP and order < server.came_up else "serving"
        # The log may lack the lines that showed the server up. Later stacks then tell.
        others = (
            p.finding for p in self.problems if p.finding and p.finding.moment.server is server
        )
        others = (found for found in others if stage is not Stage.STARTUP or not _is_in_stop(found))
        by_others = next(filter(None, map(_phase_by_stack, others)), None)
        is_starting = stage is Stage.STARTUP and not self.timeline.is_headless
        by_kind: Phase | None = "serving" if finding.kind is Kind.KV_TRANSFER else None
        return by_others or ("startup" if is_starting else by_kind)

    def doubt(self) -> Doubt | None:
        """Returns the main reason not to call the log healthy, if there is one."""
        if self._logs.is_blank:
            return "the log is empty", []
        if not self.is_vllm:
            return "this does not look like a log of vLLM", []
        return next(doubts(self.timeline, self._logs, self.remarks), None)

    def _failed_before_stop(self, finding: Finding) -> bool:
        moments = (problem.finding.moment for problem in self.problems if problem.finding)
        return any(
            m.server is finding.moment.server and m.stage is not Stage.STOPPING for m in moments
        )


def _is_in_stop(finding: Finding) -> bool:
    return finding.moment.stage is Stage.STOPPING


def _phase_by_stack(finding: Finding) -> Phase | None:
    if finding.rule and finding.rule.phase:
        return finding.rule.phase
    if markers.STARTING.search(finding.stack):
        return "startup"
    return "serving" if markers.SERVING.search(finding.stack) else None


def _statuses(verdict: Verdict, run: LogOnlyRun) -> dict[Check, Status]:
    """Returns the four statuses. Shutdown never passes, since no log shows what was left."""
    checks = dict.fromkeys(Check, Status.NOT_RUN)
    cause, server = verdict.root_cause, run.timeline.server
    if verdict.outcome is Outcome.UNKNOWN:
        return checks
    phase = cause.phase if cause else "shutdown"
    if phase in ("serving", "shutdown"):
        checks[Check.STARTUP] = Status.PASSED
    if phase == "shutdown" and server.has_served:
        checks[Check.LOAD] = Status.PASSED
    if not verdict.cause_is_missing:
        checks[Check.ILLEGAL_MEMORY_ACCESS] = Status.PASSED
    for failure in verdict.causes if cause else []:
        if failure.phase:
            is_machines = failure is cause and verdict.outcome is Outcome.ERROR
            checks[_CHECKS[failure.phase]] = Status.ERROR if is_machines else Status.FAILED
    if any(problem.kind is Kind.ILLEGAL_MEMORY_ACCESS for problem in run.problems):
        checks[Check.ILLEGAL_MEMORY_ACCESS] = Status.FAILED
    return checks


def triage(
    findings: Sequence[Finding], timeline: Timeline, is_strict: bool = False
) -> tuple[list[Problem], list[Problem]]:
    """Sorts a log's errors into problems, and remarks that fail nothing by themselves.

    With no exit codes, only what follows an error tells which it is.
    """
    problems: list[Problem] = []
    remarks: list[Problem] = []
    broken: set[ServerStart] = set()  # a stop that follows a failure was not asked for
    past = (
        _caught_exception(f)
        for f in findings
        if _is_from_another_program(f, timeline) and _is_minor(f, timeline)
    )
    # Ray drops the lines that another actor has just printed, so either half may be missing.
    survived = {pair for n, at in filter(None, past) for pair in ((n, at), (n, ""), ("", at))}
    survived.discard(("", ""))
    errors_500 = [f for f in findings if f.matched.startswith('" 500 ')]
    for finding in findings:
        # A trainer's log can end on an error of its own that it has got past before.
        was_survived_before = (
            _is_from_another_program(finding, timeline) and _caught_exception(finding) in survived
        )
        is_minor = _is_minor(finding, timeline) and not _was_no_refusal(finding, errors_500)
        if was_survived_before or is_minor or _belongs_to_stop(finding, broken):
            is_plain = finding.is_plain_error and not _is_from_another_program(finding, timeline)
            problem = (Problem.of_plain_error if is_plain else Problem.of)(finding)
            (problems if is_plain and is_strict else remarks).append(problem)
            continue
        problem = Problem.of(finding)
        problem.is_fatal = finding.role is not RuleRole.SYMPTOM
        if finding.moment.stage in _STARTING and _went_on(finding, timeline):
            problem.is_fatal = finding.ends_process
        elif not _is_a_wait(problem):  # vLLM does not stop itself over one
            broken.add(finding.moment.server)
        problem.is_relayed |= finding.form is FindingForm.BARE
        problem.is_consequence |= finding.form is FindingForm.CUT_OFF
        problems.append(problem)
    _trust_first_relay(problems)
    return _in_order(_with_abandoned_hang(problems, timeline)), remarks


def _was_no_refusal(finding: Finding, errors_500: Sequence[Finding]) -> bool:
    """Whether what looks like a bad request got HTTP 500, and not a 4xx.

    The access log's line comes right before or after the traceback.
    """
    if finding.rule is None or finding.rule.name != "bad-request":
        return False
    return any(
        answer.line - finding.line in (0, 1)  # lines that end in a bare CR share their number
        or finding.moment.order - answer.moment.order in (1, 2)
        for answer in errors_500
    )


def _caught_exception(finding: Finding) -> tuple[str, str] | None:
    """Returns the class and the place of an exception that was caught, and that no rule knows."""
    if (
        finding.rule
        or finding.ends_process
        or finding.is_handled
        or finding.form is FindingForm.PLAIN
    ):
        return None
    name = "" if finding.form is FindingForm.CUT_OFF else finding.message.partition(":")[0]
    return name, "".join(finding.frames[-1:])


def _is_a_wait(problem: Problem) -> bool:
    rule = problem.rule
    return rule is not None and rule.role is RuleRole.SYMPTOM and rule.kind is Kind.HANG


def _with_abandoned_hang(problems: list[Problem], timeline: Timeline) -> list[Problem]:
    """Makes a hang the cause if vLLM stood still until somebody stopped it.

    What went wrong in the shutdown then comes second.
    """
    server = timeline.server
    moments = ((p, p.finding.moment) for p in problems if p.finding)
    before = [p for p, at in moments if at.server is server and at.stage is not Stage.STOPPING]
    if timeline.stage is not Stage.STOPPING or any(p.is_fatal for p in before):
        return problems
    if wait := next(filter(_is_a_wait, before), None):
        wait.is_consequence = False
    elif server.was_interrupted and (silence := server.given_up):
        after = silence.after
        message = f"it was interrupted after {duration(round(silence.seconds))} without progress"
        excerpt = [(after.number, shorten(after.text, LONGEST_LINE))]
        process = Process(after.node, 0, is_unsigned=True)
        return [*problems, Problem(Kind.HANG, after.time, message, process, after.number, excerpt)]
    return problems


def _trust_first_relay(problems: Sequence[Problem]) -> None:
    """Prefers a worker's error, as its engine repeats it, to those of peers that then miss it."""
    causes = [problem for problem in problems if not problem.is_consequence]
    own = [problem for problem in causes if not problem.is_relayed]
    first = causes[0].finding if causes else None
    is_telling = first and first.is_relayed and first.is_fatal and first.kind not in _OF_A_PEER
    if is_telling and own and all(problem.kind in _OF_A_PEER for problem in own):
        causes[0].is_relayed = False


def _in_order(problems: Sequence[Problem]) -> list[Problem]:
    """Sorts by time. Within a stamp's whole second, a rank's error precedes reports of it."""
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
    """Whether an error is excused, or vLLM is seen to have survived it."""
    order, stage, server = finding.moment
    if finding.is_excused or finding.kind in (Kind.FORCED_KILL, Kind.LOGGED_ERROR):
        return True
    if finding.rule and finding.rule.name == "no-tokens":
        return not _is_stuck(finding, timeline)
    if finding.role is RuleRole.SYMPTOM:
        # Compilation makes the others wait for minutes, so a slow start proves no hang.
        is_slow_start = finding.kind is Kind.HANG and stage is Stage.STARTUP
        is_slow_start &= not server.was_interrupted  # whoever watched it gave up
        # A headless node loses its head in a normal stop too.
        return is_slow_start or timeline.is_headless or server.last_progress > order
    if finding.is_fatal or (finding.rule and finding.rule.is_own):
        return False
    if finding.is_handled or (finding.is_ignored and finding.kind not in OF_A_FAULT):
        return True
    if finding.is_uncaught and finding.passes_through_vllm:
        return False
    if _is_from_another_program(finding, timeline):
        return timeline.last_progress > order
    # Triton catches its compiler's abort, and a lost connection can be a client's.
    is_compilers = finding.form is FindingForm.LINE and finding.kind is Kind.COMPILE_ERROR
    # Whoever copied the log may have left a traceback's frames out.
    is_cut_out = finding.form is FindingForm.CUT_OFF and not finding.frames
    is_slight = finding.is_plain_error or finding.is_consequence or is_compilers or is_cut_out
    return is_slight and not finding.is_broken_collective and _went_on(finding, timeline)


def is_beyond_excuse(problem: Problem, timeline: Timeline) -> bool:
    """Whether a problem would stay one even if vLLM went on to work, and its traceback ended."""
    finding = problem.finding
    if finding is None:
        return True
    if finding.form is FindingForm.CUT_OFF:
        return finding.is_fatal
    if finding.is_plain_error and problem.kind is Kind.LOGGED_ERROR:  # under --strict
        return not _is_from_another_program(finding, timeline)
    later = copy(timeline)
    later.last_progress = timeline.order + 1
    later.first_vllm_line = timeline.first_vllm_line or later.last_progress
    server = replace(finding.moment.server, last_progress=later.last_progress, stalls={})
    hoped = replace(finding, moment=finding.moment._replace(server=server))
    # What is minor already, and a problem all the same, is a bad request that got HTTP 500.
    return not _is_minor(hoped, later) or _is_minor(finding, timeline)


def _went_on(finding: Finding, timeline: Timeline) -> bool:
    """Whether vLLM made progress after the error."""
    # vLLM logs what it cannot import before it prints its banner.
    order, _, server = finding.moment
    needs_same_server = finding.passes_through_vllm and not finding.is_logged
    needs_same_server |= finding.rule is not None and finding.rule.name in _OF_THE_SERVERS_DEATH
    return (server if needs_same_server else timeline).last_progress > order


def _is_from_another_program(finding: Finding, timeline: Timeline) -> bool:
    """Whether it is from a trainer's own Ray actor, another container, or what ran before."""
    process = finding.process
    if finding.passes_through_vllm or process.name or process.torch_rank is not None:
        return False
    if not timeline.first_vllm_line or finding.moment.order < timeline.first_vllm_line:
        return not finding.is_logged
    if process.pid:
        return not process.uses_vllms_logger
    return not timeline.is_vllms(process.node)


def _is_stuck(finding: Finding, timeline: Timeline) -> bool:
    """Whether an engine has had requests but no tokens for longer than a prefill takes.

    Other engines' tokens excuse nothing. Answers without any tokens leave it open.
    """
    order, _, server = finding.moment
    return any(
        stall.order <= order
        and timeline.latest - stall.line.time >= LONGEST_PREFILL
        and not server.last_tokens < stall.order < server.last_answer
        for stall in server.stalls.values()
    )


def _belongs_to_stop(finding: Finding, broken: set[ServerStart]) -> bool:
    """Whether the error is part of the normal shutdown of a server that had not failed."""
    _, stage, server = finding.moment
    if server in broken or finding.kind is Kind.NATIVE_CRASH:
        return False
    if stage is Stage.STOPPING:
        is_torn = (
            finding.form in (FindingForm.CUT_OFF, FindingForm.BARE)
            and finding.kind not in OF_A_FAULT
        )
        return finding.is_consequence or is_torn
    # A script that has finished lets its engine go without a word.
    is_let_go = finding.rule and finding.rule.name in ("process-gone", "worker-died", "store-lost")
    return (
        stage is Stage.BATCH_DONE
        and bool(is_let_go and finding.form is FindingForm.LINE)
        and not _BAD_EXIT.search(finding.message)
    )


def doubts(timeline: Timeline, logs: LogSet, remarks: Sequence[Problem]) -> Iterator[Doubt]:
    """Yields the reasons not to call a log without a failure healthy, the weightiest first."""

    def place(line: Line) -> str:
        file = f" of {logs.source_of(line.node).name}" if len(logs.sources) > 1 else ""
        return f"line {line.number}{file}"

    server, unfinished = timeline.server, [_ALL_OF_IT, _IF_STUCK]
    if timeline.last_step is None:
        yield "the log shows neither an error nor a step of vLLM's start or work", [_ALL_OF_IT]
    if timeline.is_headless:
        yield "a headless node does not see whether the server works", ["Add node 0's log."]
    if not (server.has_started or (server.was_let_go and not server.was_interrupted)):
        how = "was stopped" if timeline.stage is Stage.STOPPING else "just stops"
        yield f"the log {how} during startup, with no error", unfinished
    for launch in timeline.unopened.values():
        yield f"the server launched at {place(launch)} never finishes its startup", unfinished
    if server.open_batches:
        is_training = all(step == TRAINING for _, step in server.open_batches)
        work = "its first training step is" if is_training else "its prompts are"
        yield f"the log stops before {work} done, with no error", unfinished
    if timeline.last_error:
        line, words = timeline.last_error
        reason = f"the log ends on an unknown error, at {place(line)}: {shorten(words, 200)}"
        yield reason, [_ALL_OF_IT, _ADD_A_RULE]
    for stall in server.stalls.values():
        # A stream's 200 comes before its tokens, so further answers or time leave it open.
        if stall.unanswered or timeline.latest - stall.line.time >= LONGEST_PREFILL:
            yield f"requests get no token from {place(stall.line)} on", unfinished
    for remark in filter(_keeps_coming_back, remarks):
        yield f"line {remark.line} keeps coming back: {shorten(remark.message, 200)}", unfinished


def _keeps_coming_back(remark: Problem) -> bool:
    """Whether a symptom recurs while serving.

    A stream's status is logged before its first token, so a 200 in between proves little.
    """
    finding = remark.finding
    if finding is None or finding.role is not RuleRole.SYMPTOM or finding.count < 2:
        return False
    order, stage, server = finding.moment
    is_unanswered = finding.kind is Kind.HANG and server.last_tokens < order
    return stage is Stage.SERVING and (is_unanswered or finding.kind is Kind.REQUEST_FAILED)
