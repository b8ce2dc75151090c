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
from harness.core.topology import Topology
from harness.scenario.project import find_project
from harness.scenario.sections import Model
from harness.scenario.settings import load_settings
from harness.targets import hub
from harness.targets.resolve import Resolver
from harness.targets.tiny_models import tiny_model
from tests.support import COMMAND, wait_until

KEY = "key-of-the-canary"
LOAD = {"requests": 4, "prompt_tokens": 16, "output_tokens": 8}
SOAK = {"pattern": "soak", "duration": "60s", "concurrency": 2, "output_tokens": 32}
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
ON_THE_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
PARTLY = {"startup": "not-run", "load": "passed", "shutdown": "not-run"}


def write(folder, keys):
    (folder / "case.yaml").write_text(json.dumps(keys))
    return folder / "case.yaml"


@contextmanager
def started_by_hand(folder, vllm, device, arguments, env):
    settings = load_settings(find_project(folder), {"vllm": vllm, "runtime": "local"})
    target, _ = Resolver(settings, device).resolve()
    port, log = free_block(), folder / "server.log"
    words = [target.executable, "serve", *arguments, "--enforce-eager"]
    words += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "canary"]
    env = os.environ | ON_LOOPBACK | env | {"VLLM_API_KEY": KEY, "VLLM_CACHE_ROOT": str(folder)}
    with log.open("ab") as output:
        top = psutil.Popen(words, env=env, stdout=output, stderr=output, cwd=folder)
    family = [top]
    try:
        wait_until(lambda: top.poll() is not None or b"startup complete" in log.read_bytes(), 600)
        family += top.children(recursive=True)
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", log=log, family=family)
    finally:
        if top.poll() is None:
            family += top.children(recursive=True)
            top.terminate()  # so that it leaves nothing in /dev/shm
            psutil.wait_procs([top], 10)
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
    model = hub.download(Model(name=keys["model"]), None, None)
    arguments, env = [model, "-tp", "2"], ON_THE_CPU | {"OMP_NUM_THREADS": "1"}
    with started_by_hand(tmp_path, "community-cpu:0.32.0", "cpu", arguments, env) as server:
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
    env = simulate(tmp_path / "driver")
    keys = {"model": "tiny-moe", "mode": "eager", "timeouts": {"stall": 180}}
    launched = keys | {"parallel": {"dp": 2, "ep": True}}
    model = tiny_model("tiny-moe", Topology(dp=2, ep=True), 512)
    arguments = [model, "-dp", "2", "--enable-expert-parallel", "--load-format", "dummy"]
    with started_by_hand(tmp_path, NEWEST_CHECKED, "cuda", arguments, env) as server:
        wait_until(lambda: server.log.read_bytes().count(b"startup complete") == 2, 300)
        loads = [LOAD, LOAD | {"pattern": "one_rank", "dp_rank": 1}]
        run = start_run(server, tmp_path, launched | {"load": loads}, "--server-log", server.log)
        code, verdict = ending_of(run)
        assert (code, verdict["checks"]) == (0, PARTLY | {"illegal_memory_access": "passed"})
        assert len(verdict["not_run"]) == 4

        code, verdict = ending_of(start_run(server, tmp_path, keys | {"parallel": {"dp": 4}}))
        assert (code, verdict["root_cause"]["kind"]) == (1, "wrong-topology")

        code, verdict = lose_a_rank_under_load(server, tmp_path, keys, "Worker_DP1")
        assert (code, verdict["checks"]["load"]) == (1, "failed")
        assert verdict["root_cause"]["rank"] == 1
