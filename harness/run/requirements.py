"""Every reason to skip a case. All are known before anything is started."""

from harness.backends.base import Runtime
from harness.core.compat import ray
from harness.core.compat.flags import GRAPH_MODES, is_model_specific
from harness.core.compat.options import WITHOUT_GRAPHS, FittedOptions, backend_in, fit_options
from harness.core.compat.transfer import NIXL, uses_nixl
from harness.core.compat.versions import Feature, has, in_range
from harness.core.errors import CannotRunHere
from harness.core.target import Target
from harness.run.layout import engines_span_nodes, node_count
from harness.run.ray_layout import has_cluster
from harness.scenario.consistency import ray_conflicts
from harness.scenario.roles import VLLM_ROUTER, transfer_config_in
from harness.scenario.schema import Scenario
from harness.scenario.sections import EAGER, Model
from harness.scenario.step_needs import needs_real_weights
from harness.scenario.steps import PAUSE, RELOAD_WEIGHTS, RESET_PREFIX_CACHE, RESET_WEIGHTS, SLEEP

_PACKAGES = {"ray": "ray", "deepep": "deep-ep", "pplx": "pplx-kernels"}  # by back end
_FEATURES_OF_STEPS = {
    PAUSE: Feature.ENGINE_PAUSE,
    SLEEP: Feature.ENGINE_PAUSE,
    RESET_WEIGHTS: Feature.WEIGHT_CHECKER,
    RELOAD_WEIGHTS: Feature.RELOAD_WEIGHTS,
    RESET_PREFIX_CACHE: Feature.RESET_WHILE_RUNNING,
}
_RAY_DEVICE_KEY = """
try:
    from vllm.platforms.cpu import CpuPlatform
    print(f"key={CpuPlatform.ray_device_key!r}")
except (ImportError, AttributeError):
    print("none")
"""


def mode_on(device: str, scenario: Scenario) -> str:
    """Returns the mode, such as eager or graph, in which the scenario runs on this device."""
    if scenario.mode not in (None, "eager") and device == "cpu":
        raise CannotRunHere(f"{scenario.mode} mode needs CUDA graphs, which the CPU does not have")
    has_graphs = device == "cuda" and not backend_without_graphs(scenario)
    return scenario.mode or ("graph" if has_graphs else "eager")


def backend_without_graphs(scenario: Scenario) -> str | None:
    """The scenario's all-to-all back end, if vLLM turns CUDA graphs off for it."""
    backend = backend_in(scenario.flags, scenario.env)
    return backend if backend in WITHOUT_GRAPHS and scenario.parallel.dp > 1 else None


def can_pin_engine(scenario: Scenario, version: str) -> bool:
    """Whether a request can choose its DP engine. The pooling endpoints ignore the header."""
    has_header = has(version, Feature.DP_RANK_HEADER) and not scenario.pooling_api
    has_own_port = scenario.parallel.load_balancing == "external"
    return scenario.parallel.dp > 1 and (has_header or has_own_port) and not scenario.router


def require_setting(scenario: Scenario, model: Model, device: str, share_gpu: bool) -> None:
    """Skips a scenario that cannot run on this device, with this model or on a shared GPU."""
    requires, mode = scenario.requires, mode_on(device, scenario)
    is_split = share_gpu and scenario.parallel.topology.world_size > 1
    reference = scenario.reference
    if requires.device not in (None, device):
        raise CannotRunHere(f"requires the {requires.device} device")
    if device == "cpu" and requires.concerns_gpus and not scenario.stand_in:
        raise CannotRunHere("requires GPUs, and has no stand_in for the CPU")
    if scenario.uses_ray and is_split:
        for _, cause in ray_conflicts(scenario, node_count(scenario, share_gpu)):
            raise CannotRunHere(f"ranks that share a GPU are each a node, and {cause}")
    if device == "cpu" and scenario.topology_with(model != scenario.model).dcp > 1:
        raise CannotRunHere("decode context parallelism needs GPUs; no CPU attention supports it")
    if is_split and scenario.entrypoint != "serve":
        raise CannotRunHere("only a server's ranks can be started as nodes that share a GPU")
    balancing, has_one_rank = (
        scenario.parallel.load_balancing,
        scenario.parallel.topology.ranks_per_engine == 1,
    )
    if is_split and (balancing == "hybrid" or (balancing == "external" and not has_one_rank)):
        raise CannotRunHere(
            f"its {balancing} load balancing has nodes with several ranks, which cannot share a GPU"
        )
    if share_gpu and scenario.nodes not in (1, node_count(scenario, share_gpu)):
        raise CannotRunHere(
            f"its {scenario.nodes} nodes have several ranks, which cannot share a GPU"
        )
    if reference == EAGER and mode == "eager":
        raise CannotRunHere("its reference is eager mode, in which it would run here itself")
    if scenario.accuracy and model.has_dummy_weights:
        raise CannotRunHere(f"{model.name} has dummy weights, so it cannot be scored")
    has_own_bound = scenario.accuracy and scenario.accuracy.min_score
    if model != scenario.model and (has_own_bound or any(x.figures for x in scenario.load)):
        raise CannotRunHere("its bound on a score is for the real model, not a stand-in")
    if (reference or scenario.fails_under_load) and model.has_dummy_weights:
        raise CannotRunHere(f"{model.name} has dummy weights, so no outputs can be compared")
    features = {key for load in scenario.load for kind in load.mix for key in kind.features}
    if features and (model.has_dummy_weights or scenario.flags.get("load-format") == "dummy"):
        raise CannotRunHere(f"{model.name} has dummy weights, so its mix cannot be checked")
    if model != scenario.model and (own := sorted(features - {"json_schema"})):
        raise CannotRunHere(f"`{own[0]}` in its mix needs the real model, not a stand-in")
    for step in scenario.steps:
        if step.name == SLEEP and device == "cpu":
            raise CannotRunHere("the step sleep does nothing on the CPU")
        if needs_real_weights(step) and model.has_dummy_weights:
            raise CannotRunHere(f"{model.name} has dummy weights, and {step.name} needs real ones")
        if step.adapter and model != scenario.model:
            raise CannotRunHere(f"the step {step.name} needs the real model, not a stand-in")


