"""The checks of scores: lm-eval's, and the figures that a load's own command reports."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from harness.analysis.checks.crashes import has_crashed
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.kinds import Kind
from harness.core.recording.format import ACCURACY_LOG, AccuracyFields, Event, EventKind
from harness.core.recording.reader import Recording
from harness.core.scores import drop_between, lowest_passing, too_few_for
from harness.core.text import counted, shorten
from harness.core.verdict import ACCURACY, FIGURES, Check, Score


@dataclass
class Scored:
    """A score with what each of its samples scored, if that is known, and with its problems."""

    score: Score
    time: float
    samples: list[float] = field(default_factory=list)
    prompts: str | None = None  # a digest, which is the same where samples can be paired
    problems: list[Problem] = field(default_factory=list)

    def fail(self, message: str) -> None:
        self.score.has_failed = True
        self.problems.append(Problem(Kind.WRONG_OUTPUT, self.time, message))

    def leave_undecided(self, cause: str) -> None:
        self.problems.append(_undecided(self.time, f"{self.score.name} is not checked: {cause}"))


def score_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds scores that are out of bounds, missing, or unable to fail."""
    done = run.recording.first(EventKind.ACCURACY)
    if done and (problem := _unfinished(run, done)):
        problem.is_consequence = has_crashed(run)
        yield problem
    elif not done and run.scenario_keys.get("accuracy") and run.load_done < math.inf:
        yield _undecided(run.load_done, "lm-eval's score is not on record")
    yield from _missing_figures(run)
    for scored in scores_in(run):
        yield from scored.problems


def scores_in(run: RecordedRun) -> list[Scored]:
    done = run.recording.first(EventKind.ACCURACY)
    found = [_of_lm_eval(run, done)] if done and not _unfinished(run, done) else []
    return [*found, *_of_commands(run)]


def score_notes(run: RecordedRun) -> Iterator[str]:
    """Says which DP engines the score does not cover."""
    done = run.recording.first(EventKind.ACCURACY)
    for engine, tokens in enumerate(done.fields.get("by_engine", []) if done else []):
        if not tokens:
            yield f"DP engine {engine} got none of lm-eval's requests, so it was not scored"


def unchecked(run: RecordedRun) -> Iterator[str]:
    """Names the scores that a known failure kept from being had."""
    had = {scored.score.name for scored in scores_in(run)}
    due = [ACCURACY] if run.scenario_keys.get("accuracy") else []
    due += [f"{FIGURES}.{name}" for load in run.loads for name in load.figures]
    return (name for name in dict.fromkeys(due) if name not in had)


def lm_eval_failure(error: str) -> str:
    return f"a request of lm-eval failed: {shorten(error, 300)}"


def _undecided(time: float, message: str) -> Problem:
    return Problem(
        Kind.MACHINE, time, message, is_machine=True, is_unchecked=True, check=Check.LOAD
    )


def _unfinished(run: RecordedRun, done: Event[AccuracyFields]) -> Problem | None:
    """Returns why lm-eval's run gives no score that can be trusted, if it does not."""
    fields, keys, time = done.fields, run.scenario_keys["accuracy"], done.time
    error = shorten(fields.get("error") or fields.get("last_line") or "no message", 300)
    if fields["code"] is None:
        message = f"lm-eval was still running after {keys['timeout']:g} s (accuracy.timeout)"
        return Problem(Kind.HANG, time, message)
    if fields.get("request_failed"):
        return Problem(Kind.REQUEST_FAILED, time, lm_eval_failure(fields["error"]))
    responses = fields.get("responses", {})
    if failed := sum(responses.get(kind, 0) for kind in ("4xx", "5xx", "error")):
        message = f"vLLM counts {counted(failed, 'failed request')} while lm-eval ran"
        return Problem(Kind.REQUEST_FAILED, time, message)
    if has_crashed(run) and fields["code"]:
        return Problem(Kind.REQUEST_FAILED, time, f"lm-eval ended with the server: {error}")
    if fields["code"]:
        return _undecided(time, f"lm-eval exited with {fields['code']}: {error} ({ACCURACY_LOG})")
    if not (scores := fields.get("scores")):
        return _undecided(time, f"lm-eval exited with 0, but gave no score ({ACCURACY_LOG})")
    if len(scores) < (due := max(fields["due"], keys["limit"] or 0)):
        return _undecided(time, f"lm-eval scored only {len(scores)} of {due} samples")
    if not (fields["tokens"] or fields.get("lacks_counter")):
        return _undecided(time, "lm-eval gave a score, but this server generated nothing")
    return None


