"""An error is guilty until a rule says why not, and an excuse covers only what it names."""

import pytest

from fixtures import logs
from fixtures.edited import Edited
from fixtures.faults import FAULTS, HARMLESS
from fixtures.logs import ACCESS, ANSWERED, started, stopped, traceback
from fixtures.nights import Nights, Try, record
from harness import diagnose as diagnose_files
from harness.analysis.logs.rules import load_rules
from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.failures import pattern_for
from harness.analysis.reports.terminal import describe
from harness.cli.main import main
from harness.core.recording.format import Event
from tests.support import as_bytes, diagnose

STARTUP, LOAD, STOP = 30, 46, 49.2  # moments in a made-up run
RANK1 = logs.worker(1)
CANCELLED = "concurrent.futures._base.CancelledError"
OPTIONAL = "ImportError: an optional kernel is missing"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy") / "case"
    assert record(folder, "0.36.0", Try()) == "passed"
    return folder


@pytest.fixture
def run(folder):
    return Edited(folder)


def logged(level, *texts, site="core.py:1"):
    if level is None:
        return [RANK1 + text for text in texts]
    return logs.logged(RANK1, 9, *texts, level=level, site=site)


def rank1(run, lines, at=LOAD):
    return run.says(run.process("rank1"), *lines, at=at)


def report(run, verdict):
    return describe(Attempt("case", run.manifest, verdict))


@pytest.mark.parametrize(("lines", "kind"), FAULTS, ids=lambda value: value[-1][:50])
def test_a_fault_fails_a_run_and_a_log_in_which_vllm_goes_on(folder, lines, kind):
    for level, at, phase in (("ERROR", LOAD, "serving"), (None, STOP, "shutdown")):
        cause = rank1(Edited(folder), logged(level, *lines), at).verdict().root_cause
        rank = None if kind == "collective-timeout" else 1  # who reports that was only waiting
        assert (cause.kind, cause.rank, cause.phase) == (kind, rank, phase)
    assert diagnose([*started(), *logged("ERROR", *lines), ANSWERED]).root_cause.kind == kind
    assert diagnose([*started(), *stopped(8), *logged(None, *lines)]).root_cause.kind == kind


@pytest.mark.parametrize(("level", "lines"), HARMLESS)
def test_what_is_harmless_passes_a_run_and_a_log_even_under_strict(folder, level, lines):
    for at in (STARTUP, LOAD, STOP):
        assert rank1(Edited(folder), logged(level, *lines), at).verdict(is_strict=True).causes == []
    assert diagnose([*started(), *logged(level, *lines), ANSWERED]).outcome == "passed"


@pytest.mark.parametrize("level", ["INFO", "WARNING", "ERROR"])
def test_an_illegal_access_counts_whoever_logs_it(run, level):
    verdict = rank1(run, logged(level, ACCESS, site="logger.py:9")).verdict()
    assert verdict.checks["illegal_memory_access"] == "failed"


def test_a_record_that_runs_into_an_unfinished_prompt_is_its_own_writers(run):
    torn = logs.logged(logs.API, 9, "Received request 1: prompt: 'abc")[0]
    cause = diagnose([*started(), torn + logged("ERROR", ACCESS)[0]]).root_cause
    assert (cause.kind, cause.rank) == ("illegal-memory-access", 1)


@pytest.mark.parametrize(
    "line",
    [
        "n:1:1 [1] enqueue.cc:9 NCCL WARN Cuda failure 1 'invalid argument'",
        "n:1:1 [1] net_ib.cc:9 NCCL WARN NET/IB : mlx5_0:1 async fatal event on QP (0x7f)",
        "n:1:1 [1] net_socket.cc:9 NCCL WARN NET/Socket : peer 192.0.2.1<9> message truncated",
        logged("WARNING", "Timeout waiting for P side ready: ['cmpl-1']")[0],
        logged("WARNING", "Request cmpl-1 was pulled after its KV expired on P side.")[0],
        logged("WARNING", "Skipping KV post-processing for failed request cmpl-1")[0],
        logged("WARNING", "Recovered from KV load failure: 1 request(s) rescheduled")[0],
    ],
)
def test_some_warnings_are_faults_once_vllm_is_up(line):
    assert diagnose([*started(), line, ANSWERED]).outcome == "failed"
    assert diagnose([*logs.starting(), line, logs.READY, ANSWERED]).outcome == "passed"


