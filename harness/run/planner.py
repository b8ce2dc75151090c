"""From a case, a target and an allocation to a plan, with defaults where the scenario is silent."""

import signal
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.backends.agent.supervisor.evidence import SCRATCH
from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.backends.apptainer import DRIVER_LIBRARIES
from harness.core import cache
from harness.core.compat import flags as vllm_flags
from harness.core.compat import timeouts
from harness.core.compat.flags import companions_in, speculates, with_sources
from harness.core.compat.offloading import DEV_MODE, offloads
from harness.core.compat.options import FittedOptions, backend_in
from harness.core.compat.pooling import embedding_flags
from harness.core.compat.versions import (
    Feature,
    cpu_threads_binding,
    has,
    in_range,
    sigterm_drops_timeout,
)
from harness.core.plan import Allocation, NodePlan, Plan, Readiness, Service
from harness.core.target import Target
from harness.core.topology import Topology
from harness.run import commands, layout, node_checks, ray_layout
from harness.run.environment import api_key_for, secrets_for
from harness.run.requirements import backend_without_graphs, can_pin_engine, mode_on, options_for
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.scenario.sections import TINY_MODELS
from harness.scenario.step_needs import adapters_of_steps, env_for_steps, flags_for_steps
from harness.scenario.values import with_values
from harness.targets.models import ReadyModel

_CACHE_IN_CONTAINER = "/.vllm-harness-cache"


def make_plan(
    case: Case,
    target: Target,
    model: ReadyModel,
    allocation: Allocation,
    host_variables: Mapping[str, str],
) -> Plan:
    """Turns a case into the commands and environments of its nodes. It starts nothing."""
    scenario, topology = case.scenario, case.scenario.parallel.topology
    mode = mode_on(allocation.device, scenario)
    count = layout.node_count(scenario, allocation.node_per_rank)
    has_ray_cluster = ray_layout.has_cluster(scenario, allocation.node_per_rank)

    options = options_for(target, scenario, has_stand_in=bool(model.stands_in_for))
    overrides = options.notes
    if scenario.mode is None and (backend := backend_without_graphs(scenario)):
        overrides.append(f"eager mode, since vLLM has no CUDA graphs with {backend}")
    own_flags, own_env = _filled_in(options, case, target, model)
    flags = default_flags(scenario, target, allocation, mode) | flags_for_steps(scenario)
    flags |= own_flags
    names = _listed(own_flags.get("served-model-name"))
    if names and scenario.entrypoint == "serve":
        # Last, since vLLM puts the first into its answers and metrics.
        flags["served-model-name"] = [*names, allocation.served_name]
    if mode in vllm_flags.GRAPH_MODES:
        flags = vllm_flags.with_graph_mode(flags, mode)
    env = {**host_variables, **env_for_steps(scenario), **own_env}
    if scenario.checks_offloading:
        _override(env, {DEV_MODE: "1"}, "the offload pattern's evictions", scenario, overrides)
    if model.dtype:
        _override(flags, {"dtype": model.dtype}, model.name, scenario, overrides)
    if scenario.pooling_api and model.name in TINY_MODELS:
        _override(flags, embedding_flags(target.version), model.name, scenario, overrides)
    if model.dummy_weights:
        flags["load-format"] = "dummy"
    if allocation.device == "cpu":
        _override(flags, {"gpu-memory-utilization": None}, "the CPU", scenario, overrides)
    if count > 1 or allocation.other_ranks:
        common_flags, common_env = layout.common_settings(target, topology, count, allocation)
        if has_ray_cluster:
            rays_flags, rays_env = ray_layout.common_settings(scenario, count, allocation)
            common_flags, common_env = common_flags | rays_flags, common_env | rays_env
        cause = "one node for each rank" if allocation.node_per_rank else f"{count} nodes"
        _override(flags, common_flags, cause, scenario, overrides)
        _override(env, common_env, cause, scenario, overrides)

    nodes = []
    for index in range(count):
        own = layout.part_of(allocation, index, count)
        base = default_env(scenario, target, own, count)
        base |= {} if target.files else _hub_cache_env(Path(model.folder))
        node_env = base | layout.node_env(index, count, allocation) | env
        nodes.append(_node(index, case, target, model, own, node_env))
    if scenario.script:
        words = [
            scenario.script[0],
            *node_checks.with_real_paths(scenario.script[1:], case, target),
        ]
        nodes = [commands.running_script(nodes[0], case, words, model)]
    elif scenario.entrypoint == "offline":
        nodes = [
            commands.running_driver(nodes[0], case, target, model, allocation, flags, overrides)
        ]
    elif has_ray_cluster:
        command = commands.server(scenario, target, model)
        (head,) = commands.serving(nodes[:1], command, flags, scenario, allocation)
        nodes = ray_layout.with_cluster(head, nodes[1:], topology.world_size, target, allocation)
    else:
        command = commands.server(scenario, target, model)
        nodes = commands.serving(nodes, command, flags, scenario, allocation)
    adapters = [one.name for one in companions_in(options.flags) if one.name]
    adapters += [one.name for one in adapters_of_steps(scenario) if one.name]
    stand_ins = layout.stand_ins(scenario, count, allocation)
    stand_ins += node_checks.stand_ins(scenario, target)
    if speculates(flags) and not model.must_accept_drafts:
        needed = f"a server, real weights and vLLM {Feature.DRAFT_COUNTERS.since}"
        stand_ins.append(f"speculation: not checked, which takes {needed}")
    if offloads(flags) and not scenario.checks_offloading:
        stand_ins.append("KV offloading: not checked, which takes a server and the offload pattern")
    stand_ins += _unchecked_all2all(scenario, model, allocation.device)
    is_server = scenario.entrypoint == "serve"
    service = Service(
        nodes=nodes,
        port=allocation.ports[0],
        readiness=Readiness.HTTP if is_server else Readiness.OUTPUT,
        stop_signal=stop_signal(scenario, target, flags, overrides),
        signals_group=scenario.shutdown.to == "group" or not is_server,
        api_servers=layout.api_servers(scenario, count, allocation) if is_server else (),
    )
    return Plan(
        services=[service],
        mode=mode,
        served_name=allocation.served_name,
        model_names=[*(names or [allocation.served_name]), *adapters],
        model_folder=model.folder,
        api_key=api_key_for(scenario, host_variables),
        can_salt=has(target.version, Feature.CACHE_SALT),
        can_pin_engine=can_pin_engine(scenario, target.version),
        checks_drafts=model.must_accept_drafts,
        sends_probes=bool(scenario.outputs and scenario.outputs.under_load != "off")
        and not (model.dummy_weights or flags.get("load-format") == "dummy"),
        overrides=overrides,
        stand_ins=stand_ins,
    )


