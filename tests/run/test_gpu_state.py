import asyncio
import inspect
import os
import re
import signal
import subprocess
import sys

import pynvml
import pytest

from fixtures.nvml import FakeNvml
from harness.analysis.logs.rules import built_in_rules
from harness.analysis.reports.terminal import describe
from harness.backends.agent.supervisor.evidence import EvidenceCollector
from harness.backends.agent.supervisor.family import Family, OomKills
from harness.backends.docker import containers
from harness.backends.host.gpus import visible_gpus
from harness.backends.slurm.cluster import excluding
from harness.core.compat import gpu_faults
from harness.core.errors import MachineError
from harness.run.evidence.gpu_monitor import GpuMonitor
from harness.run.session import Session
from harness.scenario.cases import load_cases
from tests.support import REPOSITORY, cause, events, judge_again

pytestmark = pytest.mark.usefixtures("_short_waits")
CUDA = {"device": "cuda", "follow_up": 0}


def test_the_simulation_has_only_functions_of_the_real_library():
    ours = {name: f for name, f in vars(FakeNvml).items() if name.startswith("nvml")}
    for name, function in ours.items():
        real = inspect.signature(getattr(pynvml, name))
        real.bind(*range(function.__code__.co_argcount - 1))
    assert len(ours) > 15


