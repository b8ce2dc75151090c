"""A verdict, as a program sees it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from harness.core.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class RootCause:
    """The first failure of a run: its kind, its rank and its line in the log."""

    kind: str
    role: str | None = None  # prefill, decode or router, in a case that has them
    replica: int | None = None
    rank: int | None
    phase: Literal["startup", "serving", "shutdown"] | None
    line: int | None
    message: str
    signature: str


@dataclass(frozen=True, kw_only=True)
class Result:
    """The verdict on one attempt at a case, or on a log."""

    case: str | None  # None in a diagnosis
    outcome: Literal["passed", "failed", "error", "skipped", "unknown"]
    expected: bool  # it failed, and only as its scenario's known_failure says
    checks: Mapping[str, str]
    root_cause: RootCause | None
    recording: Path | None
    report: str = field(repr=False)  # as the command prints it
    verdict: Mapping[str, Any] = field(repr=False)  # all of verdict.json

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    def __bool__(self) -> bool:
        """Is true only for a pass, so that `assert result` cannot hide a failure."""
        return self.passed


class Results(list[Result]):
    """The results of all attempts of a run."""

    def __bool__(self) -> bool:
        """Follows the command's exit code, so that an `assert` cannot hide a failure."""
        ran = [result for result in self if result.outcome != "skipped"]
        return bool(ran) and all(result.passed or result.expected for result in ran)


class NotPassed(Exception):
    """A served case has failed, has had an error, or cannot run here."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.report


def result_of(verdict: Verdict, report: str, case: str | None, recording: Path | None) -> Result:
    fields = json.loads(json.dumps(verdict.as_json()))  # plain strings and lists, as in the file
    cause = fields["root_cause"]
    return Result(
        case=case,
        outcome=fields["outcome"],
        expected=verdict.expected,
        checks=fields["checks"],
        root_cause=cause and RootCause(**{name: cause[name] for name in RootCause.__annotations__}),
        recording=recording,
        report=report,
        verdict=fields,
    )
