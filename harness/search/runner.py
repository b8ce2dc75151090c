"""What bisect, compare, shrink and explore share to run their trials."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from harness.analysis.reports.attempt import Attempt
from harness.backends.backend import Backend
from harness.backends.base import Runtime
from harness.core.errors import CannotRunHere, MachineError
from harness.core.target import Target
from harness.core.text import progress
from harness.run.interrupts import signals_interrupt
from harness.run.placement import PreparedCase, choose_device
from harness.run.results import ResultsFolder
from harness.run.session import Session
from harness.scenario.cases import Case
from harness.scenario.settings import Settings, require_launches
from harness.targets.nvidia_driver import driver_for
from harness.targets.resolve import Resolver


class TrialRunner:
    """Runs the cases of a search on one vLLM.

    The vLLM is resolved once, so `nightly` does not move between trials. A search over several
    vLLMs has a runner for each, and gives them all the same results folder.
    """

    def __init__(
        self,
        settings: Settings,
        results: ResultsFolder | None = None,
        backend: Backend | None = None,
    ) -> None:
        """Raises UsageError for settings that cannot work. Touches nothing yet."""
        require_launches(settings, "a search")
        self._session = Session(trial_settings(settings), results, backend)
        self.results = self._session.results

    def record_under(self, folder: Path) -> None:
        """Puts the results folder inside `folder`. Call it before the first run."""
        self.results.folder = folder / self.results.folder.name

    def prepare(self, case: Case) -> PreparedCase:
        """Fetches the vLLM and the model, and raises what would make a run a skip or an error."""
        return self._session.prepare(case)

    def prepare_parts(self, prepared: PreparedCase) -> None:
        """Fetches what the case's further launches need, such as a reference vLLM."""
        self._session.prepare_parts(prepared)

    def until_deadline(self) -> AbstractContextManager[None]:
        """Interrupts the block at `--deadline`, as `run` does by itself."""
        return signals_interrupt(self._session.deadline)

    def run(self, case: Case) -> Attempt:
        return self._session.run(case)


class Budget:
    """The runs, launches and time that a search may spend. Its clock starts when it is made."""

    def __init__(
        self, max_runs: int | None, max_seconds: float | None, usual_launches: float = math.inf
    ) -> None:
        """`usual_launches` is the limit where the user has set none on runs."""
        self.max_runs = math.inf if max_runs is None else max_runs
        self.max_launches = usual_launches if max_runs is None else math.inf
        self._end = math.inf if max_seconds is None else time.monotonic() + max_seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def allows_another(self, runs_so_far: int, seconds: float) -> bool:
        """Returns whether one more run, of about `seconds`, fits."""
        return runs_so_far < self.max_runs and seconds <= self.seconds_left


def trial_settings(settings: Settings, **changes: object) -> Settings:
    """Returns the settings without follow-up runs, which every failing trial would pay for."""
    return settings.model_copy(update={"follow_up": 0.0, **changes})


def resolve_target(settings: Settings) -> tuple[Target, Runtime]:
    """Fetches or installs the vLLM of the settings, where there is no case to prepare."""
    device = choose_device(settings)
    return Resolver(settings, device).resolve(driver_for(settings, device))


@contextmanager
def must_run_here(case: Case) -> Iterator[None]:
    """Turns a skip into an error, for the case that a whole search starts from."""
    try:
        yield
    except CannotRunHere as reason:
        raise MachineError(f"{case.id} cannot run here: {reason}") from None


@contextmanager
def interruptible(ending: Callable[[], str]) -> Iterator[None]:
    """Lets a signal stop a search, and says so. `ending` gives the rest of that message."""
    try:
        with signals_interrupt():
            yield
    except KeyboardInterrupt:
        progress(f"Interrupted. Nothing is left running{ending()}")
        raise
