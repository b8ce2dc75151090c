"""Scenarios for pooling models, and what the searches and the importer make of them."""

import json

import pytest

from harness.core.compat.model_config import ModelFiles
from harness.core.compat.pooling import api_by_files, embedding_flags
from harness.core.errors import UsageError
from harness.run.parts import parts_of
from harness.scenario.cases import load_cases
from harness.scenario.consistency import conflicts
from harness.scenario.schema import Scenario
from harness.scenario.writing import keys_of
from harness.search.compare.launch import measured
from harness.search.explore.draws import sequences
from harness.search.shrink.steps import OrderedSteps, dimensions

EMBED, SCORE = {"api": "embeddings"}, {"api": "score"}


@pytest.fixture
def case(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input": "a"}')

    def read(**keys):
        content = {"model": "org/model", "parallel": {"dp": 2}} | keys
        (tmp_path / "case.yaml").write_text(json.dumps(content))
        return load_cases(tmp_path / "case.yaml")[0]

    return read


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"args": {"runner": "pooling"}}, "write `api: embeddings` or `api: score`"),
        ({"args": {"task": "score"}}, "write `api: score`"),
        ({"args": {"convert": "classify"}, "load": EMBED}, "gives scores, and no embeddings"),
        ({"args": {"runner": "generate"}, "load": EMBED}, "write `runner: pooling`"),
        ({"load": [EMBED, {}]}, "give it to every pattern"),
        ({"load": EMBED | {"output_tokens": 4}}, "takes no `output_tokens`"),
        ({"load": EMBED | {"pattern": "one_rank"}}, "choose its DP engine"),
        ({"load": SCORE | {"pattern": "disconnect"}}, "no stream to hang up on"),
        ({"load": EMBED | {"limits": {"ttft": 1}}}, "streams show ttft"),
        ({"load": EMBED, "mode": "full"}, "only piecewise graphs"),
        ({"load": EMBED | {"command": ["x"]}, "outputs": {"under_load": "fail"}}, "no probes"),
        ({"load": EMBED, "entrypoint": "offline"}, "needs a server"),
        ({"load": EMBED, "args": {"max-model-len": 63}}, "a request takes 64 tokens"),
        ({"load": EMBED, "outputs": {"query": "a"}}, "needs `api: score`"),
        ({"load": EMBED, "outputs": {"tokens": 4}}, "generates none"),
        ({"load": EMBED, "outputs": {"prompts": ["a", "a"]}}, "give two texts"),
        ({"load": EMBED, "outputs": {"tolerance": 0.5}}, "lower it"),
        ({"load": {"pattern": "replay", "file": "rows.jsonl"}}, "need `api: embeddings`"),
        ({"load": {"pattern": "long_prompts", "api": "chat"}}, "takes no `api`"),
    ],
)
def test_what_cannot_work_is_refused(case, keys, words):
    with pytest.raises(UsageError, match=words):
        case(**keys)


@pytest.mark.parametrize(
    ("architecture", "names", "flags", "api"),
    [
        ("XLMRobertaModel", [], {}, "embeddings"),
        ("BertForSequenceClassification", [], {}, "score"),
        ("Qwen3ForCausalLM", ["modules.json", "1_Pooling/config.json"], {}, "embeddings"),
        ("Qwen3ForCausalLM", [], {}, "completions"),
        ("Qwen3ForCausalLM", [], {"runner": "pooling"}, None),
        ("Qwen3ForCausalLM", [], {"hf-overrides": {}}, None),
        ("ChatGLMModel", [], {}, None),
    ],
)
def test_a_models_files_decide_only_what_is_sure(architecture, names, flags, api):
    assert api_by_files(ModelFiles({"architectures": [architecture]}, names), flags) == api


def test_an_old_release_is_told_its_task():
    assert embedding_flags("0.9.1") == {"runner": None, "convert": None, "task": "embed"}


def test_each_api_has_its_own_defaults_which_survive_a_recording(case):
    scenarios = [case(load=load, outputs=True).scenario for load in (EMBED, SCORE, {})]
    assert [one.outputs.tolerance for one in scenarios] == [0.005, 0.05, 0.5]
    dumps = [one.model_dump(mode="json") for one in scenarios]
    assert ["query" in dump["outputs"] for dump in dumps] == [False, True, False]
    assert [*map(Scenario.model_validate, dumps)] == scenarios


@pytest.mark.parametrize("api", ["embeddings", "score"])
def test_every_derived_case_is_still_one_for_pooling(case, tmp_path, api):
    loads = [{"api": api, "pattern": pattern} for pattern in ("long_prompts", "sweep")]
    own = case(load=loads, args={"runner": "pooling"}, outputs={"reference": "one_rank"})
    keys = keys_of(own.scenario) | {"outputs": None}
    derived = [parts_of(own)["reference"].case, measured(own, "cuda", False).case]
    scenarios = [one.scenario for one in derived]
    for dimension in dimensions(keys, False):
        is_ordered = isinstance(dimension, OrderedSteps)
        step = dimension.steps[0] if is_ordered else dimension.without(dimension.items[:1])
        scenarios.append(Scenario.model_validate(step.keys))
    drawn = [load for one in sequences(own.scenario, True, 5, "0") for load in one]
    scenarios.append(Scenario.model_validate(keys | {"load": drawn}))
    for scenario in scenarios:
        assert {load.api for load in scenario.load} == {api}
        assert scenario.flags["runner"] == "pooling"
        assert [*conflicts(scenario, tmp_path)] == []
