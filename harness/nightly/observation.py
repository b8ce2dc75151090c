"""Reads a run's recordings for the history. One that cannot be read is never a pass."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, cast
from xml.etree import ElementTree

from pydantic import TypeAdapter

from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.metric import OF_A_LOAD, Metric
from harness.analysis.reports.terminal import headline
from harness.core.cache import digest
from harness.core.kinds import Kind
from harness.core.recording.format import (
    EVENTS,
    JUNIT,
    MANIFEST,
    VERDICT,
    EventKind,
    Manifest,
    TargetFields,
    TopologyFields,
    no_manifest,
    read_manifest,
)
from harness.core.topology import Topology
from harness.core.verdict import Check, Failure, Outcome, Verdict, machine_verdict
from harness.nightly.runs import IndexEntry, Run, check_manifest, in_brief
from harness.nightly.setting import Setting, requirements_of, setting_of
from harness.targets.names import COMMUNITY, commit_in, is_commit, release_of, short

_NUMBERS = re.compile(r"\S*[\d/]\S*")


# What reading a damaged or incomplete recording can raise.
READ_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError)
_VERDICT = TypeAdapter(Verdict)
_LISTS_OF_FAILURES = ("other_failures", "consequences", "notes")
_KINDS, _CHECKS = frozenset(Kind), frozenset(Check)


@dataclass(frozen=True)
class RecordedBuild:
    """The vLLM that a recording ran."""

    spec: str
    version: str
    additions: tuple[str, ...] = ()
    # An image that is built on each host has another id on each, and so tells nothing.
    image: str | None = None
    packages: int = field(default=0, compare=False)  # a hash, valid within this process
    patches: tuple[str, ...] = ()  # their digests
    patch_sources: tuple[str, ...] = field(default=(), compare=False)
    is_mounted: bool = field(default=False, compare=False)  # from the host, into the image

    @classmethod
    def of(cls, target: TargetFields) -> "RecordedBuild":
        digest = target.get("image_digest") or ""
        return cls(
            str(target["spec"]),
            str(target["version"]),
            tuple(target.get("additions") or ()),
            digest if "@" in digest else None,
            hash(frozenset(target.get("packages", {}).items())),
            tuple(patch["digest"] for patch in target.get("patches") or ()),
            tuple(patch["source"] for patch in target.get("patches") or ()),
            bool(target.get("mounts")),
        )

    def is_same_as(self, other: "RecordedBuild | None") -> bool:
        """Tells whether both are the same vLLM with the same dependencies."""
        return other is not None and (self, self.packages) == (other, other.packages)

    @property
    def is_fixed(self) -> bool:
        """Whether it names one exact build. A checkout or a local image can change unnoticed."""
        return bool(self._base_revision or self._vllm_image)

    @property
    def _vllm_image(self) -> str | None:
        """The image that holds this vLLM. A base image, which only ran it, does not count."""
        return None if self.is_mounted or self.spec.startswith("python:") else self.image

    @property
    def is_release(self) -> bool:
        return release_of(self.spec) is not None

    @property
    def revision(self) -> str | None:
        """The release or the commit, if this is a build that a search can have too."""
        return None if self.patches else self._base_revision

    @property
    def _base_revision(self) -> str | None:
        if self.is_release or is_commit(self.spec):
            return self.spec
        is_nightly = "nightly" in self.spec and not self.spec.startswith("python:")
        return commit_in(self.version) if is_nightly else None

    @property
    def channel(self) -> str:
        """The kind of build, such as `release` or `main`, which a job keeps from night to night."""
        kind = "release" if self.is_release else "main"
        if self.spec.startswith(COMMUNITY):
            kind = COMMUNITY + kind
        return " patch ".join([kind if self._base_revision else self.spec, *self.patches])

    @property
    def pinned(self) -> str:
        """The `--vllm` value that best names this very build, since `nightly` and tags move."""
        if self.patch_sources and self.patch_sources[0].startswith("pr:"):
            return self.patch_sources[0]
        if self._vllm_image and not (self.is_release or is_commit(self.spec)):
            return f"image:{self.image}"
        revision = self._base_revision
        return revision if revision and is_commit(revision) else self.spec

    def __str__(self) -> str:
        name = self.spec if self.is_release else self.version
        if is_commit(self.spec) and self.spec[:7] not in name:
            name += f" ({short(self.spec)})"
        patches = [f"patch {digest}" for digest in self.patches if digest not in name]
        return " with ".join([name, *self.additions, *patches])


@dataclass(eq=False)
class Observation:
    """One attempt at a case, reduced to what the history needs."""

    run: Run
    case: str
    verdict: Verdict
    seconds: float = 0.0
    folder: Path | None = None  # None, like all below, where the recording cannot be read
    setting: Setting | None = None
    build: RecordedBuild | None = None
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
        """Finds the failure among all its causes, since two errors can race to be the first."""
        return next((cause for cause in self.causes if is_same_failure(cause, failure)), None)

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest, read again on demand so that a long history takes little memory."""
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


