"""What is launched, on which devices, and what is skipped."""

from pathlib import Path

import pytest

from fixtures.bundles import make_environment
from harness.backends.docker.containers import host_config
from harness.core.compat.flags import render_flags
from harness.core.compat.versions import Feature, cpu_threads_binding, has, in_range
from harness.core.errors import CannotRunHere
from harness.core.gpus import Gpu
from harness.core.plan import Allocation, Host
from harness.core.target import Target
from harness.run.planner import make_plan
from harness.run.requirements import require_features
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.targets.models import ReadyModel

CUDA = {"device": "cuda"}


def plan(version="0.26.0", gpus=(2, 5), image=None, shared=False, hosts=(), **keys):
    case = Case("c", Path("c.yaml"), Scenario(model="a/b", **keys))
    target = Target("t", version, "python", "vllm", {}, image_id=image)
    cards = [Gpu(index, f"GPU-{index}", "H", 1, "1", "9.0") for index in gpus]
    allocation = Allocation(
        "cuda", cards, [0], [1, 2, 3], "name", node_per_rank=shared, hosts=hosts
    )
    return make_plan(case, target, ReadyModel("a/b", "/m", False), allocation, {})


def command(node):
    return " ".join(node.command)


def test_report_a():
    (node,) = plan(parallel={"dp": 2, "ep": True}, args={"max_num_seqs": 512}).nodes
    assert command(node) == (
        "vllm serve /m --served-model-name name --seed 0 --data-parallel-size 2 "
        "--enable-expert-parallel --shutdown-timeout 45 --max-num-seqs 512 "
        "--host 127.0.0.1 --port 1"
    )
    assert node.env["CUDA_VISIBLE_DEVICES"] == "2,5"


@pytest.mark.parametrize(
    ("version", "has_timeout", "grace"),
    [("0.17.1", False, None), ("0.18.0", True, None), ("0.24.0+cu129", True, "30")],
)
def test_vllm_gets_time_to_stop_where_it_can_take_it(version, has_timeout, grace):
    (node,) = plan(version).nodes
    assert ("--shutdown-timeout" in node.command) == has_timeout
    assert node.env.get("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS") == grace


@pytest.mark.parametrize(
    ("version", "args", "name"),
    [
        ("0.19.1", {}, "SIGINT"),
        ("0.19.1", {"api-server-count": 1}, "SIGTERM"),
        ("0.17.1", {}, "SIGTERM"),
        ("0.22.0", {}, "SIGTERM"),
    ],
)
def test_the_stop_signal_is_one_after_which_the_timeout_counts(version, args, name):
    planned = plan(version, parallel={"dp": 2}, args=args)
    assert planned.services[0].stop_signal.name == name
    assert bool(planned.overrides) == (name == "SIGINT")


ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
RAY_ON_LOOPBACK = ON_LOOPBACK | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": ""}
RAY = {"parallel": {"tp": 2}, "args": {"distributed-executor-backend": "ray"}}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ON_LOOPBACK),
        (RAY, RAY_ON_LOOPBACK),
        ({"parallel": {"dp": 2}, "args": {"data-parallel-backend": "ray"}}, RAY_ON_LOOPBACK),
        ({"script": "own.py"}, RAY_ON_LOOPBACK),
        (
            RAY | {"env": {"VLLM_HOST_IP": "192.0.2.1"}},
            ON_LOOPBACK | {"VLLM_HOST_IP": "192.0.2.1", "RAY_ADDRESS": ""},
        ),
        (RAY | {"env": {"RAY_ADDRESS": "192.0.2.1:6379"}}, {"RAY_ADDRESS": "192.0.2.1:6379"}),
    ],
)
def test_rays_node_has_the_address_that_vllm_asks_for(keys, expected):
    (node,) = plan(**keys).nodes
    assert {name: node.env[name] for name in RAY_ON_LOOPBACK if name in node.env} == expected


