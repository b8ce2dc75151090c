"""Decode context parallelism, from the scenario to its proof."""

import json
from dataclasses import replace
from io import BytesIO

import pytest

from fixtures.catalogue_models import SHAPES
from fixtures.edited import Edited
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.checks.startup import topology_problems
from harness.analysis.log_files.source import Source
from harness.analysis.logs.rules import built_in_rules
from harness.core.compat.flags import DCP_FLAG
from harness.core.compat.model_config import ModelFiles, mismatches
from harness.core.errors import CannotRunHere
from harness.core.recording.format import Event
from harness.core.topology import Topology
from harness.nightly.setting import traits_of
from harness.repro.importing.report import read_report
from harness.run.requirements import require_features, require_setting
from harness.scenario.cases import load_cases
from harness.scenario.document import ScenarioError
from harness.scenario.importing.draft import Draft
from harness.scenario.schema import Scenario
from harness.scenario.writing import with_topology
from harness.search.explore.draws import SetUp, set_ups
from harness.search.shrink.steps import OrderedSteps, dimensions
from harness.targets.models import common_topology
from harness.targets.tiny_models import tiny_files
from tests.support import ALL_PASSED, REPOSITORY, cause

CUDA = {"device": "cuda"}
RECORDED = REPOSITORY / "fixtures/recordings/unhealthy/sim-0.36.0-tp2-dcp2-interrupted"
NEEDS = "the scenario needs dcp=2, but"
STATED = "decode_context_parallel_size=2, "


def test_it_reaches_vllm_and_the_reports(bench, simulate_gpus):
    simulate_gpus(2)
    attempt = bench.run(options=CUDA, parallel={"tp": 2, "dcp": 2}, mode="eager")
    assert attempt.verdict.checks == ALL_PASSED
    assert str(attempt.topology) == "dp=1 tp=2 pp=1 dcp=2 ep=off"
    assert {"with DCP", "with dcp=2"} <= {*traits_of(attempt.manifest)}


def test_a_size_under_args_gets_the_proof_too(bench, simulate_gpus):
    simulate_gpus(2)
    attempt = bench.run("no-dcp", CUDA, parallel={"tp": 2}, args={"dcp": 2}, mode="eager")
    assert cause(attempt) == ("wrong-topology", None, "startup")
    assert attempt.verdict.root_cause.message == "the scenario needs dcp=2, but vLLM ran with 1"
    assert "dcp" not in attempt.manifest["scenario"]["parallel"]


def reworded(*changes, version=None):
    """The CUDA build's startup, with other words in its log and its processes' titles."""
    recording = Edited(RECORDED, version)
    # The run was interrupted as it answered its first request.
    recording.events.append(Event(recording.first("listening").time, "ready", {}))
    for old, new in changes:
        assert old in recording.text
        recording._lines = [replace(x, text=x.text.replace(old, new)) for x in recording._lines]
        for event in recording.all("process"):
            event.fields["title"] = event.fields["title"].replace(old, new)
    return recording


def problems(recording):
    return [
        (p.kind, p.message) for p in topology_problems(RecordedRun(recording, built_in_rules()))
    ]


def test_the_cuda_build_shows_it():
    assert problems(reworded()) == []


def test_the_cuda_build_without_it_fails():
    recording = Edited(RECORDED.parents[1] / "sim-0.36.0-dp2-ep-graph")
    recording.manifest["topology"]["dcp"] = 2
    root = recording.verdict().root_cause
    assert (root.kind, root.message) == ("wrong-topology", f"{NEEDS} vLLM ran with 1")


@pytest.mark.parametrize(
    ("change", "words", "on_a_newer"),
    [
        ((STATED, ""), "vLLM logged no DCP size", "unproven"),  # its arguments still show it
        (("_DCP1", ""), "rank1 is in no DCP group", "unproven"),
        (("_DCP1", "_DCP0"), "rank1 is TP rank 1, DCP rank 0", "wrong-topology"),
    ],
)
def test_the_log_has_to_show_it(change, words, on_a_newer):
    assert problems(reworded(change)) == [("wrong-topology", f"{NEEDS} {words}")]
    assert [kind for kind, _ in problems(reworded(change, version="99.0.0"))] == [on_a_newer]


def test_an_older_release_shows_it_with_the_size_of_its_kv_cache():
    recording = reworded((STATED, ""))
    line = "INFO 01-01 00:00:00 [a.py:1] Multiplying the GPU KV cache size by the dcp_world_size 2."
    assert problems(recording.says(recording.top(), line, at=1)) == []