def _hub_cache_env(model: Path) -> dict[str, str]:
    """vLLM follows the links of sentence-transformers modules only within its own hub cache."""
    has_linked_modules = model.parent.name == "snapshots" and (model / "modules.json").exists()
    return {"HF_HUB_CACHE": str(model.parents[2])} if has_linked_modules else {}


def stop_signal(
    scenario: Scenario, target: Target, flags: dict[str, Any], overrides: list[str]
) -> signal.Signals:
    """Chooses the signal that stops vLLM, and notes an unusual choice in `overrides`."""
    if scenario.shutdown.signal:
        return signal.Signals[scenario.shutdown.signal]
    parallel = scenario.parallel
    nodes = 1 if parallel.load_balancing == "internal" else layout.node_count(scenario, False)
    api_servers = str(flags.get("api-server-count", parallel.dp // nodes))
    is_ours = scenario.entrypoint == "serve" and not scenario.fault and api_servers.isdigit()
    if is_ours and sigterm_drops_timeout(target.version, int(api_servers)):
        overrides.append("stopped by SIGINT, since after SIGTERM this vLLM ignores its timeout")
        return signal.SIGINT
    return signal.SIGTERM


def default_flags(
    scenario: Scenario, target: Target, allocation: Allocation, mode: str
) -> dict[str, Any]:
    """Gives the flags that a case gets unless its scenario sets them."""
    topology = scenario.parallel.topology
    flags: dict[str, Any] = {"served-model-name": allocation.served_name, "seed": scenario.seed}
    for flag, key in vllm_flags.PARALLEL_FLAGS.items():
        if (value := getattr(topology, key)) != getattr(Topology(), key):
            flags[flag] = value
    if topology.dcp > 1:
        flags[vllm_flags.DCP_FLAG] = topology.dcp
    if scenario.outputs and scenario.entrypoint == "serve" and not scenario.pooling_api:
        flags["return-tokens-as-token-ids"] = True
    if mode == "eager":
        flags["enforce-eager"] = True
    # By default vLLM kills its engines at once, and its own teardown is never put to the test.
    if has(target.version, Feature.SHUTDOWN_TIMEOUT):
        flags["shutdown-timeout"] = max(1, int(scenario.timeouts.shutdown * 0.75))
    for timeout, seconds in _raised_timeouts(scenario, target, allocation.device):
        # An unknown flag ends vLLM at once, so its source has to show this one.
        if timeout.flag and timeout.flag in target.vocabulary.engine_flags:
            flags[timeout.flag] = seconds
    return flags


def default_env(
    scenario: Scenario, target: Target, allocation: Allocation, node_count: int
) -> dict[str, str]:
    """Gives the variables that a node gets unless the scenario or the user's shell sets them."""
    env = {
        "PYTHONUNBUFFERED": "1",
        "VLLM_CONFIGURE_LOGGING": "1",
        "VLLM_LOGGING_LEVEL": "INFO",
        "VLLM_NO_USAGE_STATS": "1",
        **_network_env(scenario, allocation.device),
    }
    if has(target.version, Feature.WORKER_GRACE):
        grace = max(timeouts.DEFAULT_WORKER_GRACE, int(scenario.timeouts.shutdown * 0.5))
        env[timeouts.WORKER_GRACE] = str(grace)
    known = target.vocabulary.variables
    for timeout, seconds in _raised_timeouts(scenario, target, allocation.device):
        is_unknown = known and timeout.name.startswith("VLLM_") and timeout.name not in known
        if not (timeout.flag or is_unknown):
            env[timeout.name] = str(seconds)
    if scenario.fault and scenario.fault.action == "freeze":
        # Its default of five minutes would only be waited out.
        env[timeouts.STEP_TIMEOUT] = str(max(1, int(scenario.timeouts.stall)))
    if scenario.uses_ray:
        env["RAY_DEDUP_LOGS"] = "0"  # each rank's own lines are needed
    if allocation.device == "cpu":
        if in_range(target.version, ">=0.9.1,<0.11.1"):
            env["VLLM_USE_V1"] = "1"  # as on a GPU, where it is the default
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
    has_own_container = target.image_id and not (target.shares_host or allocation.shares_container)
    indices = range(len(gpus)) if has_own_container else [gpu.index for gpu in gpus]
    return env | {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, indices)),
    }


