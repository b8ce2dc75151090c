"""From a run's recordings to what history asks of them. An unreadable one is never a pass."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, cast
from xml.etree import ElementTree

from pydantic import TypeAdapter

from harness.analysis.reports.attempt import Attempt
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


DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError)
_VERDICT = TypeAdapter(Verdict)
_LISTS_OF_FAILURES = ("other_failures", "consequences", "notes")
_KINDS, _CHECKS = frozenset(Kind), frozenset(Check)


#: Which vLLM a recording ran, and how to name that very one again.


@dataclass(frozen=True)
class RecordedBuild:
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
        """Down to its dependencies."""
        return other is not None and (self, self.packages) == (other, other.packages)

    @property
    def is_fixed(self) -> bool:
        """A checkout or a local image can change and keep both its name and its version."""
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
        """The same for the builds that one job gets from night to night."""
        kind = COMMUNITY * self.spec.startswith(COMMUNITY) + ("release" * self.is_release or "main")
        return " patch ".join([kind if self._base_revision else self.spec, *self.patches])

    @property
    def pinned(self) -> str:
        """For `--vllm`. `nightly` and an image's tag will have moved by the morning."""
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


#: One attempt, reduced to what history asks of it.


@dataclass(eq=False)
class Observation:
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


#: From a run's recordings to observations. One that cannot be read never counts as a pass.


def observations_of(run: Run) -> Iterator[Observation]:
    numbers: Counter[str] = Counter()
    for listed in run.index.attempts:
        numbers[listed.case] += 1
        seen = Observation(run, listed.case, Verdict(outcome=listed.outcome), listed.seconds)
        damage: str | None = "it has no recording"
        if listed.folder:
            try:
                damage = _fill_in(seen, run.folder / listed.folder)
            except DAMAGE as error:
                damage = f"its recording cannot be read ({in_brief(error)})"
        if damage:
            seen.verdict = _from_the_index(run, listed, numbers[listed.case], damage)
        yield seen


def _fill_in(seen: Observation, folder: Path) -> str | None:
    manifest = read_manifest(folder)
    check_manifest(manifest)
    build = RecordedBuild.of(manifest["target"]) if "target" in manifest else None
    seen.setting, seen.requirements = setting_of(manifest), requirements_of(manifest)
    seen.folder, seen.build = folder, build
    verdict = read_verdict(json.loads((folder / VERDICT).read_bytes()))
    if verdict.outcome is not seen.verdict.outcome:
        return f"the index says {seen.verdict.outcome}, and its verdict {verdict.outcome}"
    is_unexplained = verdict.outcome is Outcome.FAILED and not verdict.root_cause
    if is_unexplained or (verdict.has_run and not build):
        return "its recording is incomplete"
    seen.verdict = verdict
    return None


def read_verdict(fields: dict[str, Any]) -> Verdict:
    """A newer harness may know more kinds and checks. Such a kind keeps its name."""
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
    """The only account of an attempt that has no folder."""
    name = case + (f" #{number}" if number > 1 else "")
    with suppress(OSError, ElementTree.ParseError):
        for test in ElementTree.parse(run.folder / JUNIT).iter("testcase"):
            if test.get("name") == name:
                return next(filter(None, (child.get("message") for child in test)), None)
    return None
