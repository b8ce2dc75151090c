"""Stops under stress, injected faults, faults from outside, and restarts."""

import json

import pytest

from harness.analysis.reports.terminal import describe
from tests.support import ALL_PASSED, cause, events, failed_checks, judge_again

pytestmark = pytest.mark.usefixtures("_short_waits")

TP2 = {"parallel": {"tp": 2}}
SLOW_START = "hang:0:startup"


def stress_requests(attempt):
    return [r for r in events(attempt.folder, "request") if r["stage"] == "stress"]


@pytest.mark.slow
@pytest.mark.parametrize(("signal", "to"), [("SIGTERM", "group"), ("int", "server")])
def test_a_stop_under_load_finds_streams_open_on_every_engine(bench, signal, to):
    attempt = bench.run(shutdown={"signal": signal, "to": to, "when": "load"})
    assert attempt.verdict.checks == ALL_PASSED
    (sent,) = events(attempt.folder, "signal")
    assert (sent["signal"], sent["to"]) == ("SIG" + signal.upper().removeprefix("SIG"), to)
    assert {r["engine"] for r in stress_requests(attempt) if r["time"] > sent["time"]} == {0, 1}


@pytest.mark.slow
def test_only_the_groups_signal_reaches_the_workers_of_a_deaf_server(bench):
    def survivors(to):
        attempt = bench.run("deaf-server lingers", shutdown={"to": to}, timeouts={"shutdown": 0.5})
        assert cause(attempt)[::2] == ("hang", "shutdown")
        return len(events(attempt.folder, "leftovers")[0]["processes"])

    assert (survivors("server"), survivors("group")) == (5, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "to", "outcome"),
    [
        ("misses-workers", "group", "passed"),
        ("misses-workers", "server", "failed"),
        ("misses-workers other-exception:1:shutdown", "group", "failed"),
    ],
)
def test_only_the_groups_signal_explains_a_lost_worker(bench, faults, to, outcome):
    assert bench.run(faults, shutdown={"to": to}).verdict.outcome == outcome


@pytest.mark.slow
def test_a_stream_that_is_cut_short_must_say_so(bench):
    attempt = bench.run("truncates-on-stop", shutdown={"when": "load"})
    assert (cause(attempt)[0], failed_checks(attempt)) == ("request-failed", {"shutdown"})


class TestDuringStartup:
    def test_what_the_log_shows_of_the_topology_is_checked(self, bench):
        attempt = bench.run(f"{SLOW_START} wrong-tp", shutdown={"when": "startup"}, **TP2)
        assert cause(attempt)[0] == "wrong-topology"

    def test_errors_are_expected_and_only_the_stop_is_judged(self, bench):
        verdict = bench.run(SLOW_START, shutdown={"when": "startup"}).verdict
        assert verdict.outcome == "passed"
        assert list(verdict.checks.values()) == ["not-run", "not-run", "passed", "passed"]
        assert "KeyboardInterrupt" in verdict.notes[0].message

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("fault", "kind"),
        [("survivor:1", "resource-leak"), ("segfault:0:shutdown", "native-crash")],
    )
    def test_survivors_and_crashes_are_not(self, bench, fault, kind):
        keys = {"shutdown": {"when": "startup"}, "timeouts": {"shutdown": 1}}
        assert cause(bench.run(f"{SLOW_START} {fault}", **keys))[::2] == (kind, "shutdown")


class TestInjectedFaults:
    @pytest.mark.slow
    @pytest.mark.parametrize("action", ["kill", "freeze"])
    def test_the_fault_itself_is_no_finding(self, bench, action):
        attempt = bench.run(fault={action: 1}, timeouts={"stall": 2}, **TP2)
        assert (attempt.verdict.checks, attempt.verdict.root_cause) == (ALL_PASSED, None)
        (fault,) = events(attempt.folder, "fault")
        assert f"pid={fault['pid']})" in (attempt.folder / "ranks/rank1.log").read_text()
        assert "to rank 1; then " in describe(attempt)
        assert (attempt.verdict.ending.failed, attempt.verdict.ending.seconds > 0) == (8, True)
        assert events(attempt.folder, "signal") == []

    @pytest.mark.parametrize(
        ("faults", "action", "kind"),
        [
            ("lingers", "kill", "hang"),
            ("no-step-timeout", "freeze", "hang"),
            ("survivor:0", "kill", "resource-leak"),
            ("segfault:0:shutdown", "kill", "native-crash"),
        ],
    )
    @pytest.mark.slow
    def test_what_vllm_makes_of_it_is(self, bench, faults, action, kind):
        attempt = bench.run(faults, fault={action: 1}, timeouts={"stall": 1, "shutdown": 1}, **TP2)
        assert (cause(attempt)[::2], attempt.verdict.checks["load"]) == (
            (kind, "shutdown"),
            "passed",
        )

    def test_an_access_to_the_killed_ranks_memory_is_only_a_note(self, bench):
        verdict = bench.run("illegal-access:0:shutdown", fault={"kill": 1}, **TP2).verdict
        assert verdict.outcome == "passed"
        assert "illegal-memory-access" in [note.kind for note in verdict.notes]

    def test_a_recording_without_its_fault_does_not_pass(self, bench):
        folder = bench.run(**TP2).folder
        manifest = json.loads((folder / "manifest.json").read_text())
        manifest["scenario"]["fault"] = {"kill": 1}
        (folder / "manifest.json").write_text(json.dumps(manifest))
        assert judge_again(folder).outcome == "error"


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": 1}])
def test_a_rank_that_somebody_else_freezes_is_named(bench, env):
    attempt = bench.run("freeze:1:load", timeouts={"stall": 3 if env else 1}, env=env, **TP2)
    assert (cause(attempt), attempt.verdict.other_failures) == (("hang", 1, "serving"), [])


class TestRestart:
    @pytest.mark.slow
    def test_it_takes_the_same_gpus_and_port_under_another_name(self, bench, simulate_gpus):
        simulate_gpus(3)
        attempt = bench.run(
            fault={"kill": 0}, shutdown={"restart": True}, options={"device": "cuda"}
        )
        assert attempt.verdict.checks == ALL_PASSED
        second = json.loads((attempt.folder / "restart/manifest.json").read_text())
        commands = [manifest["nodes"][0]["command"] for manifest in (attempt.manifest, second)]
        (differing,) = [word for word, other in zip(*commands, strict=True) if word != other]
        assert (differing[:8], second["gpus"]) == ("harness-", attempt.manifest["gpus"])
        assert events(attempt.folder / "restart", "fault") == []

    @pytest.mark.slow
    def test_a_failure_in_it_fails_the_case(self, bench):
        # The first start is stopped before it gets that far.
        attempt = bench.run(
            "slow-start exception:1:load", shutdown={"when": "startup", "restart": True}
        )
        verdict = attempt.verdict
        assert (verdict.part, cause(attempt)) == ("restart", ("python-exception", 1, "serving"))
        assert (verdict.root_cause.file, failed_checks(attempt)) == (
            "restart/combined.log",
            {"load"},
        )
        (attempt.folder / "restart").rename(attempt.folder / "elsewhere")
        assert judge_again(attempt.folder).root_cause.message == "the restart never ran"

    def test_a_case_that_has_failed_is_not_restarted(self, bench):
        attempt = bench.run("stubborn:1", shutdown={"restart": True})
        assert (cause(attempt)[0], (attempt.folder / "restart").exists()) == ("forced-kill", False)
