"""Stacks, the preflight and the self-test with real vLLM and real torch."""

import json
import os
import signal
import subprocess
import venv
from pathlib import Path

import pytest

from harness.backends.agent.supervisor.gpu_watch import GpuWatch
from harness.backends.host import gpus
from tests.support import COMMAND, REPOSITORY, events, execute, wait_until

ON_THE_CPU = ["--vllm", "community-cpu:0.19.1", "--device", "cpu"]
TP2 = {"model": "tiny-dense", "parallel": {"tp": 2}}
BREAK_TORCH = """
import torch.distributed

def refuse(*_, **__):
    raise RuntimeError("Gloo connectFullMesh failed")

torch.distributed.init_process_group = refuse
"""


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)

    def command(name, *options, **scenario):
        (tmp_path / "case.yaml").write_text(json.dumps(TP2 | scenario))
        files = [tmp_path / "case.yaml"] if name == "run" else []
        return [COMMAND, name, *files, "--results", tmp_path / "results", "--json", *options]

    return command


def checks(command):
    printed = subprocess.run(command, stdout=subprocess.PIPE).stdout
    return {c["name"]: f"{c['status']}: {c['detail']}" for c in json.loads(printed)["checks"]}


def verdict(command):
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["attempts"][0][
        "verdict"
    ]


@pytest.mark.real_vllm
def test_a_frozen_rank_is_named_with_every_ranks_stack(harness, tmp_path):
    load = {"pattern": "soak", "duration": "5m"}
    command = harness("run", *ON_THE_CPU, load=load, timeouts={"stall": 20})

    def under_load():
        files = tmp_path.glob("results/*/*/events.jsonl")
        return next((f.parent for f in files if '"stage": "load"' in f.read_text()), None)

    with subprocess.Popen(command, stdout=subprocess.PIPE) as running:
        folder = wait_until(under_load, 3600)
        (pid,) = {e["pid"] for e in events(folder, "process") if "Worker_TP1" in e["title"]}
        os.kill(pid, signal.SIGSTOP)
        found = json.load(running.stdout)["attempts"][0]["verdict"]
    assert (found["root_cause"]["kind"], found["root_cause"]["rank"]) == ("hang", 1)
    assert found["hang"]["odd_ranks"] == [1]
    for rank in (0, 1):
        assert "worker_busy_loop" in (folder / f"stacks/rank{rank}.txt").read_text()
    assert execute(COMMAND, "report", folder.parent, "--out", tmp_path / "out").returncode == 1
    page = (tmp_path / "out/report.html").read_text()
    assert ("rank 1: frozen" in page, "rank 0: waiting for" in page) == (True, True)


@pytest.mark.real_vllm
def test_the_self_test_in_containers(harness, docker_client):
    found = checks(harness("doctor", "--self-test", *ON_THE_CPU, "--runtime", "docker"))
    assert [found[name][:3] for name in ("all-reduce", "hang", "leak")] == ["ok:"] * 3, found


@pytest.mark.real_vllm
def test_a_wrong_interface_is_the_machines_fault(harness, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    found = verdict(harness("run", *ON_THE_CPU))
    assert (found["outcome"], found["next_steps"][0][:24]) == ("error", "Unset GLOO_SOCKET_IFNAME")


@pytest.mark.real_vllm
def test_a_broken_torch_stays_failed(harness, tmp_path):
    assert checks(harness("doctor", *ON_THE_CPU))["all-reduce"].startswith("ok:")
    (manifest,) = tmp_path.glob("results/doctor/*/*/preflight/manifest.json")
    good = Path(json.loads(manifest.read_text())["target"]["python"]).parents[1]
    venv.create(broken := tmp_path / "broken", symlinks=True)
    (packages,) = broken.glob("lib/*/site-packages")
    (packages / "good.pth").write_text(str(next(good.glob("lib/*/site-packages"))))
    (packages / "sitecustomize.py").write_text(BREAK_TORCH)
    (broken / "bin/vllm").write_text(
        (good / "bin/vllm").read_text().replace(str(good), str(broken))
    )
    (broken / "bin/vllm").chmod(0o755)
    options = ["--vllm", f"python:{broken}", "--device", "cpu", "--known-good", ON_THE_CPU[1]]
    found = verdict(harness("run", *options))
    assert (found["outcome"], found["preflight"]["passed"]) == ("failed", False)
    assert "with community-cpu:0.19.1, a plain all-reduce" in found["preflight"]["summary"]


@pytest.mark.gpu
def test_the_gpu_test_passes_and_names_the_planted_kernel_in_both_modes(harness, tmp_path):
    """With the vLLM of pyproject.toml, or else the latest, which has to be cached."""
    found = checks(harness("doctor", "--gpu-test", tmp_path / "gpu-test.zip"))
    for mode in ("eager", "graph"):
        assert found[mode].startswith("ok: caught, and named: planted_out_of_bounds"), found
        assert "rank 1" in found[mode]
    others = ("all-reduce", "dp2_ep[graph]", "tp1[graph]", "tp2[graph]", "hang", "offline")
    assert {found[name][:3] for name in others} == {"ok:"}, found


@pytest.mark.gpu
def test_nvml_gives_what_the_watch_asks_for():
    uuids = [gpu.uuid for gpu in gpus.visible_gpus()]
    watch = GpuWatch(gpus.library(), uuids)
    described, polled = watch.describe(), watch.poll()
    watch.close()
    assert (described["watched"], bool(described["driver_cuda"])) == (uuids, True)
    assert all(polled["gpus"][uuid].keys() == {"used", "busy", "processes"} for uuid in uuids)