def test_a_container_asks_for_gpus_by_uuid_and_numbers_them_from_0():
    (node,) = plan(image="sha256:1", parallel={"tp": 2}).nodes
    (request,) = host_config(node.needs)["device_requests"]
    assert (request["DeviceIDs"], request["Capabilities"]) == (["GPU-2", "GPU-5"], [["gpu"]])
    assert node.env["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_sharing_a_gpu_between_dp_ranks():
    args = {"gpu-memory-utilization": 0.9, "api-server-count": 1}
    shared = plan(gpus=[3], shared=True, parallel={"dp": 2}, args=args)
    head, other = shared.nodes
    for node in shared.nodes:
        assert "--data-parallel-size-local 1 --data-parallel-address 127.0.0.1" in command(node)
        assert "--gpu-memory-utilization 0.4 " in command(node)
        assert node.env["CUDA_VISIBLE_DEVICES"] == "3"
    assert {"--headless", "--data-parallel-start-rank"} <= set(other.command) - set(head.command)
    assert "--api-server-count" not in other.command
    assert head.env["NCCL_HOSTID"] != other.env["NCCL_HOSTID"]
    assert (
        "gpu-memory-utilization=0.4 in place of 0.9 for one node for each rank" in shared.overrides
    )


def test_sharing_a_gpu_between_tp_ranks():
    nodes = plan(gpus=[0], shared=True, parallel={"tp": 2}).nodes
    for rank, node in enumerate(nodes):
        assert f"--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1" in command(node)
        assert "--disable-custom-all-reduce" in node.command


@pytest.mark.parametrize(
    ("parallel", "shown", "absent"),
    [
        (
            {"dp": 4},
            "--headless --data-parallel-size-local 2 --data-parallel-address 10.0.0.1 "
            "--data-parallel-rpc-port 2 --data-parallel-start-rank 2",
            "--nnodes",
        ),
        ({"dp": 2, "tp": 2}, "--data-parallel-start-rank 1", "--nnodes"),
        (
            {"tp": 2, "pp": 2},
            "--headless --nnodes 2 --node-rank 1 --master-addr 10.0.0.1 --master-port 3",
            "--disable-custom-all-reduce",
        ),
    ],
)
def test_two_machines_find_the_head_by_its_address(parallel, shown, absent):
    hosts = tuple(Host(f"n{n}", f"10.0.0.{n}", f"eth{n}", [0], "6", "x", str(n)) for n in (1, 2))
    planned = plan(gpus=(0, 1, 2, 3), hosts=hosts, nodes=2, parallel=parallel)
    head, other = planned.nodes
    assert command(head).endswith("--host 127.0.0.1 --port 1")
    assert command(other).endswith(shown)
    assert absent not in other.command
    names = ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES")
    assert [other.env[name] for name in names] == ["10.0.0.2", "eth2", "=eth2", "2,3"]
    assert not {"NCCL_HOSTID", "NCCL_IB_DISABLE"} & set(other.env)
    assert (head.needs.host, other.needs.host, planned.stand_ins) == ("n1", "n2", [])


@pytest.mark.slow
def test_two_nodes_on_this_host_split_its_gpus_and_say_so(bench, simulate_gpus):
    simulate_gpus(4)
    attempt = bench.run(options=CUDA, nodes=2, parallel={"tp": 4})
    envs = [node["env"] for node in attempt.manifest["nodes"]]
    assert [env["CUDA_VISIBLE_DEVICES"] for env in envs] == ["0,1", "2,3"]
    assert (attempt.verdict.outcome, attempt.verdict.stand_ins[0]) == (
        "passed",
        "nodes: 2 on one machine",
    )


def test_only_an_engine_across_nodes_needs_nnodes():
    require_features(
        "0.10.0", Scenario(model="m", nodes=2, parallel={"dp": 2, "tp": 2}), "eager", False
    )
    with pytest.raises(CannotRunHere, match="lacks --nnodes"):
        require_features("0.10.0", Scenario(model="m", nodes=2, parallel={"tp": 2}), "eager", False)


def test_flags_of_every_type():
    flags = {"a": True, "b": False, "no-c": False, "d": ["x y", 2], "e": {"k": None}, "f.g": True}
    assert render_flags(flags) == [
        *("--a", "--no-b", "--c", "--d", "x y", "2", "--e", '{"k": null}', "--f.g", "true")
    ]


@pytest.mark.parametrize(
    ("version", "expected"),
    [("0.17.1.post2", False), ("0.18.0rc1.dev3+gabc", False), ("0.1.dev18496+g1", True)],
)
def test_versions_between_releases(version, expected):
    assert has(version, Feature.SHUTDOWN_TIMEOUT) is expected


def test_a_range_can_name_a_post_release():
    ranges = ("==0.6.3", "==0.6.3.post1", ">=0.6.3.post1", ">=0.6.3.post2")
    assert [in_range("0.6.3.post1+cpu", one) for one in ranges] == [True, True, True, False]


def test_cpu_threads_by_version():
    bindings = [cpu_threads_binding(v, [4, 5], 2) for v in ("0.9.1", "0.19.1+cpu", "0.20.0+cpu")]
    assert bindings == ["all|all", "nobind", "4|5"]


def test_a_vllm_that_lacks_the_topology_is_a_skip():
    with pytest.raises(CannotRunHere, match="lacks --data-parallel-size"):
        require_features("0.7.3", Scenario(model="m", parallel={"dp": 2}), "eager", False)


@pytest.mark.parametrize(
    ("gpus", "options", "keys", "reason"),
    [
        (0, {}, {"mode": "graph"}, "needs CUDA graphs"),
        (1, CUDA, {}, "needs 2 GPUs, and this machine shows 1"),
        (1, CUDA | {"share_gpu": True}, {"nodes": 2, "parallel": {"dp": 4}}, "cannot share a GPU"),
        (2, CUDA | {"tiny": True}, {"model": "a/b"}, "needs a stand_in"),
    ],
)
def test_a_skip_gives_its_reason_and_fetches_nothing(
    bench, simulate_gpus, gpus, options, keys, reason
):
    simulate_gpus(gpus)
    verdict = bench.run(options=options | {"vllm": "image:127.0.0.1:1/none"}, **keys).verdict
    assert verdict.outcome == "skipped"
    assert reason in verdict.reason


def test_cuda_without_a_working_gpu_is_an_error(bench, simulate_gpus):
    simulate_gpus(0)
    verdict = bench.run(options=CUDA).verdict
    assert verdict.outcome == "error"
    assert "no working GPU" in verdict.root_cause.message


def test_a_cpu_build_on_a_gpu_is_an_error_before_the_launch(bench, simulate_gpus):
    simulate_gpus(2)
    build = make_environment(bench.folder / "cpu", "0.32.0+cpu")
    verdict = bench.run(options=CUDA | {"vllm": f"python:{build}"}).verdict
    assert (verdict.outcome, verdict.checks["startup"]) == ("error", "not-run")


@pytest.mark.slow
def test_busy_and_hidden_gpus_are_left_alone(bench, simulate_gpus, monkeypatch):
    simulate_gpus(4).memory_file.write_text(str(40 << 30))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-3,0,2")
    attempt = bench.run(options=CUDA)
    assert (attempt.verdict.outcome, attempt.verdict.stand_ins) == (
        "passed",
        ["model: tiny-moe with dummy weights"],
    )
    assert attempt.manifest["nodes"][0]["env"]["CUDA_VISIBLE_DEVICES"] == "2,3"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert "hold 40960 MiB of GPU 0" in bench.run(options=CUDA).verdict.root_cause.message


def test_the_stand_in_fits_the_load_and_says_what_it_changed(bench):
    attempt = bench.run(
        model="big/model",
        stand_in="tiny-dense",
        parallel={"tp": 3},
        args={"quantization": "awq"},
        load={"requests": 1, "prompt_tokens": 5000},
    )
    config = Path(attempt.manifest["model"]["folder"], "config.json").read_text()
    assert '"max_position_embeddings": 8192' in config
    assert '"num_attention_heads": 12' in config
    assert "model: tiny-dense, not big/model" in attempt.verdict.stand_ins
    assert attempt.manifest["overrides"] == ["quantization=awq dropped for the stand-in model"]


@pytest.mark.slow
@pytest.mark.parametrize(("is_shared", "files"), [(False, 0), (True, 1)])
def test_compile_caches_are_private_unless_shared(bench, is_shared, files):
    _, second = (bench.run("write-caches", {"share_compile_cache": is_shared}) for _ in range(2))
    assert f"the cache holds {files} files" in (second.folder / "combined.log").read_text()
