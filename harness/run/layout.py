"""vLLM's multi-node mode: which ranks and devices each node gets, and how it finds the head."""

from dataclasses import replace
from typing import Any

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.compat.versions import Feature, has
from harness.core.plan import Allocation, ApiServer
from harness.core.target import Target
from harness.core.topology import Topology
from harness.scenario.ports import ports_of_servers
from harness.scenario.schema import Scenario

_SHARED_GPU_SHARE = 0.8
_SHARED_GPU_KV_BYTES = 1 << 30


def node_count(scenario: Scenario, node_per_rank: bool) -> int:
    """With external load balancing, each DP engine is a `vllm serve` of its own."""
    parallel = scenario.parallel
    if node_per_rank:
        return parallel.topology.world_size
    return parallel.dp if parallel.load_balancing == "external" else scenario.nodes


def engines_span_nodes(topology: Topology, count: int) -> bool:
    """Whether one DP engine's ranks lie on more than one node."""
    return count > topology.dp


def part_of(allocation: Allocation, index: int, count: int) -> Allocation:
    """Gives one node's share of the allocation."""
    if not allocation.node_per_rank:
        each = len(allocation.gpus) // count
        allocation = replace(allocation, gpus=allocation.gpus[index * each : (index + 1) * each])
    if not allocation.hosts:
        return allocation
    host = allocation.hosts[index // max(1, count // len(allocation.hosts))]
    return replace(allocation, hosts=(host,), cores=host.cores)


def common_settings(
    target: Target, topology: Topology, count: int, allocation: Allocation
) -> tuple[dict[str, Any], dict[str, str]]:
    """Gives the flags and variables that every one of several nodes needs."""
    flags: dict[str, Any] = {}
    if engines_span_nodes(topology, count):
        flags["distributed-executor-backend"] = "mp"
    if allocation.device == "cpu" or not allocation.is_one_machine:
        return flags, {}
    if allocation.node_per_rank:
        flags |= sharing_flags(target, topology.world_size + allocation.other_ranks)
    # vLLM sees that the nodes are one machine, and would try what only works within a node.
    if topology.tp > 1 and engines_span_nodes(topology, count):
        flags["disable-custom-all-reduce"] = True
    env = {"NCCL_IB_DISABLE": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    # A variable of the user's may name an interface that does not lead to loopback.
    is_loopback = _head_address(allocation) == LOOPBACK
    return flags, env | ({"NCCL_SOCKET_IFNAME": "lo"} if is_loopback else {})


def sharing_flags(target: Target, ranks: int) -> dict[str, Any]:
    """Gives the flags with which all ranks, each as its own node, fit on one GPU."""
    share = round(_SHARED_GPU_SHARE / ranks, 3)
    flags: dict[str, Any] = {"gpu-memory-utilization": share}
    if has(target.version, Feature.KV_CACHE_BYTES):
        # Profiling would take the other ranks' allocations for its own.
        flags["kv-cache-memory-bytes"] = _SHARED_GPU_KV_BYTES
    return flags


def node_env(index: int, count: int, allocation: Allocation) -> dict[str, str]:
    """Gives the variables that tell one node its address and network interface."""
    env: dict[str, str] = {}
    if count == 1:
        return env
    for host in part_of(allocation, index, count).hosts:
        env = {"VLLM_HOST_IP": host.address, "GLOO_SOCKET_IFNAME": host.interface}
        if allocation.gpus:
            env["NCCL_SOCKET_IFNAME"] = f"={host.interface}"  # without the sign it is a prefix
    if allocation.gpus and allocation.is_one_machine:
        # NCCL then uses the network, and accepts two ranks on one GPU.
        env["NCCL_HOSTID"] = f"node{index}"
    return env


def api_servers(scenario: Scenario, count: int, allocation: Allocation) -> tuple[ApiServer, ...]:
    """Gives the head's API server or, unless vLLM balances all load itself, each node's."""
    first, engines = allocation.ports[0], scenario.parallel.dp
    if scenario.parallel.load_balancing == "internal":
        return (ApiServer(0, first, range(engines)),)
    each, further = engines // count, first + ports_of_servers(scenario)[0].api_servers
    return tuple(
        ApiServer(n, further + n if n else first, range(n * each, (n + 1) * each))
        for n in range(count)
    )


def node_flags(
    index: int, count: int, topology: Topology, allocation: Allocation, balancing: str = "internal"
) -> dict[str, Any]:
    """Gives the flags that tell one node its ranks and where the head is."""
    if count == 1:
        return {}
    _, handshake_port, master_port = allocation.ports
    head, engines = _head_address(allocation), max(1, topology.dp // count)
    flags: dict[str, Any] = {"headless": True} if index and balancing == "internal" else {}
    if topology.dp > 1:
        flags |= {
            "data-parallel-size-local": engines,
            "data-parallel-address": head,
            "data-parallel-rpc-port": handshake_port,
        }
    if engines_span_nodes(topology, count):
        flags |= {
            "nnodes": count,
            "node-rank": index,
            "master-addr": head,
            "master-port": master_port,
        }
    elif balancing == "external":
        flags["data-parallel-rank"] = index
    elif balancing == "hybrid":
        flags |= {"data-parallel-hybrid-lb": True, "data-parallel-start-rank": index * engines}
    elif index > 0:
        flags["data-parallel-start-rank"] = index * engines
    return flags


def stand_ins(scenario: Scenario, count: int, allocation: Allocation) -> list[str]:
    """Lists the ways in which this layout only imitates the one that the scenario asks for."""
    notes = []
    if allocation.is_simulated:
        notes.append("device: simulated GPUs, without the model's kernels, FlashInfer or real NCCL")
    ranks = count + allocation.other_ranks
    if allocation.node_per_rank and allocation.gpus and ranks > 1:
        notes.append(f"device: one GPU shared by {ranks} ranks")
    elif allocation.gpus and count > scenario.nodes and allocation.is_one_machine:
        notes.append("nodes: one for each DP engine, between which NCCL goes through sockets")
    if scenario.nodes > 1 and allocation.is_one_machine:
        notes.append(f"nodes: {scenario.nodes} on one machine")
    return notes


def _head_address(allocation: Allocation) -> str:
    return allocation.hosts[0].address if allocation.hosts else LOOPBACK
