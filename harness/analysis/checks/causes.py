"""Telling cause from consequence, and one bug from another, for runs and log files alike."""

import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from harness.analysis.checks.problem import Problem
from harness.analysis.logs.findings import Finding, FindingForm
from harness.analysis.logs.rules import RuleRole
from harness.core.compat import markers
from harness.core.kinds import OF_A_HANG, Kind
from harness.core.verdict import Check

ALGORITHM = "1"

_INCIDENTAL = re.compile(
    r"""(?x)
    \b[a-z]{2,5}://[\w.:\[\]-]+ | (?<![\w.-])[\w.-]{1,80}:\d{2,5}\b  # hosts, by name or number
    | \bv?\d+(?:\.\d+)+(?:[.+]?[a-z]+\d[\w.+]*|\+\w+)        # versions
    | (?:(?<![\w/])[\w.+~-]*(?:/[\w.+@~=-]+)+/?)(?::\d+)?   # paths, URLs' tails and model names
    | \[[\d, -]*\] | \([\d, -]*\)                         # shapes, of any number of dimensions
    | \b(?:0x)?[0-9a-f]{6,}\b | (?<![A-Za-z])\d[\d.,]*(?:\ ?[KMGT]i?B\b|\ bytes\b)?
    """
)
_NAME_WITH_NUMBER = re.compile(
    r"(?i)\b(?:[\w-]*?(?:rank|worker|core|[dtpe]p|pid|psm|cuda))[_-]?\d\w*"
)
_REQUEST_ID = re.compile(r"\b(?:chatcmpl|cmpl|resp|embd|req|request|tmp)[\w-]{6,}")
_RUNS_OF_BLANKS = re.compile(r"#(?:[\s,:.#_-]*#)+")
_MODULE = re.compile(r"^(?:\w+\.)+(?=\w+(?::|$))")
# Sentences that versions add to the same error.
_ADVICE = re.compile(r"\.? +(?:Did you mean|Please |Try |See |For more |Set TORCH|Consider ).*")
# A bug stays the same in another replica, without the router and in one plain server.
_OF_A_ROLE = re.compile(
    r"\b(?:prefill|decode)\d+(?:-restarted)?-|(?:in the \w+ step|through the router): "
)
_STAY = re.compile("(?:requests|KV blocks) stay ")
_COMMON_FUNCTIONS = ("forward", "__init__", "__post_init__", "apply", "build", "load_weights")
_WRAPPER = re.compile(r"Error in model execution(?: \(input dumped to \S+\))?: ")

_AFTER_ANY_CRASH = {
    *(Kind.NCCL_ERROR, Kind.COLLECTIVE_TIMEOUT, Kind.KV_TRANSFER),
    *(Kind.FORCED_KILL, Kind.HANG, Kind.LOGGED_ERROR),
}
AFTER_A_PEERS_DEATH = {*_AFTER_ANY_CRASH, Kind.ILLEGAL_MEMORY_ACCESS}
_VAGUE = {Kind.CUDA_ERROR, Kind.NCCL_ERROR, Kind.CUDA_GRAPH_CAPTURE, Kind.COMPILE_ERROR}
_VAGUE_OR_OPAQUE = {*_VAGUE, Kind.NATIVE_CRASH, Kind.PYTHON_EXCEPTION}
# A fault makes the calls around it fail, often before anyone names it.
_HIDES_BEHIND = {
    Kind.GPU_HARDWARE: {*_VAGUE_OR_OPAQUE, Kind.ILLEGAL_MEMORY_ACCESS, Kind.COLLECTIVE_TIMEOUT},
    Kind.ILLEGAL_MEMORY_ACCESS: _VAGUE_OR_OPAQUE,
    Kind.DEVICE_ASSERT: _VAGUE_OR_OPAQUE,
    Kind.GPU_OOM: _VAGUE,
    Kind.SHM_EXHAUSTED: {Kind.NCCL_ERROR, Kind.NATIVE_CRASH},
    Kind.DEVICE_OVERLAP: {Kind.NCCL_ERROR},
    Kind.MACHINE: {Kind.COMPILE_ERROR},  # the compiler's own line says what it lacks
}
_DEATHS = {Kind.PROCESS_DIED, Kind.NATIVE_CRASH, Kind.HOST_OOM, Kind.FORCED_KILL}
_SAME_INCIDENT = 30.0  # seconds
_SAME_INSTANT = 1.0
_SEEN_LATE = 5.0  # a crash can come to light after what it did to others


def signature(problem: Problem) -> str:
    """Returns a digest that stays the same when a bug shows in another run, rank or version."""
    digest = hashlib.sha256(f"{problem.kind}|{_essence(problem)}".encode(errors="replace"))
    return f"{ALGORITHM}:{digest.hexdigest()[:16]}"


