"""No timeout of vLLM, torch or Ray runs out before the scenario's own."""

from itertools import pairwise
from pathlib import Path

import pytest

from harness.core.compat.options import Vocabulary
from harness.core.gpus import Gpu
from harness.core.plan import Allocation
from harness.core.target import Target
from harness.run.planner import make_plan
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.targets.models import ReadyModel

READY, STEP = "VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
V0_STEP, WATCHDOG = "VLLM_ENGINE_ITERATION_TIMEOUT_S", "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"
NCCL, GLOO = "--distributed-timeout-seconds", "--cpu-distributed-timeout-seconds"
COORDINATOR = "--data-parallel-coordinator-startup-timeout-seconds"
RAY_GET, RAY_SUBMIT = "RAY_CGRAPH_get_timeout", "RAY_CGRAPH_submit_timeout"
NAMES = (READY, STEP, V0_STEP, WATCHDOG, NCCL, GLOO, COORDINATOR, RAY_GET, RAY_SUBMIT)
EVERYTHING = Vocabulary(frozenset(flag[2:] for flag in (NCCL, GLOO, COORDINATOR)))
DEFAULTS = {READY: 960, STEP: 960, WATCHDOG: 960, NCCL: 1800, COORDINATOR: 960}


def raised(version="0.36.0", device="cuda", vocabulary=EVERYTHING, shell=None, **keys):
    """What every node of the plan is given."""
    case = Case("c", Path("c.yaml"), Scenario(**{"model": "a/b", "parallel": {"dp": 2}} | keys))
    target = Target("t", version, "python", "vllm", {}, vocabulary=vocabulary)
    gpus = [Gpu(index, f"GPU-{index}", "H", 1, "1", "9.0") for index in (0, 1)]
    allocation = Allocation(device, gpus if device == "cuda" else [], [0], [1, 2, 3], "name")
    plan = make_plan(case, target, ReadyModel("a/b", "/m", True), allocation, shell or {})
    found = []
    for node in plan.nodes:
        words = node.arguments.get("flags", node.command)
        given = node.env | dict(pairwise(words))
        found.append({name: int(given[name]) for name in NAMES if name in given})
    assert all(other == found[0] for other in found)
    return found[0]


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_default_startup_is_not_undercut(nodes):
    assert raised(nodes=nodes) == DEFAULTS


def test_a_long_startup_raises_all_of_them():
    assert raised(timeouts={"startup": "1h"}) == dict.fromkeys([*DEFAULTS, GLOO], 3660)


def test_a_long_stall_raises_only_those_of_a_step():
    expected = dict.fromkeys([STEP, WATCHDOG, NCCL, GLOO], 3660)
    assert raised(timeouts={"startup": 30, "stall": "1h"}) == expected


def test_none_is_shortened():
    assert raised(timeouts={"startup": 30, "stall": 30}) == {}
    assert raised(timeouts={"startup": 450}) == {STEP: 510, WATCHDOG: 600, COORDINATOR: 510}


def test_the_longest_duration_is_one_that_vllm_takes():
    assert max(raised(timeouts={"startup": "1000h"}).values()) * 1000 < 2**31


@pytest.mark.parametrize(
    ("version", "names"),
    [
        ("0.9.1", {V0_STEP}),
        ("0.10.2", {V0_STEP, STEP}),
        ("0.13.0", {STEP}),
        ("0.17.1", {STEP, READY}),
        ("0.21.0", {STEP, READY, NCCL}),
        ("0.34.0", {STEP, READY, NCCL, GLOO}),
        ("0.37.0.dev5+g1234567", {STEP, READY, NCCL, GLOO, COORDINATOR}),
    ],
)
def test_a_version_gets_only_its_own(version, names):
    assert raised(version, timeouts={"startup": "1h"}).keys() == {WATCHDOG, *names}


def test_what_a_newer_vllm_has_dropped_is_not_passed():
    vocabulary = Vocabulary(frozenset({"seed"}), variables=frozenset({STEP}))
    assert raised("99.0.0", vocabulary=vocabulary) == {STEP: 960, WATCHDOG: 960}


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"parallel": {}}, {READY, STEP}),
        ({"parallel": {"tp": 2}}, {READY, STEP, NCCL, WATCHDOG}),
        ({"device": "cpu"}, {READY, STEP, COORDINATOR}),
        ({"entrypoint": "offline"}, {READY, STEP, NCCL, WATCHDOG}),
        ({"fault": {"kill": 1}}, {READY, COORDINATOR}),
    ],
)
def test_a_case_gets_only_those_that_it_needs(keys, names):
    assert raised(**keys).keys() == names


def test_a_frozen_rank_is_still_found_within_the_stall():
    assert raised(fault={"freeze": 1}) == {READY: 960, COORDINATOR: 960, STEP: 60}


@pytest.mark.parametrize(("version", "seconds"), [("0.32.0", 960), ("0.33.0", None)])
def test_rays_compiled_graphs(version, seconds):
    found = raised(version, parallel={"tp": 2}, args={"distributed-executor-backend": "ray"})
    assert (found.get(RAY_GET), found.get(RAY_SUBMIT)) == (seconds, seconds)


def test_the_users_own_values_are_kept():
    found = raised(env={READY: 5}, args={"distributed_timeout_seconds": 6}, shell={STEP: "7"})
    assert found == DEFAULTS | {READY: 5, NCCL: 6, STEP: 7}
