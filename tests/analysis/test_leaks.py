"""Leaks under load, in made-up samples."""

import math
import random

import pytest

from fixtures.nights import record
from fixtures.soaks import LIMIT, MB, add_samples, soak
from harness.analysis.checks.growth import growth_of
from harness.analysis.reports.attempt import Attempt
from harness.search.subjects import BugFilter, as_trial

SECONDS = 600
LEAKS = {
    "steady": lambda t: t,
    "steps": lambda t: 60 * (t // 60),
    "few steps": lambda t: 150 * (t // 130),
    "under a sawtooth": lambda t: t + 20 * (t % 45),
    "late": lambda t: 3 * max(0, t - 420),
    "very late": lambda t: 50 * max(0, t - 550),
    "speeding up": lambda t: 1000 * math.exp((t - 600) / 15),
    "late, after a spike": lambda t: 10 * max(0, t - 500) + 3000 * (200 < t < 203),
    "beside a large step": lambda t: t + 5000 * (t > 300),
    "after garbage is freed": lambda t: 2 * t + 3000 * (t < 300),
    "slowing": lambda t: 40 * math.sqrt(t),
}
NO_LEAKS = {
    "flat": lambda t: 0,
    "filled in the warm-up": lambda t: 20 * min(t, 140),
    "filled after it": lambda t: 5 * min(t, 400),
    "nearly full": lambda t: 3000 * (1 - math.exp(-t / 100)),
    "one step": lambda t: 2000 * (t > 330),
    "one late step": lambda t: 2000 * (t > 560),
    "a short fill": lambda t: 50 * min(30, max(0, t - 500)),
    "a step at the end": lambda t: 2000 * (t > 595),
    "a step, and spikes": lambda t: 500 * (t > 300) + 500 * (t % 100 > 97),
    "a sawtooth": lambda t: 30 * (t % 101),
    "a long sawtooth": lambda t: 5 * ((t + 1) % 150),
    "given back": lambda t: 5 * t * (t < 590),
    "shrinking": lambda t: -t,
}


def lasting(course, seed):
    noise, times = random.Random(seed), range(SECONDS // 4, SECONDS)
    return growth_of(times, [course(t) + noise.expovariate(1 / 10) for t in times]).lasting


@pytest.mark.parametrize("name", LEAKS | NO_LEAKS)
def test_growth_lasts_only_in_a_leak(name):
    course = (LEAKS | NO_LEAKS)[name]
    assert {lasting(course, seed) > 200 for seed in range(3)} == {name in LEAKS}


def test_steady_growth_is_measured_in_full():
    growth = growth_of(range(100), range(0, 500, 5))
    assert growth == (495, 495, 99)


@pytest.fixture
def judged(tmp_path):
    def judged(gains=None, seconds=120, keys=LIMIT, **more):
        folder = tmp_path / str(len([*tmp_path.iterdir()]))
        record(folder, "0.32.0", soak(seconds, **keys))
        return add_samples(folder, gains, **more)

    return judged


def leak(name, rate=5, what="memory"):
    return {(name, what): lambda t: rate * t * (MB if what == "memory" else 1)}


@pytest.mark.parametrize(
    ("name", "keys", "rank", "words"),
    [
        ("rank1", LIMIT, 1, "a rank's host memory keeps growing; rank1 gained 5.0 MB/s during the"),
        ("rank0", {"load": LIMIT}, 0, "5.0 MB/s during the burst load, 445 MB in 89 s after the"),
        ("api-server0", LIMIT, None, "an API server's memory keeps growing; api-server0 gained"),
        ("engine0", LIMIT, None, "an engine's memory keeps growing; engine0 gained"),
        ("GPU-1", LIMIT, 1, "GPU memory keeps growing; GPU 1 (rank1) gained 5.0 MB/s"),
    ],
)
def test_a_leak_fails_the_load_and_is_named(judged, name, keys, rank, words):
    verdict = judged(leak(name), keys=keys)
    (cause,) = verdict.causes
    assert (verdict.outcome, cause.kind, cause.rank) == ("failed", "resource-leak", rank)
    assert [check for check, status in verdict.checks.items() if status != "passed"] == ["load"]
    assert words in cause.message
    assert [(f.rate, f.samples[0] < f.samples[-1]) for f in verdict.memory if f.growth] == [
        (5 * MB, True)
    ]


def test_the_signature_is_that_of_what_leaks_and_not_of_the_rank_or_the_rate(judged):
    both = judged(leak("rank0") | leak("rank1", 9)).root_cause
    other = judged(leak("rank0", 700), 50, {"load": LIMIT}).root_cause
    assert (both.rank, both.ranks, both.signature) == (1, [0, 1], other.signature)
    assert len({both.signature, *judged(leak("GPU-0") | leak("engine0")).signatures}) == 3


def test_growth_within_the_limit_passes(judged):
    verdict = judged(leak("rank1", 2))
    assert (verdict.outcome, verdict.evidence_notes) == ("passed", [])
    assert len(verdict.memory) == 6


def test_touching_what_was_mapped_before_passes_with_a_note(judged):
    verdict = judged(leak("rank1") | {("rank1", "mapped"): lambda _: 0})
    (note,) = verdict.evidence_notes
    assert (verdict.outcome, note[:21]) == ("passed", "rank1 grew by 445 MB ")


def test_mapping_without_touching_passes(judged):
    assert judged({("rank1", "mapped"): lambda t: 64 * MB * t}).outcome == "passed"


@pytest.mark.parametrize(
    ("name", "what", "words"),
    [
        ("rank1", "memory", "rank1 gained 2.0 MB/s"),
        ("api-server0", "files", "open files keeps growing; api-server0 gained 2 a second"),
        ("rank0", "threads", "threads keeps growing; rank0 gained 2 a second"),
        ("server", "processes", "processes keeps growing; the server gained 2 a second"),
    ],
)
def test_clear_growth_is_a_note_without_a_limit_and_fails_with_one(judged, name, what, words):
    free = judged(leak(name, 2, what), 80, {})
    assert (free.outcome, [words in note for note in free.evidence_notes]) == ("passed", [True])
    bound = judged(leak(name, 2, what), 80, {"limits": {"memory_growth": "50MB"}})
    assert (bound.outcome, words in bound.root_cause.message) == ("failed", True)


def test_the_sockets_of_a_growing_queue_are_no_leak(judged):
    assert judged({("api-server0", "files"): lambda t: 9 * t * (t < 120)}).outcome == "passed"


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"seconds": 20}, "the load took 20.0 s of the 30 s that it needs"),
        ({"seconds": 20, "keys": {"load": LIMIT}}, "the burst load took 20.0 s"),
        ({"unsampled": ["rank1"]}, "too few samples of rank1"),
        ({"unsampled": ["GPU-0"]}, "too few samples of a GPU"),
    ],
)
def test_a_limit_that_could_not_fail_is_an_error(judged, how, words):
    verdict = judged(**how)
    cause = verdict.root_cause
    assert (verdict.outcome, cause.kind, verdict.checks["load"]) == ("error", "machine", "error")
    assert (words in cause.message, verdict.next_steps) == (True, [])
    # A search must not take it for the bug, or for a machine that keeps failing.
    trial = as_trial("new", Attempt("case", {}, verdict), BugFilter(any_failure=True))
    assert (trial.result, trial.others) == ("untestable", [])


