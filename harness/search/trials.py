"""Carrying out trials: running, journalling, and knowing when no more can be had."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from harness.deploy.placement import choose_device
from harness.dialect.options import UnknownFlag
from harness.errors import CannotRunHere, MachineError, UnavailableError
from harness.options import OF_A_WHOLE_RUN
from harness.record.secrets import secrets_in
from harness.run.environment import forwarded_variables
from harness.search.evidence import TRIES
from harness.search.journal import Journal
from harness.search.strategy import Outcome
from harness.search.subject import Wanted
from harness.search.trial import Bug, Result, Trial
from harness.settings import Settings

Prepare = Callable[[], Callable[[Wanted], Trial]]
_PAUSES = (1.0, 10.0)  # before the second and the third try, for a passing fault to pass
_NO_BEARING = {"vllm", "results", "scenarios", "cache-limit", "rules", "device", *OF_A_WHOLE_RUN}


def circumstances(settings: Settings) -> list[object]:
    """All that bears on a trial, beside its subject and its vLLM."""
    return [
        {k: v for k, v in forwarded_variables(os.environ).items() if not secrets_in({k: v})},
        _settings_for_journal(settings),
        [choose_device(settings), settings.rules and settings.rules.read_bytes().hex()],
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
    def __init__(
        self, wanted: Wanted, journal: Journal, max_runs: int, max_seconds: float | None
    ) -> None:
        self._wanted, self._journal = wanted, journal
        self._max_runs, self._max_seconds = max_runs, max_seconds
        self._began = time.monotonic()
        self._errors_in_a_row = 0

    @property
    def so_far(self) -> list[Trial]:
        return self._journal.trials

    @property
    def runs(self) -> list[Trial]:
        return [trial for trial in self.so_far if trial.is_run]

    @property
    def bug(self) -> Bug | None:
        return self._wanted.bug or next((trial.bug for trial in self.so_far if trial.bug), None)

    @property
    def typical_seconds(self) -> float:
        return statistics.median([trial.seconds for trial in self.runs] or [0.0])

    def reason_to_stop(self) -> Outcome | None:
        # One candidate can be at fault itself. When the next fails too, it is the machine.
        if self._errors_in_a_row >= 2 * TRIES:
            return Outcome.ERROR
        next_end = time.monotonic() - self._began + self.typical_seconds
        is_late = self._max_seconds is not None and next_end > self._max_seconds
        return Outcome.OUT_OF_BUDGET if is_late or len(self.runs) >= self._max_runs else None

    def carry_out(self, name: str, may_learn: bool, prepare: Prepare) -> Trial:
        if tries := self._errors_in_a_row % TRIES:
            time.sleep(_PAUSES[tries - 1])
        began, fetched = time.monotonic(), None
        try:
            run = prepare()
            fetched = time.monotonic()
            trial = run(replace(self._wanted, bug=self.bug, may_learn=may_learn))
        # A flag may be newer than the harness. A misspelt one leaves the bad end untestable too.
        except (CannotRunHere, UnavailableError, UnknownFlag) as error:
            trial = Trial(name, Result.UNTESTABLE, str(error), has_run=False)
        except MachineError as error:
            trial = Trial(name, Result.ERROR, str(error), has_run=False)
        if trial.result is Result.ERROR:
            self._errors_in_a_row += 1
        elif trial.has_run:
            self._errors_in_a_row = 0
        waited = (fetched or time.monotonic()) - began
        self._journal.add(replace(trial, fetch_seconds=round(waited, 3)))
        return self.so_far[-1]
