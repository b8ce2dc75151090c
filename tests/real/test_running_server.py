"""--url against real vLLM that was started by hand: on the CPU, and on simulated GPUs."""

import json
import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.request import Request, urlopen

import psutil
import pytest

from fixtures.simulated_gpus import simulate
from harness.backends.host.ports import free_block
from harness.core.compat.versions import NEWEST_CHECKED
from tests.support import COMMAND, wait_until

KEY = "key-of-the-canary"
LOAD = {"requests": 4, "prompt_tokens": 16, "output_tokens": 8}
SOAK = {"pattern": "soak", "duration": "60s", "concurrency": 2, "output_tokens": 32}
PARTLY = {"startup": "not-run", "load": "passed", "shutdown": "not-run"}


def write(folder, keys):
    (folder / "case.yaml").write_text(json.dumps(keys))
    return folder / "case.yaml"


@contextmanager
def started_by_hand(folder, keys, options, env):
    """A dry run installs nothing, so doctor does. It then gives the command for this machine."""
    subprocess.run([COMMAND, "doctor", "--quick", *options], env=env, cwd=folder)
    dry = [COMMAND, "run", write(folder, keys), "--dry-run", "--json", *options]
    (case,) = json.loads(subprocess.check_output(dry, env=env, cwd=folder))["cases"]
    (node,) = case["launches"][0]["nodes"]
    words, port, log = node["command"], free_block(), folder / "server.log"
    for flag, value in (("--port", str(port)), ("--served-model-name", "canary")):
        words[words.index(flag) + 1] = value
    own = {name: value for name, value in node["env"].items() if "<" not in value}
    with log.open("ab") as output:
        top = psutil.Popen(
            words, env=env | own | {"VLLM_API_KEY": KEY}, stdout=output, stderr=output, cwd=folder
        )
    family = [top]
    try:
        wait_until(lambda: top.poll() is not None or b"startup complete" in log.read_bytes(), 600)
        family += top.children(recursive=True)
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", log=log, family=family)
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        top.wait()


def start_run(server, folder, keys, *options):
    words = [COMMAND, "run", write(folder, keys), "--url", server.url, "--json", *options]
    env = os.environ | {"VLLM_API_KEY": KEY}
    return subprocess.Popen(words, env=env, cwd=folder, stdout=subprocess.PIPE)


def ending_of(run):
    (attempt,) = json.loads(run.communicate()[0])["attempts"]
    return run.returncode, attempt["verdict"]


def complete(server):
    body = json.dumps({"prompt": [5, 6, 7], "max_tokens": 8, "ignore_eos": True}).encode()
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with urlopen(Request(f"{server.url}/v1/completions", body, headers), timeout=120) as answer:
        return json.load(answer)["usage"]["completion_tokens"]


@contextmanager
def another_client(server):
    is_done = threading.Event()

    def keep_asking():
        while not is_done.is_set():
            complete(server)

    (thread := threading.Thread(target=keep_asking)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def lose_a_rank_under_load(server, folder, keys, title):
    earlier = set(folder.glob("results/*/*/events.jsonl"))
    command = f"tail -n +1 -F {server.log}"
    run = start_run(server, folder, keys | {"load": SOAK}, "--server-log-command", command)

    def is_under_load():
        files = set(folder.glob("results/*/*/events.jsonl")) - earlier
        return any('"stage": "load"' in file.read_text() for file in files)

    wait_until(is_under_load, 120)
    (victim,) = [p for p in server.family if p.is_running() and title in " ".join(p.cmdline())]
    victim.kill()
    return ending_of(run)


@pytest.mark.real_vllm
def test_a_healthy_server_passes_and_stays_and_one_that_loses_a_rank_fails(tmp_path):
    keys = {"model": "openai-community/gpt2", "parallel": {"tp": 2}, "timeouts": {"stall": 180}}
    options = ("--vllm", "community-cpu:0.32.0", "--runtime", "local", "--device", "cpu")
    with started_by_hand(tmp_path, keys, options, dict(os.environ)) as server:
        outputs = {"tokens": 4, "prompts": ["Monday, Tuesday,", "1, 2, 3,"], "under_load": "fail"}
        whole = keys | {"load": LOAD, "outputs": outputs, "fault": {"kill": 1}}
        code, verdict = ending_of(start_run(server, tmp_path, whole, "--server-log", server.log))
        assert (code, verdict["checks"]) == (0, PARTLY | {"illegal_memory_access": "passed"})
        assert verdict["under_load"]["probes"] > 0
        assert [*verdict["not_run"]][4:] == ["the fault"]
        assert all(process.is_running() for process in server.family)
        assert complete(server) == 8

        with another_client(server):
            code, verdict = ending_of(start_run(server, tmp_path, keys | {"load": LOAD}))
        assert (code, verdict["not_run"]["the idle check"]) == (0, "the server has other clients")

        code, verdict = lose_a_rank_under_load(server, tmp_path, keys, "Worker_TP1")
        assert (code, verdict["checks"]["load"], verdict["root_cause"]["rank"]) == (1, "failed", 1)


@pytest.mark.cuda_build
def test_each_engine_of_the_cuda_build_is_counted_and_a_lost_one_fails(tmp_path):
    (tmp_path / "driver").mkdir()
    env = os.environ | simulate(tmp_path / "driver")
    keys = {"model": "tiny-moe", "mode": "eager", "timeouts": {"stall": 180}}
    launched = keys | {"parallel": {"dp": 2, "ep": True}}
    options = ("--vllm", NEWEST_CHECKED, "--runtime", "local")
    with started_by_hand(tmp_path, launched, options, env) as server:
        wait_until(lambda: server.log.read_bytes().count(b"startup complete") == 2, 300)
        loads = [LOAD, LOAD | {"pattern": "one_rank", "dp_rank": 1}]
        run = start_run(server, tmp_path, launched | {"load": loads}, "--server-log", server.log)
        code, verdict = ending_of(run)
        assert (code, verdict["checks"]) == (0, PARTLY | {"illegal_memory_access": "passed"})
        assert len(verdict["not_run"]) == 4

        code, verdict = ending_of(start_run(server, tmp_path, keys | {"parallel": {"dp": 4}}))
        assert (code, verdict["root_cause"]["kind"]) == (1, "wrong-topology")

        code, verdict = lose_a_rank_under_load(server, tmp_path, keys, "Worker_DP1")
        assert (code, verdict["checks"]["load"], verdict["root_cause"]["rank"]) == (1, "failed", 1)
