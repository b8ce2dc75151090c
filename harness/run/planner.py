"""From a case, a target and an allocation to a plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness import cache
from harness.deploy import layout
from harness.deploy.plan import Allocation, NodePlan, Plan
from harness.deploy.requirements import backend_without_graphs, mode_on, options_for
from harness.dialect import all2all
from harness.dialect import flags as vllm_flags
from harness.dialect.companions import companions_in, speculates, with_sources
from harness.dialect.options import Options
from harness.dialect.versions import (
    Feature,
    has,
)
from harness.models.choice import ReadyModel
from harness.run import commands, defaults, surroundings
from harness.run.environment import api_key_for, secrets_for
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.scenario.variables import with_values
from harness.targets.target import Target

_CACHE_IN_CONTAINER = "/.vllm-harness-cache"


def make_plan(
    case: Case,
    target: Target,
    model: ReadyModel,
    allocation: Allocation,
    host_variables: Mapping[str, str],
) -> Plan:
    scenario, topology = case.scenario, case.scenario.parallel.topology
    mode = mode_on(allocation.device, scenario)
    count = layout.node_count(scenario, allocation.node_per_rank)

    options = options_for(target, scenario, has_stand_in=bool(model.stands_in_for))
    overrides = options.notes
    if scenario.mode is None and (backend := backend_without_graphs(scenario)):
        overrides.append(f"eager mode, since vLLM has no CUDA graphs with {backend}")
    own_flags, own_env = _filled_in(options, case, target, model)
    flags = defaults.default_flags(scenario, target, allocation, mode) | own_flags
    names = _listed(own_flags.get("served-model-name"))
    if names and scenario.entrypoint == "serve":
        # Last, since vLLM puts the first into its answers and metrics.
        flags["served-model-name"] = [*names, allocation.served_name]
    if mode in vllm_flags.GRAPH_MODES:
        flags = vllm_flags.with_graph_mode(flags, mode)
    env = {**host_variables, **own_env}
    if model.dtype:
        _override(flags, {"dtype": model.dtype}, model.name, scenario, overrides)
    if model.dummy_weights:
        flags["load-format"] = "dummy"
    if allocation.device == "cpu":
        _override(flags, {"gpu-memory-utilization": None}, "the CPU", scenario, overrides)
    if count > 1:
        common_flags, common_env = layout.common_settings(target, topology, count, allocation)
        cause = "one node for each rank" if allocation.node_per_rank else f"{count} nodes"
        _override(flags, common_flags, cause, scenario, overrides)
        _override(env, common_env, cause, scenario, overrides)

    nodes = []
    for index in range(count):
        own = layout.part_of(allocation, index, count)
        base = defaults.default_env(scenario, target, own, count)
        node_env = base | layout.node_env(index, count, allocation) | env
        nodes.append(_node(index, case, target, model, own, node_env))
    if scenario.script:
        words = [
            scenario.script[0],
            *surroundings.with_real_paths(scenario.script[1:], case, target),
        ]
        nodes = [commands.running_script(nodes[0], case, words, model)]
    elif scenario.entrypoint == "offline":
        nodes = [
            commands.running_driver(nodes[0], case, target, model, allocation, flags, overrides)
        ]
    else:
        command = commands.server(scenario, target, model)
        nodes = commands.serving(nodes, command, flags, topology, allocation)
    adapters = [one.name for one in companions_in(options.flags) if one.name]
    stand_ins = layout.stand_ins(scenario, count, allocation)
    stand_ins += surroundings.stand_ins(scenario, target)
    if speculates(flags) and not model.must_accept_drafts:
        needed = f"a server, real weights and vLLM {Feature.DRAFT_COUNTERS.since}"
        stand_ins.append(f"speculation: not checked, which takes {needed}")
    stand_ins += _unchecked_all2all(scenario, model, allocation.device)
    return Plan(
        nodes=nodes,
        mode=mode,
        port=allocation.ports[0],
        served_name=allocation.served_name,
        model_names=[*(names or [allocation.served_name]), *adapters],
        model_folder=model.folder,
        api_key=api_key_for(scenario, host_variables),
        can_pin_engine=topology.dp > 1 and has(target.version, Feature.DP_RANK_HEADER),
        checks_drafts=model.must_accept_drafts,
        stop_signal=defaults.stop_signal(scenario, target, flags, overrides),
        signals_group=scenario.shutdown.to == "group" or scenario.entrypoint != "serve",
        overrides=overrides,
        stand_ins=stand_ins,
    )


def _unchecked_all2all(scenario: Scenario, model: ReadyModel, device: str) -> list[str]:
    backend, parallel = all2all.backend_in(scenario.flags, scenario.env), scenario.parallel
    if not backend or (device == "cuda" and model.has_experts and parallel.ep and parallel.dp > 1):
        return []
    return [f"all-to-all: {backend} is not checked, which takes an MoE with DP and EP on GPUs"]


def _filled_in(
    options: Options, case: Case, target: Target, model: ReadyModel
) -> tuple[dict[str, Any], dict[str, str]]:
    """With the paths that vLLM will see, and the values of secrets."""
    flags, env = surroundings.with_real_paths([options.flags, options.env], case, target)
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
    """Without its command."""
    needs = surroundings.needs_of(f"{case.id} node {index}", case, target, model)
    private = {"TMPDIR": "tmp"}
    if needs.user and target.python.startswith(target.mounts):
        # The image around a host's environment knows no user, and torch asks for a name.
        private["HOME"], env = "home", {"USER": needs.user.partition(":")[0]} | env
    volumes = {}
    if not needs.user and (root := allocation.shared_compile_cache):  # only root can write there
        if target.image_id:  # a volume, so that the container's root owns no file of the host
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
