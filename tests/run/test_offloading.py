"""The offload pattern: a connector has to load evicted prompts back, and unchanged."""

import pytest

from fixtures.edited import Edited
from harness.core.compat.offloading import is_most_of, offloads
from harness.core.errors import CannotRunHere
from harness.run import offloading
from harness.run.load.patterns import for_offloading
from harness.run.requirements import require_features
from harness.scenario.cases import load_cases
from harness.scenario.document import ScenarioError
from harness.scenario.load import Load
from harness.scenario.schema import Scenario
from tests.support import ALL_PASSED, REPOSITORY, cause, events

LOAD = {"pattern": "offload", "requests": 3, "prompt_tokens": 256, "output_tokens": 4}
KEYS = {"args": {"kv-offloading-size": 1}, "load": LOAD}
RECORDED = REPOSITORY / "fixtures/recordings/cpu-0.32.0-offload"


@pytest.fixture
def run(bench, monkeypatch):
    """With a model whose weights pass for real."""
    monkeypatch.setattr(offloading, "_BEFORE_REPEATS", (0, 0))
    (bench.folder / "model").mkdir()
    (bench.folder / "model/config.json").write_text("{}")
    return lambda faults="": bench.run(faults, model="../model", **KEYS)


def test_a_connector_that_is_slow_to_store_passes_on_every_engine(run):
    attempt = run("held-blocks late-store")
    assert attempt.verdict.checks == ALL_PASSED
    assert attempt.verdict.evidence_notes == [
        "The connector loaded 1440 of the 1536 tokens of 6 evicted prompts; "
        "6 had to be evicted and sent more than once"
    ]
    assert sorted(e["engine"] for e in events(attempt.folder, "repeated")) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no-load:1", "was recomputed on DP engine 1; the connector loaded 0 of its 256 tokens"),
        pytest.param(
            "bad-load:1", "from the first on DP engine 1; token 1", marks=pytest.mark.slow
        ),
    ],
)
def test_one_engine_that_does_not_get_its_kv_back_fails(run, fault, words):
    attempt = run(fault)
    assert cause(attempt) == ("kv-transfer", None, "serving")
    assert words in attempt.verdict.root_cause.message
    assert attempt.verdict.checks == ALL_PASSED | {"load": "failed"}
    assert "other instance" not in attempt.verdict.next_steps[0]


@pytest.mark.slow
def test_without_the_pattern_the_result_says_that_nothing_was_checked(bench):
    verdict = bench.run(args=KEYS["args"]).verdict
    assert any(note.startswith("KV offloading: not checked") for note in verdict.stand_ins)


@pytest.mark.parametrize(
    ("connector", "is_named"),
    [("UMBPStoreConnector", True), ("MooncakeStoreConnector", True), ("MooncakeConnector", False)],
)
def test_that_is_said_of_each_connector_with_a_store(connector, is_named):
    assert offloads({"kv-transfer-config": {"kv_connector": connector}}) == is_named


def edited(change, version=None):
    """Real vLLM's healthy run, with a change to the event of its last prompt."""
    recording = Edited(RECORDED, version)
    change(recording.all("repeated")[-1].fields, recording)
    return recording.verdict()


def answer(recording, sending):
    requests = [r for r in recording.all("request") if r.fields["stage"] == "load"]
    return next(r.fields for r in requests if r.fields["number"] == sending["number"])


def shift(recording, sending):
    answer(recording, sending)["logprobs"][0]["logprob"] -= 3


def never_reused(prompt, _):
    for sending in (*prompt["before"], *prompt["after"]):
        sending.update(cached=0, loaded=0)


def never_cached(prompt, recording):
    never_reused(prompt, recording)
    recording.manifest["scenario"]["args"]["enable-prefix-caching"] = False


def second_is_wrongly_loaded_too(prompt, recording):
    prompt["before"][1].update(cached=0, loaded=prompt["after"][0]["loaded"])
    hit_differs_from_prefill(prompt, recording)


def hit_differs_from_prefill(prompt, recording):
    shift(recording, prompt["before"][0])


