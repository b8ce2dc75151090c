"""Leaks under load, with a real model on two ranks of real vLLM on the CPU."""

import json
import os
import re
import shutil
import subprocess

import pytest

from benchmarks.soak import watch_harness
from tests.support import ALL_PASSED, COMMAND, REPOSITORY, events

pytestmark = pytest.mark.real_vllm

SOAK = {"pattern": "soak", "prompt_tokens": [16, 400], "output_tokens": [8, 48]}


def run(folder, **keys):
    scenario = {
        "model": "distilbert/distilgpt2",
        "parallel": {"tp": 2},
        "mode": "eager",
        "limits": {"memory_growth": "200MB"},
        "timeouts": {"stall": "3m"},
    }
    (folder / "soak.yaml").write_text(json.dumps(scenario | keys))
    words = [COMMAND, "run", "soak.yaml", "--json", "--device=cpu", "--runtime=local"]
    words += ["--vllm", "community-cpu:0.32.0"]
    with (folder / "index").open("w") as output:
        harness = subprocess.Popen(words, cwd=folder, stdout=output)
        own = watch_harness(harness, folder / "results", seconds=1800)
    (attempt,) = json.loads((folder / "index").read_text())["attempts"]
    print(own, attempt["verdict"]["root_cause"], attempt["verdict"]["evidence_notes"], sep="\n")
    return attempt["verdict"], next(folder.glob(f"results/*/{attempt['folder']}")), own


def test_a_leak_of_5_mb_a_second_is_caught_and_named(tmp_path):
    shutil.copy(REPOSITORY / "fixtures/planted.py", tmp_path)
    verdict, _, _ = run(
        tmp_path,
        args={"worker-cls": "planted.Worker"},
        env={"PYTHONPATH": os.fspath(tmp_path), "PLANTED_FAULT": "leak-memory"},
        load=SOAK | {"duration": "90s"},
    )
    cause = verdict["root_cause"]
    assert (cause["kind"], cause["rank"], cause["ranks"]) == ("resource-leak", 1, [1])
    assert (verdict["checks"], verdict["other_failures"]) == (ALL_PASSED | {"load": "failed"}, [])
    assert 4 < float(re.search(r"rank1 gained ([\d.]+) MB/s", cause["message"])[1]) < 6


def test_a_healthy_soak_of_ten_minutes_passes_and_the_harness_stays_flat(tmp_path):
    load = [SOAK | {"duration": "10m"}, {"pattern": "disconnect", "output_tokens": 200}]
    verdict, folder, own = run(tmp_path, load=load)
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    assert {"rank0", "rank1", "engine0"} < {figures["name"] for figures in verdict["memory"]}
    (idle,) = events(folder, "idle")
    assert [(e["running"], e["waiting"], e["kv_usage"]) for e in idle["engines"]] == [(0, 0, 0)]
    for name in ("harness", "supervisor"):
        assert own[name].end - own[name].warm < 5e6
