"""The checks of startup: it came in time, and what ran is what the scenario asks for."""

import math
from collections.abc import Iterator
from typing import Any

from harness.analysis.checks.crashes import has_crashed
from harness.analysis.checks.gpus import shared_gpu_problems, strayed_rank_problems
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun, not_shown
from harness.core.compat import options
from harness.core.compat.flags import DCP_FLAG, GRAPH_MODES, canonical_flag
from harness.core.compat.markers import tokens_metric
from harness.core.compat.versions import Feature, has, is_checked
from harness.core.kinds import Kind
from harness.core.recording.format import EventKind
from harness.core.text import counted, shorten

_CONFIG_LINE = "`Initializing a V1 LLM engine ... with config` line"


def timeout_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds a startup that the run gave up waiting for."""
    for event in run.recording.all(EventKind.GAVE_UP):
        if event.fields["stage"] == "startup":
            state = "answers, but gave no tokens" if run.listening < math.inf else "was not ready"
            who = "the server" if run.entrypoint == "serve" else "vLLM"
            problem = Problem(
                Kind.HANG, event.time, f"{who} {state} in {event.fields['seconds']:g} s"
            )
            problem.is_consequence = has_crashed(run)
            if last := run.last_line_before_stop:
                problem.excerpt = [(last.number, shorten(last.text, 1000))]
            yield problem


def topology_problems(run: RecordedRun) -> Iterator[Problem]:
    """Compares the engines, ranks, back ends and CUDA graphs that ran with the scenario's.

    vLLM shows each of them, contradicts it, or does not say. Only the first passes.
    """
    yield from _engines(run)
    yield from strayed_rank_problems(run)
    for own in run.servers if run.is_launch else ():
        for problem in () if own.server and own.server.is_router else _of_a_server(own):
            problem.server = own.server
            yield problem


def _of_a_server(run: RecordedRun) -> Iterator[Problem]:
    if run.ready == math.inf:
        if run.was_stopped_starting and run.detector.evidence.configs:
            yield from _settings(run)
        return
    # A script that broke off may not have started all of its engines yet.
    if run.entrypoint == "script" and not run.has_finished_well:
        return
    for check in (_settings, _ranks, _dcp, _experts, _all2all, _executor, _dp_backend, _graphs):
        yield from check(run)
    yield from _load_balancing(run)
    yield from shared_gpu_problems(run)


def _contradicted(run: RecordedRun, message: str) -> Problem:
    proof = run.recording.first(EventKind.ENGINES)
    time = min(run.ready, run.signalled, proof.time if proof else math.inf)
    return Problem(Kind.WRONG_TOPOLOGY, time, message)


def _not_shown(run: RecordedRun, message: str, subject: str, looked_for: str) -> Problem:
    return not_shown(run, _contradicted(run, message), subject, looked_for)


def _flags(run: RecordedRun) -> dict[str, Any]:
    return {canonical_flag(name): value for name, value in run.scenario_keys["args"].items()}


def _is_mode_open(run: RecordedRun) -> bool:
    """Whether a script is free to choose between eager mode and CUDA graphs."""
    return run.entrypoint == "script" and run.scenario_keys["mode"] is None


def _engines(run: RecordedRun) -> Iterator[Problem]:
    """Checks that every DP engine generated tokens."""
    proof = run.recording.first(EventKind.ENGINES)
    if proof and (
        idle := [engine for engine, tokens in enumerate(proof.fields["tokens"]) if not tokens]
    ):
        message = f"DP engines {idle} {'pooled' if run.pooling_api else 'generated'} no tokens"
        if any(proof.fields["tokens"]):
            yield _contradicted(run, message)
        else:  # though the server has answered
            metric = f"`{tokens_metric(run.pooling_api)}` for any engine in /metrics"
            yield _not_shown(run, message, f"dp={run.topology.dp}", metric)
    if run.has_finished_well and run.ready == math.inf:
        message = "the script ended well, but its log shows no engine of vLLM coming up"
        yield _not_shown(run, message, "the engine's start", "`init engine` line")


def _settings(run: RecordedRun) -> Iterator[Problem]:
    """Checks the configuration that each engine logs."""
    evidence, topology = run.detector.evidence, run.topology
    if not evidence.configs:
        message = "vLLM did not log its engine's configuration, so the topology is unproven"
        yield _not_shown(run, message, "the topology", _CONFIG_LINE)
    asked = {
        "tensor_parallel_size": str(topology.tp),
        "pipeline_parallel_size": str(topology.pp),
        "enforce_eager": str(run.manifest["mode"] == "eager"),
        "device_config": run.manifest["device"],
    }
    if _is_mode_open(run):
        del asked["enforce_eager"]
    for name, value in asked.items():
        message = f"the scenario needs {name}={value}, but vLLM ran with"
        for seen in sorted(evidence.stated(name) - {value}):
            yield _contradicted(run, f"{message} {seen}")
        if any(name not in config for config in evidence.configs):
            looked_for = f"`{name}=` in the {_CONFIG_LINE}"
            yield _not_shown(run, f"{message} nothing", f"{name}={value}", looked_for)
    # The engines of a dense model each report 1, so only their tokens can prove the DP size.
    if run.entrypoint != "script":
        for seen in sorted(evidence.stated("data_parallel_size") - {"1", str(topology.dp)}):
            needed = f"data_parallel_size={topology.dp}"
            yield _contradicted(run, f"the scenario needs {needed}, but vLLM ran with {seen}")


def _ranks(run: RecordedRun) -> Iterator[Problem]:
    """Checks that each rank of the world ran exactly once."""
    holders = run.roster.holders
    ranks = [rank for process in holders if (rank := run.roster.rank(process)) is not None]
    world_size = run.topology.world_size
    if run.entrypoint == "script" and len(holders) >= world_size:
        return  # it may start one engine after another
    message = f"the scenario needs {counted(world_size, 'rank')}, but {len(holders)} ran"
    if (
        len(holders) < world_size
    ):  # a rank whose name and lines are new looks like any other process
        missing = counted(world_size - len(holders), "rank")
        looked_for = f"worker's name or `world_size=N rank=R` line for {missing}"
        yield _not_shown(run, message, f"a world size of {world_size}", looked_for)
    elif len(holders) > world_size:
        yield _contradicted(run, message)
    elif len(set(ranks)) != len(ranks) or any(rank >= world_size for rank in ranks):
        message = f"the scenario needs ranks 0 to {world_size - 1}, but these ran: {sorted(ranks)}"
        yield _contradicted(run, message)


def _dcp(run: RecordedRun) -> Iterator[Problem]:
    """Checks the DCP size that the engines log, and the DCP rank that each worker has taken."""
    evidence, size, keys = run.detector.evidence, run.topology.dcp, run.scenario_keys
    has_own_command = run.entrypoint == "script" or keys.get("container", {}).get("entrypoint")
    if size == 1 and (has_own_command or DCP_FLAG in _flags(run)):
        return  # its size need not be in the manifest
    message = f"the scenario needs dcp={size}, but"
    sizes = evidence.dcp_sizes | set(map(int, evidence.stated("decode_context_parallel_size")))
    if others := sorted(sizes - {size}):
        yield _contradicted(run, f"{message} vLLM ran with {others[0]}")
        return
    if size > 1 and not sizes:
        looked_for = f"`decode_context_parallel_size=` in the {_CONFIG_LINE}"
        yield _not_shown(run, f"{message} vLLM logged no DCP size", f"dcp={size}", looked_for)
    # A worker names itself from the groups that it has joined. Ray's workers do not.
    for process in run.roster.holders if has(run.version, Feature.DCP_NAMES) else ():
        name, who = process.name, run.roster.label(process)
        if not name or name.tp is None or name.dcp == (name.tp % size if size > 1 else None):
            continue
        if name.dcp is None:
            looked_for = f"`_DCP` in the name of {who}"
            yield _not_shown(run, f"{message} {who} is in no DCP group", f"dcp={size}", looked_for)
        else:
            yield _contradicted(run, f"{message} {who} is TP rank {name.tp}, DCP rank {name.dcp}")
        return


def _experts(run: RecordedRun) -> Iterator[Problem]:
    """Checks that expert parallelism is on or off as asked, and over the right number of ranks."""
    evidence, topology = run.detector.evidence, run.topology
    size = topology.dp * topology.tp
    message = f"the scenario needs experts shared over {size} ranks, but vLLM shared"
    if not topology.ep:
        is_named = any(p.name and p.name.ep is not None for p in run.roster.holders)
        if evidence.ep_sizes or evidence.has_ep_argument or is_named:
            message = "the scenario has expert parallelism off, but vLLM ran with it"
            yield _contradicted(run, message)
    elif not has(run.version, Feature.LOGS_EXPERT_MAP):
        if has(run.version, Feature.LOGS_ARGUMENTS) and not evidence.has_ep_argument:
            message = "the scenario needs expert parallelism, but vLLM did not take the flag"
            yield _contradicted(run, message)
    elif not evidence.ep_sizes:
        looked_for = "`[EP Rank R/N] Expert parallelism is enabled` line"
        yield _not_shown(run, f"{message} none", "expert parallelism", looked_for)
    elif evidence.ep_sizes != {size}:
        yield _contradicted(run, f"{message} over {sorted(evidence.ep_sizes)}")


def _all2all(run: RecordedRun) -> Iterator[Problem]:
    """Checks the all-to-all back end, since vLLM falls back to another with only a warning."""
    backend = options.backend_in(_flags(run), run.scenario_keys["env"])
    if not backend or run.manifest["device"] == "cpu":  # which has only one
        return
    managers, own = run.detector.evidence.all2all_managers, options.MANAGERS.get(backend, ())
    known = {name for names in options.MANAGERS.values() for name in names}
    message = f"the scenario needs the all-to-all back end {backend}, but vLLM used"
    is_due = run.topology.dp > 1 and run.manifest["model"]["has_experts"]
    if others := sorted((managers & known) - {*own}):
        yield _contradicted(run, f"{message} {', '.join(others)}")
    elif is_due and has(run.version, Feature.LOGS_ALL2ALL) and managers.isdisjoint(own):
        used = ", ".join(sorted(managers)) or "none"
        looked_for = f"`Using {own[0] if own else backend} all2all manager` line"
        subject = f"the all-to-all back end {backend}"
        yield _not_shown(run, f"{message} {used}", subject, looked_for)


def _executor(run: RecordedRun) -> Iterator[Problem]:
    backend = _flags(run).get("distributed-executor-backend")
    has_ray_workers = any(p.name and p.name.is_ray_worker for p in run.roster.holders)
    if backend == "ray" and not has_ray_workers:
        message = "the scenario needs the Ray executor, but no rank ran as a worker of Ray's"
        yield _not_shown(run, message, "the Ray executor", "rank named `RayWorker...`")
    elif backend in ("mp", "uni") and has_ray_workers:
        message = f"the scenario needs the {backend} executor, but ranks ran as workers of Ray's"
        yield _contradicted(run, message)


def _dp_backend(run: RecordedRun) -> Iterator[Problem]:
    if run.entrypoint != "serve" or not has(run.version, Feature.LOGS_DP_BACKEND):
        return
    backend = _flags(run).get("data-parallel-backend", "mp")
    message = f"the scenario needs the DP back end {backend}, but vLLM"
    if run.detector.evidence.has_ray_dp_backend:
        if backend != "ray":
            yield _contradicted(run, f"{message} started its engines through Ray")
    elif backend == "ray":
        looked_for = "`Starting ray-based data parallel backend` line"
        yield _not_shown(run, f"{message} did not start it", "the DP back end ray", looked_for)


def _load_balancing(run: RecordedRun) -> Iterator[Problem]:
    """Checks that each API server has just its own node's engines."""
    how = run.scenario_keys["parallel"].get("load_balancing", "internal")
    if how == "internal":
        return
    message = f"the scenario needs {how} load balancing, but"
    seen = {event.fields["node"]: event.fields for event in run.recording.all(EventKind.API_SERVER)}
    for number, node in enumerate(run.nodes):
        if not (own := seen.get(node)) or not own["engines"]:
            metric = f"`{tokens_metric(run.pooling_api)}` in the /metrics of node {number}"
            lack = f"{message} node {number} shows no DP engine"
            yield _not_shown(run, lack, f"{how} load balancing", metric)
        elif own["engines"] != own["planned"]:
            has = f"has the DP engines {own['engines']}, not {own['planned']}"
            yield _contradicted(run, f"{message} the API server of node {number} {has}")


