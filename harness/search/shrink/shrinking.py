"""A whole shrink: its pinned vLLM, its journal, and what it found."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.core.errors import UsageError
from harness.core.kinds import Kind
from harness.core.text import counted, duration, shorten
from harness.run.environment import masker_for
from harness.run.placement import choose_device
from harness.run.requirements import mode_on, require_setting
from harness.scenario.cases import Case
from harness.scenario.settings import Settings
from harness.scenario.writing import (
    Keys,
    as_it_runs,
    as_yaml,
    with_absolute_paths,
    with_key,
    without_masks,
)
from harness.search.runner import Budget, TrialRunner, must_run_here
from harness.search.shrink.cases import StepCases, case_of
from harness.search.shrink.launcher import Launcher, Stopped
from harness.search.shrink.steps import ShrinkStep
from harness.search.strategy import SearchOutcome
from harness.search.subjects import BugFilter, CaseSubject, prepare_trial
from harness.search.trial import Trial, TrialResult, count_runs, other_failures
from harness.search.trials import Journal, Prepare, Trials, journal_folder, open_journal
from harness.targets.models import choose_model

USUAL_LAUNCHES = 100


class ShrinkOutcome(StrEnum):
    """How a shrink ended."""

    SMALLEST = "smallest"
    OUT_OF_BUDGET = "out-of-budget"
    NOT_REPRODUCED = "not-reproduced"
    ERROR = "error"


@dataclass(frozen=True)
class NecessaryPart:
    """A change to the smallest case after which the bug did not show."""

    change: str
    result: TrialResult
    runs: int
    reason: str

    def __str__(self) -> str:
        if self.result is TrialResult.CLEAN and not self.reason:
            return f"passes {self.change} ({counted(self.runs, 'run')})"
        reason = shorten(self.reason, 240)
        return f"{self.change}, it {reason}" if self.runs else f"not tried {self.change}: {reason}"


def need_of(change: str, trials: list[Trial]) -> NecessaryPart:
    runs = [trial for trial in trials if trial.is_run]
    telling = next((trial for trial in runs if trial.reason), (runs or trials)[-1])
    return NecessaryPart(change, telling.result, count_runs(runs), telling.reason)


@dataclass(frozen=True)
class ShrinkResult:
    """What a shrink found, as a scenario file, as text and as JSON."""

    ending: ShrinkOutcome
    case: Case
    vllm: str
    keys: Keys
    proof: Trial | None  # in which these keys showed the bug
    trouble: str  # why they did not
    needs: list[NecessaryPart]
    needless: list[str]
    record: tuple[int, int]
    runs: list[Trial]
    folder: Path

    @property
    def exit_code(self) -> int:
        return {ShrinkOutcome.SMALLEST: 0, ShrinkOutcome.ERROR: 3}.get(self.ending, 1)

    @cached_property
    def scenario(self) -> str | None:
        if not (self.proof and self.proof.bug):
            return None
        masker = masker_for(self.case.scenario)
        keys = without_masks(masker.value(with_absolute_paths(self.keys, self.case.file.parent)))
        heading = [f"Shrunk from {self.case.id}. On {self.vllm}: {self.proof.bug.summary}"]
        return as_yaml(keys, heading)

    def lines(self) -> Iterator[str]:
        yield from self._outcome()
        if others := other_failures(self.runs):
            yield "What else failed in these runs:"
        for other in others:
            yield f"  {shorten(other.summary, 240)}"
            yield f"    in {counted(other.runs, 'run')}, first in {other.recording}"

    def _outcome(self) -> Iterator[str]:
        spent = sum(trial.seconds for trial in self.runs)
        runs, launches = count_runs(self.runs), len(self.runs)
        servers = f" on {counted(launches, 'server')}" if launches < runs else ""
        cost = f"{counted(runs, 'run')}{servers} in {duration(spent)}"
        if self.scenario is None:
            what = (
                "could not be run"
                if self.ending is ShrinkOutcome.ERROR
                else "has not shown the bug"
            )
            yield f"{self.case.id} {what} ({cost})" + (f": {self.trouble}" if self.trouble else "")
            return
        yield {
            ShrinkOutcome.SMALLEST: f"The smallest case with the bug, after {cost}:",
            ShrinkOutcome.OUT_OF_BUDGET: f"The budget is spent ({cost}); "
            "run it again with a larger one. "
            "The smallest case so far:",
            ShrinkOutcome.ERROR: f"The machine kept failing ({cost}). The smallest case so far:",
        }[self.ending]
        yield from ("", self.scenario)
        for title, entries in (("What it needs:", self.needs), ("It also shows:", self.needless)):
            yield from [title, *(f"  {entry}" for entry in entries)] if entries else ()
        hits, misses = self.record
        if misses:
            yield f"It is flaky: cases that have it showed it in {hits} of {hits + misses} runs."

    def as_json(self) -> dict[str, Any]:
        bug = self.proof and self.proof.bug
        return {
            "outcome": self.ending,
            "scenario": self.scenario,
            "error": bug and bug.summary,
            "signature": bug and bug.signature,
            "recording": self.proof and self.proof.recording,
            "needs": [asdict(need) for need in self.needs],
            "needless": self.needless,
            "other_failures": [asdict(other) for other in other_failures(self.runs)],
            "runs": count_runs(self.runs),
            "launches": len(self.runs),
            "hits": self.record[0],
            "misses": self.record[1],
        }


@dataclass(frozen=True)
class ShrinkOptions:
    """The confidence and the budget of a shrink."""

    confidence: float
    min_rate: float
    max_runs: int | None
    max_seconds: float | None
    keeps_servers: bool = True


class Shrinking:
    """One shrink of one case, on one vLLM and with a journal."""

    def __init__(
        self, case: Case, bug_filter: BugFilter, options: ShrinkOptions, settings: Settings
    ) -> None:
        self._case, self._bug_filter, self._options = case, bug_filter, options
        self._settings = settings
        # The keys of each trial name the model to run, so --tiny must not replace it again.
        self._runner = TrialRunner(settings.model_copy(update={"tiny": False}))
        self._subject = CaseSubject(case)

    def run(self, is_fresh: bool) -> ShrinkResult:
        with must_run_here(self._case):
            start = ShrinkStep("as it is", self._as_it_runs_here())
            prepared = self._runner.prepare(case_of(self._case, start))
        target = prepared.target
        build = [target.spec, target.packages, target.image_id, [p.digest for p in target.patches]]
        folder = self._folder([build, prepared.model.revision])
        self._runner.record_under(folder)
        with open_journal(folder, self._subject.masker, is_fresh) as journal:
            if journal.header is None:
                journal.begin(subject=self._case.id, vllm=target.spec)
            journal.announce()
            cases = StepCases(self._case, target.version, prepared.model.has_experts)
            return self._search(start, journal, cases, target.spec)

    def _search(
        self, start: ShrinkStep, journal: Journal, cases: StepCases, vllm: str
    ) -> ShrinkResult:
        options = self._options
        budget = Budget(options.max_runs, options.max_seconds, USUAL_LAUNCHES)
        trials = Trials(self._bug_filter, journal, budget, options.keeps_servers)
        launcher = Launcher(
            start, cases, trials, self._prepare, options.confidence, options.min_rate
        )
        reduction, evidence = launcher.reduction, launcher.oracle.evidence
        ending = ShrinkOutcome.SMALLEST
        try:
            if not launcher.oracle.shows_at_all(start):
                runs = [trial for trial in evidence.trials_of(start.name) if trial.is_run]
                can_tell = any(not trial.is_unproven for trial in runs)
                ending = ShrinkOutcome.NOT_REPRODUCED if can_tell else ShrinkOutcome.ERROR
            elif trials.bug and trials.bug.summary.startswith(Kind.TOO_SLOW):
                raise UsageError("it only misses its `limits`, which a smaller case would too")
            else:
                reduction.run()
        except Stopped as stop:
            ending = (
                ShrinkOutcome.ERROR
                if stop.outcome is SearchOutcome.ERROR
                else ShrinkOutcome.OUT_OF_BUDGET
            )
        reduction.back_to_proof()
        own = evidence.trials_of(reduction.smallest.name)
        needs = [need_of(step.label, evidence.trials_of(step.name)) for step in reduction.refused]
        if ending is ShrinkOutcome.SMALLEST and any(
            need.result is TrialResult.ERROR for need in needs
        ):
            ending = ShrinkOutcome.ERROR
        return ShrinkResult(
            ending=ending,
            case=self._case,
            vllm=vllm,
            keys=reduction.smallest.keys,
            proof=evidence.proof_of(reduction.smallest.name),
            trouble=next((trial.reason for trial in reversed(own) if trial.reason), ""),
            needs=needs,
            needless=[*reduction.taken.values()],
            record=evidence.record,
            runs=trials.runs,
            folder=journal.folder,
        )

    def _as_it_runs_here(self) -> Keys:
        """Returns the scenario's keys with the model and the mode that this machine would use."""
        scenario, device = self._case.scenario, choose_device(self._settings)
        chosen = choose_model(self._case, device, self._settings.tiny)
        for role in self._case.by_role:
            require_setting(role.scenario, chosen, device, self._settings.share_gpu)
            mode_on(device, role.scenario)  # raises where the mode cannot be had
        keys = as_it_runs(scenario, chosen != scenario.model, device)
        return with_key(keys, ("stand_in",), None)

    def _prepare(self, name: str, step: ShrinkStep, *further: ShrinkStep) -> Prepare:
        return lambda: prepare_trial(self._runner, name, case_of(self._case, step, *further))

    def _folder(self, build: object) -> Path:
        bug_filter = [
            self._bug_filter.text,
            self._bug_filter.bug and self._bug_filter.bug.signature,
        ]
        identity = [self._subject.identity(), bug_filter, build]
        return journal_folder(self._settings, "shrink", self._case.id, identity)
