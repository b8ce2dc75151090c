"""The judge on real vLLM 0.36.0 and Ray 2.61: TP2 on two nodes, and edits of that run."""

import pytest

from fixtures.edited import Edited
from harness.core.recording.format import Event
from tests.support import ALL_PASSED, REPOSITORY

QUEUE = "ray-actor-leaves-its-queue"
DP_BACKEND = "INFO 01-01 00:00:00 [utils.py:1] Starting ray-based data parallel backend"


@pytest.fixture
def run():
    return Edited(REPOSITORY / "fixtures/recordings/sim-0.36.0-tp2-ray")


def test_it_passes_with_a_rank_on_each_node_unless_the_judge_is_strict(run):
    verdict = run.verdict()
    assert verdict.checks == ALL_PASSED
    assert {found.name for found in verdict.known_findings} == {QUEUE, "ray-actor-exits-with-1"}
    assert [run.process(f"rank{rank}").node for rank in (0, 1)] == [0, 1]
    assert run.verdict(is_strict=True).checks["shutdown"] == "failed"


@pytest.mark.parametrize("change", ["holder", "unseen", "in_use", "name"])
def test_only_the_queue_of_a_killed_actor_is_excused(run, change):
    (file,) = run.first("leftovers").fields["shm"]
    file |= {
        "holder": {"first_held_by": [run.process("engine0").pid]},
        "unseen": {"first_held_by": []},
        "in_use": {"in_use": True},
        "name": {"name": "nccl-abcdef"},
    }[change]
    assert run.verdict().root_cause.kind == "resource-leak"


@pytest.mark.parametrize(
    ("daemon", "code", "before"),
    [
        ("node1-raylet", -9, "load-done"),
        ("node0-ray-gcs-server", 0, "ray-stop"),  # the signal to vLLM was not meant for it
        ("node1-ray-dashboard-agent", 1, "ray-stop"),  # a child of the raylet, and no actor
        ("node1-raylet", -11, "leftovers"),
    ],
)
def test_a_daemon_that_dies_unasked_is_the_cause(run, daemon, code, before):
    run.exits(run.process(daemon), code, at=run.first(before).time - 0.01)
    assert run.verdict().root_cause.process == daemon


def test_a_daemon_that_is_left_is_a_leak(run):
    raylet = run.process("node1-raylet")
    run.first("leftovers").fields["processes"].append({"node": 1, "pid": raylet.pid})
    cause = run.verdict().root_cause
    assert (cause.kind, cause.process) == ("resource-leak", "node1-raylet")


def test_an_actor_that_outlives_vllm_is_a_leak_and_the_cluster_around_it_is_not(run):
    left, actor = run.first("leftovers"), run.process("rank1")
    alive = [p for p in run.processes if p.daemon or p is actor]
    pids = {process.pid for process in alive}
    run.events[:] = [
        event
        for event in run.events
        if event.kind != "ray-stop" and not (event.kind == "exit" and event.fields["pid"] in pids)
    ]
    run.events.insert(-3, Event(left.time, "gave-up", {"stage": "shutdown", "seconds": 60}))
    left.fields["processes"] = [{"node": p.node, "pid": p.pid} for p in alive]
    verdict = run.verdict()
    assert (verdict.root_cause.kind, verdict.root_cause.rank) == ("resource-leak", 1)
    assert verdict.other_failures == []


@pytest.mark.parametrize(("has_dp_backend", "shutdown"), [(True, "passed"), (False, "failed")])
def test_sigkill_to_an_actor_is_excused_only_under_the_dp_back_end(run, has_dp_backend, shutdown):
    if has_dp_backend:
        run.says(run.top(), DP_BACKEND, at=1)
    assert run.exits(run.process("rank0"), -9).verdict().checks["shutdown"] == shutdown


@pytest.mark.parametrize("code", [-9, 1])
@pytest.mark.parametrize(
    ("to", "after", "shutdown"),
    [("server", 0.2, "passed"), ("server", 2, "failed"), ("group", 2, "passed")],
)
def test_the_dp_back_end_ends_its_actors_only_after_its_api_servers(run, code, to, after, shutdown):
    """The actors of this run are gone 0.4 s after the signal."""
    signal, server = run.first("signal"), {"node": 0, "pid": 99999}
    signal.fields["to"] = to
    title = {"ppid": run.top().pid, "title": "VLLM::APIServer_1"}
    run.events.append(Event(run.first("listening").time, "process", server | title))
    run.events.append(Event(signal.time + after, "exit", server | {"code": 0}))
    run.says(run.top(), DP_BACKEND, at=1).exits(run.process("rank0"), code)
    assert run.verdict().checks["shutdown"] == shutdown


def test_a_killed_rank_is_the_cause_even_if_its_node_reports_it_late(run):
    time = run.first("load-done").time - 0.5
    run.exits(run.process("rank0"), 1, at=time).exits(run.process("rank1"), -9, at=time + 0.1)
    assert run.verdict().root_cause.rank == 1
