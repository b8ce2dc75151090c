"""How many ports a case needs, and which of them each of its servers has."""

from typing import NamedTuple

from harness.scenario.schema import Scenario

BLOCK = 16  # offline DP counts on from its master port


class ServerPorts(NamedTuple):
    """The ports of one server, as offsets from the case's first."""

    first: int  # a block of its own, for HTTP, the DP handshake and torch.distributed
    api_servers: int  # one for each further node that serves HTTP
    side_channels: int  # one for each DP engine
    end: int


def ports_of_servers(scenario: Scenario) -> list[ServerPorts]:
    """Lays out the ports of `scenario.replicas`. A router's block follows the last."""
    found, first = [], 0
    for replica in scenario.replicas:
        parallel = replica.scenario.parallel
        has_more = replica.role or parallel.load_balancing != "internal"
        more = 2 * parallel.dp if has_more else 0
        end = first + BLOCK + more + -more % BLOCK
        found.append(ServerPorts(first, first + BLOCK, first + BLOCK + parallel.dp, end))
        first = end
    return found


def port_blocks(scenario: Scenario) -> int:
    return ports_of_servers(scenario)[-1].end // BLOCK + bool(scenario.router)