def _of_lm_eval(run: RecordedRun, done: Event[AccuracyFields]) -> Scored:
    keys, fields, samples = run.scenario_keys["accuracy"], done.fields, done.fields["scores"]
    score = Score(ACCURACY, fmean(samples), len(samples), keys["task"], fields["metric"])
    score.min, score.max_drop = keys["min_score"], keys["max_drop"]
    score.reference = keys["reference"]
    scored = Scored(score, done.time, samples, fields["prompts"])
    if any("simulated GPUs" in stand_in for stand_in in run.manifest["stand_ins"]):
        scored.leave_undecided("simulated GPUs compute nothing")
        return scored
    _hold_to_bounds(scored, "accuracy is below min_score")
    if run.accuracy_reference and score.max_drop is not None:
        _hold_to_reference(scored, run.accuracy_reference, score.max_drop)
    return scored


def _stated(score: Score) -> str:
    subject = f"{score.task} scores" if score.task else "it is"
    return f"{subject} {score.value:.4g}" + (
        f" on {score.samples} samples" if score.samples else ""
    )


def _hold_to_bounds(scored: Scored, too_low: str) -> None:
    score = scored.score
    if score.max is not None and score.value > score.max:
        scored.fail(f"{score.name} is above its max; {_stated(score)}, against {score.max:g}")
    if score.min is None:
        return
    is_share = bool(scored.samples) and 0 < score.min <= 1
    score.fails_below = lowest_passing(score.min, len(scored.samples)) if is_share else score.min
    if score.value < score.fails_below:
        chance = f", and chance explains down to {score.fails_below:.4g}" if is_share else ""
        scored.fail(f"{too_low}; {_stated(score)}, against {score.min:g}{chance}")
    elif is_share and (cause := too_few_for(score.min, len(scored.samples))):
        scored.leave_undecided(cause)


def _hold_to_reference(scored: Scored, reference: Recording, max_drop: float) -> None:
    score, done = scored.score, reference.first(EventKind.ACCURACY)
    theirs = done.fields.get("scores", []) if done else []
    if not done or len(theirs) != len(scored.samples) or done.fields["prompts"] != scored.prompts:
        scored.leave_undecided("the reference was scored on other samples")
        return
    drop = drop_between(scored.samples, theirs, max_drop)
    score.reference_value, score.worse, score.better = fmean(theirs), drop.worse, drop.better
    beside = f"the reference scores {score.reference_value:.4g}"
    if drop.fails:
        scored.fail(
            f"accuracy is below the reference's; {_stated(score)}, and {beside}: a drop of "
            f"{drop.size:.3g}, where max_drop is {max_drop:g}"
        )
        return
    score.visible_drop = drop.visible
    if not drop.is_telling:
        seen = f"only a drop of {drop.visible:.3g}" if drop.visible else "not even a score of 0"
        scored.leave_undecided(
            f"{beside} on {score.samples} samples, so {seen} would have failed; "
            "use more samples, or a task that the model can do"
        )


def _of_commands(run: RecordedRun) -> Iterator[Scored]:
    seen: Counter[str] = Counter()
    for done in run.recording.all(EventKind.PATTERN_DONE):
        figures = done.fields.get("figures", {}) if done.fields.get("code") == 0 else {}
        for name, value in figures.items():
            seen[name] += 1
            if value is None:
                continue
            samples = value if isinstance(value, list) else []
            mean = fmean(value) if isinstance(value, list) else value
            label = f"{FIGURES}.{name}" + (f".{seen[name]}" if seen[name] > 1 else "")
            scored = Scored(Score(label, mean, len(samples) or None), done.time, samples)
            if bounds := run.loads[done.fields["pattern"]].figures.get(name):
                scored.score.min, scored.score.max = bounds.min, bounds.max
            _hold_to_bounds(scored, f"{label} is below its min")
            yield scored


def _missing_figures(run: RecordedRun) -> Iterator[Problem]:
    for done in run.recording.all(EventKind.PATTERN_DONE):
        if done.fields.get("code") != 0:
            continue
        if error := done.fields.get("figures_error"):
            yield _undecided(done.time, f"the command's figures cannot be read: {error}")
        figures = done.fields.get("figures", {})
        for name in run.loads[done.fields["pattern"]].figures:
            if name not in figures and not error:
                given = f"only {', '.join(figures)}" if figures else "nothing into {figures}"
                message = f"{FIGURES}.{name} has a bound, but the load's command wrote {given}"
                yield _undecided(done.time, message)
            elif name in figures and figures[name] is None:
                yield Problem(Kind.WRONG_OUTPUT, done.time, f"{FIGURES}.{name} is NaN or infinite")