def _network_env(scenario: Scenario, device: str) -> dict[str, str]:
    """Keeps every process on loopback.

    vLLM asks Ray for the node at VLLM_HOST_IP, so the two must agree: up to 0.32 for its executor,
    and in every release for its DP back end.
    """
    may_use_ray = scenario.uses_ray or bool(scenario.script)
    if may_use_ray and scenario.env.get("RAY_ADDRESS", "") not in ("", "local"):
        return {}  # that cluster's nodes have their addresses already
    env = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    if device != "cpu":
        env["NCCL_SOCKET_IFNAME"] = "lo"
    if may_use_ray:
        env["RAY_ADDRESS"] = ""  # the shell's cluster would not run on this case's GPUs
        if "TMPDIR" not in scenario.env:  # Ray also finds a cluster by a file in this folder
            env["RAY_TMPDIR"] = f"{SCRATCH}tmp"
        if scenario.env.get("VLLM_HOST_IP", LOOPBACK) == LOOPBACK:
            # Despite its name it works on Linux. Without it Ray replaces a loopback address with
            # that of the default route, and listens on every interface.
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return env


def _raised_timeouts(
    scenario: Scenario, target: Target, device: str
) -> Iterator[tuple[timeouts.InnerTimeout, int]]:
    """Yields each timeout of vLLM that would run out before the scenario's, with its new value."""
    topology, limits = scenario.parallel.topology, scenario.timeouts
    is_used: dict[timeouts.Use, bool] = {
        "always": True,
        "coordinator": topology.dp > 1 and scenario.entrypoint == "serve",
        "gloo": topology.world_size > 1,
        "nccl": topology.world_size > 1 and device == "cuda",
        "ray": scenario.uses_ray,
    }
    for timeout in timeouts.INNER_TIMEOUTS:
        # The timeout of a step is how vLLM finds a lost rank, which a fault puts to the test.
        if scenario.fault and not timeout.is_of_startup:
            continue
        seconds = timeout.raised_for(limits.startup, limits.stall)
        if seconds and is_used[timeout.use] and in_range(target.version, timeout.versions):
            yield timeout, seconds


