"""A whole bisection: its journal, its releases, and then the commits between the last two."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from harness.backends.backend import find_backend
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
    commits_between,
    first_candidates,
    target_of,
)
from harness.search.bisect.conclusion import Conclusion
from harness.search.bisect.stage import (
    BuildTrials,
    Display,
    StageResult,
    sample_commits,
    search_candidates,
)
from harness.search.strategy import SearchAnswer, SearchOutcome, Strategy, typical_cost
from harness.search.subjects import BugFilter, Subject
from harness.search.trial import Trial
from harness.search.trials import Journal, journal_folder, move_journal, open_journal
from harness.targets import wheels
from harness.targets.names import revision_of, short
from harness.targets.patch import snapshot
from harness.targets.resolve import Resolver

_OPEN = (SearchOutcome.OUT_OF_BUDGET, SearchOutcome.ERROR)


@dataclass(frozen=True)
class Estimate:
    """What a bisection is expected to cost, as `--estimate` prints it."""

    candidates: list[str]
    runs: int  # if the bug always shows
    runs_if_flaky: int  # if it shows in half of the runs
    fetches: int


class Bisection:
    """One bisection. It searches the releases first, and then the commits between two of them."""

    def __init__(
        self, options: BisectOptions, subject: Subject, bug_filter: BugFilter, settings: Settings
    ) -> None:
        if settings.patch:
            settings = settings.model_copy(update={"patch": snapshot(settings.patch)})
        self._options, self._subject, self._bug_filter = options, subject, bug_filter
        self._settings, self._device = settings, choose_device(settings)
        self._repo = Repository(options.repo) if options.repo else None
        has_good_end = bool(options.good or options.versions)
        self._strategy = Strategy(options.confidence, options.min_rate, has_good_end)

    def estimate(self) -> Estimate:
        return self._announce(self._first_candidates(), self._strategy, 0.0)

    def run(self, is_fresh: bool, known: Sequence[Trial] = ()) -> Conclusion:
        """`known` are runs that were made elsewhere. They are evidence, and cost nothing."""
        options, folder = self._options, self._folder()
        # An earlier release left a command's secrets in the name, before the same digest.
        earlier_name = next(folder.parent.glob(f"*-{folder.name.rpartition('-')[2]}"), None)
        if earlier_name and not folder.exists():
            move_journal(earlier_name, folder)
        # Before there is a folder, so that a mistake leaves nothing behind.
        candidates = None if folder.exists() and not is_fresh else self._first_candidates()
        with open_journal(folder, self._subject.masker, is_fresh) as journal:
            candidates = self._pinned_candidates(journal, candidates)
            journal.announce()
            earlier = len(journal.trials)
            journal.borrow(known)
            trials = BuildTrials(
                options, self._subject, self._bug_filter, self._settings, journal, self._repo
            )
            with trials, Display(options.find_fix) as display:
                stages = self._stages(candidates, trials, display)
            if (outcome := stages[-1].answer.outcome) not in _OPEN:
                journal.conclude(outcome)
        title, rate = self._subject.title, self._strategy.min_rate
        is_replay = earlier > 0 and not any(trial.is_run for trial in journal.trials[earlier:])
        return Conclusion(
            options, title, self._settings, stages, journal, self._repo, rate, is_replay
        )

    def _stages(
        self, candidates: Candidates, trials: BuildTrials, display: Display
    ) -> list[StageResult]:
        """Runs the first search and, with a clone of vLLM, a second one among commits."""
        options, repo = self._options, self._repo
        # Whoever asks for samples expects both ends to pass.
        strategy = replace(self._strategy, min_rate=1.0) if options.sample else self._strategy
        first = self._search(candidates, strategy, trials, display)
        strategy = replace(self._strategy, has_good_end=True)
        if repo is None:
            return [first]
        if first.answer.outcome is SearchOutcome.NOT_REPRODUCED and options.sample:
            commits = candidates
            if commits.kind != "commit":
                commits = commits_between(repo, candidates.names[0], candidates.names[-1])
            progress(f"Sampling {counted(len(commits.names) - 2, 'commit')} between the two ends")
            found = sample_commits(commits.names, options.sample, trials, display)
            if isinstance(found, SearchOutcome):
                return [first, StageResult(commits, commits.names, SearchAnswer(found))]
            commits = replace(commits, names=commits.names[: found + 1])
            return [first, self._search(commits, strategy, trials, display)]

        good, bad = first.good_side, first.bad_side
        is_narrowed = first.answer.outcome in (SearchOutcome.FOUND, SearchOutcome.UNTESTABLE)
        if candidates.kind == "commit" or not (is_narrowed and good and bad):
            return [first]
        try:
            if not (revision_of(good) and revision_of(bad)):
                raise UsageError(f"{good} and {bad} are not both releases or commits")
            commits = commits_between(repo, *(good, bad)[:: -1 if options.find_fix else 1])
        except UsageError as error:  # the answer so far is worth more than this mistake
            progress(f"No commits are searched: {error}")
            return [first]
        known_bad = first.names[first.answer.suspects.stop :]
        return [first, self._search(commits, strategy, trials, display, known_bad)]

    def _search(
        self,
        candidates: Candidates,
        strategy: Strategy,
        trials: BuildTrials,
        display: Display,
        known_bad: list[str] | None = None,
    ) -> StageResult:
        names = candidates.names[:: -1 if self._options.find_fix else 1]
        beyond = [name for name in known_bad or () if name not in names]
        self._announce(candidates, strategy, trials.typical_seconds)
        answer = search_candidates(names, strategy, trials, display, beyond)
        display.show(names, CandidateEvidence([*names, *beyond], trials.so_far), trials.so_far, ())
        stage = StageResult(candidates, names, answer)
        sides = {stage.good_side, stage.bad_side}
        is_at_base = candidates.has_merge_base and sides == set(candidates.names[:2])
        if answer.outcome is SearchOutcome.FOUND and is_at_base:
            return replace(stage, answer=replace(answer, outcome=SearchOutcome.MERGE_BASE))
        return stage

    def _announce(self, candidates: Candidates, strategy: Strategy, seconds: float) -> Estimate:
        """Prints the candidates and the expected cost. `seconds` is the length of a run, or 0."""
        names = candidates.names
        runs, fetches = typical_cost(strategy, len(names), 1.0)
        if_flaky, _ = typical_cost(replace(strategy, min_rate=0.01), len(names), 0.5)

        def cost(count: int) -> str:
            return counted(count, "run") + (f" ({duration(count * seconds)})" if seconds else "")

        progress(
            f"{counted(len(names), candidates.kind)}, from {short(names[0])} to {short(names[-1])}"
        )
        if self._options.no_install or all(name.startswith("python:") for name in names):
            fetches = 0
        fetching = f", and up to {counted(fetches, 'build')} to fetch" if fetches else ""
        progress(
            f"Estimate: {cost(runs)} if the bug always shows, {cost(if_flaky)} if it shows "
            f"half of the time{fetching}"
        )
        if self._repo and candidates.kind != "commit":
            progress("The commits between the last two will take about as many again")
        return Estimate(names, runs, if_flaky, fetches)

    def _first_candidates(self) -> Candidates:
        options, settings = self._options, self._settings
        nightly = wheels.index_of(Spec(SpecForm.NIGHTLY), self._device, settings.wheel_index)
        is_here = not find_backend(self._settings.runtime).sends_files
        candidates = first_candidates(options, self._repo, nightly, is_here)
        for name in candidates.names if candidates.kind == "version" else candidates.names[-1:]:
            if not options.no_install:  # options that cannot go with it are refused here
                target = target_of(name, options)
                Resolver(settings.model_copy(update={"vllm": target}), self._device)
        return candidates

    def _pinned_candidates(self, journal: Journal, candidates: Candidates | None) -> Candidates:
        """Returns the journal's candidates, so that `latest` or `main` does not move mid-search.

        A finished search whose ends have moved since is started anew.
        """
        if journal.header:
            try:
                pinned = TypeAdapter(Candidates).validate_python(journal.header.get("candidates"))
            except ValidationError:
                raise UsageError(f"{journal.file}:1 is damaged; start anew with --fresh") from None
            if not journal.has_answer:
                return pinned
            candidates = candidates or self._first_candidates()
            if candidates == pinned:
                return pinned
            journal.set_aside()
        candidates = candidates or self._first_candidates()
        journal.begin(subject=self._subject.title, candidates=asdict(candidates))
        return candidates

    def _folder(self) -> Path:
        options, bug_filter = self._options, self._bug_filter
        has_dates = any(DATE.fullmatch(end or "") for end in options.ends)
        identity = [
            self._subject.identity(),
            [bug_filter.text, bug_filter.any_failure, options.find_fix, options.no_install],
            [options.ends, options.versions, options.image_template],
            has_dates and bool(options.repo),
            bug_filter.bug and bug_filter.bug.signature,
        ]
        return journal_folder(self._settings, "bisect", self._subject.title, identity)