def _essence(problem: Problem) -> str:
    """Returns the text that identifies a bug, without what varies from run to run."""
    # CUDA reports an illegal access late, so its wording and its stack are those of a later call.
    if problem.kind is Kind.ILLEGAL_MEMORY_ACCESS:
        return ""
    is_held = problem.kind is Kind.RESOURCE_LEAK and _STAY.match(problem.message)
    if problem.server and (problem.kind is Kind.KV_TRANSFER or is_held):
        return problem.message.partition("; ")[0]  # the replica and its counts vary
    if problem.kind in (Kind.WRONG_OUTPUT, Kind.STEP_FAILED):  # where they show varies
        return problem.message.partition("; ")[0]
    if problem.kind is Kind.RESOURCE_LEAK and problem.check is Check.LOAD:  # so do place and rate
        return problem.message.partition("; ")[0]
    finding, rule = problem.finding, problem.rule
    # A native crash says little but where it happened.
    place = problem.function if problem.kind is Kind.NATIVE_CRASH else None
    if finding and rule and rule.identity != "message":
        return f"{rule.name}|{_plain(finding.matched) if rule.identity == 'match' else ''}|{place}"
    message = _OF_A_ROLE.sub("", problem.message)
    if relay := markers.RELAY.match(message):
        message = relay["error"]
    if finding and finding.form is FindingForm.LINE:
        message = message[max(0, message.find(finding.matched)) :]
    message = _ADVICE.sub("", _WRAPPER.sub("", _MODULE.sub("", message)))
    if finding and " " not in message:
        return f"{message}|{problem.function}|{_place_of_wordless(finding)}"
    return f"{_plain(message)}|{problem.function}"


def _place_of_wordless(finding: Finding) -> str:
    """Locates an exception without a message: one in a `forward` could be any of hundreds."""
    asserted = finding.asserted or ""
    if asserted or finding.function not in _COMMON_FUNCTIONS:
        return _plain(asserted)
    paths = (frame.partition(":") for frame in reversed(finding.frames))
    return next(PurePath(path).name for path, _, name in paths if name == finding.function)


def _plain(text: str) -> str:
    """Replaces ids, numbers, hosts and paths with `#`."""
    for incidental in (_REQUEST_ID, _NAME_WITH_NUMBER, _INCIDENTAL, _RUNS_OF_BLANKS):
        text = incidental.sub("#", text)
    return " ".join(text.split())[:200]


def mark_consequences(
    problems: Sequence[Problem], is_teardown: Callable[[Problem], bool] = lambda _: False
) -> None:
    """Marks the problems that an earlier one explains. They must be in the order of time."""
    direct = [p for p in problems if not (p.is_consequence or p.is_relayed)]
    earliest = direct[0].time if direct else float("inf")
    has_own_lines = any(problem.is_on_a_rank for problem in direct)
    history = _CrashHistory()
    for problem in problems:
        if problem.is_relayed and (has_own_lines or earliest <= problem.time + _SAME_INSTANT):
            problem.is_consequence = True
        problem.follows_a_death = history.has_lost_a_peer_of(problem)
        problem.is_consequence = problem.is_consequence or history.explains(
            problem, is_teardown(problem)
        )
        history.add(problem)


def independent_causes(problems: Sequence[Problem], remarks: Sequence[Problem]) -> list[Problem]:
    """Returns the root cause and then the other causes, or else the most telling consequence.

    A remark is no failure by itself, but can be what a vague error hides.
    """
    causes = [problem for problem in problems if not problem.is_consequence]
    if not causes:
        return [min(problems, key=_distance_from_cause)] if problems else []
    # An error that the server survived comes second to one that stopped the run, unless it
    # shows that the machine was already failing.
    stopping = (cause for cause in causes if cause.is_fatal or cause.is_machine)
    root = causes[0] if causes[0].kind is Kind.HANG else next(stopping, causes[0])
    if root.last_error in causes:
        root = root.last_error or root
    if unexplained := [p for p in problems if not any(_can_cause(c, p) for c in causes)]:
        unexplained = [min(unexplained, key=_distance_from_cause)]
    for hidden in (*problems, *remarks):
        if _hides(root, hidden):
            root.is_consequence, hidden.is_consequence = True, False
            root = hidden
    others = [cause for cause in causes if not cause.is_consequence] + unexplained
    return [root, *(cause for cause in others if cause is not root)]


def may_hide_a_cause(problem: Problem) -> bool:
    """Whether it is what a fault elsewhere looks like, which may yet come to light."""
    return problem.is_relayed or problem.kind in {*_VAGUE, *_AFTER_ANY_CRASH, Kind.NATIVE_CRASH}


