"""The trials of a search, and the journal from which it resumes."""

import json
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from harness.core import cache
from harness.core.errors import (
    CannotRunHere,
    MachineError,
    UnavailableError,
    UsageError,
    WouldNotStart,
)
from harness.core.recording.format import require_readable, write_atomically
from harness.core.recording.secrets import Masker, secrets_in
from harness.core.text import counted, progress, read_text
from harness.core.verdict import Check
from harness.run.children import side_by_side
from harness.run.environment import forwarded_variables
from harness.run.placement import choose_device
from harness.run.results import folder_name
from harness.scenario.options import OF_A_WHOLE_RUN
from harness.scenario.settings import Settings
from harness.search.belief import TRIES
from harness.search.runner import Budget
from harness.search.strategy import Costs, SearchOutcome
from harness.search.subjects import BugFilter, filtered_again
from harness.search.trial import (
    Bug,
    OtherFailure,
    Trial,
    TrialResult,
    count_runs,
    once_known,
    own_launches,
)
from harness.targets.names import short

JOURNAL_FORMAT = 1
_FILE = "journal.jsonl"
_TRIAL = TypeAdapter(Trial)


# Fetches what a trial needs, and returns the function that runs it.
Prepare = Callable[[], Callable[[BugFilter], Trial]]
_PAUSES = (1.0, 10.0)  # before the second and the third try, for a passing fault to pass
_NO_BEARING = {"vllm", "results", "scenarios", "cache-limit", "rules", "device", *OF_A_WHOLE_RUN}
_NO_BEARING |= {"server-log", "server-log-command"}


