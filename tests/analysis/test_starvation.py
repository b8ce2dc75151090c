"""Whose a timeout is, by recordings of two cores whose use is made up."""

import os
import subprocess
import sys
import time

import pytest

from fixtures.edited import Edited
from fixtures.nights import Try, record
from harness.backends.agent.supervisor import evidence
from harness.core.recording.format import Event, EventKind
from harness.core.recording.secrets import Masker
from harness.core.recording.writer import Recorder
from harness.run.manifest import describe_case
from harness.scenario.cases import load_cases
from tests.support import judge_again

TOP, RANK = 10, 11
STARVED = {"own": 0.2, "busy": 2.0, "waited": {RANK: 0.83}}
ASLEEP = {"own": 0.0, "busy": 2.0, "waited": {}}
BY_ITSELF = {"own": 1.9, "busy": 2.0, "waited": {RANK: 0.83}}
COORDINATOR = "RuntimeError: DP Coordinator process failed to report ZMQ addresses during startup."


class FailedStart(Recorder):
    """Its clock is the test's."""

    time = 0.0

    def __init__(self, bench, nodes=1, **keys):
        super().__init__(bench.folder, Masker([]))
        (case,) = load_cases(bench.scenario(parallel={"tp": 1}, **keys))
        launch = {"target": {"version": "0.19.1"}, "nodes": [{"env": {}, "command": []}] * nodes}
        self.write_manifest(describe_case(case, bench.settings(), "cpu") | launch)
        self.event(EventKind.SPAWNED, node=0, pid=TOP)
        self.event(EventKind.PROCESS, node=0, pid=RANK, ppid=TOP, title="VLLM::Worker")
        self.time = 40.0

    def now(self):
        self.time += 0.001
        return self.time

    def gives_up(self):
        self.event(EventKind.GAVE_UP, stage="startup", seconds=40)
        return self

    def raises(self, error):
        frame = '  File "/lib/vllm/v1/engine/coordinator.py", line 65, in _wait_for_zmq_addrs'
        self.output(0, TOP, f"Traceback (most recent call last):\n{frame}\n{error}\n".encode())
        return self

    def exits(self):
        self.event(EventKind.EXIT, node=0, pid=TOP, code=1)
        return self

    def verdict(self, *nodes):
        """Each node has a sample for each of the 40 seconds."""
        for node, samples in enumerate(nodes):
            timed = [one | {"age": 39 - n, "seconds": 1} for n, one in enumerate(samples)]
            self.event(EventKind.CPU_WAIT, node=node, cores=2, seconds=0, samples=timed)
        self.event(EventKind.CLEAN_UP)
        self.event(EventKind.CLOSED)
        return judge_again(self.folder)


def test_our_timeout_on_a_starved_host_is_the_machines(bench):
    verdict = FailedStart(bench).gives_up().verdict([STARVED] * 40)
    assert (verdict.outcome, verdict.root_cause.kind) == ("error", "machine")
    assert verdict.checks["startup"] == "error"
    for words in ("83% of 40 s", "1.8 of its 2 cores", "was not ready in 40 s"):
        assert words in verdict.root_cause.message


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (COORDINATOR, "error"),
        ("TimeoutError: Timed out waiting for engine core processes to start.", "error"),
        ("TimeoutError: RPC call to sample_tokens timed out.", "error"),
        ("KeyError: 'timeout'", "failed"),
        ("RuntimeError: CUDA error: the launch timed out and was terminated", "failed"),
    ],
)
def test_so_is_a_timeout_inside_vllm_and_no_other_error(bench, error, outcome):
    verdict = FailedStart(bench).raises(error).exits().verdict([STARVED] * 40)
    assert verdict.outcome == outcome
    assert error in verdict.root_cause.message


@pytest.mark.parametrize(
    ("error", "waited", "outcome"),
    [(COORDINATOR, 0.28, "error"), (COORDINATOR, 0.05, "failed"), ("TimeoutError", 0.28, "failed")],
)
def test_the_coordinators_timeout_leaves_less_room(bench, error, waited, outcome):
    """The figures are of real vLLM 0.19.1, which started well whenever the host was idle."""
    slowed = {"own": 0.61, "busy": 1.99, "waited": {RANK: waited}}
    assert FailedStart(bench).raises(error).exits().verdict([slowed] * 40).outcome == outcome


