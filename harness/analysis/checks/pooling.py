"""The checks of a pooling model: sound answers, the same in any batch and as the reference's."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from harness.analysis.checks.nonsense import has_real_outputs
from harness.analysis.checks.outputs import OutputComparison, has_a_sampler
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.kinds import Kind
from harness.core.pooling import NOUNS, SCORE, Vector, distance, scale_of
from harness.core.recording.format import (
    Event,
    EventKind,
    PooledOutputsFields,
    PooledRoundsFields,
    RequestEvent,
)
from harness.core.recording.reader import Recording
from harness.core.text import counted
from harness.core.verdict import Check, OutputFigures

_ROUNDING = 1e-4
_MOST_TOLD_APART = 32  # prompts, since every pair is measured
_FLAWS = {"not-finite": "is NaN or infinite", "zero": "is all zeros"}
_WAYS = {
    "first": "from one request to the next on an idle server",
    "alone": "after the load from those before it",
    "batch": "in a batch from those of the same texts alone",
    "busy": "under load from those of the idle server",
}
_Outputs = Event[PooledOutputsFields]


def answer_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds vectors and scores that no weights can give, in any stage."""
    if not (run.pooling_api and has_a_sampler(run)):
        return
    noun = NOUNS[run.pooling_api]
    answers = [r for r in run.recording.all(EventKind.REQUEST) if "pooled" in r.fields]
    for flaw, words in _FLAWS.items():
        if bad := [a for a in answers if a.fields["pooled"].get("flaw") == flaw]:
            message = f"the {noun} of an input {words}; in {len(bad)} of {len(answers)} answers"
            yield Problem(Kind.WRONG_OUTPUT, bad[0].time, message)
    # A replayed request can ask for its own number.
    plain = [a for a in answers if "asked_dimensions" not in a.fields["pooled"]]
    usual = plain[0].fields["pooled"]["dimensions"] if plain else 0

    def due(answer: RequestEvent) -> int:
        return answer.fields["pooled"].get("asked_dimensions", usual)

    if odd := [a for a in answers if a.fields["pooled"]["dimensions"] != due(a)]:
        size = counted(odd[0].fields["pooled"]["dimensions"], "dimension")
        message = f"an embedding has {size}, not {due(odd[0])}; in {len(odd)} of {len(answers)}"
        yield Problem(Kind.WRONG_OUTPUT, odd[0].time, f"{message} answers")


def output_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds outputs that are missing, all alike, or depend on the batch or the topology."""
    if not (run.pooling_api and run.scenario_keys.get("outputs")):
        return
    found = run.recording.all(EventKind.POOLED_OUTPUTS)
    due = 1 + len(run.recording.all(EventKind.NEXT_LOAD))
    if len(found) < due and run.load_done < math.inf and not _has_unsound_answer(run):
        yield Problem(Kind.REQUEST_FAILED, run.load_done, "the outputs are not on record")
    if not found or not has_real_outputs(run):
        return
    problems = [problem for problem, fails in _differences(run) if fails]
    if run.reference and (problem := compare(run, run.reference).problem):
        problems.append(problem)
    problems += _all_alike(run, found[0])
    problems += [problem for outputs in found for problem in _unreached_engines(run, outputs)]
    yield from [problem for problem in problems if not problem.is_machine] or problems[:1]


def notes(run: RecordedRun) -> list[str]:
    """Says what was not checked, and gives the differences that did not fail the case."""
    if not run.recording.first(EventKind.POOLED_OUTPUTS):
        return []
    if not has_real_outputs(run):
        return ["The outputs are not real, so only their form was checked, and not their values"]
    return [problem.message for problem, fails in _differences(run) if not fails]


def figures(run: RecordedRun) -> OutputFigures | None:
    found = run.recording.all(EventKind.POOLED_OUTPUTS)
    if not found or not has_real_outputs(run):
        return None
    own = compare(run, run.reference).figures if run.reference else OutputFigures(None)
    own.inputs = len(found[0].fields["values"])
    rounds = (one for event in found for way in event.fields["repeats"] for one in way["distances"])
    own.between_batches = max(map(max, rounds))
    return own


def values_in(recording: Recording) -> list[Vector]:
    """Returns the answer to each of the `outputs` prompts alone, if a pooling model gave them."""
    outputs = recording.first(EventKind.POOLED_OUTPUTS)
    return outputs.fields["values"] if outputs else []


def compare(run: RecordedRun, reference: Recording) -> OutputComparison:
    """Compares the answer to each prompt alone with the reference's."""
    keys, api = run.scenario_keys["outputs"], run.loads[0].api
    ours, theirs = values_in(run.recording), values_in(reference)
    result = OutputFigures(keys["reference"], inputs=len(ours))
    if not (outputs := run.recording.first(EventKind.POOLED_OUTPUTS)):
        return OutputComparison(result, None)  # its answers have failed already
    if len(ours) != len(theirs):
        return OutputComparison(result, _untelling(run, "the reference gave no outputs"))
    if len(ours[0]) != len(theirs[0]):
        how = f"their dimensions: {len(ours[0])}, not {len(theirs[0])}"
    else:
        scale = scale_of(theirs)
        gaps = [distance(a, b, api, scale) for a, b in zip(ours, theirs, strict=True)]
        result.largest_difference = round(max(gaps), 9)
        if not (far := sum(gap > keys["tolerance"] for gap in gaps)):
            return OutputComparison(result, _too_close(run, theirs, "the reference's answers"))
        prompt = gaps.index(max(gaps)) + 1
        how = f"{far} of {len(gaps)} answers, most for prompt {prompt}: {_apart(run, max(gaps))}"
    message = f"{NOUNS[api]}s differ from the reference's; in {how}"
    return OutputComparison(result, Problem(Kind.WRONG_OUTPUT, outputs.time, message))


