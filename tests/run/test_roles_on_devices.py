"""Roles on GPUs, in containers and under leases, and the launches that follow a failure."""

import json
import os

import pytest

from fixtures.roles import faulty, own_router, with_roles
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.logs.rules import built_in_rules
from harness.analysis.reports.terminal import describe
from harness.backends.backend import Quarantine
from harness.backends.host.leases import Claim, Lease
from harness.cli.main import main
from harness.core.errors import MachineError
from harness.core.recording.reader import Recording
from harness.run.evidence.gpu_monitor import set_aside_failed_gpus
from harness.scenario.cases import load_cases
from harness.scenario.document import ScenarioError
from tests.support import events, judge_again

pytestmark = pytest.mark.usefixtures("_short_waits")
CUDA = {"device": "cuda", "follow_up": 0}
SHARED = CUDA | {"share_gpu": True}
TP2 = {"parallel": {"tp": 2}}
slow = pytest.mark.slow


def named(attempt):
    root = attempt.verdict.root_cause
    return root.kind, root.role, root.rank


def visible(manifest):
    return [node["env"]["CUDA_VISIBLE_DEVICES"] for node in manifest["nodes"]]


def part(attempt, name):
    return json.loads((attempt.folder / name / "manifest.json").read_text())


def test_a_dry_run_names_each_nodes_server_and_masks_its_secrets(bench, simulate_gpus, capsys):
    simulate_gpus(3)
    decode = {"parallel": {"dp": 2}, "nodes": 2, "env": {"MY_TOKEN": "hunter2hunter2"}}
    bench.scenario(**with_roles(decode=decode, router="vllm-router"))
    assert main(bench.command("run", "case", "--dry-run", "--device", "cuda")[1:]) == 0
    text = capsys.readouterr().out
    for words in ("prefill0: GPU 0", "decode0, node 1: GPU 2", "router:", "+ decode (dp=2"):
        assert words in text
    assert ("MY_TOKEN" in text, "hunter2" in text) == (True, False)


def test_a_lost_rank_is_refused_where_other_api_servers_may_go_on(bench):
    external = {"parallel": {"dp": 2, "load_balancing": "external"}}
    roles = with_roles(decode=external)
    for keys in (
        external | {"fault": {"kill": 1}},
        roles | {"fault": {"kill": "decode", "rank": 1}},
    ):
        with pytest.raises(ScenarioError, match="the other API servers may go on"):
            load_cases(bench.scenario(**keys))
    for fault in ({"kill": "decode"}, {"kill": "prefill", "rank": 0}):
        assert load_cases(bench.scenario(**roles, fault=fault))


def test_a_lease_holds_all_blocks_of_its_case(tmp_path, bench, monkeypatch):
    low = int(os.environ["VLLM_HARNESS_PORTS"].partition("-")[0])
    low += -low % 16
    monkeypatch.setenv("VLLM_HARNESS_PORTS", f"{low}-{low + 5 * 16 - 1}")

    def lease(blocks):
        claim = Claim(who="case", choices=["a", "b", "c"], count=1, port_blocks=blocks)
        return Lease(tmp_path, claim, dict, 0)

    with lease(4) as first, lease(1) as second:
        assert second.claim.port not in range(first.claim.port, first.claim.port + 4 * 16)
        with pytest.raises(MachineError, match="free ports"), lease(1):
            pass


@slow
def test_each_role_has_its_own_gpus_also_after_a_restart(bench, simulate_gpus):
    simulate_gpus(3)
    decode = TP2 | {"args": {"max_num_seqs": 8}}
    keys = with_roles(decode=decode, router="vllm-router", shutdown={"restart": True})
    attempt = bench.run("shows-on-its-gpu", CUDA, **keys)
    assert attempt.verdict.outcome == "passed", describe(attempt)
    run = RecordedRun(Recording(attempt.folder), built_in_rules())
    assert run.answering_flags == {"max-num-seqs": 8}
    assert visible(attempt.manifest) == visible(part(attempt, "restart")) == ["0", "1,2", ""]
    assert [(gpu.index, gpu.ranks) for gpu in attempt.verdict.gpus] == [
        (0, [0]),
        (1, [0]),
        (2, [1]),
    ]


