"""What a log alone proves: cause and consequence, ranks, phases, health, and when it is unknown."""

import pytest

from fixtures.logs import (
    ACCESS,
    ANSWERED,
    API,
    API_FRAMES,
    ENGINE,
    ENGINE_DEAD,
    MODEL_FRAMES,
    READY,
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
from tests.support import diagnose, recorded

NCCL = "RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
STORE_LOST = "[rank{}]:[W301 00:00:10.5 TCPStore.cpp:1] [c10d] recvValue failed on SocketImpl(fd=9)"
WAITING = "No available shared memory broadcast block found in 60 seconds."
START_FAILED = "RuntimeError: Engine core initialization failed. See root cause above."
UNCAUGHT = ("bin/vllm:<module>", "vllm/entrypoints/openai/api_server.py:run_server")
LOADING = ("vllm/v1/worker/gpu_worker.py:load_model", "vllm/models/m.py:load_weights")
SCRIPT = logged("", 1, "Initializing a V1 LLM engine (v0.11.0) with config: model='m'")


def root(*logs):
    cause = diagnose(*logs).root_cause
    return cause.kind, cause.rank, cause.phase


def died(second, index=1, code=""):
    text = f"Worker proc VllmWorker-{index} died unexpectedly{code}, shutting down executor."
    return logged(ENGINE, second, text, level="ERROR")


def halves(name):
    return [f"gpu-0.26.0-{name}.node{node}" for node in (0, 1)]


class TestRecordings:
    @pytest.mark.parametrize(
        ("names", "expected", "ranks"),
        [
            (["cpu-0.19.1-dp2-ep"], ("native-crash", 0, "serving"), [0]),
            (["cpu-0.32.0-dp2-ep"], ("python-exception", 1, "serving"), [0, 1]),
            (["cpu-0.32.0-tp2-kill1"], ("peer-lost", 1, "serving"), [1]),
            (["cpu-0.32.0-tp2-kill1-json"], ("peer-lost", 1, "serving"), [1]),
            (["cpu-0.19.1-tp2-abort1"], ("native-crash", 1, "serving"), [1]),
            (["cpu-0.32.0-tp2-no-weights"], ("model-load", 0, "startup"), [0, 1]),
            (["cpu-0.32.0-tp2-stop1"], ("hang", None, "serving"), []),
            (["gpu-0.26.0-tp1-graph-ima-core"], ("illegal-memory-access", 0, "serving"), [0]),
            (halves("tp2-eager-ima1"), ("illegal-memory-access", 1, "serving"), [1]),
        ],
    )
    def test_failures(self, names, expected, ranks):
        logs = list(map(recorded, names))
        assert root(*logs) == root(*reversed(logs)) == expected
        verdict = diagnose(*logs)
        assert (verdict.root_cause.ranks, verdict.other_failures) == (ranks, [])

    @pytest.mark.parametrize(
        ("names", "was_killed"),
        [
            (["cpu-0.19.1-dp2-moe"], False),
            (["cpu-0.32.0-tp2"], False),
            (["cpu-0.32.0-tp2-ctrl-c"], True),
            (["cpu-0.19.1-tp2-offline"], False),
            (halves("dp2-ep-eager"), False),
            (halves("dp2-ep-graph"), True),
            (halves("tp2-eager"), True),
        ],
    )
    def test_servers_that_worked(self, names, was_killed):
        verdict = diagnose(*map(recorded, names))
        assert (verdict.outcome, verdict.root_cause, verdict.consequences) == ("passed", None, [])
        assert any(note.kind == "forced-kill" for note in verdict.notes) == was_killed
        assert verdict.checks["shutdown"] == "not-run"

    @pytest.mark.parametrize("name", ["cpu-0.32.0-tp2", "gpu-0.26.0-dp2-ep-graph.node0"])
    def test_no_cut_during_startup_passes(self, name):
        lines = recorded(name).split(b"\n")
        ready = next(n for n, line in enumerate(lines) if b"startup complete" in line)
        outcomes = {diagnose(b"\n".join(lines[:cut])).outcome for cut in range(0, ready + 1, 3)}
        assert outcomes == {"unknown"}

    @pytest.mark.parametrize("name", ["cpu-0.32.0-dp2-ep", "gpu-0.26.0-tp1-graph-ima-core"])
    def test_no_cut_after_the_first_sign_of_a_crash_passes(self, name):
        lines = recorded(name).split(b"\n")
        first = next(n for n, line in enumerate(lines) if b" ERROR " in line)
        cuts = range(first + 1, first + 120, 4)
        assert "passed" not in {diagnose(b"\n".join(lines[:cut])).outcome for cut in cuts}


class TestCauseAndConsequence:
    def test_the_loud_ones_are_folded(self):
        log = crashed("KeyError: 'expert'")
        verdict = diagnose(log)
        cause = verdict.root_cause
        assert (cause.rank, cause.position, cause.function) == (1, "TP1", "route_tokens")
        assert log[cause.line - 1].endswith("KeyError: 'expert'")
        assert (verdict.other_failures, len(verdict.consequences)) == ([], 2)
        assert not verdict.cause_is_missing
        assert list(verdict.checks.values()) == ["passed", "failed", "not-run", "passed"]

    def test_one_error_on_many_ranks_is_one_finding(self):
        errors = [worker_failure(rank, 9, f"ValueError: {rank} rows") for rank in (2, 0, 3, 1)]
        lines = [line for row in zip(*errors, strict=True) for line in row]
        verdict = diagnose([*started(4), *lines])
        assert (verdict.root_cause.rank, verdict.root_cause.ranks) == (2, [0, 1, 2, 3])
        assert verdict.other_failures == []

    def test_another_error_on_another_rank_is_listed(self):
        log = [*started(), *worker_failure(0, 9, OOM), *worker_failure(1, 10, "KeyError: 1")]
        assert [other.rank for other in diagnose(log).other_failures] == [1]

    def test_stamps_outrank_the_order_of_lines(self):
        log = [*started(), *worker_failure(0, 30, "KeyError: 1"), *worker_failure(1, 9, OOM)]
        assert root(log) == ("gpu-oom", 1, "serving")

    def test_a_new_year_is_later(self):
        log = [*started(), *worker_failure(1, 9, OOM), *worker_failure(0, 3600, "KeyError: 1")]
        log = [x.replace("03-01 00", "12-31 23").replace("03-01 01", "01-01 00") for x in log]
        assert root(log)[:2] == ("gpu-oom", 1)

    @pytest.mark.parametrize("vague", [NCCL, "RuntimeError: Error Internal"])
    def test_an_illegal_access_explains_the_error_in_front_of_it(self, vague):
        log = [*started(), *worker_failure(0, 9, vague), *worker_failure(1, 10, ACCESS)]
        assert root(log)[:2] == ("illegal-memory-access", 1)

    def test_nccls_warning_explains_its_error(self):
        warning = "host:101:101 [1] init.cc:9 NCCL WARN Duplicate GPU detected : rank 1 and rank 0"
        assert root([*starting(), warning, *worker_failure(1, 4, NCCL)])[:2] == (
            "device-overlap",
            1,
        )

    def test_an_error_in_a_destructor_follows(self):
        ignored = ["Exception ignored in: <function Executor.__del__ at 0x7f>"]
        lines = [worker(0) + x for x in ignored + traceback("AttributeError: no attribute 'kv'")]
        verdict = diagnose([*started(), *worker_failure(1, 9, OOM), *lines])
        assert (verdict.other_failures, verdict.consequences[0].rank) == ([], 0)

    def test_a_worker_that_was_told_to_stop_is_not_the_cause(self):
        notice = logged("", 4, "Worker VllmWorkerProcess pid 7 died, exit code: -15", level="ERROR")
        error = traceback("ValueError: No available memory for the cache blocks.", UNCAUGHT)
        assert root([*notice, *error]) == ("kv-cache-too-small", None, "startup")

    def test_a_timeout_after_a_death_follows(self):
        timeout = engine_failure(50, "TimeoutError: RPC call to execute_model timed out.")
        assert root([*started(), *died(9), *timeout])[:2] == ("peer-lost", 1)

    def test_the_callers_own_exception_follows(self):
        mine = traceback("NameError: name 'llm' is not defined", ["run.py:<module>"])
        assert root([*starting(), *traceback(START_FAILED, UNCAUGHT), *mine])[0] == "peer-lost"

    def test_an_error_that_was_survived_is_not_the_cause(self):
        optional = failure("", 0, "ImportError: no kernels", ["vllm/utils.py:probe"])
        assert root([*optional, *starting(), *worker_failure(0, 9, OOM)])[0] == "gpu-oom"

    def test_a_crash_counts_although_a_restart_went_well(self):
        error = traceback("OSError: [Errno 98] Address already in use", UNCAUGHT)
        assert root([*starting(), *error, *started()])[0] == "port-in-use"

    def test_a_relayed_error_has_its_kind_and_no_rank(self):
        relayed = "RuntimeError: Worker failed with error 'CUDA error: invalid argument', please"
        assert root([*started(), *aftermath(9, relayed)]) == ("cuda-error", None, "serving")

    def test_a_failure_of_the_machine_is_an_error(self):
        verdict = diagnose(crashed("RuntimeError: CUDA error: uncorrectable ECC error encountered"))
        assert (verdict.outcome, verdict.root_cause.kind) == ("error", "gpu-hardware")


class TestWithoutTheCause:
    def test_the_silent_ranks_are_named(self):
        verdict = diagnose([*started(4), *(STORE_LOST.format(rank) for rank in (1, 2, 3))])
        assert (verdict.root_cause.kind, verdict.root_cause.rank) == ("peer-lost", None)
        assert (verdict.cause_is_missing, verdict.silent_ranks) == (True, [0])
        assert "Collect" in " ".join(verdict.next_steps)
        assert verdict.checks["illegal_memory_access"] == "not-run"

    @pytest.mark.parametrize("code", ["", " (exit code: -9)", " (exit code: None)"])
    def test_a_dead_worker_is_named(self, code):
        verdict = diagnose([*started(), *died(9, 1, code), *aftermath(9)])
        assert (verdict.root_cause.rank, verdict.silent_ranks) == (1, [1])

    @pytest.mark.parametrize("log", [[*aftermath(8), *died(9)], died(9, 1, " (exit code: -15)")])
    def test_but_not_one_that_may_be_innocent(self, log):
        assert root([*started(), *log])[:2] == ("peer-lost", None)

    def test_a_timeout_does_not_blame_the_rank_that_waited(self):
        line = "[rank0]:[E301 00:10:00.5 P.cpp:1] Watchdog caught collective operation timeout"
        verdict = diagnose([*started(), line])
        assert (verdict.root_cause.rank, verdict.silent_ranks) == (None, [1])

    def test_a_traceback_that_is_cut_off_is_a_failure(self):
        verdict = diagnose([*started(), *worker_failure(1, 9, "KeyError: 1")[:4]])
        assert (verdict.root_cause.rank, verdict.cause_is_missing) == (1, True)

    def test_a_stall_is_shown_through_the_lines_that_only_wait(self):
        waiting = "Waiting for 1 local, 0 remote core engine proc(s) to start."
        ticks = [line for second in range(10, 400, 10) for line in logged("", second, waiting)]
        log = [*starting(), *ticks, *engine_failure(403, START_FAILED)]
        (gap,) = diagnose(log).gaps
        assert (gap.seconds, gap.line, gap.step) == (400, len(starting()), "loading the model")

    def test_a_batch_has_a_gap_only_if_an_error_ends_it(self):
        batch = [*SCRIPT, "Processed prompts:  40%|#|"]
        assert diagnose([*batch, *stopped(9000)]).gaps == []
        assert [gap.seconds for gap in diagnose([*batch, *died(9001)]).gaps] == [9000]


class TestRanks:
    @pytest.mark.parametrize(
        ("prefix", "sizes", "rank"),
        [
            ("(Worker_DP3_TP1_EP13 pid=5) ", "", 13),
            ("(Worker_DP0_TP1 pid=5) ", "", 1),
            ("(Worker_DP1_TP1 pid=5) ", "", None),
            ("(Worker_DP1_TP1 pid=5) ", "tensor_parallel_size=4", 5),
            ("(Worker_PP1_TP1 pid=5) ", "tensor_parallel_size=2, pipeline_parallel_size=2", 3),
            ("(Worker_PP1_TP1 pid=5) ", "", None),
            ("(Worker_TP1 pid=5) ", "tensor_parallel_size=2, data_parallel_size=2", None),
            ("(VllmWorker rank=1 pid=5) ", "", 1),
            ("(EngineCore_1 pid=4) (VllmWorker rank=1 pid=5) ", "", None),
            (
                "(EngineCore_1 pid=4) (VllmWorker rank=1 pid=5) ",
                "tensor_parallel_size=2, pipeline_parallel_size=1",
                3,
            ),
            ("(VllmWorkerProcess pid=5) ", "tensor_parallel_size=2, pipeline_parallel_size=1", 1),
            (
                "(VllmWorkerProcess pid=5) ",
                "tensor_parallel_size=4, pipeline_parallel_size=1",
                None,
            ),
            ("(RayWorkerWrapper pid=5, ip=10.0.0.2) ", "", None),
            ("(Worker pid=5) ", "", None),
            ("[rank3]: ", "", 3),
            ("", "tensor_parallel_size=1, pipeline_parallel_size=1", 0),
            ("", "tensor_parallel_size=2, pipeline_parallel_size=1", None),
        ],
    )
    def test_only_what_the_log_decides(self, prefix, sizes, rank):
        config = logged("", 0, f"Initializing a V1 LLM engine (v0.9.0) with config: {sizes}")
        assert root([*config, *(prefix + line for line in traceback(OOM))])[1] == rank

    def test_a_driver_that_raises_again_is_not_the_rank(self):
        lines = traceback(NCCL, ["run.py:<module>", "vllm/executor/utils.py:get"])
        assert root([f"[rank0]: {line}" for line in lines])[1] is None

    def test_multiprocessing_names_an_unprefixed_traceback(self):
        assert root([*started(), "Process VllmWorker-1:", *traceback(OOM)])[1] == 1

    def test_each_srun_task_has_pids_of_its_own(self):
        first, second = (worker_failure(rank, 9, OOM) for rank in (0, 1))
        second = [line.replace("pid=101", "pid=100") for line in second]
        log = [x for a, b in zip(first, second, strict=True) for x in (f"0: {a}", f"1: {b}")]
        assert diagnose(log).root_cause.ranks == [0, 1]


class TestBrokenTracebacks:
    def test_unprefixed_ones_interleaved(self):
        lines = traceback("KeyError: 'expert'")
        # The second runs three lines behind the first.
        mixed = [
            x for n in range(13) for x in (lines[n : n + 1] + lines[max(0, n - 3) : max(0, n - 2)])
        ]
        verdict = diagnose([*started(), *mixed])
        assert (verdict.root_cause.function, verdict.root_cause.count) == ("route_tokens", 2)
        assert verdict.other_failures == verdict.consequences == []

    def test_a_prefix_torn_from_its_text(self):
        *stack, error = worker_failure(1, 9, "KeyError: 'expert'")
        torn = [worker(1) + logged(worker(0), 9, "hello")[0], error.removeprefix(worker(1))]
        cause = diagnose([*started(), *stack, *torn]).root_cause
        assert (cause.message, cause.rank) == ("KeyError: 'expert'", 1)

    def test_one_without_its_start(self):
        assert root(worker_failure(1, 9, "KeyError: 1")[4:]) == ("python-exception", 1, "serving")

    @pytest.mark.parametrize(
        "frame",
        [
            "File /env/vllm/m.py:7, in Model.load_weights(self)",
            "/env/vllm/m.py in load_weights(self)",
            "[/env/vllm/m.py](https://localhost:8080/#) in load_weights(self)",
            "│ /env/vllm/m.py:7 in load_weights      │",
            "vllm/m.py:7: in load_weights",
        ],
    )
    def test_those_of_notebooks_rich_and_pytest(self, frame):
        log = [frame, '----> 7 logger.info("Application startup complete.")', "KeyError: 'w'"]
        assert root(log) == ("model-load", None, "startup")

    def test_a_chain_shows_its_links(self):
        link = ["", "During handling of the above exception, another exception occurred:", ""]
        cause = diagnose([*traceback("KeyError: 1"), *link, *traceback("TypeError: x")]).root_cause
        assert (cause.message, cause.chain) == ("TypeError: x", [(10, "KeyError: 1")])

    def test_a_chain_that_rewords_its_error_starts_at_the_cause(self):
        link = ["", "The above exception was the direct cause of the following exception:", ""]
        advice = traceback("RuntimeError: CUDA out of memory occurred when warming up sampler")
        log = [*logged("", 1, f"Failed: {OOM}", level="ERROR"), *traceback(OOM), *link, *advice]
        assert diagnose(log).root_cause.line == 11

    def test_a_group_is_its_members(self):
        outer = traceback("ExceptionGroup: errors in a TaskGroup", API_FRAMES)
        log = [f"  + Exception Group {outer[0]}", *(f"  | {x}" for x in outer[1:])]
        log += ["  +-+------ 1 ------", *(f"    | {x}" for x in traceback("KeyError: 1"))]
        assert diagnose([*started(), *log]).root_cause.message == "KeyError: 1"

    def test_an_abort_is_read_for_its_words(self):
        log = ["terminate called after throwing an instance of 'c10::Error'", "  what():  no fd"]
        cause = diagnose([*started(), *log, *died(9)]).root_cause
        assert (cause.kind, cause.message, cause.rank) == ("native-crash", "no fd", 1)

    def test_a_fault_handlers_dump_is_read_for_its_own_thread(self):
        log = [
            "Fatal Python error: Segmentation fault",
            "Thread 0x1 (most recent call first):",
            '  File "/env/vllm/idle.py", line 1 in wait',
            "Current thread 0x2 (most recent call first):",
            '  File "/env/vllm/ops.py", line 1 in pack',
            '  File "/env/vllm/v1/worker/gpu_worker.py", line 1 in load_model',
        ]
        cause = diagnose(log).root_cause
        assert (cause.function, cause.phase) == ("pack", "startup")


class TestHealth:
    @pytest.mark.parametrize(
        "lines",
        [
            logged(API, 6, f"Received request 1: prompt: '{ACCESS}'", site="logger.py:1"),
            [*logged(API, 6, f"non-default args: {{'chat_template': '{OOM}'}}"), *started()],
            [f"Prompt: 'help', Generated text: '{ACCESS}\\nTraceback (most recent call last):'"],
            [f'{{"choices": [{{"text": "{logged(ENGINE, 6, ACCESS, level="ERROR")[0]}"}}]}}'],
            [*logged(ENGINE, 65, WAITING), ANSWERED],
            failure(worker(0), 6, "RuntimeError: Ninja build failed", level="WARNING"),
            failure(API, 6, "ValueError: This model's maximum context length is 8", API_FRAMES),
            ["node:100:100 [0] ibvwrap.cc:1 NCCL WARN Failed to open libibverbs.so[.1]"],
            [*stopped(9), *failure(API, 9, ENGINE_DEAD, API_FRAMES), STORE_LOST.format(1)],
            ["^C", *traceback("KeyboardInterrupt", UNCAUGHT), *died(9)],
        ],
    )
    def test_these_are_no_findings(self, lines):
        verdict = diagnose([*started(), *lines])
        assert (verdict.outcome, verdict.root_cause, verdict.consequences) == ("passed", None, [])

    @pytest.mark.parametrize(
        ("lines", "kind", "phase"),
        [
            (logged(ENGINE, 65, WAITING), "hang", "serving"),
            ([*logged(ENGINE, 65, WAITING), *stopped(70)], "hang", "serving"),
            (
                [*failure(API, 6, "TypeError: x", API_FRAMES), ANSWERED],
                "python-exception",
                "serving",
            ),
            ([*failure(API, 6, ENGINE_DEAD, API_FRAMES), ANSWERED], "peer-lost", "serving"),
            (
                [ANSWERED.replace("200 OK", "500 Internal Server Error")],
                "request-failed",
                "serving",
            ),
            (logged(worker(0), 6, ACCESS, level="WARNING"), "illegal-memory-access", "serving"),
            ([*stopped(9), "free(): invalid pointer"], "native-crash", "shutdown"),
            ([*stopped(9), *worker_failure(0, 9, "KeyError: 1")], "python-exception", "shutdown"),
            (
                [*stopped(9), *logged(API, 900, "Added request 2."), *died(901)],
                "peer-lost",
                "serving",
            ),
            (["Killed"], "host-oom", "serving"),
        ],
    )
    def test_these_are(self, lines, kind, phase):
        assert root([*started(), *lines])[::2] == (kind, phase)

    def test_a_script_that_finishes_may_lose_its_engine(self):
        gone = logged("", 9, "Engine core proc EngineCore_0 died unexpectedly", level="ERROR")
        assert diagnose([*SCRIPT, "Processed prompts: 100%|#|", *gone]).outcome == "passed"
        assert diagnose([*SCRIPT, "Processed prompts:  40%|#|", *gone]).outcome == "failed"

    def test_a_thread_that_dies_after_the_work_is_a_failure(self):
        lines = ["Exception in thread Thread-2:", *traceback("AssertionError", API_FRAMES)]
        done = "Processed prompts: 100%|#|"
        cause = diagnose([*SCRIPT, done, *(ENGINE + line for line in lines), done]).root_cause
        assert (cause.kind, cause.rank, cause.process) == ("python-exception", None, "engine0")

    @pytest.mark.parametrize(
        ("log", "reason", "step"),
        [
            (b"", "empty", None),
            (b" \n\n", "empty", None),
            (bytes(range(256)) * 9, "not look like", None),
            (["How to run vLLM", "pip install vllm"], "not look like", None),
            (traceback("KeyError: 1", ["shop/views.py:<module>"]), "not look like", None),
            ([x.removeprefix(API) for x in (READY, ANSWERED)], "not look like", "serving"),
            (starting(), "just stops during startup", "loading the model"),
            ([*starting(), *logged(ENGINE, 65, WAITING)], "during startup", "loading the model"),
            ([*starting(), *traceback("KeyboardInterrupt")], "was stopped", "loading the model"),
            ([*started(), *stopped(9), *starting()], "during startup", "loading the model"),
            ([*SCRIPT, "Processed prompts:  40%|#|"], "before its prompts", "generating"),
            ([*started(), *logged(API, 9, "It broke", level="ERROR")], "It broke", "serving"),
        ],
    )
    def test_these_are_unknown(self, log, reason, step):
        verdict = diagnose(log)
        assert (verdict.outcome, verdict.root_cause) == ("unknown", None)
        assert reason in verdict.reason
        assert (verdict.last_step and verdict.last_step.step) == step
        assert set(verdict.checks.values()) == {"not-run"}


@pytest.mark.parametrize(
    ("frames", "phase"), [(LOADING, "startup"), (MODEL_FRAMES, "serving"), (["vllm/a.py:f"], None)]
)
def test_a_fragment_has_the_phase_of_its_stack(frames, phase):
    assert root(traceback(OOM, frames))[2] == phase
