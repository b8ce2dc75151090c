"""Answers that look whole and are not, and known failures that must hide no other."""

import asyncio
import json
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from fixtures.edited import Edited
from harness.analysis.checks.judge import parts_owed
from harness.analysis.checks.outputs import compare
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.checks.requests import request_failure
from harness.analysis.logs.rules import built_in_rules
from harness.core.recording.format import Event
from harness.core.response import Response
from harness.run.load.client import Client
from harness.run.traffic import answer_room
from harness.scenario.requests import Request
from tests.support import events

pytestmark = pytest.mark.usefixtures("_short_waits")
STORED = Path(__file__).parents[2] / "fixtures/recordings/sim-0.36.0-dp2-ep-graph"
WORD, END = {"text": " w"}, {"text": " w", "finish_reason": "length"}
BLANK = {"text": 0, "listed": 0, "most": 64}


def failure_of(serve, choices, ids=None, used=3, after=b"", **body):
    lists = [c if isinstance(c, list) else [c] for c in choices]

    class Streaming(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            chunks = [{"id": ids[n] if ids else "a", "choices": c} for n, c in enumerate(lists)]
            for chunk in (*chunks, {"usage": {"completion_tokens": 4, "prompt_tokens": used}}):
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n" + after)

    async def ask():
        async with Client(int(serve(Streaming).rpartition(":")[2]), "m", None) as client:
            request = Request({"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True} | body)
            return await client.complete(request, lambda: None)

    return request_failure(asyncio.run(ask()).fields)


@pytest.mark.parametrize(
    ("choices", "keys", "words"),
    [
        ([*[WORD] * 6, END], {}, "7 chunks with text"),
        ([WORD, END, WORD], {}, "went on after"),
        ([{"finish_reason": "abort"}, END], {}, "abort was followed by length"),
        ([{"finish_reason": "error"}, END], {}, "error was followed by length"),
        ([WORD, END], {"ids": "ab"}, "more than one request id"),
        ([WORD | {"index": 0}, END | {"index": 1}], {}, "more than one choice index"),
        ([WORD, END], {"used": 2}, "3 token ids has 2 tokens"),
        ([WORD, END], {"after": b'data: {"error": "late"}\n\n'}, "went on after [DONE]"),
        ([WORD, [END, {"finish_reason": "error"}]], {}, "has the finish reason error"),
    ],
)
def test_a_stream_that_contradicts_itself_fails(serve, choices, keys, words):
    assert words in failure_of(serve, choices, **keys)


@pytest.mark.parametrize(
    ("choices", "keys"),
    [
        ([*[{"text": ""}] * 9, *[WORD] * 4, END], {}),
        ([*[{"delta": {"tool_calls": [{"function": {"arguments": "a"}}]}}] * 9, END], {}),
        ([WORD, END, {"text": "", "finish_reason": "length"}], {}),
        ([WORD, END], {"used": 2, "truncate_prompt_tokens": 2}),
        ([WORD, END], {"used": 2, "prompt": "abc"}),
    ],
)
def test_what_healthy_streams_do_passes(serve, choices, keys):
    assert failure_of(serve, choices, **keys) is None


def test_an_answer_that_ends_with_length_has_all_that_there_was_room_for(tmp_path):
    def fails(tokens, room, reason="length"):
        result = Response(40, tokens, finish_reason=reason, may_stop_early=True, room=room)
        return request_failure(result.fields) is not None

    assert (fails(39, 200), fails(41, None)) == (True, True)
    assert (fails(39, 39), fails(39, None), fails(9, 200, "stop")) == (False, False, False)
    assert answer_room(256, 250, tmp_path, {"generation-config": "vllm"}) == 6
    for args in ({"generation-config": "x"}, {"override-generation-config": {"max_new_tokens": 9}}):
        assert answer_room(256, 6, tmp_path, args) is None
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 20}')
    assert answer_room(256, 6, tmp_path, {}) == 20


@pytest.fixture
def run():
    stored = Edited(STORED)
    stored.manifest["stand_ins"] = []
    return stored


def load_of(run):
    return [request for request in run.all("request") if request.fields["stage"] == "load"]


def add_request(run, stage, after="ready", **fields):
    whole = Response(64, 64, 64, finish_reason="length").fields | {"engine": None}
    event = Event(run.first(after).time + 0.001, "request", whole | {"stage": stage} | fields)
    run.events.append(event)
    run.events.sort(key=lambda event: event.time)
    return run


def add_output(run, logprob=-0.1, **fields):
    step = {"chosen": "token_id:1", "logprob": logprob, "top": {"token_id:2": -3.0}}
    fields = {"prompt": 0, "asked": 1, "tokens": 1, "logprobs": [step]} | fields
    return add_request(run, "outputs", **fields)


def message(run):
    cause = run.verdict().root_cause
    return cause and f"{cause.kind}: {cause.message}"


@pytest.mark.parametrize(("text", "fails"), [(128, True), (0, False)])
def test_a_load_without_text_fails_if_its_tokens_have_some(run, text, fails):
    for request in load_of(run):
        request.fields["received"] = BLANK
    add_request(run, "recount", received={"text": text, "listed": 64, "most": 128})
    assert ("lacks the 64 tokens" in str(message(run))) == fails


def test_a_stream_in_a_stop_needs_its_tokens_unless_tokens_can_lack_text(run):
    add_request(run, "stress", "signal", chunks=1, received={"text": 2, "listed": 0, "most": 2})
    assert "lacks the 64 tokens" in message(run)
    load_of(run)[0].fields["received"] = BLANK
    assert message(run) is None


def test_what_vllm_counts_as_failed_or_corrupted_fails(run):
    run.first("load-done").fields["corrupted"] = 2
    assert message(run).startswith("wrong-output: logits were NaN in 2 requests")
    run.first("pattern-done").fields["errors"] = 1
    assert message(run).startswith("request-failed: /metrics counts 1 request")


def test_negative_token_ids_fail(run):
    load_of(run)[0].fields["negative_ids"] = 64
    assert message(run).startswith("wrong-output: token ids are negative")


@pytest.mark.parametrize(
    ("logprob", "is_greedy", "args", "fails"),
    [
        (-4.0, True, {}, True),
        (-3.1, True, {}, False),
        (-4.0, False, {}, False),
        (-4.0, True, {"logits-processors": "mine:Ban"}, False),
    ],
)
def test_a_greedy_token_is_the_likeliest(run, logprob, is_greedy, args, fails):
    run.manifest["scenario"]["args"] |= args
    add_output(run, logprob, is_greedy=is_greedy)
    assert ("is not the likeliest" in str(message(run))) == fails


@pytest.mark.parametrize(
    ("reference", "text", "fails"),
    [
        ("one_rank", " w", False),
        ("one_rank", "w", True),
        ("one_rank", "", True),
        ("0.26.0", "w\ufffd", False),
        ("0.26.0", "\ufffd", True),
    ],
)
def test_the_same_token_ids_give_the_same_text(run, reference, text, fails):
    run.manifest["scenario"]["outputs"] = {"reference": reference, "tolerance": 0.5}
    recorded = RecordedRun(add_output(run, text=text), built_in_rules())
    problem = compare(recorded, add_output(Edited(STORED), text=" w")).problem
    assert bool(problem and "but the text has" in problem.message) == fails


def test_a_known_failure_in_the_load_still_owes_the_restart(run):
    run.manifest["scenario"]["shutdown"]["restart"] = True
    load_of(run)[0].fields["error"] = "a passing trouble"
    run.first("pattern-done").fields["errors"] = 1
    assert parts_owed(run, built_in_rules()) == []
    run.expects(kind="request-failed", message="passing trouble")
    assert parts_owed(run, built_in_rules()) == ["restart"]


def test_an_expected_failure_says_what_was_never_checked(run):
    load_of(run)[0].fields["error"] = "a passing trouble"
    run.expects(kind="request-failed", message="passing trouble")
    assert not any("Never checked" in note for note in run.verdict().evidence_notes)

    run.events[:] = [e for e in run.events if e.kind not in ("pattern-done", "load-done")]
    run.manifest["scenario"]["shutdown"]["restart"] = True
    verdict = run.verdict()
    assert verdict.expected
    assert verdict.evidence_notes[-1].endswith(
        "the rest of the load; the stop of a healthy server; the restart"
    )


@pytest.mark.slow
class TestOnTheDouble:
    @staticmethod
    def known(words, **scope):
        scope = scope or {"device": "cpu"}
        return {"kind": "request-failed", "message": words, "reason": "It is known.", **scope}

    def test_only_a_failure_that_is_known_here_lets_the_load_go_on(self, bench):
        load = [{"requests": 2, "output_tokens": 4}, {"requests": 3, "output_tokens": 4}]
        known = self.known("passing trouble")
        attempt = bench.run("one-stream-error", load=load, known_failure=known)
        assert (attempt.verdict.expected, len(attempt.verdict.load)) == (True, 2)

        known = self.known("passing trouble", versions="<0.1")
        attempt = bench.run("one-stream-error", load=load, known_failure=known)
        assert (attempt.verdict.expected, events(attempt.folder, "pattern-done")) == (False, [])

    def test_a_known_failure_of_the_command_hides_no_later_pattern(self, bench):
        load = [{"command": ["false"]}, {"requests": 2, "output_tokens": 4}]
        verdict = bench.run("short-output", load=load, known_failure=self.known("exited")).verdict
        assert not verdict.expected
        assert "for 4 tokens got 3" in verdict.other_failures[0].message

    def test_the_run_gathers_what_shows_a_silent_failure(self, bench):
        verdict = bench.run("blank-stream counts-errors corrupted").verdict
        messages = " ".join(cause.message for cause in verdict.causes)
        for words in ("0 bytes of text", "/metrics counts 4 requests", "NaN in 3 requests"):
            assert words in messages