def require_features(
    version: str, scenario: Scenario, mode: str, node_per_rank: bool, has_roles: bool = False
) -> None:
    """Skips a scenario that needs something which this version of vLLM lacks."""
    if (versions := scenario.requires.versions) and not in_range(version, versions):
        raise CannotRunHere(f"requires vLLM {versions}, not {version}")
    backend = backend_without_graphs(scenario)
    if backend and mode != "eager" and in_range(version, WITHOUT_GRAPHS[backend]):
        raise CannotRunHere(f"vLLM {version} has no CUDA graphs with {backend}; use `mode: eager`")
    topology, is_served = scenario.parallel.topology, scenario.entrypoint == "serve"
    nodes = node_count(scenario, node_per_rank)
    has_one_rank = any(load.pattern == "one_rank" for load in scenario.load)
    probes_engines = scenario.fails_under_load and topology.dp > 1 and not scenario.pooling_api
    needed = {
        Feature.DATA_PARALLEL: topology.dp > 1,
        Feature.EXPERT_PARALLEL: topology.ep,
        Feature.DCP: topology.dcp > 1,
        Feature.GRAPHS_WITH_DP: topology.dp > 1 and mode != "eager",
        Feature.GRAPH_MODES: mode in GRAPH_MODES,
        Feature.DP_RANK_HEADER: is_served and (has_one_rank or probes_engines),
        Feature.CACHE_SALT: scenario.fails_under_load,
        Feature.HEADLESS_DP: nodes > 1 and not scenario.uses_ray,
        Feature.NODE_RANKS: engines_span_nodes(topology, nodes) and not scenario.uses_ray,
        Feature.EXTERNAL_LB: scenario.parallel.load_balancing == "external",
        Feature.HYBRID_LB: scenario.parallel.load_balancing == "hybrid",
        Feature.TOKEN_SOURCES: has_roles or scenario.checks_offloading,
    }
    if steps := scenario.steps:  # their probes go to each engine, and past its prefix cache
        needed[Feature.CACHE_SALT] = True
        needed[Feature.DP_RANK_HEADER] |= topology.dp > 1
        needed |= {own: True for step in steps if (own := _FEATURES_OF_STEPS.get(step.name))}
    for feature, is_needed in needed.items():
        if is_needed and not has(version, feature):
            raise CannotRunHere(f"vLLM {version} lacks {feature.label} (since {feature.since})")


def require_packages(target: Target, scenario: Scenario) -> None:
    family = backend_in(scenario.flags, scenario.env).partition("_")[0]
    backends = ["ray", family] if scenario.uses_ray else [family]
    for backend in backends:
        if (package := _PACKAGES.get(backend)) and package not in target.packages:
            raise CannotRunHere(f"{target.spec} lacks the package {package}")


def require_ray_cluster(target: Target, scenario: Scenario, node_per_rank: bool) -> None:
    """Skips a case whose Ray or vLLM is too old for the cluster that it needs."""
    if not has_cluster(scenario, node_per_rank):
        return
    # Whoever reaches a cluster without a token can run any code on it.
    if not in_range(version := target.packages["ray"], f">={ray.FIRST_WITH_TOKENS}"):
        since = f"(since {ray.FIRST_WITH_TOKENS})"
        raise CannotRunHere(f"Ray {version} lacks the tokens that keep a cluster private {since}")
    spans = engines_span_nodes(scenario.parallel.topology, node_count(scenario, node_per_rank))
    known = target.vocabulary.variables
    is_needed = spans and scenario.flags.get("data-parallel-backend") == "ray"
    if is_needed and known and ray.PACK_STRATEGY not in known:
        raise CannotRunHere(f"vLLM {target.version} cannot spread a DP engine over Ray's nodes")


def runs_ray_on_cpu(target: Target, runtime: Runtime) -> bool:
    """Asks the target itself, since a patch or a plugin can give the CPU a resource of Ray's."""
    needs = target.node_needs(target.spec)
    return "key='GPU'" in runtime.run_python(needs, _RAY_DEVICE_KEY)


def packages_for_roles(scenario: Scenario, target: Target) -> list[str]:
    """Lists what the connector and the router need, and the target lacks."""
    servers = (replica.scenario for replica in scenario.replicas if replica.role)
    configs = (transfer_config_in(server.args) for server in servers)
    has_nixl = any(c is not None and uses_nixl({"kv_connector": NIXL} | c) for c in configs)
    needed = {"nixl": has_nixl, VLLM_ROUTER: scenario.router == VLLM_ROUTER}
    # NIXL also comes as nixl-cu12 and nixl-cu13.
    names = [name.replace("_", "-") for name in target.packages]
    return [p for p in needed if needed[p] and not any(name.startswith(p) for name in names)]


def options_for(target: Target, scenario: Scenario, has_stand_in: bool) -> FittedOptions:
    """Returns the scenario's flags and variables as this version of vLLM takes them."""
    flags, is_offline = scenario.flags, scenario.entrypoint != "serve"
    dropped = {
        flag: flags.pop(flag) for flag in [*flags] if has_stand_in and is_model_specific(flag)
    }
    options = fit_options(
        flags, scenario.env, target.version, target.vocabulary, is_offline, scenario.plugin_flags
    )
    options.notes += [f"{k}={value} dropped for the stand-in model" for k, value in dropped.items()]
    return options
