"""Runs in which vLLM logs nothing wrong, and which must still not pass."""

import asyncio
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest

from harness.analysis.reports.terminal import describe
from harness.core.response import has_tokens_without_text, lacks_tokens
from harness.run.evidence.gpu_monitor import is_being_killed
from harness.run.load.client import Client
from harness.scenario.requests import Request
from tests.support import cause, events, judge_again

pytestmark = pytest.mark.usefixtures("_short_waits")
CUDA = {"device": "cuda", "follow_up": 0}
ACCESS = ("failed", "illegal-memory-access")
PASSED = ("passed", None)
CLIENT = """
import json, sys, urllib.request
for body in json.loads(sys.argv[2]):
    body = {"prompt": "short", "max_tokens": 3, "stream": True} | body
    try:
        urllib.request.urlopen(sys.argv[1] + "/v1/completions", json.dumps(body).encode()).read()
    except OSError:
        pass
"""
LOAD = {"prompt": "long enough to be load"}


class Edited:
    """A copy of a recording, to change and judge again."""

    def __init__(self, attempt):
        self.folder = attempt.folder.with_name("edited")
        shutil.copytree(attempt.folder, self.folder, dirs_exist_ok=True)
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        self.rows = [*map(json.loads, (self.folder / "events.jsonl").read_text().splitlines())]

    def first(self, kind, **fields):
        return next(r for r in self.rows if r["kind"] == kind and fields.items() <= r.items())

    def add(self, kind, time, **fields):
        self.rows.append({"time": time, "kind": kind, **fields})
        return self

    def verdict(self):
        rows = sorted(self.rows, key=lambda row: row["time"])
        (self.folder / "events.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
        (self.folder / "manifest.json").write_text(json.dumps(self.manifest))
        return judge_again(self.folder)

    def result(self):
        verdict = self.verdict()
        return verdict.outcome, verdict.root_cause and verdict.root_cause.kind


def client(*bodies):
    return {"command": [sys.executable, "-c", CLIENT, "{url}", json.dumps(bodies)]}


@pytest.mark.slow
class TestGpus:
    @pytest.fixture
    def healthy(self, bench, simulate_gpus):
        simulate_gpus(2)
        return bench.run("shows-on-gpu", CUDA)

    def test_a_programs_xid_fails_in_every_phase(self, healthy):
        def result(after, xid, shift=1e-6, gpu="GPU-1abc", **fields):
            copy = Edited(healthy)
            time = copy.first(after)["time"] + shift
            return copy.add("gpu-event", time, gpu=gpu, xid=xid, **fields).result()

        for after in ("spawned", "ready", "signal", "leftovers"):
            assert result(after, 31) == ACCESS
            assert result(after, 13) == result(after, 43) == ("failed", "cuda-error")
            assert result(after, 45) == PASSED
        assert result("ready", 31, gpu=None) == ACCESS
        assert result("ready", 31, gpu="GPU-7abc") == result("spawned", 31, -1e-3) == PASSED
        assert result("clean-up", 31) == result("signal", 31, during_kill=True) == PASSED
        assert result("ready", 31, shared=True) == ("error", "machine")

    def test_only_a_kill_before_it_excuses_an_xid(self, healthy):
        for shift, status in ((-1, "failed"), (0.1, "passed")):
            copy = Edited(healthy)
            death = copy.first("exit", pid=copy.first("gpu-processes")["processes"][0]["pid"])
            death["code"] = -signal.SIGKILL
            spawned = copy.first("spawned")["time"]
            for row in copy.rows:  # the stop takes 2 s longer
                row["time"] += 2 if row["time"] > copy.first("signal")["time"] > spawned else 0
            verdict = copy.add("gpu-event", death["time"] + shift, gpu="GPU-1abc", xid=31).verdict()
            assert verdict.checks["illegal_memory_access"] == status
        assert verdict.evidence_notes[-1].startswith("After a rank was killed, GPU 1")

    def test_a_planned_kill_does_not_excuse_the_xid_just_before_it(self, bench, simulate_gpus):
        simulate_gpus(2)
        attempt = bench.run("xid-31:1:load", CUDA, fault={"kill": 0})
        assert cause(attempt)[::2] == ("illegal-memory-access", "serving")
        copy = Edited(attempt)
        for row in (row for row in copy.rows if row["kind"] == "gpu-event"):
            row["time"] = copy.first("fault")["time"] + 1e-3
        assert copy.result() == PASSED

    def test_an_xid_in_the_stop_fails_unless_a_stranger_may_have_had_it(self, bench, simulate_gpus):
        nvml = simulate_gpus(2)
        assert cause(bench.run("xid-31:1:shutdown", CUDA))[::2] == (ACCESS[1], "shutdown")
        nvml.events_file.write_text("1 pid 1\n")
        assert "another program" in bench.run("xid-31:1:load", CUDA).verdict.root_cause.message

    def test_a_rank_is_where_most_of_its_memory_is(self, healthy):
        def result(*uses, grown=0, **manifest):
            copy = Edited(healthy)
            listed = copy.first("gpu-processes")
            owners = [{"node": 0, "pid": p["pid"]} for p in listed["processes"]] + [{}]
            listed["processes"] = [
                {"gpu": f"GPU-{gpu}abc", "bytes": size, **owners[rank]} for rank, gpu, size in uses
            ]
            copy.first("gpu-memory", when="peak")["bytes"]["GPU-1abc"] = grown
            copy.manifest |= manifest
            return copy.result()

        crowded, unknown = ("failed", "wrong-topology"), -1
        assert result((0, 0, 9000), (1, 0, 9000)) == crowded
        assert result((0, 0, 9000), (1, 0, 9000), (1, 1, 500)) == crowded
        assert result((0, 0, 9000), (1, 0, 9000), share_gpu=True) == PASSED
        assert result((0, 0, 9000), (1, 1, 9000), (1, 0, 500), (unknown, 0, 500)) == PASSED
        assert result((0, 0, None), (1, 1, None), (1, 0, None)) == PASSED
        assert result((unknown, 0, 9000), (unknown, 0, 9000)) == crowded
        assert result((unknown, 0, 9000), (unknown, 0, 500), (unknown, 1, 9000)) == PASSED
        assert result((unknown, 0, 9000), (unknown, 0, 500), grown=1 << 30) == result() == PASSED


@pytest.mark.slow
def test_a_kill_shows_before_its_victim_is_collected():
    with subprocess.Popen(["sleep", "60"]) as victim:
        was_killed = is_being_killed(victim.pid)
        victim.kill()
        os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WNOWAIT)
        assert (was_killed, is_being_killed(victim.pid)) == (False, True)


