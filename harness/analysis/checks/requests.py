"""The checks of the load: every request finished with its tokens, and vLLM's counters agree."""

import math
from collections.abc import Iterator, Sequence

from harness.analysis.checks.answers import BROKEN_OFF
from harness.analysis.checks.crashes import has_crashed
from harness.analysis.checks.outputs import largest_difference
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun, not_shown
from harness.analysis.checks.role_faults import may_fail
from harness.analysis.checks.taken_steps import hang_in_steps, is_allowed_to_fail, taken_steps
from harness.core.compat.markers import (
    ACCEPTED_TOKENS_METRIC,
    CORRUPTED_REQUESTS,
    DRAFTED_TOKENS_METRIC,
    tokens_metric,
)
from harness.core.kinds import Kind
from harness.core.logprobs import has_nan, steps_of
from harness.core.recording.format import (
    AnswerFields,
    Event,
    EventKind,
    PatternDoneFields,
    RequestEvent,
)
from harness.core.text import counted
from harness.scenario.load import Load
from harness.scenario.mix import Control, controls_of

_LARGE = 8  # requests for each engine

_LOG_TRAILS_BY = 1.0  # seconds


def request_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds requests that failed, hung, or got another number of tokens than they asked for."""
    crashed, taken = has_crashed(run), taken_steps(run)
    for request in run.recording.all(EventKind.REQUEST):
        if may_fail(request, run):
            # It may fail now, but must not pass for whole when it is not.
            is_open_failure = (
                request.fields["error"] or request.fields["finish_reason"] in BROKEN_OFF
            )
            if not is_open_failure and (flaw := _flaw(request.fields)):
                yield Problem(Kind.REQUEST_FAILED, request.time, f"{flaw}, and no error")
        elif message := request_failure(request.fields):
            if is_allowed_to_fail(request, taken, run.version):
                continue
            # A dying server may also end its streams early.
            is_cut = crashed and bool(
                request.fields["error"] or request.fields["finish_reason"] in BROKEN_OFF
            )
            problem = Problem(Kind.REQUEST_FAILED, request.time, message, is_consequence=is_cut)
            if names := request.fields.get("servers"):  # the last is where it failed
                problem.server = run.server_named(names[-1])
            yield problem

    for event in run.recording.all(EventKind.GAVE_UP):
        if event.fields["stage"] == "load":
            unfinished = counted(event.fields["unfinished"], "request")
            message = (
                f"no token came for {event.fields['seconds']:g} s, with {unfinished} unfinished"
            )
            if run.entrypoint == "script":
                message = (
                    f"the script printed nothing for {event.fields['seconds']:g} s (timeouts.stall)"
                )
            message = hang_in_steps(run, event.time, message)
            yield Problem(Kind.HANG, event.time, message, is_consequence=crashed)
    for stress in run.recording.all(EventKind.STRESS_DONE):
        if (still_open := stress.fields["unfinished"]) and not run.was_broken_before_stop:
            message = f"{counted(still_open, 'request')} neither ended nor failed in time"
            yield Problem(Kind.HANG, stress.time, message)


def request_failure(request: AnswerFields) -> str | None:
    """Returns what went wrong with a request, given the fields of its event."""
    return f"a request failed: {request['error']}" if request["error"] else _flaw(request)


def _flaw(request: AnswerFields) -> str | None:
    """Returns what is wrong with an answer that came without an error."""
    reason, tokens, asked = request["finish_reason"], request["tokens"], request["asked"]
    if flaw := request.get("stream_flaw"):
        return str(flaw)
    if request["hung_up"]:
        return None
    sent, used = request.get("prompt_ids"), request.get("prompt_tokens")
    if sent and used not in (None, sent) and reason not in BROKEN_OFF:
        return f"a prompt of {counted(sent, 'token id')} has {used} tokens by its answer's usage"
    if pooled := request.get("pooled"):
        is_counted = (used or 0) >= pooled["inputs"]
        return None if is_counted else f"an answer's usage counts {used} tokens for its inputs"
    if request["may_stop_early"] and reason in ("stop", "tool_calls", "length") and tokens:
        is_short = reason == "length" and tokens < min(asked, request.get("room", 0))
        if not is_short and tokens <= asked:
            return None
        return f"a request for {asked} tokens got {tokens}, with the finish reason {reason}"
    if reason != "length":
        return f"a request's finish reason is {reason or 'missing'}, not length"
    if tokens != asked:
        return f"a request for {asked} tokens got {tokens or 'none'}"
    return None


def pattern_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds load patterns that are not on record, or did not do what they are for."""
    # One of an exploration's many patterns may be answered too fast.
    must_hang_up = not run.manifest.get("load_seconds")
    done = {event.fields["pattern"]: event for event in run.recording.all(EventKind.PATTERN_DONE)}
    for index, load in enumerate(run.loads):
        if end := done.get(index):
            requests = run.requests_by_pattern[index]
            for kind, message in _shortfalls(load, end, requests, must_hang_up):
                is_consequence = load.pattern == "command" and has_crashed(run)
                yield Problem(kind, end.time, message, is_consequence=is_consequence)
            if uncounted := _uncounted_tokens(run, load, end, requests):
                uncounted.is_consequence = load.pattern == "command" and has_crashed(run)
                yield uncounted
        elif run.load_done < math.inf:
            yield Problem(Kind.REQUEST_FAILED, run.load_done, f"{load.pattern} is not on record")


