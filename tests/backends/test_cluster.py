"""What the slurm runtime and `nodes` decide without a cluster."""

import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from harness.backends.slurm import backend, cluster
from harness.backends.slurm.cluster import parse_cluster
from harness.backends.slurm.job import Job, disturbance
from harness.backends.survey import allocation_from
from harness.core.errors import MachineError, UsageError
from harness.run.placement import backend_for, choose_device
from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.scenario.document import ScenarioError
from harness.scenario.schema import Scenario
from tests.support import events

LISTING = """\
a1|gpu*|1-12:00:00|64|mixed|gpu:h100:8(S:0-1),shard:16
a1|debug|30:00|64|mixed|gpu:h100:8(S:0-1),shard:16
a2|gpu*|1-12:00:00|8|drained|gpu:a100_1g.5gb:2(S:0,1),gpu:2
c1|cpu|infinite|32|idle|(null)
"""


def report(name="n1", granted="1", used=0, **changes):
    card = {"name": "H", "memory_bytes": 100 << 20, "driver": "1", "compute_capability": "9.0"}
    gpus = [card | {"index": n, "uuid": f"GPU-{n}", "used_bytes": used} for n in (0, 1)]
    facts = {"address": "127.0.0.1", "interface": "lo", "cores": [0], "ports": [1, 2, 3]}
    facts |= {"kernel": "6", "architecture": "x", "boot_id": name}
    return {"name": name, "granted": granted, "gpus": gpus} | facts | changes


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"parallel": {"dp": 3}}, "3 does not divide over 2 nodes"),
        ({"parallel": {"dp": 3, "tp": 2}}, "neither whole engines"),
        ({"entrypoint": "offline"}, "only a server"),
        ({"requires": {"gpus": 3}}, "requires.gpus does not divide"),
        ({"env": {"VLLM_HOST_IP": "10.0.0.1"}}, "differs from node to node"),
    ],
)
def test_what_two_nodes_cannot_have(bench, keys, words):
    with pytest.raises(ScenarioError, match=words):
        load_cases(bench.scenario(nodes=2, **keys))


@pytest.mark.parametrize(
    ("partitions", "gpus", "minutes"), [([], 12, 2160), (["debug"], 8, 30), (["cpu"], 0, None)]
)
def test_the_cluster_is_that_of_the_partition(partitions, gpus, minutes):
    found = parse_cluster(LISTING, partitions)
    assert (found.gpus, found.longest_minutes) == (gpus, minutes)


def test_a_job_asks_for_its_part_of_a_node_and_the_site_has_the_last_word(bench, monkeypatch):
    monkeypatch.setattr(backend, "read_cluster", lambda named: parse_cluster(LISTING, named))
    slurm = backend_for(bench.settings(runtime="slurm", slurm_options=["-pgpu"]), "cuda")
    (case,) = load_cases(bench.scenario(nodes=2, parallel={"dp": 4}))
    assert (slurm.capacity(), slurm.share(case)) == (12, 4)
    assert cluster.sbatch_words("a b%[c]", slurm.shape(case.scenario), ["--time=5"]) == [
        *("--job-name=vllm-harness:a_b_[c]", "--time=33", "--cpus-per-task=4"),
        *("--output=/dev/null", "--chdir=/", "--time=5", "--no-requeue"),
        *("--nodes=2", "--ntasks-per-node=1", "--gres=gpu:2"),
    ]


def test_torch_for_the_cpu_takes_no_job(bench, monkeypatch):
    monkeypatch.setattr(backend, "read_cluster", lambda named: parse_cluster(LISTING, named))
    monkeypatch.setenv("PATH", "")
    (case,) = load_cases(bench.scenario())
    preparer = Session(bench.settings(runtime="slurm", device="cuda"))._preparer
    prepared = preparer.prepare(case)
    target = replace(prepared.target, packages={"torch": "2.8.0+cpu"})
    with pytest.raises(MachineError, match="UV_CUDA_DRIVER_VERSION"):
        preparer.backend.reserve(replace(prepared, target=target).needs()).__enter__()


