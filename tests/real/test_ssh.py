"""Real vLLM on two hosts with real sshd, which share this machine's caches as over NFS."""

import json
import subprocess

import pytest

from fixtures.simulated_gpus import simulate
from fixtures.ssh import HOSTS, private_hosts
from harness.core.cache import cache_folder
from harness.core.compat.versions import NEWEST_CHECKED
from harness.scenario.settings import Settings
from harness.targets.resolve import Resolver
from tests.support import ALL_PASSED, COMMAND, REPOSITORY, wait_until

CPU = ("community-cpu:0.19.1", "cpu")
TWO_ENGINES = {"model": "tiny-moe", "parallel": {"dp": 2}, "nodes": 2, "mode": "eager"}


@pytest.fixture(scope="module")
def hosts():
    with private_hosts(REPOSITORY / "fixtures") as hosts:
        yield hosts
        wait_until(lambda: hosts.left() == [])


@pytest.fixture
def start(hosts, tmp_path, monkeypatch, request):
    def start(vllm, device, env=None, **keys):
        Resolver(Settings(vllm=vllm, runtime="local"), device).resolve()  # the hosts reach no index
        env = {"VLLM_HARNESS_CACHE": cache_folder(), **(env or {})}
        (tmp_path / "pyproject.toml").write_text(hosts.table(**{"ssh-env": env}))
        (tmp_path / "case.yaml").write_text(json.dumps(TWO_ENGINES | keys))
        options = ("--runtime", "ssh", "--vllm", vllm, "--device", device, "--json")
        harness = subprocess.Popen([COMMAND, "run", "case.yaml", *options], stdout=subprocess.PIPE)
        request.addfinalizer(harness.kill)
        return harness

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", hosts.variables["PATH"])
    yield start
    for host in HOSTS:
        hosts.link(host, "up")
        hosts.export(host)


def ending(harness, tmp_path):
    (attempt,) = json.loads(harness.communicate()[0])["attempts"]
    folder = next(tmp_path.glob(f"results/*/{attempt['folder']}"))
    return attempt["verdict"], json.loads((folder / "manifest.json").read_text()), folder


@pytest.mark.real_vllm
def test_two_engines_pass_on_two_hosts(start, tmp_path):
    verdict, manifest, folder = ending(start(*CPU), tmp_path)
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    assert [node["env"]["VLLM_HOST_IP"] for node in manifest["nodes"]] == list(HOSTS.values())
    for rank in (0, 1):
        assert f"world_size=2 rank={rank} " in (folder / f"ranks/rank{rank}.log").read_text()


@pytest.mark.real_vllm
def test_a_cut_link_is_an_error_and_leaves_nothing_running(hosts, start, tmp_path):
    harness = start(*CPU, load={"pattern": "soak", "duration": 600, "output_tokens": 8})

    def is_under_load():
        assert harness.poll() is None
        return any('"load"' in file.read_text() for file in tmp_path.glob("*/*/*/events.jsonl"))

    wait_until(is_under_load, 600)
    hosts.link("h2", "down")
    verdict, _, _ = ending(harness, tmp_path)
    assert verdict["outcome"] == "error"
    assert "the SSH connection to h2 was lost" in verdict["root_cause"]["message"]
    wait_until(lambda: hosts.left() == [])


@pytest.mark.cuda_build
def test_the_cuda_build_passes_with_a_gpu_on_each_host(hosts, start, tmp_path):
    (folder := hosts.folder / "driver").mkdir()
    hosts.simulate_gpus(driver := simulate(folder))
    for_vllm = {name: value for name, value in driver.items() if name.startswith("VLLM_")}
    harness = start(NEWEST_CHECKED, "cuda", for_vllm, parallel={"dp": 2, "ep": True})
    verdict, manifest, _ = ending(harness, tmp_path)
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    assert [gpu["index"] for gpu in manifest["gpus"]] == [0, 2]
    assert manifest["driver_cuda"] == "13.0"  # from NVML, through a supervisor
