"""vLLM's own CUDA wheel on simulated GPUs. Each test takes minutes, and needs --cuda-build."""

import json
import os
import shutil
import subprocess
import venv
from dataclasses import replace
from difflib import unified_diff
from pathlib import Path

import pytest

from fixtures.catalogue_models import write_model
from fixtures.simulated_gpus import simulate
from harness.backends.host import gpus
from harness.core.compat import options as all2all
from harness.core.compat.transfer import KV_ROLES
from harness.core.compat.versions import NEWEST_CHECKED
from harness.core.errors import CannotRunHere
from harness.core.gpus import Gpu
from harness.core.plan import Allocation
from harness.run import requirements
from harness.run.accuracy import TaskChecker
from harness.run.evidence.instruments import DRIVERS, instrumented
from harness.run.planner import make_plan
from harness.run.roles import plan_roles
from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.scenario.inheritance import bundled_folder
from harness.scenario.project import find_project
from harness.scenario.settings import load_settings
from harness.targets import hub
from harness.targets.resolve import Resolver
from tests.support import ALL_PASSED, COMMAND, REPOSITORY

pytestmark = pytest.mark.cuda_build

# The older one logs its KV cache before the capture, has the old model runner for an MoE, and is
# the release of the logs from a real GPU in fixtures/recordings.
RELEASES = {"newest": NEWEST_CHECKED, "older": "0.26.0"}
SIMULATED = "device: simulated GPUs"
ONE_RANK = "self.tensor_parallel_size = 1"
# Ray listens on every interface, and asks the clouds' metadata addresses where it runs.
WITHOUT_A_NETWORK = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
GRAPHS = {"eager": "NONE", "graph": "FULL_AND_PIECEWISE", "piecewise": "PIECEWISE", "full": "FULL"}


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("driver"))


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture
def run(driver, tmp_path):
    def run(release, case, *options, tiny=True):
        """`case` is the name of one in the catalogue, or the keys of a scenario."""
        if isinstance(case, dict):
            (tmp_path / "case.yaml").write_text(json.dumps(case))
            case = tmp_path / "case.yaml"
        options += ("--vllm", release, "--runtime", "local", *(["--tiny"] if tiny else []))
        command = [COMMAND, "run", case, "--json", "--results", tmp_path / "results", *options]
        if "ray" in options:
            packages_of(release, "ray")
            command = [*WITHOUT_A_NETWORK, *command]
        done = subprocess.run(
            command, stdout=subprocess.PIPE, env=os.environ | driver, cwd=REPOSITORY
        )
        (attempt,) = json.loads(done.stdout)["attempts"]
        assert any(note.startswith(SIMULATED) for note in attempt["verdict"]["stand_ins"])
        return attempt["verdict"]

    return run


