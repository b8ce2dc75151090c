"""A bisection's trials, each of which needs a build: fetched in time, and not kept for ever."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from harness import cache
from harness.search.candidates import target_of
from harness.search.journal import Journal
from harness.search.prefetch import Prefetcher
from harness.search.question import Question
from harness.search.repository import Repository
from harness.search.subject import Subject, Wanted
from harness.search.trial import Trial
from harness.search.trials import Trials
from harness.settings import Settings
from harness.targets.eviction import evictable, keep_under
from harness.targets.names import is_commit


class BuildTrials(Trials):
    def __init__(
        self,
        question: Question,
        subject: Subject,
        wanted: Wanted,
        settings: Settings,
        journal: Journal,
        repo: Repository | None,
    ) -> None:
        super().__init__(wanted, journal, question.max_runs, question.max_seconds)
        self._question, self._subject = question, subject
        self._settings, self._repo = settings, repo
        self._prefetcher = Prefetcher()
        self._fetched: set[str] = set()
        self._cached: set[Path] = set()  # as of the last look at its size, which takes seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._prefetcher.stop()
        cache.release_all()

    def try_(self, name: str, may_learn: bool, likely_next: Sequence[str]) -> Trial:
        return self.carry_out(name, may_learn, lambda: self._fetch(name, likely_next))

    def _fetch(self, name: str, likely_next: Sequence[str]) -> Callable[[Wanted], Trial]:
        if name not in self._fetched:
            self._prefetcher.make_way_for(name)
        cache.release_all()
        run = self._subject.prepare(name, self._settings_for(name))
        self._fetched.add(name)
        if not self._question.no_install and evictable() != self._cached:
            keep_under(self._settings.cache_limit)
            self._cached = evictable()
        self._prefetch(likely_next)
        return run

    def _prefetch(self, names: Sequence[str]) -> None:
        if self._question.no_install or self._subject.is_timed:
            return
        if name := next((name for name in names if name not in self._fetched), None):
            settings = self._settings_for(name)
            if not (settings.vllm or "").startswith("python:") or settings.additions:
                self._prefetcher.start(name, settings)

    def _settings_for(self, name: str) -> Settings:
        day = self._settings.dependencies_as_of
        if day is None and self._repo and is_commit(name):
            day = self._repo.describe(name).day
        target = target_of(name, self._question)
        update = {"vllm": target, "dependencies_as_of": day, "results": self._journal.folder}
        return self._settings.model_copy(update=update | {"follow_up": 0.0})
