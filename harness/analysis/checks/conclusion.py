"""From problems to a verdict: one failure for each error, and what to try next."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from harness.analysis.checks.causes import signature
from harness.analysis.checks.problem import Problem
from harness.analysis.logs.detector import Detector
from harness.analysis.logs.findings import FindingForm
from harness.analysis.logs.roster import Roster
from harness.analysis.logs.rules import Rule, RuleRole
from harness.analysis.logs.timeline import Stage
from harness.core.compat.markers import ROCM
from harness.core.kinds import Kind, Phase
from harness.core.recording.format import ACCURACY_LOG
from harness.core.verdict import ACCURACY, FIGURES, Failure, Gap, Outcome, Verdict

_NCCL_DEBUG = "Rerun with NCCL_DEBUG=INFO, and read the first NCCL WARN line."
_STACKS = "While it hangs, take `py-spy dump --native --pid PID` of every rank, and compare them."
_LAST_GOOD = "If another vLLM version works, name both in a report."
_WHAT_GROWS = "The `usage` events in events.jsonl have every sample, with each process's pid."
_BY_KIND = {
    Kind.ILLEGAL_MEMORY_ACCESS: (
        "The stack is a bystander's. CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1 names the kernel.",
        "Or rerun with --enforce-eager and CUDA_LAUNCH_BLOCKING=1.",
    ),
    Kind.DEVICE_ASSERT: (
        "Rerun with --enforce-eager and CUDA_LAUNCH_BLOCKING=1 to get the true stack.",
        "An index out of bounds often comes from a token id or a position beyond the model's.",
    ),
    Kind.CUDA_ERROR: (
        "Check that the build fits the GPU and the driver, and that every rank sees its GPU.",
    ),
    Kind.GPU_OOM: (
        "Lower --gpu-memory-utilization, --max-num-seqs or --max-num-batched-tokens, or add GPUs.",
    ),
    Kind.KV_CACHE_TOO_SMALL: ("Lower --max-model-len, or raise --gpu-memory-utilization.",),
    Kind.HOST_OOM: ("Look for the OOM killer in `dmesg`, and at the container's memory limit.",),
    Kind.NCCL_ERROR: (_NCCL_DEBUG,),
    Kind.COLLECTIVE_TIMEOUT: (_STACKS, _NCCL_DEBUG),
    Kind.KV_TRANSFER: (
        "Read the other instance's log of that time, and check the side channel and the fabric.",
    ),
    Kind.DEVICE_OVERLAP: (
        "Check that CUDA_VISIBLE_DEVICES gives each rank a GPU of its own.",
        "If symmetric memory raised it, VLLM_ALLREDUCE_USE_SYMM_MEM=0 avoids that path.",
    ),
    Kind.CUDA_GRAPH_CAPTURE: ("Rerun with --enforce-eager, to see whether only graphs fail.",),
    Kind.COMPILE_ERROR: (
        "Read the compiler's output at the error, and retry with an empty VLLM_CACHE_ROOT.",
        "--enforce-eager turns torch.compile off.",
    ),
    Kind.PORT_IN_USE: ("Find the port's holder with `ss -ltnp`, or choose another port.",),
    Kind.SHM_EXHAUSTED: ("Enlarge /dev/shm: docker's --shm-size, or a scenario's shm_size.",),
    Kind.MODEL_LOAD: ("Check that the model's files are whole, and that this vLLM supports it.",),
    Kind.BAD_CONFIG: ("Change the setting that the message names.",),
    Kind.NATIVE_CRASH: ("Rerun with PYTHONFAULTHANDLER=1 and core dumps on.", _LAST_GOOD),
    Kind.GPU_HARDWARE: ("Look for Xid lines in `dmesg`, and take the GPU out of service.",),
    Kind.HANG: (_STACKS,),
    Kind.PYTHON_EXCEPTION: (_LAST_GOOD,),
    Kind.WRONG_OUTPUT: (
        "events.jsonl has the log-probabilities, vectors or scores. Try the other references too.",
    ),
    Kind.UNPROVEN: (
        "See whether this vLLM says it in other words. If so, the harness needs an update.",
    ),
    Kind.DISK_FULL: ("Free some space where the message points.",),
    Kind.PROCESS_DIED: ("Look for the OOM killer and for Xid lines in `dmesg`.",),
}
_WHEN_CAUSE_IS_MISSING = (
    "Collect stdout and stderr of every node, from the start.",
    "Look for the OOM killer and for Xid lines in `dmesg`, and at the process's exit code.",
    "Rerun with PYTHONFAULTHANDLER=1, VLLM_LOGGING_LEVEL=DEBUG and NCCL_DEBUG=WARN.",
)
# In this order.
_ON_ROCM = {
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1 names the kernel": "AMD_LOG_LEVEL=3 logs each kernel",
    "CUDA_LAUNCH_BLOCKING=1": "AMD_SERIALIZE_KERNEL=3",
    "CUDA_VISIBLE_DEVICES": "HIP_VISIBLE_DEVICES",
    "CUDA": "ROCm",
    "nvidia-smi": "amd-smi",
    "Xid lines": "amdgpu lines",
}

# Whoever reports one of these was only waiting for the rank that failed.
_SEEN_BY_WAITING_RANKS = {Kind.COLLECTIVE_TIMEOUT, Kind.HANG, Kind.PEER_LOST}
_MOST_LISTED = 50


class LogSource(Protocol):
    """What `conclude` needs of a recording or of a set of log files."""

    detector: Detector

    def phase_of(self, problem: Problem) -> Phase | None: ...

    def file_of(self, node: int) -> str | None: ...

    def container_of(self, node: int) -> str | None: ...


def conclude(
    source: LogSource,
    causes: Sequence[Problem],
    problems: Sequence[Problem],
    remarks: Sequence[Problem],
) -> Verdict:
    """Builds a verdict with one failure for each error, however many ranks it showed on.

    `causes` start with the root cause. `remarks` are what fails nothing by itself.
    """
    failures = _fold(causes, source, repeats=problems)
    began = min((problem.time for problem in problems), default=float("inf"))
    aftermath = [remark for remark in remarks if remark.time >= began and _can_follow(remark)]
    # vLLM prints most errors more than once, and a repeat is no consequence.
    named = set(map(_fold_key, causes))
    followers = sorted([*problems, *aftermath], key=lambda problem: problem.time)
    set_aside = {*aftermath, *causes}
    verdict = Verdict(
        outcome=Outcome.PASSED,
        root_cause=failures[0] if failures else None,
        other_failures=failures[1:_MOST_LISTED],
        consequences=_fold([p for p in followers if _fold_key(p) not in named], source),
        notes=_fold([remark for remark in remarks if remark not in set_aside], source),
        gaps=[
            Gap(round(gap.seconds), gap.after.number, gap.step, source.file_of(gap.after.node))
            for gap in source.detector.timeline.silences()
        ],
    )
    verdict.notes.sort(key=lambda note: note.kind is not Kind.LOGGED_ERROR)  # the others are known
    del verdict.consequences[_MOST_LISTED:], verdict.notes[_MOST_LISTED:]
    if verdict.root_cause:
        verdict.outcome = Outcome.ERROR if causes[0].is_machine else Outcome.FAILED
        _place_blame(verdict, verdict.root_cause, causes[0], followers, source)
        is_rocm = source.detector.timeline.is_rocm
        is_rocm |= any(ROCM.search(problem.mentions()) for problem in problems)
        verdict.next_steps = next_steps(verdict, causes[0].rule, is_rocm)
    return verdict


def _can_follow(remark: Problem) -> bool:
    """Whether a remark can be the consequence of a failure."""
    rule = remark.rule
    return not (rule and (rule.role is RuleRole.HARMLESS or rule.name == "nccl-warning"))


def _fold_key(problem: Problem) -> str:
    # Only the kernel's own line names the assertion that every rank then reports.
    return problem.kind if problem.kind is Kind.DEVICE_ASSERT else signature(problem)


def _fold(
    problems: Iterable[Problem], source: LogSource, repeats: Iterable[Problem] = ()
) -> list[Failure]:
    """Merges equal problems into failures, in the order in which each first showed.

    One of `repeats` only adds to a failure that is there.
    """
    groups: dict[str, dict[Problem, None]] = {}
    for problem in problems:
        groups.setdefault(_fold_key(problem), {})[problem] = None
    for problem in repeats:
        groups.get(_fold_key(problem), {})[problem] = None
    return [_failure(list(group), source) for group in groups.values()]


def _failure(group: Sequence[Problem], source: LogSource) -> Failure:
    """Makes one failure of equal problems, and names the rank on which it showed first."""
    group = _stack_first(group)
    first, roster = group[0], _roster_of(group[0], source)
    server = first.server or roster.server
    # Each server numbers its own ranks.
    ranks = [_rank(p, source) if _roster_of(p, source) is roster else None for p in group]
    known = sorted({rank for rank in ranks if rank is not None})
    rank = ranks[0]
    if rank is None and len(known) == 1:
        # An unsigned line, such as a kernel's, and then the one rank that raises it.
        is_unsigned = first.process is not None and first.process.is_unsigned
        is_same = any(p.process is first.process for p in group if _rank(p, source) is not None)
        rank = known[0] if is_unsigned or is_same else None
    is_tied = rank is not None and any(
        other not in (None, rank)
        and problem.time == first.time
        and _in_two_files(first, problem, source)
        for problem, other in zip(group, ranks, strict=True)
    )
    rank, finding = None if is_tied else rank, first.finding
    return Failure(
        kind=first.kind,
        message=first.message,
        role=server.role if server else None,
        replica=server.replica if server and not server.is_router else None,
        rank=rank,
        position=None if rank is None else roster.position(rank) or None,
        phase=source.phase_of(first),
        line=first.line,
        file=source.file_of(first.process.node) if first.process and first.line else None,
        container=source.container_of(first.process.node) if first.process else None,
        signature=signature(first),
        rule=first.rule.name if first.rule else None,
        rule_reason=first.rule.reason if first.rule and first.rule.is_own else None,
        ranks=known,
        process=roster.label(first.process) if first.process and not is_tied else None,
        function=first.function,
        count=sum(problem.finding.count if problem.finding else 1 for problem in group),
        excerpt=first.excerpt,
        chain=finding.earlier_links if finding else [],
    )


def _roster_of(problem: Problem, source: LogSource) -> Roster:
    roster = source.detector.roster
    return roster.of_node(problem.process.node) if problem.process else roster


def _in_two_files(first: Problem, second: Problem, source: LogSource) -> bool:
    """Whether two problems are from different files, whose order says nothing about time."""
    files = {source.file_of(p.process.node) for p in (first, second) if p.process}
    return len(files) > 1


def _stack_first(group: Sequence[Problem]) -> Sequence[Problem]:
    """Puts an exception's traceback before the line in which vLLM logged only its message."""
    first = group[0].finding
    if first and first.form is FindingForm.LINE and first.is_logged and first.torch_rank is None:
        for problem in group:
            is_traceback = problem.finding and problem.finding.form is FindingForm.TRACEBACK
            if is_traceback and problem.process is first.process and not problem.is_relayed:
                return [problem, *(other for other in group if other is not problem)]
    return group


