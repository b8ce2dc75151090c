"""The patch that mends MoE models with data parallelism in vLLM 0.32.0, on the CPU."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.core.topology import Topology
from harness.scenario.settings import Settings
from harness.targets.resolve import Resolver
from harness.targets.tiny_models import tiny_model
from tests.support import ALL_PASSED, COMMAND, REPOSITORY, events, execute

pytestmark = pytest.mark.real_vllm

VLLM = "community-cpu:0.32.0"
FIX = REPOSITORY / "fixtures/patches/cpu-dp-moe.patch"
PROMPTS = ["w10 w11 w12", "w500 w7", "w90 w1200 w33 w8 w640 w71 w5"]
SUMS = f"""
model: ./weights
parallel: {{dp: 2}}
mode: eager
args: {{dtype: float32}}
load: {{requests: 4, prompt_tokens: [10, 100], output_tokens: 8}}
outputs: {{prompts: {PROMPTS}}}
"""
WITH_RANDOM_WEIGHTS = """
import sys, torch, transformers
torch.manual_seed(0)
config = transformers.AutoConfig.from_pretrained(sys.argv[1], initializer_range=0.2)
transformers.AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[1])
"""
DIFFERENCES = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
differences = []
for prompt, steps in json.load(sys.stdin):
    given = [int(word[1:]) for word in prompt.split()]
    chosen = [int(step["chosen"].partition(":")[2]) for step in steps]
    rows = model(torch.tensor([given + chosen])).logits[0, len(given) - 1 :].log_softmax(-1)
    differences += [abs(r[c].item() - s["logprob"]) for r, c, s in zip(rows, chosen, steps)]
print(json.dumps(differences))
"""


def original_python():
    return Resolver(Settings(vllm=VLLM), "cpu").resolve()[0].python


def verdict_with_fix(results, scenario, *options):
    options += ("--vllm", VLLM, "--device", "cpu", "--patch", FIX, "--results", results)
    done = execute(COMMAND, "run", scenario, "--json", *options)
    print(done.stdout, done.stderr)
    (attempt,) = json.loads(done.stdout)["attempts"]
    return attempt["verdict"]


def test_it_passes_in_a_container_and_leaves_the_original(tmp_path, docker_client, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    package = next(Path(original_python()).parents[1].glob("lib/*/site-packages/vllm"))

    def hashes():
        files = (file for file in package.rglob("*") if file.is_file())
        return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}

    before = hashes()
    verdict = verdict_with_fix(tmp_path, "dp2_ep[control-eager]", "--runtime", "docker")
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    assert hashes() == before


def differences_from_transformers(recording, weights):
    answers = [event for event in events(recording, "request") if event["stage"] == "outputs"]
    assert {answer["engine"] for answer in answers} == {0, 1}
    asked = [[PROMPTS[answer["prompt"]], answer["logprobs"]] for answer in answers]
    command = [original_python(), "-c", DIFFERENCES, weights]
    return json.loads(subprocess.check_output(command, input=json.dumps(asked), text=True))


def test_two_ranks_compute_what_transformers_does(tmp_path):
    weights = shutil.copytree(tiny_model("tiny-moe", Topology(dp=2), 1024), tmp_path / "weights")
    subprocess.run([original_python(), "-c", WITH_RANDOM_WEIGHTS, weights], check=True)
    (tmp_path / "sums.yaml").write_text(SUMS)
    assert verdict_with_fix(tmp_path, tmp_path / "sums.yaml")["checks"]["load"] == "passed"
    differences = differences_from_transformers(next(tmp_path.glob("*/sums-eager")), weights)
    assert len(differences) == 192
    assert max(differences) < 0.001