def test_a_harmless_traceback_does_not_take_the_next_fault_for_its_message(run):
    harmless = traceback("KeyError: '/psm_1'", ["multiprocessing/resource_tracker.py:main"])
    verdict = rank1(run, logged(None, *harmless, "CUDA error: invalid argument")).verdict()
    assert verdict.root_cause.kind == "cuda-error"


def test_a_refused_request_is_no_excuse_where_vllm_dies_of_it(run):
    refusal = traceback("ValueError: the maximum context length is 8", logs.API_FRAMES)
    lines = logged("ERROR", "EngineCore encountered a fatal error.", *refusal)
    assert rank1(run, lines).verdict().outcome == "failed"
    assert diagnose([*started(), *lines, ANSWERED]).outcome == "failed"


@pytest.mark.parametrize(
    ("status", "outcome"), [("400 Bad Request", "passed"), ("500 Internal Server Error", "failed")]
)
def test_an_error_that_is_answered_with_500_was_no_bad_request(status, outcome, tmp_path):
    frames = ["vllm/entrypoints/openai/serving_completion.py:create_completion"]
    error = logs.logged(logs.API, 9, *traceback("ValueError: no such shape", frames), level="ERROR")
    answer = ANSWERED.replace("200 OK", status)
    for lines in ([*error, answer], [answer, *error]):
        for end in ("\n", "\r"):
            (log := tmp_path / "log").write_text(end.join([*started(), *lines, ANSWERED, ""]))
            assert diagnose_files(log).outcome == outcome


@pytest.mark.parametrize(
    ("error", "function", "outcome"),
    [
        ("SystemExit: 1", "forward", "failed"),
        ("SystemExit: 1", "sigterm_handler", "passed"),
        ("SystemExit: 0", "forward", "passed"),
    ],
)
def test_an_exit_that_nobody_asked_for_fails_a_log(error, function, outcome):
    lines = logged("ERROR", *traceback(error, [f"vllm/v1/worker/gpu_worker.py:{function}"]))
    assert diagnose([*started(), *lines, ANSWERED]).outcome == outcome


@pytest.mark.parametrize(
    "line",
    [
        "NCCL error: remote process exited or there was a network error",
        "RuntimeError: NCCL error: remote process exited or there was a network error",
        "[../gloo/transport/tcp/pair.cc:9] Connection closed by peer [127.0.0.1]:2",
    ],
)
def test_a_collective_that_lost_its_peer_fails_though_answers_follow(run, line):
    lines = logged("ERROR", line)
    assert diagnose([*started(), *lines, ANSWERED]).root_cause.kind == "peer-lost"
    assert rank1(run, lines).verdict().root_cause.kind == "peer-lost"


@pytest.mark.parametrize(
    ("name", "kind"),
    [("cudaErrorLaunchFailure", "cuda-error"), ("cudaErrorAssert", "device-assert")],
)
def test_a_kernels_fault_counts_by_its_name_even_in_a_warning(name, kind):
    lines = logged("WARNING", f"kernel failed: {name}")
    assert diagnose([*started(), *lines, ANSWERED]).root_cause.kind == kind


def test_a_restart_does_not_undo_a_kill():
    killed = "/opt/start.sh: line 4: 20295 Killed                  vllm serve m"
    log = [*started(), ANSWERED, killed]
    assert diagnose([*log, *started(), ANSWERED]).root_cause.kind == "host-oom"
    assert diagnose([*log, ANSWERED]).outcome == "passed"  # so it was another process


IDLE = "Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s"
STREAM_FAILED = logged("ERROR", "Request cmpl-1 failed with an internal error during generation")