def _rank(problem: Problem, source: LogSource) -> int | None:
    roster = source.detector.roster
    if problem.finding:
        return roster.rank_of(problem.finding)
    return roster.rank(problem.process) if problem.process else None


def _place_blame(
    verdict: Verdict,
    failure: Failure,
    root: Problem,
    problems: Sequence[Problem],
    source: LogSource,
) -> None:
    """Corrects the failure's rank where its reporter only noticed that another rank failed."""
    roster, finding = _roster_of(root, source), root.finding
    if roster.server:
        problems = [problem for problem in problems if _roster_of(problem, source) is roster]
    is_cut_off = finding is not None and finding.form is FindingForm.CUT_OFF
    is_symptom = finding is not None and finding.role is RuleRole.SYMPTOM
    verdict.cause_is_missing = root.is_consequence or is_cut_off or is_symptom
    is_from_waiting_rank = (root.is_consequence and not is_cut_off) or (
        root.kind in _SEEN_BY_WAITING_RANKS
        and finding is not None
        and not (root.is_machine or (root.rule and root.rule.is_own))
    )
    is_unsigned_crash = root.kind is Kind.NATIVE_CRASH and not failure.ranks
    if not (is_from_waiting_rank or is_unsigned_crash):
        return
    rank = _named_rank(root, problems, source)
    failure.rank, failure.ranks = rank, [] if rank is None else [rank]
    failure.position = None if rank is None else roster.position(rank) or None
    if roster.rosters != [roster]:  # it is not known whose ranks they would be
        failure.rank, failure.ranks, failure.position = None, [], None
    elif is_from_waiting_rank:
        reporting = {found for problem in problems if (found := _rank(problem, source)) is not None}
        everyone = range(
            min(roster.world_size or max(reporting, default=0), 1 << 12) if reporting else 0
        )
        verdict.silent_ranks = failure.ranks or [rank for rank in everyone if rank not in reporting]