def _unchecked_all2all(scenario: Scenario, model: ReadyModel, device: str) -> list[str]:
    backend, parallel = backend_in(scenario.flags, scenario.env), scenario.parallel
    if not backend or (device == "cuda" and model.has_experts and parallel.ep and parallel.dp > 1):
        return []
    return [f"all-to-all: {backend} is not checked, which takes an MoE with DP and EP on GPUs"]


def _filled_in(
    options: FittedOptions, case: Case, target: Target, model: ReadyModel
) -> tuple[dict[str, Any], dict[str, str]]:
    """Gives the scenario's flags and variables with real paths and the values of secrets."""
    flags, env = node_checks.with_real_paths([options.flags, options.env], case, target)
    located = with_sources(options.flags, lambda one: model.companions.get(one.key, one.source))
    flags |= {name: value for name, value in located.items() if value != options.flags[name]}
    secrets = secrets_for(case.scenario)
    return with_values(flags, secrets), with_values(env, secrets)


def _listed(value: Any) -> list[str]:
    return [
        str(item) for item in (value if isinstance(value, list) else [value]) if item is not None
    ]


def _node(
    index: int,
    case: Case,
    target: Target,
    model: ReadyModel,
    allocation: Allocation,
    env: dict[str, str],
) -> NodePlan:
    """Plans all of a node but its command."""
    needs = node_checks.needs_of(f"{case.id} node {index}", case, target, model)
    private = {"TMPDIR": "tmp"}
    if needs.user and target.python.startswith(target.mounts):
        # The image around a host's environment knows no user, and torch asks for a name.
        private["HOME"], env = "home", {"USER": needs.user.partition(":")[0]} | env
    if target.shares_host:  # the user's own home folder stays outside
        private["HOME"] = "home"
        if allocation.gpus and (libraries := env.get("LD_LIBRARY_PATH")) is not None:
            env = env | {"LD_LIBRARY_PATH": f"{libraries}:{DRIVER_LIBRARIES}".lstrip(":")}
    volumes = {}
    if not needs.user and (root := allocation.shared_compile_cache):  # only root can write there
        if target.shares_host:
            volumes = {root: root}
        elif target.image_id:  # a volume, so that the container's root owns no file of the host
            volumes = {f"vllm-harness-{cache.digest(root)}": _CACHE_IN_CONTAINER}
            root = _CACHE_IN_CONTAINER
        env = {name: f"{root}/{folder}" for name, folder in vllm_flags.COMPILE_CACHES.items()} | env
    else:
        private |= vllm_flags.COMPILE_CACHES
    needs = replace(
        needs,
        gpu_uuids=tuple(gpu.uuid for gpu in allocation.gpus),
        cores=tuple(allocation.cores) if allocation.device == "cpu" else (),
        volumes=volumes,
        host=allocation.hosts[0].name if allocation.hosts else None,
    )
    return NodePlan(needs, [], env, {k: v for k, v in private.items() if k not in env})


def _override(
    settings: dict[str, Any],
    changes: Mapping[str, Any],
    cause: str,
    scenario: Scenario,
    shown: list[str],
) -> None:
    """Applies changes, in which None removes a setting, and lists each real one in `shown`."""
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