def median_figures(attempts: Iterable[Observation]) -> dict[Metric, float]:
    """Returns the median of each speed figure that the attempts have."""
    values: dict[Metric, list[float]] = defaultdict(list)
    for seen in attempts:
        figures = {Metric("startup"): seen.startup_seconds}
        for number, load in enumerate(seen.verdict.load):
            figures |= {Metric(name, number): getattr(load, name) for name in OF_A_LOAD}
        for metric, value in figures.items():
            if value and 0 < value < math.inf:
                values[metric].append(value)
    return {metric: median(found) for metric, found in values.items()}


def is_same_failure(one: Failure, other: Failure) -> bool:
    """Compares by signature, or by its inputs if two versions of the algorithm made them."""
    if one.signature.partition(":")[0] == other.signature.partition(":")[0]:
        return one.signature == other.signature
    return _signature_inputs(one) == _signature_inputs(other)


def _signature_inputs(failure: Failure) -> tuple[str | None, ...]:
    return failure.kind, failure.function, _NUMBERS.sub("#", failure.message)


def observations_of(run: Run) -> Iterator[Observation]:
    """Yields an observation for each attempt that the run's index lists."""
    numbers: Counter[str] = Counter()
    for listed in run.index.attempts:
        numbers[listed.case] += 1
        seen = Observation(run, listed.case, Verdict(outcome=listed.outcome), listed.seconds)
        damage: str | None = "it has no recording"
        if listed.folder:
            try:
                damage = _fill_in(seen, run.folder / listed.folder)
            except READ_ERRORS as error:
                damage = f"its recording cannot be read ({in_brief(error)})"
        if damage:
            seen.verdict = _from_the_index(run, listed, numbers[listed.case], damage)
        yield seen


def _fill_in(seen: Observation, folder: Path) -> str | None:
    """Completes an observation from its recording. Returns what is wrong with that, if anything."""
    manifest = read_manifest(folder)
    check_manifest(manifest)
    build = RecordedBuild.of(manifest["target"]) if "target" in manifest else None
    seen.setting, seen.requirements = setting_of(manifest), requirements_of(manifest)
    seen.folder, seen.build = folder, build
    verdict = verdict_in(folder)
    if verdict.outcome is not seen.verdict.outcome:
        return f"the index says {seen.verdict.outcome}, and its verdict {verdict.outcome}"
    is_unexplained = verdict.outcome is Outcome.FAILED and not verdict.root_cause
    if is_unexplained or (verdict.has_run and not build):
        return "its recording is incomplete"
    seen.verdict = verdict
    return None


def verdict_in(folder: Path) -> Verdict:
    return read_verdict(json.loads((folder / VERDICT).read_bytes()))


def read_verdict(fields: dict[str, Any]) -> Verdict:
    """Parses a verdict, even of a newer harness: unknown kinds stay, and unknown checks go."""
    given = [fields.get("root_cause"), *(f for k in _LISTS_OF_FAILURES for f in fields.get(k, ()))]
    kinds = [failure["kind"] for failure in given if failure]
    for failure in given:
        if failure and failure["kind"] not in _KINDS:
            failure["kind"] = Kind.PYTHON_EXCEPTION
    fields["checks"] = {k: v for k, v in fields.get("checks", {}).items() if k in _CHECKS}
    verdict = _VERDICT.validate_python(fields)
    read = [verdict.root_cause, *(f for k in _LISTS_OF_FAILURES for f in getattr(verdict, k))]
    for found, kind in zip(filter(None, read), kinds, strict=True):
        found.kind = Kind(kind) if kind in _KINDS else kind
    return verdict


def _from_the_index(run: Run, listed: IndexEntry, number: int, damage: str) -> Verdict:
    """Makes the verdict of an attempt whose recording is unusable. A pass becomes an error."""
    if listed.outcome is Outcome.PASSED:
        return machine_verdict(f"it is listed as passed, but {damage}")
    message = _message_in_junit(run, listed.case, number) or damage
    if listed.outcome is Outcome.SKIPPED:
        return Verdict(outcome=Outcome.SKIPPED, reason=message)
    if listed.outcome is not Outcome.FAILED:
        return machine_verdict(message.removeprefix(f"{Kind.MACHINE}: "))
    message = damage if message == damage else f"{damage}; the run said: {message}"
    cause = Failure(kind=Kind.MACHINE, message=message, signature=f"none:{digest(listed.case)}")
    return Verdict(outcome=Outcome.FAILED, root_cause=cause)


def _message_in_junit(run: Run, case: str, number: int) -> str | None:
    """Reads an attempt's message from the JUnit file, its only record if it has no folder."""
    name = case + (f" #{number}" if number > 1 else "")
    with suppress(OSError, ElementTree.ParseError):
        for test in ElementTree.parse(run.folder / JUNIT).iter("testcase"):
            if test.get("name") == name:
                return next(filter(None, (child.get("message") for child in test)), None)
    return None