@pytest.mark.slow
def test_log_probabilities_that_no_weights_can_give(bench):
    attempt = bench.run(outputs={"prompts": ["a"], "tokens": 2})

    def message(chosen, other, mode="raw_logprobs"):
        copy = Edited(attempt)
        step = {"chosen": "a", "logprob": chosen, "top": {"a": chosen, "b": other}}
        copy.first("request", stage="outputs")["logprobs"][1] = step
        copy.manifest["scenario"]["args"]["logprobs_mode"] = mode
        root = copy.verdict().root_cause
        return root and root.message

    assert "minus infinity; in 1 of 2" in message(-9999.0, -9999.0)
    assert "minus infinity" in message(-9999.0, -0.1)
    assert "minus infinity" in message(-9999.0, 3.0, "raw_logits")
    assert "NaN" in message(-0.1, None)
    assert "positive" in message(2.0, -1.0)
    assert "more than 1" in message(0.0, 0.0)
    assert "next to no probability" in message(-100.0, -100.0)
    even = -math.log(262_144)
    assert message(even, even) is message(0.0, -9999.0) is message(9.0, 8.0, "raw_logits") is None


def answer_to(serve, choices, tokens=8, **body):
    class Streaming(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            chunks = [{"choices": [choice]} for choice in choices]
            for chunk in (*chunks, {"usage": {"completion_tokens": tokens}}):
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

    async def ask():
        async with Client(int(serve(Streaming).rpartition(":")[2]), "m", None) as asking:
            request = Request({"max_tokens": tokens, "ignore_eos": True, "temperature": 0} | body)
            return await asking.complete(request, lambda: None)

    return asyncio.run(ask()).fields


@pytest.mark.parametrize(
    ("choices", "body", "lacks"),
    [
        ([{"text": ""}], {}, True),
        ([{"text": "a"}], {}, True),
        ([{"text": ""}], {"temperature": 1}, True),
        ([{"delta": {"role": "assistant", "content": ""}}, {"delta": {}}], {}, True),
        ([{"text": "a"}], {"temperature": 1}, False),
        ([{"delta": {}}], {"include_reasoning": False}, False),
        ([{"text": ""} for _ in range(8)], {}, False),
        ([{"text": "a b c d e f g h"}], {}, False),
        ([{"text": "", "token_ids": [*range(8)]}], {}, False),
        ([{"delta": {"role": "assistant", "reasoning": "let me see"}}], {}, False),
        ([{"delta": {"tool_calls": [{"function": {"arguments": '{"a": 1}'}}]}}], {}, False),
    ],
)
def test_what_came_is_held_against_usage(serve, choices, body, lacks):
    answer = answer_to(serve, choices, **body)
    assert (answer["error"], lacks_tokens(answer)) == (None, lacks)
    assert has_tokens_without_text(answer) == ("token_ids" in choices[0])


def test_an_empty_chunk_too_many_is_no_first_token(serve):
    answer = answer_to(serve, [{"text": ""}, {"text": "a"}], tokens=1)
    assert answer["first_token_seconds"] == answer["last_token_seconds"]


@pytest.mark.slow
def test_empty_answers_fail_but_tokens_without_text_pass(bench):
    limits = {"ttft": "1m", "itl": "1m"}
    (bench.folder / "r.jsonl").write_text('{"prompt": "once upon a time", "max_tokens": 9}')
    load = [{"stream": False}, {"api": "chat"}, {"pattern": "replay", "file": "../r.jsonl"}]
    verdict = bench.run("empty-answer", load=[*load, {"limits": limits}]).verdict
    assert verdict.root_cause.message.endswith("0 bytes of text (such answers: 25)")
    assert (verdict.load[-1].ttft_p99, verdict.load[-1].itl_p99) == (None, None)

    attempt = bench.run("textless", load=load)
    recounts = [r for r in events(attempt.folder, "request") if r["stage"] == "recount"]
    assert (attempt.verdict.outcome, len(recounts), attempt.verdict.load[1].itl_p99) == (
        "passed",
        1,
        None,
    )


@pytest.mark.slow
class TestOwnClient:
    @pytest.mark.parametrize(
        ("fault", "words"),
        [("http-500", "HTTP 5xx or an internal error"), ("stream-error", "finish reason error")],
    )
    def test_the_counters_show_errors_without_an_access_log(self, bench, fault, words):
        root = bench.run(fault, load=client({}, LOAD, LOAD)).verdict.root_cause
        assert root.kind == "request-failed"
        assert root.message.endswith(f"{words} (failed requests: 2)")

    def test_refusals_are_a_note_and_only_its_own_time_counts_in_the_log(self, bench):
        attempt = bench.run(load=client({}, {"model": "unknown"}))
        assert attempt.verdict.outcome == "passed"
        assert "refused 1 request" in describe(attempt)
        copy = Edited(attempt)
        copy.manifest["strict"] = True
        assert copy.result() == ("failed", "request-failed")

        for moment, outcome in (("listening", "passed"), ("pattern-done", "failed")):
            copy = Edited(attempt)
            time, log = copy.first(moment)["time"] - 1e-3, copy.folder / "combined.log"
            line = 'INFO:     127.0.0.1:9 - "POST /v1/completions HTTP/1.1" 503 Service Unavailable'
            log.write_text(f"{log.read_text()}{line}\n")
            with (copy.folder / "lines.tsv").open("a") as index:
                index.write(f"{time}\t0\t{copy.first('spawned')['pid']}\n")
            assert copy.result()[0] == outcome


@pytest.mark.slow
def test_an_engine_that_gets_none_of_a_large_load(bench):
    shape = {"requests": 40, "output_tokens": 2}
    serial = {"pattern": "concurrency", "concurrency": 1, **shape}
    pinned, own = {"pattern": "one_rank", **shape}, client(*(LOAD for _ in range(16)))
    attempt = bench.run("unbalanced", load=[serial, {"requests": 4}, pinned, shape, own])
    burst = "DP engine 1 got none of the 40 requests of the burst load"
    assert attempt.verdict.outcome == "passed"
    assert attempt.verdict.evidence_notes == [
        burst,
        "DP engine 1 got none of the 16 requests of the command load, "
        "which may have come one by one",
    ]
    copy = Edited(attempt)
    copy.manifest["strict"] = True
    assert [failure.message for failure in copy.verdict().causes] == [burst]
    copy.first("pattern-done", pattern=4)["most_running"] = 2
    assert len(copy.verdict().causes) == 2