def test_every_planned_command_resolves_to_what_its_scenario_asks_for(
    release, driver, tmp_path, monkeypatch
):
    huge = [Gpu(n, f"GPU-{n}", "huge", 192 << 30, "580", "10.0") for n in range(8)]
    monkeypatch.setattr(gpus, "visible_gpus", lambda: huge)
    monkeypatch.setattr(gpus, "driver_cuda", lambda: 13000)
    monkeypatch.setattr(hub, "download", lambda model, *_, **__: write_model(model.name, tmp_path))
    # DeepEP cannot be built here, and the configuration does not import it.
    monkeypatch.setattr(requirements, "require_packages", lambda *_: None)
    monkeypatch.setattr(TaskChecker, "require_usable", lambda *_: None)  # it fetches a data set
    added = ["nixl", "ray", "vllm-router"]
    options = {"vllm": release, "device": "cuda", "runtime": "local", "additions": added}
    settings = load_settings(find_project(REPOSITORY), options | {"results": tmp_path})
    session, nodes, asked, skipped = Session(settings), {}, {}, set()
    for file in sorted(bundled_folder().rglob("[!_]*.yaml")):
        for case in load_cases(file):
            try:
                prepared = session.prepare(case)
            except CannotRunHere:
                skipped.add(case.id)
                continue
            for node, wanted in planned_nodes(prepared, huge):
                key = json.dumps([node | {"name": None}, wanted])  # many differ only in load
                asked[nodes.setdefault(key, node)["name"]] = wanted
    assert skipped == {
        *("all2all[naive]", "all2all[pplx]"),  # which these releases no longer have
        *("tp2_image_shape_16661", "tp2_vision_startup_17250[eager]"),  # only for older ones
    }
    (tmp_path / "nodes.json").write_text(json.dumps([*nodes.values()]))
    files = [tmp_path / "nodes.json", tmp_path / "resolved.jsonl"]
    env = os.environ | driver | {"HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    with (tmp_path / "vllm.log").open("w") as log:
        command = [prepared.target.python, REPOSITORY / "fixtures/resolve_commands.py", *files]
        subprocess.run(command, env=env, stdout=log, stderr=log, check=True)
    resolved = {row.pop("name"): row for row in map(json.loads, files[1].read_text().splitlines())}
    assert {name: row["refused"] for name, row in resolved.items() if "refused" in row} == {}
    assert {name: {k: row[k] for k in asked[name]} for name, row in resolved.items()} == asked
    assert "Unknown vLLM environment variable" not in (tmp_path / "vllm.log").read_text()


def planned_nodes(prepared, visible):
    """Each node as the case would launch it, with what vLLM has to make of that."""
    case, model = prepared.case, prepared.model
    allocation = Allocation("cuda", visible[: case.scenario.ranks], [], [19001, 19002, 19003], "m")
    can_share = case.id.startswith(("dp2_ep", "tp2[", "prefill_decode[decode_tp2"))
    shared = replace(allocation, gpus=visible[:1], node_per_rank=True)
    planner = plan_roles if case.scenario.roles else make_plan
    for layout in (allocation, shared) if can_share else (allocation,):
        plan = planner(case, prepared.target, model, layout, {})
        plan = instrumented(plan, case.scenario.parallel.topology, False)
        servers = zip(case.scenario.replicas, plan.services, strict=False)  # without a router
        nodes = [(replica, node) for replica, service in servers for node in service.nodes]
        for index, ((role, _, scenario), node) in enumerate(nodes):
            if not node.command:  # it only has Ray's actors
                continue
            topology = scenario.parallel.topology
            wanted = {"tp": topology.tp, "pp": topology.pp, "ep": topology.ep, "device": "cuda"}
            wanted["dcp"] = scenario.topology_with(has_stand_in=False).dcp
            is_piecewise = scenario.pooling_api and plan.mode == "graph"
            wanted["graphs"] = GRAPHS["piecewise" if is_piecewise else plan.mode]
            wanted["load_balancing"] = scenario.parallel.load_balancing
            if role:
                wanted["connector"] = ["NixlConnector", KV_ROLES[role], "cuda"]
            wanted["dp_backend"] = scenario.flags.get("data-parallel-backend", "mp")
            if executor := scenario.flags.get("distributed-executor-backend"):
                wanted["executor"] = executor
            elif topology.ranks_per_engine > 1:
                wanted["executor"] = "mp"
            if backend := all2all.backend_in(scenario.flags, scenario.env):
                wanted["all2all"] = backend
            # Offline, the DP engines of a dense model are launched as separate ones.
            wanted["dp"] = topology.dp if "flags" not in node.arguments or model.has_experts else 1
            name = f"{case.id}, node {index}{', on one GPU' if layout is shared else ''}"
            for engine, env in enumerate(node.arguments.get("envs", [{}])):
                launch = {"command": node.command, "env": node.env | env, "model": model.folder}
                own = f"{name}, engine {engine}" if engine else name
                yield {"name": own, **launch, **node.arguments}, wanted


@pytest.mark.parametrize(
    "case",
    [
        *("dp2_ep[eager]", "dp2_ep[graph]", "dp2_ep[control-eager]"),
        *(f"topologies[tp2-{mode}]" for mode in GRAPHS),
        *("two_nodes[tp2-eager]", "two_nodes[dp2-graph]", "offline[dp2]"),
    ],
)
def test_a_healthy_case_passes(run, release, case):
    verdict = run(release, case)
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED), verdict["root_cause"]


def test_an_encoder_passes_with_graphs_and_no_kv_cache(run):
    keys = {"model": {"name": "intfloat/e5-small-v2", "weights": "dummy", "layers": 1}}
    keys |= {"parallel": {"dp": 2}, "load": {"api": "embeddings"}, "outputs": True}
    verdict = run(NEWEST_CHECKED, keys | {"args": {"max-num-seqs": 8}}, tiny=False)
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED), verdict["root_cause"]


def test_a_search_keeps_a_healthy_server(driver, tmp_path):
    """Any problem that a check saw in a server that is still up would end its loads."""
    words = ["dp2_ep[graph]", "--bad", NEWEST_CHECKED, "--min-rate=0.9", "--jobs=1", "--tiny"]
    command = [COMMAND, "bisect", *words, "--runtime=local", "--json", "--results", tmp_path]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | driver, cwd=REPOSITORY)
    found = json.loads(done.stdout)
    assert (found["outcome"], found["launches"]) == ("not-reproduced", 2)
    assert found["runs"] > 2


def test_a_server_without_graphs_fails(run, release):
    verdict = run(release, {"model": "tiny-dense", "args": {"optimization-level": 0}})
    assert failure(verdict) == ("failed", "wrong-topology")
    assert "captured no CUDA graphs" in verdict["root_cause"]["message"]


