"""Steps on the test double, from a scenario to its verdict, its exploration and its bundle."""

import json
from pathlib import Path

import pytest

from fixtures.bundles import make_environment
from fixtures.edited import Edited
from harness.run import steps
from harness.scenario.cases import load_cases
from tests.repro.test_bundle import reproduce, unzipped
from tests.support import ALL_PASSED, events

pytestmark = pytest.mark.usefixtures("_short_waits")
LONG = {"requests": 4, "prompt_tokens": 16, "output_tokens": 64}
RELOAD = [{"pause": "keep"}, "reset_weights", "reload_weights", "resume"]
ADAPTER = [{"load_adapter": "own=../model"}, {"unload_adapter": "own"}]
DEEP_SLEEP = [{"sleep": 2}, {"wake_up": "weights"}, "reload_weights", "wake_up"]


@pytest.fixture
def keys(bench, monkeypatch):
    """A scenario's keys, with a model that the harness takes for real, and for an adapter."""
    monkeypatch.setattr(steps, "_SHORTEST_HOLD", 0.05)
    (model := bench.folder / "model").mkdir()
    for name in ("config.json", "adapter_config.json"):
        (model / name).write_text("{}")
    outputs = {"prompts": ["one", "two"], "tokens": 2, "under_load": "off"}
    return lambda *loads: {"model": str(model), "outputs": outputs, "load": [*loads]}


def during(*own):
    return LONG | {"during": [*own]}


def before(*own):
    return {"requests": 1, "before": [*own]}


def test_every_step_of_the_cpu_passes_on_a_healthy_server(bench, keys):
    pauses = [during({"pause": mode}, "resume") for mode in ("abort", "wait")]
    loads = [*pauses, during(*RELOAD), before("reset_prefix_cache", *ADAPTER)]
    attempt = bench.run("awaits-steps", **keys(*loads))
    (note,) = attempt.verdict.evidence_notes
    assert (attempt.verdict.checks, "open during a step" in note) == (ALL_PASSED, True)
    pausing = [one for one in attempt.verdict.steps if one.step.startswith("pause")]
    assert [(one.open_requests > 0, one.aborted > 0) for one in pausing] == [
        (True, True),
        (True, False),
        (True, False),
    ]
    assert len(attempt.verdict.steps) == 11
    probes = [r for r in events(attempt.folder, "request") if r.get("purpose") == "outputs"]
    assert {(r["engine"], r.get("cached_tokens")) for r in probes} == {(0, None), (1, None)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "load", "kind", "words"),
    [
        ("bad-reload", during(*RELOAD), "wrong-output", "on DP engine 1"),
        ("skips-reload:1", before("reload_weights"), "step-failed", "rank 1 has not logged"),
        ("fails-resume", before("pause", "resume"), "step-failed", "/resume answered HTTP 500"),
        ("leaky-pause", before("pause", "resume"), "step-failed", "did not stop generation"),
        ("ignores-unload_lora_adapter", before(*ADAPTER), "step-failed", "is still serving"),
        ("idle-adapter", before(*ADAPTER), "step-failed", "an adapter without effect"),
        ("adapter-in-base", before(*ADAPTER), "wrong-output", "after [load_adapter: own]"),
    ],
)
def test_a_step_that_goes_wrong_fails(bench, keys, fault, load, kind, words):
    cause = bench.run(f"awaits-steps {fault}", **keys(load)).verdict.root_cause
    assert (cause.kind, words in cause.message) == (kind, True), cause.message


@pytest.mark.slow
def test_each_api_server_of_an_external_balancer_takes_the_steps(bench, keys):
    parallel = {"dp": 2, "load_balancing": "external"}
    attempt = bench.run("awaits-steps", **keys(during(*RELOAD)), parallel=parallel)
    assert attempt.verdict.checks == ALL_PASSED
    assert events(attempt.folder, "step")[0]["states"] == [True, True]
    run = Edited(attempt.folder)
    run.without_lines("Reloading and processing weights", node=1)
    assert "rank 1 has not logged a reload" in run.verdict().root_cause.message


@pytest.mark.slow
def test_a_step_that_hangs_is_named(bench, keys):
    timeouts = {"stall": 2, "shutdown": 2}
    attempt = bench.run("hangs-in-resume", **keys(before("pause", "resume")), timeouts=timeouts)
    cause = attempt.verdict.root_cause
    assert (cause.kind, "the step resume did not return" in cause.message) == ("hang", True)


@pytest.mark.slow
def test_a_newer_vllm_may_reject_requests_while_it_is_paused(bench, keys):
    newer = {"vllm": f"python:{make_environment(bench.folder / 'env', '0.33.0')}"}
    load = during("pause", "resume") | {"pattern": "concurrency", "requests": 5, "concurrency": 4}
    attempt = bench.run("awaits-steps", newer, **keys(load))
    assert attempt.verdict.checks == ALL_PASSED
    held = [r for r in events(attempt.folder, "request") if r.get("purpose") == "held"]
    assert ["Generation is paused" in r["error"] for r in held] == [True, True]


@pytest.mark.slow
def test_sleep_has_to_free_the_gpus_memory(bench, keys, simulate_gpus):
    simulate_gpus(1)
    own = keys(before(*DEEP_SLEEP)) | {"parallel": {}, "mode": "eager"}
    healthy = bench.run("", {"device": "cuda"}, **own).verdict
    assert (healthy.checks, healthy.steps[0].freed) == (ALL_PASSED, 8 << 30)
    cause = bench.run("keeps-memory", {"device": "cuda"}, **own).verdict.root_cause
    assert "the step sleep did not free GPU memory" in cause.message


@pytest.mark.slow
def test_a_bundles_script_takes_the_steps(bench, keys, ask):
    attempt = bench.run(
        "awaits-steps bad-reload", **keys(before("pause", "resume"), during(*RELOAD))
    )
    folder = unzipped(ask, attempt)
    sent = json.loads((folder / "requests.json").read_text())
    assert [step["path"] for one in sent for step in one.get("steps", ())][2] == "/pause?mode=keep"
    model = {"old": 'CASE["model"], help', "new": f"{str(bench.folder / 'model')!r}, help"}
    shown = reproduce(bench, folder, **model)
    assert (shown.returncode, "is not the idle server's" in shown.stdout) == (1, True), shown.stdout
    assert reproduce(bench, folder, "bad-reload", "healed").returncode == 0


@pytest.mark.slow
def test_explore_finds_the_step_and_drops_the_others(bench, keys, on_double):
    file = bench.scenario("bad-reload", **keys(before("pause", "resume")), parallel={})
    found = on_double("explore", file, "--max-launches", 1, "--sequences", 2)
    (failure,) = found.failures
    names = [step.name for step in load_cases(Path(failure["file"]))[0].scenario.steps]
    assert failure["replays"]
    assert names == ["reload_weights"]
