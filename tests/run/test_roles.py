"""Prefill and decode as separate servers, against the test double."""

import json
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures.edited import Edited
from harness.analysis.reports.terminal import describe
from harness.run import transfers
from tests.support import ALL_PASSED, REPOSITORY, events, judge_again, wait_until

ROUTER = REPOSITORY / "fixtures/double/vllm_router/launch_router.py"
SHORT_LEASE = {"kv-transfer-config": {"kv_connector_extra_config": {"kv_lease_duration": 0.5}}}
slow = pytest.mark.slow


@pytest.fixture
def run(bench, monkeypatch):
    monkeypatch.setattr(transfers, "LEASE_GRACE", 2.0)
    monkeypatch.setattr(transfers, "_STEP_EVERY", 0.2)

    def run(prefill=None, decode=None, **keys):
        """Text in place of a role's keys is its faults."""
        roles = {"prefill": prefill or {}, "decode": decode or {}}
        for role, own in roles.items():
            roles[role] = {"env": {"DOUBLE_FAULTS": own}} if isinstance(own, str) else own
        return bench.run(**{"parallel": {}, "roles": roles, "args": SHORT_LEASE} | keys)

    return run


def own_router(bench, *faults):
    (bench.folder / "scenarios").mkdir(exist_ok=True)
    shutil.copy(ROUTER, bench.folder / "scenarios/proxy.py")
    servers = ["--prefill", "{prefill_urls}", "--decode", "{decode_urls}"]
    return ["proxy.py", "--port", "{port}", *servers, *faults]


def named(attempt):
    root = attempt.verdict.root_cause
    return root.kind, root.role, root.replica, root.rank


def test_every_replica_has_its_own_ranks_and_every_decoder_shows_transfers(run):
    attempt = run({"parallel": {"tp": 2}}, {"parallel": {"dp": 2}, "replicas": 2}, outputs=True)
    verdict = attempt.verdict
    assert (verdict.outcome, verdict.checks) == ("passed", ALL_PASSED), describe(attempt)
    logs = {file.stem for file in (attempt.folder / "ranks").iterdir()}
    servers = ("prefill0", "decode0", "decode1")
    assert {f"{server}-rank{rank}" for server in servers for rank in (0, 1)} <= logs
    assert [(t.server, t.transferred > 0, t.computed) for t in verdict.transfers] == [
        ("decode0", True, 0),
        ("decode1", True, 0),
    ]
    outputs = [r for r in events(attempt.folder, "request") if r["stage"] == "outputs"]
    assert {(r["engine"], r["servers"][1]) for r in outputs} == {
        *((0, "decode0"), (1, "decode0"), (2, "decode1"), (3, "decode1"))
    }
    assert "prefill (dp=1 tp=2 pp=1 ep=off) + 2 x decode (dp=2" in describe(attempt)
    assert judge_again(attempt.folder) == verdict


def test_a_decoder_that_computes_every_prompt_fails_although_all_answers_are_right(run):
    attempt = run(decode="recomputes", outputs=True)
    assert named(attempt) == ("kv-transfer", "decode", 0, None)
    assert "decode0 fetched 0 of the 252 tokens" in attempt.verdict.root_cause.message
    assert not [request for request in events(attempt.folder, "request") if request["error"]]
    assert attempt.verdict.other_failures == []


@slow
@pytest.mark.parametrize(
    ("prefill", "decode", "role", "words"),
    [
        ({}, "recomputes-short", "decode", "of the load, and computed"),
        ({}, {"args": {"kv-transfer-config": False}}, "decode", "computes prompts itself"),
        ({"args": {"kv-transfer-config": False}}, {}, "decode", "computes prompts itself"),
        ({}, "counts-failed-transfers", "decode", "transfers failed"),
        ("misses-notifications", {}, "prefill", "blocks expired"),
        ({}, "reword:by_source", "decode", "shows no transfer"),
    ],
)
def test_a_transfer_that_is_not_shown_or_went_wrong_fails(run, prefill, decode, role, words):
    attempt = run(prefill, decode)
    assert named(attempt)[:2] == ("kv-transfer", role)
    assert words in attempt.verdict.root_cause.message


@slow
def test_blocks_that_outlast_the_lease_are_a_leak(run):
    attempt = run("misses-notifications never-frees")
    assert named(attempt) == ("resource-leak", "prefill", 0, None)


def test_a_crash_is_named_by_role_replica_and_rank(run):
    faulty = {"parallel": {"tp": 2}, "env": {"DOUBLE_FAULTS": "segfault:1:load"}}
    attempt = run(faulty, {"parallel": {"tp": 2}})
    assert named(attempt) == ("native-crash", "prefill", 0, 1)
    assert attempt.verdict.other_failures == []
    assert "in prefill replica 0 on rank 1 (TP1)" in describe(attempt)


@slow
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_failed_request_belongs_to_its_step(run, role):
    attempt = run(**{role: "http-500"})
    assert named(attempt) == ("request-failed", role, 0, None)
    assert f"in the {role} step: HTTP 500" in attempt.verdict.root_cause.message