def _graphs(run: RecordedRun) -> Iterator[Problem]:
    """Checks that CUDA graphs were captured, or not, as the mode asks."""
    if _is_mode_open(run):
        return
    evidence, mode = run.detector.evidence, run.manifest["mode"]
    message = f"the scenario needs {mode} mode, but vLLM"
    modes = evidence.changed_graph_modes or evidence.stated("cudagraph_mode")
    finished = [capture for capture in evidence.captures.values() if capture.is_finished]
    # Only a checked release is known not to have profiled its memory in other words.
    may_be_of_profiling = evidence.has_profiled_memory or not is_checked(run.version)
    kept = [
        capture for capture in finished if capture.is_after_profiling or not may_be_of_profiling
    ]
    if mode == "eager":
        if finished:
            yield _contradicted(run, f"{message} captured CUDA graphs")
    elif "NONE" in modes or "True" in evidence.stated("enforce_eager"):
        yield _contradicted(run, f"{message} captured no CUDA graphs")
    elif not kept:
        looked_for = "`Graph capturing finished` line after `Available KV cache memory`"
        yield _not_shown(run, f"{message} captured no CUDA graphs", f"{mode} mode", looked_for)
    elif mode in GRAPH_MODES:
        yield from _graph_kinds(run, mode, modes, {k for one in kept for k in one.kinds})


def _graph_kinds(
    run: RecordedRun, mode: str, modes: set[str], kinds: set[str]
) -> Iterator[Problem]:
    """Checks that the graphs are full or piecewise, as the mode asks.

    `modes` are those that vLLM states, and `kinds` those of its progress bars. A worker can give up
    the full graphs of its configuration, but never adds any. Full graphs for decoding alone still
    count.
    """
    message = f"the scenario needs {mode} mode, but vLLM"
    if mode == "piecewise" and any("FULL" in name for name in kinds | modes):
        yield _contradicted(run, f"{message} captured full CUDA graphs")
    elif mode == "full" and "PIECEWISE" in modes:
        yield _contradicted(run, f"{message} captured no full CUDA graphs")
    elif GRAPH_MODES[mode] not in (kinds if mode == "full" else kinds | modes):
        unlogged = (
            f"vLLM did not log which CUDA graphs it captured, so {mode} mode is unproven; "
            "only its progress bar says so, which use-tqdm-on-load must leave on"
        )
        message = f"{message} captured no full CUDA graphs" if kinds else unlogged
        looked_for = f"progress bar `Capturing CUDA graphs ({GRAPH_MODES[mode]})`"
        yield _not_shown(run, message, f"{mode} mode", looked_for)
