"""A whole shrink: its pinned vLLM, its journal, and what came of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from harness import cache
from harness.deploy.placement import choose_device
from harness.deploy.requirements import mode_on, require_setting
from harness.errors import CannotRunHere, MachineError, UsageError
from harness.kinds import Kind
from harness.models.choice import choose_model
from harness.report.results import Results, folder_name
from harness.run.session import Session
from harness.scenario.cases import Case
from harness.scenario.changes import as_it_runs, with_key
from harness.scenario.schema import Scenario
from harness.scenario.writing import Keys, valid_scenario
from harness.search.case_subject import UNPROVEN, CaseSubject, as_trial
from harness.search.journal import Journal, open_journal
from harness.search.strategy import Outcome
from harness.search.subject import Wanted
from harness.search.trial import Result, Trial
from harness.search.trials import Prepare, Trials, circumstances
from harness.settings import Settings
from harness.shrink.answer import Answer, Ending, need_of
from harness.shrink.oracle import Oracle, Stopped
from harness.shrink.reduction import Reduction
from harness.shrink.steps import Step
from harness.text import counted, progress


@dataclass(frozen=True)
class Terms:
    confidence: float
    min_rate: float
    max_runs: int
    max_seconds: float | None


class Shrinking:
    def __init__(self, case: Case, wanted: Wanted, terms: Terms, settings: Settings) -> None:
        self._case, self._wanted, self._terms = case, wanted, terms
        self._settings = settings
        self._results = Results(settings.results)
        # One for all trials, so that `nightly` stays put. Their keys name the model to run.
        plain = settings.model_copy(update={"follow_up": 0.0, "tiny": False})
        self._session = Session(plain, self._results)
        self._subject = CaseSubject(case)

    def run(self, is_fresh: bool) -> Answer:
        try:
            start = Step("as it is", self._as_it_runs_here())
            prepared = self._session.prepare(self._case_of(start.keys))
        except CannotRunHere as reason:
            raise MachineError(f"{self._case.id} cannot run here: {reason}") from None
        target = prepared.target
        build = [target.spec, target.packages, target.image_id, [p.digest for p in target.patches]]
        folder = self._folder([build, prepared.model.revision])
        self._results.folder = folder / self._results.folder.name
        with open_journal(folder, self._subject.masker, is_fresh) as journal:
            if journal.header is None:
                journal.begin(subject=self._case.id, vllm=target.spec)
            progress(f"Journal: {journal.file}")
            if journal.trials:
                progress(f"Resuming after {counted(len(journal.trials), 'run')}")
            return self._search(start, journal, prepared.model.has_experts, target.spec)

    def _search(self, start: Step, journal: Journal, has_experts: bool, vllm: str) -> Answer:
        terms, folder = self._terms, self._case.file.parent
        trials = Trials(self._wanted, journal, terms.max_runs, terms.max_seconds)
        oracle = Oracle(trials, self._prepare)

        def is_valid(keys: Keys) -> bool:
            return valid_scenario(keys, folder) is not None

        reduction = Reduction(start, oracle, is_valid, has_experts, terms.confidence)
        ending = Ending.SMALLEST
        try:
            if not oracle.shows_at_all(start, terms.confidence, terms.min_rate):
                runs = [trial for trial in oracle.trials_of(start) if trial.is_run]
                can_tell = any(not trial.reason.startswith(UNPROVEN) for trial in runs)
                ending = Ending.NOT_REPRODUCED if can_tell else Ending.ERROR
            elif trials.bug and trials.bug.summary.startswith(Kind.TOO_SLOW):
                raise UsageError("it only misses its `limits`, which a smaller case would too")
            else:
                reduction.run()
        except Stopped as stop:
            ending = Ending.ERROR if stop.outcome is Outcome.ERROR else Ending.OUT_OF_BUDGET
        own = oracle.trials_of(reduction.smallest)
        proof = next((trial for trial in own if trial.result is Result.REPRODUCED), None)
        needs = [need_of(step.label, oracle.trials_of(step)) for step in reduction.refused]
        if ending is Ending.SMALLEST and any(need.result is Result.ERROR for need in needs):
            ending = Ending.ERROR
        return Answer(
            ending=ending,
            case=self._case,
            vllm=vllm,
            keys=reduction.smallest.keys,
            proof=proof,
            trouble=next((trial.reason for trial in reversed(own) if trial.reason), ""),
            needs=needs,
            needless=[*reduction.taken.values()],
            record=oracle.record,
            runs=trials.runs,
            folder=journal.folder,
        )

    def _as_it_runs_here(self) -> Keys:
        scenario, device = self._case.scenario, choose_device(self._settings)
        chosen = choose_model(self._case, device, self._settings.tiny)
        require_setting(scenario, chosen, device, self._settings.share_gpu)
        mode_on(device, scenario)  # raises where the mode cannot be had
        keys = as_it_runs(scenario, chosen != scenario.model, device)
        return with_key(keys, ("stand_in",), None)

    def _case_of(self, keys: Keys) -> Case:
        return replace(self._case, id=self._case.file.stem, scenario=Scenario.model_validate(keys))

    def _prepare(self, name: str, step: Step) -> Prepare:
        def prepare() -> Callable[[Wanted], Trial]:
            self._session.prepare(case := self._case_of(step.keys))
            return lambda wanted: as_trial(name, self._session.run(case), wanted)

        return prepare

    def _folder(self, build: object) -> Path:
        wanted = [self._wanted.text, self._wanted.bug and self._wanted.bug.signature]
        identity = [self._subject.identity(), wanted, build, circumstances(self._settings)]
        name = f"{folder_name(self._case.id)[:40]}-{cache.digest(identity)}"
        return self._settings.results / "shrink" / name
