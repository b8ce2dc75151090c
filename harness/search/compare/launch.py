"""A case as a comparison runs it, and what the comparison takes from each launch."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from harness.analysis.checks import outputs, pooling
from harness.analysis.checks.accuracy import Scored, scores_in
from harness.analysis.checks.known import DURING_SHUTDOWN, applicable_known_failures
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.logs.rules import built_in_rules
from harness.analysis.logs.servers import servers_in
from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.metric import OF_A_LOAD, Metric
from harness.core.compat.choices import Choices, choices_in
from harness.core.errors import CannotRunHere
from harness.core.logprobs import has_nan, steps_of
from harness.core.recording.format import EventKind
from harness.core.recording.reader import Recording
from harness.core.topology import DECODE, PREFILL
from harness.core.verdict import (
    STAGES,
    Check,
    Failure,
    LoadFigures,
    Outcome,
    OutputFigures,
    Status,
    Verdict,
)
from harness.run.environment import masker_for
from harness.run.placement import PreparedCase
from harness.run.requirements import options_for
from harness.scenario.cases import Case
from harness.scenario.load import Limits, Load
from harness.scenario.schema import Scenario
from harness.scenario.sections import OF_THE_SAME_VLLM, KnownFailure, Outputs
from harness.targets.models import choose_model

ROUNDS = 3
_LONGEST_WARM_UP = 10.0
# These send the same prompts each time, so a repeat would measure the prefix cache.
_FIXED_PROMPTS = ("replay", "command")
_BAR_LOGPROBS = ("speculative-config", "max-logprobs")
STARTUP = Metric("startup")


@dataclass(frozen=True)
class MeasuredCase:
    """A case as a comparison runs it: warmed up, its load repeated, and asked for outputs."""

    case: Case
    origins: list[int | None]  # of each pattern in the scenario's own load; None for a warm-up
    without_outputs: str | None  # why they cannot be compared
    max_drop: float = 0.0  # of lm-eval's score, from OLD to NEW


def measured(case: Case, device: str, tiny: bool) -> MeasuredCase:
    """Adds the warm-up, the rounds and the outputs to a case.

    A pattern's prompts come from its place in the load, so each round has new ones.
    """
    scenario = case.scenario
    if scenario.script or scenario.shutdown.when == "startup":
        return MeasuredCase(case, [], "the harness sends this case no requests")
    loads: list[tuple[int | None, Load]] = [(None, _warm_up(load)) for load in scenario.load]
    for number in range(ROUNDS):
        loads += [
            (origin, load)
            for origin, load in enumerate(scenario.load)
            if number == 0 or load.pattern not in (*_FIXED_PROMPTS, "soak")
        ]
    why_not, outputs = _without_outputs(case, device, tiny), scenario.outputs
    if outputs and outputs.reference not in OF_THE_SAME_VLLM:  # OLD is the other vLLM here
        outputs = outputs.model_copy(update={"reference": None})
    plain = Outputs(under_load="off").for_api(scenario.load[0].api)
    accuracy, max_drop = scenario.accuracy, scenario.accuracy and scenario.accuracy.max_drop
    if accuracy and accuracy.reference not in OF_THE_SAME_VLLM:
        accuracy = accuracy.without_reference()
    changes = {
        "accuracy": accuracy,
        "load": [load.model_copy(update={"seed": None}) for _, load in loads],
        "outputs": outputs or (None if why_not else plain),
    }
    derived = replace(case, scenario=scenario.model_copy(update=changes))
    return MeasuredCase(derived, [origin for origin, _ in loads], why_not, max_drop or 0.0)


def _warm_up(load: Load) -> Load:
    if load.pattern in _FIXED_PROMPTS:
        return load.plain(prompt_tokens=16, output_tokens=8)
    return load.model_copy(
        update={"limits": Limits(), "duration": min(load.duration, _LONGEST_WARM_UP)}
    )


def _without_outputs(case: Case, device: str, tiny: bool) -> str | None:
    """Returns why the outputs of the two sides cannot be compared, if they cannot."""
    with suppress(CannotRunHere):
        is_dummy = any(one.scenario.flags.get("load-format") == "dummy" for one in case.by_role)
        if is_dummy or choose_model(case, device, tiny).has_dummy_weights:
            return "the model has dummy weights"
    if not case.scenario.outputs and (flag := _barring_flag(case.scenario)):
        return f"with --{flag}, they are asked for only if the scenario has `outputs`"
    return None


def _barring_flag(scenario: Scenario) -> str | None:
    flags = (flag for replica in scenario.replicas for flag in replica.scenario.flags)
    return next((flag for flag in flags if flag.startswith(_BAR_LOGPROBS)), None)


@dataclass(frozen=True)
class OutputCheck:
    """How a launch's outputs differ from those of the reference launch."""

    figures: OutputFigures
    difference: str | None = None
    is_telling: bool = True  # else no answer could have differed