def _can_cause(cause: Problem, problem: Problem) -> bool:
    """Whether `cause` can explain `problem`.

    An error that the server survived explains no later crash, and nothing explains an earlier one.
    """
    is_symptom = problem.rule is not None and problem.rule.role is RuleRole.SYMPTOM
    if cause.time == problem.time or is_symptom or not problem.is_consequence:
        return True
    is_stopping = cause.is_fatal or cause.is_machine or cause.kind in OF_A_HANG
    if is_stopping:
        return cause.time <= problem.time + _SEEN_LATE
    return problem.is_relayed and signature(cause) == signature(problem)


class _CrashHistory:
    """The crashes seen so far, while problems are read in the order of time."""

    def __init__(self) -> None:
        self._processes: set[object] = set()
        self._deaths: list[Problem] = []  # of ranks
        self._has_cause = self._has_death = self._has_any = self._has_access = False

    def has_lost_a_peer_of(self, access: Problem) -> bool:
        """Whether another rank died before this illegal access.

        With peer access, a rank's kernels read the memory of the others.
        """
        if access.kind is not Kind.ILLEGAL_MEMORY_ACCESS or access.is_relayed:
            return False
        return any(d.time < access.time and d.process is not access.process for d in self._deaths)

    def add(self, problem: Problem) -> None:
        # The first access is what kills a rank, and the others' are then not causes of their own.
        self._has_access |= problem.kind is Kind.ILLEGAL_MEMORY_ACCESS
        if _is_a_ranks_death(problem) and not self._has_access:
            self._deaths.append(problem)
        if problem.is_fatal:
            self._processes.add(problem.process)
            self._has_any = True
            self._has_cause |= not problem.is_consequence
            self._has_death |= bool(problem.finding and problem.finding.blamed)

    def explains(self, problem: Problem, is_teardown: bool) -> bool:
        """Whether the crashes or hangs so far are known to bring such a problem about."""
        finding = problem.finding
        if problem.kind is Kind.ILLEGAL_MEMORY_ACCESS:
            return problem.follows_a_death
        if self._has_death and problem.kind in _AFTER_ANY_CRASH:
            return True
        if self._has_any and finding and problem.kind is Kind.PYTHON_EXCEPTION:
            is_callers = finding.form is FindingForm.TRACEBACK and not finding.passes_through_vllm
            is_callers &= not finding.is_relayed
            if finding.is_ignored or (is_callers and not problem.is_on_a_rank):
                return True
        if not (is_teardown or self._has_cause):
            return False
        if problem.process in self._processes:
            return True
        if problem.kind is Kind.PYTHON_EXCEPTION:
            return not problem.is_on_a_rank or bool(finding and finding.role is RuleRole.NOTE)
        # A native crash that nobody signed is most likely the abort of the rank that failed.
        is_unsigned = problem.process is not None and problem.process.is_unsigned
        return (
            problem.kind in _AFTER_ANY_CRASH
            or (is_unsigned and problem.kind is Kind.NATIVE_CRASH)
            or (is_teardown and problem.kind is Kind.PROCESS_DIED)
        )


def _is_a_ranks_death(problem: Problem) -> bool:
    if finding := problem.finding:
        return problem.kind is Kind.PEER_LOST and bool(finding.blamed)
    return problem.kind in _DEATHS and problem.is_on_a_rank


def _hides(vague: Problem, hidden: Problem) -> bool:
    """Whether `hidden` is the real fault behind a vague error of about the same time."""
    if hidden.follows_a_death:
        return False
    if hidden.kind is Kind.ILLEGAL_MEMORY_ACCESS and hidden.finding is None:
        # An Xid is read a moment late, and also stands behind a hang.
        return vague.kind in {*_VAGUE, Kind.NATIVE_CRASH, Kind.HANG, Kind.COLLECTIVE_TIMEOUT}
    if vague.kind not in _HIDES_BEHIND.get(hidden.kind, ()):
        return False
    if vague.kind is Kind.PYTHON_EXCEPTION and not vague.message.startswith("RuntimeError"):
        return False  # only errors of native code are opaque
    return abs(hidden.time - vague.time) <= _SAME_INCIDENT


def _distance_from_cause(consequence: Problem) -> int:
    """Ranks consequences: the lower the number, the more one says about its cause."""
    finding = consequence.finding
    if finding is None:
        return 2
    if finding.form is FindingForm.CUT_OFF:
        return 0 if finding.is_fatal else 4
    if finding.blamed:
        return 1
    return 3 if consequence.kind is Kind.REQUEST_FAILED else 2