@pytest.mark.parametrize(
    ("lines", "outcome"),
    [
        (logged("INFO", f"{IDLE}, Running: 0 reqs, Waiting: 0 reqs"), "passed"),
        (logged("INFO", f"{IDLE}, Running: 0 reqs, Waiting: 40 reqs"), "unknown"),
        ([*STREAM_FAILED, ANSWERED] * 3, "unknown"),
        (["(raylet) The node with node id: ab12 has been marked dead because of"], "failed"),
        (logged("INFO", f"{IDLE}, Running: 0 reqs, Waiting: 0 reqs, Corrupted: 0 reqs"), "passed"),
        (logged("INFO", f"{IDLE}, Running: 0 reqs, Waiting: 0 reqs, Corrupted: 8 reqs"), "failed"),
    ],
)
def test_what_a_log_shows_without_an_error(lines, outcome):
    assert diagnose([*started(), *lines]).outcome == outcome


@pytest.mark.parametrize(
    "lines",
    [
        logged("WARNING", "Going on after CUDA error: invalid program counter"),
        logged("INFO", "Received request 1: prompt: 'hi'!!!!!!! Segfault encountered !!!!!!!"),
        logged("ERROR", "WorkerProc hit an exception.", *traceback(CANCELLED)),
        logged(None, "Exception in thread Thread-1:", *traceback(CANCELLED)),
        logged(None, "Exception ignored in thread started by: <f>", *traceback("KeyError: 1")),
    ],
)
def test_what_only_looks_like_an_excuse(run, lines):
    assert rank1(run, lines).verdict().outcome == "failed"
    assert diagnose([*started(), *lines, ANSWERED]).outcome == "failed"


def test_a_stop_may_cancel_a_task(run):
    lines = logged(None, "Exception in thread Thread-1:", *traceback(CANCELLED))
    assert rank1(run, lines, STOP).verdict().outcome == "passed"
    assert diagnose([*started(), *stopped(8), *lines]).outcome == "passed"


def test_the_crash_of_a_helper_is_a_note(run):
    helper = {"node": 0, "pid": 900}
    run.events[-2:-2] = [
        Event(STOP, "process", helper | {"ppid": 101, "title": "ptxas"}),
        Event(STOP, "exit", helper | {"code": -11}),
    ]
    verdict = run.verdict()
    assert verdict.outcome == "passed"
    assert verdict.notes[0].message == "node0-pid900 (ptxas) was killed by SIGSEGV"


