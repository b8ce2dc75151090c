"""Every check passes on a healthy server, and fails on each fault that it is there for."""

from pathlib import Path

import pytest

from fixtures.bundles import make_environment
from tests.support import ALL_PASSED, cause, events, failed_checks

CUDA = {"device": "cuda"}
pytestmark = pytest.mark.usefixtures("_short_waits")


@pytest.mark.parametrize("share_gpu", [False, True])
@pytest.mark.parametrize(
    ("parallel", "ranks"),
    [({}, 1), ({"tp": 2, "pp": 2}, 4), ({"dp": 2, "ep": True}, 2), ({"dp": 2, "tp": 2}, 4)],
)
def test_a_healthy_server_passes(bench, parallel, ranks, share_gpu):
    attempt = bench.run(parallel=parallel, options={"share_gpu": share_gpu})
    assert (attempt.verdict.outcome, attempt.verdict.root_cause) == ("passed", None)
    assert attempt.verdict.checks == ALL_PASSED
    assert len(attempt.manifest["nodes"]) == (ranks if share_gpu else 1)
    for rank in range(ranks):
        log = (attempt.folder / f"ranks/rank{rank}.log").read_text()
        assert log.startswith("a line from before the worker has a name\n")
        assert f" rank={rank} " in log


@pytest.mark.parametrize("fault", ["warning-traceback:1:startup", "echo-prompt", "odd-bytes"])
def test_alarming_but_harmless_output_passes(bench, fault):
    assert bench.run(fault).verdict.checks == ALL_PASSED


class TestStartup:
    @pytest.mark.parametrize(
        ("fault", "kind"),
        [
            ("exception", "python-exception"),
            ("segfault", "native-crash"),
            ("abort", "native-crash"),
            ("sigkill", "process-died"),
        ],
    )
    def test_a_dead_rank_ends_the_wait_and_is_named(self, bench, fault, kind):
        attempt = bench.run(f"{fault}:1:startup")
        assert cause(attempt) == (kind, 1, "startup")
        assert attempt.verdict.checks["startup"] == "failed"
        assert attempt.verdict.checks["load"] == attempt.verdict.checks["shutdown"] == "not-run"
        assert attempt.verdict.other_failures == []
        assert events(attempt.folder, "gave-up") == []

    def test_a_failed_start_is_not_given_the_shutdown_timeout(self, bench):
        attempt = bench.run("exception:1:startup survivor:0 deaf-server", parallel={"tp": 2})
        assert [event["seconds"] for event in events(attempt.folder, "gave-up")] == [3]
        assert (failed_checks(attempt), attempt.verdict.other_failures) == ({"startup"}, [])
        assert "hang" not in [failure.kind for failure in attempt.verdict.consequences]

    def test_never_ready(self, bench):
        attempt = bench.run("hang:0:startup", timeouts={"startup": 1})
        assert cause(attempt)[::2] == ("hang", "startup")
        assert "startup" in failed_checks(attempt)

    def test_answering_is_not_enough(self, bench):
        attempt = bench.run("hang:1:first-request", timeouts={"startup": 4})
        assert "answers, but gave no tokens" in attempt.verdict.root_cause.message
        assert "startup" in failed_checks(attempt)

    def test_a_crash_on_the_first_request_fails_despite_exit_code_0(self, bench):
        attempt = bench.run("exception:0:first-request")
        top = events(attempt.folder, "spawned")[0]["pid"]
        assert [e["code"] for e in events(attempt.folder, "exit") if e["pid"] == top] == [0]
        assert cause(attempt) == ("python-exception", 0, "serving")
        assert "startup" in failed_checks(attempt)

    @pytest.mark.parametrize(
        ("fault", "parallel", "words"),
        [
            ("idle-engine", {"dp": 2}, "DP engines [1] generated no tokens"),
            ("wrong-tp", {"tp": 2}, "needs tensor_parallel_size=2, but vLLM ran with 1"),
            ("missing-rank", {"tp": 2}, "needs 2 ranks, but 1 ran"),
            ("no-ep", {"dp": 2, "ep": True}, "needs experts shared over 2 ranks"),
            ("no-config", {}, "the topology is unproven"),
            ("no-graphs", {}, "vLLM captured no CUDA graphs"),
            ("forced-eager", {}, "needs enforce_eager=False"),
            ("wrong-device", {}, "needs device_config=cuda, but vLLM ran with cpu"),
        ],
    )
    def test_what_ran_must_be_what_was_asked(self, bench, simulate_gpus, fault, parallel, words):
        simulate_gpus(2)
        attempt = bench.run(fault, CUDA, parallel=parallel, mode="graph")
        assert cause(attempt) == ("wrong-topology", None, "startup")
        assert words in attempt.verdict.root_cause.message
        assert failed_checks(attempt) == {"startup"}

    def test_an_engines_error_is_the_cause_though_its_workers_left_before_it(self, bench):
        attempt = bench.run("no-room slow-start", parallel={"tp": 2})
        assert [failure.kind for failure in attempt.verdict.causes] == ["kv-cache-too-small"]

    def test_another_server_on_the_port_is_an_error(self, bench):
        verdict = bench.run("stale-server").verdict
        assert (verdict.outcome, verdict.checks["startup"]) == ("error", "error")
        assert "another server answers" in verdict.root_cause.message

    def test_its_own_listener_that_never_serves_is_vllms_failure(self, bench):
        attempt = bench.run("unavailable", timeouts={"startup": 1.5})
        assert (attempt.verdict.outcome, cause(attempt)[::2]) == ("failed", ("hang", "startup"))

    def test_engines_are_proven_where_requests_cannot_be_pinned(self, bench):
        old = make_environment(bench.folder / "old", "0.10.2")
        attempt = bench.run(options={"vllm": f"python:{old}"})
        assert attempt.verdict.checks == ALL_PASSED
        assert {request["engine"] for request in events(attempt.folder, "request")} == {None}

    def test_a_rejected_flag_is_named(self, bench):
        attempt = bench.run(args={"no-such-flag": True})
        assert cause(attempt) == ("bad-config", None, "startup")
        assert "--no-such-flag" in attempt.verdict.root_cause.message