@pytest.mark.parametrize("words", [["--gres=gpu:1"], ["-N2"], ["--array", "1-3"], ["-p gpu"]])
def test_options_that_cannot_work_are_refused(bench, words):
    with pytest.raises(UsageError, match="slurm-options"):
        Session(bench.settings(runtime="slurm", slurm_options=words))


def test_nor_do_they_come_in_as_variables(monkeypatch):
    refused = {"SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GRES", "SBATCH_NO_KILL"}
    kept = {"SBATCH_ACCOUNT", "SBATCH_GRES_FLAGS"}
    for name in refused | kept:
        monkeypatch.setenv(name, "1")
    assert cluster.environment().keys() & (refused | kept) == kept


@pytest.mark.parametrize("reason", ["MaxMemPerLimit", "ReservationDeleted"])
def test_a_job_that_cannot_start_is_not_waited_for(monkeypatch, tmp_path, reason):
    waiting = {"JobState": "PENDING", "Partition": "gpu"}
    records = iter([[waiting | {"Reason": "QOSMaxGRESPerUser"}], [waiting | {"Reason": reason}]])
    monkeypatch.setattr(cluster, "show", lambda *_: next(records))
    with pytest.raises(MachineError, match=f"never start job 7: {reason}"):
        Job("7", tmp_path).wait("case")


def test_without_slurm_a_case_is_an_error_and_doctor_says_why(bench, monkeypatch):
    monkeypatch.setenv("PATH", "")
    verdict = bench.run(options={"runtime": "slurm"}).verdict
    assert (verdict.outcome, "needs sinfo" in verdict.root_cause.message) == ("error", True)
    assert backend_for(bench.settings(runtime="slurm"), "cpu").examine()[0] == "error"


def test_a_login_nodes_lack_of_gpus_does_not_choose_the_cpu(bench):
    assert choose_device(bench.settings(runtime="slurm", device=None)) == "cuda"


@pytest.mark.parametrize("granted", ["1", "GPU-1"])
def test_the_gpu_is_the_one_that_slurm_names(granted):
    assert [gpu.index for gpu in allocation_from([report(granted=granted)], 1, "7").gpus] == [1]


@pytest.mark.parametrize(
    ("reports", "words"),
    [
        ([report(granted=None)], "set no CUDA_VISIBLE_DEVICES"),
        ([report(granted="MIG-1")], "needs 1 whole GPU"),
        ([report(used=50 << 20)], "hold 50 MiB of GPU-1"),
        ([report(error="no working GPU")], "node n1: no working GPU"),
        ([report(), report("n2")], "its own loopback"),
    ],
)
def test_a_node_that_will_not_do(reports, words):
    with pytest.raises(MachineError, match=words):
        allocation_from(reports, 1, "7")


def test_a_job_in_its_grace_time_is_already_pre_empted():
    record = {"JobState": "RUNNING", "SuspendTime": "None", "PreemptTime": "None"}
    assert disturbance(record) is None
    assert disturbance(record | {"PreemptTime": "2026-01-01T00:00:00"}) == "it was pre-empted"


def test_vllm_is_not_blamed_when_its_supervisor_is_told_to_stop(bench):
    def stop_supervisor():
        (top,) = events(bench.wait_for_event("ready"), "spawned")
        psutil.Process(top["pid"]).parent().send_signal(signal.SIGTERM)

    with ThreadPoolExecutor() as pool:
        pool.submit(stop_supervisor)
        verdict = bench.run(load={"pattern": "soak", "duration": 60}).verdict
    assert verdict.outcome == "error"
    assert "ended from outside, by SIGTERM" in verdict.root_cause.message


def test_a_job_has_time_for_a_searchs_further_loads():
    soak = {"model": "any", "load": {"pattern": "soak", "duration": "10m"}}
    scenario = Scenario.model_validate(soak)
    longer = cluster.minutes_for(scenario, [scenario.load] * 3)
    assert longer - cluster.minutes_for(scenario) == 3 * 10 + 30
