"""Tonight's failures by signature, and between which two vLLMs each began."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from harness.core.cache import digest
from harness.core.recording.format import write_json
from harness.core.verdict import Failure
from harness.nightly.changes import CaseChange, State
from harness.nightly.observation import READ_ERRORS, Observation
from harness.nightly.runs import SEARCHES
from harness.nightly.setting import traits_of
from harness.targets.names import COMMUNITY, REPOSITORY, release_of, revision_of

CULPRIT_FORMAT = 1
NOT_SEARCHED = "not-searched"


_MOST_TRAITS = 3


class Culprit(BaseModel):
    """The result of bisecting a nightly failure. It is stored, so that later nights reuse it."""

    format: int = CULPRIT_FORMAT
    outcome: str  # a bisection's, or NOT_SEARCHED
    reason: str | None = None  # why there is no answer
    first_bad: str | None = None
    last_good: str | None = None
    subject: str | None = None  # of the commit
    candidates: list[str] = []
    confidence: float | None = None
    runs: int = 0
    changed_packages: list[str] = []  # beside vLLM, at the same point
    other_failures: list[str] = []  # of candidates that count as good, each as a sentence
    link: str | None = None
    report: str | None = None  # within the results folder


class Ends(NamedTuple):
    """The last good and the first bad vLLM, between which a bisection searches."""

    good: str
    bad: str

    @property
    def has_commit(self) -> bool:
        return not all(map(release_of, self))

    @property
    def link(self) -> str:
        good, bad = (revision_of(end) or end for end in self)
        return f"{REPOSITORY}/compare/{good}...{bad}"


@dataclass(eq=False)
class FailureGroup:
    """The cases that failed tonight with the same signature."""

    changes: list[CaseChange]  # the most urgent first
    failure: Failure
    shown_by: Observation
    shared: list[str]  # traits that its cases have, and that set them apart from those that passed
    passing: int  # cases
    passing_alike: int  # those of them that have all these traits too
    culprit: Culprit | None = None

    @property
    def lead(self) -> CaseChange:
        return self.changes[0]

    @property
    def state(self) -> State:
        return self.lead.state


def failure_groups(changes: Sequence[CaseChange]) -> list[FailureGroup]:
    """Groups the cases that failed tonight by signature, the most urgent group first."""
    order = list(State)
    groups: dict[tuple[str, bool], list[CaseChange]] = defaultdict(list)
    for change in sorted(changes, key=lambda c: (order.index(c.state), c.last_good is None)):
        if change.shown_by and change.failure:
            groups[change.failure.signature, change.is_red].append(change)
    passed = [c.point.last for c in changes if c.point and c.point.passes and not c.shown_by]
    passing = [set(_traits(seen)) for seen in passed] if groups else []
    found = [_group(members, passing) for members in groups.values()]
    return sorted(found, key=lambda group: (order.index(group.state), -len(group.changes)))


def _group(changes: list[CaseChange], passing: list[set[str]]) -> FailureGroup:
    lead = changes[0]
    assert lead.failure and lead.shown_by
    first, *others = (_traits(change.shown_by) for change in changes if change.shown_by)
    common = [trait for trait in first if all(trait in traits for traits in others)]
    shared = list(_distinguishing_traits(common, passing)) if others else []
    alike = sum(traits.issuperset(shared) for traits in passing)
    return FailureGroup(changes, lead.failure, lead.shown_by, shared, len(passing), alike)


def _distinguishing_traits(common: list[str], passing: list[set[str]]) -> Iterator[str]:
    """Yields traits one by one, each ruling out most of the passing cases that are left."""
    if not passing:
        yield from common[:_MOST_TRAITS]
    for _ in range(_MOST_TRAITS if common else 0):
        left = {trait: [traits for traits in passing if trait in traits] for trait in common}
        best = min(left, key=lambda trait: len(left[trait]))
        if len(left[best]) == len(passing):
            return
        passing = left[best]
        yield best


def _traits(seen: Observation) -> list[str]:
    with suppress(*READ_ERRORS):
        return list(dict.fromkeys(traits_of(seen.manifest)))
    return []


def ends_of(change: CaseChange) -> Ends | str:
    """Returns the last good and the first bad vLLM, or the reason why they cannot be bisected."""
    good, bad = (point and point.build for point in (change.last_good, change.since))
    if change.since and change.since.last.run.index.url:
        return "the harness did not launch this server, so it cannot try another vLLM in its place"
    if not (good and bad):
        return "no earlier run in this setting passed"
    if bad.patches:
        return "it ran with a patch; give that to bisect with --patch"
    if good.additions != bad.additions:
        return "the two runs added different packages to vLLM"
    if good.is_fixed and (good == bad or (good.revision and good.revision == bad.revision)):
        return "the same vLLM passed before, so the cause is elsewhere or the failure is flaky"
    if not (good.revision and bad.revision):
        own = bad if good.revision else good
        return f"{own.spec} is neither a release nor a commit; bisect --versions takes your own"
    if good.spec.startswith(COMMUNITY) != bad.spec.startswith(COMMUNITY):
        return "one is a third party's build, and the other vLLM's own"
    older, newer = release_of(good.revision), release_of(bad.revision)
    if older and newer and older >= newer:
        return "the vLLM that fails is the older of the two; see bisect --find-fix"
    return Ends(good.revision, bad.revision)


def recall(results: Path, change: CaseChange) -> Culprit | None:
    """Returns the culprit that an earlier search stored for this failure."""
    with suppress(OSError, ValidationError):  # then it is searched for again
        if file := _file(results, change):
            culprit = Culprit.model_validate_json(file.read_bytes())
            return culprit if culprit.format <= CULPRIT_FORMAT else None
    return None


def remember(results: Path, change: CaseChange, culprit: Culprit) -> None:
    """Stores a culprit for `recall`."""
    if file := _file(results, change):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, culprit.model_dump())


def _file(results: Path, change: CaseChange) -> Path | None:
    """Returns the culprit's file, named by the failure's first night so that the name lasts."""
    ends, since, failure = ends_of(change), change.since, change.failure
    if isinstance(ends, str) or not (since and failure):
        return None
    first = since.showing(failure)[0].cause_like(failure) or failure
    return results / SEARCHES / "culprits" / f"{digest([first.signature, since.device, ends])}.json"