@pytest.mark.parametrize(
    "nodes",
    [
        [],
        [[ASLEEP] * 40],
        [[BY_ITSELF] * 40],
        [[STARVED] * 32 + [ASLEEP] * 8],
        [[ASLEEP] * 32 + [STARVED] * 8],
        [[STARVED | {"own": 0.8}] * 40] * 2,
    ],
    ids=["not recorded", "asleep", "by itself", "asleep later", "only at the end", "by its nodes"],
)
def test_a_hang_that_others_did_not_cause_stays_one(bench, nodes):
    verdict = FailedStart(bench, max(len(nodes), 1)).gives_up().verdict(*nodes)
    assert (verdict.outcome, verdict.root_cause.kind) == ("failed", "hang")


def test_a_frozen_rank_stays_a_hang(bench):
    start = FailedStart(bench)
    start.event(EventKind.FROZEN, node=0, pid=TOP, is_frozen=True)
    verdict = start.gives_up().verdict([STARVED] * 40)
    assert {failure.kind for failure in (verdict.root_cause, *verdict.other_failures)} == {"hang"}


def test_a_rank_that_only_spins_for_a_peer_was_not_held_up(bench):
    start, frames = FailedStart(bench).gives_up(), [["all_reduce", "vllm/distributed/a.py", 1]]
    rank = {"node": 0, "pid": RANK, "state": "R", "wchan": None, "cpu": 0.2, "frames": frames}
    start.event(EventKind.STACKS, processes=[rank], gpu_utilisation={}, collectives={}, trouble=[])
    assert start.verdict([STARVED] * 40).root_cause.kind == "hang"


def test_starvation_hides_no_other_failure(bench):
    verdict = FailedStart(bench).gives_up().raises("KeyError: 1").verdict([STARVED] * 40)
    assert (verdict.outcome, verdict.root_cause.message) == ("failed", "KeyError: 1")


@pytest.mark.parametrize(("use", "is_expected"), [(STARVED, False), (ASLEEP, True)])
def test_a_known_hang_does_not_make_it_green(bench, use, is_expected):
    known = {"kind": "hang", "message": "not ready", "device": "cpu", "reason": "a bug"}
    verdict = FailedStart(bench, known_failure=known).gives_up().verdict([use] * 40)
    assert verdict.expected == is_expected


def test_vllm_may_end_its_processes_before_it_reports_its_timeout(bench):
    verdict = FailedStart(bench).raises(COORDINATOR).exits().verdict([STARVED] * 35 + [ASLEEP] * 5)
    assert verdict.outcome == "error"


@pytest.mark.slow
def test_the_kernel_tells_who_waited(monkeypatch):
    monkeypatch.setattr(evidence, "_OWN_COST", 1)
    scripts = ["while True: pass"] * 3 + ["input()"]
    family = [subprocess.Popen([sys.executable, "-c", s], stdin=subprocess.PIPE) for s in scripts]
    pids, waits = [process.pid for process in family], evidence.CpuWaits()
    try:
        for pid in pids[:3]:
            os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])
        for _ in range(4):
            waits.look(pids)
            time.sleep(1)
    finally:
        for process in family:
            process.kill()
            process.communicate()
    last = waits.report()["samples"][-1]
    assert list(last["waited"]) == pids[:3]
    assert min(last["waited"].values()) > last["seconds"] / 2
    assert 0 < last["own"] < last["busy"] + 0.1


@pytest.mark.parametrize(("use", "kind"), [(STARVED, "machine"), (BY_ITSELF, "resource-leak")])
def test_a_file_that_a_starved_rank_got_no_time_to_remove(tmp_path, use, kind):
    record(tmp_path / "case", "0.19.1", Try())
    run = Edited(tmp_path / "case")
    stop, left, rank = run.first("signal").time, run.first("leftovers"), run.process("rank1")
    left.fields["shm"] = [{"name": "cpushm_0", "bytes": 1, "ours": True, "in_use": False}]
    waited = {"waited": {rank.pid: use["waited"][RANK]}, "seconds": 1}
    samples = [use | waited | {"age": age} for age in (2, 1, 0)]
    run.events.append(Event(stop + 2.1, "cpu-wait", {"node": 0, "cores": 2, "samples": samples}))
    assert run.exits(rank, -15, at=stop + 1.9).verdict().root_cause.kind == kind
