"""The verdict, as verdict.json has it."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from harness.core.kinds import Kind, Phase


class Outcome(StrEnum):
    """How a case ended."""

    PASSED = "passed"
    FAILED = "failed"  # vLLM is at fault
    ERROR = "error"  # the machine or the harness is
    SKIPPED = "skipped"
    UNKNOWN = "unknown"  # a log file that decides nothing


class Check(StrEnum):
    """The four things that every case is checked for."""

    STARTUP = "startup"
    LOAD = "load"
    SHUTDOWN = "shutdown"
    ILLEGAL_MEMORY_ACCESS = "illegal_memory_access"


STAGES = (Check.STARTUP, Check.LOAD, Check.SHUTDOWN)  # in the order of a run


class Status(StrEnum):
    """The result of one check."""

    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    NOT_RUN = "not-run"


@dataclass(kw_only=True)
class Failure:
    """One error, however often and on however many ranks it showed."""

    kind: Kind
    role: str | None = None  # prefill, decode or router, in a case that has them
    replica: int | None = None  # of that role; each numbers its own ranks
    rank: int | None = None  # the first on which it showed
    position: str | None = None  # of that rank, such as "DP1 TP0"
    phase: Phase | None = None
    line: int | None = None
    file: str | None = None  # where several logs are judged together
    container: str | None = None  # or the pod or task, where a log says who wrote each line
    message: str
    signature: str = ""
    rule: str | None = None
    rule_reason: str | None = None  # of a user's own rule
    ranks: list[int] = field(default_factory=list)
    process: str | None = None  # the stem of its file under ranks/
    function: str | None = None
    count: int = 1
    excerpt: list[tuple[int, str]] = field(default_factory=list)
    chain: list[tuple[int, str]] = field(default_factory=list)  # exceptions that led to this one


@dataclass
class KnownFinding:
    """A known flaw of vLLM that showed in this run, with the reason why it is excused."""

    name: str
    reason: str
    message: str


@dataclass(frozen=True)
class ShutdownFailure:
    """One cause of a failed stop, as a `known_failure` for the stop alone is matched with it."""

    kind: Kind
    text: str


@dataclass
class Gap:
    """A long silence in the log."""

    seconds: int
    line: int  # the last before it
    step: str | None
    file: str | None


@dataclass
class LastStep:
    """The last step that a log shows vLLM to have reached."""

    step: str
    line: int
    file: str | None


@dataclass
class LoadFigures:
    """The speed under one load pattern. Times are in seconds, and None if not measured."""

    pattern: str
    requests: int
    seconds: float
    throughput: float  # generated tokens a second; for a pooling model, prompt tokens
    ttft_p50: float | None
    ttft_p99: float | None
    itl_p50: float | None
    itl_p99: float | None
    e2e_p50: float | None = None
    e2e_p99: float | None = None


@dataclass(kw_only=True)
class StepFigures:
    """One step of the load."""

    step: str  # such as "pause: keep"
    pattern: int  # its pattern's place in the load
    when: str  # before or during that pattern
    seconds: float
    open_requests: int  # of the pattern, that it met
    aborted: int  # or rejected, as its mode allows
    freed: int | None = None  # by a sleep, in bytes, on the GPU where that is least


@dataclass
class MemoryFigures:
    """The memory of one process or GPU over the whole load, in bytes and seconds."""

    name: str  # such as rank1, api-server0 or GPU 0
    growth: int  # after the warm-up, without a cache that has filled once
    rate: int  # of that growth
    seconds: float  # that the load took
    samples: list[int]  # enough for a plot, evenly spaced from its start to its end


@dataclass
class Ending:
    """How the server ended after a fault, or after a signal under stress."""

    signal: str
    to: str  # "server", "group" or such as "rank 1"
    completed: int  # requests, after the signal
    failed: int
    seconds: float | None  # until every process had gone; with roles, those of the victim
    recovery_seconds: float | None = None  # from a role's fault until its restart served


@dataclass
class TransferFigures:
    """Where one decoder's prompt tokens came from, by its own count."""

    server: str  # such as decode0
    transferred: int = 0
    cached: int = 0  # in its own prefix cache
    computed: int = 0


@dataclass
class OutputFigures:
    """How close the outputs were to those of the reference."""

    reference: str | None
    tokens: int = 0  # that were compared, or without a reference looked at
    near_ties: int = 0
    largest_difference: float = 0.0  # between log-probabilities, or from the reference's vectors
    inputs: int = 0  # for a pooling model, in place of `tokens`
    between_batches: float = 0.0  # the largest distance between its answers to one input


@dataclass(kw_only=True)
class UnderLoadFigures:
    """How close the probes' outputs under load were to the idle server's."""

    probes: int
    cached: int  # of those
    tokens: int  # that were compared
    near_ties: int
    largest_difference: float  # between log-probabilities
    spread: float  # the same, for two requests at a time on the idle server
    tolerance: float  # as widened for that spread
    most_in_flight: int
    preemptions: int | None  # meanwhile


ACCURACY, FIGURES = "accuracy", "figures"