def _shortfalls(
    load: Load, done: Event[PatternDoneFields], requests: list[RequestEvent], must_hang_up: bool
) -> Iterator[tuple[Kind, str]]:
    """Yields the ways in which a finished pattern did not do what it is for."""
    if load.pattern == "command":
        if done.fields["code"] is None:
            yield Kind.HANG, f"the load's command was still running after {load.timeout:g} s"
        elif done.fields["code"]:
            yield (
                Kind.REQUEST_FAILED,
                command_failure(done.fields["code"], done.fields["last_line"]),
            )
        return
    if not requests or len(requests) != done.fields["sent"]:
        yield (
            Kind.REQUEST_FAILED,
            f"only {len(requests)} of {done.fields['sent']} requests are on record",
        )
    was_cut = any(request.fields["hung_up"] or request.fields["error"] for request in requests)
    was_cut |= any(step.aborts_requests for step in load.during)
    if load.pattern == "disconnect" and must_hang_up and not was_cut:
        yield Kind.REQUEST_FAILED, "every answer ended before its client could hang up"


def command_failure(code: int, last_line: str | None) -> str:
    return f"the load's command exited with {code}" + (f": {last_line}" if last_line else "")


def _uncounted_tokens(
    run: RecordedRun, load: Load, done: Event[PatternDoneFields], requests: list[RequestEvent]
) -> Problem | None:
    """Checks the patterns whose work shows only in the server's token counter."""
    if done.fields.get("lacks_counter") and not run.is_launch:
        return None  # the verdict lists it as not run
    if load.pattern == "command" and done.fields["code"] == 0 and not done.fields["tokens"]:
        verb = "pooled" if load.is_pooling else "generated"
        message = f"the load's command succeeded, but vLLM {verb} nothing"
        problem = Problem(Kind.REQUEST_FAILED, done.time, message)
    elif load.pattern == "one_rank" and done.fields["tokens"] < sum(
        r.fields["tokens"] or 0 for r in requests
    ):
        message = f"requests for DP engine {load.dp_rank} went to others"
        problem = Problem(Kind.WRONG_TOPOLOGY, done.time, message)
    else:
        return None
    if done.fields.get("lacks_counter"):
        looked_for = f"`{tokens_metric(run.pooling_api)}` in /metrics"
        return not_shown(run, problem, f"the {load.pattern} load", looked_for)
    return problem


