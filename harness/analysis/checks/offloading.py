"""The check of the offload pattern: evicted prompts come from the connector, and unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass

from harness.analysis.checks.crashes import has_crashed
from harness.analysis.checks.nonsense import why_no_real_outputs
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun, answering_flags, not_shown
from harness.core.compat.markers import PROMPT_TOKEN_SOURCES_METRIC
from harness.core.compat.offloading import is_most_of
from harness.core.kinds import Kind
from harness.core.logprobs import has_nan, match, or_rounding, steps_of
from harness.core.recording.format import (
    Event,
    EventKind,
    Manifest,
    RepeatedFields,
    RequestEvent,
    SendingFields,
)
from harness.core.text import counted
from harness.scenario.sections import Outputs

_ALTERNATIVES = 5  # that a request for log-probabilities asks for


def why_not_compared(manifest: Manifest) -> str | None:
    """Says why the answers before and after the eviction cannot be compared, if they cannot."""
    if why := why_no_real_outputs(manifest):
        return why
    most = answering_flags(manifest).get("max-logprobs")
    is_limited = str(most) in map(str, range(_ALTERNATIVES))
    return f"max-logprobs is below {_ALTERNATIVES}" if is_limited else None


@dataclass
class _Prompt:
    """One prompt of the pattern, with the answers to it."""

    event: Event[RepeatedFields]
    answers: dict[int, RequestEvent]  # of the whole pattern, by number

    @property
    def has_failed_request(self) -> bool:
        sendings = (*self.event.fields["before"], *self.event.fields["after"])
        return any(self.answer(sending).fields["error"] for sending in sendings)

    def answer(self, sending: SendingFields) -> RequestEvent:
        return self.answers[sending["number"]]


def offloading_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds prompts that were recomputed after their eviction, or came back with other answers."""
    for done in run.recording.all(EventKind.PATTERN_DONE):
        if (load := run.loads[done.fields["pattern"]]).pattern != "offload":
            continue
        prompts = _prompts(run, done.fields["pattern"])
        sound = [prompt for prompt in prompts if not prompt.has_failed_request]
        problems = [
            problem
            for prompt in sound
            for problem in (_not_loaded(run, prompt), _other_answer(run, prompt))
            if problem
        ]
        due = load.requests * run.topology.dp
        if not problems and len(sound) < due and len(sound) == len(prompts):
            message = f"only {len(prompts)} of {due} evicted prompts are on record"
            problems.append(Problem(Kind.KV_TRANSFER, done.time, message))
        # The first failure, or else the first reason why there could be none.
        for problem in sorted(problems, key=lambda problem: problem.is_machine)[:1]:
            problem.is_consequence = has_crashed(run)
            yield problem


def _prompts(run: RecordedRun, pattern: int) -> list[_Prompt]:
    answers = {answer.fields["number"]: answer for answer in run.requests_by_pattern[pattern]}
    events = run.recording.all(EventKind.REPEATED)
    return [_Prompt(event, answers) for event in events if event.fields["pattern"] == pattern]