class Journal:
    """A search's file of JSON lines: a header, each trial, and the answer.

    Each line is on disk before the next trial begins.
    """

    def __init__(self, folder: Path, masker: Masker) -> None:
        self.folder, self.file = folder, folder / _FILE
        self.header: dict[str, Any] | None = None
        self.trials: list[Trial] = []
        self.has_answer = False  # and no trial since
        self._masker = masker

    def begin(self, **header: Any) -> None:
        self.header = {"kind": "search", "format": JOURNAL_FORMAT, **header}
        self._append(self.header)

    def announce(self) -> None:
        progress(f"Journal: {self.file}")
        if self.trials:
            progress(f"Resuming after {counted(count_runs(self.trials), 'run')}")

    def borrow(self, trials: Iterable[Trial]) -> None:
        """Adds the evidence of runs that were made elsewhere, each recording only once."""
        had = len(self.trials)
        for trial in trials:
            is_new = all(trial.recording != other.recording for other in self.trials)
            if is_new and trial.result in (TrialResult.REPRODUCED, TrialResult.CLEAN):
                self.add(replace(trial, is_borrowed=True))
        if added := len(self.trials) - had:
            progress(f"Starting from {counted(added, 'earlier run')}")

    def add(self, trial: Trial) -> None:
        fields = self._masked(_TRIAL.dump_python(trial, mode="json", exclude_none=True))
        self._append({"kind": "trial", **fields})
        self._keep(_TRIAL.validate_python(fields))
        self.has_answer = False

    def conclude(self, outcome: str) -> None:
        if not self.has_answer:
            self._append({"kind": "answer", "outcome": outcome})
        self.has_answer = True

    def set_aside(self) -> None:
        """Renames the file, so that the search starts anew and nothing is lost."""
        if self.file.exists():
            kept = self.folder / f"journal-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.jsonl"
            progress(f"Starting anew. The earlier journal is now {self.file.rename(kept)}")
        self.header, self.trials, self.has_answer = None, [], False

    def read(self) -> None:
        """Loads the file, without the trials that never ran: their cause may be fixed by now."""
        *lines, torn = self.file.read_bytes().split(b"\n") if self.file.exists() else [b""]
        for number, line in enumerate(lines, 1):
            try:
                self._take(json.loads(line))
            except (ValueError, TypeError, KeyError) as error:
                raise UsageError(
                    f"{self.file}:{number}: this line is damaged. Remove it, or start anew "
                    "with --fresh"
                ) from error
        if torn:  # by a kill in the middle of a write
            os.truncate(self.file, self.file.stat().st_size - len(torn))

    def _take(self, entry: dict[str, Any]) -> None:
        if self.header is None:
            require_readable(self.file, entry["format"], JOURNAL_FORMAT)
            self.header = entry
        elif entry["kind"] == "trial":
            # An earlier release masked less.
            trial, self.has_answer = _TRIAL.validate_python(self._masked(entry)), False
            if trial.is_run:
                self._keep(trial)
        elif entry["kind"] == "answer":
            self.has_answer = True
            # Whoever runs the search again after this answer has fixed its cause.
            if entry["outcome"] == SearchOutcome.BAD_END_UNTESTABLE:
                self.trials = [t for t in self.trials if t.result is not TrialResult.UNTESTABLE]

    def _keep(self, trial: Trial) -> None:
        if trial.bug and trial.bug.signature:
            self.trials = [once_known(earlier, trial.bug) for earlier in self.trials]
        self.trials.append(trial)

    def _masked(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Masks secrets, except in the candidates' names, by which a trial is found again."""
        names = {key: fields[key] for key in ("candidate", "followers") if key in fields}
        return {**self._masker.value(fields), **names}

    def _append(self, entry: dict[str, Any]) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        with self.file.open("a") as stream:
            stream.write(json.dumps({**entry, "time": now}) + "\n")
            stream.flush()
            os.fsync(stream.fileno())


def journal_folder(settings: Settings, command: str, title: str, identity: list[object]) -> Path:
    """Returns the folder of a search, named by a digest of all that bears on its trials.

    The budget is no part of it, so a search can be resumed with a larger one.
    """
    digest = cache.digest([*identity, circumstances(settings)])
    return settings.results / command / f"{folder_name(title)[:40]}-{digest}"


def move_journal(old: Path, new: Path) -> None:
    """Moves a journal's folder, and updates the paths of the recordings in it."""
    with _lock(old):
        old.rename(new)
        if (file := new / _FILE).exists():
            write_atomically(file, file.read_text().replace(f"/{old.name}/", f"/{new.name}/"))


@contextmanager
def open_journal(folder: Path, masker: Masker, is_fresh: bool = False) -> Iterator[Journal]:
    """Reads the journal in `folder`, and locks it against a second search."""
    folder.mkdir(parents=True, exist_ok=True)
    with _lock(folder):
        journal = Journal(folder, masker)
        if is_fresh:
            journal.set_aside()
        journal.read()
        yield journal


def _lock(folder: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise MachineError(f"the same search is running already, in {folder}") from None


def circumstances(settings: Settings) -> list[object]:
    """Returns all that bears on a trial, beside its subject and its vLLM."""
    template = settings.runtime == "kubernetes" and settings.kubernetes_pod_template
    return [
        {k: v for k, v in forwarded_variables(os.environ).items() if not secrets_in({k: v})},
        _settings_for_journal(settings),
        [choose_device(settings), settings.rules and settings.rules.read_bytes().hex()],
        *([read_text(template, "pod template", 1)] if template else []),
    ]


def _settings_for_journal(settings: Settings) -> dict[str, object]:
    """Returns the settings that differ from their defaults, under the names that 0.1.0 digested.

    The names come from the keys in pyproject.toml, so renaming a field loses no journal.
    """
    keys = settings.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    return {
        "additions" if key == "with" else key.replace("-", "_"): value
        for key, value in keys.items()
        if key not in _NO_BEARING
    }


class Trials:
    """The trials of one search. It carries each out, journals it, and says when to stop."""

    def __init__(
        self, bug_filter: BugFilter, journal: Journal, budget: Budget, keeps_servers: bool = False
    ) -> None:
        self._bug_filter, self._journal, self._budget = bug_filter, journal, budget
        self._keeps_servers, self._errors_in_a_row = keeps_servers, 0
        self._trusts_later_loads = True

    @property
    def so_far(self) -> list[Trial]:
        return self._journal.trials

    @property
    def runs(self) -> list[Trial]:
        return [trial for trial in self.so_far if trial.is_run]

    @property
    def bug(self) -> Bug | None:
        """The bug that the search was given, or else the first that a trial showed."""
        shown = (t.bug for t in self.so_far if t.bug and (self._trusts_later_loads or t.loads == 1))
        return self._bug_filter.bug or next(shown, None)

    def set_later_loads_aside(self) -> None:
        """Keeps no more servers, and forgets a bug that only a used one has shown."""
        self._keeps_servers = self._trusts_later_loads = False

    @property
    def typical_seconds(self) -> float:
        """The length of a launch with one load."""
        seconds = [t.seconds - (t.load_seconds or 0) * (t.loads - 1) for t in self.runs]
        return statistics.median(seconds or [0.0])

    @property
    def costs(self) -> Costs | None:
        """What a launch and a load take, if a healthy server can show the bug in a further load."""
        return self.costs_after(self.runs)

    def costs_after(self, runs: Sequence[Trial]) -> Costs | None:
        """Returns the costs as they were known after these runs."""
        # A bug that was given, such as a recording's, may not say which check it fails.
        bugs = [bug for bug in (self._bug_filter.bug, *(trial.bug for trial in runs)) if bug]
        check = next((bug.check for bug in bugs[:2] if bug.check), None)
        return Costs.of(runs) if self._keeps_servers and (not bugs or check == Check.LOAD) else None

    def most_loads(self, servers: int = 1) -> int:
        """Returns the most loads for each of the next servers."""
        if not (costs := self.costs):
            return 1
        return costs.most_loads(self.runs_left / servers, self.seconds_left)

    @property
    def launches_left(self) -> float:
        return min(self.runs_left, self._budget.max_launches - len(own_launches(self.so_far)))

    @property
    def runs_left(self) -> float:
        return self._budget.max_runs - count_runs(self.so_far)

    @property
    def seconds_left(self) -> float:
        return self._budget.seconds_left

    def reason_to_stop(self) -> SearchOutcome | None:
        # One candidate can be at fault itself. When the next fails too, it is the machine.
        if self._errors_in_a_row >= 2 * TRIES:
            return SearchOutcome.ERROR
        if self.launches_left <= 0 or self.typical_seconds > self.seconds_left:
            return SearchOutcome.OUT_OF_BUDGET
        return None

    def carry_out(self, name: str, may_learn: bool, prepare: Prepare) -> Trial:
        """Prepares and runs one trial. A skip or an error of the machine is journalled too."""
        self._pause_after_errors()
        return self._add(self._try(name, may_learn, prepare))

    def carry_out_together(
        self, planned: Sequence[tuple[str, bool, Prepare]], on_trial: Callable[[Trial], None]
    ) -> None:
        """Does as `carry_out` for each at once, and reports each trial as it ends.

        Until the bug is known, those that may not learn it wait for those that may.
        """
        self._pause_after_errors()
        waiting: list[Trial] = []

        def add(trial: Trial, may_learn: bool) -> None:
            on_trial(self._add(filtered_again(trial, self._filter(may_learn))))

        def on_result(index: int, trial: Trial | MachineError) -> None:
            name, may_learn, _ = planned[index]
            if isinstance(trial, MachineError):
                trial = Trial(name, TrialResult.ERROR, str(trial), has_run=False)
            if self.bug or may_learn:
                add(trial, may_learn)
            else:
                waiting.append(trial)

        side_by_side([(short(one[0]), partial(self._try, *one)) for one in planned], on_result)
        for trial in waiting:
            add(trial, may_learn=False)

    def _filter(self, may_learn: bool) -> BugFilter:
        return replace(self._bug_filter, bug=self.bug, may_learn=may_learn)

    def _pause_after_errors(self) -> None:
        if tries := self._errors_in_a_row % TRIES:
            time.sleep(_PAUSES[tries - 1])

    def _try(self, name: str, may_learn: bool, prepare: Prepare) -> Trial:
        began, fetched = time.monotonic(), None
        try:
            run = prepare()
            fetched = time.monotonic()
            trial = run(self._filter(may_learn))
        # A flag may be newer than the harness. A misspelt one leaves the bad end untestable too.
        except (CannotRunHere, UnavailableError, WouldNotStart) as error:
            trial = Trial(name, TrialResult.UNTESTABLE, str(error), has_run=False)
        except MachineError as error:
            trial = Trial(name, TrialResult.ERROR, str(error), has_run=False)
        waited = (fetched or time.monotonic()) - began
        return replace(trial, fetch_seconds=round(waited, 3))

    def _add(self, trial: Trial) -> Trial:
        # No server would be kept for such a bug, so it might never show again.
        if trial.bug and not self.bug and trial.loads > 1 and trial.bug.check != Check.LOAD:
            trial = replace(
                trial,
                result=TrialResult.UNTESTABLE,
                reason=f"fails after {trial.loads} loads: {trial.reason}",
                others=[OtherFailure(trial.bug.summary, trial.bug.signature), *trial.others],
                bug=None,
            )
        if trial.result is TrialResult.ERROR:
            self._errors_in_a_row += 1
        elif trial.has_run:
            self._errors_in_a_row = 0
        self._journal.add(trial)
        return self.so_far[-1]