@dataclass
class ComparedLaunch:
    """The verdict, figures and outputs that a comparison takes from one launch."""

    verdict: Verdict
    folder: Path | None = None
    figures: dict[Metric, float] = field(default_factory=dict)
    choices: Choices = field(default_factory=Choices)
    has_outputs: bool = False
    outputs: OutputCheck | None = None  # beside those of another launch
    scores: dict[str, Scored] = field(default_factory=dict)
    is_cut_short: bool = False  # it failed before the end of its load
    known_failures: list[KnownFailure] = field(default_factory=list)  # that apply to its vLLM

    @property
    def has_failed(self) -> bool:
        return self.verdict.outcome is Outcome.FAILED

    def failed_by(self, stage: Check) -> bool:
        """Returns whether it failed in that stage or before it."""
        checks = (self.verdict.checks[check] for check in STAGES[: STAGES.index(stage) + 1])
        return self.has_failed and (stage is STAGES[-1] or Status.FAILED in checks)

    @property
    def signatures(self) -> set[str]:
        return self.verdict.signatures

    def entries_for(self, cause: Failure) -> list[KnownFailure]:
        """Returns the known failures that match a cause, or in doubt all of its kind.

        The verdict does not say which entry it used.
        """
        entries = [entry for entry in self.known_failures if entry.kind == cause.kind]
        place = f" (in {cause.function})" if cause.function else ""
        texts = [cause.message, *(text for _, text in cause.excerpt)]
        texts += [
            f"{DURING_SHUTDOWN}{who}{cause.message}{place}" for who in ("", f"{cause.process}: ")
        ]
        return [e for e in entries if any(re.search(e.message, text) for text in texts)] or entries


def read_launch(
    attempt: Attempt, plan: MeasuredCase, reference: Path | None = None
) -> ComparedLaunch:
    """Reads an attempt's recording, and compares its outputs with those in `reference`."""
    launch = ComparedLaunch(attempt.verdict, attempt.folder)
    if not (attempt.verdict.has_run and attempt.folder):
        return launch
    recording = Recording(attempt.folder)
    launch.choices = _choices(recording)
    launch.figures = _figures(recording, attempt.verdict, plan)
    if attempt.verdict.scores:
        found = scores_in(RecordedRun(recording, built_in_rules()))
        launch.scores = {scored.score.name: scored for scored in found}
    has_served = attempt.verdict.checks[Check.LOAD] is Status.PASSED
    launch.has_outputs = not plan.without_outputs and (has_served or _has_answered(recording))
    has_all_rounds = bool(plan.origins) and len(attempt.verdict.load) == len(plan.origins)
    launch.is_cut_short = launch.failed_by(Check.LOAD) and not has_all_rounds
    if attempt.verdict.expected or attempt.verdict.unexpected_pass:
        launch.known_failures = applicable_known_failures(RecordedRun(recording, built_in_rules()))
    if launch.has_outputs and reference:
        launch.outputs = _check_outputs(recording, Recording(reference))
    return launch