def test_a_server_of_the_wrong_size_fails(run, release, tmp_path):
    line = "        device_config = DeviceConfig("
    patch = changed(release, "engine/arg_utils.py", line, f"        {ONE_RANK}\n{line}", tmp_path)
    verdict = run(release, "tp2[eager]", "--patch", patch)
    assert failure(verdict) == ("failed", "wrong-topology")
    assert "needs tensor_parallel_size=2, but vLLM ran with 1" in verdict["root_cause"]["message"]


@pytest.mark.parametrize("case", ["dcp[eager]", "dcp[graph]", "offloading[dp2]"])
def test_dcp_and_offloading_pass_on_the_newest(run, case):
    verdict = run(NEWEST_CHECKED, case)
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED), verdict["root_cause"]


def test_a_server_that_ignores_dcp_fails(run, tmp_path):
    line, ignored = "        device_config = DeviceConfig(", "self.decode_context_parallel_size = 1"
    changes = line, f"        {ignored}\n{line}"
    patch = changed(NEWEST_CHECKED, "engine/arg_utils.py", *changes, tmp_path)
    verdict = run(NEWEST_CHECKED, "dcp[eager]", "--patch", patch)
    assert failure(verdict) == ("failed", "wrong-topology")
    assert "needs dcp=2, but vLLM ran with 1" in verdict["root_cause"]["message"]


def test_a_back_end_that_vllm_replaces_fails(run):
    """Without FlashInfer it only warns, and takes another."""
    keys = {"model": "tiny-moe", "parallel": {"dp": 2, "ep": True}, "mode": "eager"}
    verdict = run(
        NEWEST_CHECKED, keys | {"args": {"all2all-backend": "flashinfer_nvlink_one_sided"}}
    )
    assert failure(verdict) == ("failed", "wrong-topology")
    assert "but vLLM used AgRsAll2AllManager" in verdict["root_cause"]["message"]


def test_a_newer_vllm_with_other_words_is_unproven_and_not_blamed(driver, tmp_path):
    newer = renumbered(NEWEST_CHECKED, "99.0.0.dev1", tmp_path / "newer")
    words = ("Graph capturing finished", "Captured the graphs")
    patch = changed(NEWEST_CHECKED, "v1/worker/gpu/model_runner.py", *words, tmp_path)
    versions = f"{NEWEST_CHECKED},python:{newer}"
    command = [COMMAND, "bisect", "tp1[graph]", "--versions", versions, "--any-failure", "--tiny"]
    command += ["--patch", patch, "--runtime", "local", "--results", tmp_path, "--json"]
    found = json.loads(
        subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | driver).stdout
    )
    assert (found["outcome"], found["first_bad"]) == ("bad-end-untestable", None)
    assert "graph mode is unproven" in found["evidence"][-1]["untestable"]


@pytest.mark.parametrize("case", ["executors[tp2-ray]", "dp-ray"])
def test_ray_finds_its_node(run, release, case):
    """Before it kept its SIGTERM handler, vLLM's stop under Ray's DP back end was unclean."""
    of_dp = {"model": "tiny-moe", "parallel": {"dp": 2}, "mode": "eager"}
    of_dp["args"] = {"data-parallel-backend": "ray"}
    verdict = run(release, of_dp if case == "dp-ray" else case, "--with", "ray")
    excused = {"shutdown": "passed"} if (case, release) == ("dp-ray", RELEASES["older"]) else {}
    assert verdict["checks"] | excused == ALL_PASSED, verdict["root_cause"]


@pytest.mark.parametrize("case", ["ray_nodes[tp2]", "ray_nodes[pp2]", "ray_nodes[dp2]"])
def test_a_private_ray_cluster_of_two_nodes_passes(run, tmp_path, case):
    verdict = run(NEWEST_CHECKED, case, "--with", "ray")
    assert verdict["checks"] == ALL_PASSED, verdict["root_cause"]
    for rank in (0, 1):
        (log,) = tmp_path.glob(f"results/*/*/ranks/rank{rank}.log")
        assert f" rank={rank} " in log.read_text()


def test_a_rank_that_hangs_holds_its_peer_in_a_collective(run):
    keys = {
        "model": "tiny-dense",
        "parallel": {"tp": 2},
        "mode": "eager",
        "timeouts": {"stall": 20},
    }
    env = {"PYTHONPATH": str(DRIVERS / "plant"), "PLANTED_FAULT": "hang"}
    keys["env"] = env | {"PLANTED_DEVICE": "cuda", "PLANTED_PROMPT_TOKENS": "77"}
    keys["args"] = {"worker-cls": "planted_worker.Worker"}
    verdict = run(NEWEST_CHECKED, keys | {"load": {"requests": 1, "prompt_tokens": 77}})
    assert (failure(verdict), verdict["root_cause"]["rank"]) == (("failed", "hang"), 1)
    assert verdict["hang"]["groups"][1]["doing"] == "waiting for peers"