def uncounted(prompt, _):
    prompt["after"] = [{"number": prompt["after"][0]["number"]}]


def with_nan(prompt, recording):
    answer(recording, prompt["after"][0])["logprobs"][0]["logprob"] = None


def test_real_vllm_passes():
    verdict = Edited(RECORDED).verdict()
    assert (verdict.outcome, verdict.checks) == ("passed", ALL_PASSED)
    assert verdict.evidence_notes[-1].endswith("tokens of 4 evicted prompts")


def test_a_quantized_cache_may_differ_from_the_prefill_as_the_gpus_own_does():
    assert edited(hit_differs_from_prefill).outcome == "passed"


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda p, _: p["after"][0].update(loaded=128), "kv-transfer", "loaded 128 of its"),
        (lambda p, r: shift(r, p["after"][0]), "kv-transfer", "differs from the first"),
        (lambda _, r: r.events.remove(r.first("repeated")), "kv-transfer", "only 3 of 4"),
        (second_is_wrongly_loaded_too, "kv-transfer", "differs from the first"),
        (with_nan, "kv-transfer", "NaN; in an answer from loaded KV"),
        (never_cached, "kv-transfer", "was recomputed"),
        (uncounted, "kv-transfer", "did not count"),
        (never_reused, "machine", "raise prompt_tokens"),
        (lambda p, _: p["after"][0].update(loaded=0, cached=384), "machine", "still had"),
        (lambda p, _: p.update(after=[], reset_error="HTTP 404"), "machine", "reset; HTTP 404"),
    ],
)
def test_what_is_not_shown_never_passes(change, kind, words):
    verdict = edited(change)
    assert verdict.outcome == ("error" if kind == "machine" else "failed")
    assert (verdict.root_cause.kind, words in verdict.root_cause.message) == (kind, True)


def test_a_newer_vllm_without_the_counter_is_not_blamed():
    assert edited(uncounted, "99.0.0").root_cause.kind == "unproven"


def test_the_whole_blocks_of_a_prompt_always_count_as_loaded():
    for tokens in (256, 257, 513, 1024):
        assert all(is_most_of((tokens - 1) // size * size, tokens) for size in range(1, tokens))


def test_each_launch_and_engine_has_its_own_prompts():
    asked = [("a", 0), ("a", 1), ("b", 0)]
    made = [r for seed, engine in asked for r in for_offloading(Load(**LOAD), seed, engine, True)]
    assert len({str(request.body["prompt"][:16]) for request in made}) == 9
    assert {len(request.body["prompt"]) for request in made} == {256}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"kv-transfer-config": '{"kv_connector": "LMCacheConnectorV1"}'}, True),
        ({"kv-transfer-config.kv_connector": "OffloadingConnector"}, True),
        ({"kv-transfer-config": {"kv_connector": "NixlConnector"}}, False),
        ({"cpu-offload-gb": 4}, False),
    ],
)
def test_which_flags_offload(flags, expected):
    assert offloads(flags) is expected


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"args": {}}, "offload needs a connector"),
        ({"load": {"pattern": "offload"}}, "set prompt_tokens"),
        ({"load": LOAD | {"api": "embeddings"}}, "which a pooling model does not give"),
        ({"roles": {"prefill": {}, "decode": {}}}, "the engines of one API server"),
        ({"parallel": {"dp": 2, "load_balancing": "external"}}, "the engines of one API server"),
        ({"entrypoint": "offline"}, "offload needs a server"),
        ({"env": {"VLLM_SERVER_DEV_MODE": 0}}, "which this turns off"),
        ({"shutdown": {"when": "startup"}}, "offloads nothing"),
    ],
)
def test_what_cannot_work_is_refused(bench, keys, words):
    with pytest.raises(ScenarioError, match=words):
        load_cases(bench.scenario(**KEYS | keys))


def test_a_vllm_without_the_counter_is_skipped():
    scenario = Scenario.model_validate(KEYS | {"model": "tiny-dense"})
    with pytest.raises(CannotRunHere, match="prompt tokens by their source"):
        require_features("0.14.1", scenario, "eager", False)