@slow
def test_each_role_has_to_run_its_own_topology(run):
    attempt = run({"parallel": {"tp": 2}, "env": {"DOUBLE_FAULTS": "wrong-tp"}})
    assert named(attempt) == ("wrong-topology", "prefill", 0, None)


@slow
def test_a_prefiller_that_is_killed_from_outside_is_the_root_cause(run, bench):
    def kill():
        log = bench.wait_for_event("ready") / "ranks/prefill0-rank0.log"
        wait_until(log.exists)
        os.kill(int(re.search(r"pid=(\d+)", log.read_text())[1]), signal.SIGKILL)

    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill)
        attempt = run(
            load={"pattern": "poisson", "rate": 20, "requests": 1200, "prompt_tokens": 16}
        )
        killing.result()
    assert named(attempt) == ("process-died", "prefill", 0, 0)
    assert attempt.verdict.other_failures == []


@slow
def test_outputs_are_compared_with_one_plain_server(run, bench, real_model):
    keys = {"model": real_model, "outputs": {"reference": "one_server", "under_load": "off"}}
    attempt = run(decode={"parallel": {"tp": 2}}, **keys)
    assert attempt.verdict.outputs.tokens > 0
    assert attempt.verdict.outcome == "passed"
    (node,) = json.loads((attempt.folder / "reference/manifest.json").read_text())["nodes"]
    assert "--tensor-parallel-size" in node["command"]
    assert "--kv-transfer-config" not in node["command"]


@pytest.fixture
def real_model(bench):
    (folder := bench.folder / "model").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_text("")
    return str(folder)


@slow
def test_another_programs_requests_take_both_steps(run):
    script = (
        "import json, sys, urllib.request as u;"
        "body = json.dumps({'prompt': list(range(40)), 'max_tokens': 3, 'stream': True}).encode();"
        "assert b'[DONE]' in u.urlopen(sys.argv[1] + '/v1/completions', body).read()"
    )
    attempt = run(load={"command": [sys.executable, "-c", script, "{url}"]})
    assert attempt.verdict.outcome == "passed", describe(attempt)
    (counts,) = [e["engines"] for e in events(attempt.folder, "transfers") if e["over"] == "load"]
    assert counts[1]["transferred"] == 40


@slow
def test_a_stop_during_startup_or_load_reaches_every_server(run):
    for when in ("startup", "load"):
        attempt = run("slow-start", "slow-start", shutdown={"when": when})
        assert attempt.verdict.outcome == "passed", describe(attempt)
        assert [e["server"] for e in events(attempt.folder, "signal")] == ["prefill0", "decode0"]


class TestRouter:
    def test_vllm_router_is_supervised_and_gets_the_load(self, run):
        attempt = run(decode={"replicas": 2}, router="vllm-router")
        assert attempt.verdict.outcome == "passed", describe(attempt)
        assert "the router is starting" in (attempt.folder / "ranks/router.log").read_text()
        load = [r for r in events(attempt.folder, "request") if r["stage"] == "load"]
        assert [request["servers"] for request in load] == [["router"]] * 4

    @slow
    def test_one_that_leaves_out_the_prefill_step_fails(self, run, bench):
        attempt = run(router=own_router(bench, "--skips-prefill"))
        assert attempt.verdict.root_cause.kind == "kv-transfer"
        assert "through the router" in attempt.verdict.root_cause.message

    @slow
    def test_one_that_has_the_prefiller_answer_a_chat_fails(self, run, bench):
        attempt = run(router=own_router(bench, "--skips-decode"), load={"api": "chat"})
        assert "the decoders counted 0 of the 8 requests" in attempt.verdict.root_cause.message

    @slow
    @pytest.mark.parametrize(
        ("faults", "kind"),
        [((), None), (("--forgets",), "hang"), (("--falls-back",), "kv-transfer")],
    )
    def test_it_has_to_take_a_restarted_server_back(self, run, bench, faults, kind):
        keys = {"fault": {"kill": "decode", "restart": True}, "timeouts": {"stall": 2}}
        attempt = run(decode={"replicas": 2}, router=own_router(bench, *faults), **keys)
        assert getattr(attempt.verdict.root_cause, "kind", None) == kind, describe(attempt)

    @slow
    def test_its_death_is_the_root_cause(self, run, bench):
        attempt = run(router=own_router(bench, "--dies-under-load"))
        assert named(attempt) == ("process-died", "router", None, None)

    @slow
    @pytest.mark.parametrize(("faults", "outcome"), [((), "passed"), (("--one-try",), "failed")])
    def test_it_has_to_find_the_replica_that_is_left(self, run, bench, faults, outcome):
        keys = {"fault": {"kill": "decode"}, "timeouts": {"stall": 3}}
        attempt = run(decode={"replicas": 2}, router=own_router(bench, *faults), **keys)
        assert attempt.verdict.outcome == outcome, describe(attempt)

    @slow
    def test_its_failure_is_excused_only_once_no_pair_is_left(self, run, bench):
        keys = {"router": own_router(bench), "fault": {"kill": "decode"}}
        stored = Edited(run({"replicas": 2}, {"replicas": 2}, **keys).folder)
        last = [r for r in stored.all("request") if r.fields["stage"] == "retry"][-1]
        last.fields.update(stage="survivor", error="through the router: HTTP 502")
        for node, outcome in ((0, "failed"), (1, "passed")):  # of the prefiller that stops
            for process in (one for one in stored.processes if one.node == node):
                stored.exits(process, 0, at=last.time)
            assert stored.verdict().outcome == outcome