@pytest.mark.parametrize(
    ("lines", "outcome"),
    [
        (traceback("RuntimeError: Connection closed by peer"), "passed"),
        (traceback("RuntimeError: CUDA error: driver shutting down"), "passed"),
        (["terminate called without an active exception"], "passed"),
        (traceback("RuntimeError: CUDA error: misaligned address"), "failed"),
        (traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to"), "failed"),
        (["terminate called after throwing", "  what():  INTERNAL ASSERT FAILED at a"], "failed"),
    ],
)
def test_a_stop_during_startup_excuses_no_fault_of_the_gpu(run, lines, outcome):
    run.manifest["scenario"]["shutdown"]["when"] = run.first("signal").fields["when"] = "startup"
    assert rank1(run, logged(None, *lines), STOP).verdict().outcome == outcome


class TestChains:
    HANDLING = ("", "During handling of the above exception, another exception occurred:", "")
    FROM = ("", "The above exception was the direct cause of the following exception:", "")
    CORRUPT = traceback("AssertionError: a block has two owners")
    REFUSAL = traceback("ValueError: the maximum context length is 8", logs.API_FRAMES)

    def test_a_harmless_error_in_a_handler_does_not_excuse_what_it_handled(self, run):
        verdict = rank1(
            run, logged("ERROR", *self.CORRUPT, *self.HANDLING, *self.REFUSAL)
        ).verdict()
        assert verdict.root_cause.message == self.CORRUPT[-1]

    def test_a_refusal_may_be_raised_from_any_error(self, run):
        first = traceback("TypeError: not a list", logs.API_FRAMES)
        assert rank1(run, logged("ERROR", *first, *self.FROM, *self.REFUSAL)).verdict().causes == []

    def test_but_the_wrapper_of_a_requests_unexpected_error_excuses_nothing(self):
        wrapper = traceback("vllm.v1.engine.exceptions.EngineGenerateError", logs.API_FRAMES)
        log = [*started(), *logged("ERROR", *self.CORRUPT, *self.FROM, *wrapper), ANSWERED]
        assert diagnose(log).root_cause.message == self.CORRUPT[-1]

    def test_a_known_error_in_a_handler_needs_an_entry_for_what_it_handled(self, run):
        rank1(run, logged("ERROR", *self.CORRUPT, *self.HANDLING, *traceback(OPTIONAL)))
        run.expects(kind="python-exception", message="optional kernel")
        verdict = run.verdict()
        assert verdict.is_unexpected_failure
        assert verdict.evidence_notes[-1].endswith(f"but this is not: {self.CORRUPT[-1]}")
        assert run.expects(kind="python-exception", message="two owners").verdict().expected

    def test_but_not_one_that_only_rewords_it(self, run):
        first = traceback("KeyError: 'kernel'", logs.MODEL_FRAMES[-1:])
        rank1(run, logged("ERROR", *first, *self.HANDLING, *traceback(OPTIONAL)))
        assert run.expects(kind="python-exception", message="optional kernel").verdict().expected

    def test_the_entries_that_a_failed_stop_prints_name_both(self, run):
        rank1(run, logged("ERROR", *self.CORRUPT, *self.HANDLING, *traceback(OPTIONAL)), STOP)
        for failure in run.verdict().shutdown_failures:
            run.expects(kind=failure.kind, message=pattern_for(failure.text))
        assert run.verdict().expected


class TestPlainErrors:
    @pytest.mark.parametrize(
        "line",
        [
            *logged("ERROR", "Could not reach the registry at 192.0.2.1:80, request 7f3a9c01"),
            *logged("ERROR", "KeyError: 'no traceback' (but \"both\" quotes, \\ and \x07)"),
            *logged("ERROR", "a long one: " + "word 12 " * 200),
            *logged("CRITICAL", "Something new"),
            "ERROR:    Something new",
            "ERROR:heron.cache:Something new",
            "[2026-03-01 00:00:09,100] LMCache ERROR: Something new (engine.py:9)",
            "2026-03-01 00:00:09,100\tERROR worker.py:9 -- Something new",
            "2026-03-01 00:00:09,100 - ERROR - core.py:9 - flashinfer.jit: Something new",
            "[2026-03-01 00:00:09.100] [heron] [error] Something new",
            "[rank1]:[E301 00:00:09.5 New.cpp:1] Something new",
            "OSError: something new",
        ],
    )
    def test_one_is_a_note_with_the_rule_that_excuses_it(self, run, tmp_path, line):
        verdict = rank1(run, [line]).verdict()
        assert (verdict.outcome, [note.kind for note in verdict.notes]) == (
            "passed",
            ["logged-error"],
        )
        text = report(run, verdict)
        assert "note:     ERROR, which fails under --strict: " in text
        strict = run.verdict(is_strict=True)
        assert (strict.root_cause.kind, strict.checks["load"]) == ("logged-error", "failed")

        (tmp_path / "rules.toml").write_text(text[text.index("[[rule]]") :])
        rules = load_rules(tmp_path / "rules.toml")
        assert run.verdict(rules, is_strict=True).outcome == "passed"
        other = rank1(run, logged("ERROR", "Something else"))
        assert other.verdict(rules, is_strict=True).outcome == "failed"

    def test_the_rule_also_fits_the_next_runs_numbers(self, run, folder, tmp_path):
        rank1(run, logged("ERROR", "Request 7f3a9c01 lost its port 8000"))
        text = report(run, run.verdict())
        (tmp_path / "rules.toml").write_text(text[text.index("[[rule]]") :])
        again = rank1(Edited(folder), logged("ERROR", "Request 0b11aa42 lost its port 9"))
        assert again.verdict(load_rules(tmp_path / "rules.toml"), True).outcome == "passed"

    def test_a_log_and_a_recording_can_be_diagnosed_strictly(self, tmp_path, capsys):
        log = tmp_path / "server.log"
        log.write_bytes(as_bytes([*started(), *logged("ERROR", "Something new"), ANSWERED]))
        assert main(["diagnose", str(log)]) == 0
        assert "pattern = '^Something new$'" in capsys.readouterr().out
        assert main(["diagnose", "--strict", str(log)]) == 1

        record(case := tmp_path / "case", "0.36.0", Try(logs_error="Something new"))
        assert diagnose_files(case).passed
        assert diagnose_files(case, strict=True).root_cause.kind == "logged-error"

    def test_a_green_night_lists_it(self, tmp_path, capsys):
        Nights(tmp_path).add("0.36.0", Try(logs_error="Something new"))
        assert main(["report", "--results", str(tmp_path)]) == 0
        assert "It logged an ERROR: Something new" in capsys.readouterr().out

    def test_a_flood_of_them_hides_no_traceback(self, run):
        words = ["".join(chr(103 + int(digit)) for digit in str(n)) for n in range(2100)]
        errors = [traceback(f"KeyError: {key}") for key in ("'known'", "'new'", "'known'")]
        rank1(run, logged("ERROR", *words, *(line for error in errors for line in error)))
        run.expects(kind="python-exception", message="'known'")
        assert run.verdict().is_unexpected_failure

    @pytest.mark.parametrize("fault", [ACCESS, "Fatal Python error: Segmentation fault"])
    def test_a_users_excuse_covers_no_fatal_error_that_it_does_not_name(self, tmp_path, fault):
        rule = "[[rule]]\nname = 'a'\nrole = 'harmless'\nreason = 'b'\npattern = '^Tier down'\n"
        (tmp_path / "rules.toml").write_text(rule + "examples = ['Tier down']")
        log = [*started(), *logged("ERROR", f"Tier down: {fault}"), ANSWERED]
        assert diagnose(log, rules=load_rules(tmp_path / "rules.toml")).outcome == "failed"


class TestKnownFailure:
    @pytest.fixture
    def run(self, folder):
        return Edited(folder).expects(kind="python-exception", message="optional kernel")

    def survives(self, run, at):
        assert rank1(run, logged("ERROR", *traceback(OPTIONAL)), at).verdict().expected

    @pytest.mark.parametrize("code", [0, 1, None, -9])
    @pytest.mark.parametrize(("at", "root"), [(STARTUP, "process-died"), (LOAD, None)])
    def test_a_traceback_that_a_rank_survived_does_not_excuse_its_death(self, run, at, root, code):
        self.survives(run, at)
        verdict = run.exits(run.process("rank1"), code, at=LOAD + 1).verdict()
        assert verdict.is_unexpected_failure
        # Just before an exit, the traceback may be its cause, but nothing proves that.
        is_possible = root is None and code != -9
        assert verdict.root_cause.kind == ("python-exception" if is_possible else "process-died")
        assert len(verdict.causes) == 2

    def test_nor_does_one_that_ended_a_thread(self, run):
        rank1(run, logged(None, "Exception in thread Thread-1:", *traceback(OPTIONAL)))
        assert run.exits(run.process("rank1"), 1, at=LOAD + 1).verdict().is_unexpected_failure

    def test_one_that_ended_the_process_does(self, run):
        rank1(run, logged(None, "Process VllmWorker-1:", *traceback(OPTIONAL)))
        assert run.exits(run.process("rank1"), 1, at=LOAD + 1).verdict().expected

    @pytest.mark.parametrize(
        "error",
        [
            logs.ENGINE_DEAD,
            "RuntimeError: Connection closed by peer",
            "RuntimeError: Worker failed with error 'another', please check the stack trace",
        ],
    )
    def test_nor_a_crash_of_which_only_the_consequences_show(self, run, error):
        self.survives(run, STARTUP)
        lines = logs.failure(logs.API, 9, error, logs.API_FRAMES)
        verdict = run.says(run.top(), *lines, at=LOAD).verdict()
        assert verdict.is_unexpected_failure
        assert error in [cause.message for cause in verdict.causes]

    def test_nor_another_error_that_differs_only_in_a_number(self, run):
        run.expects(kind="python-exception", message=r"\[Errno 2\]")
        for number in (2, 5, 2):
            rank1(run, logged("ERROR", *traceback(f"OSError: [Errno {number}]")))
        assert run.verdict().is_unexpected_failure


@pytest.mark.slow
def test_a_known_traceback_at_startup_and_a_silent_death_under_load(bench):
    known = {"device": "cpu", "kind": "python-exception", "message": "Assertion", "reason": "Noise"}
    assert bench.run("traceback:1:startup", known_failure=known).verdict.expected
    verdict = bench.run("traceback:1:startup exit-1:1:load", known_failure=known).verdict
    assert (verdict.expected, verdict.root_cause.kind) == (False, "process-died")
