"""Real lm-eval scores GPT-2 on two ranks of real vLLM, on tasks of our own."""

import json

import pytest

from tests.support import ALL_PASSED, COMMAND, REPOSITORY, events, execute

pytestmark = pytest.mark.real_vllm

KEY = "a-key-for-this-server"
BOUNDS = {
    "continue": {"reference": "one_rank", "max_drop": 0.03},  # generation
    "choose": {"min_score": 0.9},  # log-likelihoods
}


@pytest.mark.parametrize("fault", ["none", "lost-heads"])
@pytest.mark.parametrize("task", BOUNDS)
def test_only_the_damaged_server_fails(tmp_path, task, fault):
    file = str(REPOSITORY / f"fixtures/tasks/{task}.yaml")
    scenario = {
        "model": {"name": "openai-community/gpt2", "dtype": "float32"},
        "parallel": {"tp": 2},
        "args": {"worker-cls": "planted.Worker", "api-key": KEY},
        "env": {"PYTHONPATH": str(REPOSITORY / "fixtures"), "PLANTED_FAULT": fault},
        "load": {"requests": 2, "prompt_tokens": 8, "output_tokens": 2},
        "accuracy": {"task": file, "concurrency": 32, **BOUNDS[task]},
        "timeouts": {"stall": 180, "shutdown": 180},
    }
    (tmp_path / "case.yaml").write_text(json.dumps(scenario))
    options = ("--vllm", "community-cpu:0.32.0", "--device", "cpu", "--runtime", "local")
    done = execute(
        COMMAND, "run", tmp_path / "case.yaml", "--json", "--results", tmp_path, *options
    )
    (attempt,) = json.loads(done.stdout)["attempts"]
    verdict, folder = attempt["verdict"], next(tmp_path.glob(f"*/{attempt['folder']}"))
    print(done.stderr, verdict["scores"], verdict["root_cause"])

    (score,), (run,) = verdict["scores"], events(folder, "accuracy")
    requests = 60 if task == "continue" else 4 * 60
    assert (score["samples"], run["responses"]) == (60, {"2xx": requests})
    assert not any(KEY.encode() in file.read_bytes() for file in folder.rglob("*.*"))
    if fault == "none":
        assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    else:
        assert (verdict["outcome"], verdict["root_cause"]["kind"]) == ("failed", "wrong-output")
        assert verdict["root_cause"]["message"].startswith("accuracy is below")
        assert verdict["checks"] == ALL_PASSED | {"load": "failed"}
