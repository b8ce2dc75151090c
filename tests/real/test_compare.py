"""Comparisons of real vLLM on the CPU. Each takes up to six launches."""

import json
import subprocess

import pytest

from tests.support import COMMAND, REPOSITORY

pytestmark = pytest.mark.real_vllm

OLD, NEW = "--vllm=community-cpu:0.19.1", "--vllm=community-cpu:0.32.0"
CONTROL = "dp2_ep[control-eager]"


@pytest.fixture
def compare(tmp_path):
    def run(*words):
        command = [COMMAND, "run", *words, "--json", "--device=cpu", "--results", tmp_path]
        done = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE)
        (case,) = json.loads(done.stdout)["comparison"]["cases"]
        return done.returncode, case["outcome"], {row["name"]: row for row in case["rows"]}

    return run


def test_the_moe_dp2_regression(compare):
    code, outcome, rows = compare(CONTROL, OLD, NEW, "--confidence=0.8")
    assert (code, outcome) == (1, "regression")
    assert "NotImplementedError (in all_gatherv)" in rows["verdict"]["notes"][0]
    assert (rows["all2all"]["old"], rows["all2all"]["new"]) == ("naive", "allgather_reducescatter")


def test_a_version_beside_itself(compare):
    code, _, rows = compare("tp1[eager]", OLD, OLD, "--max-launches=2")
    assert (code, rows["kv_cache"]["judgement"]) == (0, "same")
    assert [name for name, row in rows.items() if row["judgement"] == "changed"] == []


@pytest.mark.parametrize(
    ("patch", "answer"), [("cpu-dp-moe", (0, "fixed")), ("nothing", (1, "not-fixed"))]
)
def test_a_patch(compare, patch, answer):
    file = f"fixtures/patches/{patch}.patch"
    assert compare(CONTROL, NEW, "--patch", file, "--against-base")[:2] == answer
