"""A search's further loads on a server that stays healthy."""

import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.recording.format import EventKind
from harness.core.recording.reader import Recording
from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.search.subjects import can_take_further_loads
from tests.support import judge_again

LOAD = {"requests": 4, "prompt_tokens": 16, "output_tokens": 4}


@pytest.fixture
def launch(bench, _short_waits):
    """Launches a case for up to four loads, and gives its verdict and the loads that it got."""

    def run(faults, options=None, **keys):
        (case,) = load_cases(bench.scenario(faults, **{"parallel": {}} | keys))
        case = replace(case, further_loads=(case.scenario.load,) * 3)
        attempt = Session(bench.settings(**options or {})).run(case)
        assert judge_again(attempt.folder) == attempt.verdict
        assert bench.processes() == []
        return attempt.verdict, 1 + len(Recording(attempt.folder).all(EventKind.NEXT_LOAD))

    return run


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_healthy_server_gets_every_load_with_its_outputs(launch, simulate_gpus, device):
    simulate_gpus(2)
    load = [LOAD, {"pattern": "one_rank", "dp_rank": 1, **LOAD}]
    verdict, loads = launch("", {"device": device}, parallel={"dp": 2}, load=load, outputs={})
    assert (verdict.outcome, loads) == ("passed", 4)
    assert [figures.requests for figures in verdict.load] == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["exception", "traceback", "illegal-access"])
def test_each_load_is_prefilled_anew_and_none_follows_a_failure(launch, fault):
    """The server survives the traceback."""
    verdict, loads = launch(f"prefix-cache {fault}:0:prefill-10")
    assert (verdict.outcome, loads) == ("failed", 3)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["short-output", "corrupted", "counts-errors"])
def test_what_only_the_judge_sees_ends_the_loads_too(launch, fault):
    verdict, loads = launch(fault)
    assert (verdict.outcome, loads) == ("failed", 1)


@pytest.mark.slow
def test_the_stop_of_a_kept_server_is_judged(launch):
    verdict, loads = launch("segfault:0:shutdown")
    assert (verdict.outcome, verdict.checks["shutdown"], loads) == ("failed", "failed", 4)


@pytest.mark.slow
def test_a_replay_sends_the_same_loads_and_a_bundle_says_that_it_does_not(launch, on_double, ask):
    launch("prefix-cache exception:0:prefill-10")
    (recording,) = Path("results").glob("*/case*")
    assert on_double("run", recording).replay["shown"] == 1
    with zipfile.ZipFile(ask("bundle", recording).bundle) as bundle:
        assert "A search sent this server 3 loads" in bundle.read("issue.md").decode()


@pytest.mark.parametrize(
    ("keys", "version", "can"),
    [
        ({}, "0.10.0", True),
        ({}, "0.9.2", False),
        ({"load": {"pattern": "command", "command": ["true"]}}, "0.32.0", False),
        ({"load": {"limits": {"ttft": 1}}}, "0.32.0", False),
        ({"model": "gpt2", "outputs": {"reference": "one_rank"}}, "0.32.0", False),
        ({"shutdown": {"when": "load"}}, "0.32.0", False),
        ({"entrypoint": "offline"}, "0.32.0", False),
    ],
)
def test_which_servers_are_kept(bench, keys, version, can):
    (case,) = load_cases(bench.scenario(**keys))
    assert can_take_further_loads(case.scenario, version) is can
