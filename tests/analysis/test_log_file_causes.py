"""Kinds of log that `diagnose` once got wrong."""

import json

import pytest

from fixtures.logs import (
    ACCESS,
    ANSWERED,
    API,
    ENGINE,
    ENGINE_FRAMES,
    aftermath,
    crashed,
    engine_failure,
    failure,
    logged,
    started,
    starting,
    stopped,
    traceback,
    worker,
    worker_failure,
)
from harness.analysis.reports.failures import describe_log
from tests.support import REPOSITORY, diagnose

SMALL = REPOSITORY / "fixtures/small_logs"
LABELS = [json.loads(row) for row in (SMALL / "labels.jsonl").read_text().splitlines()]
SCRIPT = logged("", 1, "Initializing a V1 LLM engine (v0.11.0) with config: model='m'")
ENGINE_UP = [*SCRIPT, *logged("", 5, "init engine (profile, create kv cache, warmup model) took")]
CTRL_C = ["^C", *traceback("KeyboardInterrupt", ["run.py:<module>", "vllm/v1/engine/a.py:get"])]
WAITING = "No available shared memory broadcast block found in 60 seconds."
NCCL = "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"
FATAL = "EngineCore encountered a fatal error."


def rates(second, generated, running):
    text = f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {generated:.1f}"
    return logged(API, second, f"Engine 000: {text} tokens/s, Running: {running} reqs")


def result(log):
    verdict = diagnose(log)
    return verdict.root_cause.kind if verdict.root_cause else verdict.outcome


@pytest.mark.parametrize("label", LABELS, ids=lambda label: label["file"])
def test_small_logs(label):
    log = (SMALL / label["file"]).read_bytes()
    verdict = diagnose(log)
    cause = verdict.root_cause
    if label["kind"] == "none":
        assert (verdict.outcome, cause) == ("passed", None)
        return
    assert verdict.outcome == "failed"
    assert cause.kind in (label["kind"], *label["also_ok"])
    assert label["phase"] in (None, cause.phase)
    if cause.kind != "hang":
        near = log.decode().split("\n")[max(0, cause.line - 3) : cause.line + 2]
        assert label["evidence"] in "\n".join(near)
    assert label["evidence"] in describe_log(verdict)


def test_a_stalled_server_that_is_stopped_blames_no_rank():
    verdict = diagnose((SMALL / "stall-then-stop-blames-rank.log").read_bytes())
    assert (verdict.root_cause.rank, verdict.silent_ranks, verdict.other_failures) == (None, [], [])


def test_a_rust_panic_has_its_reason():
    verdict = diagnose((SMALL / "rust-panic-message-lost.log").read_bytes())
    assert "The global thread pool has not been" in verdict.root_cause.message
    assert verdict.other_failures == []


def test_a_stack_under_a_heading_is_no_traceback():
    lines = logged(API, 9, "Slow call, from:", *traceback("")[1:-1], level="ERROR")
    assert result([*started(), *lines, ANSWERED]) == "passed"


class TestRay:
    TASK = "ray::RayWorkerWrapper.execute_method() (pid=7, ip=192.0.2.1, actor_id=0a)"
    WRAPPER = f"ray.exceptions.RayTaskError(KeyError): {TASK}"
    DIED = "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task."

    @pytest.mark.parametrize("frames", [["plugin/a.py:route"], ["vllm/v1/worker/a.py:route"]])
    @pytest.mark.parametrize("is_logged", [True, False])
    def test_the_remote_exception_is_the_cause(self, frames, is_logged):
        error = "\n".join([self.WRAPPER, *traceback("KeyError: 'expert'", frames)[1:]])
        lines = engine_failure(9, error) if is_logged else traceback(error, ["run.py:<module>"])
        verdict = diagnose([*started(), *lines])
        assert (verdict.root_cause.message, verdict.other_failures) == ("KeyError: 'expert'", [])

    def test_a_remote_chain(self):
        link = ["", "During handling of the above exception, another exception occurred:", ""]
        first, second = (traceback(e, ["plugin/a.py:f"])[1:] for e in ("KeyError: 1", ACCESS))
        error = "\n".join([self.WRAPPER, *first, *link, self.TASK, *second])
        assert result([*started(), *engine_failure(9, error)]) == "illegal-memory-access"

    def test_a_wrapper_alone_is_no_lost_peer(self):
        verdict = diagnose([*started(), *engine_failure(9, self.WRAPPER)])
        assert (verdict.root_cause.kind, verdict.cause_is_missing) == ("python-exception", True)

    @pytest.mark.parametrize(
        "line",
        [
            "2026-03-01 00:00:09,1\tWARNING worker.py:9 -- Worker exit type: NODE_OUT_OF_MEMORY",
            "(raylet) 1 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers",
            "ray.exceptions.OutOfMemoryError: 1 worker(s) were killed",
        ],
    )
    def test_its_own_out_of_memory_kill(self, line):
        died = engine_failure(9, self.DIED)
        assert result([*started(), *died, line]) == result([*started(), line, *died]) == "host-oom"

    def test_its_guess_at_one_is_none(self):
        guess = "(1) The process is killed by SIGKILL by OOM killer due to high memory usage."
        count = "(raylet) 0 Workers (tasks / actors) killed due to memory pressure (OOM), 1 Workers"
        log = [*started(), *engine_failure(9, f"{self.DIED}\n{guess}"), count]
        assert result(log) == "peer-lost"


