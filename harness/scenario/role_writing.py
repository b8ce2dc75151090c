"""Changing the keys of one role's server, for a search that varies a case with roles."""

from harness.core.topology import DECODE, PREFILL
from harness.scenario.roles import ROLE_KEYS
from harness.scenario.schema import Scenario
from harness.scenario.writing import Keys, keys_of

_BY_ENTRY = ("args", "env")


def server_keys(keys: Keys, role: str) -> Keys:
    """Returns those keys of a role's server that a role can set, its own and the common ones."""
    own = keys_of(Scenario.model_validate(keys).of_role(role))
    return {key: own[key] for key in ROLE_KEYS if key in own}


def with_server(keys: Keys, role: str, server: Keys) -> Keys:
    """Gives one role's server other keys, and leaves the other's as they are.

    What both then have in common stands beside `roles`, so no role has to take anything back.
    """
    servers = {name: server_keys(keys, name) for name in (PREFILL, DECODE)} | {role: server}
    joined = {key: value for key, value in keys.items() if key not in ROLE_KEYS}
    roles: Keys = {
        name: {key: value for key, value in keys["roles"][name].items() if key not in ROLE_KEYS}
        for name in servers
    }
    common, own = split_common(servers)
    joined |= common
    roles = {name: roles[name] | own[name] for name in servers}
    return joined | {"roles": roles}


def split_common(servers: dict[str, Keys]) -> tuple[Keys, dict[str, Keys]]:
    """Returns the keys that both roles' servers have in common, and the rest of each."""
    shared: Keys = {}
    roles: dict[str, Keys] = {name: {} for name in servers}
    for key in ROLE_KEYS:
        first, second = values = [one.get(key) for one in servers.values()]
        common = first if first == second else None
        if key in _BY_ENTRY:
            common = {k: v for k, v in (first or {}).items() if (second or {}).get(k) == v}
            values = [{k: v for k, v in (own or {}).items() if k not in common} for own in values]
        shared |= {key: common} if common else {}
        for name, value in zip(servers, values, strict=True):
            roles[name] |= {key: value} if value and value != common else {}
    return shared, roles
