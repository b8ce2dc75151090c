"""The check of answers: they have their tokens, fit their schema, and call offered tools."""

import json
import math
from collections.abc import Iterator
from typing import Any

from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.kinds import Kind
from harness.core.recording.format import EventKind, RequestEvent, ToolCallFields
from harness.core.response import has_tokens_without_text, lacks_tokens, may_have_text
from harness.core.text import counted, shorten
from harness.scenario.load import ANY_TOOL, RequestKind

BROKEN_OFF = ("abort", "error")  # the finish reasons by which a server admits a failure
_Flaw = tuple[str, str]  # what is wrong, and how it shows in this answer


def empty_answers(run: RecordedRun) -> list[RequestEvent]:
    """Returns answers far short of their `usage`, unless a retry showed tokens without text."""
    requests = run.recording.all(EventKind.REQUEST)
    recounts = [request for request in requests if request.fields["stage"] == "recount"]
    if any(has_tokens_without_text(recount.fields) for recount in recounts):
        return []
    if not recounts and run.load_done == math.inf:
        return []  # it failed before they could be asked for again
    asked_once = [r for r in requests if r.fields["stage"] not in ("recount", "stress")]
    if empty := [request for request in asked_once if lacks_tokens(request.fields)]:
        return empty
    # A chunk for each token shows nothing if none has text, unless the tokens have none.
    streams = [
        r for r in asked_once if r.fields["stage"] == "load" and r.fields["first_token_seconds"]
    ]
    has_text = [any(may_have_text(r.fields) for r in some) for some in (streams, recounts)]
    is_lost = has_text == [False, True]
    return [r for r in streams if is_lost and not (r.fields["error"] or r.fields["hung_up"])]


def _empty_under_stress(run: RecordedRun) -> list[RequestEvent]:
    """Returns the empty answers around a fault or a stop.

    These cannot be asked for again, so earlier answers must show that tokens have text.
    """
    requests = run.recording.all(EventKind.REQUEST)
    earlier = (r for r in requests if r.fields["stage"] != "stress" and r.fields.get("received"))
    if any(r.fields["received"]["text"] < (r.fields["tokens"] or 0) for r in earlier):
        return []
    streams = (r for r in requests if r.fields["stage"] == "stress")
    return [
        r for r in streams if r.fields["finish_reason"] not in BROKEN_OFF and lacks_tokens(r.fields)
    ]


def answer_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds empty answers, and structured ones that break their schema or call a wrong tool."""
    for empty in filter(None, (empty_answers(run), _empty_under_stress(run))):
        first = empty[0]
        chunks, size = first.fields["chunks"], first.fields["received"]["text"]
        received = f"{counted(chunks, 'chunk')} with {size} bytes of text"
        message = (
            f"an answer lacks the {first.fields['tokens']} tokens that its usage claims: {received}"
        )
        yield Problem(Kind.REQUEST_FAILED, first.time, f"{message} (such answers: {len(empty)})")
    done = {event.fields["pattern"]: event for event in run.recording.all(EventKind.PATTERN_DONE)}
    for index, load in enumerate(run.loads):
        for number, kind in enumerate(load.mix):
            sent = [r for r in run.requests_by_pattern[index] if r.fields.get("mix") == number]
            if not sent and index in done:
                message = f"no request of kind {number + 1} of the mix is on record"
                yield Problem(Kind.REQUEST_FAILED, done[index].time, message)
            # The others have failed as requests.
            whole = [
                r
                for r in sent
                if not r.fields["error"] and r.fields["finish_reason"] not in BROKEN_OFF
            ]
            flaws = [(r, flaw) for r in whole if kind.is_structured and (flaw := _flaw(kind, r))]
            if flaws:
                first, (what, detail) = flaws[0]
                where = f"{len(flaws)} of {len(whole)} answers of kind {number + 1}"
                message = f"{what}; in {where}, first in request {first.fields['number']}: {detail}"
                if not all(tool.strict for tool in kind.tools or ()):
                    message += "; newer vLLM holds only a tool with `strict: true` to its schema"
                yield Problem(Kind.WRONG_OUTPUT, first.time, message)


def _flaw(kind: RequestKind, answer: RequestEvent) -> _Flaw | None:
    text = answer.fields.get("text") or ""
    if kind.tools:
        flaw = _call_flaw(kind, answer.fields.get("tool_calls") or [], text)
    else:
        misfit = _misfit(text, kind.json_schema or {})
        flaw = ("JSON does not fit its schema", misfit) if misfit else None
    if flaw and answer.fields["finish_reason"] == "length":
        limit = counted(answer.fields["asked"], "token")
        advice = "if it is only long, raise output_tokens or bound the schema"
        return "a structured answer does not end", f"cut off at {limit} ({advice}); {flaw[1]}"
    return flaw


def _call_flaw(kind: RequestKind, calls: list[ToolCallFields], text: str) -> _Flaw | None:
    if not calls:
        return "no tool was called", f"the answer is {_quoted(text)}"
    schemas = {
        t.name: t.parameters
        for t in kind.tools or ()
        if kind.tool_choice in _choices_allowing(t.name)
    }
    for call in calls:
        if call["name"] not in schemas:
            return "a wrong tool was called", f"{_quoted(call['name'])}, not {' or '.join(schemas)}"
        if misfit := _misfit(call["arguments"], schemas[call["name"]]):
            return "a tool's arguments do not fit its schema", f"for {call['name']}, {misfit}"
    return None


def _choices_allowing(tool: str) -> tuple[str, ...]:
    """Returns the values of `tool_choice` that allow a tool."""
    return (*ANY_TOOL, tool)


def _misfit(text: str, schema: dict[str, Any]) -> str | None:
    """Returns why the text is not JSON that fits the schema, or None if it is."""
    from jsonschema import Draft202012Validator, exceptions, validators  # slow to import
    from referencing import Registry

    try:
        value = json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return f"{_quoted(text)} is not JSON"
    # With a registry of its own, it fetches no reference.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    error = exceptions.best_match(validator.iter_errors(value))
    return f"at {error.json_path}, {shorten(error.message, 160)}" if error else None


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")


def _quoted(text: str) -> str:
    return repr(shorten(text, 120))
