"""Shrinking, bundling and exploring with real vLLM on the CPU."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.core.topology import Topology
from harness.scenario.cases import load_cases
from tests.support import REPOSITORY

pytestmark = pytest.mark.real_vllm


def test_a_padded_case_is_shrunk_bundled_and_shown_again(real, tmp_path):
    padded = REPOSITORY / "fixtures/padded_dp2_ep.yaml"
    found = real("shrink", padded, "-k", "eager", "--vllm=community-cpu:0.32.0", "--device=cpu")
    smallest = load_cases(Path(found["file"]))[0].scenario
    assert (found["outcome"], found["runs"] <= 15) == ("smallest", True)
    assert (smallest.parallel.topology, smallest.args) == (Topology(dp=2), {})
    assert smallest.load[0].requests == 1
    assert [need["change"] for need in found["needs"]] == ["with DP 1", "with a dense model"]
    assert "without EP" in found["needless"]

    shutil.unpack_archive(tmp_path / real("bundle", found["recording"])["bundle"], tmp_path / "bug")
    python = json.loads(Path(found["recording"], "manifest.json").read_text())["target"]["python"]
    done = subprocess.run([python, tmp_path / "bug/reproduce.py"], capture_output=True, text=True)
    assert (done.returncode, "(in all_gatherv)" in done.stdout) == (1, True)
    assert real("run", "padded_dp2_ep.zip", "--trust")["replay"]["shown"] == 1


def test_a_healthy_server_takes_what_is_drawn(real):
    options = ["--vllm=community-cpu:0.19.1", "--device=cpu", "--max-launches=1", "--sequences=20"]
    found = real("explore", "dp2[eager]", *options)
    assert (found["failures"], found["launches"][0]["sequences"] > 10) == ([], True)
