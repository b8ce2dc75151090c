"""Pooling models from the launch to the verdict, with the test double."""

import json
import sys

import pytest

from harness.analysis.reports.terminal import _pooled
from harness.core.verdict import Outcome
from tests.support import ALL_PASSED, events, judge_again

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_short_waits")]

EMBED = {"api": "embeddings", "requests": 8, "prompt_tokens": 16}
SCORE = EMBED | {"api": "score"}


@pytest.fixture
def model(bench):
    """A folder that counts as having real weights."""
    (folder := bench.folder / "encoder").mkdir()
    (folder / "config.json").write_text('{"architectures": ["BertModel"]}')
    return str(folder)


def test_every_pattern_and_a_stop_under_load_pass(bench, model):
    row = {"input": ["a b", "c"], "dimensions": 4}
    (bench.folder / "rows.jsonl").write_text(json.dumps(row))
    ask = (
        "import sys, urllib.request as u; "
        f"u.urlopen(sys.argv[1] + '/v1/embeddings', {json.dumps(row).encode()})"
    )
    (bench.folder / "ask.py").write_text(ask)
    loads = [
        {"requests": 3},
        {"pattern": "concurrency", "concurrency": 2},
        {"pattern": "poisson", "rate": 500},
        {"pattern": "ramp", "rate": 500},
        {"pattern": "soak", "duration": 0.05},
        {"pattern": "waves", "idle": 0.01},
        {"pattern": "sweep", "sizes": [1, 3]},
        {"pattern": "long_prompts"},
        {"pattern": "shared_prefix", "prefix_tokens": 32},
        {"pattern": "replay", "file": "../rows.jsonl"},
        {"command": [sys.executable, "../ask.py", "{url}"]},
    ]
    loads = [load | {"api": "embeddings"} for load in loads]
    attempt = bench.run(
        model=model, load=loads, outputs={"under_load": "fail"}, shutdown={"when": "load"}
    )
    verdict = attempt.verdict
    assert (verdict.outcome, verdict.checks) == (Outcome.PASSED, ALL_PASSED)
    assert len(verdict.load) == len(loads)
    assert all(figures.throughput > 0 for figures in verdict.load)
    assert _pooled(verdict.outputs) == "8 inputs, up to 0 apart between batches"
    requests = events(attempt.folder, "request")
    assert {request["engine"] for request in requests} == {None}
    assert max(len(json.dumps(request)) for request in requests) < 450  # no vectors


@pytest.mark.parametrize(
    ("fault", "load", "message"),
    [
        ("padding", EMBED, "embeddings differ in a batch from those of the same texts alone; in 3"),
        ("second-engine", SCORE, "the DP engines may disagree"),
        ("crowded", EMBED | {"requests": 16}, "under load from those of the idle server; in 2 of"),
        ("worn-out", EMBED, "embeddings differ after the load from those before it"),
        ("idle-engine", EMBED, "DP engines [1] pooled no tokens"),
    ],
)
def test_a_fault_fails(bench, model, fault, load, message):
    verdict = bench.run(fault, model=model, load=load, outputs={"under_load": "fail"}).verdict
    assert verdict.outcome is Outcome.FAILED
    assert message in verdict.root_cause.message


def test_a_healthy_recording_with_one_thing_changed(bench, model):
    folder = bench.run(model=model, load=EMBED, parallel={}, outputs=True).folder
    healthy = (folder / "events.jsonl").read_text()

    def verdict_if(kind, change):
        rows = [*map(json.loads, healthy.splitlines())]
        change([row for row in rows if row["kind"] == kind][-1])
        (folder / "events.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        verdict = judge_again(folder)
        causes = [cause.message for cause in verdict.causes]
        return f"{verdict.outcome}: {' '.join([*causes, *verdict.evidence_notes])}"

    def request(**changes):
        return verdict_if("request", lambda row: row["pooled"].update(changes))

    def outputs(**changes):
        return verdict_if("pooled-outputs", lambda row: row.update(changes))

    def repeat(place, **changes):
        return verdict_if("pooled-outputs", lambda row: row["repeats"][place].update(changes))

    assert request(flaw="not-finite").startswith("failed: the embedding of an input is NaN")
    assert request(flaw="zero").startswith("failed: the embedding of an input is all zeros")
    assert request(dimensions=8).startswith("failed: an embedding has 8 dimensions, not 16")
    assert request(inputs=999).startswith("failed: an answer's usage counts")
    assert outputs(kind="lost").startswith("failed: the outputs are not on record")
    assert outputs(values=[[1, 0]] * 8) == "failed: every prompt gets the same embedding"
    assert outputs(values=[[1, 0], [1, 0.05]]).startswith("error: the answers to different prompts")
    assert repeat(2, distances=[[0.1], [0], [0]]).startswith("passed: A difference did not repeat")
    assert repeat(2, distances=[[0.1], [0], [0.1]]).startswith("failed: embeddings differ in a")
    assert repeat(3, distances=[[0.1], [0.1]]).startswith("passed: embeddings differ under load")
    manifest = folder / "manifest.json"
    manifest.write_text(
        manifest.read_text().replace('"under_load": "note"', '"under_load": "fail"')
    )
    assert repeat(3, distances=[[0.1], [0.1]]).startswith("failed: embeddings differ under load")
    assert repeat(3, most_in_flight=1).startswith("passed: outputs were not checked among other")
    assert repeat(3, way="batch").startswith("error: outputs were not checked among other")


def test_outputs_that_never_reach_an_engine_do_not_pass(bench, model):
    verdict = bench.run("unbalanced", model=model, load=EMBED, outputs=True).verdict
    assert verdict.outcome is Outcome.ERROR
    assert "the output of DP engines [1] is not checked" in verdict.root_cause.message


def test_a_reference_shows_what_every_answer_has(bench, model):
    keys = {"parallel": {"tp": 2}, "outputs": {"reference": "one_rank"}}
    verdict = bench.run("parallel", model=model, load=EMBED, **keys).verdict
    assert verdict.outcome is Outcome.FAILED
    assert verdict.root_cause.message.startswith("embeddings differ from the reference's; in 8 of")


def test_a_tiny_model_is_converted_and_meets_a_fault_busy(bench):
    attempt = bench.run(load=SCORE, args={"convert": "classify"}, outputs=True, fault={"kill": 1})
    command = " ".join(attempt.manifest["nodes"][0]["command"])
    assert "--runner pooling" in command
    assert "--convert" not in command
    assert (attempt.verdict.outcome, attempt.verdict.outputs) == (Outcome.PASSED, None)
    assert "only their form was checked" in attempt.verdict.evidence_notes[0]


def test_a_pooling_model_without_its_api_takes_no_device(bench, model):
    attempt = bench.run(model=model)
    assert "write `api: embeddings` or `api: score`" in attempt.verdict.root_cause.message
    assert events(attempt.folder, "spawned") == []