def control_problems(run: RecordedRun) -> Iterator[Problem]:
    """Checks what no single answer shows: adapters, pictures and speculation take effect."""
    if run.load_done == math.inf:
        return  # it has failed before
    requests = run.recording.all(EventKind.REQUEST)
    for number, control in enumerate(controls_of(run.loads)):
        answers = [
            r for r in requests if r.fields["stage"] == "control" and r.fields["control"] == number
        ]
        if any(answer.fields["error"] for answer in answers):
            continue  # it has failed as a request
        if message := _without_effect(control, answers, run.topology.dp):
            yield Problem(Kind.WRONG_OUTPUT, _time(answers, run), message)
    if run.manifest.get("model", {}).get("must_accept_drafts"):
        answers = [r for r in requests if r.fields["stage"] == "speculation"]
        if message := _without_gain(answers):
            problem = Problem(Kind.WRONG_OUTPUT, _time(answers, run), message)
            if answers and all(map(_lacks_counters, answers)):
                looked_for = f"`{DRAFTED_TOKENS_METRIC}` or `{ACCEPTED_TOKENS_METRIC}` in /metrics"
                problem = not_shown(run, problem, "speculation", looked_for)
            yield problem


def _lacks_counters(answer: RequestEvent) -> bool:
    return answer.fields["drafted"] is None or answer.fields["accepted"] is None


def _time(answers: list[RequestEvent], run: RecordedRun) -> float:
    return answers[-1].time if answers else run.load_done


def _without_effect(control: Control, answers: list[RequestEvent], engines: int) -> str | None:
    """Returns a message unless the adapter or the picture changes every engine's answers."""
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
            or_else = ", or reaches the base model's requests too" if is_adapter else ""
            return (
                f"{what} has no effect{or_else}; its answers{where} are {other}, "
                "with log-probabilities "
                f"at most {difference:.2f} apart (the tolerance is {control.tolerance:g})"
            )
    return None


def _without_gain(answers: list[RequestEvent]) -> str | None:
    """Returns a message unless speculative decoding had draft tokens accepted."""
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


def counter_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds failures that vLLM counts in /metrics, although its answers may look whole."""
    for done in run.recording.all(EventKind.PATTERN_DONE):
        if not (errors := done.fields.get("errors")):
            continue
        requests = run.requests_by_pattern[done.fields["pattern"]] + [
            r
            for r in run.recording.all(EventKind.REQUEST)  # that a pause may have rejected
            if r.fields["stage"] == "step" and 0 <= done.time - r.time <= done.fields["seconds"]
        ]
        seen = sum(
            bool(r.fields["error"] or r.fields["finish_reason"] == "error") for r in requests
        )
        if errors > seen:
            load = run.loads[done.fields["pattern"]].pattern
            message = (
                f"/metrics counts {counted(errors, 'request')} of the {load} load "
                f"with the finish reason error, but clients were told of {seen}"
            )
            yield Problem(Kind.REQUEST_FAILED, done.time, message, is_consequence=has_crashed(run))
    for end in run.recording.all(EventKind.LOAD_DONE):
        if corrupted := end.fields.get("corrupted"):
            message = f"logits were NaN in {counted(corrupted, 'request')} ({CORRUPTED_REQUESTS})"
            yield Problem(Kind.WRONG_OUTPUT, end.time, message)


def server_error_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds server errors under the user's own client, which may exit with 0 all the same.

    It reads both the counters and the access log, since either can be missing.
    """
    for done in _succeeded(run):
        responses = done.fields.get("responses", {})
        began = done.fields.get("began", done.time - done.fields["seconds"])
        ended = min(done.time + _LOG_TRAILS_BY, run.signalled)
        logged = [
            found
            for found in run.detector.findings
            if found.rule and found.rule.name == "server-error" and began <= found.time < ended
            if run.is_launch  # else they may be another client's, and `responses` is exact
        ]
        if logged or responses.get("5xx"):
            how = "answered with HTTP 5xx or an internal error"
            count = responses.get("5xx") or sum(found.count for found in logged)
        elif count := responses.get("error", 0):
            how = "ended with the finish reason error"
        else:
            continue
        message = f"the load's command succeeded, but vLLM {how} (failed requests: {count})"
        problem = Problem(Kind.REQUEST_FAILED, done.time, message, is_consequence=has_crashed(run))
        if logged:
            problem.line, problem.excerpt = logged[0].line, logged[0].excerpt
        yield problem


