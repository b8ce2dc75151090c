"""Logs that look well at a glance, and are not."""

import pytest

from fixtures.logs import (
    ANSWERED,
    API,
    API_FRAMES,
    ENGINE,
    READY,
    failure,
    logged,
    started,
    starting,
    stopped,
    traceback,
    worker_failure,
)
from harness.analysis.reports.failures import describe_log
from tests.support import diagnose, recorded

SCRIPT = logged("", 1, "Initializing a V1 LLM engine (v0.11.0) with config: model='m'")
DONE = "Processed prompts: 100%|#| 8/8 [00:01<00:00]"
PROBED = ANSWERED.replace("POST /v1/completions", "GET /health")
REFUSED = ANSWERED.replace("200 OK", "500 Internal Server Error")
BROKE = logged(API, 9, "It broke", level="ERROR")


def rates(second, generated, running, engine=0):
    text = f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {generated:.1f}"
    return logged(API, second, f"Engine {engine:03}: {text} tokens/s, Running: {running} reqs")


def waiting(second):
    return logged(ENGINE, second, "No available shared memory broadcast block found in 60 seconds.")


def died(code):
    text = f"Worker proc VllmWorker-1 died unexpectedly (exit code: {code}), shutting down."
    return logged(ENGINE, 9, text, level="ERROR")


def result(*logs):
    verdict = diagnose(*logs)
    return verdict.root_cause.kind if verdict.root_cause else verdict.outcome


@pytest.fixture(params=["read", "skimmed"])
def _either_way(request, monkeypatch):
    if request.param == "skimmed":
        monkeypatch.setattr("harness.analysis.log_files.lines.READ_IN_FULL", 0)
        monkeypatch.setattr("harness.analysis.log_files.skim.REACH", 0)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["ERROR:    [Errno 98] cannot bind: address already in use"], "port-in-use"),
        (["ERROR:    Application startup failed. Exiting."], "peer-lost"),
        (["F0301 00:00:09.5 12 pool.cc:9] Check failed: size > 0"], "native-crash"),
        (["##[error]Process completed with exit code 139."], "native-crash"),
        (["Error: The command exited with status 137"], "peer-lost"),
        ([*stopped(9), *died(-11)], "native-crash"),
        (
            traceback("RuntimeError: a.cu:1:2: error: bad", API_FRAMES),
            "python-exception",
        ),
        (["[1]+  Exit 1                  vllm serve m"], "unknown"),
        (["##[error]Process completed with exit code 1."], "unknown"),
        (["ERROR:    Something new"], "unknown"),
        (["[rank1]:[E301 00:00:09.5 New.cpp:1] Something new"], "unknown"),
        (["vllm-1 exited with code 0"], "passed"),
        ([*stopped(9), "vllm-1 exited with code 137"], "passed"),
        # Only work shows that the server got over it.
        ([*BROKE, PROBED], "unknown"),
        ([*BROKE, *rates(10, 0, 0)], "unknown"),
        ([*BROKE, ANSWERED.replace("/v1/completions", "/tokenize")], "unknown"),
        ([*BROKE, ANSWERED, PROBED], "passed"),
        ([REFUSED, ANSWERED], "passed"),
        ([REFUSED, REFUSED, REFUSED, ANSWERED], "unknown"),
        ([*waiting(60), *waiting(120), *waiting(180), ANSWERED], "unknown"),
        ([*waiting(60), *waiting(120), *waiting(180), *rates(190, 5, 1)], "passed"),
        # A long prompt gets no token for a while either.
        (rates(10, 0, 1), "unknown"),
        ([*rates(10, 0, 1), *rates(20, 5, 1)], "passed"),
        ([*rates(10, 0, 1), *rates(90, 0, 0)], "passed"),
        ([*rates(10, 0, 1), *rates(50, 0, 1)], "hang"),
        ([*rates(10, 0, 1), *stopped(300)], "hang"),
        ([*rates(10, 0, 1), ANSWERED, *stopped(300)], "unknown"),
        ([*rates(10, 0, 1, engine=1), *rates(90, 5, 1), ANSWERED], "hang"),
        ([*rates(10, 0, 1, engine=1), *rates(80, 5, 1, engine=1), *rates(90, 5, 1)], "passed"),
    ],
)
def test_how_a_servers_log_ends(lines, expected):
    assert result([*started(), *lines, "the end"]) == expected