def test_it_must_not_run_unasked():
    recording = reworded()
    del recording.manifest["topology"]["dcp"]
    assert problems(recording)[0][1] == "the scenario needs dcp=1, but vLLM ran with 2"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"parallel": {"dp": 2, "dcp": 2}}, "make tp a multiple of dcp"),
        ({"parallel": {"tp": 4, "dcp": 2}, "args": {"dcp": 4}}, "contradicts parallel.dcp"),
    ],
)
def test_validate_refuses(bench, keys, words):
    with pytest.raises(ScenarioError, match=words):
        load_cases(bench.scenario(**keys))


def test_it_is_skipped_where_it_cannot_run():
    scenario = Scenario.model_validate({"model": "tiny-moe", "parallel": {"tp": 2, "dcp": 2}})
    with pytest.raises(CannotRunHere, match="needs GPUs"):
        require_setting(scenario, scenario.model, "cpu", False)
    with pytest.raises(CannotRunHere, match="lacks --decode-context-parallel-size"):
        require_features("0.10.1", scenario, "eager", False)
    keys = {"model": "a/b", "stand_in": "tiny-moe", "parallel": {"tp": 2}, "args": {DCP_FLAG: 2}}
    released = Scenario.model_validate(keys)
    require_setting(released, released.stand_in, "cpu", False)  # it runs without the flag


def refusals(config, tp, dcp):
    return [*mismatches(ModelFiles(config, ()), Topology(tp=tp, dcp=dcp), {}, {})]


def test_without_mla_the_kv_heads_limit_it():
    four_kv_heads = SHAPES["RedHatAI/Qwen3-235B-A22B-FP8-dynamic"].config
    assert refusals(four_kv_heads, 8, 2) == []
    assert refusals(four_kv_heads, 8, 4)[0].endswith("set parallel.dcp to at most 2")
    assert "needs a tp of at least 8, not 4" in refusals(four_kv_heads, 4, 2)[0]
    assert refusals(SHAPES["deepseek-ai/DeepSeek-R1"].config, 8, 8) == []


@pytest.mark.parametrize(("tp", "dcp"), [(2, 2), (4, 2), (6, 3), (8, 8), (12, 4)])
def test_a_tiny_model_fits(tp, dcp):
    config = tiny_files("tiny-moe", Topology(tp=tp, dcp=dcp), 64)["config.json"]
    assert refusals(config, tp, dcp) == []
    assert config["num_attention_heads"] // config["num_key_value_heads"] % dcp == 0


def test_one_tiny_model_fits_both_roles():
    roles = {"prefill": {"parallel": {"tp": 2, "dcp": 2}}, "decode": {"parallel": {"tp": 4}}}
    common = common_topology(Scenario.model_validate({"model": "tiny-moe", "roles": roles}))
    assert refusals(tiny_files("tiny-moe", common, 64)["config.json"], 2, 2) == []


def test_shrinking_keeps_sizes_that_the_model_allows():
    keys = {"model": {"name": "tiny-moe"}, "parallel": {"tp": 8, "dcp": 4}}
    ordered = [one for one in dimensions(keys, True) if isinstance(one, OrderedSteps)]
    steps = {step.label: step.keys.get("parallel") for one in ordered for step in one.steps}
    assert steps["with TP 4 and DCP 2"] == {"tp": 4, "dcp": 2}
    assert steps["with TP 2 and DCP 1"] == {"tp": 2}
    assert (steps["with DCP 1"], steps["with DCP 2"]) == ({"tp": 8}, {"tp": 8, "dcp": 2})
    released = {"parallel": {"tp": 8}, "args": {"dcp": 8}}
    assert with_topology(released, Topology(tp=4))["args"] == {"dcp": 4}


def test_exploring_draws_it_on_and_off():
    drawn = set_ups(SetUp(Topology(tp=4, dcp=2), "eager"), False, False, "0")
    sizes = {(one.topology.tp, one.topology.dcp) for one in drawn}
    assert sizes == {(4, 2), (8, 4), (1, 1), (2, 1), (4, 1), (8, 1)}


@pytest.mark.parametrize(
    ("text", "parallel", "args"),
    [
        ("vllm serve a/b -tp 8 -dcp 4", {"tp": 8, "dcp": 4}, {}),
        ("vllm serve a/b -tp 2 -dcp 4", {"tp": 2}, {DCP_FLAG: 4}),  # as vLLM was given it
        (RECORDED / "combined.log", {"tp": 2, "dcp": 2}, None),
    ],
)
def test_importing(tmp_path, text, parallel, args):
    content = text.encode() if isinstance(text, str) else text.read_bytes()
    keys = Draft(read_report(Source("text", BytesIO(content)), tmp_path, None), None).keys
    assert keys["parallel"] == parallel
    assert keys["args"] == args if args is not None else DCP_FLAG not in json.dumps(keys)