def pattern_with_wrong_outputs(recording: Recording) -> int | None:
    """Returns the first pattern within which a difference repeated."""
    for outputs in recording.all(EventKind.POOLED_OUTPUTS):
        tolerance = recording.manifest["scenario"]["outputs"]["tolerance"]
        for repeat in outputs.fields["repeats"]:
            if sum(max(one) > tolerance for one in repeat["distances"]) > 1:
                return repeat.get("pattern")
    return None


def _differences(run: RecordedRun) -> Iterator[tuple[Problem, bool]]:
    """Yields how answers to one text differ on one server, each with whether that fails."""
    keys = run.scenario_keys["outputs"]
    is_asked = keys["under_load"] == "fail"
    for outputs in run.recording.all(EventKind.POOLED_OUTPUTS):
        repeats = outputs.fields["repeats"]
        for repeat in repeats:
            if not (bad := [one for one in repeat["distances"] if max(one) > keys["tolerance"]]):
                continue
            message, has_repeated = _difference(run, repeat, bad), len(bad) > 1
            counts = repeat["way"] != "busy" or is_asked or run.manifest["strict"]
            if not has_repeated:
                message = f"A difference did not repeat, and so does not count: {message}"
            elif not counts:
                message += "; `outputs.under_load: fail` makes this a failure"
            yield Problem(Kind.WRONG_OUTPUT, outputs.time, message), has_repeated and counts
            if has_repeated:
                break  # the other ways would only say it again
        in_flight = [repeat["most_in_flight"] for repeat in repeats if repeat["way"] == "busy"]
        if keys["under_load"] != "off" and max(in_flight, default=0) < 2:
            # A load of one request at a time is the scenario's choice, and a step of shrinking.
            message = "outputs were not checked among other requests, since no probe met one"
            yield _untelling(run, message), is_asked and not in_flight


def _difference(run: RecordedRun, repeat: PooledRoundsFields, bad: list[list[float]]) -> str:
    worst = max(bad, key=max)
    place, prompts = worst.index(max(worst)), len(run.scenario_keys["outputs"]["prompts"])
    text = f"prompt {place + 1}" if place < prompts else "a text of filler words"
    rounds = f"{len(bad)} of {len(repeat['distances'])} rounds"
    if "pattern" in repeat:
        rounds += f" of the {run.loads[repeat['pattern']].pattern} load"
        rounds += f" with up to {counted(repeat['most_in_flight'], 'request')} in flight"
    engines = "; the DP engines may disagree" if run.topology.dp > 1 else ""
    return (
        f"{NOUNS[run.loads[0].api]}s differ {_WAYS[repeat['way']]}; in {rounds}, "
        f"most for {text}: {_apart(run, max(worst))}{engines}"
    )


def _all_alike(run: RecordedRun, outputs: _Outputs) -> list[Problem]:
    values, api = outputs.fields["values"], run.loads[0].api
    # Probabilities can all be tiny, and still differ.
    scale = max(abs(vector[0]) for vector in values) or 1.0
    # Long padding makes the prompts themselves alike.
    if _spread(values, api, scale) <= _ROUNDING and not run.scenario_keys["outputs"]["padding"]:
        message = f"every prompt gets the same {NOUNS[api]}"
        return [Problem(Kind.WRONG_OUTPUT, outputs.time, message)]
    return [*filter(None, [_too_close(run, values, "the answers")])]


def _too_close(run: RecordedRun, values: list[Vector], subject: str) -> Problem | None:
    """Returns an error if even the answer to another prompt would be within the tolerance."""
    spread = _spread(values, run.loads[0].api, scale_of(values))
    if spread > run.scenario_keys["outputs"]["tolerance"]:
        return None
    cause = f"{subject} to different prompts are at most {spread:.2g} apart, so nothing could fail"
    return _untelling(run, f"{cause}; lower the tolerance, or give prompts that differ more")


def _spread(values: list[Vector], api: str, scale: float) -> float:
    step = math.ceil(len(values) / _MOST_TOLD_APART)
    some = [min(values), max(values), *values[::step]]
    return max(distance(a, b, api, scale) for a, b in combinations(some, 2))


def _unreached_engines(run: RecordedRun, outputs: _Outputs) -> Iterator[Problem]:
    tokens = outputs.fields["by_engine"] or [0] * run.topology.dp
    if run.topology.dp > 1 and (idle := [n for n, count in enumerate(tokens) if not count]):
        why = "/metrics shows no text sent there"
        yield _untelling(run, f"the output of DP engines {idle} is not checked: {why}")


def _untelling(run: RecordedRun, message: str) -> Problem:
    problem = Problem(Kind.MACHINE, run.load_done, message, is_machine=True, check=Check.LOAD)
    return replace(problem, is_unchecked=True)


def _apart(run: RecordedRun, gap: float) -> str:
    measure = "a difference" if run.pooling_api == SCORE else "a cosine distance"
    return (
        f"{measure} of {gap:.2g} (the tolerance is {run.scenario_keys['outputs']['tolerance']:g})"
    )


def _has_unsound_answer(run: RecordedRun) -> bool:
    """Whether a failure that is reported elsewhere kept the outputs from being compared."""
    asked = [
        r.fields for r in run.recording.all(EventKind.REQUEST) if r.fields["stage"] == "pooled"
    ]
    sizes = {answer["pooled"]["dimensions"] for answer in asked if "pooled" in answer}
    return len(sizes) > 1 or any("pooled" not in a or "flaw" in a["pooled"] for a in asked)
