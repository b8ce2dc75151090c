"""Between which two vLLMs a failure began, and what a search between them found."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from harness.cache import digest
from harness.history.changes import Change
from harness.history.runs import SEARCHES
from harness.record.format import write_json
from harness.targets.names import COMMUNITY, REPOSITORY, release_of, revision_of

CULPRIT_FORMAT = 1
NOT_SEARCHED = "not-searched"


class Culprit(BaseModel):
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
    good: str
    bad: str

    @property
    def has_commit(self) -> bool:
        return not all(map(release_of, self))

    @property
    def link(self) -> str:
        good, bad = (revision_of(end) or end for end in self)
        return f"{REPOSITORY}/compare/{good}...{bad}"


def ends_of(change: Change) -> Ends | str:
    """The last good and the first bad vLLM, or why nothing can be searched between them."""
    good, bad = (point and point.build for point in (change.last_good, change.since))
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


def recall(results: Path, change: Change) -> Culprit | None:
    with suppress(OSError, ValidationError):  # then it is searched for again
        if file := _file(results, change):
            culprit = Culprit.model_validate_json(file.read_bytes())
            return culprit if culprit.format <= CULPRIT_FORMAT else None
    return None


def remember(results: Path, change: Change, culprit: Culprit) -> None:
    if file := _file(results, change):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, culprit.model_dump())


def _file(results: Path, change: Change) -> Path | None:
    """Named by the failure's first night, which stays the same for as long as it lasts."""
    ends, since, failure = ends_of(change), change.since, change.failure
    if isinstance(ends, str) or not (since and failure):
        return None
    first = since.showing(failure)[0].cause_like(failure) or failure
    return results / SEARCHES / "culprits" / f"{digest([first.signature, since.device, ends])}.json"
