"""Outputs under load, from a scenario to its verdict, its shrinking and its bundle."""

import sys
from collections import Counter
from pathlib import Path

import pytest

from fixtures.bundles import make_environment
from harness.run.load import patterns
from harness.run.load.probes import Probe, Probes
from harness.scenario.cases import load_cases
from harness.scenario.load import Load
from harness.scenario.sections import Outputs
from tests.repro.test_bundle import reproduce, unzipped
from tests.support import ALL_PASSED, cause, events

pytestmark = pytest.mark.usefixtures("_short_waits")
FAULT = "crowded wrong-token"  # on the last engine, in batches of more than five
CLIENT = """
import json, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor
body = {"prompt": [5] * 9, "max_tokens": 2, "stream": True, "cache_salt": "own"}
ask = lambda _: urllib.request.urlopen(sys.argv[1] + "/v1/completions", json.dumps(body).encode())
list(ThreadPoolExecutor(8).map(lambda n: ask(n).read(), range(int(sys.argv[2]))))
"""


def mixed(load, engines=2, can_salt=True):
    probes = Probes(Outputs(), [*range(engines)], 4096, can_salt)
    context = patterns.PatternContext("0", Path(), engines, True, 4096)
    plain, probed = patterns.batches(load, context), probes.mixed_into(load, context, 0, 0)
    return [[list(batch.requests) for batch in some] for some in (plain, probed)]


@pytest.mark.parametrize(
    "keys",
    [
        {"requests": 20},
        {"pattern": "concurrency", "requests": 50},
        {"pattern": "poisson", "rate": 5},
        {"pattern": "waves", "waves": 2},
        {"pattern": "sweep"},
        {"pattern": "long_prompts"},
        {"pattern": "shared_prefix"},
        {"pattern": "disconnect"},
    ],
)
def test_probes_keep_a_patterns_batches_and_times_and_reach_every_engine(keys):
    plain, probed = mixed(Load(**keys))
    assert [[r.at for r in batch] for batch in probed] == [[r.at for r in b] for b in plain]
    assert isinstance(probed[-1][-1], Probe)
    assert {r.engine for batch in probed for r in batch if isinstance(r, Probe)} == {0, 1}
    others = [r for batch in probed for r in batch if not isinstance(r, Probe)]
    assert len({r.body["cache_salt"] for r in others}) == 1  # not cached, but they can share


def test_a_pinned_pattern_keeps_its_engines():
    for load in (Load(pattern="sweep"), Load(pattern="one_rank", dp_rank=1)):
        plain, probed = ([[r.engine for r in batch] for batch in some] for some in mixed(load))
        assert probed == plain


def test_probes_are_cached_only_under_the_idle_servers_salt():
    probes = [r for r in mixed(Load(requests=90), engines=1)[1][0] if isinstance(r, Probe)]
    salts = Counter(p.body["cache_salt"] for p in probes if not p.labels["is_cached"])
    assert (set(salts.values()), "idle" in salts) == ({1}, False)
    assert {p.body["cache_salt"] for p in probes if p.labels["is_cached"]} == {"idle"}
    assert len({("marker" in p.labels, p.labels["is_cached"]) for p in probes}) == 4
    assert not any("cache_salt" in r.body for r in mixed(Load(), can_salt=False)[1][0])


def test_a_long_load_gets_few_probes_and_a_long_ramp_only_its_end():
    _, (batch,) = mixed(Load(pattern="concurrency", requests=10_000, prompt_tokens=1))
    assert sum(isinstance(request, Probe) for request in batch) < 400
    (plain,), (batch,) = mixed(Load(pattern="ramp", requests=600, rate=1))
    assert (plain[-1].at > 1000, round(batch[-1].at), len(batch)) == (True, 60, 59)


@pytest.mark.parametrize("context", [64, 128, 256, 4096])
def test_the_long_prompts_fit_the_context(context):
    (alone, _) = Probes(Outputs(), [None], context, True).when_idle(None)
    assert max(2 * len(r.body["prompt"].split()) for r in alone.requests) + 32 <= context


