"""Real embedding and reranking models on two ranks of real vLLM, healthy and damaged."""

import json
import subprocess

import pytest

from harness.core.verdict import Outcome
from tests.support import COMMAND, events, judge_again

pytestmark = pytest.mark.real_vllm

E5 = "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORKER = """
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader as Loader
from vllm.v1.worker.cpu_worker import CPUWorker

read = Loader.get_all_weights


def misread(*args):
    # One matrix is off by a column, as after a slip in a weight loader.
    for name, weight in read(*args):
        yield name, weight.roll(1, -1) if name.endswith("layer.2.output.dense.weight") else weight


class Worker(CPUWorker):
    def load_model(self, *args, **kwargs):
        if self.rank == 1 or self.parallel_config.data_parallel_index == 1:
            Loader.get_all_weights = misread
        super().load_model(*args, **kwargs)
"""
PATTERNS = [{"requests": 16, "prompt_tokens": [1, 100]}, {"pattern": "long_prompts", "requests": 2}]


def run(folder, model, dtype, api, is_damaged=False, **more):
    keys = {
        "model": {"name": model, "dtype": dtype},
        "parallel": {"tp": 2},
        "load": [load | {"api": api} for load in PATTERNS],
        "outputs": {"reference": "one_rank", "under_load": "fail"},
        "timeouts": {"stall": 180},
    } | more
    if is_damaged:
        (folder / "planted.py").write_text(WORKER)
        keys |= {"args": {"worker-cls": "planted.Worker"}, "env": {"PYTHONPATH": str(folder)}}
    (folder / "case.yaml").write_text(json.dumps(keys))
    options = ["--vllm=community-cpu:0.32.0", "--device=cpu", "--runtime=local"]
    subprocess.run([COMMAND, "run", "case.yaml", *options], cwd=folder, timeout=1800)
    (manifest,) = folder.glob("results/2*/*/manifest.json")
    return judge_again(manifest.parent), manifest.parent


@pytest.mark.parametrize(("model", "api"), [(E5, "embeddings"), (CROSS_ENCODER, "score")])
def test_two_ranks_answer_as_one_does(tmp_path, model, api):
    verdict, _ = run(tmp_path, model, "bfloat16", api)
    assert verdict.outcome is Outcome.PASSED
    assert (verdict.outputs.inputs, verdict.outputs.reference) == (8, "one_rank")


def test_wrong_weights_on_rank_1_fail(tmp_path):
    verdict, _ = run(tmp_path, E5, "float32", "embeddings", is_damaged=True)
    assert verdict.outcome is Outcome.FAILED
    assert verdict.root_cause.message.startswith("embeddings differ from the reference's")


def test_a_damaged_dp_engine_fails_without_a_reference(tmp_path):
    keys = {"parallel": {"dp": 2}, "outputs": True}
    verdict, folder = run(tmp_path, CROSS_ENCODER, "float32", "score", is_damaged=True, **keys)
    assert verdict.outcome is Outcome.FAILED
    assert verdict.root_cause.message.endswith("the DP engines may disagree")
    assert all(events(folder, "pooled-outputs")[0]["by_engine"])