def test_a_gpu_in_mig_mode_is_left_out(simulate_gpus, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    simulate_gpus(3).events_file.write_text("0 mig 1\n1 mig 0\n")
    assert [gpu.index for gpu in visible_gpus()] == [1, 2]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0abc")
    with pytest.raises(MachineError, match="MIG mode rules out GPU 0"):
        visible_gpus()


def test_memory_topology_and_two_ranks_on_one_device(bench, simulate_gpus):
    simulate_gpus(2)
    attempt = bench.run("shows-on-gpu all-on-gpu-0 leak-gpu:0", CUDA)
    first, second = attempt.verdict.gpus
    assert (first.before, first.peak, first.after, second.peak) == (0, 2 << 30, 2 << 30, 0)
    assert (first.ranks, second.ranks) == ([0, 1], [])
    assert attempt.verdict.root_cause.message.endswith("ranks 0 and 1 sat on one device, GPU 0")
    link = {"gpus": ["GPU-0abc", "GPU-1abc"], "pcie": "host bridge", "nvlink": True}
    assert (attempt.manifest["gpu_links"], attempt.manifest["driver_cuda"]) == ([link], "13.0")


@pytest.mark.slow
def test_an_xid_of_a_bad_access_explains_a_hang(bench, simulate_gpus):
    simulate_gpus(2)
    faults = "shows-on-gpu xid-31:1:load hang:1:load"
    attempt = bench.run(faults, CUDA, timeouts={"stall": 1.5, "shutdown": 0.5})
    assert cause(attempt) == ("illegal-memory-access", 1, "serving")
    assert attempt.verdict.checks["illegal_memory_access"] == "failed"
    assert "busy:     GPU 0 100%, GPU 1 0%" in describe(attempt)


@pytest.mark.slow
def test_beside_a_logged_access_it_only_supports(bench, simulate_gpus):
    simulate_gpus(2)
    attempt = bench.run("xid-31:1:load illegal-access:1:load", CUDA)
    assert (attempt.verdict.root_cause.rule, attempt.verdict.other_failures) == (
        "illegal-access",
        [],
    )
    assert attempt.verdict.gpus[1].events == ["Xid 31 (an access to an unmapped address)"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "faults", ["xid-79:1:load illegal-access:1:load", "ecc-1:1:load", "lost-1:1:shutdown"]
)
def test_failing_hardware_is_an_error_and_its_gpu_leaves_the_run(bench, simulate_gpus, faults):
    simulate_gpus(3)
    session = Session(bench.settings(**CUDA))

    def run(faults="", **keys):
        return session.run(*load_cases(bench.scenario(faults, **keys)))

    broken = run(faults)
    assert (broken.verdict.outcome, broken.verdict.root_cause.kind) == ("error", "gpu-hardware")
    assert "GPU 1 (GPU-1abc) had" in broken.verdict.root_cause.message
    assert "failed" not in broken.verdict.checks.values()
    assert judge_again(broken.folder) == broken.verdict
    if "xid" in faults:
        following = run()
        assert following.verdict.outcome == "passed"
        assert [gpu["index"] for gpu in following.manifest["gpus"]] == [0, 2]
    too_large = run(parallel={"dp": 3}).verdict
    assert (too_large.outcome, "too few GPUs are left" in too_large.root_cause.message) == (
        "error",
        True,
    )


@pytest.mark.slow
def test_the_runs_other_processes_learn_of_a_failed_gpu(bench, simulate_gpus):
    simulate_gpus(2)
    session = Session(bench.settings(**CUDA))
    (case,) = load_cases(bench.scenario("xid-79:0:load", parallel={}))
    session.begin([case])
    session.for_another_process().run(case)
    assert [gpu["index"] for gpu in session.run(case).manifest["gpus"]] == [1]


def test_a_clusters_node_watches_its_own_gpus(simulate_gpus, monkeypatch):
    nvml, node = simulate_gpus(2), EvidenceCollector(Family())
    monkeypatch.setattr(sys, "path", sys.path[:])
    request = {"kind": "watch", "library": "/nowhere", "uuids": ["GPU-1abc"]}
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "trouble" in node.answer(request)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert node.answer(request)["watched"] == ["GPU-1abc"]
    nvml.events_file.write_text("0 xid 79\n1 xid 31\n")
    assert node.answer({"kind": "poll"})["events"] == [{"gpu": "GPU-1abc", "xid": 31}]


def test_under_slurm_its_node_leaves_the_run():
    assert excluding({"b", "a"}, ["-x", "old[1-2]"])[-1] == "--exclude=old[1-2],a,b"
    assert excluding(set(), ["--qos=low"]) == ["--qos=low"]


def test_a_log_and_nvml_agree_on_which_xids_are_of_hardware():
    (rule,) = [rule for rule in built_in_rules().rules if rule.name == "gpu-hardware"]
    logged = {n for n in range(200) if re.search(rule.pattern, f"NVRM: Xid (PCI:0000:01:00): {n},")}
    assert logged == gpu_faults.OF_HARDWARE.keys()


def test_each_kill_of_the_oom_killer_is_claimed_once(tmp_path):
    counter = tmp_path / "memory.oom_control"
    counter.write_text("oom_kill_disable 0\noom_kill 4\n")
    kills = OomKills(str(counter))
    assert not kills.claim()
    counter.write_text("oom_kill_disable 0\noom_kill 5\n")
    assert [kills.claim(), kills.claim()] == [True, False]


def test_the_real_oom_killer_in_a_container(bench, docker_client, monkeypatch):
    plain = containers.host_config
    limit = {"mem_limit": "300m", "memswap_limit": "300m"}
    monkeypatch.setattr(containers, "host_config", lambda *given: plain(*given) | limit)
    attempt = bench.run("overeat:1:load", {"runtime": "docker"})
    assert cause(attempt) == ("host-oom", 1, "serving")
    assert [e["code"] for e in events(attempt.folder, "exit") if e.get("oom")] == [-signal.SIGKILL]


@pytest.mark.slow
def test_a_result_from_simulated_gpus_says_so(bench):
    bench.scenario()
    simulated = [sys.executable, REPOSITORY / "fixtures/simulated_gpus/__main__.py", "--count", "2"]
    command = [*simulated, *bench.command("run", "case", "--device", "cuda")]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}, capture_output=True, text=True
    )
    assert (done.returncode, "stand-in: device: simulated GPUs" in done.stdout) == (0, True), done


@pytest.mark.parametrize("turns", range(5))
def test_the_monitor_stops_when_a_signal_comes_just_as_the_server_is_ready(turns):
    async def stops():
        monitor = GpuMonitor(None, [])
        monitor.poll = lambda: asyncio.sleep(0)
        polling = asyncio.create_task(monitor._keep_polling())
        await asyncio.sleep(0.01)
        monitor.note_ready()
        for _ in range(turns):
            await asyncio.sleep(0)
        polling.cancel()
        for _ in range(20):
            await asyncio.sleep(0)
        has_stopped, monitor.poll = polling.cancelled(), None
        return has_stopped

    assert asyncio.run(stops())
