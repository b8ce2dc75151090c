"""The ways in which a case with several servers, or several API servers, can be smaller."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from harness.core.text import counted
from harness.core.topology import DECODE, PREFILL
from harness.run.parts import without_roles
from harness.scenario.role_writing import server_keys, with_server
from harness.scenario.schema import Scenario
from harness.scenario.sections import ONE_SERVER
from harness.scenario.writing import Keys, keys_of, with_key
from harness.search.shrink.steps import (
    Dimension,
    OrderedSteps,
    RemovableItems,
    ShrinkStep,
    dimensions,
)

_SERVER_OF = {DECODE: "decoder", PREFILL: "prefiller"}
_BALANCING = ("parallel", "load_balancing")


def all_dimensions(keys: Keys, has_experts: bool) -> list[Dimension]:
    """Returns fewer servers first, then what shrinks all alike, and then what shrinks one role."""
    if "roles" not in keys:
        return [*_balancing(keys), *dimensions(keys, has_experts)]
    keys = with_server(keys, DECODE, server_keys(keys, DECODE))
    common = [*_balancing(keys), *dimensions(keys, has_experts)]
    if any("mode" in own for own in keys["roles"].values()):  # it would overrule a common one
        common = [one for one in common if not _sets_the_mode(one, keys)]
    own = (one for role in _SERVER_OF for one in _of_a_role(keys, role))
    return [*_fewer_servers(keys), *common, *own]


def _balancing(keys: Keys) -> Iterator[Dimension]:
    if (internal := with_key(keys, _BALANCING, None)) != keys:
        yield OrderedSteps([ShrinkStep("with internal load balancing", internal)])


def _sets_the_mode(dimension: Dimension, keys: Keys) -> bool:
    if not isinstance(dimension, OrderedSteps):
        return False
    return dimension.steps[0].keys.get("mode") != keys.get("mode")


def _fewer_servers(keys: Keys) -> Iterator[Dimension]:
    decoder, prefiller = (_plain_server(keys, role) for role in _SERVER_OF)
    yield OrderedSteps([ShrinkStep("as one plain server", decoder)])
    if prefiller != decoder:
        yield OrderedSteps([ShrinkStep("as one plain server like the prefiller", prefiller)])
    if "router" in keys:
        yield OrderedSteps([ShrinkStep("without the router", with_key(keys, ("router",), None))])
    for role in _SERVER_OF:
        if fewer := range(1, keys["roles"][role].get("replicas", 1)):
            yield OrderedSteps([_with_replicas(keys, role, count) for count in fewer])


def _plain_server(keys: Keys, role: str) -> Keys:
    """The fault of a rank stays, if it is one of this role's."""
    scenario = Scenario.model_validate(keys)
    plain, fault = keys_of(without_roles(scenario, role)), scenario.fault
    if fault and fault.role == role and fault.rank is not None:
        plain["fault"] = {fault.action: fault.rank}
    for section in ("outputs", "accuracy"):
        if plain.get(section, {}).get("reference") == ONE_SERVER:
            of_a_reference = ("reference", "max_drop")
            plain[section] = {k: v for k, v in plain[section].items() if k not in of_a_reference}
    return plain


def _with_replicas(keys: Keys, role: str, count: int) -> ShrinkStep:
    own = with_key(keys["roles"][role], ("replicas",), count if count > 1 else None)
    smaller, fault = keys | {"roles": keys["roles"] | {role: own}}, keys.get("fault", {})
    if role in fault.values() and fault.get("replica", 0) >= count:
        smaller = with_key(smaller, ("fault", "replica"), count - 1)
    return ShrinkStep(f"with {counted(count, _SERVER_OF[role])}", smaller)


def _of_a_role(keys: Keys, role: str) -> Iterator[Dimension]:
    """Shrinks the role's server as a plain one, with a model and a load that cannot shrink."""
    alone = server_keys(keys, role) | {"model": {"name": "tiny-dense"}}

    def placed(step: ShrinkStep) -> ShrinkStep:
        return ShrinkStep(f"{step.label} in {role}", with_server(keys, role, step.keys))

    for dimension in all_dimensions(alone, has_experts=False):
        if isinstance(dimension, OrderedSteps):
            yield replace(dimension, steps=[*map(placed, dimension.steps)])
            continue

        def without(items: Sequence[Any], plain: RemovableItems = dimension) -> ShrinkStep:
            return placed(plain.without(items))

        yield RemovableItems(f"{dimension.name} in {role}", dimension.items, without)
