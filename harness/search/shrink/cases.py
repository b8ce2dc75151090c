"""The cases that a shrink's steps make, and which of them one server can run."""

from dataclasses import replace

from harness.scenario.cases import Case
from harness.scenario.mix import controls_of
from harness.scenario.schema import Scenario
from harness.scenario.step_needs import adapters_of_steps, env_for_steps, flags_for_steps
from harness.scenario.values import written_secrets
from harness.scenario.writing import valid_scenario
from harness.search.shrink.roles import all_dimensions
from harness.search.shrink.steps import Dimension, ShrinkStep
from harness.search.subjects import can_take_further_loads
from harness.targets.models import context_for


def case_of(whole: Case, step: ShrinkStep, *further: ShrinkStep) -> Case:
    """Returns the step's case, whose server goes on with the loads of `further`."""
    scenario, *others = (Scenario.model_validate(one.keys) for one in (step, *further))
    loads = tuple(other.load for other in others)
    return replace(whole, id=whole.file.stem, scenario=scenario, further_loads=loads)


class StepCases:
    """Answers questions about steps, each only once, since the search is replayed often."""

    def __init__(self, whole: Case, version: str, has_experts: bool) -> None:
        self._whole, self._version, self._has_experts = whole, version, has_experts
        self._scenarios: dict[str, Scenario | None] = {}
        self._dimensions: dict[str, list[Dimension]] = {}

    def is_valid(self, step: ShrinkStep) -> bool:
        if (name := step.name) not in self._scenarios:
            self._scenarios[name] = valid_scenario(step.keys, self._whole.file.parent)
        return self._scenarios[name] is not None

    def scenario(self, step: ShrinkStep) -> Scenario:
        return self._scenarios.get(step.name) or Scenario.model_validate(step.keys)

    def dimensions(self, step: ShrinkStep) -> list[Dimension]:
        if (name := step.name) not in self._dimensions:
            self._dimensions[name] = all_dimensions(step.keys, self._has_experts)
        return self._dimensions[name]

    def can_follow(self, first: ShrinkStep, step: ShrinkStep) -> bool:
        """Returns whether the step's load is the same test on the server of `first`."""
        can_take = (can_take_further_loads(self.scenario(x), self._version) for x in (first, step))
        return all(can_take) and self._server_of(first) == self._server_of(step)

    def _server_of(self, step: ShrinkStep) -> object:
        scenario = self.scenario(step)
        return [
            step.keys | {"load": None},
            # A tiny model is made with a context that fits the load.
            scenario.model.is_tiny and context_for(replace(self._whole, scenario=scenario)),
            scenario.checks_offloading,  # its server has more endpoints
            controls_of(scenario.load),  # the judge numbers them over all loads
            [of(scenario) for of in (flags_for_steps, env_for_steps, adapters_of_steps)],
            written_secrets(step.keys),  # the recording masks those of its first load
        ]
