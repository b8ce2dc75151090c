"""Searching for the culprits of tonight's failures, within one budget of time."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from harness.analysis.reports.failures import deciding_lines, summary
from harness.core.errors import MachineError, UsageError
from harness.core.recording.format import write_atomically
from harness.core.recording.secrets import MASK
from harness.core.text import duration, progress
from harness.core.verdict import Failure
from harness.nightly.changes import CaseChange, State, recorded_spec
from harness.nightly.culprits import NOT_SEARCHED, Culprit, Ends, FailureGroup, ends_of, remember
from harness.nightly.known_trials import known_trials
from harness.nightly.observation import Observation
from harness.nightly.setting import scenario_digest
from harness.run.environment import masker_for
from harness.run.interrupts import signals_interrupt, suppress_deadline
from harness.scenario.cases import Case
from harness.scenario.catalogue import select_cases
from harness.scenario.project import Project
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings
from harness.search.bisect.bisection import Bisection
from harness.search.bisect.candidates import BisectOptions
from harness.search.bisect.conclusion import Conclusion
from harness.search.bisect.report import failures_of_the_good, headline, issue_text
from harness.search.strategy import SearchOutcome
from harness.search.subjects import BugFilter, CaseSubject
from harness.search.trial import Bug, Trial, count_runs
from harness.targets.names import is_commit, short

_UNFINISHED = (
    NOT_SEARCHED,
    SearchOutcome.OUT_OF_BUDGET,
    SearchOutcome.ERROR,
    SearchOutcome.BAD_END_UNTESTABLE,
)
_SEARCHED_FOR = (State.NEW_FAILURE, State.STILL_FAILING)


@dataclass(frozen=True)
class Searcher:
    """Bisects tonight's failures, each between its last good and its first bad vLLM."""

    project: Project
    settings: Settings
    repo: Path | None

    def search(self, groups: Sequence[FailureGroup], seconds: float) -> None:
        """Sets each group's culprit, as far as `seconds` allow.

        Each search gets an equal share of the time that is left. Those cut short then get the rest.
        """
        deadline = time.monotonic() + seconds
        waiting = [group for group in groups if self._needs_search(group)]
        for _ in range(2 if len(waiting) > 1 else 1):
            for number, group in enumerate(waiting):
                self._search(group, deadline - time.monotonic(), len(waiting) - number)
            waiting = [e for e in waiting if e.culprit and e.culprit.outcome in _UNFINISHED[:2]]

    def _needs_search(self, group: FailureGroup) -> bool:
        if group.state not in _SEARCHED_FOR:
            return False
        if group.culprit is None or group.culprit.outcome in _UNFINISHED:
            return True
        # A clone takes an answer on from a release to a commit.
        first_bad = group.culprit.first_bad
        return bool(self.repo and first_bad and not is_commit(first_bad))

    def _search(self, group: FailureGroup, seconds_left: float, searches_left: int) -> None:
        try:
            change, seen, ends = self._cheapest(group)
            if seconds_left <= seen.seconds:
                raise UsageError("the time budget has no room for a run")
            share = max(seconds_left / searches_left, seen.seconds)
            progress(f"Bisecting {seen.case}, for at most {duration(share)}")
            found = self._bisect(change, seen, ends, share, seconds_left)
            culprit = self._describe(found)
            # A search that goes on from a release to a commit must not lose its first answer.
            if culprit.first_bad or not (group.culprit and group.culprit.first_bad):
                group.culprit = culprit
                remember(self.settings.results, change, culprit)
        except (UsageError, MachineError, OSError) as error:
            group.culprit = group.culprit or Culprit(outcome=NOT_SEARCHED, reason=str(error))

    def _cheapest(self, group: FailureGroup) -> tuple[CaseChange, Observation, Ends]:
        """Picks the quickest case to bisect with, among those in the same state as the group."""
        options = [
            (change, change.shown_by, ends)
            for change in group.changes
            if change.state is group.state and change.shown_by
            if isinstance(ends := ends_of(change), Ends)
        ]
        if not options:
            raise UsageError(ends_of(group.lead))
        if not (usable := [option for option in options if self.repo or not option[2].has_commit]):
            raise UsageError("a search among commits needs --repo with a clone of vLLM")
        return min(usable, key=lambda option: _cost(option[0]))

    def _bisect(
        self, change: CaseChange, seen: Observation, ends: Ends, share: float, limit: float
    ) -> Conclusion:
        """Starts no run that would end after `share` seconds, and cuts all off after `limit`."""
        assert change.failure
        soft_end, deadline = time.monotonic() + share, time.time() + limit
        # The setting also ends a run that is begun after the interrupt, or in another process.
        spec = recorded_spec(seen, self.project).without("vllm").replace(deadline=limit)
        settings = spec.without_missing_rules().apply_to(self.settings)
        question = BisectOptions(ends.good, ends.bad, repo=self.repo)
        subject = CaseSubject(self._case(seen))
        bug_filter = BugFilter(bug=_as_bug(change.failure, seen))
        known = known_trials(change, ends, bug_filter, self.repo)

        def search(known: Sequence[Trial], max_runs: int | None = None) -> Conclusion:
            options = replace(question, max_runs=max_runs, max_seconds=soft_end - time.monotonic())
            return Bisection(options, subject, bug_filter, settings).run(False, known)

        with suppress_deadline(), signals_interrupt(deadline):
            return search(known)
        progress("The time for bisecting is up, and the next report goes on from here")
        return search((), max_runs=0)  # it concludes from the journal

    def _describe(self, found: Conclusion) -> Culprit:
        """Writes the bisection's report, and returns what the night's report says of it."""
        write_atomically(report := found.journal.folder / "report.md", issue_text(found))
        commit = found.commit(found.culprit)
        return Culprit(
            outcome=found.outcome,
            reason=None if found.culprit else headline(found).replace("`", ""),
            first_bad=found.culprit,
            last_good=found.sides(found.stage)[0],
            subject=commit.subject if commit else None,
            candidates=found.suspects if found.bug and not found.culprit else [],
            confidence=found.stage.answer.confidence,
            runs=count_runs(found.runs),
            changed_packages=[change.package for change in found.changes or ()],
            other_failures=[
                f"{short(name)} counts as good, but fails in {share}: {text}"
                for name, share, text in failures_of_the_good(found)
            ],
            link=found.pull_request or found.compare_link,
            report=str(report.relative_to(self.settings.results)),
        )

    def _case(self, seen: Observation) -> Case:
        """Returns the case as it ran.

        The scenario's file is preferred, since it has the secrets and scripts that a recording
        lacks.
        """
        for case in self._cases_with_its_name(seen):
            keys = masker_for(case.scenario).value(case.scenario.model_dump(mode="json"))
            if seen.setting and scenario_digest(keys) == seen.setting.scenario:
                return case
        keys = seen.manifest["scenario"]
        if MASK not in str(keys):
            with suppress(ValidationError):
                return Case(seen.case, Path(seen.manifest["file"]), Scenario.model_validate(keys))
        raise UsageError(f"the scenario of {seen.case} is not here as it was run")

    def _cases_with_its_name(self, seen: Observation) -> Iterator[Case]:
        for name in (seen.case, seen.manifest["file"]):
            with suppress(UsageError):
                yield from (c for c in select_cases(self.project, [name]) if c.id == seen.case)


def _cost(change: CaseChange) -> float:
    """Returns the seconds that the case took on its last good night.

    That figure does not change, so every later night picks the same case and resumes its journal.
    """
    return change.last_good.last.seconds if change.last_good else 0.0


def _as_bug(failure: Failure, seen: Observation) -> Bug:
    lines = [text for _, text in deciding_lines(failure)]
    return Bug(summary(failure), lines, failure.signature, seen.verdict.stage_failed_by(failure))
