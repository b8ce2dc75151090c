"""Ray on several nodes: the private cluster's commands, and the flags that spread vLLM over it."""

import json
import secrets
from dataclasses import replace
from typing import Any

from harness.backends.agent.supervisor.evidence import SCRATCH
from harness.backends.agent.supervisor.scratch import SHORT_FOLDER
from harness.core.compat import ray
from harness.core.compat.flags import render_flags
from harness.core.plan import Allocation, NodePlan, RayStart
from harness.core.target import Target
from harness.run import layout
from harness.scenario.schema import Scenario

# Within the case's block of ports. The kernel chooses all others.
_GCS_PORT, _CLIENT_PORT = 3, 4
# By default Ray takes 30% of the memory, on each node. vLLM puts little there.
_OBJECT_STORE_BYTES = 1 << 30
_NO_GPU = 1000  # an index that no machine has
_OF_THE_DAEMONS = {
    # Ray's workers then keep the supervisor's socket as their output, which tells who wrote each
    # line. Ray has no file to forward, so nothing comes late, twice or not at all.
    "RAY_LOG_TO_STDERR": "1",
    "PYTHONUNBUFFERED": "1",
}
_QUIET = {"RAY_BACKEND_LOG_LEVEL": "warning", "RAY_LOGGER_LEVEL": "warning"}


def has_cluster(scenario: Scenario, node_per_rank: bool) -> bool:
    """Whether the harness starts Ray. On one node vLLM does."""
    return scenario.uses_ray and layout.node_count(scenario, node_per_rank) > 1


def common_settings(
    scenario: Scenario, count: int, allocation: Allocation
) -> tuple[dict[str, Any], dict[str, str]]:
    """Gives the flags and variables with which vLLM gives each node an equal share of ranks."""
    topology = scenario.parallel.topology
    spans = layout.engines_span_nodes(topology, count)
    flags: dict[str, Any] = {"distributed-executor-backend": "ray"} if spans else {}
    if scenario.flags.get("data-parallel-backend") != "ray":
        return flags, {}
    flags["data-parallel-address"] = _address(0, allocation)
    if spans:
        return flags, {ray.PACK_STRATEGY: "span"}
    return flags | {"data-parallel-size-local": topology.dp // count}, {}


def with_cluster(
    head: NodePlan, others: list[NodePlan], ranks: int, target: Target, allocation: Allocation
) -> list[NodePlan]:
    """Gives each node its `ray start`. Only the head runs vLLM itself."""
    nodes, token = [head, *others], secrets.token_hex(32)
    gcs = f"{_address(0, allocation)}:{allocation.ports[0] + _GCS_PORT}"
    common = {
        "RAY_ADDRESS": gcs,
        "RAY_AUTH_MODE": "token",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_CONFIG_ROOT": SCRATCH,
    }
    differing = {name for name in head.env if any(n.env.get(name) != head.env[name] for n in nodes)}
    # Slurm's nodes may each have another interface, and so may those on which a bundle runs.
    own = {*differing, *head.private_folders, "VLLM_CONFIG_ROOT", "VLLM_HOST_IP"}
    files = {ray.TOKEN_FILE: token, ray.NOT_CARRIED_OVER: json.dumps(sorted(own))}
    each = ranks // len(nodes)
    env = _OF_THE_DAEMONS | {name: _QUIET[name] for name in _QUIET if name not in head.env}
    if allocation.device == "cpu":  # Ray only counts them
        env["CUDA_VISIBLE_DEVICES"] = ",".join(str(_NO_GPU + rank) for rank in range(each))
    return [
        replace(
            node,
            env=node.env | common | {"VLLM_HOST_IP": _address(index, allocation)},
            private_files=node.private_files | files,
            ray=RayStart(_command(index, gcs, each, target, allocation), env, _port(allocation)),
        )
        for index, node in enumerate(nodes)
    ]


def _port(allocation: Allocation) -> int:
    return allocation.ports[0] + _GCS_PORT


def _command(index: int, gcs: str, ranks: int, target: Target, allocation: Allocation) -> list[str]:
    flags: dict[str, Any] = {"address": gcs}
    if index == 0:
        flags = {"head": True, "port": _port(allocation)}
        flags |= {"include-dashboard": "false", "no-monitor": True}
        if "grpcio" in target.packages:  # Ray then starts its client's server, by default on 10001
            flags["ray-client-server-port"] = allocation.ports[0] + _CLIENT_PORT
    flags |= {
        "node-ip-address": _address(index, allocation),
        # With no GPU to spare on any node, Ray can place the ranks in only one way.
        "num-gpus": ranks,
        "num-cpus": ranks,  # a DP engine takes one, and Ray starts an idle worker for each
        "object-store-memory": _OBJECT_STORE_BYTES,
        "temp-dir": SHORT_FOLDER,
        # By default these are fixed, and two cases or nodes on one machine would collide.
        "min-worker-port": 0,
        "max-worker-port": 0,
        "dashboard-agent-listen-port": 0,
        "disable-usage-stats": True,
        "block": True,
    }
    return [target.python, "-m", "ray.scripts.scripts", "start", *render_flags(flags)]


def _address(index: int, allocation: Allocation) -> str:
    return on_loopback(index) if allocation.shares_loopback else allocation.hosts[index].address


def on_loopback(index: int) -> str:
    """vLLM tells Ray's nodes apart by address, and Ray replaces 127.0.0.1 with a routed one."""
    return f"127.0.0.{index + 2}"