@dataclass
class Score:
    """lm-eval's score, or a figure of the user's own client, with its bounds."""

    name: str  # accuracy, or such as figures.f1
    value: float
    samples: int | None = None
    task: str | None = None
    metric: str | None = None
    min: float | None = None
    max: float | None = None
    fails_below: float | None = None  # `min`, less what chance explains
    reference: str | None = None
    max_drop: float | None = None
    reference_value: float | None = None
    worse: int | None = None  # samples, than the reference's
    better: int | None = None
    visible_drop: float | None = None  # the least that would have failed
    has_failed: bool = False


@dataclass
class StackGroup:
    """Processes whose main threads stand in the same place."""

    processes: list[str]  # the stems of their files under stacks/
    ranks: list[int]
    doing: str
    state: str  # of the first, by the kernel
    place: str | None  # the frame that says most
    frames: list[str]  # of the first, from the inside out


@dataclass
class Hang:
    """What each process was doing during a hang, and which ranks differ from the rest."""

    odd_ranks: list[int]
    groups: list[StackGroup]  # the odd one first, then other ranks, then what holds no rank
    gpu_utilisation: dict[str, int]  # per cent, by UUID
    collectives: list[str]  # where torch's flight recorder shows ranks apart


@dataclass(kw_only=True)
class Kernel:
    """The GPU kernel that faulted, and how it was found."""

    found_by: str  # "core dump" or "blocking rerun"
    part: str | None  # the rerun's folder
    rank: int | None
    name: str | None = None
    exception: str | None = None
    device: int | None = None  # as that process counts them
    source: str | None = None
    launched_in: str | None = None  # a function of vLLM's
    dump: str | None = None


@dataclass
class GpuUse:
    """One GPU's ranks, events and memory in use. Memory is in bytes, for the whole device."""

    uuid: str
    index: int
    before: int | None
    peak: int | None
    after: int | None
    ranks: list[int]
    events: list[str]


@dataclass
class Preflight:
    """The result of a plain all-reduce, which tells a broken machine from a bug in vLLM."""

    passed: bool
    summary: str
    fix: str | None = None  # set if the machine is to blame


@dataclass(kw_only=True)
class Verdict:
    """The judge's conclusion on one recording or log."""

    format: int = 1
    outcome: Outcome
    expected: bool = False  # it failed, and only as its scenario's known_failure says
    unexpected_pass: bool = False
    reason: str | None = None  # of the skip, the known failure or the unknown outcome
    checks: dict[Check, Status] = field(
        default_factory=lambda: dict.fromkeys(Check, Status.NOT_RUN)
    )
    root_cause: Failure | None = None
    part: str | None = None  # the restart or the reference, if that is where the root cause is
    cause_is_missing: bool = False  # the root cause is only the first consequence
    silent_ranks: list[int] = field(default_factory=list)
    other_failures: list[Failure] = field(default_factory=list)
    consequences: list[Failure] = field(default_factory=list)
    notes: list[Failure] = field(default_factory=list)
    load: list[LoadFigures] = field(default_factory=list)
    steps: list[StepFigures] = field(default_factory=list)
    memory: list[MemoryFigures] = field(default_factory=list)
    outputs: OutputFigures | None = None
    under_load: UnderLoadFigures | None = None
    scores: list[Score] = field(default_factory=list)
    transfers: list[TransferFigures] = field(default_factory=list)
    ending: Ending | None = None
    kernel: Kernel | None = None
    hang: Hang | None = None
    preflight: Preflight | None = None
    gpus: list[GpuUse] = field(default_factory=list)
    evidence_notes: list[str] = field(default_factory=list)  # mostly what could not be had, and why
    gaps: list[Gap] = field(default_factory=list)
    last_step: LastStep | None = None
    next_steps: list[str] = field(default_factory=list)
    vllm_version: str | None = None
    known_findings: list[KnownFinding] = field(default_factory=list)
    shutdown_failures: list[ShutdownFailure] = field(default_factory=list)  # if nothing else failed
    stand_ins: list[str] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)  # with --url, each with its reason

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def stage_failed_by(self, failure: Failure) -> Check | None:
        """Returns the first stage that failed, if this is the root cause of the main launch."""
        if failure is not self.root_cause or self.part:
            return None
        return next((stage for stage in STAGES if self.checks.get(stage) is Status.FAILED), None)

    @property
    def causes(self) -> list[Failure]:
        """The root cause, and then the other failures."""
        return [*filter(None, [self.root_cause]), *self.other_failures]

    @property
    def signatures(self) -> set[str]:
        return {cause.signature for cause in self.causes}

    @property
    def has_run(self) -> bool:
        return self.outcome in (Outcome.PASSED, Outcome.FAILED)

    @property
    def is_unproven(self) -> bool:
        return self.root_cause is not None and self.root_cause.kind is Kind.UNPROVEN

    @property
    def is_unchecked(self) -> bool:
        """Whether a check could not fail, as on too short a load, while the machine is sound."""
        cause = self.root_cause
        return (
            cause is not None and cause.kind is Kind.MACHINE and " not checked: " in cause.message
        )

    @property
    def is_unexpected_failure(self) -> bool:
        return self.outcome is Outcome.FAILED and not self.expected


def machine_verdict(message: str, kind: Kind = Kind.MACHINE) -> Verdict:
    """Returns the verdict for an error that is not vLLM's fault."""
    return Verdict(outcome=Outcome.ERROR, root_cause=Failure(kind=kind, message=message))
