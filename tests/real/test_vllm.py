"""Real vLLM on the CPU. Each test takes a minute or two, so they run only with --real-vllm."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
from urllib.request import Request, urlopen

import pytest

import harness
from tests.support import ALL_PASSED, COMMAND, REPOSITORY, events, execute, wait_until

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
        ("hang", "hang", 1, "load"),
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


def test_a_port_that_is_taken_after_vllms_bind_ends_the_case(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    options = ["--vllm", "community-cpu:0.19.1", "--device", "cpu", "--results", tmp_path, "--json"]

    def folder_with_engines():
        logs = tmp_path.glob("*/[!.]*/combined.log")
        return next((log.parent for log in logs if b"EngineCore" in log.read_bytes()), None)

    with subprocess.Popen([COMMAND, "run", CONTROL, *options], stdout=subprocess.PIPE) as harness:
        folder = wait_until(folder_with_engines, 600)
        command = json.loads((folder / "manifest.json").read_text())["nodes"][0]["command"]
        port = int(re.search(r"--port[ =](\d+)", " ".join(command))[1])
        with socket.create_server(("127.0.0.1", port)):
            (attempt,) = json.load(harness.stdout)["attempts"]
    assert (attempt["verdict"]["outcome"], events(folder, "gave-up")) == ("error", [])
    assert f"listens on port {port}" in attempt["verdict"]["root_cause"]["message"]


@pytest.mark.parametrize(("number", "kind"), [("SIGKILL", "process-died"), ("SIGSTOP", "hang")])
def test_a_signal_to_rank_1_from_outside_names_it(tmp_path, monkeypatch, number, kind):
    monkeypatch.chdir(REPOSITORY)
    load = {"pattern": "soak", "duration": "5m"}
    scenario = {
        "model": "tiny-dense",
        "parallel": {"tp": 2},
        "load": load,
        "timeouts": {"stall": 20},
    }
    (tmp_path / "soak.yaml").write_text(json.dumps(scenario))
    options = ["--vllm", "community-cpu:0.19.1", "--device", "cpu", "--results", tmp_path, "--json"]
    command = [COMMAND, "run", tmp_path / "soak.yaml", *options]

    def folder_under_load():
        files = tmp_path.glob("*/*/events.jsonl")
        return next((f.parent for f in files if '"stage": "load"' in f.read_text()), None)

    with subprocess.Popen(command, stdout=subprocess.PIPE) as harness:
        processes = events(wait_until(folder_under_load, 600), "process")
        pid = next(p["pid"] for p in processes if p["title"].endswith("Worker_TP1"))
        os.kill(pid, signal.Signals[number])
        (attempt,) = json.load(harness.stdout)["attempts"]
    cause = attempt["verdict"]["root_cause"]
    assert (cause["kind"], cause["rank"], cause["phase"]) == (kind, 1, "serving")


def test_a_killed_rank_is_taken_well(run):
    verdict, _ = run("faults[tp2-kill1]")
    assert (verdict["checks"], verdict["ending"]["failed"]) == (ALL_PASSED, 8)


def test_offline_dp_with_an_idle_rank(run):
    verdict, folder = run("offline[idle_rank]")
    assert verdict["checks"] == ALL_PASSED
    assert [r["engine"] for r in events(folder, "request") if r["stage"] == "placeholder"] == [1]


def test_0_9_1_fails_offline_dp_although_all_exit_0(run):
    """It needs a newer libstdc++ than Debian 12's on LD_LIBRARY_PATH."""
    verdict, folder = run("offline_dp[tp1-eager]", version="0.9.1")
    assert (verdict["outcome"], verdict["root_cause"]["rank"]) == ("failed", 0)
    assert "assert coord_socket is not None" in str(verdict["root_cause"]["excerpt"])
    drivers = {event["pid"] for event in events(folder, "driver")}
    assert [e["code"] for e in events(folder, "exit") if e["pid"] in drivers] == [0, 0]


@pytest.mark.parametrize(("fault", "words"), [("wrong-weights", "differ"), ("nan", "NaN")])
def test_a_broken_model_fails_the_output_check(run, tmp_path, fault, words):
    scenario = {
        "model": {"name": "openai-community/gpt2", "dtype": "float32"},
        "parallel": {"tp": 2},
        "args": {"worker-cls": "planted.Worker"},
        "env": {"PYTHONPATH": str(REPOSITORY / "fixtures"), "PLANTED_FAULT": fault},
        "outputs": {"reference": "one_rank"},
    }
    (tmp_path / "broken.yaml").write_text(json.dumps(scenario))
    cause = run(tmp_path / "broken.yaml")[0]["root_cause"]
    assert (cause["kind"], words in cause["message"]) == ("wrong-output", True)


def test_a_served_case_answers_a_program_and_then_passes(tmp_path):
    options = {"vllm": "community-cpu:0.19.1", "device": "cpu", "results": tmp_path}
    with harness.serve(CONTROL, **options) as server:
        body = {"model": server.model, "prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
        headers = {"Content-Type": "application/json"}
        asked = Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
        with urlopen(asked) as answer:
            assert json.load(answer)["usage"]["completion_tokens"] == 4
    assert server.result.checks == ALL_PASSED