def _not_loaded(run: RecordedRun, prompt: _Prompt) -> Problem | None:
    fields, time = prompt.event.fields, prompt.event.time
    tokens, where = fields["prompt_tokens"], _where(run, prompt)

    def unchecked(why: str) -> Problem:
        message = f"KV offloading is not checked: {why}"
        return Problem(Kind.MACHINE, time, message, is_machine=True, is_unchecked=True)

    last = fields["after"][-1] if fields["after"] else None
    if last and is_most_of(last.get("loaded", 0), tokens):
        return None
    if fields["reset_error"] or not last:
        return unchecked(f"the prefix cache could not be reset; {fields['reset_error']}")
    if "loaded" not in last:
        message = f"vLLM did not count where a prompt's tokens came from{where}"
        looked_for = f"`{PROMPT_TOKEN_SOURCES_METRIC}` that counts the prompt in /metrics"
        return not_shown(run, Problem(Kind.KV_TRANSFER, time, message), "offloading", looked_for)
    if is_most_of(last["cached"] + last["loaded"], tokens):
        return unchecked(f"after the reset, the prefix cache{where} still had the prompt")
    second, flags = fields["before"][-1], run.answering_flags
    caches = flags.get("enable-prefix-caching", not flags.get("no-enable-prefix-caching"))
    if caches and not is_most_of(second.get("cached", 0) + second.get("loaded", 0), tokens):
        return unchecked(
            f"even before its eviction, a prompt of {tokens} tokens was not reused{where}; "
            "if this model's blocks are larger, raise prompt_tokens"
        )
    message = (
        f"an evicted prompt was recomputed{where}; the connector loaded {last['loaded']} of its "
        f"{tokens} tokens, in the last of {counted(len(fields['after']), 'repeat')}"
    )
    return Problem(Kind.KV_TRANSFER, time, message)


def _other_answer(run: RecordedRun, prompt: _Prompt) -> Problem | None:
    """Compares each answer from loaded KV with those from before that owe the connector nothing.

    One match will do: with a quantized cache, a hit can rightly differ from a whole prefill.
    """
    if why_not_compared(run.manifest):
        return None
    first, second = prompt.event.fields["before"]
    expected = [*map(prompt.answer, [first, second] if second.get("loaded") == 0 else [first])]
    loaded = [prompt.answer(s) for s in (second, *prompt.event.fields["after"]) if s.get("loaded")]
    tolerance = (run.scenario_keys.get("outputs") or {}).get("tolerance", Outputs().tolerance)
    for answer in (*expected, *loaded):
        is_loaded = answer in loaded
        if has_nan(answer) or len(steps_of(answer)) != answer.fields["tokens"]:
            message = f"log-probabilities are {'NaN' if has_nan(answer) else 'missing'}"
            message += f"; in an answer {'from loaded KV' if is_loaded else 'before the eviction'}"
            kind = Kind.KV_TRANSFER if is_loaded else Kind.WRONG_OUTPUT
            return Problem(kind, answer.time, message + _where(run, prompt))
    for answer in loaded:
        flaws = [
            match(steps_of(answer), steps_of(other), or_rounding(tolerance)).flaw
            for other in expected
        ]
        if all(flaws):
            message = f"an answer from loaded KV differs from the first{_where(run, prompt)}"
            return Problem(Kind.KV_TRANSFER, answer.time, f"{message}; {flaws[0]}")
    return None


def _where(run: RecordedRun, prompt: _Prompt) -> str:
    return f" on DP engine {prompt.event.fields['engine']}" if run.topology.dp > 1 else ""


def unchecked(run: RecordedRun) -> Iterator[str]:
    """Yields what a known failure has kept from being checked."""
    for index, load in enumerate(run.loads):
        if load.pattern == "offload":
            sound = sum(not prompt.has_failed_request for prompt in _prompts(run, index))
            if left := load.requests * run.topology.dp - sound:
                yield f"the offloading of {counted(left, 'prompt')}"


def offloading_notes(run: RecordedRun) -> list[str]:
    """Says how much the connector loaded, and what that leaves open."""
    prompts = [event.fields for event in run.recording.all(EventKind.REPEATED)]
    if not (repeated := [one for one in prompts if one["after"] and "loaded" in one["after"][-1]]):
        return []
    loaded = sum(one["after"][-1]["loaded"] for one in repeated)
    note = (
        f"The connector loaded {loaded} of the {sum(one['prompt_tokens'] for one in repeated)} "
        f"tokens of {counted(len(repeated), 'evicted prompt')}"
    )
    if late := sum(len(one["after"]) > 1 for one in repeated):
        note += f"; {late} had to be evicted and sent more than once"
    if why := why_not_compared(run.manifest):
        note += f". Their answers were not compared, since {why}"
    return [note]