class TestLoad:
    @pytest.mark.parametrize(
        ("fault", "words"),
        [
            ("short-output", "a request for 4 tokens got 3"),
            ("no-finish-reason", "finish reason is missing"),
            ("stream-error", "error in mid-stream"),
            ("cut-stream", "ended without [DONE]"),
            ("http-500", "HTTP 500"),
        ],
    )
    def test_an_unfinished_request_fails(self, bench, fault, words):
        attempt = bench.run(fault)
        assert cause(attempt) == ("request-failed", None, "serving")
        assert words in attempt.verdict.root_cause.message
        assert failed_checks(attempt) == {"load"}

    @pytest.mark.parametrize("fault", ["stalled-stream", "hang:1:load"])
    def test_a_stall_fails(self, bench, fault):
        attempt = bench.run(fault, timeouts={"stall": 0.5})
        assert cause(attempt) == ("hang", 1 if "hang" in fault else None, "serving")
        assert "load" in failed_checks(attempt)

    def test_slow_progress_is_no_stall(self, bench):
        load = {"requests": 2, "prompt_tokens": 16, "output_tokens": 12}
        assert (
            bench.run("slow-stream", load=load, timeouts={"stall": 2}).verdict.outcome == "passed"
        )

    def test_a_crash_without_a_prefix_lands_on_its_rank(self, bench):
        attempt = bench.run("segfault:1:load")
        assert cause(attempt) == ("native-crash", 1, "serving")
        assert attempt.verdict.root_cause.function == "moe_kernel"
        assert attempt.verdict.other_failures == []
        assert "Segfault" in (attempt.folder / "ranks/rank1.log").read_text()
        assert "Segfault" not in (attempt.folder / "ranks/rank0.log").read_text()

    def test_a_later_engine_names_its_lost_rank_by_its_own_count(self, bench):
        attempt = bench.run("exit-0:3:load", parallel={"dp": 2, "tp": 2})
        assert cause(attempt) == ("process-died", 3, "serving")
        assert "VllmWorker-1 died" in (attempt.folder / "ranks/engine1.log").read_text()

    def test_a_thread_that_dies_fails_though_every_request_succeeds(self, bench):
        attempt = bench.run("traceback:0:load")
        assert cause(attempt) == ("python-exception", 0, "serving")
        assert events(attempt.folder, "load-done")

    def test_a_crash_on_a_headless_node_is_seen(self, bench):
        attempt = bench.run("exception:1:load", {"share_gpu": True}, parallel={"tp": 2})
        assert cause(attempt) == ("python-exception", 1, "serving")


