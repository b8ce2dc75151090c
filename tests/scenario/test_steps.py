"""The steps of a load: how they are written, which orders are refused, and what they set."""

import re

import pytest

from harness.core.errors import CannotRunHere
from harness.run.requirements import require_features, require_setting
from harness.scenario.cases import load_cases
from harness.scenario.document import ScenarioError
from harness.scenario.identity import keys_for_journal
from harness.scenario.schema import Scenario
from harness.scenario.step_needs import env_for_steps, flags_for_steps
from harness.scenario.steps import Step
from harness.scenario.writing import as_yaml, keys_of

DEEP_SLEEP = "sleep: 2, wake_up: weights, reload_weights, wake_up"


@pytest.fixture
def read(tmp_path):
    def read(steps, more="", key="before", model="a/b"):
        file = tmp_path / "case.yaml"
        file.write_text(f"model: {model}\nload:\n  {key}: [{steps}]\n{more}")
        return load_cases(file)[0].scenario

    return read


def test_steps_get_vllms_defaults_and_are_written_back(read, tmp_path):
    scenario = read(f"pause, resume, {DEEP_SLEEP}, load_adapter: a=o/r, unload_adapter: a")
    assert scenario.steps[:3] == [Step("pause", "abort"), Step("resume"), Step("sleep", 2)]
    assert Scenario.model_validate(scenario.model_dump(mode="json")) == scenario
    (tmp_path / "again.yaml").write_text(as_yaml(keys_of(scenario)))
    assert load_cases(tmp_path / "again.yaml")[0].scenario == scenario


def test_steps_count_in_a_digest_only_where_there_are_some(read):
    assert "before" not in keys_for_journal(read(""))["load"]
    assert keys_for_journal(read("reload_weights"))["load"]["before"] == ["reload_weights"]


@pytest.mark.parametrize(
    ("steps", "more", "cause"),
    [
        ("pasue", "", "did you mean"),
        ("pause: later", "", "pause takes abort or wait or keep, and not 'later'"),
        ("resume: now", "", "resume takes no value"),
        ("{pause: keep, resume: null}", "", "one name with a value"),
        ("load_adapter: o/r", "", "`load_adapter: NAME=PATH`"),
        ("pause", "", "end them with [resume]"),
        ("sleep: 2", "", "end them with [wake_up: weights, reload_weights, wake_up]"),
        ("load_adapter: a=o/r", "", "end them with [unload_adapter: a]"),
        ("resume", "", "step 1 (resume) cannot work: the server is not paused"),
        ("sleep, resume", "", "wake_up ends a sleep"),
        ("wake_up", "", "the server is not asleep"),
        ("pause, sleep", "", "sleep pauses by itself"),
        ("sleep: 2, wake_up", "", "put `wake_up: weights` and reload_weights before it"),
        ("sleep: 2, wake_up: kv_cache", "", "the weights are discarded"),
        ("sleep, reload_weights", "", "the weights have no GPU memory"),
        ("reset_weights", "", "put pause before it"),
        ("pause, reset_weights, resume", "", "the weights are discarded"),
        ("pause, reset_prefix_cache", "", "has cleared that cache already"),
        ("pause, load_adapter: a=o/r", "", "cannot show that the adapter answers"),
        ("unload_adapter: a", "", "has loaded that adapter"),
        ("reload_weights", "args: {load-format: dummy}", "needs real weights"),
        ("reset_prefix_cache", "args: {enable-prefix-caching: false}", "nothing to reset"),
        ("sleep, wake_up", "args: {enable-sleep-mode: false}", "the steps need it"),
        ("pause, resume", "env: {VLLM_SERVER_DEV_MODE: 0}", "the steps need it to be 1"),
        ("pause, resume", "entrypoint: offline", "steps need a server"),
        ("pause, resume", "roles: {prefill: {}, decode: {}}", "remove them, or `roles`"),
        ("pause, resume", "shutdown: {when: startup}", "takes no steps"),
        ("pause, resume", "  api: embeddings", "pooling model"),
        ("load_adapter: a=o/r, unload_adapter: a", "args: {lora-modules: [a=o/s]}", "already"),
        (
            "load_adapter: a=o/r, unload_adapter: a",
            "parallel: {dp: 2}\nargs: {api-server-count: 2}",
            "args.api-server-count: the steps need it to be 1",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(read, steps, more, cause):
    with pytest.raises(ScenarioError, match=re.escape(cause)):
        read(steps, more)


@pytest.mark.parametrize("keys", ["  stream: false", "  command: [client]"])
def test_steps_during_a_load_need_its_streams(read, keys):
    assert read("pause, resume", keys).steps
    with pytest.raises(ScenarioError, match="use `before`"):
        read("pause, resume", keys, key="during")


def test_no_step_disturbs_the_counts_of_offloading(read):
    with pytest.raises(ScenarioError, match="use `before`"):
        read("pause, resume", "  pattern: offload\n  prompt_tokens: 256", key="during")


def test_the_server_gets_only_what_its_steps_need(read):
    assert (flags_for_steps(read("")), env_for_steps(read(""))) == ({}, {})
    sleeping = read("sleep, wake_up")
    assert "enable-sleep-mode" in flags_for_steps(sleeping)
    assert env_for_steps(sleeping) == {"VLLM_SERVER_DEV_MODE": "1"}
    adapting = read("load_adapter: a=o/r, unload_adapter: a", "parallel: {dp: 2}")
    assert flags_for_steps(adapting) == {"enable-lora": True, "api-server-count": 1}
    assert env_for_steps(adapting) == {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.mark.parametrize(
    ("steps", "stand_in", "reason"),
    [
        ("sleep, wake_up", "c/d", "does nothing on the CPU"),
        ("reload_weights", "tiny-dense", "has dummy weights"),
        ("load_adapter: a=o/r, unload_adapter: a", "c/d", "needs the real model"),
    ],
)
def test_a_step_that_would_do_nothing_here_is_a_skip(read, steps, stand_in, reason):
    scenario = read(steps, f"stand_in: {stand_in}")
    require_setting(scenario, scenario.model, "cuda", share_gpu=False)
    with pytest.raises(CannotRunHere, match=reason):
        require_setting(scenario, scenario.stand_in, "cpu", share_gpu=False)


@pytest.mark.parametrize(
    ("steps", "without", "since"),
    [
        ("reset_prefix_cache", "0.11.2", "0.12.0"),
        ("reload_weights", "0.14.1", "0.16.0"),
        ("pause: keep, resume", "0.16.0", "0.17.0"),
        ("sleep, wake_up", "0.16.0", "0.17.0"),
        ("pause, reset_weights, reload_weights, resume", "0.31.0", "0.32.0"),
    ],
)
def test_a_step_that_this_vllm_lacks_is_a_skip(read, steps, without, since):
    require_features(since, read(steps), "eager", node_per_rank=False)
    with pytest.raises(CannotRunHere, match=f"since {since}"):
        require_features(without, read(steps), "eager", node_per_rank=False)
