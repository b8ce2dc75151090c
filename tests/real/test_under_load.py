"""Outputs under load, with real vLLM on the CPU and faults that are planted in rank 1."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.scenario.cases import load_cases
from tests.support import REPOSITORY, events

pytestmark = pytest.mark.real_vllm
VLLM = ("--vllm=community-cpu:0.32.0", "--device=cpu", "--runtime=local")


def planted(folder, fault, args=None, **keys):
    keys = {
        "model": {"name": "openai-community/gpt2", "dtype": "float32"},
        "parallel": {"tp": 2},
        "args": {"worker-cls": "planted.Worker"} | (args or {}),
        "env": {"PYTHONPATH": str(REPOSITORY / "fixtures"), "PLANTED_FAULT": fault},
    } | keys
    (folder / "planted.yaml").write_text(json.dumps(keys))
    return "planted.yaml"


LOAD = {"requests": 16, "prompt_tokens": 1, "output_tokens": 8}


def test_a_fault_of_large_batches_passes_the_idle_check(real, tmp_path):
    outputs = {"reference": "one_rank", "tokens": 8, "under_load": "off"}
    file = planted(tmp_path, "batch-above-10", load=LOAD, outputs=outputs)
    (attempt,) = real("run", file, *VLLM)["attempts"]
    assert (attempt["verdict"]["outcome"], attempt["verdict"]["outputs"]["tokens"]) == (
        "passed",
        64,
    )


def test_under_load_it_is_caught_shrunk_and_shown_by_a_bundles_script(real, tmp_path):
    outputs = {"under_load": "fail", "tokens": 8}
    found = real("shrink", planted(tmp_path, "batch-above-10", load=LOAD, outputs=outputs), *VLLM)
    print(found)
    assert "outputs under load differ" in found["error"]
    smallest = load_cases(Path(found["file"]))[0].scenario
    assert (found["outcome"], smallest.load[0].requests) == ("smallest", 11)

    shutil.unpack_archive(tmp_path / real("bundle", found["recording"])["bundle"], tmp_path / "bug")
    python = json.loads(Path(found["recording"], "manifest.json").read_text())["target"]["python"]
    done = subprocess.run([python, tmp_path / "bug/reproduce.py"], capture_output=True, text=True)
    assert (done.returncode, "is not the idle server's" in done.stdout) == (1, True)


def test_a_fault_after_a_preemption_is_caught(real, tmp_path):
    (case,) = [c for c in load_cases(REPOSITORY / "scenarios/under_load.yaml") if "preem" in c.id]
    keys = case.scenario.model_dump(mode="json", include={"args", "load", "outputs"})
    (attempt,) = real("run", planted(tmp_path, "after-preemption", **keys), *VLLM)["attempts"]
    print(attempt["verdict"]["under_load"], attempt["verdict"]["root_cause"])
    assert "outputs under load differ" in attempt["verdict"]["root_cause"]["message"]
    assert events(next(tmp_path.glob("results/*/planted")), "probed")[0]["preemptions"] > 0
