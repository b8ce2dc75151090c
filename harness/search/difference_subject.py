"""A case as the subject of a search for a difference that a comparison has shown."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.deploy.placement import choose_device
from harness.dialect.choices import plain
from harness.errors import CannotRunHere, UsageError
from harness.judge.outputs import answers_in
from harness.record.reader import Recording
from harness.report.attempt import Attempt
from harness.run.session import Session
from harness.scenario.cases import Case
from harness.scenario.outputs import Outputs
from harness.search.case_subject import CaseSubject, as_trial, bug_in
from harness.search.condition import FAILS, OUTPUTS, SKIPPED, Condition
from harness.search.subject import Wanted
from harness.search.trial import Bug, Build, OtherFailure, Result, Trial
from harness.settings import Settings
from harness.upgrade.choices import FLAGS, KV_CACHE
from harness.upgrade.launch import Launch, read_launch, translations
from harness.upgrade.measured import measured

# A search takes one false sighting for proof, but can do with some that are missed.
_SIGHTINGS_OF_A_FIGURE = 3


class DifferenceSubject(CaseSubject):
    def __init__(self, case: Case, condition: Condition, settings: Settings) -> None:
        self._condition, metric = condition, condition.metric
        self._plan = measured(case, choose_device(settings), settings.tiny)
        needs_rounds = metric or condition.name in (FAILS, OUTPUTS)
        super().__init__(self._plan.case if needs_rounds else case)
        self.title = f"{case.id} when {condition}"
        self.is_timed |= bool(metric)
        if metric and metric.load is not None and metric.load not in self._plan.origins:
            raise UsageError(f"--when: {case.id} has no load {metric.load + 1}")
        self._reference = Path(condition.value) if condition.name == OUTPUTS else None
        if self._reference:
            self._require_comparable(Recording(self._reference))

    def prepare(self, name: str, settings: Settings) -> Callable[[Wanted], Trial]:
        if self._condition.name == FAILS:
            return super().prepare(name, settings)
        session = self._session(settings)
        if self._condition.name in (SKIPPED, FLAGS):
            trial = self._without_a_launch(name, session)
            return lambda _: trial
        session.prepare(self.case)
        return lambda _: self._launch_until_sure(name, session)

    def _without_a_launch(self, name: str, session: Session) -> Trial:
        wants_skip, subject = self._condition.name == SKIPPED, self._condition.value.lstrip("-")
        try:
            prepared = session.prepare(self.case)
        except CannotRunHere as reason:
            if not wants_skip:
                raise
            bug = Bug(f"it is skipped: {reason}", signature=SKIPPED)
            return Trial(name, Result.REPRODUCED, bug.summary, bug=bug)
        target = prepared.target
        build = Build(target.version, target.packages, target.dependencies_as_of)
        notes = [] if wants_skip else translations(prepared)
        if note := next((n for n in notes if n.split()[0].lstrip("-") == subject), None):
            return Trial(name, Result.REPRODUCED, note, bug=Bug(note, signature=FLAGS), build=build)
        return Trial(name, Result.CLEAN, build=build)

    def _launch_until_sure(self, name: str, session: Session) -> Trial:
        seconds = 0.0
        others: dict[str | None, OtherFailure] = {}
        for _ in range(_SIGHTINGS_OF_A_FIGURE if self._condition.metric else 1):
            trial = self._as_trial(name, session.run(self.case))
            seconds += trial.seconds
            others |= {other.signature: other for other in trial.others}
            if trial.result is not Result.REPRODUCED:
                break
        return replace(trial, seconds=seconds, others=list(others.values()))

    def _as_trial(self, name: str, attempt: Attempt) -> Trial:
        trial = as_trial(name, attempt, Wanted())
        if not attempt.verdict.has_run:
            return trial
        is_met, seen = self._look(read_launch(attempt, self._plan, self._reference))
        if is_met is None:
            reason = trial.reason or f"it passes, but shows no {self._condition.name}"
            return replace(trial, result=Result.UNTESTABLE, reason=reason)
        bug = bug_in(attempt, seen, self._condition.name) if is_met else None
        result = Result.REPRODUCED if is_met else Result.CLEAN
        return replace(trial, result=result, reason=seen, bug=bug, may_differ=False)

    def _look(self, launch: Launch) -> tuple[bool | None, str]:
        """None where the launch cannot tell."""
        condition, metric = self._condition, self._condition.metric
        if metric and (figure := launch.figures.get(metric)):
            return condition.is_met_by(figure), f"the {metric} is {metric.format(figure)}"
        if condition.name == KV_CACHE and (tokens := launch.choices.kv_tokens):
            return condition.is_met_by(tokens), f"the KV cache holds {tokens:,} tokens"
        if (check := launch.outputs) and check.is_telling:
            return bool(check.difference), f"outputs differ {check.difference or 'nowhere'}"
        if value := launch.choices.settings.get(condition.name):
            is_equal = plain(value) == plain(condition.value)
            return is_equal == (condition.operator == "="), f"{condition.name} is {value}"
        return None, ""

    def _require_comparable(self, reference: Recording) -> None:
        if why_not := self._plan.without_outputs:
            raise UsageError(f"--when: no outputs can be compared: {why_not}")
        theirs = Outputs.model_validate(reference.manifest["scenario"].get("outputs") or {})
        ours, answered = (
            self.case.scenario.outputs,
            {a.fields["prompt"] for a in answers_in(reference)},
        )
        is_alike = ours and (ours.prompts, ours.padding) == (theirs.prompts, theirs.padding)
        if not is_alike or len(answered) != len(theirs.prompts):
            raise UsageError(f"--when: {reference.folder} has no answers to this case's prompts")