@pytest.fixture
def keys(bench):
    """With a model whose weights pass for real."""
    (bench.folder / "model").mkdir()
    (bench.folder / "model/config.json").write_text('{"num_experts": 8}')

    def keys(under_load="fail", requests=12, **more):
        outputs = {"under_load": under_load, "tokens": 3, "prompts": ["a", "b"]}
        load = {"requests": requests, "prompt_tokens": 1, "output_tokens": 1}
        return {"model": "../model", "outputs": outputs, "load": load} | more

    return keys


@pytest.mark.slow
def test_a_fault_of_large_batches_passes_the_idle_check_and_fails_under_load(bench, keys):
    assert bench.run(FAULT, **keys("off")).verdict.under_load is None
    light = bench.run(FAULT, **keys(requests=5)).verdict
    assert (light.checks, light.evidence_notes, light.under_load.most_in_flight) == (
        ALL_PASSED,
        [],
        5,
    )

    attempt = bench.run(FAULT, **keys())
    assert cause(attempt) == ("wrong-output", None, "serving")
    for words in ("DP engine 1,", "12 requests in flight", "token 2 has the id 202, not 102"):
        assert words in attempt.verdict.root_cause.message
    assert attempt.verdict.load[0].requests == 12  # the probes stay out of its figures

    noted = bench.run(FAULT, **keys("note")).verdict
    assert (noted.outcome, "differ from the idle" in noted.evidence_notes[0]) == ("passed", True)


@pytest.mark.slow
def test_dummy_weights_get_no_probes_and_cannot_pass_the_check(bench, keys):
    attempt = bench.run(**keys("note", stand_in="tiny-moe"))
    assert {r["stage"] for r in events(attempt.folder, "request")} == {"startup", "load", "outputs"}
    assert "dummy weights" in bench.run(**keys(stand_in="tiny-moe")).verdict.reason


@pytest.mark.slow
def test_probes_go_beside_the_users_own_client_and_are_not_taken_for_its_work(bench, keys):
    def run(faults, requests):
        load = {"command": [sys.executable, "-c", CLIENT, "{url}", str(requests)]}
        return bench.run(faults, **keys(load=load))

    assert "differ from the idle server's" in run(FAULT, 120).verdict.root_cause.message
    healthy = run("crowded", 40)
    assert healthy.verdict.checks == ALL_PASSED
    assert events(healthy.folder, "pattern-done")[0]["tokens"] == 80
    assert "generated nothing" in run("", 0).verdict.root_cause.message


@pytest.mark.slow
def test_shrink_finds_the_least_load(bench, keys, on_double):
    found = on_double("shrink", bench.scenario(FAULT, **keys(requests=8, parallel={"dp": 1})))
    assert load_cases(Path(found.file))[0].scenario.load[0].requests == 6


@pytest.mark.slow
def test_bisect_finds_the_release(bench, keys, bisect):
    versions = [f"python:{make_environment(bench.folder / v, v)}" for v in ("0.20.0", "0.21.0")]
    bench.scenario("crowded wrong-token@0.21.0", **keys())
    found = bisect("case", "--versions", ",".join(versions), "--confidence", 0.6)
    assert (found.first_bad, "under load" in found.error["summary"]) == (versions[1], True)


@pytest.mark.slow
def test_explore_saves_the_sequence_that_shows_it(bench, keys, on_double):
    file = bench.scenario(FAULT, **keys(requests=1))
    found = on_double("explore", file, "--max-launches", 1, "--sequences", 2)
    (failure,) = found.failures
    loads = load_cases(Path(failure["file"]))[0].scenario.load
    assert (failure["replays"], len(loads) <= 4) == (True, True)
    assert max(load.requests for load in loads) > 5


@pytest.mark.slow
def test_a_bundles_script_shows_it_without_the_harness(bench, keys, ask):
    folder = unzipped(ask, bench.run(FAULT, **keys()))
    assert "check outputs" not in (folder / "issue.md").read_text()
    model = {"old": 'CASE["model"], help', "new": f"{str(bench.folder / 'model')!r}, help"}
    shown = reproduce(bench, folder, **model)
    assert (shown.returncode, "token 2 has the id 202" in shown.stdout) == (1, True)
    assert reproduce(bench, folder, FAULT, "crowded").returncode == 0
    assert reproduce(bench, folder, "crowded", "no-logprobs").returncode == 125
