"""`--when`: a difference that a comparison has shown, as the bug of a search."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from harness.analysis.checks.outputs import answers_in
from harness.analysis.checks.pooling import values_in
from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.metric import OF_A_LOAD, Metric
from harness.core.compat.choices import plain
from harness.core.errors import CannotRunHere, UsageError
from harness.core.recording.format import EVENTS, MANIFEST
from harness.core.recording.reader import Recording
from harness.core.text import did_you_mean
from harness.core.verdict import ACCURACY, FIGURES
from harness.run.placement import choose_device
from harness.scenario.cases import Case
from harness.scenario.load import FIGURE_NAME
from harness.scenario.sections import Outputs
from harness.scenario.settings import Settings
from harness.search.compare.figures import FLAGS, KV_CACHE
from harness.search.compare.launch import (
    STARTUP,
    ComparedLaunch,
    measured,
    read_launch,
    translations,
)
from harness.search.runner import TrialRunner
from harness.search.subjects import BugFilter, CaseSubject, as_trial, bug_in
from harness.search.trial import Bug, CandidateBuild, OtherFailure, Trial, TrialResult

FAILS, SKIPPED, OUTPUTS = "fails", "skipped", "outputs"
_FIGURES = (STARTUP.name, *OF_A_LOAD)
_FORMS = (
    "write such as 'throughput<800', 'accuracy<0.4', 'attention=FLASHINFER', "
    f"'flags=--rope-scaling', 'outputs!=RECORDING', {SKIPPED} or {FAILS}"
)
# A search takes one false hit for proof, but can do with some false misses.
_LAUNCHES_TO_CONFIRM = 3


@dataclass(frozen=True)
class Condition:
    """A parsed `--when`, such as `throughput<800`."""

    name: str
    operator: str = ""
    value: str = ""

    def __str__(self) -> str:
        return self.name + self.operator + self.value

    @property
    def metric(self) -> Metric | None:
        found = re.fullmatch(rf"({'|'.join(OF_A_LOAD)})(?:\.([1-9][0-9]{{0,3}}))?", self.name)
        if found:
            return Metric(found[1], int(found[2] or 1) - 1)
        return STARTUP if self.name == STARTUP.name else None

    @property
    def is_of_a_score(self) -> bool:
        return bool(re.fullmatch(rf"{ACCURACY}|{FIGURES}\.{FIGURE_NAME}(\.[0-9]+)?", self.name))

    def is_met_by(self, number: float) -> bool:
        return number < float(self.value) if self.operator == "<" else number > float(self.value)


def parse_condition(text: str) -> Condition:
    if text in (FAILS, SKIPPED):
        return Condition(text)
    if not (found := re.fullmatch(r"\s*([\w.]+)\s*(<|>|!=|=)\s*(\S.*?)\s*", text)):
        raise UsageError(f"--when: '{text}' is no condition; {_FORMS}")
    condition = Condition(*found.groups())
    name, operator = condition.name, condition.operator
    if condition.is_of_a_score:
        return _of_a_score(condition)
    is_number = bool(condition.metric or name == KV_CACHE)
    if operator in "<>" and not is_number:
        raise UsageError(
            f"--when: '{name}' is no figure; {did_you_mean(name, [*_FIGURES, KV_CACHE, ACCURACY])}"
        )
    if is_number and not (operator in "<>" and _is_positive(condition.value)):
        raise UsageError(f"--when: {name} takes < or > and a number of seconds or tokens")
    if (only := {FLAGS: "=", OUTPUTS: "!="}.get(name, operator)) != operator:
        raise UsageError(f"--when: {name} takes only {only}")
    if name != OUTPUTS:
        return condition
    folder = Path(condition.value).absolute()
    if not all((folder / file).is_file() for file in (MANIFEST, EVENTS)):
        raise UsageError(f"--when: {folder} is not the recording of a launch")
    return Condition(name, operator, str(folder))


def _of_a_score(condition: Condition) -> Condition:
    is_number = re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", condition.value)
    if not (condition.operator in "<>" and is_number):
        raise UsageError(f"--when: {condition.name} takes < or > and a number")
    if condition.name == ACCURACY and not 0 < float(condition.value) < 1:
        raise UsageError(f"--when: {ACCURACY} lies between 0 and 1; write 40% as 0.4")
    return condition


def _with_score_for(condition: Condition, case: Case) -> Case:
    """Leaves out the runs of lm-eval that the condition does not look at."""
    accuracy = case.scenario.accuracy
    if condition.name == ACCURACY and not accuracy:
        raise UsageError(f"--when: {case.id} has no `accuracy` to give a score")
    if condition.name.startswith(f"{FIGURES}.") and not any(x.command for x in case.scenario.load):
        raise UsageError(f"--when: {case.id} has no load with a `command` to report figures")
    if not accuracy or condition.name in (FAILS, SKIPPED):
        return case
    kept = accuracy.without_bounds() if condition.name == ACCURACY else None
    return replace(case, scenario=case.scenario.model_copy(update={"accuracy": kept}))


def _is_positive(text: str) -> bool:
    try:
        return 0 < float(text) < math.inf
    except ValueError:
        return False


class DifferenceSubject(CaseSubject):
    """A subject whose bug is that a case meets a condition, and not that it fails."""

    def __init__(self, case: Case, condition: Condition, settings: Settings) -> None:
        self._condition, metric = condition, condition.metric
        case = _with_score_for(condition, case)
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

    def prepare(self, name: str, settings: Settings, loads: int) -> Callable[[BugFilter], Trial]:
        if self._condition.name == FAILS:
            return super().prepare(name, settings, loads)
        runner = self._runner(settings)
        if self._condition.name in (SKIPPED, FLAGS):
            trial = self._without_a_launch(name, runner)
            return lambda _: trial
        runner.prepare(self.case)
        return lambda _: self._launch_until_sure(name, runner)

    def _without_a_launch(self, name: str, runner: TrialRunner) -> Trial:
        """Decides a skip or a translated flag, which preparing the case already shows."""
        wants_skip, subject = self._condition.name == SKIPPED, self._condition.value.lstrip("-")
        try:
            prepared = runner.prepare(self.case)
        except CannotRunHere as reason:
            if not wants_skip:
                raise
            bug = Bug(f"it is skipped: {reason}", signature=SKIPPED)
            return Trial(name, TrialResult.REPRODUCED, bug.summary, bug=bug)
        build = CandidateBuild.of(prepared.target)
        notes = [] if wants_skip else translations(prepared)
        if note := next((n for n in notes if n.split()[0].lstrip("-") == subject), None):
            return Trial(
                name, TrialResult.REPRODUCED, note, bug=Bug(note, signature=FLAGS), build=build
            )
        return Trial(name, TrialResult.CLEAN, build=build)

    def _launch_until_sure(self, name: str, runner: TrialRunner) -> Trial:
        """Runs the case. A figure has to meet the condition in several launches in a row."""
        seconds = 0.0
        others: dict[str | None, OtherFailure] = {}
        is_noisy = self._condition.metric or self._condition.is_of_a_score
        for _ in range(_LAUNCHES_TO_CONFIRM if is_noisy else 1):
            trial = self._as_trial(name, runner.run(self.case))
            seconds += trial.seconds
            others |= {other.signature: other for other in trial.others}
            if trial.result is not TrialResult.REPRODUCED:
                break
        return replace(trial, seconds=seconds, others=list(others.values()))

    def _as_trial(self, name: str, attempt: Attempt) -> Trial:
        trial = as_trial(name, attempt, BugFilter())
        if not attempt.verdict.has_run:
            return trial
        is_met, seen = self._look(read_launch(attempt, self._plan, self._reference))
        if is_met is None:
            reason = trial.reason or f"it passes, but shows no {self._condition.name}"
            return replace(trial, result=TrialResult.UNTESTABLE, reason=reason)
        bug = bug_in(attempt, seen, self._condition.name) if is_met else None
        result = TrialResult.REPRODUCED if is_met else TrialResult.CLEAN
        return replace(trial, result=result, reason=seen, bug=bug, may_differ=False)

    def _look(self, launch: ComparedLaunch) -> tuple[bool | None, str]:
        """Returns whether the condition is met, or None if unknown, and what was seen."""
        condition, metric = self._condition, self._condition.metric
        if metric and (figure := launch.figures.get(metric)):
            return condition.is_met_by(figure), f"the {metric} is {metric.format(figure)}"
        if condition.is_of_a_score:
            if not (scored := launch.scores.get(condition.name)):
                return None, ""
            score = scored.score.value
            return condition.is_met_by(score), f"{condition.name} is {score:.4g}"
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
            values_in(reference) or {a.fields["prompt"] for a in answers_in(reference)},
        )
        asked = {"prompts", "padding", "query"}
        is_alike = ours and ours.model_dump(include=asked) == theirs.model_dump(include=asked)
        is_alike = is_alike and bool(values_in(reference)) == bool(self.case.scenario.pooling_api)
        if not is_alike or len(answered) != len(theirs.prompts):
            raise UsageError(f"--when: {reference.folder} has no answers to this case's prompts")