@slow
def test_two_roles_on_one_gpu_are_the_wrong_topology(bench, simulate_gpus):
    simulate_gpus(2)
    attempt = bench.run("shows-on-gpu", CUDA, **with_roles())
    assert named(attempt)[:2] == ("wrong-topology", "decode")
    assert "rank 0 sat on GPU 0" in attempt.verdict.root_cause.message

    # NVML gives the host's pids, which a harness in a container does not know.
    file = attempt.folder / "events.jsonl"
    rows = [json.loads(row) for row in file.read_text().splitlines()]
    for process in (p for row in rows if row["kind"] == "gpu-processes" for p in row["processes"]):
        del process["pid"], process["node"]
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert "no process sat on GPU 1" in judge_again(attempt.folder).root_cause.message


@slow
def test_leaked_gpu_memory_is_that_of_the_gpus_server(bench, simulate_gpus):
    simulate_gpus(2)
    attempt = bench.run(options=CUDA, **with_roles("leak-gpu:0"))
    assert (named(attempt), attempt.verdict.other_failures) == (
        ("resource-leak", "prefill", None),
        [],
    )


@slow
def test_all_ranks_of_all_roles_share_one_gpu(bench, simulate_gpus):
    simulate_gpus(1)
    attempt = bench.run(
        "shows-on-its-gpu all-on-gpu-0", SHARED, **with_roles(decode={"replicas": 3})
    )
    assert attempt.verdict.outcome == "passed", describe(attempt)
    assert visible(attempt.manifest) == ["0"] * 4
    for words in (node["command"] for node in attempt.manifest["nodes"]):
        assert words[words.index("--gpu-memory-utilization") + 1] == "0.2"


@slow
def test_an_xid_on_a_shared_gpu_is_not_blamed_on_the_other_role(bench, simulate_gpus):
    simulate_gpus(1)
    attempt = bench.run(options=SHARED, **with_roles(decode="xid-31:0:load illegal-access:0:load"))
    assert named(attempt) == ("illegal-memory-access", "decode", 0)
    assert attempt.verdict.other_failures == []
    assert events(attempt.folder, "gpu-event")


@slow
def test_a_blocking_rerun_has_every_role_in_eager_mode(bench, simulate_gpus):
    simulate_gpus(3)
    keys = with_roles({"mode": "eager"}, faulty("kernel:1:load", tp=2) | {"mode": "graph"})
    attempt = bench.run(options={"device": "cuda"}, **keys)
    assert named(attempt) == ("illegal-memory-access", "decode", 1)
    assert attempt.verdict.kernel.launched_in == "launch_culprit"
    assert [one["mode"] for one in part(attempt, "blocking")["servers"]] == ["eager", "eager"]


@slow
def test_the_preflight_runs_on_the_server_that_failed(bench, simulate_gpus, monkeypatch):
    simulate_gpus(3)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    prefill = {"env": {"GLOO_SOCKET_IFNAME": "lo"}}
    attempt = bench.run(options=CUDA, **with_roles(prefill, faulty("uses-torch", tp=2)))
    assert visible(part(attempt, "preflight")) == ["1,2"]
    assert "GLOO_SOCKET_IFNAME=nowhere0 does not fit" in attempt.verdict.root_cause.message


def test_a_failed_gpu_is_set_aside_with_the_host_of_its_server(tmp_path):
    gpus = [{"uuid": uuid, "index": 0} for uuid in "abcd"]
    servers = [{"gpus": ["a"], "nodes": [0]}, {"gpus": ["b", "c", "d"], "nodes": [1]}]
    manifest = {"format": 1, "gpus": gpus, "servers": servers}
    manifest["nodes"] = [{"host": "n1"}, {"host": "n2"}]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    event = {"time": 0, "kind": "gpu-event", "gpu": "b", "xid": 79}
    (tmp_path / "events.jsonl").write_text(json.dumps(event) + "\n")
    set_aside_failed_gpus(tmp_path, quarantine := Quarantine())
    assert {uuid: gpu.host for uuid, gpu in quarantine.gpus.items()} == {"b": "n2"}


def test_containers_reach_each_other_and_a_router_from_another_folder(bench, docker_client):
    router = own_router(bench.folder)
    (bench.folder / "tools").mkdir()
    router[0] = str((bench.folder / "scenarios/proxy.py").rename(bench.folder / "tools/proxy.py"))
    keys = with_roles(TP2, router=router, fault={"kill": "decode", "restart": True})
    keys["args"] = {"kv-transfer-config": {"kv_connector_extra_config": {"kv_lease_duration": 1}}}
    attempt = bench.run(options={"runtime": "docker"}, **keys)
    assert attempt.verdict.outcome == "passed", describe(attempt)
    assert attempt.verdict.transfers[0].transferred > 0