def _named_rank(root: Problem, problems: Sequence[Problem], source: LogSource) -> int | None:
    """Returns the rank that vLLM reports dead, unless it stopped it after another failure."""
    naming = next((p for p in (root, *problems) if p.finding and p.finding.blamed), None)
    if naming is None or naming.finding is None:
        return None
    if root.kind is Kind.HANG and naming.finding.moment.stage is Stage.STOPPING:
        return None
    for earlier in problems:
        is_before = earlier.time < naming.time or (
            earlier.process is naming.process and (earlier.line or 0) < (naming.line or 0)
        )
        # A peer can notice the death sooner than the parent does.
        is_of_a_rank = earlier.is_on_a_rank or earlier.kind is Kind.NATIVE_CRASH
        if is_before and earlier.is_fatal and earlier.rule is not root.rule and not is_of_a_rank:
            return None
    return source.detector.roster.blamed_rank(naming.finding)


def next_steps(verdict: Verdict, rule: Rule | None, is_rocm: bool = False) -> list[str]:
    """Returns advice for the verdict's root cause, in ROCm's terms on ROCm."""
    steps = _steps(verdict, rule)
    if is_rocm and not (rule and rule.is_own and rule.advice):
        for cudas, rocms in _ON_ROCM.items():
            steps = [step.replace(cudas, rocms) for step in steps]
    return steps


