"""Putting launches together: the nodes of one server, its replicas, and prefill with decode."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.core.compat.flags import PARALLEL_FLAGS, RESERVED_FLAGS
from harness.core.compat.transfer import KV_ROLES
from harness.core.topology import DECODE, PREFILL
from harness.scenario.importing.commands import Commands
from harness.scenario.importing.launch import Gap, ImportedLaunch, count
from harness.scenario.importing.unknowns import UNKNOWN, in_words
from harness.scenario.roles import is_transfer_flag

_RANKS = ("node-rank", "data-parallel-rank", "data-parallel-start-rank")
_OF_ONE_PROCESS = re.compile(
    r'"(?:engine_id|kv_port|kv_rank|http_port|endpoint|lmcache_rpc_port)\\?": [^,}]*'
)
_EXECUTOR, _DP_BACKEND = "distributed-executor-backend", "data-parallel-backend"


@dataclass
class Deployment:
    """What one scenario is made of: a server, or a prefiller and then a decoder."""

    servers: list[ImportedLaunch]

    @property
    def source(self) -> str:
        return " and ".join(dict.fromkeys(one.source for one in self.servers))


def deployments_of(launches: list[ImportedLaunch], commands: Commands) -> list[Deployment]:
    """Groups launches. Partial ones count only if there is no complete one."""
    launches = [one for one in launches if one.is_whole or one.flags.get("model")] or launches
    for launch in launches:
        launch.role = launch.role or _role_of(launch, commands.roles_by_port)
    servers = _with_replicas(_with_workers(launches))
    deployments = [*_paired(servers)]
    for one in deployments:
        for server in one.servers:
            _count_nodes(server, commands.ray_workers, has_roles=len(one.servers) > 1)
    for server in (one.servers[0] for one in deployments if len(one.servers) == 1):
        if server.role and _transfer_config(server):
            server.assumed.append(
                f"the {server.role} server alone, since the text has no other role"
            )
        if server.replicas > 1:
            server.left_out.append(
                f"{server.replicas} replicas: they share nothing, so one is tested"
            )
    return deployments


def _transfer_config(launch: ImportedLaunch) -> str:
    return " ".join(str(value) for name, value in launch.flags.items() if is_transfer_flag(name))


def _role_of(launch: ImportedLaunch, by_port: dict[str, str]) -> str | None:
    config = _transfer_config(launch)
    if not (config or launch.can_transfer):
        return None
    for name in (config, *reversed(launch.names)):
        named = [
            r for r, kv in KV_ROLES.items() if kv in name or (name != config and r in name.lower())
        ]
        if len(named) == 1:
            return named[0]
        if name == config and (role := by_port.get(str(launch.flags.get("port")))):
            return role
    return None


def _is_worker(launch: ImportedLaunch) -> bool:
    has_rank = any(count(launch.flags.get(flag)) for flag in _RANKS)
    return launch.is_worker or has_rank or launch.flags.get("headless") is True


def _settings(launch: ImportedLaunch) -> dict[str, Any]:
    """Returns the flags that the nodes and replicas of one server have in common."""
    common = (name for name in launch.flags if name not in RESERVED_FLAGS or name == "model")
    return {
        name: _OF_ONE_PROCESS.sub("", json.dumps(launch.flags[name], sort_keys=True, default=str))
        for name in common
    }


def _with_workers(launches: list[ImportedLaunch]) -> list[ImportedLaunch]:
    """Folds each further node into its head, whose flags and variables all nodes then get."""
    heads = [one for one in launches if not _is_worker(one)]
    for worker in filter(_is_worker, launches):
        alike = [
            head
            for head in heads
            if all(
                head.flags.get(key) == worker.flags.get(key) for key in ("model", *PARALLEL_FLAGS)
            )
            or (worker.is_worker and head.source == worker.source)
            if head.role == worker.role or not worker.role
        ]
        if not alike:
            heads.append(worker)
            continue
        head = next((one for one in alike if one.source == worker.source), alike[0])
        head.condition, own = "", _settings(head)
        differing = [f"--{k}" for k, v in _settings(worker).items() if own.get(k) != v]
        head.note_further_node(worker, differing)
    return heads


def _with_replicas(launches: list[ImportedLaunch]) -> list[ImportedLaunch]:
    servers: dict[str, ImportedLaunch] = {}
    for launch in launches:
        is_told_apart = launch.role or not _transfer_config(launch)
        shared = {k: v for k, v in launch.env.items() if not re.search("PORT|DEVICES|HOST", k)}
        port = None if is_told_apart else launch.flags.get("port")
        key = json.dumps(
            [launch.role, _settings(launch), shared, port, launch.image], sort_keys=True
        )
        first = servers.setdefault(key, launch)
        places = [(one.flags.get("port"), one.env, one.names[:1]) for one in (first, launch)]
        if launch.condition or first.condition:  # both sides of a branch start the same
            first.condition = "" if first is not launch else first.condition
        elif places[0] != places[1]:
            first.replicas += launch.replicas
    return [*servers.values()]


def _paired(servers: list[ImportedLaunch]) -> Iterator[Deployment]:
    rest = list(servers)
    while rest:
        first = rest.pop(0)
        partners = [one for one in rest if _can_pair(first, one)]
        if not partners:
            yield Deployment([first])
            continue
        second = next((one for one in partners if one.role), partners[0])
        rest = [one for one in rest if one is not second]
        if not (first.role or second.role):
            first.assumed.append("the first of two servers with a connector is the prefiller")
        is_in_order = first.role != DECODE and second.role != PREFILL
        pair = [first, second] if is_in_order else [second, first]
        pair[0].role, pair[1].role = PREFILL, DECODE
        yield Deployment(pair)


def _can_pair(first: ImportedLaunch, second: ImportedLaunch) -> bool:
    if first.flags.get("model") != second.flags.get("model") and not (first.role and second.role):
        return False
    if first.role or second.role:
        can_both = all(
            one.role or one.can_transfer or _transfer_config(one) for one in (first, second)
        )
        return can_both and first.role != second.role
    have_nixl = all("Nixl" in _transfer_config(one) for one in (first, second))
    return have_nixl and first.flags.get("port") != second.flags.get("port")


def _count_nodes(launch: ImportedLaunch, ray_workers: list[str], has_roles: bool) -> None:
    """Sets `nodes` from vLLM's own flags, or else from the job, the group of pods or Ray."""
    flags = launch.flags
    dp, tp, pp = (count(flags.get(name, 1)) for name in [*PARALLEL_FLAGS][:3])
    given, local = flags.get("nnodes"), flags.get("data-parallel-size-local")
    group = launch.nodes or (len(ray_workers) + 1 if ray_workers else None)
    if group is not launch.nodes and any(ray_workers):
        launch.assumed.append("a node for each `ray start` in the text")
    is_native = given is not None or local is not None
    if count(given):
        nodes = count(given)
    elif (each := count(local)) and dp and given is None and (each < dp or not group):
        nodes = dp // each if dp % each == 0 else dp + 1  # which no scenario can have
    elif isinstance(group, str) or (group is None and UNKNOWN in f"{given}{local}"):
        cause = f"the text does not give {in_words(f'{group}{given}{local}') or 'their number'}"
        launch.gaps.append(Gap("the nodes", cause, ("nodes",), f"{group}{given}{local}"))
        return
    else:
        nodes = group or 1
        if dp and tp and pp and launch.gpus_per_node and (group or launch.fills_nodes):
            needed = math.ceil(dp * tp * pp / launch.gpus_per_node)
            nodes = needed if launch.fills_nodes else min(nodes, needed)
        if dp and tp and pp and dp * tp * pp == 1:
            nodes = 1
    if isinstance(group, int) and nodes and nodes < group:
        launch.left_out.append(f"{group - nodes} of {group} nodes: one server's ranks need no more")
    gpus = (launch.gpus_per_node or 0) * (nodes or 1)
    if dp and tp and pp and 0 < gpus < dp * tp * pp and not is_native:
        cause = f"the text has GPUs for {gpus} of {dp * tp * pp} ranks"
        launch.gaps.append(Gap("the nodes", cause, ("nodes",)))
    if not nodes or nodes == 1:
        return
    launch.keys["nodes"] = nodes
    if not (is_native or has_roles or dp != 1 or {_EXECUTOR, _DP_BACKEND} & flags.keys()):
        flags[_EXECUTOR] = "ray"
        launch.assumed.append("Ray, since no flag of vLLM's own spreads the engine over the nodes")
