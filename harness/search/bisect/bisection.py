"""A whole bisection: its journal, its releases, and then the commits between the last two."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from harness.core.errors import UsageError
from harness.core.target_spec import Spec, SpecForm
from harness.core.text import counted, duration, progress
from harness.run.placement import choose_device
from harness.scenario.settings import Settings
from harness.search.belief import CandidateEvidence
from harness.search.bisect.candidates import (
    DATE,
    BisectOptions,
    Candidates,
    Repository,
    commit_row,
    first_row,
    target_of,
)
from harness.search.bisect.conclusion import Conclusion
from harness.search.bisect.stage import BuildTrials, Display, StageResult, sample_row, search_row
from harness.search.strategy import SearchAnswer, SearchOutcome, Strategy, typical_cost
from harness.search.subjects import BugFilter, Subject
from harness.search.trials import Journal, journal_folder, move_journal, open_journal
from harness.targets import wheels
from harness.targets.names import revision_of, short
from harness.targets.patch import snapshot
from harness.targets.resolve import Resolver

_OPEN = (SearchOutcome.OUT_OF_BUDGET, SearchOutcome.ERROR)


@dataclass(frozen=True)
class Estimate:
    candidates: list[str]
    runs: int  # if the bug always shows
    runs_if_flaky: int  # if it shows in half of the runs
    fetches: int


class Bisection:
    def __init__(
        self, question: BisectOptions, subject: Subject, wanted: BugFilter, settings: Settings
    ) -> None:
        if settings.patch:
            settings = settings.model_copy(update={"patch": snapshot(settings.patch)})
        self._question, self._subject, self._wanted = question, subject, wanted
        self._settings, self._device = settings, choose_device(settings)
        self._repo = Repository(question.repo) if question.repo else None
        has_good_end = bool(question.good or question.versions)
        self._strategy = Strategy(question.confidence, question.min_rate, has_good_end)

    def estimate(self) -> Estimate:
        return self._announce(self._first_row(), self._strategy, 0.0)

    def run(self, is_fresh: bool) -> Conclusion:
        question, folder = self._question, self._folder()
        # An earlier release left a command's secrets in the name, before the same digest.
        earlier_name = next(folder.parent.glob(f"*-{folder.name.rpartition('-')[2]}"), None)
        if earlier_name and not folder.exists():
            move_journal(earlier_name, folder)
        # Before there is a folder, so that a mistake leaves nothing behind.
        row = None if folder.exists() and not is_fresh else self._first_row()
        with open_journal(folder, self._subject.masker, is_fresh) as journal:
            row = self._pinned_row(journal, row)
            journal.announce()
            earlier = len(journal.trials)
            trials = BuildTrials(
                question, self._subject, self._wanted, self._settings, journal, self._repo
            )
            with trials, Display(question.find_fix) as display:
                findings = self._stages(row, trials, display)
            if (outcome := findings[-1].answer.outcome) not in _OPEN:
                journal.conclude(outcome)
        title, rate = self._subject.title, self._strategy.min_rate
        is_replay = earlier > 0 and not any(trial.is_run for trial in journal.trials[earlier:])
        return Conclusion(
            question, title, self._settings, findings, journal, self._repo, rate, is_replay
        )

    def _stages(self, row: Candidates, trials: BuildTrials, display: Display) -> list[StageResult]:
        question, repo = self._question, self._repo
        # Whoever asks for samples expects both ends to pass.
        strategy = replace(self._strategy, min_rate=1.0) if question.sample else self._strategy
        first = self._search(row, strategy, trials, display)
        strategy = replace(self._strategy, has_good_end=True)
        if repo is None:
            return [first]
        if first.answer.outcome is SearchOutcome.NOT_REPRODUCED and question.sample:
            commits = row if row.kind == "commit" else commit_row(repo, row.names[0], row.names[-1])
            progress(f"Sampling {counted(len(commits.names) - 2, 'commit')} between the two ends")
            found = sample_row(commits.names, question.sample, trials, display)
            if isinstance(found, SearchOutcome):
                return [first, StageResult(commits, commits.names, SearchAnswer(found))]
            commits = replace(commits, names=commits.names[: found + 1])
            return [first, self._search(commits, strategy, trials, display)]

        good, bad = first.good_side, first.bad_side
        is_narrowed = first.answer.outcome in (SearchOutcome.FOUND, SearchOutcome.UNTESTABLE)
        if row.kind == "commit" or not (is_narrowed and good and bad):
            return [first]
        try:
            if not (revision_of(good) and revision_of(bad)):
                raise UsageError(f"{good} and {bad} are not both releases or commits")
            commits = commit_row(repo, *(good, bad)[:: -1 if question.find_fix else 1])
        except UsageError as error:  # the answer so far is worth more than this mistake
            progress(f"No commits are searched: {error}")
            return [first]
        known_bad = first.names[first.answer.suspects.stop :]
        return [first, self._search(commits, strategy, trials, display, known_bad)]

    def _search(
        self,
        row: Candidates,
        strategy: Strategy,
        trials: BuildTrials,
        display: Display,
        known_bad: list[str] | None = None,
    ) -> StageResult:
        names = row.names[:: -1 if self._question.find_fix else 1]
        beyond = [name for name in known_bad or () if name not in names]
        self._announce(row, strategy, trials.typical_seconds)
        answer = search_row(names, strategy, trials, display, beyond)
        display.show(
            names, CandidateEvidence([*names, *beyond], trials.so_far), trials.so_far, None
        )
        finding = StageResult(row, names, answer)
        is_at_base = row.has_merge_base and {finding.good_side, finding.bad_side} == {
            *row.names[:2]
        }
        if answer.outcome is SearchOutcome.FOUND and is_at_base:
            return replace(finding, answer=replace(answer, outcome=SearchOutcome.MERGE_BASE))
        return finding

    def _announce(self, row: Candidates, strategy: Strategy, seconds: float) -> Estimate:
        names = row.names
        runs, fetches = typical_cost(strategy, len(names), 1.0)
        if_flaky, _ = typical_cost(replace(strategy, min_rate=0.01), len(names), 0.5)

        def cost(count: int) -> str:
            return counted(count, "run") + (f" ({duration(count * seconds)})" if seconds else "")

        progress(f"{counted(len(names), row.kind)}, from {short(names[0])} to {short(names[-1])}")
        if self._question.no_install or all(name.startswith("python:") for name in names):
            fetches = 0
        fetching = f", and up to {counted(fetches, 'build')} to fetch" if fetches else ""
        progress(
            f"Estimate: {cost(runs)} if the bug always shows, {cost(if_flaky)} if it shows "
            f"half of the time{fetching}"
        )
        if self._repo and row.kind != "commit":
            progress("The commits between the last two will take about as many again")
        return Estimate(names, runs, if_flaky, fetches)

    def _first_row(self) -> Candidates:
        question, settings = self._question, self._settings
        nightly = wheels.index_of(Spec(SpecForm.NIGHTLY), self._device, settings.wheel_index)
        row = first_row(question, self._repo, nightly)
        for name in row.names if row.kind == "version" else row.names[-1:]:
            if not question.no_install:  # options that cannot go with it are refused here
                target = target_of(name, question)
                Resolver(settings.model_copy(update={"vllm": target}), self._device)
        return row

    def _pinned_row(self, journal: Journal, row: Candidates | None) -> Candidates:
        """`latest` or `main` must not move under a search, but one that has ended can be old."""
        if journal.header:
            try:
                pinned = TypeAdapter(Candidates).validate_python(journal.header.get("candidates"))
            except ValidationError:
                raise UsageError(f"{journal.file}:1 is damaged; start anew with --fresh") from None
            if not journal.has_answer or pinned == (row := row or self._first_row()):
                return pinned
            journal.set_aside()
        row = row or self._first_row()
        journal.begin(subject=self._subject.title, candidates=asdict(row))
        return row

    def _folder(self) -> Path:
        question = self._question
        has_dates = any(DATE.fullmatch(end or "") for end in question.ends)
        identity = [
            self._subject.identity(),
            [self._wanted.text, self._wanted.any_failure, question.find_fix, question.no_install],
            [question.ends, question.versions, question.image_template],
            has_dates and bool(question.repo),
            self._wanted.bug and self._wanted.bug.signature,
        ]
        return journal_folder(self._settings, "bisect", self._subject.title, identity)
