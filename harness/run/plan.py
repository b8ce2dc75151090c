"""From a case, a target and an allocation to nodes with their commands. Pure data."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness import cache
from harness.dialect import flags as vllm_flags
from harness.dialect.versions import Feature, cpu_threads_binding, has, sigterm_drops_timeout
from harness.errors import CannotRunHere
from harness.models.choice import ReadyModel
from harness.run.node_per_rank import node_flags, sharing_settings
from harness.runtime.base import NodeNeeds
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.schedule.gpus import Gpu
from harness.schedule.ports import LOOPBACK
from harness.targets.target import Target
from harness.topology import Topology

_CACHE_IN_CONTAINER = "/.vllm-harness-cache"


@dataclass(frozen=True)
class Allocation:
    device: str
    gpus: list[Gpu]
    cores: list[int]
    ports: list[int]  # for HTTP, for the DP handshake and for torch.distributed
    served_name: str
    node_per_rank: bool = False
    shared_compile_cache: str | None = None  # a folder of the host


@dataclass(frozen=True)
class NodePlan:
    needs: NodeNeeds
    command: list[str]
    env: dict[str, str]
    private_folders: dict[str, str]  # variables that each get a fresh folder on the node


@dataclass(frozen=True)
class Plan:
    nodes: list[NodePlan]
    mode: str
    port: int
    served_name: str
    model_folder: str
    api_key: str | None
    can_pin_engine: bool
    stop_signal: signal.Signals
    overrides: list[str]  # what differs from the scenario, for people


def mode_on(device: str, scenario: Scenario) -> str:
    if scenario.mode == "graph" and device == "cpu":
        raise CannotRunHere("graph mode needs CUDA graphs, which the CPU does not have")
    return scenario.mode or ("graph" if device == "cuda" else "eager")


def require_features(version: str, scenario: Scenario, mode: str, node_per_rank: bool) -> None:
    topology = scenario.parallel.topology
    is_split = node_per_rank and topology.world_size > 1
    needed = {
        Feature.DATA_PARALLEL: topology.dp > 1,
        Feature.EXPERT_PARALLEL: topology.ep,
        Feature.GRAPHS_WITH_DP: topology.dp > 1 and mode == "graph",
        Feature.DP_RANK_HEADER: any(load.pattern == "one_rank" for load in scenario.load),
        Feature.HEADLESS_DP: is_split,
        Feature.NODE_RANKS: is_split and topology.ranks_per_engine > 1,
    }
    for feature, is_needed in needed.items():
        if is_needed and not has(version, feature):
            raise CannotRunHere(f"vLLM {version} lacks {feature.label} (since {feature.since})")


def make_plan(
    case: Case,
    target: Target,
    model: ReadyModel,
    allocation: Allocation,
    host_variables: Mapping[str, str],
) -> Plan:
    scenario, topology = case.scenario, case.scenario.parallel.topology
    mode = mode_on(allocation.device, scenario)
    is_split = allocation.node_per_rank and topology.world_size > 1
    node_count = topology.world_size if is_split else 1

    overrides: list[str] = []
    flags = _default_flags(scenario, target, allocation, mode) | scenario.flags
    env = _default_env(scenario, target, allocation, node_count) | {
        **host_variables,
        **scenario.env,
    }
    if model.stands_in_for:
        unfit = dict.fromkeys(filter(vllm_flags.is_model_specific, scenario.flags))
        _override(flags, unfit, "the stand-in model", scenario, overrides)
    if model.dummy_weights:
        flags["load-format"] = "dummy"
    if allocation.device == "cpu":
        _override(flags, {"gpu-memory-utilization": None}, "the CPU", scenario, overrides)
    if is_split:
        shared_flags, shared_env = sharing_settings(target, topology, allocation.device)
        _override(flags, shared_flags, "one node for each rank", scenario, overrides)
        _override(env, shared_env, "one node for each rank", scenario, overrides)

    nodes = []
    for index in range(node_count):
        own = flags | (node_flags(index, topology, allocation.ports) if is_split else {})
        if index == 0:
            own |= {"host": LOOPBACK, "port": allocation.ports[0]}
        else:
            own.pop("api-server-count", None)
        # NCCL refuses two ranks on one GPU of one host, but accepts them as two hosts.
        host_id = {"NCCL_HOSTID": f"node{index}"} if is_split and allocation.gpus else {}
        command = [target.executable, "serve", model.folder, *vllm_flags.render_flags(own)]
        nodes.append(_node(index, case, target, model, allocation, command, env | host_id))

    stop_signal = signal.SIGTERM
    api_servers = str(flags.get("api-server-count", topology.dp))
    if api_servers.isdigit() and sigterm_drops_timeout(target.version, int(api_servers)):
        stop_signal = signal.SIGINT
        overrides.append("stopped by SIGINT, since after SIGTERM this vLLM ignores its timeout")
    api_key = flags.get("api-key") or env.get("VLLM_API_KEY")
    return Plan(
        nodes=nodes,
        mode=mode,
        port=allocation.ports[0],
        served_name=allocation.served_name,
        model_folder=model.folder,
        api_key=str(api_key[0] if isinstance(api_key, list) else api_key) if api_key else None,
        can_pin_engine=topology.dp > 1 and has(target.version, Feature.DP_RANK_HEADER),
        stop_signal=stop_signal,
        overrides=overrides,
    )


def _default_flags(
    scenario: Scenario, target: Target, allocation: Allocation, mode: str
) -> dict[str, Any]:
    topology = scenario.parallel.topology
    flags: dict[str, Any] = {"served-model-name": allocation.served_name, "seed": scenario.seed}
    for flag, key in vllm_flags.PARALLEL_FLAGS.items():
        if (value := getattr(topology, key)) != getattr(Topology(), key):
            flags[flag] = value
    if mode == "eager":
        flags["enforce-eager"] = True
    # By default vLLM kills its engines at once, and its own teardown is never put to the test.
    if has(target.version, Feature.SHUTDOWN_TIMEOUT):
        flags["shutdown-timeout"] = max(1, int(scenario.timeouts.shutdown * 0.75))
    return flags


def _default_env(
    scenario: Scenario, target: Target, allocation: Allocation, node_count: int
) -> dict[str, str]:
    env = {
        "PYTHONUNBUFFERED": "1",
        "VLLM_CONFIGURE_LOGGING": "1",
        "VLLM_LOGGING_LEVEL": "INFO",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if has(target.version, Feature.WORKER_GRACE):
        grace = max(5, int(scenario.timeouts.shutdown * 0.5))
        env["VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"] = str(grace)
    if allocation.device == "cpu":
        ranks = scenario.parallel.topology.world_size
        binding = cpu_threads_binding(target.version, allocation.cores, ranks // node_count)
        return env | {
            "CUDA_VISIBLE_DEVICES": "",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": binding,
            "OMP_NUM_THREADS": str(min(4, max(1, len(allocation.cores) // (2 * ranks)))),
        }
    # Indices, since vLLM before 0.24 cannot read UUIDs. A container numbers its GPUs from 0.
    gpus = allocation.gpus
    indices = range(len(gpus)) if target.image_id else [gpu.index for gpu in gpus]
    return env | {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, indices)),
        "NCCL_SOCKET_IFNAME": "lo",
    }


def _node(
    index: int,
    case: Case,
    target: Target,
    model: ReadyModel,
    allocation: Allocation,
    command: list[str],
    env: dict[str, str],
) -> NodePlan:
    private = {"TMPDIR": "tmp"}
    volumes = {}
    if root := allocation.shared_compile_cache:
        if target.image_id:  # a volume, so that the container's root owns no file of the host
            volumes = {f"vllm-harness-{cache.digest(root)}": _CACHE_IN_CONTAINER}
            root = _CACHE_IN_CONTAINER
        env = {name: f"{root}/{folder}" for name, folder in vllm_flags.COMPILE_CACHES.items()} | env
    else:
        private |= vllm_flags.COMPILE_CACHES
    needs = NodeNeeds(
        name=f"{case.id} node {index}",
        python=target.python,
        image=target.image_id,
        gpu_uuids=tuple(gpu.uuid for gpu in allocation.gpus),
        shm_bytes=int(case.scenario.shm_size),
        read_only=tuple(sorted({*target.mounts, *model.mounts})),
        volumes=volumes,
    )
    return NodePlan(needs, command, env, {k: v for k, v in private.items() if k not in env})


def _override(
    settings: dict[str, Any],
    changes: Mapping[str, Any],
    cause: str,
    scenario: Scenario,
    shown: list[str],
) -> None:
    """Apply changes, in which None removes a setting, and list each one that changes anything."""
    for name, value in changes.items():
        if settings.get(name) == value:
            continue
        asked = scenario.flags.get(name, scenario.env.get(name))
        if value is None:
            del settings[name]
            shown.append(f"{name}={asked} dropped for {cause}")
        else:
            settings[name] = value
            instead = "" if asked is None else f" in place of {asked}"
            shown.append(f"{name}={value}{instead} for {cause}")
