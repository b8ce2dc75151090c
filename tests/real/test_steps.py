"""Steps with real vLLM on the CPU, and with faults that are planted in rank 1's reload."""

import json

import pytest

from fixtures.adapters import write_adapter
from tests.real.test_production import SMOLLM2
from tests.real.test_under_load import VLLM, planted
from tests.support import ALL_PASSED

pytestmark = pytest.mark.real_vllm
BUSY = {"requests": 4, "prompt_tokens": 8, "output_tokens": 24}
KEYS = {"outputs": {"tokens": 4, "under_load": "off"}, "timeouts": {"stall": "5m"}}
RELOAD = [{"pause": "keep"}, "reload_weights", "resume"]
RESET_AND_RELOAD = [{"pause": "keep"}, "reset_weights", "reload_weights", "resume"]


def verdict_of(real, file):
    (attempt,) = real("run", file, *VLLM)["attempts"]
    print(*attempt["verdict"]["steps"], attempt["verdict"]["root_cause"], sep="\n")
    return attempt["verdict"]


def test_pause_reload_and_resume_pass_under_load(real, tmp_path):
    pauses = ([{"pause": mode}, "resume"] for mode in ("abort", "wait"))
    lists = [*pauses, ["reset_prefix_cache"], RELOAD, RESET_AND_RELOAD]
    load = [BUSY | {"during": steps} for steps in lists]
    verdict = verdict_of(real, planted(tmp_path, "none", load=load, **KEYS))
    assert verdict["checks"] == ALL_PASSED
    assert [step["step"] for step in verdict["steps"] if step["aborted"]] == ["pause: abort"]


@pytest.mark.parametrize(
    ("fault", "steps"), [("bad-reload", RELOAD), ("skipped-reload", RESET_AND_RELOAD)]
)
def test_a_bad_reload_on_one_rank_is_caught(real, tmp_path, fault, steps):
    verdict = verdict_of(real, planted(tmp_path, fault, load=BUSY | {"during": steps}, **KEYS))
    assert "outputs differ from those before the steps" in verdict["root_cause"]["message"]
    assert verdict["other_failures"] == []


def test_an_adapter_comes_and_goes_on_each_dp_engine(real, tmp_path):
    write_adapter(tmp_path / "own", SMOLLM2, 0.1)
    adapter = [{"load_adapter": "own=./own"}, {"unload_adapter": "own"}]
    keys = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "parallel": {"dp": 2},
        "args": {"max-model-len": 256, "max-loras": 2},
        "load": [BUSY | {"before": adapter, "during": RELOAD}],
    }
    # In so few tokens, this adapter moves log-probabilities by 0.39.
    keys |= KEYS | {"outputs": KEYS["outputs"] | {"tolerance": 0.1}}
    (tmp_path / "case.yaml").write_text(json.dumps(keys))
    assert verdict_of(real, "case.yaml")["checks"] == ALL_PASSED