class TestCtrlC:
    BATCH = (*ENGINE_UP, "Processed prompts:   0%| | 0/8")
    IN_THE_STOP = worker_failure(0, 900, "AttributeError: no attribute 'queue'")

    @pytest.mark.parametrize(
        ("before", "phase"),
        [
            ([*starting(), *logged(ENGINE, 65, WAITING)], "startup"),
            (starting(), "startup"),
            (BATCH, "serving"),
            ([*started(), *logged(ENGINE, 65, WAITING)], "serving"),
            ([*started(), *rates(10, 5, 2)], "serving"),
        ],
    )
    @pytest.mark.parametrize("after", [logged(ENGINE, 900, "Bye"), IN_THE_STOP])
    def test_it_ends_a_hang(self, before, phase, after):
        cause = diagnose([*before, *CTRL_C, *after]).root_cause
        assert (cause.kind, cause.phase, cause.rank) == ("hang", phase, None)

    @pytest.mark.parametrize(
        ("before", "second", "expected"),
        [
            (starting(), 20, "unknown"),
            (BATCH, 20, "unknown"),
            (started(), 900, "passed"),
            ([*started(), *rates(10, 5, 2), *rates(20, 1, 0)], 900, "passed"),
            ([*starting(), *logged(ENGINE, 65, WAITING), *started()[-3:]], 900, "passed"),
        ],
    )
    def test_it_ends_none(self, before, second, expected):
        assert result([*before, *CTRL_C, *logged(ENGINE, second, "Bye")]) == expected


@pytest.mark.parametrize(
    ("frame", "kind"),
    [
        ("torch/_inductor/compile_fx.py:compile_fx_inner", "compile-error"),
        ("vllm/compilation/backends.py:compile", "compile-error"),
        ("triton/compiler/compiler.py:compile", "compile-error"),
        ("vllm/compilation/cuda_graph.py:__call__", "python-exception"),
    ],
)
def test_a_failed_assertion_in_compilation(frame, kind):
    frames = ["vllm/v1/worker/gpu_worker.py:profile_run", frame, "torch/fx/node.py:check"]
    assert result([*starting(), *worker_failure(0, 4, "AssertionError", frames)]) == kind


@pytest.mark.parametrize("later", [9, 12])
@pytest.mark.parametrize(
    "error", ["KeyError: 'req-7'", "RuntimeError: Worker failed with error 'req-7', please check"]
)
def test_the_first_engines_error_when_its_peers_follow(error, later):
    first = failure("(EngineCore_DP1 pid=21) ", 9, error, ENGINE_FRAMES, FATAL)
    peer = failure("(Worker_DP0_TP0 pid=30) ", later, NCCL, announcement="WorkerProc failed.")
    verdict = diagnose([*started(), *first, *peer])
    assert ("req-7" in verdict.root_cause.message, verdict.other_failures) == (True, [])


WOKEN = logged("", 9, "It took 0.5 seconds to wake up tags {'weights'}.")
ASLEEP = logged("", 9, "It took 0.5 seconds to fall asleep.")
EXITING = "[shutdown] EngineCore: exiting busy loop"
ACTOR = "(Rewards pid=6) "
STEP = "(TaskRunner pid=5) step:1 - loss:0.5 - timing_s/gen:12.5"


def caught(error):
    return [ACTOR + line for line in traceback(error, ["trainer/rewards.py:score"])]


