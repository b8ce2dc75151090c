"""One stage of a bisection: fetching its candidates, their trials and the live table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Self

from harness.core import cache, live_view
from harness.core.errors import CannotRunHere, MachineError
from harness.core.text import duration, printable, progress, shorten
from harness.run.placement import backend_for, choose_device
from harness.scenario.settings import Settings
from harness.search.belief import Belief, CandidateEvidence
from harness.search.bisect.builds import Prefetcher
from harness.search.bisect.candidates import BisectOptions, Candidates, Repository, target_of
from harness.search.runner import Budget, trial_settings
from harness.search.strategy import SearchAnswer, SearchOutcome, Step, Strategy
from harness.search.subjects import BugFilter, CaseSubject, Subject
from harness.search.trial import Trial, TrialResult, count_runs, other_failures
from harness.search.trials import Journal, Trials
from harness.targets.eviction import evictable, keep_under
from harness.targets.names import is_commit, short

USUAL_LAUNCHES = 300
_MOST_AT_ONCE = 8
_LONG_RUN = 5.0  # after shorter ones, a log would be nothing but tables


class BuildTrials(Trials):
    """A bisection's trials. It fetches each build ahead of time and keeps the cache in bounds."""

    def __init__(
        self,
        options: BisectOptions,
        subject: Subject,
        bug_filter: BugFilter,
        settings: Settings,
        journal: Journal,
        repo: Repository | None,
    ) -> None:
        budget = Budget(options.max_runs, options.max_seconds, USUAL_LAUNCHES)
        super().__init__(bug_filter, journal, budget, options.keeps_servers)
        self._options, self._subject = options, subject
        self._settings, self._repo = settings, repo
        self._prefetcher = Prefetcher()
        self._fetched: set[str] = set()
        self._cached: set[Path] = set()  # as of the last look at its size, which takes seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._prefetcher.stop()
        cache.release_all()

    def room(self) -> int:
        """Returns how many candidates to launch at once."""
        subject, settings, jobs = self._subject, self._settings, self._options.jobs
        if jobs == 1 or subject.is_timed or not isinstance(subject, CaseSubject):
            return 1
        # A trial reports what is wrong with the machine or the case.
        with suppress(CannotRunHere, MachineError):
            backend = backend_for(settings, choose_device(settings))
            share = backend.share(subject.case)
            free = backend.capacity() if jobs else backend.idle_share(subject.case)
            return max(1, int(min(free // share, jobs or _MOST_AT_ONCE, self.launches_left)))
        return 1

    def run_trial(
        self, name: str, may_learn: bool, likely_next: Sequence[str], loads: int = 1
    ) -> Trial:
        """Runs a trial of `name`, and meanwhile fetches the first new one of `likely_next`."""

        def prepare() -> Callable[[BugFilter], Trial]:
            if name not in self._fetched:
                self._prefetcher.make_way_for(name)
            run = self._fetch(name, loads)
            self._fetched.add(name)
            self._prefetch(likely_next)
            return run

        return self.carry_out(name, may_learn, prepare)

    def run_trials(
        self, names: list[str], steps: Sequence[Step], on_trial: Callable[[Trial], None]
    ) -> None:
        """Fetches and runs several candidates at once. Only the bad end says what the bug is."""
        self._prefetcher.stop()
        cache.release_all()
        self._limit_cache()  # or each child would measure it anew
        planned = [
            (names[index], index == len(names) - 1, partial(self._fetch, names[index], loads))
            for index, loads in steps
        ]
        self.carry_out_together(planned, on_trial)

    def _fetch(self, name: str, loads: int) -> Callable[[BugFilter], Trial]:
        cache.release_all()
        run = self._subject.prepare(name, self._settings_for(name), loads)
        self._limit_cache()
        return run

    def _limit_cache(self) -> None:
        if not self._options.no_install and evictable() != self._cached:
            keep_under(self._settings.cache_limit)
            self._cached = evictable()

    def _prefetch(self, names: Sequence[str]) -> None:
        if self._options.no_install or self._subject.is_timed:
            return
        if name := next((name for name in names if name not in self._fetched), None):
            settings = self._settings_for(name)
            if not (settings.vllm or "").startswith("python:") or settings.additions:
                self._prefetcher.start(name, settings)

    def _settings_for(self, name: str) -> Settings:
        day = self._settings.dependencies_as_of
        if day is None and self._repo and is_commit(name):
            day = self._repo.describe(name).day
        target = target_of(name, self._options)
        return trial_settings(
            self._settings, vllm=target, dependencies_as_of=day, results=self._journal.folder
        )


class Display:
    """The table of candidates and their evidence.

    A terminal has it redrawn in place. A log gets it again before each long run.
    """

    def __init__(self, find_fix: bool) -> None:
        self._find_fix = find_fix
        self._open = ExitStack()
        self._is_live = False

    def __enter__(self) -> Self:
        self._open.enter_context(live_view.live_view())
        self._open.callback(live_view.show_rows, "table", "")
        self._is_live = live_view.is_live()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def show(
        self,
        names: list[str],
        evidence: CandidateEvidence,
        trials: Sequence[Trial],
        running: Sequence[int],
    ) -> None:
        is_due = not running or (trials and trials[-1].seconds > _LONG_RUN)
        if not (self._is_live or is_due):
            return
        text = printable("\n".join(self._lines(names, evidence, trials, running)))
        if self._is_live:
            live_view.show_rows("table", text if running else "")
        if not (running and self._is_live):
            progress(f"\n{text}\n")

    def report(self, trial: Trial, runs: int) -> None:
        label = f"Runs {runs - trial.loads + 1} to {runs}" if trial.loads > 1 else f"Run {runs}"
        label = label if trial.is_run else "Not counted"
        took = f" in {duration(trial.seconds)}" if trial.has_run else ""
        if trial.loads > 1:
            took += (
                " on one server"
                if trial.result is TrialResult.CLEAN
                else " on one server, at the end"
            )
        reason = f": {shorten(' '.join(trial.reason.split()), 400)}" if trial.reason else ""
        progress(f"{label}: {short(trial.candidate)} {trial.result}{took}{reason}")
        for other in trial.others:
            if other.summary not in trial.reason:
                progress(f"  also: {shorten(other.summary, 400)}")

    def _lines(
        self,
        names: list[str],
        evidence: CandidateEvidence,
        trials: Sequence[Trial],
        running: Sequence[int],
    ) -> Iterator[str]:
        hits, misses = evidence.hits, evidence.misses
        chances = Belief(evidence).culprit if hits.any() else None
        last = {trial.candidate: trial for trial in trials}

        def state(index: int) -> int | str:
            if hits[index] + misses[index] or index in (0, len(names) - 1, *running):
                return index
            return "untestable" if evidence.is_closed[index] else "untried"

        rows = []
        for kind, group in groupby(range(len(names)), state):
            first, *rest = indices = list(group)
            trial, chance = last.get(names[first]), ""
            if chances is not None and (mass := chances[first : indices[-1] + 1].sum()) >= 0.0005:
                chance = f"{mass:.1%}"
            note = "running" if first in running else "untestable" if kind == "untestable" else ""
            if trial and not rest and trial.result in (TrialResult.UNTESTABLE, TrialResult.ERROR):
                note = f"{trial.result}: {shorten(' '.join(trial.reason.split()), 90)}"
            elif evidence.one_offs[first] and not rest:
                note = note or "and one failure that never came again"
            runs = hits[first] + misses[first]
            if runs and (
                others := other_failures(t for t in trials if t.candidate == names[first])
            ):
                also = f"also fails: {shorten(' '.join(others[0].summary.split()), 90)}"
                note = f"{note}; {also}" if note else also
            name = f"… {len(indices)} more" if rest else short(names[first])
            rows.append((name, f"{hits[first]} of {runs}" if runs else "", chance, note))
        heading = ("candidate", "shows it", "last bad" if self._find_fix else "first bad", "")
        width = max(len(cells[0]) for cells in (heading, *rows))
        for name, shown, chance, note in (heading, *rows[:: -1 if self._find_fix else 1]):
            yield f"  {name:<{width}}  {shown:>9}  {chance:>9}  {note}".rstrip()


@dataclass(frozen=True)
class StageResult:
    """The candidates and the answer of one stage, which is among releases or among commits."""

    candidates: Candidates
    names: list[str]  # from the good end to the bad end
    answer: SearchAnswer

    @property
    def good_side(self) -> str | None:
        start = self.answer.suspects.start
        return self.names[start - 1] if start else None

    @property
    def bad_side(self) -> str | None:
        return self.names[self.answer.suspects[-1]] if self.answer.suspects else None


def search_candidates(
    names: list[str],
    strategy: Strategy,
    trials: BuildTrials,
    display: Display,
    known_bad: Sequence[str] = (),
) -> SearchAnswer:
    """Runs trials until the strategy has an answer or the search has to stop.

    `known_bad` lie beyond the bad end. Their runs tell how often the bug shows.
    """

    def note(trial: Trial) -> None:
        display.report(trial, count_runs(trials.so_far))

    while True:
        evidence = CandidateEvidence([*names, *known_bad], trials.so_far)
        if not evidence.trusts_later_loads:
            trials.set_later_loads_aside()
        room = trials.room()
        strategy = replace(strategy, costs=trials.costs, most_loads=trials.most_loads(room))
        if isinstance(step := strategy.next_step(evidence), SearchAnswer):
            break
        if reason := trials.reason_to_stop():
            return strategy.so_far(evidence, reason)
        steps = strategy.next_steps(evidence, room)
        display.show(names, evidence, trials.so_far, [other.candidate for other in steps])
        if len(steps) > 1:
            trials.run_trials(names, steps, note)
        else:
            likely_next = [names[other.candidate] for other in strategy.next_steps(evidence, 3)]
            note(
                trials.run_trial(names[step.candidate], step.candidate > 0, likely_next, step.loads)
            )

    # What the machine kept from running was not shown to be untestable.
    in_doubt = {
        SearchOutcome.BAD_END_UNTESTABLE: names[-1:],
        SearchOutcome.UNTESTABLE: [names[index] for index in step.suspects[:-1]],
    }.get(step.outcome, [])
    last_results = {trial.candidate: trial.result for trial in trials.so_far}
    if any(last_results.get(name) is TrialResult.ERROR for name in in_doubt):
        return replace(step, outcome=SearchOutcome.ERROR)
    return step


def sample_commits(
    names: list[str], count: int, trials: BuildTrials, display: Display
) -> int | SearchOutcome:
    """Tries commits between two passing ends. Returns the first to show the bug, or why not."""
    evidence, inner = CandidateEvidence(names, trials.so_far), set(names[1:-1])
    spread = list(_ever_finer(0, len(names) - 1))
    while True:
        runs = [trial for trial in trials.runs if trial.candidate in inner]
        if shown := next((t for t in runs if t.result is TrialResult.REPRODUCED), None):
            return evidence.position[shown.candidate]
        order = sorted(
            (index for index in spread if not evidence.is_closed[index]),
            key=lambda index: evidence.misses[index],
        )
        if len(runs) >= count or not order:
            return SearchOutcome.NOT_REPRODUCED
        if reason := trials.reason_to_stop():
            return reason
        display.show(names, evidence, trials.so_far, running=order[:1])
        trial = trials.run_trial(names[order[0]], True, [names[index] for index in order[1:2]])
        evidence.add(trial)
        display.report(trial, count_runs(trials.so_far))


def _ever_finer(first: int, last: int) -> Iterator[int]:
    """Yields the middle index, then the middles of the halves, and so on."""
    spans = [(first, last)]
    for low, high in spans:
        if high - low > 1:
            yield (middle := (low + high) // 2)
            spans += [(low, middle), (middle, high)]
