"""The steps that an exploration draws, and those that a shrink leaves out."""

from pathlib import Path

from harness.scenario.schema import Scenario
from harness.scenario.steps import VALUES
from harness.scenario.writing import keys_of, valid_scenario
from harness.search.explore.step_draws import possible_steps, sequences_with_steps
from harness.search.shrink.load_steps import step_groups, without_steps

KEYS = {"model": "a/b", "args": {"lora-modules": ["sql=o/r"], "max-model-len": 300}}


def test_drawn_steps_are_seeded_of_every_kind_and_can_all_work():
    scenario = Scenario(**KEYS)
    possible = possible_steps(scenario, lambda _: True)
    drawn = sequences_with_steps(scenario, possible, False, 30, "1")
    assert drawn == sequences_with_steps(scenario, possible, False, 30, "1")
    whole = valid_scenario(KEYS | {"load": [load for one in drawn for load in one]}, Path())
    assert {step.name for step in whole.steps} == {*VALUES, "load_adapter", "unload_adapter"}
    assert {bool(load.during) for load in whole.load} == {True, False}


def test_only_steps_that_can_run_here_are_drawn():
    def can_run(load):
        return valid_scenario({"model": "tiny-moe", "load": load}, Path()) and "sleep" not in str(
            load
        )

    names = {step.name for step in possible_steps(Scenario(model="tiny-moe"), can_run)}
    assert names == {"pause", "resume", "reset_prefix_cache"}


def test_steps_that_need_each_other_are_left_out_together():
    steps = [
        {"load_adapter": "a=o/r"},
        "pause",
        "reload_weights",
        "resume",
        {"unload_adapter": "a"},
    ]
    deep = [{"sleep": 2}, {"wake_up": "weights"}, "reload_weights", "wake_up"]
    loads = keys_of(Scenario(model="a/b", load=[{"during": steps}, {"before": deep}]))["load"]
    groups = step_groups(loads)
    assert [group.label for group in groups] == [
        "[reload_weights] during load 1",
        "[pause: abort, resume] during load 1",
        "[load_adapter: a, unload_adapter: a] during load 1",
        "[sleep: 2, wake_up: weights, reload_weights, wake_up] before load 2",
    ]
    for group in groups:
        fewer = Scenario(model="a/b", load=without_steps(loads, [group]))
        assert len(fewer.steps) == 9 - len(group.places)
    assert without_steps(loads, groups) == [{}, {}]
