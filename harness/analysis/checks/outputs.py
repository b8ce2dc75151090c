"""The checks of outputs: sound log-probabilities, and the same tokens as the reference's."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.kinds import Kind
from harness.core.logprobs import Step, has_nan, lead, match, other_text, steps_of
from harness.core.recording.format import EventKind, Manifest, RequestEvent
from harness.core.recording.reader import Recording
from harness.core.response import IMPOSSIBLE
from harness.core.verdict import Check, OutputFigures
from harness.scenario.sections import OF_THE_SAME_VLLM

_LEAST_OF_THE_LIKELIEST = -20.0  # an even choice among 400 million tokens has more
_ROUNDING = 0.05
_CLEARLY_LIKELIER = 0.25  # more than a step of bfloat16 for logits below 64
# Flags and their values with which a greedy request may get another token than the likeliest.
_STEERS_SAMPLING = re.compile(r"logits.processors|watermark|diffusion|typical|synthetic|relaxed")


def answers_in(recording: Recording) -> list[RequestEvent]:
    """Returns the answers to the scenario's `outputs` prompts, by prompt and engine."""
    requests = recording.all(EventKind.REQUEST)
    answers = [r for r in requests if r.fields["stage"] == "outputs" and not r.fields["error"]]
    return sorted(
        answers, key=lambda answer: (answer.fields["prompt"], answer.fields["engine"] or 0)
    )


def logprob_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds missing outputs, and log-probabilities or token ids that no model can give."""
    answers = answers_in(run.recording)
    outputs = run.scenario_keys.get("outputs")
    if outputs and run.load_done < math.inf and not run.pooling_api:
        loads = 1 + len(run.recording.all(EventKind.NEXT_LOAD))
        due = len(outputs["prompts"]) * run.topology.dp * loads
        asked = sum(r.fields["stage"] == "outputs" for r in run.recording.all(EventKind.REQUEST))
        if asked != due:
            message = f"only {asked} of {due} outputs are on record"
            yield Problem(Kind.REQUEST_FAILED, run.load_done, message)
    requests = [r for r in run.recording.all(EventKind.REQUEST) if not r.fields["error"]]
    probes, controls = (
        [request for request in requests if request.fields["stage"] in stages]
        for stages in (("idle", "probe"), ("control",))
    )
    # What is wrong with every answer is wrong with the probes too.
    yield from [*_unsound(run, answers)] or _unsound(run, probes)
    yield from _impossible_numbers(run, [answer for answer in controls if not has_nan(answer)])
    negative = [r for r in run.recording.all(EventKind.REQUEST) if _has_negative_ids(r)]
    if negative and has_a_sampler(run):
        message = f"token ids are negative (such answers: {len(negative)})"
        yield Problem(Kind.WRONG_OUTPUT, negative[0].time, message)


def _unsound(run: RecordedRun, answers: Sequence[RequestEvent]) -> Iterator[Problem]:
    short = [answer for answer in answers if len(steps_of(answer)) != answer.fields["tokens"]]
    if broken := [answer for answer in answers if has_nan(answer)]:
        message = f"log-probabilities are NaN; in {_some_of(broken, answers)}"
        yield Problem(Kind.WRONG_OUTPUT, broken[0].time, message)
    elif short:
        message = f"log-probabilities are missing; in {_some_of(short, answers)}"
        yield Problem(Kind.WRONG_OUTPUT, short[0].time, message)
    yield from _impossible_numbers(run, [answer for answer in answers if not has_nan(answer)])


def _has_negative_ids(answer: RequestEvent) -> bool:
    is_listed = any(str(step["chosen"]).startswith("token_id:-") for step in steps_of(answer))
    return is_listed or bool(answer.fields.get("negative_ids"))


def has_a_sampler(run: RecordedRun) -> bool:
    """Whether tokens were really sampled. On simulated GPUs the sampler computes nothing."""
    return not is_simulated(run.manifest)


def is_simulated(manifest: Manifest) -> bool:
    return any("simulated GPUs" in stand_in for stand_in in manifest["stand_ins"])


def _impossible_numbers(run: RecordedRun, answers: Sequence[RequestEvent]) -> Iterator[Problem]:
    if not has_a_sampler(run):
        return
    flags = run.answering_flags
    are_logits = str(flags.get("logprobs-mode")).endswith("logits")
    flaws = {
        place: flaw
        for place, answer in enumerate(answers)
        for step in reversed(steps_of(answer))
        if (flaw := _impossibility(step, are_logits))
    }
    if broken := [answers[place] for place in flaws]:
        message = f"{next(iter(flaws.values()))}; in {_some_of(broken, answers)}"
        yield Problem(Kind.WRONG_OUTPUT, broken[0].time, message)
    if _STEERS_SAMPLING.search(str(flags)):
        return
    greedy = (a for p, a in enumerate(answers) if a.fields.get("is_greedy") and p not in flaws)
    if wrong := [a for a in greedy if any(lead(s) < -_CLEARLY_LIKELIER for s in steps_of(a))]:
        message = f"a greedy token is not the likeliest; in {_some_of(wrong, answers)}"
        yield Problem(Kind.WRONG_OUTPUT, wrong[0].time, message)


def _impossibility(step: Step, are_logits: bool) -> str | None:
    """Returns why no weights, not even dummy ones, can give these numbers.

    Tokens other than the chosen one may well be ruled out.
    """
    listed = [*{**step["top"], step["chosen"]: step["logprob"]}.values()]
    if min(step["logprob"], step["top"].get(step["chosen"], 0)) <= IMPOSSIBLE:
        return "the chosen token's log-probability is minus infinity"
    if are_logits:
        return None
    if max(listed) > _ROUNDING:
        return "log-probabilities are positive"
    if max(listed) < _LEAST_OF_THE_LIKELIEST:
        return "even the likeliest token has next to no probability"
    if sum(map(math.exp, listed)) > 1 + _ROUNDING:
        return "probabilities add up to more than 1"
    return None


def reference_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds outputs that differ from those of the reference, if the run has one."""
    if run.reference and (problem := compare(run, run.reference).problem):
        yield problem