def _succeeded(run: RecordedRun) -> list[Event[PatternDoneFields]]:
    return [e for e in run.recording.all(EventKind.PATTERN_DONE) if e.fields.get("code") == 0]


def strict_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds idle DP engines and refused requests, which fail only under --strict."""
    return (problem for problem, fails in _strict_only(run) if fails)


def load_notes(run: RecordedRun) -> list[str]:
    """Returns the idle engines and refused requests that did not fail the case."""
    return [problem.message for problem, fails in _strict_only(run) if not fails]


def further_load_notes(run: RecordedRun) -> list[str]:
    """Says that the scenario alone may not show what this server's recording does."""
    if not (further := len(run.recording.all(EventKind.NEXT_LOAD))):
        return []
    return [
        f"A search sent this server {1 + further} loads, the further ones with a cache_salt, "
        "and all but the last had passed. The scenario and a bundle have only the first"
    ]


def _strict_only(run: RecordedRun) -> list[tuple[Problem, bool]]:
    """Returns what can fail only under --strict, each with whether it does in this run."""
    found = [*idle_engines(run), *((problem, True) for problem in refusals(run))]
    return [(problem, is_sure and run.manifest["strict"]) for problem, is_sure in found]


def refusals(run: RecordedRun) -> Iterator[Problem]:
    """Finds HTTP 4xx answers to the user's own client, which may send bad requests on purpose."""
    for done in _succeeded(run):
        if refused := done.fields.get("responses", {}).get("4xx"):
            message = f"vLLM refused {counted(refused, 'request')} of the load's command (HTTP 4xx)"
            yield Problem(Kind.REQUEST_FAILED, done.time, message)


def idle_engines(run: RecordedRun) -> Iterator[tuple[Problem, bool]]:
    """Finds DP engines that got none of a load which should have reached them all.

    Each comes with whether the load is known to have had a request open for every engine. vLLM's
    balancer may rightly send requests that come one by one to the same engine.
    """
    engines = run.topology.dp
    for done in run.recording.all(EventKind.PATTERN_DONE):
        tokens = done.fields.get("by_engine", [])
        idle = [engine for engine, count in enumerate(tokens) if not count]
        if not (idle and any(tokens)):
            continue
        load = run.loads[done.fields["pattern"]]
        requests = run.requests_by_pattern[done.fields["pattern"]]
        if load.command:  # its running requests are only sampled
            sent = enough = done.fields.get("responses", {}).get("2xx", 0)
            is_concurrent = done.fields["most_running"] >= engines
        else:
            sent, enough, is_concurrent = len(requests), _sent_among(requests, engines), True
        if enough >= _LARGE * engines:
            who = " and ".join(f"DP engine {engine}" for engine in idle)
            message = f"{who} got none of the {counted(sent, 'request')} of the {load.pattern} load"
            message += "" if is_concurrent else ", which may have come one by one"
            yield Problem(Kind.WRONG_TOPOLOGY, done.time, message), is_concurrent


def _sent_among(requests: Sequence[RequestEvent], at_once: int) -> int:
    """Counts the requests whose start made at least `at_once` requests open."""
    changes = [(r.time - r.fields["seconds"], 1) for r in requests] + [
        (r.time, -1) for r in requests
    ]
    count = now_open = 0
    for _, change in sorted(changes):
        now_open += change
        count += change > 0 and now_open >= at_once
    return count
