from pathlib import Path

import pytest

from harness.core.topology import Topology
from harness.scenario.cases import load_cases
from harness.scenario.schema import Scenario
from harness.search.explore.draws import SetUp, sequences, set_ups

pytestmark = pytest.mark.usefixtures("_short_waits")


@pytest.mark.slow
def test_draws_are_seeded_valid_and_at_the_boundaries():
    args = {"max-num-seqs": 40, "block-size": 32, "max-model-len": 300}
    keys = {"model": "tiny-moe", "parallel": {"dp": 2}, "args": args}
    drawn = sequences(Scenario(**keys), True, 200, "1")
    assert drawn == sequences(Scenario(**keys), True, 200, "1")
    assert drawn != sequences(Scenario(**keys), True, 200, "2")
    loads = Scenario(**keys, load=[load for one in drawn for load in one]).load
    assert {load.pattern for load in loads} >= {"burst", "disconnect", "waves", "one_rank"}
    assert {load.requests for load in loads} >= {8, 9, 39, 40, 41}
    assert {load.prompt_tokens[1] for load in loads} >= {31, 32, 33}
    early = {(load["pattern"], load["requests"]) for one in drawn[:90] for load in one}
    assert {("disconnect", load.requests) for load in loads} <= early
    assert max(load.tokens_per_request for load in loads) == 300


def test_set_ups_begin_with_the_scenarios_own():
    own = SetUp(Topology(dp=2), "eager")
    first, *others = set_ups(own, has_graphs=False, has_experts=False, seed="0")
    assert (first, own in others) == (own, False)
    assert {(one.mode, one.topology.ep) for one in others} == {("eager", False)}
    on_gpus = set_ups(own, has_graphs=True, has_experts=True, seed="0")
    assert {one.mode for one in on_gpus} == {"eager", "graph", "piecewise", "full"}


@pytest.mark.slow
def test_one_server_takes_many_sequences(bench, on_double):
    found = on_double("explore", bench.scenario(), "--max-launches", 1, "--sequences", 4)
    (launch,) = found.launches
    assert (found.code, found.failures, launch["outcome"]) == (0, [], "passed")
    assert launch["sequences"] >= 3
    assert bench.processes() == []


@pytest.mark.slow
def test_it_finds_a_fault_that_needs_a_batch_size_and_a_cancellation(bench, on_double):
    fault = "batches illegal-access:0:cancel-in-17"
    for pattern, requests in (("burst", 17), ("disconnect", 16)):
        load = {"pattern": pattern, "requests": requests, "output_tokens": 33}
        assert bench.run(fault, load=load).verdict.outcome == "passed"
    found = on_double("explore", bench.scenario(fault), "--max-launches", 1, "--max-time", "30m")
    (failure,) = found.failures
    assert (found.code, failure["replays"]) == (1, True)
    loads = load_cases(Path(failure["file"]))[0].scenario.load
    assert ("disconnect", 17) in [(load.pattern, load.requests) for load in loads]
    assert len(loads) <= 8
    (again,) = on_double("run", failure["file"]).attempts
    assert again["verdict"]["root_cause"]["signature"] == failure["signature"]


@pytest.mark.slow
def test_one_failure_in_several_set_ups_is_saved_once(bench, on_double):
    file = bench.scenario("exception:0:first-request")
    found = on_double("explore", file, "--max-launches", 3, "--sequences", 2)
    assert len({str(launch["topology"]) for launch in found.launches}) == 3
    assert [failure["times"] for failure in found.failures] == [3]


@pytest.mark.slow
def test_the_budget_ends_a_load_between_patterns_and_that_is_no_failure(bench, on_double):
    found = on_double("explore", bench.scenario(), "--max-time", 5, "--max-launches", 1)
    assert (found.code, found.launches[0]["outcome"]) == (0, "passed")
    assert 0 < found.launches[0]["sequences"] < 200


def test_a_case_without_a_server_is_refused(bench, on_double):
    found = on_double("explore", bench.scenario(entrypoint="offline"))
    assert (found.code, "no server" in found.progress) == (2, True)
