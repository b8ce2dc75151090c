"""The record of one trial, as the journal stores it.

The field names are the journal's keys, so a renamed field needs an alias.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import Field

from harness.core.target import Target

IF_STRICT = "only under --strict: "  # how a known finding or an ERROR line starts among `others`
BEFORE_THE_BUG = "fails: "  # how the reason starts if there was no bug to compare a failure with
_FAILS_OTHERWISE = re.compile(r"(?:later )?fails[^:]*: (.+)", re.DOTALL)


class TrialResult(StrEnum):
    """What a trial says about the bug."""

    REPRODUCED = "reproduced"
    CLEAN = "clean"
    UNTESTABLE = "untestable"  # it cannot be had, lacks something, or failed in another way first
    ERROR = "error"  # of the machine, and never evidence


@dataclass(frozen=True)
class Bug:
    """The failure that is searched for, as it first showed."""

    summary: str
    lines: list[str] = field(default_factory=list)
    signature: str | None = None  # a command has only its exit code
    check: str | None = None  # the first that it fails
    setting: list[str] = field(default_factory=list)  # topology, device and stand-ins, for people
    command: str | None = None  # of the server


@dataclass(frozen=True)
class OtherFailure:
    """A failure that is not the bug."""

    summary: str
    signature: str | None = None


@dataclass(frozen=True)
class CandidateBuild:
    """The vLLM version and the packages that a candidate was installed with."""

    version: str
    packages: dict[str, str]
    dependencies_as_of: str | None = None

    @classmethod
    def of(cls, target: Target) -> Self:
        return cls(target.version, target.packages, target.dependencies_as_of)


@dataclass(frozen=True)
class Trial:
    """One attempt to reproduce the bug on one candidate, which is one launch of its server.

    A server that stays healthy can get several loads. Each is a run, `result` is that of the last,
    and those before it were clean.
    """

    candidate: str
    result: TrialResult
    reason: str = ""
    has_run: bool = True  # else it was turned down before any device was taken
    may_differ: bool = False  # untestable this time, though perhaps not the next
    seconds: float = 0.0
    fetch_seconds: float = 0.0
    recording: str | None = None
    bug: Bug | None = None
    build: CandidateBuild | None = None
    others: list[OtherFailure] = field(default_factory=list)
    is_unproven: bool = False  # vLLM did not show that it ran as the scenario asks
    # A case's Attempt, to look at again once the bug is known. The journal does not keep it.
    attempt: Annotated[Any, Field(exclude=True)] = field(default=None, compare=False, repr=False)
    loads: int = 1
    # Of one whole load, and 0 if none came to its end. None if the server could take no other.
    load_seconds: float | None = None
    is_borrowed: bool = False  # it was run for another purpose, such as a night, and cost nothing
    followers: list[str] | None = None  # whose each further load was, if not all the candidate's
    whole_loads: list[float] | None = None  # the seconds of each load that came to its end

    @property
    def names(self) -> list[str]:
        """The candidate of each of its loads."""
        return [self.candidate, *(self.followers or [self.candidate] * (self.loads - 1))]

    @property
    def other_failures(self) -> list[OtherFailure]:
        """The failures beside the bug.

        A command's trial, and one from an older journal, has the first of them only in its reason.
        """
        found = None if self.others or self.bug else _FAILS_OTHERWISE.match(self.reason)
        return [OtherFailure(found[1])] if found else self.others

    @property
    def is_run(self) -> bool:
        """Whether the candidate was put to the test, which an error of the machine prevents."""
        return self.has_run and self.result is not TrialResult.ERROR

    @property
    def launch_seconds(self) -> float:
        """Its length without its clean loads, which is mostly the server's start and stop."""
        return self.seconds - (self.load_seconds or 0) * self.misses

    @property
    def hits(self) -> int:
        """The number of its runs that showed the bug."""
        return int(self.result is TrialResult.REPRODUCED)

    @property
    def misses(self) -> int:
        """The number of its runs that were clean."""
        if not self.is_run:
            return 0
        return self.loads if self.result is TrialResult.CLEAN else self.loads - 1


def once_known(trial: Trial, bug: Bug) -> Trial:
    """Returns a trial that failed before the bug was known as a hit, if that was the bug."""
    rest = [other for other in trial.others if other.signature != bug.signature]
    if not trial.reason.startswith(BEFORE_THE_BUG) or rest == trial.others:
        return trial
    hit = replace(trial, result=TrialResult.REPRODUCED, reason=bug.summary, may_differ=False)
    return replace(hit, bug=bug, others=rest)


def own_launches(trials: Iterable[Trial]) -> list[Trial]:
    """Returns the trials that the search itself has paid for."""
    return [trial for trial in trials if trial.is_run and not trial.is_borrowed]


def count_runs(trials: Iterable[Trial]) -> int:
    """Counts the runs that the search itself has paid for."""
    return sum(trial.loads for trial in own_launches(trials))


@dataclass
class OtherFailureCount:
    """A failure that is not the bug, and the number of runs that had it."""

    summary: str
    signature: str | None
    recording: str | None  # of the first run with it
    runs: int = 0


def other_failures(trials: Iterable[Trial]) -> list[OtherFailureCount]:
    """Counts the failures beside the bug, grouped by summary or by signature."""
    seen: list[OtherFailureCount] = []
    for trial in trials:
        for other in trial.other_failures if trial.is_run else ():
            alike = (
                one
                for one in seen
                if one.summary == other.summary or (one.signature or "") == other.signature
            )
            if (one := next(alike, None)) is None:
                seen.append(
                    one := OtherFailureCount(other.summary, other.signature, trial.recording)
                )
            one.runs += 1
    return seen
