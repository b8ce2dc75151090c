"""Deployment files of a small real model, imported or extended, on real vLLM in a container."""

import json
import shutil
import subprocess

import pytest

from tests.support import ALL_PASSED, COMMAND, REPOSITORY

pytestmark = [pytest.mark.real_vllm, pytest.mark.usefixtures("docker_client")]

ON_THE_CPU = ("--vllm", "community-cpu:0.32.0", "--device", "cpu", "--runtime", "docker")


@pytest.fixture
def run(tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "fixtures/launches/small_model", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", "sk-un1que-9f27c4")

    def run(scenario):
        (tmp_path / "own.yaml").write_text(scenario)
        command = [COMMAND, "run", "own.yaml", "--json", *ON_THE_CPU]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        (attempt,) = json.loads(done.stdout)["attempts"]
        verdict = attempt["verdict"]
        assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
        return (max(tmp_path.glob(f"results/2*/{attempt['folder']}")) / "combined.log").read_text()

    return run


@pytest.mark.parametrize("file", ["compose.yaml", "deployment.yaml"])
def test_an_imported_file_passes_without_editing(run, file):
    log = run(subprocess.check_output([COMMAND, "import", file], text=True))
    assert "'max_num_seqs': 4" in log


def test_a_scenario_runs_a_change_to_the_file_that_it_extends(run, tmp_path):
    compose = tmp_path / "compose.yaml"
    compose.write_text(compose.read_text().replace("--max-num-seqs 4", "--max-num-seqs 6"))
    assert "'max_num_seqs': 6" in run("extends: compose.yaml\nload: {requests: 4}\n")
