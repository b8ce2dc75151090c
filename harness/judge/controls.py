"""What no single answer shows: an adapter or a picture takes effect, and speculation pays."""

import math
from collections.abc import Iterator

from harness.dialect.markers import ACCEPTED_TOKENS_METRIC, DRAFTED_TOKENS_METRIC
from harness.judge.outputs import has_nan, largest_difference, steps_of
from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.judge.unproven import not_shown
from harness.kinds import Kind
from harness.load.mix import Control, controls_of
from harness.record.format import EventKind, RequestEvent


def control_problems(story: Story) -> Iterator[Problem]:
    if story.load_done == math.inf:
        return  # it has failed before
    requests = story.recording.all(EventKind.REQUEST)
    for number, control in enumerate(controls_of(story.loads)):
        answers = [
            r for r in requests if r.fields["stage"] == "control" and r.fields["control"] == number
        ]
        if any(answer.fields["error"] for answer in answers):
            continue  # it has failed as a request
        if message := _without_effect(control, answers, story.topology.dp):
            yield Problem(Kind.WRONG_OUTPUT, _time(answers, story), message)
    if story.manifest.get("model", {}).get("must_accept_drafts"):
        answers = [r for r in requests if r.fields["stage"] == "speculation"]
        if message := _without_gain(answers):
            problem = Problem(Kind.WRONG_OUTPUT, _time(answers, story), message)
            if answers and all(map(_lacks_counters, answers)):
                looked_for = f"`{DRAFTED_TOKENS_METRIC}` or `{ACCEPTED_TOKENS_METRIC}` in /metrics"
                problem = not_shown(story, problem, "speculation", looked_for)
            yield problem


def _lacks_counters(answer: RequestEvent) -> bool:
    return answer.fields["drafted"] is None or answer.fields["accepted"] is None


def _time(answers: list[RequestEvent], story: Story) -> float:
    return answers[-1].time if answers else story.load_done


def _without_effect(control: Control, answers: list[RequestEvent], engines: int) -> str | None:
    is_adapter = control.varies == "adapter"
    what = f"the adapter {control.adapter}" if is_adapter else "the picture"
    by_key = {(a.fields["turn"], a.fields["prompt"], a.fields["has_input"]): a for a in answers}
    if len(by_key) != (due := 2 * engines * len(control.prompts)):
        return f"{what} was not checked; only {len(by_key)} of {due} controls are on record"
    if any(map(has_nan, answers)):
        return f"log-probabilities are NaN; in the controls of {what}"
    if not all(map(steps_of, answers)):
        return f"{what} was not checked; its controls have no log-probabilities"
    for turn in range(engines):
        difference = max(
            largest_difference(by_key[turn, prompt, True], by_key[turn, prompt, False])
            for prompt in range(len(control.prompts))
        )
        if difference <= control.tolerance:
            other = "the base model's" if is_adapter else "those to another picture"
            engine = by_key[turn, 0, True].fields["engine"]
            where = "" if engine is None else f" on DP engine {engine}"
            or_else = ", or reaches the base model's requests too" * is_adapter
            return (
                f"{what} has no effect{or_else}; its answers{where} are {other}, "
                "with log-probabilities "
                f"at most {difference:.2f} apart (the tolerance is {control.tolerance:g})"
            )
    return None


def _without_gain(answers: list[RequestEvent]) -> str | None:
    if not answers:
        return "speculation was not checked; its request is not on record"
    for answer in (answer for answer in answers if not answer.fields["error"]):
        where = (
            "" if answer.fields["engine"] is None else f" on DP engine {answer.fields['engine']}"
        )
        if _lacks_counters(answer):
            return f"speculation does not run; /metrics has none of its counters{where}"
        if not answer.fields["accepted"]:
            return f"speculation accepted no token; {answer.fields['drafted']} were drafted{where}"
    return None
