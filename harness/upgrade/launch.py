"""What a comparison takes from one launch."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from harness.deploy.placement import Prepared
from harness.deploy.requirements import options_for
from harness.dialect.choices import Choices, choices_in
from harness.judge import outputs
from harness.judge.story import Story
from harness.judge.verdict import STAGES, Check, Outcome, OutputFigures, Status, Verdict
from harness.logs.rule_files import built_in_rules
from harness.record.format import EventKind
from harness.record.reader import Recording
from harness.report.attempt import Attempt
from harness.report.metric import OF_A_LOAD, Metric
from harness.run.environment import masker_for
from harness.upgrade.measured import Measured

STARTUP = Metric("startup")


@dataclass(frozen=True)
class OutputCheck:
    figures: OutputFigures
    difference: str | None = None
    is_telling: bool = True  # else no answer could have differed


@dataclass
class Launch:
    verdict: Verdict
    folder: Path | None = None
    figures: dict[Metric, float] = field(default_factory=dict)
    choices: Choices = field(default_factory=Choices)
    has_outputs: bool = False
    outputs: OutputCheck | None = None  # beside those of another launch

    @property
    def has_failed(self) -> bool:
        return self.verdict.outcome is Outcome.FAILED

    def failed_by(self, stage: Check) -> bool:
        """In that stage or before it."""
        checks = (self.verdict.checks[check] for check in STAGES[: STAGES.index(stage) + 1])
        return self.has_failed and (stage is STAGES[-1] or Status.FAILED in checks)

    @property
    def signatures(self) -> set[str]:
        return self.verdict.signatures


def read_launch(attempt: Attempt, plan: Measured, reference: Path | None = None) -> Launch:
    launch = Launch(attempt.verdict, attempt.folder)
    if not (attempt.verdict.has_run and attempt.folder):
        return launch
    recording = Recording(attempt.folder)
    launch.choices = choices_in(raw.decode(errors="replace") for raw in recording.raw_lines())
    launch.figures = _figures(recording, attempt.verdict, plan)
    has_served = attempt.verdict.checks[Check.LOAD] is Status.PASSED
    launch.has_outputs = has_served and not plan.without_outputs
    if launch.has_outputs and reference:
        launch.outputs = _check_outputs(recording, Recording(reference))
    return launch


def _figures(recording: Recording, verdict: Verdict, plan: Measured) -> dict[Metric, float]:
    """One value for the launch: its rounds share whatever luck it had."""
    rounds: dict[Metric, list[float]] = defaultdict(list)
    spawned, ready = recording.first(EventKind.SPAWNED), recording.first(EventKind.READY)
    if spawned and ready:
        rounds[STARTUP].append(ready.time - spawned.time)
    if len(verdict.load) == len(plan.origins):
        for origin, load in zip(plan.origins, verdict.load, strict=True):
            for name in OF_A_LOAD if origin is not None else ():
                if (value := getattr(load, name)) and value > 0:
                    rounds[Metric(name, origin)].append(value)
    return {metric: median(values) for metric, values in rounds.items()}


def _check_outputs(recording: Recording, reference: Recording) -> OutputCheck:
    comparison = outputs.compare(Story(recording, built_in_rules()), reference)
    if (problem := comparison.problem) and not problem.is_machine:
        return OutputCheck(comparison.figures, problem.message.partition("; ")[2])
    return OutputCheck(comparison.figures, is_telling=problem is None)


def name_of(metric: Metric) -> str:
    """As in the JSON and for `bisect`: `throughput`, and for the second load `throughput.2`."""
    return metric.name + (f".{metric.load + 1}" if metric.load else "")


def translations(prepared: Prepared) -> list[str]:
    """The flags and variables that this vLLM does not take as they are written."""
    scenario, has_stand_in = prepared.case.scenario, bool(prepared.model.stands_in_for)
    notes = options_for(prepared.target, scenario, has_stand_in).notes
    return [masker_for(scenario).text(note) for note in notes if "this vLLM" in note]
