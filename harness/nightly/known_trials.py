"""The runs of earlier nights as trials, from which a night's bisection starts."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.target_spec import SpecForm
from harness.nightly.changes import CaseChange, machine_facts
from harness.nightly.culprits import Ends
from harness.nightly.observation import READ_ERRORS, Observation, RecordedBuild
from harness.run.spec import RunSpec
from harness.search.bisect.candidates import Repository, commits_between
from harness.search.subjects import BugFilter, as_trial
from harness.search.trial import Trial, TrialResult
from harness.targets.names import COMMUNITY, release_of

# Another failure may have been that night's own, and must not keep a candidate from being tried.
_EVIDENCE = (TrialResult.REPRODUCED, TrialResult.CLEAN)


def known_trials(
    change: CaseChange, ends: Ends, bug_filter: BugFilter, repo: Path | None
) -> list[Trial]:
    """Returns the case's stored attempts that are the same experiment as a trial would be."""
    assert change.shown_by
    candidates, experiment = _Candidates(ends, repo), _experiment(change.shown_by)
    trials: list[Trial] = []
    newest: dict[str, RecordedBuild] = {}
    chosen = _chose_the_ends(change)
    for seen in reversed(list(_attempts(change))):
        with suppress(*READ_ERRORS):
            if not (seen.folder and seen.build and (name := candidates.name_of(seen.build))):
                continue
            # A release that is installed again may get other packages.
            is_same_build = seen.build.is_same_as(newest.setdefault(name, seen.build))
            if is_same_build and seen not in chosen and _experiment(seen) == experiment:
                # Unlike its whole path, this stays when the run or the results are moved.
                recording = f"{seen.run.name}/{seen.folder.name}"
                trial = as_trial(name, seen.attempt, bug_filter)
                trials.append(replace(trial, recording=recording))
    return [trial for trial in reversed(trials) if trial.result in _EVIDENCE]


def _attempts(change: CaseChange) -> Iterator[Observation]:
    """Yields the attempts, oldest first. A renamed copy of a run could be counted twice."""
    for point in filter(None, (*change.earlier, change.point)):
        yield from (seen for seen in point.runs if seen.run.has_own_name)


def _chose_the_ends(change: CaseChange) -> list[Observation]:
    """Returns the last good night's passes and the first failure.

    The ends are the ends because of these results, which so cannot also confirm them. Otherwise a
    flake, or a change on the machine between the two nights, would be blamed on vLLM.
    """
    assert change.last_good and change.since and change.failure
    return [*change.last_good.runs, change.since.showing(change.failure)[0]]


def _experiment(seen: Observation) -> object:
    """Returns all that is recorded of how an attempt ran, but for its vLLM."""
    spec = RunSpec.from_manifest(seen.manifest, "")
    # The path of the rules differs between machines.
    options = spec.without("rules").flags(), bool(spec.options["rules"])
    return seen.setting, options, machine_facts(seen.manifest)


class _Candidates:
    """Names a recorded build as a search between two ends does."""

    def __init__(self, ends: Ends, repo: Path | None) -> None:
        self._releases = release_of(ends.good), release_of(ends.bad)
        self._prefix = COMMUNITY if ends.bad.startswith(COMMUNITY) else ""
        self._commits: list[str] = []
        if repo:
            with suppress(UsageError):  # the search says what the clone lacks
                clone = Repository(repo)
                good, bad = (end if release_of(end) else clone.require(end) for end in ends)
                self._commits = commits_between(clone, good, bad).names

    def name_of(self, build: RecordedBuild) -> str | None:
        """Returns None for a build that is no candidate, such as the user's own image of one."""
        if not build.revision or build.spec not in (build.revision, SpecForm.NIGHTLY):
            return None
        if not (release := release_of(build.revision)):
            return next((name for name in self._commits if name.startswith(build.revision)), None)
        first, last = self._releases
        is_between = release in (first, last) or (first and last and first < release < last)
        is_alike = build.spec.startswith(COMMUNITY) == bool(self._prefix)
        return f"{self._prefix}{release}" if is_between and is_alike else None