def _steps(verdict: Verdict, rule: Rule | None) -> list[str]:
    cause = verdict.root_cause
    if cause is None:
        return []
    if rule and rule.advice:
        return [rule.advice]
    if verdict.cause_is_missing and cause.kind not in (Kind.HANG, Kind.HOST_OOM):
        steps = list(_WHEN_CAUSE_IS_MISSING)
        if any(failure.rule == "store-lost" for failure in (cause, *verdict.consequences)):
            steps.insert(0, "Start with rank 0: it holds the TCPStore that the others lost.")
        return steps
    if cause.kind is Kind.PROCESS_DIED and "exited with" in cause.message:
        return ["Read the end of that process's own log."]
    if cause.message.startswith("memory_growth "):
        return []  # it says what to change
    if cause.kind is Kind.RESOURCE_LEAK and " keeps growing; " in cause.message:
        return [_WHAT_GROWS, _LAST_GOOD]
    if cause.kind is Kind.KV_TRANSFER and cause.message.startswith("an evicted prompt "):
        return ["Check that the store, such as --kv-offloading-size, has room for two prompts."]
    if cause.kind is Kind.KV_TRANSFER and " from loaded KV" in cause.message:
        return ["Rerun in eager mode and on one rank, to see which the connector's fault needs."]
    if cause.kind is Kind.WRONG_OUTPUT and cause.message.startswith(ACCURACY):
        return [
            f"{ACCURACY_LOG} has the first wrong answers. `outputs` finds the first wrong token."
        ]
    if cause.kind is Kind.WRONG_OUTPUT and cause.message.startswith(f"{FIGURES}."):
        return ["Read the client's own output, in the recording's load*.log."]
    return list(_BY_KIND.get(cause.kind, ()))