class TestFaults:
    def test_a_killed_prefiller_comes_back_and_the_time_is_reported(self, run):
        attempt = run(fault={"kill": "prefill", "restart": True})
        verdict = attempt.verdict
        assert verdict.outcome == "passed", describe(attempt)
        assert verdict.ending.to == "prefill0"
        assert verdict.ending.failed > 0
        assert verdict.ending.recovery_seconds > 0
        assert (attempt.folder / "ranks/prefill0-restarted-rank0.log").exists()
        assert events(attempt.folder, "transfers")[-1]["over"] == "restart"

    @slow
    @pytest.mark.parametrize(
        "fault",
        [
            {"kill": "decode", "replica": 1, "restart": True},
            {"kill": "prefill", "rank": 1},
            {"freeze": "prefill"},
            {"freeze": "decode"},
            {"freeze": "decode", "rank": 0},
        ],
        ids=str,
    )
    def test_the_others_go_on(self, run, fault):
        keys = {"fault": fault, "timeouts": {"stall": 3}}
        attempt = run({"parallel": {"tp": 2}}, {"replicas": 2}, **keys)
        assert attempt.verdict.outcome == "passed", describe(attempt)
        assert [r for r in events(attempt.folder, "request") if r["stage"] == "survivor"]

    @slow
    @pytest.mark.parametrize(
        ("victim", "faults", "expected"),
        [
            ("decode", {"prefill": "never-frees"}, ("resource-leak", "prefill")),
            ("prefill", {"decode": "dies-with-peer"}, ("python-exception", "decode")),
            ("prefill", {"decode": "waits-for-blocks"}, ("hang", None)),
        ],
    )
    def test_a_survivor_that_leaks_crashes_or_hangs_fails(self, run, victim, faults, expected):
        attempt = run(**faults, fault={"kill": victim}, timeouts={"stall": 3})
        assert named(attempt)[:2] == expected, describe(attempt)

    @slow
    def test_answers_after_a_restart_are_those_from_before(self, run, real_model):
        keys = {"model": real_model, "outputs": {"under_load": "off"}}
        attempt = run(fault={"kill": "prefill", "restart": True}, **keys)
        assert attempt.verdict.outcome == "passed", describe(attempt)
        stored = Edited(attempt.folder)
        last = [r for r in stored.all("request") if "prompt" in r.fields][-1].fields
        last["logprobs"][1] = {"chosen": "other", "logprob": -0.1, "top": {"other": -0.1, "b": -9}}
        words = "outputs differ after the fault; through prefill0-restarted and decode0"
        assert stored.verdict().root_cause.message.startswith(words)

    @slow
    def test_a_survivor_may_stop_cleanly(self, run):
        verdict = run(decode="leaves-with-peer", fault={"kill": "prefill"}).verdict
        assert verdict.outcome == "passed"
        assert "decode0 stopped by itself after the fault" in verdict.evidence_notes

    @slow
    def test_a_restart_that_has_no_peer_left_does_not_pass(self, run):
        verdict = run(decode="leaves-with-peer", fault={"kill": "prefill", "restart": True}).verdict
        assert verdict.outcome == "error"
        assert "a transfer with prefill0-restarted" in verdict.root_cause.message

    @slow
    def test_a_victim_that_does_not_end_after_losing_a_rank_fails(self, run):
        attempt = run("lingers", fault={"kill": "prefill", "rank": 0}, timeouts={"shutdown": 3})
        assert attempt.verdict.root_cause.kind == "hang", describe(attempt)


class TestLoadBalancing:
    def test_each_engine_has_its_own_api_server_and_gets_its_share(self, bench):
        attempt = bench.run(parallel={"dp": 2, "load_balancing": "external"}, outputs=True)
        assert attempt.verdict.outcome == "passed", describe(attempt)
        assert [event["engines"] for event in events(attempt.folder, "api-server")] == [[0], [1]]
        assert events(attempt.folder, "pattern-done")[0]["by_engine"] == [8, 8]

    @slow
    def test_hybrid_balancing_pins_a_request_by_its_nodes_own_count(self, bench):
        load = {"pattern": "one_rank", "dp_rank": 3, "requests": 4}
        attempt = bench.run(parallel={"dp": 4, "load_balancing": "hybrid"}, nodes=2, load=load)
        assert attempt.verdict.outcome == "passed", describe(attempt)

    @slow
    def test_an_api_server_with_every_engine_is_the_wrong_topology(self, bench):
        verdict = bench.run(
            "balances-all", parallel={"dp": 2, "load_balancing": "external"}
        ).verdict
        assert verdict.root_cause.kind == "wrong-topology"
        assert "has the DP engines [0, 1], not [0]" in verdict.root_cause.message
