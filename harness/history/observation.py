"""One attempt, reduced to what history asks of it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import cast

from harness.history.builds import Build
from harness.history.runs import Run
from harness.history.setting import Setting
from harness.judge.verdict import Failure, Outcome, Verdict
from harness.record.format import EVENTS, MANIFEST, EventKind, Manifest, TopologyFields, no_manifest
from harness.report.attempt import Attempt
from harness.report.terminal import headline
from harness.topology import Topology

_NUMBERS = re.compile(r"\S*[\d/]\S*")


@dataclass(eq=False)
class Observation:
    run: Run
    case: str
    verdict: Verdict
    seconds: float = 0.0
    folder: Path | None = None  # None, like all below, where the recording cannot be read
    setting: Setting | None = None
    build: Build | None = None
    requirements: str | None = None

    @property
    def has_passed(self) -> bool:
        return self.verdict.outcome is Outcome.PASSED

    @property
    def has_failed(self) -> bool:
        return self.verdict.outcome is Outcome.FAILED

    @property
    def causes(self) -> list[Failure]:
        return self.verdict.causes if self.verdict.root_cause and self.has_failed else []

    def cause_like(self, failure: Failure) -> Failure | None:
        """Any of its causes, since two errors can race for being the first."""
        return next((cause for cause in self.causes if is_same_failure(cause, failure)), None)

    @cached_property
    def manifest(self) -> Manifest:
        """Read again for the few that are looked at closely, to keep a long history small."""
        if self.folder is None:
            return no_manifest()
        manifest: Manifest = json.loads((self.folder / MANIFEST).read_bytes())
        known = {field.name for field in fields(Topology)}
        sizes = {name: size for name, size in manifest["topology"].items() if name in known}
        return manifest | {"topology": cast(TopologyFields, sizes)}

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.case, self.manifest, self.verdict, self.folder, self.seconds)

    @property
    def headline(self) -> str:
        return headline(Attempt(self.case, no_manifest(), self.verdict))

    @cached_property
    def startup_seconds(self) -> float | None:
        if self.folder is None:
            return None
        spawned = None
        with suppress(OSError, ValueError, KeyError), (self.folder / EVENTS).open("rb") as rows:
            for row in rows:
                if b'"spawned"' not in row and b'"ready"' not in row:
                    continue
                event = json.loads(row)
                if event["kind"] == EventKind.SPAWNED and spawned is None:
                    spawned = float(event["time"])
                elif event["kind"] == EventKind.READY and spawned is not None:
                    return float(event["time"]) - spawned
        return None


def is_same_failure(one: Failure, other: Failure) -> bool:
    """Signatures of two algorithms cannot be compared, but what they were made from can."""
    if one.signature.partition(":")[0] == other.signature.partition(":")[0]:
        return one.signature == other.signature
    return _likeness(one) == _likeness(other)


def _likeness(failure: Failure) -> tuple[str | None, ...]:
    return failure.kind, failure.function, _NUMBERS.sub("#", failure.message)
