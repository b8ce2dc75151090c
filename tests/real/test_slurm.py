"""Real vLLM on the CPU, through real Slurm."""

import json

import pytest

from fixtures.slurm import private_slurm
from tests.support import ALL_PASSED, COMMAND, REPOSITORY, execute

pytestmark = pytest.mark.real_vllm


def test_two_engines_pass_as_two_nodes_of_one_job(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    options = ("--runtime", "slurm", "--vllm", "community-cpu:0.19.1", "--device", "cpu", "--json")
    with private_slurm() as slurm:
        for name, value in slurm.variables.items():
            monkeypatch.setenv(name, value)
        done = execute(COMMAND, "run", "two_nodes[dp2-eager]", "--results", tmp_path, *options)
        print(done.stderr)
        assert (len(slurm.jobs()), slurm.live_jobs()) == (1, [])
    (attempt,) = json.loads(done.stdout)["attempts"]
    assert (attempt["verdict"]["outcome"], attempt["verdict"]["checks"]) == ("passed", ALL_PASSED)
    folder = next(tmp_path.glob(f"*/{attempt['folder']}"))
    head, other = json.loads((folder / "manifest.json").read_text())["nodes"]
    assert (head["host"], other["host"], "--headless" in other["command"]) == ("n1", "n2", True)
    for rank in (0, 1):
        assert f"world_size=2 rank={rank} " in (folder / f"ranks/rank{rank}.log").read_text()
