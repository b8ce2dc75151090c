"""Real vLLM on the CPU. Each test takes a minute or two, so they run only with --real-vllm."""

import json
import shutil

import pytest

from tests.support import ALL_PASSED, COMMAND, REPOSITORY, events, execute

pytestmark = pytest.mark.real_vllm

CONTROL = "dp2_ep[control-eager]"
# As a project's cpu-fallback, the build is pinned by hash and its dependencies by version.
PINNED_0_32_0 = f"""
[tool.vllm-harness.cpu-fallback]
vllm = "community-cpu:0.32.0"
sha256 = [
    "ad44bdad85566b1532aa95066d6c92a5f6715867efe7df9cf2178f182af814c6",
    "a7f68369d80b3e2fb609f032fd53481fd706f82b4986f62aab6b102c88c975b7",
]
constraints = "{REPOSITORY}/ci/constraints/community-cpu-0.32.0.txt"
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)

    def run(scenario, *options, version="0.19.1"):
        options += ("--vllm", f"community-cpu:{version}", "--device", "cpu")
        done = execute(COMMAND, "run", scenario, "--json", "--results", tmp_path, *options)
        print(done.stderr)
        (attempt,) = json.loads(done.stdout)["attempts"]
        return attempt["verdict"], next(tmp_path.glob(f"*/{attempt['folder']}"))

    return run


def test_the_control_passes_as_two_nodes_in_two_containers(run, docker_client):
    verdict, folder = run(CONTROL, "--runtime", "docker", "--share-gpu")
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    assert [event["node"] for event in events(folder, "spawned")] in ([0, 1], [1, 0])
    for rank in (0, 1):
        assert f"world_size=2 rank={rank} " in (folder / f"ranks/rank{rank}.log").read_text()


@pytest.mark.parametrize("api_servers", [1, None])
def test_0_32_0_fails_the_control_on_its_first_request(run, tmp_path, monkeypatch, api_servers):
    scenario = (REPOSITORY / "scenarios/dp2_ep.yaml").read_text()
    if api_servers:
        scenario = scenario.replace("args: {", f"args: {{api-server-count: {api_servers}, ")
    (tmp_path / "scenarios").mkdir()
    (tmp_path / "scenarios/dp2_ep.yaml").write_text(scenario)
    (tmp_path / "pyproject.toml").write_text(PINNED_0_32_0)
    monkeypatch.chdir(tmp_path)
    verdict, folder = run(CONTROL, version="0.32.0")
    cause = verdict["root_cause"]
    assert (verdict["outcome"], verdict["expected"]) == ("failed", False)
    assert (cause["message"], cause["function"]) == ("NotImplementedError", "all_gatherv")
    assert (cause["ranks"], cause["phase"]) == ([0, 1], "serving")
    assert len(list(folder.glob("ranks/api-server*.log"))) == (api_servers or 2)


@pytest.mark.parametrize(
    ("fault", "kind", "rank", "check"),
    [
        ("illegal-access", "illegal-memory-access", 1, "illegal_memory_access"),
        ("segfault", "native-crash", 1, "load"),
        ("hang", "hang", None, "load"),
        ("stubborn", "forced-kill", 1, "shutdown"),
        ("leak-shm", "resource-leak", None, "shutdown"),
    ],
)
def test_a_planted_fault_is_caught(run, tmp_path, fault, kind, rank, check):
    shutil.copy(REPOSITORY / "fixtures/planted.py", tmp_path)
    scenario = {
        "model": "tiny-dense",
        "parallel": {"tp": 2},
        "args": {"worker-cls": "planted.Worker"},
        "env": {"PYTHONPATH": str(tmp_path), "PLANTED_FAULT": fault},
        "timeouts": {"stall": 20},
    }
    (tmp_path / "planted.yaml").write_text(json.dumps(scenario))
    verdict, _ = run(tmp_path / "planted.yaml")
    assert (verdict["root_cause"]["kind"], verdict["root_cause"]["rank"]) == (kind, rank)
    assert (verdict["checks"]["startup"], verdict["checks"][check]) == ("passed", "failed")
    assert verdict["other_failures"] == []