def _choices(recording: Recording) -> Choices:
    """With roles, they are the decoders', and the prefillers' settings have a prefix."""
    if not (servers := servers_in(recording.manifest)):
        return choices_in(raw.decode(errors="replace") for raw in recording.raw_lines())
    roles = {node: server.role for server in servers for node in server.nodes}
    decode, prefill = (
        choices_in(line.text for line in recording.lines() if roles[line.node] == role)
        for role in (DECODE, PREFILL)
    )
    decode.settings |= {f"{PREFILL}.{name}": value for name, value in prefill.settings.items()}
    return decode


def _has_answered(recording: Recording) -> bool:
    """Returns whether every prompt has a sound answer, even if the launch failed otherwise."""
    if pooling.values_in(recording):
        return True
    keys, answers = recording.manifest["scenario"].get("outputs"), outputs.answers_in(recording)
    sound = {a.fields["prompt"] for a in answers if steps_of(a) and not has_nan(a)}
    is_whole = len(sound) == len(keys["prompts"]) if keys else False
    return is_whole and not any(map(has_nan, answers))


def _figures(recording: Recording, verdict: Verdict, plan: MeasuredCase) -> dict[Metric, float]:
    """Returns the median of each metric's rounds, since they are not independent samples."""
    rounds: dict[Metric, list[float]] = defaultdict(list)
    spawned, ready = recording.first(EventKind.SPAWNED), recording.first(EventKind.READY)
    if spawned and ready:
        rounds[STARTUP].append(ready.time - spawned.time)
    for place, load in _sound_rounds(recording, verdict, plan).items():
        for name in OF_A_LOAD if (origin := plan.origins[place]) is not None else ():
            if (value := getattr(load, name)) and value > 0:
                rounds[Metric(name, origin)].append(value)
    return {metric: median(values) for metric, values in rounds.items()}


def _sound_rounds(
    recording: Recording, verdict: Verdict, plan: MeasuredCase
) -> dict[int, LoadFigures]:
    """Returns the figures of the rounds that completed without errors, by index in the load."""
    if len(verdict.load) == len(plan.origins):
        return dict(enumerate(verdict.load))
    ends = recording.all(EventKind.PATTERN_DONE)
    places = [end.fields["pattern"] for end in ends if end.fields.get("code", 0) == 0]
    if len(places) != len(verdict.load):
        return {}
    requests = recording.all(EventKind.REQUEST)
    spoilt = {
        r.fields["pattern"] for r in requests if r.fields["stage"] == "load" and r.fields["error"]
    }
    rounds = zip(places, verdict.load, strict=True)
    return {n: load for n, load in rounds if n < len(plan.origins) and n not in spoilt}


def _check_outputs(recording: Recording, reference: Recording) -> OutputCheck:
    run = RecordedRun(recording, built_in_rules())
    comparison = (pooling.compare if run.pooling_api else outputs.compare)(run, reference)
    if (problem := comparison.problem) and not problem.is_machine:
        return OutputCheck(comparison.figures, problem.message.partition("; ")[2])
    return OutputCheck(comparison.figures, is_telling=problem is None)


def name_of(metric: Metric) -> str:
    """Returns a metric's name in JSON and `--when`: `throughput`, or `throughput.2` for load 2."""
    return metric.name + (f".{metric.load + 1}" if metric.load else "")


def translations(prepared: PreparedCase) -> list[str]:
    """Returns notes on the flags and variables that this vLLM does not take as written."""
    scenario, has_stand_in = prepared.case.scenario, bool(prepared.model.stands_in_for)
    each = (options_for(prepared.target, x.scenario, has_stand_in) for x in prepared.case.by_role)
    notes = dict.fromkeys(note for options in each for note in options.notes)
    return [masker_for(scenario).text(note) for note in notes if "this vLLM" in note]