def test_uvicorns_heading_over_a_refused_request_is_no_unknown_error():
    refusal = traceback("ValueError: This model's maximum context length is 8", API_FRAMES)
    assert result([*started(), "ERROR:    Exception in ASGI application", *refusal]) == "passed"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([DONE, *died(None)], "passed"),
        ([DONE, *died(-11)], "native-crash"),
        ([DONE, *died(-9)], "peer-lost"),
        ([DONE, "Killed"], "host-oom"),
        ([DONE, *waiting(60)], "hang"),
        ([DONE.replace("8/8", "998/1000")], "unknown"),
        ([DONE.replace("8/8", "1000/1000")], "passed"),
    ],
)
def test_how_a_scripts_log_ends(lines, expected):
    assert result([*SCRIPT, *lines]) == expected


class TestSeveralWriters:
    def test_another_services_web_server_is_not_vllms(self):
        sidecar = [f"proxy-1  | {line.removeprefix(API)}" for line in (READY, ANSWERED, ANSWERED)]
        assert result([*(f"vllm-1  | {line}" for line in starting()), *sidecar]) == "unknown"
        assert result([*sidecar, *(f"vllm-1  | {line}" for line in started())]) == "passed"

    def test_stdout_and_stderr_in_two_files_are_one_server(self):
        out = [*starting(), *logged(API, 5, "Starting vLLM API server 0 on http://[::1]:80")]
        assert result(out, [*logged(API, 6, "Hello"), READY.removeprefix(API)]) == "passed"

    def test_a_finished_start_does_not_cover_for_an_unfinished_one(self):
        verdict = diagnose(starting(), started())
        assert (verdict.outcome, "line 1 of 0.log" in verdict.reason) == ("unknown", True)

    def test_nor_a_finished_batch(self):
        assert result([*SCRIPT, "Processed prompts:  40%|#|"], [*logged("", 2, "x"), DONE]) == (
            "unknown"
        )

    @pytest.mark.parametrize("name", ["dp2-ep-eager", "dp2-ep-graph", "tp2-eager"])
    def test_a_headless_node_alone_decides_nothing(self, name):
        verdict = diagnose(recorded(f"gpu-0.26.0-{name}.node1"))
        assert (verdict.outcome, verdict.next_steps) == ("unknown", ["Add node 0's log."])

    def test_files_do_not_show_who_was_first_within_a_second(self):
        first, second = (worker_failure(rank, 9, "KeyError: 1") for rank in (0, 1))
        verdict = diagnose(first, second)
        assert (verdict.root_cause.rank, verdict.root_cause.ranks) == (None, [0, 1])
        assert "on ranks 0, 1 while serving" in describe_log(verdict)
        assert diagnose(first, worker_failure(1, 8, "KeyError: 1")).root_cause.rank == 1


def test_an_error_in_an_issues_prose_is_pointed_out():
    verdict = diagnose(["```", *started(), "```", "Later it says `KeyError: 1`."])
    assert verdict.outcome == "passed"
    assert f"line {len(started()) + 3}, outside the code blocks" in verdict.next_steps[0]


def test_nccls_warning_is_shown_beside_its_error():
    warning = "host:101:101 [1] socket.cc:9 NCCL WARN no route to host"
    error = failure(ENGINE, 3, "RuntimeError: NCCL error: unhandled system error")
    assert "note:     NCCL WARN no route" in describe_log(diagnose([*starting(), warning, *error]))
