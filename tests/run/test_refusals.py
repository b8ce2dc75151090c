"""What a model's config.json rules out is refused before a launch, and nothing else is."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from fixtures import hub
from fixtures.bundles import make_environment
from fixtures.catalogue_models import SHAPES
from harness.cli.main import main
from harness.core.compat.model_config import ALLOW_LONG, ModelFiles, mismatches
from harness.core.compat.options import Vocabulary
from harness.core.errors import WouldNotStart
from harness.core.target import Target
from harness.core.topology import Topology
from harness.run.refusals import reason_to_launch
from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.scenario.catalogue import bundled_folder
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings
from harness.search.compare.options import sides_of
from harness.targets.models import context_for
from tests.support import events, execute

NINE_HEADS = SHAPES["HuggingFaceTB/SmolLM2-135M-Instruct"].config
LONG = {"max-model-len": 8193}
KNOWN = {"kind": "python-exception", "message": "divisible", "reason": "it is"}


def causes(config=None, flags=None, names=(), env=None, **topology):
    files = ModelFiles(NINE_HEADS | (config or {}), names)
    return list(mismatches(files, Topology(**topology), flags or {}, env or {}))


def with_model(bench, **keys):
    (bench.folder / "model").mkdir(exist_ok=True)
    (bench.folder / "model/config.json").write_text(json.dumps(NINE_HEADS))
    return bench.scenario(**{"model": "../model", "parallel": {"tp": 2}} | keys)


def test_each_refusal_names_the_numbers_and_what_would_work():
    heads, experts, length = causes(flags={"max-model-len": "16K"}, tp=2, ep=True)
    assert heads.endswith(
        "9 attention heads are not divisible by tp=2; set parallel.tp to 1, 3 or 9"
    )
    assert "turn parallel.ep off" in experts
    assert "is 16384, and its context has 8192 tokens; ask for at most 8192" in length
    assert causes(flags={"max-model-len": 8192}, tp=3, dp=2, pp=2) == []


def test_a_size_that_does_not_fit_the_kv_heads_is_not_suggested():
    (cause,) = causes({"num_attention_heads": 14, "num_key_value_heads": 2}, tp=4)
    assert cause.endswith("to 1, 2 or 14")


def test_the_language_model_of_a_multimodal_one_counts():
    config = {"model_type": "llava", "text_config": NINE_HEADS}
    files = ModelFiles(config | {"vision_config": {"num_attention_heads": 16}}, [])
    assert list(mismatches(files, Topology(tp=3), {}, {})) == []
    assert len(list(mismatches(files, Topology(tp=2), {}, {}))) == 1


@pytest.mark.parametrize(
    "doubt",
    [
        {"config": {"model_type": "of_next_year"}},
        {"config": {"model_type": ["llama"]}},
        {"config": {"text_config": {"model_type": "llama", "num_attention_heads": 8}}},
        {"config": {"model_type": "llava", "text_config": NINE_HEADS | {"num_attention_heads": 7}}},
        {"config": {"speculators_config": {}}},
        {"config": {"auto_map": {}}, "flags": {"trust-remote": True}},
        {"flags": {"hf-overrides.num_attention_heads": 8}},
        {"flags": {"hf-over": "{}"}},
        {"flags": {"hf-config-path": "other"}},
        {"flags": {"config-format": "mistral"}},
        {"names": ["params.json"]},
    ],
    ids=str,
)
def test_nothing_is_refused_if_vllm_may_read_another_config(doubt):
    assert causes(**doubt | {"flags": LONG | doubt.get("flags", {})}, tp=2, ep=True) == []


@pytest.mark.parametrize(
    "doubt",
    [
        {"env": {ALLOW_LONG: "1"}},
        {"config": {"rope_scaling": {"type": "linear", "factor": 2}}},
        {"config": {"rope_parameters": {"rope_type": "default", "factor": 2}}},
        {"config": {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}},
        {"config": {"model_max_length": 1 << 20}},
        {"config": {"max_position_embeddings": None}},
        {"config": {"model_type": "gpt_oss"}},
        {"names": ["sentence_bert_config.json"]},
        {"flags": {"max-model-len": "auto"}},
        {"flags": {"max-model-len": -1}},
    ],
    ids=str,
)
def test_a_length_that_may_be_allowed_is_not_refused(doubt):
    assert len(causes(flags=LONG | {"trust-remote-code": True})) == 1
    assert causes(**{"flags": LONG} | doubt) == []


@pytest.mark.parametrize("config", [{"model_type": "mixtral"}, {"moe_num_experts": 4}])
def test_a_model_that_may_have_experts_is_not_refused(config):
    assert causes(config, dp=2, ep=True) == []


@pytest.mark.parametrize(
    ("keys", "of_target", "options"),
    [
        ({"known_failure": KNOWN | {"device": "cuda"}}, {}, {}),
        ({"affected": {"link": "a report"}}, {}, {}),
        ({"plugin_flags": ["npu-graph"]}, {}, {}),
        ({"script": "run.py"}, {}, {}),
        ({"container": {"entrypoint": ["start"]}}, {"image_id": "id"}, {}),
        ({"env": {"PYTHONPATH": "/src"}}, {}, {}),
        ({"mounts": ["/src:/usr/lib/python3/dist-packages/x"]}, {}, {}),
        ({}, {"version": "0.99.0"}, {}),
        ({}, {"version": "0.5.5"}, {}),
        ({}, {"version": "0.26.1.dev3+gabc"}, {}),
        ({}, {"version": "0.26.0+ours"}, {}),
        ({}, {"spec": "image:ours"}, {}),
        ({}, {"spec": "pr:1"}, {}),
        ({}, {"vocabulary": Vocabulary(plugins=frozenset({"vllm-npu"}))}, {}),
        ({}, {}, {"patch": Path("a.patch")}),
        ({}, {}, {"launch_anyway": True}),
    ],
    ids=str,
)
def test_what_may_change_vllm_or_expects_a_failure_is_launched(keys, of_target, options):
    target, settings = Target("0.26.0", "0.26.0+cu129", "", "", {}), Settings.model_construct()
    plain = {"model": "a/b", "known_failure": KNOWN | {"device": "cpu"}}
    assert reason_to_launch(Scenario.model_validate(plain), target, settings, "cuda") is None
    changed = Scenario.model_validate(plain | keys), replace(target, **of_target)
    assert reason_to_launch(*changed, settings.model_copy(update=options), "cuda")


def test_no_case_of_the_catalogue_is_ruled_out():
    files = [file for file in bundled_folder().rglob("*.yaml") if not file.name.startswith("_")]
    scenarios = [case.scenario for file in files for case in load_cases(file)]
    judged = [one for one in scenarios if one.model.name in SHAPES]
    assert judged
    for one in judged:
        model = ModelFiles(SHAPES[one.model.name].config, [])
        assert list(mismatches(model, one.parallel.topology, one.flags, one.env)) == []


def test_a_tiny_model_holds_a_length_with_a_unit(bench):
    (case,) = load_cases(bench.scenario(args={"max-model-len": "32k"}))
    assert context_for(case) == 32_000


@pytest.mark.slow
def test_a_refusal_is_an_error_that_takes_no_device_and_a_red_night(bench, on_double):
    run = on_double("run", with_model(bench), "--night", "n1")
    verdict = run.attempts[0]["verdict"]
    assert (run.code, verdict["outcome"]) == (3, "error")
    assert "ERROR case: bad-config: vLLM 0.32.0 would refuse ../model: its 9" in run.progress
    assert events(Path(run.results, "case"), "placed") == []
    assert main(["report", "--night", "n1"]) != 0


def test_a_search_calls_a_refused_candidate_untestable(scripted):
    def decide(name):
        if name == "b":
            raise WouldNotStart("its 9 attention heads")
        return name >= "d"

    found = scripted(decide, "--versions", "a,b,c,d")
    assert "b" in found.tried
    assert found.code == 0


def test_the_base_of_a_patch_is_launched(bench):
    sides = sides_of([], bench.settings(patch="fix.patch"))
    assert (sides.old.launch_anyway, sides.new.launch_anyway) == (True, False)
    assert not sides_of(["0.26.0", "0.32.0"], bench.settings(vllm="0.32.0")).old.launch_anyway


@pytest.mark.slow
def test_searches_say_why_they_launch_nothing(bench, on_double, bisect):
    file, double = with_model(bench), f"python:{bench.double}"
    older = f"python:{make_environment(bench.folder / 'older', '0.31.0')}"
    for found in (
        on_double("shrink", file),
        on_double("run", file, "--vllm", older),
        bisect(file, "--versions", f"{older},{double}"),
    ):
        assert found.code in (2, 3)
        assert "not divisible by tp=2" in found.progress
    assert not any(events(f.parent, "placed") for f in bench.folder.rglob("events.jsonl"))


@pytest.mark.slow
def test_an_installed_plugin_or_the_option_leaves_it_to_vllm(bench):
    (case,) = load_cases(with_model(bench, outputs={"reference": "one_rank"}))
    assert Session(bench.settings(launch_anyway=True)).run(case).manifest["nodes"]
    environment = make_environment(bench.folder / "env", "0.32.0")
    record = next(environment.glob("lib/*/site-packages")) / "npu-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: npu\nVersion: 1\n")
    settings = bench.settings(vllm=f"python:{environment}")
    with pytest.raises(WouldNotStart):
        Session(settings).prepare(case)
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\nnpu = npu:register\n")
    assert Session(settings).prepare(case).target.vocabulary.plugins == {"npu"}


@pytest.mark.slow
def test_a_hub_model_is_refused_before_its_weights(bench, serve, monkeypatch):
    monkeypatch.setitem(hub.FILES, "config.json", json.dumps(NINE_HEADS).encode())
    monkeypatch.setenv("HF_ENDPOINT", serve(hub.Hub))
    bench.scenario(model="a/open", parallel={"tp": 2})
    assert "9 attention heads" in execute(*bench.command("run", "case")).stdout
    assert list(bench.folder.glob("hub/hub/*/snapshots")) == []