def output_figures(run: RecordedRun) -> OutputFigures | None:
    if run.reference:
        return compare(run, run.reference).figures
    tokens = sum(len(steps_of(answer)) for answer in answers_in(run.recording))
    return OutputFigures(None, tokens) if tokens else None


@dataclass
class OutputComparison:
    """The result of comparing a run's outputs with a reference's."""

    figures: OutputFigures
    problem: Problem | None


def compare(run: RecordedRun, reference: Recording) -> OutputComparison:
    """Compares greedy tokens and log-probabilities with the reference's, up to a near-tie."""
    keys = run.scenario_keys["outputs"]
    tolerance, figures = keys["tolerance"], OutputFigures(keys["reference"])
    expected = {answer.fields["prompt"]: answer for answer in reversed(answers_in(reference))}
    answers, flaws, is_telling = answers_in(run.recording), [], False
    for answer in (answer for answer in answers if not has_nan(answer)):
        theirs = expected[answer.fields["prompt"]]
        found = match(steps_of(answer), steps_of(theirs), lambda _: tolerance)
        largest = max(figures.largest_difference, found.largest_difference)
        figures.largest_difference = round(largest, 5)
        figures.tokens += found.tokens
        figures.near_ties += found.has_near_tie
        is_telling |= found.is_telling
        flaw = found.flaw
        if not (flaw or found.has_near_tie):
            flaw = other_text(answer, theirs, keys["reference"] in OF_THE_SAME_VLLM)
        if flaw:
            flaws.append((answer, flaw))
    # Without a token to compare, every answer has failed already.
    if figures.tokens and not (flaws or is_telling):  # its second choice would never be refused
        message = "the reference is sure of no token, so nothing could fail; lower the tolerance"
        problem = Problem(Kind.MACHINE, run.load_done, message, is_machine=True, check=Check.LOAD)
        return OutputComparison(figures, problem)
    if not flaws:
        return OutputComparison(figures, None)
    where = _some_of([answer for answer, _ in flaws], answers)
    message = f"outputs differ from the reference's; in {where}: {flaws[0][1]}"
    return OutputComparison(figures, Problem(Kind.WRONG_OUTPUT, flaws[0][0].time, message))


def largest_difference(one: RequestEvent, other: RequestEvent) -> float:
    """Returns the largest gap in log-probability, up to where two answers' tokens differ."""
    return match(steps_of(one), steps_of(other), lambda _: math.inf).largest_difference


def _some_of(some: Sequence[RequestEvent], answers: Sequence[RequestEvent]) -> str:
    first, has_engines = some[0], any(answer.fields["engine"] for answer in answers)
    engine = f" on DP engine {first.fields['engine']}" if has_engines else ""
    prompt = first.fields["prompt"] + 1
    when = " under load" if first.fields["stage"] == "probe" else ""
    return f"{len(some)} of {len(answers)} answers, first for prompt {prompt}{engine}{when}"
