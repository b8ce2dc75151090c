"""Exploring a case with roles: each set-up varies one role, and leaves the other as it is."""

from dataclasses import replace
from itertools import chain, zip_longest

from harness.core.topology import DECODE, PREFILL
from harness.run.requirements import mode_on
from harness.scenario.role_writing import server_keys, with_server
from harness.scenario.schema import Scenario
from harness.scenario.writing import Keys, with_topology
from harness.search.explore.draws import SetUp, set_ups


def set_ups_of(scenario: Scenario, device: str, has_experts: bool, seed: str) -> list[SetUp]:
    """Returns the scenario's own set-up, and then the others, of both roles in turn."""

    def around(server: Scenario, role: str | None) -> list[SetUp]:
        own = SetUp(server.parallel.topology, mode_on(device, server))
        drawn = set_ups(own, device == "cuda", has_experts, seed + (role or ""))
        return [replace(one, role=role) for one in drawn]

    if not scenario.roles:
        return around(scenario, None)
    decode, prefill = (around(scenario.of_role(role), role) for role in (DECODE, PREFILL))
    return [*filter(None, chain(*zip_longest(decode, prefill[1:])))]


def with_set_up(keys: Keys, set_up: SetUp) -> Keys:
    server = server_keys(keys, set_up.role) if set_up.role else keys
    server = with_topology(server, set_up.topology) | {"mode": set_up.mode}
    return with_server(keys, set_up.role, server) if set_up.role else server


def as_requests_meet_it(scenario: Scenario) -> Scenario:
    """Gives the limits that a request has to keep within, and the edges that it can reach."""
    if not scenario.roles:
        return scenario
    whole, prefiller = scenario.for_clients, scenario.of_role(PREFILL).flags
    flags = whole.flags | {k: v for k, v in prefiller.items() if k == "max-num-batched-tokens"}
    lengths = (own.get("max-model-len") for own in (flags, prefiller))
    if known := [length for length in lengths if type(length) is int and length > 0]:
        flags["max-model-len"] = min(known)
    return whole.model_copy(update={"args": flags})