@pytest.mark.parametrize(("context", "kind"), [(None, None), (163_840, "kv-cache-too-small")])
def test_dp2_ep_fits_two_24_gb_gpus_only_with_its_shorter_context(run, tmp_path, context, kind):
    """With the real model's sizes, by torch's own allocator and vLLM's own profiling."""
    folder = write_model("deepseek-ai/DeepSeek-V2-Lite", tmp_path)
    keys = {"extends": "dp2_ep", "model": {"name": str(folder), "weights": "dummy"}}
    keys |= {"mode": "eager", "variants": None, "load": {"requests": 2, "output_tokens": 4}}
    keys |= {"args": {"max-model-len": context}} if context else {}
    verdict = run(NEWEST_CHECKED, keys, tiny=False)
    assert failure(verdict) == ("failed" if kind else "passed", kind)


def failure(verdict):
    return verdict["outcome"], (verdict["root_cause"] or {}).get("kind")


def packages_of(release, *added):
    """Its site-packages, installed if need be."""
    options = {"vllm": release, "device": "cuda", "runtime": "local", "additions": [*added]}
    target, _ = Resolver(load_settings(find_project(REPOSITORY), options), "cuda").resolve()
    return next(Path(target.python).parents[1].glob("lib/*/site-packages"))


def changed(release, file, old, new, folder):
    """A patch that replaces a text in one of the release's files."""
    before = (packages_of(release) / "vllm" / file).read_text()
    assert old in before
    sides = (text.splitlines(keepends=True) for text in (before, before.replace(old, new)))
    patch = folder / "change.patch"
    patch.write_text("".join(unified_diff(*sides, f"a/vllm/{file}", f"b/vllm/{file}")))
    return patch


def renumbered(release, version, folder):
    """An environment with the release's code, which calls itself another version."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "release.pth").write_text(f"import site; site.addsitedir('{packages_of(release)}')")
    (packages / f"vllm-{version}.dist-info").mkdir()
    (packages / f"vllm-{version}.dist-info/METADATA").write_text(
        f"Name: vllm\nVersion: {version}\n"
    )
    script = "from vllm.entrypoints.cli.main import main\nif __name__ == '__main__': main()\n"
    (folder / "bin/vllm").write_text(f"#!{folder}/bin/python\n{script}")
    (folder / "bin/vllm").chmod(0o755)
    return folder


def test_a_leak_on_the_gpu_of_rank_1_is_named_on_the_newest(run, tmp_path):
    shutil.copy(REPOSITORY / "fixtures/planted_gpu.py", tmp_path)
    case = {"model": "tiny-dense", "parallel": {"tp": 2}, "mode": "eager"}
    # By default the KV cache leaves so little that the leak soon fills the GPU.
    case["args"] = {"worker-cls": "planted_gpu.Worker", "gpu-memory-utilization": 0.5}
    case["env"] = {"PYTHONPATH": str(tmp_path)}
    case["load"] = [
        {"pattern": "soak", "duration": "45s", "limits": {"memory_growth": "200MB"}},
        {"pattern": "disconnect", "output_tokens": 64},
    ]
    verdict = run(NEWEST_CHECKED, case | {"timeouts": {"stall": "3m"}}, tiny=False)
    cause = verdict["root_cause"]
    assert (verdict["checks"], verdict["other_failures"]) == (ALL_PASSED | {"load": "failed"}, [])
    assert (cause["kind"], cause["ranks"]) == ("resource-leak", [1])
    assert not any("KV blocks" in note for note in verdict["evidence_notes"])
    assert cause["message"].startswith("GPU memory keeps growing; GPU ")


def test_sleep_frees_each_gpu_and_a_pause_rejects_new_requests(run):
    busy = {"requests": 4, "prompt_tokens": 8, "output_tokens": 48}
    deep = [{"sleep": 2}, {"wake_up": "weights"}, "reload_weights", "wake_up"]
    case = {"model": "distilbert/distilgpt2", "parallel": {"tp": 2}, "mode": "eager"}
    case["outputs"] = {"tokens": 2, "under_load": "off", "prompts": ["Hello"]}
    case["load"] = [
        busy | {"before": ["sleep", "wake_up"], "during": ["pause", "resume"]},
        busy | {"during": deep},
    ]
    verdict = run(NEWEST_CHECKED, case | {"timeouts": {"stall": "3m"}}, tiny=False)
    assert verdict["checks"] == ALL_PASSED
    assert [step["freed"] > 20e9 for step in verdict["steps"] if step["freed"]] == [True, True]