class TestShutdown:
    @pytest.mark.parametrize(
        ("fault", "kind", "rank"),
        [
            ("survivor:1", "resource-leak", 1),
            ("daemon:0", "resource-leak", None),
            ("deaf-server", "hang", 0),
            ("stubborn:1", "forced-kill", 1),
            ("traceback:1:shutdown", "python-exception", 1),
            ("warning-traceback:1:shutdown", "python-exception", 1),
            ("abort:0:shutdown", "native-crash", 0),
            ("exit-code", "process-died", None),
        ],
    )
    def test_an_unclean_stop_fails(self, bench, fault, kind, rank):
        attempt = bench.run(fault, timeouts={"shutdown": 1.5}, parallel={"tp": 2})
        assert cause(attempt) == (kind, rank, "shutdown")
        assert failed_checks(attempt) == {"shutdown"}

    def test_a_survivors_port_is_recorded(self, bench):
        attempt = bench.run("daemon:0", timeouts={"shutdown": 1})
        (left,) = events(attempt.folder, "leftovers")
        assert (len(left["processes"]), len(left["ports"])) == (1, 1)
        messages = [failure.message for failure in attempt.verdict.consequences]
        assert f"port {left['ports'][0]} is still open" in messages

    def test_leaked_shared_memory_is_recorded_and_then_removed(self, bench):
        attempt = bench.run("leak-shm:1")
        assert cause(attempt) == ("resource-leak", None, "shutdown")
        assert f"/dev/shm/double-{bench.id} was left" in attempt.verdict.root_cause.message
        assert not Path(f"/dev/shm/double-{bench.id}").exists()
        assert attempt.verdict.evidence_notes == []

    def test_a_leak_of_a_rank_that_was_cut_short_still_fails_and_says_so(self, bench):
        attempt = bench.run("leak-shm:1 terminated:1:shutdown")
        assert cause(attempt) == ("resource-leak", None, "shutdown")
        (note,) = attempt.verdict.evidence_notes
        assert note.startswith("SIGTERM ended rank1")

    def test_leaked_gpu_memory_fails(self, bench, simulate_gpus):
        simulate_gpus(2)
        attempt = bench.run("leak-gpu:0", CUDA)
        assert "2048 MiB more memory than before" in attempt.verdict.root_cause.message
        assert failed_checks(attempt) == {"shutdown"}

    def test_workers_that_outlive_a_crash_fail_shutdown_too(self, bench):
        faults = "illegal-access:0:load survivor:1"
        attempt = bench.run(faults, parallel={"tp": 2}, timeouts={"shutdown": 1})
        assert cause(attempt) == ("illegal-memory-access", 0, "serving")
        assert failed_checks(attempt) == {"load", "shutdown", "illegal_memory_access"}


