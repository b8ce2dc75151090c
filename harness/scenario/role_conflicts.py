"""Mistakes in a scenario with roles, a router or several API servers."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.core.compat.flags import canonical_flag
from harness.core.compat.transfer import KV_ROLES, SIDE_CHANNEL_PORT, TRANSFER_FLAG
from harness.core.text import did_you_mean
from harness.core.topology import DECODE, PREFILL
from harness.scenario.document import KeyPath
from harness.scenario.roles import ROUTER_VALUES, transfer_config_in
from harness.scenario.schema import Scenario
from harness.scenario.sections import ONE_SERVER
from harness.scenario.values import names_in

_Conflict = tuple[KeyPath, str]
# One client speaks to every server.
_COMMON = {"args": ("api-key", "served-model-name"), "env": ("VLLM_API_KEY",)}
_OF_ONE_SERVER = "so the harness chooses it for each; remove it"


def role_conflicts(
    scenario: Scenario, folder: Path, of_a_server: Callable[[Scenario], Iterator[_Conflict]]
) -> Iterator[_Conflict]:
    """Yields the conflicts of each server, at the role's own key if it has one."""
    yield from _lost_rank(scenario)
    if not scenario.roles:
        yield from of_a_server(scenario)
        yield from _without_roles(scenario)
        return
    for role, own in scenario.roles.model_dump().items():
        server = scenario.of_role(role)
        for path, cause in (
            *of_a_server(server),
            *_connector(role, server, own.get("replicas", 1)),
        ):
            is_own = path[0] in own and (path[1:] == () or path[1] in own[path[0]])
            is_common = not own.keys() - {"replicas"} or path[0] in ("mounts", "container")
            yield (
                ("roles", role, *path) if is_own else path,
                cause if is_common else f"for the role {role}, {cause}",
            )
        for section, names in _COMMON.items():
            for name in own.get(section, {}):
                if name in names or canonical_flag(name) in names:
                    cause = f"{section}.{name} is the same for all roles; write it beside `roles`"
                    yield ("roles", role, section, name), cause
    yield from _whole_case(scenario)
    yield from _fault(scenario)
    yield from _router(scenario, folder)


def load_balancing_conflicts(scenario: Scenario) -> Iterator[_Conflict]:
    how, dp, nodes = scenario.parallel.load_balancing, scenario.parallel.dp, scenario.nodes
    if how == "internal":
        return
    cause = None
    if dp == 1:
        cause = "it needs DP engines to balance; raise parallel.dp"
    elif scenario.entrypoint != "serve":
        cause = "only a server balances load; remove it, or the entrypoint"
    elif scenario.uses_ray:
        cause = "each node starts its own engines, and none through Ray; use the mp back end"
    elif how == "hybrid" and (nodes == 1 or dp < 2 * nodes):
        cause = "vLLM keeps it only with several `nodes` of at least two DP engines each"
    elif nodes > dp:
        cause = f"each engine must lie on one node, so {dp} engines take at most {dp} `nodes`"
    if cause:
        yield ("parallel", "load_balancing"), f"parallel.load_balancing is {how}, but {cause}"


def _without_roles(scenario: Scenario) -> Iterator[_Conflict]:
    if scenario.router:
        yield ("router",), "a router goes in front of prefill and decode; add `roles`"
    if (fault := scenario.fault) and fault.role:
        yield ("fault", fault.action), f"fault.{fault.action}: there are no `roles`; name a rank"
    for key in ("outputs", "accuracy"):
        if (section := getattr(scenario, key)) and section.reference == ONE_SERVER:
            cause = "this case is one server itself; choose another reference"
            yield (key, "reference"), f"{key}.reference: {cause}"


def _connector(role: str, server: Scenario, replicas: int) -> Iterator[_Conflict]:
    path = ("args", TRANSFER_FLAG)
    if server.uses_ray:
        yield ("args",), "roles have no Ray clusters of their own; use the mp back end"
    if SIDE_CHANNEL_PORT in server.env:
        cause = f"env.{SIDE_CHANNEL_PORT} differs from server to server, {_OF_ONE_SERVER}"
        yield ("env", SIDE_CHANNEL_PORT), cause
    try:
        config = transfer_config_in(server.args) or {}
    except ValueError as error:
        yield path, f"args.{TRANSFER_FLAG} {error}"
        return
    other = KV_ROLES[DECODE if role == PREFILL else PREFILL]
    if config.get("kv_role") == other:
        cause = f"makes the {role} server a {other}; remove `kv_role`, which each role gets"
        yield path, f"args.{TRANSFER_FLAG} {cause}"
    if "engine_id" in config and replicas > 1:
        yield path, f"args.{TRANSFER_FLAG} gives all replicas one `engine_id`; remove it"
    if not isinstance(config.get("kv_connector_extra_config", {}), dict):
        yield path, f"args.{TRANSFER_FLAG}: `kv_connector_extra_config` must be a JSON object"


def _whole_case(scenario: Scenario) -> Iterator[_Conflict]:
    if scenario.pooling_api:
        yield ("roles",), "roles: a pooling model generates nothing, so it has no decoder"
    if scenario.requires.gpus:
        yield ("requires", "gpus"), "each role gets a GPU for each rank; remove requires.gpus"


def _fault(scenario: Scenario) -> Iterator[_Conflict]:
    if not (fault := scenario.fault):
        return
    if not fault.role:
        fix = f"write {{{fault.action}: {DECODE}, rank: {fault.victim_rank}}}"
        yield ("fault", fault.action), f"fault.{fault.action}: each role has its own ranks; {fix}"
        return
    replicas = [one for one in scenario.replicas if one.role == fault.role]
    ranks = replicas[0].scenario.parallel.topology.world_size
    for key, count in (("replica", len(replicas)), ("rank", ranks)):
        if (getattr(fault, key) or 0) >= count:
            yield ("fault", key), f"fault.{key}: the {key}s of {fault.role} are 0 to {count - 1}"


def _lost_rank(scenario: Scenario) -> Iterator[_Conflict]:
    if not (fault := scenario.fault) or fault.victim_rank is None:
        return
    victim = scenario.of_role(fault.role) if fault.role and scenario.roles else scenario
    if (how := victim.parallel.load_balancing) != "internal":
        cause = f"all of vLLM has to end after losing a rank, but with {how} load balancing"
        fix = "remove its `rank`" if fault.role else "remove one of them"
        yield ("fault",), f"fault: {cause} the other API servers may go on; {fix}"


def _router(scenario: Scenario, folder: Path) -> Iterator[_Conflict]:
    if isinstance(router := scenario.router, list):
        yield from ((("router",), f"router: {cause}") for cause in _command(router, folder))
    for index, load in enumerate(scenario.load if router else ()):
        if load.pattern == "one_rank":
            cause = "load: one_rank cannot choose its engine through a router; remove one of them"
            yield ("load", index, "pattern"), cause


def _command(words: list[str], folder: Path) -> Iterator[str]:
    names = re.findall(r"(?<!\$)\{(\w+)\}", " ".join(words))
    if "port" not in names:
        yield 'the command is not told where to listen; add "{port}" to it'
    for name in (one for one in names if one not in ROUTER_VALUES):
        yield f"{{{name}}} is not filled in; {did_you_mean(name, ROUTER_VALUES)}"
    for name in names_in(words):
        yield f"${{{name}}} is filled in only in `args` and `env`; write its value"
    # An absolute path or a program's name need exist only where the case runs.
    program = words[0]
    is_own = not os.path.isabs(program) and (program.endswith(".py") or "/" in program)
    if is_own and not os.path.isfile(folder / program):
        yield f"there is no file {folder / program}"