CAUGHT = caught("KeyError: 1")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([], "unknown"),
        (ASLEEP, "unknown"),
        ([*ASLEEP, *WOKEN], "unknown"),
        ([*ASLEEP, *WOKEN, *ASLEEP], "passed"),
        (["Training Progress:   0%| | 0/2 [00:00<?, ?it/s]", *WOKEN, *ASLEEP], "unknown"),
        ([*WOKEN, "Training Progress: 100%| | 2/2"], "passed"),
        (["Training Progress:  50%| | 1/2"], "passed"),
        (["Training Progress:  50%| | 1/2", *WOKEN], "unknown"),
        ([*worker_failure(0, 9, "KeyError: 1"), "Training Progress: 50%| | 1"], "python-exception"),
        ([STEP], "passed"),
        ([*CAUGHT, STEP, CAUGHT[-1]], "passed"),
        ([*logged(ACTOR, 6, "Automatically detected platform cuda."), *CAUGHT, STEP], "passed"),
        ([*logged(ACTOR, 6, "Using a connector"), *CAUGHT, STEP], "python-exception"),
        ([*caught("KeyError: 1"), STEP, *caught("KeyError: 2")], "passed"),
        ([*caught("KeyError: 1"), STEP, *caught("TypeError: x")], "python-exception"),
        ([STEP, *caught("KeyError: 1")], "python-exception"),
        (logged(ENGINE, 9, EXITING), "passed"),
        (logged(ENGINE, 900, EXITING), "unknown"),
        ([*logged(ENGINE, 9, EXITING), *CTRL_C], "unknown"),
        (logged(worker(0), 9, "Parent process exited, terminating worker"), "unknown"),
    ],
)
def test_an_engine_without_a_server(lines, expected):
    assert result([*ENGINE_UP, *lines]) == expected


def test_a_server_whose_engine_ends_before_it_listens_has_not_come_up():
    assert result([*started()[:-2], *logged(ENGINE, 9, EXITING)]) == "unknown"


@pytest.mark.parametrize(("answers", "expected"), [(1, "unknown"), (2, "passed"), (5, "unknown")])
def test_requests_without_tokens_must_be_the_ones_answered(answers, expected):
    assert result([*started(), *rates(10, 0, 2), *[ANSWERED] * answers]) == expected


@pytest.mark.parametrize(
    ("margin", "name"),
    [
        ("[pod/{}/vllm] ", "pod/decode-1/vllm"),
        ("{}  | ", "decode-1"),
        ("{} vllm ", "decode-1 vllm"),
        ("", "decode-1.log"),
    ],
)
def test_the_pod_of_the_root_cause_is_named(margin, name):
    log = []
    for pod, lines in (("prefill-0", started()), ("decode-1", crashed())):
        log += [margin.format(pod) + x for x in lines] if margin else [f"==> {pod}.log <==", *lines]
    verdict = diagnose(log)
    assert verdict.root_cause.container == name
    assert describe_log(verdict).startswith(f"FAILED: illegal-memory-access in {name} on rank 1")


def test_each_failure_has_its_file():
    report = describe_log(diagnose(crashed(), worker_failure(0, 11, "KeyError: 1")))
    assert "file:     0.log" in report
    assert "(line 11 of 1.log)" in report


@pytest.mark.parametrize(
    ("before", "gaps"),
    [
        (started(), 0),
        ([*started(), *rates(10, 5, 0)], 0),
        (ENGINE_UP, 0),
        ([*ENGINE_UP, "Training Progress:  50%| | 1/2"], 0),
        ([*started(), *rates(10, 5, 2)], 1),
        ([*ENGINE_UP, "Processed prompts:   0%| | 0/8"], 1),
        (started()[:-2], 1),
    ],
)
def test_idle_time_is_no_gap(before, gaps):
    assert len(diagnose([*before, *aftermath(9000), *stopped(9001)]).gaps) == gaps


@pytest.mark.parametrize(
    ("log", "is_rocm"),
    [
        (crashed(ACCESS.replace("CUDA", "HIP")), True),
        ([*started(), "Memory access fault by GPU node-3 on address 0x7f00."], True),
        ([*logged("", 0, "Automatically detected platform rocm."), *crashed()], True),
        ([*logged("", 0, "Using a backend", site="rocm.py:9"), *started(), *aftermath(9)], True),
        ([*logged("", 0, "No amdsmi", site="rocm.py:9", level="WARNING"), *crashed()], False),
    ],
)
def test_rocm_gets_no_advice_for_cuda(log, is_rocm):
    advice = " ".join(diagnose(log).next_steps)
    assert ("CUDA" in advice or "Xid" in advice) != is_rocm