class TestIllegalMemoryAccess:
    @pytest.mark.parametrize(
        ("when", "phase"), [("startup", "startup"), ("load", "serving"), ("shutdown", "shutdown")]
    )
    def test_in_any_phase(self, bench, when, phase):
        attempt = bench.run(f"illegal-access:1:{when}")
        assert cause(attempt) == ("illegal-memory-access", 1, phase)
        assert attempt.verdict.checks["illegal_memory_access"] == "failed"
        lines = (attempt.folder / "combined.log").read_bytes().split(b"\n")
        assert b"illegal memory access" in lines[attempt.verdict.root_cause.line - 1]

    def test_when_requests_succeed_and_all_exit_0_and_the_line_never_ends(self, bench):
        attempt = bench.run("quiet-illegal-access:1:load")
        assert {e["code"] for e in events(attempt.folder, "exit")} == {0}
        assert attempt.verdict.checks["load"] == "passed"
        assert attempt.verdict.checks["illegal_memory_access"] == "failed"
        assert (attempt.verdict.outcome, attempt.verdict.root_cause.rank) == ("failed", 1)


class TestKnownFailure:
    @staticmethod
    def known(**changes):
        entry = {"device": "cpu", "kind": "python-exception", "message": "NotImplemented"}
        return entry | {"reason": "all_gatherv is missing"} | changes

    def test_a_match_is_expected(self, bench):
        verdict = bench.run("exception:1:load", known_failure=self.known()).verdict
        assert (verdict.outcome, verdict.expected) == ("failed", True)
        assert verdict.reason == "all_gatherv is missing"

    @pytest.mark.parametrize(
        "changes",
        [{"device": "cuda"}, {"versions": "<0.32"}, {"kind": "hang"}, {"message": "KeyError"}],
    )
    def test_each_part_must_match(self, bench, changes):
        verdict = bench.run("exception:1:load", known_failure=self.known(**changes)).verdict
        assert (verdict.outcome, verdict.expected) == ("failed", False)

    @pytest.mark.parametrize(
        "other", ["other-exception:0:load", "quiet-illegal-access:0:startup", "survivor:0"]
    )
    def test_another_failure_beside_it_fails(self, bench, other):
        attempt = bench.run(
            f"exception:1:load {other}",
            parallel={"tp": 2},
            timeouts={"shutdown": 1},
            known_failure=self.known(),
        )
        verdict = attempt.verdict
        assert (verdict.outcome, verdict.expected) == ("failed", False)
        # On a slow machine, a fault in startup ends the run before the known one can show.
        has_shown = "NotImplementedError" in (attempt.folder / "combined.log").read_text()
        assert len(verdict.other_failures) == has_shown

    @pytest.mark.parametrize(
        ("fault", "kind", "message", "other"),
        [
            ("exception:1:shutdown", "python-exception", "NotImpl", "abort:0:shutdown"),
            ("stalled-stream", "hang", "no token", "segfault:1:shutdown"),
            ("stalled-stream", "hang", "no token", "exception:1:shutdown"),
            ("survivor:1", "resource-leak", "rank1 outlived", "daemon:0"),
            ("survivor:1", "resource-leak", "rank1 outlived", "leak-shm:0"),
        ],
    )
    @pytest.mark.slow
    def test_it_hides_nothing_in_the_shutdown(self, bench, fault, kind, message, other):
        keys = {"parallel": {"tp": 2}, "timeouts": {"stall": 1, "shutdown": 1.5}}
        keys["known_failure"] = self.known(kind=kind, message=message)
        assert bench.run(fault, **keys).verdict.expected
        assert bench.run(f"{fault} {other}", **keys).verdict.is_unexpected_failure

    def test_a_failed_request_does_not_explain_an_unclean_stop(self, bench):
        known = self.known(kind="request-failed", message="HTTP 500")
        assert bench.run("http-500", known_failure=known).verdict.expected
        assert not bench.run("http-500 stubborn:1", known_failure=known).verdict.expected

    def test_an_unexpected_pass_is_reported(self, bench):
        verdict = bench.run(known_failure=self.known()).verdict
        assert (verdict.outcome, verdict.unexpected_pass) == ("passed", True)

    def test_it_does_not_excuse_the_machine(self, bench):
        known = self.known()
        verdict = bench.run("disk-full:0:startup exception:1:load", known_failure=known).verdict
        assert (verdict.outcome, verdict.expected) == ("error", False)
        assert verdict.checks["startup"] == "error"
