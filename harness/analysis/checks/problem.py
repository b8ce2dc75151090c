"""The result of a check."""

from dataclasses import dataclass, field

from harness.analysis.logs.findings import Finding, FindingForm
from harness.analysis.logs.roster import Process
from harness.analysis.logs.rules import Rule
from harness.core.compat import markers
from harness.core.kinds import Kind
from harness.core.topology import Server
from harness.core.verdict import Check


@dataclass(eq=False)
class Problem:
    """One thing that went wrong, whether a log line, an exit code or a timeout shows it.

    `time` is on the recording's clock, like an event's. `line` and `excerpt` refer to the log. Any
    problem that a check returns keeps the case from passing, and `is_machine` makes it an error of
    the machine instead of a failure of vLLM.
    """

    kind: Kind
    time: float
    message: str
    process: Process | None = None
    line: int | None = None
    excerpt: list[tuple[int, str]] = field(default_factory=list)
    finding: Finding | None = None
    is_consequence: bool = False  # another problem explains it
    is_relayed: bool = False  # it repeats an error whose own lines would say more
    is_fatal: bool = False  # the server cannot have survived it
    is_machine: bool = False
    is_unchecked: bool = False  # a check could not fail; any failure that did show comes first
    follows_a_death: bool = False  # of a peer, whose memory it may have touched
    last_error: "Problem | None" = None  # of a death: an error just before, which may be its cause
    check: Check | None = None  # the status it counts towards; by default, as judge.CHECKS says
    server: Server | None = None  # with roles, where no process is known

    @classmethod
    def of(cls, finding: Finding) -> "Problem":
        return cls(
            finding.kind,
            finding.time,
            finding.message,
            finding.process,
            finding.line,
            finding.excerpt,
            finding,
            is_consequence=finding.is_consequence,
            is_relayed=finding.is_relayed,
            is_fatal=finding.is_fatal,
            is_machine=bool(finding.rule and finding.rule.machine),
        )

    @classmethod
    def of_plain_error(cls, finding: Finding) -> "Problem":
        """Makes a logged error of a finding that vLLM survived and printed no stack for."""
        place = (finding.process, finding.line, finding.excerpt)
        return cls(Kind.LOGGED_ERROR, finding.time, finding.message, *place, finding)

    @property
    def rule(self) -> Rule | None:
        return self.finding.rule if self.finding else None

    @property
    def function(self) -> str | None:
        return self.finding.function if self.finding and not self.finding.is_relayed else None

    @property
    def is_on_a_rank(self) -> bool:
        """Whether it happened in a process or in code that runs the model."""
        if finding := self.finding:
            is_torchs = finding.form is FindingForm.LINE and finding.torch_rank is not None
            if is_torchs or markers.RUNS_MODEL.search(finding.stack):
                return True
        return bool(self.process and self.process.holds_rank)

    def mentions(self) -> str:
        """Returns the message and the excerpt as one text to search."""
        return "\n".join([self.message, *(text for _, text in self.excerpt)])
