"""Leaving out a load's steps, such as a pause with its resume."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.scenario.load import STEP_KEYS
from harness.scenario.steps import belonging_together, step_from
from harness.scenario.writing import Keys


class StepGroup(NamedTuple):
    """Steps of one pattern that are left out together."""

    pattern: int
    key: str
    places: tuple[int, ...]
    label: str


def step_groups(loads: Sequence[Keys]) -> list[StepGroup]:
    groups = []
    for index, load in enumerate(loads):
        for key in STEP_KEYS:
            steps = [*map(step_from, load.get(key, ()))]
            for places in belonging_together(steps):
                names = ", ".join(str(steps[place]) for place in places)
                groups.append(
                    StepGroup(index, key, (*places,), f"[{names}] {key} load {index + 1}")
                )
    return groups


def without_steps(loads: Sequence[Keys], groups: Sequence[StepGroup]) -> list[Keys]:
    gone = {(group.pattern, group.key, place) for group in groups for place in group.places}
    fewer = [dict(load) for load in loads]
    for index, load in enumerate(fewer):
        for key in STEP_KEYS:
            own = enumerate(load.pop(key, ()))
            if kept := [step for place, step in own if (index, key, place) not in gone]:
                load[key] = kept
    return fewer
