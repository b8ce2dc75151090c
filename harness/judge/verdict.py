"""The verdict, as verdict.json has it."""

from enum import StrEnum
from typing import Literal

from pydantic import BaseModel

from harness.kinds import Kind

Phase = Literal["startup", "serving", "shutdown"]


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"  # vLLM is at fault
    ERROR = "error"  # the machine or the harness is
    SKIPPED = "skipped"


class Check(StrEnum):
    STARTUP = "startup"
    LOAD = "load"
    SHUTDOWN = "shutdown"
    ILLEGAL_MEMORY_ACCESS = "illegal_memory_access"


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    NOT_RUN = "not-run"


class Failure(BaseModel):
    """One error, however often and on however many ranks it showed."""

    kind: Kind
    rank: int | None = None  # the first on which it showed
    phase: Phase | None = None
    line: int | None = None  # in combined.log
    message: str
    signature: str = ""
    ranks: list[int] = []
    process: str | None = None  # the stem of its file under ranks/
    function: str | None = None
    count: int = 1
    excerpt: list[tuple[int, str]] = []


class KnownFinding(BaseModel):
    name: str
    reason: str
    message: str


class Verdict(BaseModel):
    format: int = 1
    outcome: Outcome
    expected: bool = False  # it failed, and only as its scenario's known_failure says
    unexpected_pass: bool = False
    reason: str | None = None  # of the skip or of the known failure
    checks: dict[Check, Status] = dict.fromkeys(Check, Status.NOT_RUN)
    root_cause: Failure | None = None
    other_failures: list[Failure] = []
    consequences: list[Failure] = []
    known_findings: list[KnownFinding] = []
    stand_ins: list[str] = []

    @property
    def has_run(self) -> bool:
        return self.outcome in (Outcome.PASSED, Outcome.FAILED)

    @property
    def is_unexpected_failure(self) -> bool:
        return self.outcome is Outcome.FAILED and not self.expected


def machine_verdict(message: str) -> Verdict:
    return Verdict(outcome=Outcome.ERROR, root_cause=Failure(kind=Kind.MACHINE, message=message))