def test_a_limit_that_could_not_fail_hides_no_leak(judged):
    verdict = judged(leak("rank0"), unsampled=["rank1"])
    assert (verdict.outcome, verdict.root_cause.kind) == ("failed", "resource-leak")
    assert ["too few samples of rank1" in note for note in verdict.evidence_notes] == [True]


@pytest.mark.parametrize(("end", "outcome"), [(110, "passed"), (999, "failed")])
def test_a_helper_leaks_only_if_it_stays(judged, end, outcome):
    helper = {("server", "processes"): lambda t: t < end}
    assert judged(helper | leak("helper")).outcome == outcome


IDLE = {"engine": 0, "running": 0, "waiting": 0, "kv_usage": 0.0, "kv_usage_before": 0.0}
CONNECTOR = {"args": {"kv_transfer_config": {"kv_connector": "NixlConnector"}}}


@pytest.mark.parametrize(
    ("gauges", "keys", "outcome", "words"),
    [
        ([IDLE], {}, "passed", ""),
        ([IDLE | {"kv_usage": 0.01, "kv_usage_before": 0.01}], {}, "passed", ""),
        ([IDLE | {"running": 2}], {}, "failed", "has 2 requests running and 0 waiting after 8 s"),
        ([IDLE | {"waiting": 1}], CONNECTOR, "failed", "and 1 waiting"),
        ([IDLE | {"kv_usage": 1e-6}], {}, "failed", "holds 0.0001% of its KV cache"),
        ([IDLE | {"kv_usage": 0.5}], CONNECTOR, "passed", "a KV connector may hold them"),
        ([], {}, "passed", "Not checked whether requests or KV blocks stay"),
    ],
)
def test_what_an_idle_engine_holds(judged, gauges, keys, outcome, words):
    verdict = judged(seconds=4, keys=keys, idle=gauges)
    said = "".join([*verdict.evidence_notes, *(cause.message for cause in verdict.causes)])
    assert (verdict.outcome, words in said, bool(said)) == (outcome, True, bool(words))
