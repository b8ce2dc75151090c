"""Startup: it came in time, every engine generated, and what ran is what was asked for."""

import math
from collections.abc import Iterator
from typing import Any

from harness.analysis.checks.gpus import crowding_problems
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun, not_shown
from harness.core.compat import options
from harness.core.compat.flags import GRAPH_MODES, canonical_flag
from harness.core.compat.markers import GENERATED_TOKENS_METRIC
from harness.core.compat.versions import Feature, has, is_checked
from harness.core.kinds import Kind
from harness.core.recording.format import EventKind
from harness.core.text import counted, shorten
from harness.core.verdict import Check

_CONFIG_LINE = "`Initializing a V1 LLM engine ... with config` line"


#: Whether what ran is what was asked for: vLLM shows it, contradicts it, or does not say.


def topology_problems(story: RecordedRun) -> Iterator[Problem]:
    yield from _engines(story)
    if story.ready == math.inf:
        if story.was_stopped_starting and story.detector.evidence.configs:
            yield from _settings(story)
        return
    # A script that broke off may not have started all of its engines yet.
    if story.entrypoint == "script" and not story.has_finished_well:
        return
    for check in (_settings, _ranks, _experts, _all2all, _executor, _dp_backend, _graphs):
        yield from check(story)
    yield from crowding_problems(story)


def _contradicted(story: RecordedRun, message: str) -> Problem:
    proof = story.recording.first(EventKind.ENGINES)
    time = min(story.ready, story.signalled, proof.time if proof else math.inf)
    return Problem(Kind.WRONG_TOPOLOGY, time, message, check=Check.STARTUP)


def _not_shown(story: RecordedRun, message: str, subject: str, looked_for: str) -> Problem:
    return not_shown(story, _contradicted(story, message), subject, looked_for)


def _flags(story: RecordedRun) -> dict[str, Any]:
    return {canonical_flag(name): value for name, value in story.scenario_keys["args"].items()}


def _is_mode_open(story: RecordedRun) -> bool:
    return story.entrypoint == "script" and story.scenario_keys["mode"] is None


def _engines(story: RecordedRun) -> Iterator[Problem]:
    proof = story.recording.first(EventKind.ENGINES)
    if proof and (
        idle := [engine for engine, tokens in enumerate(proof.fields["tokens"]) if not tokens]
    ):
        message = f"DP engines {idle} generated no tokens"
        if any(proof.fields["tokens"]):
            yield _contradicted(story, message)
        else:  # though the server has answered
            metric = f"`{GENERATED_TOKENS_METRIC}` for any engine in /metrics"
            yield _not_shown(story, message, f"dp={story.topology.dp}", metric)
    if story.has_finished_well and story.ready == math.inf:
        message = "the script ended well, but its log shows no engine of vLLM coming up"
        yield _not_shown(story, message, "the engine's start", "`init engine` line")


def _settings(story: RecordedRun) -> Iterator[Problem]:
    evidence, topology = story.detector.evidence, story.topology
    if not evidence.configs:
        message = "vLLM did not log its engine's configuration, so the topology is unproven"
        yield _not_shown(story, message, "the topology", _CONFIG_LINE)
    asked = {
        "tensor_parallel_size": str(topology.tp),
        "pipeline_parallel_size": str(topology.pp),
        "enforce_eager": str(story.manifest["mode"] == "eager"),
        "device_config": story.manifest["device"],
    }
    if _is_mode_open(story):
        del asked["enforce_eager"]
    for name, value in asked.items():
        message = f"the scenario needs {name}={value}, but vLLM ran with"
        for seen in sorted(evidence.stated(name) - {value}):
            yield _contradicted(story, f"{message} {seen}")
        if any(name not in config for config in evidence.configs):
            looked_for = f"`{name}=` in the {_CONFIG_LINE}"
            yield _not_shown(story, f"{message} nothing", f"{name}={value}", looked_for)
    # The engines of a dense model each report 1, so only their tokens can prove the DP size.
    if story.entrypoint != "script":
        for seen in sorted(evidence.stated("data_parallel_size") - {"1", str(topology.dp)}):
            needed = f"data_parallel_size={topology.dp}"
            yield _contradicted(story, f"the scenario needs {needed}, but vLLM ran with {seen}")


def _ranks(story: RecordedRun) -> Iterator[Problem]:
    holders = story.roster.holders
    ranks = [rank for process in holders if (rank := story.roster.rank(process)) is not None]
    wanted = story.topology.world_size
    if story.entrypoint == "script" and len(holders) >= wanted:
        return  # it may start one engine after another
    message = f"the scenario needs {counted(wanted, 'rank')}, but {len(holders)} ran"
    if len(holders) < wanted:  # a rank whose name and lines are new looks like any other process
        missing = counted(wanted - len(holders), "rank")
        looked_for = f"worker's name or `world_size=N rank=R` line for {missing}"
        yield _not_shown(story, message, f"a world size of {wanted}", looked_for)
    elif len(holders) > wanted:
        yield _contradicted(story, message)
    elif len(set(ranks)) != len(ranks) or any(rank >= wanted for rank in ranks):
        message = f"the scenario needs ranks 0 to {wanted - 1}, but these ran: {sorted(ranks)}"
        yield _contradicted(story, message)


def _experts(story: RecordedRun) -> Iterator[Problem]:
    evidence, topology = story.detector.evidence, story.topology
    size = topology.dp * topology.tp
    message = f"the scenario needs experts shared over {size} ranks, but vLLM shared"
    if not topology.ep:
        is_named = any(p.name and p.name.ep is not None for p in story.roster.holders)
        if evidence.ep_sizes or evidence.has_ep_argument or is_named:
            message = "the scenario has expert parallelism off, but vLLM ran with it"
            yield _contradicted(story, message)
    elif not has(story.version, Feature.LOGS_EXPERT_MAP):
        if has(story.version, Feature.LOGS_ARGUMENTS) and not evidence.has_ep_argument:
            message = "the scenario needs expert parallelism, but vLLM did not take the flag"
            yield _contradicted(story, message)
    elif not evidence.ep_sizes:
        looked_for = "`[EP Rank R/N] Expert parallelism is enabled` line"
        yield _not_shown(story, f"{message} none", "expert parallelism", looked_for)
    elif evidence.ep_sizes != {size}:
        yield _contradicted(story, f"{message} over {sorted(evidence.ep_sizes)}")


def _all2all(story: RecordedRun) -> Iterator[Problem]:
    """vLLM falls back to another back end with no more than a warning."""
    backend = options.backend_in(_flags(story), story.scenario_keys["env"])
    if not backend or story.manifest["device"] == "cpu":  # which has only one
        return
    managers, own = story.detector.evidence.all2all_managers, options.MANAGERS.get(backend, ())
    known = {name for names in options.MANAGERS.values() for name in names}
    message = f"the scenario needs the all-to-all back end {backend}, but vLLM used"
    is_due = story.topology.dp > 1 and story.manifest["model"]["has_experts"]
    if others := sorted((managers & known) - {*own}):
        yield _contradicted(story, f"{message} {', '.join(others)}")
    elif is_due and has(story.version, Feature.LOGS_ALL2ALL) and managers.isdisjoint(own):
        used = ", ".join(sorted(managers)) or "none"
        looked_for = f"`Using {own[0] if own else backend} all2all manager` line"
        subject = f"the all-to-all back end {backend}"
        yield _not_shown(story, f"{message} {used}", subject, looked_for)


def _executor(story: RecordedRun) -> Iterator[Problem]:
    backend = _flags(story).get("distributed-executor-backend")
    has_ray_workers = any(p.name and p.name.is_ray_worker for p in story.roster.holders)
    if backend == "ray" and not has_ray_workers:
        message = "the scenario needs the Ray executor, but no rank ran as a worker of Ray's"
        yield _not_shown(story, message, "the Ray executor", "rank named `RayWorker...`")
    elif backend in ("mp", "uni") and has_ray_workers:
        message = f"the scenario needs the {backend} executor, but ranks ran as workers of Ray's"
        yield _contradicted(story, message)


def _dp_backend(story: RecordedRun) -> Iterator[Problem]:
    if story.entrypoint != "serve" or not has(story.version, Feature.LOGS_DP_BACKEND):
        return
    backend = _flags(story).get("data-parallel-backend", "mp")
    message = f"the scenario needs the DP back end {backend}, but vLLM"
    if story.detector.evidence.has_ray_dp_backend:
        if backend != "ray":
            yield _contradicted(story, f"{message} started its engines through Ray")
    elif backend == "ray":
        looked_for = "`Starting ray-based data parallel backend` line"
        yield _not_shown(story, f"{message} did not start it", "the DP back end ray", looked_for)


def _graphs(story: RecordedRun) -> Iterator[Problem]:
    if _is_mode_open(story):
        return
    evidence, mode = story.detector.evidence, story.manifest["mode"]
    message = f"the scenario needs {mode} mode, but vLLM"
    modes = evidence.changed_graph_modes or evidence.stated("cudagraph_mode")
    finished = [capture for capture in evidence.captures.values() if capture.is_finished]
    # Only a checked release is known not to have profiled its memory in other words.
    may_be_of_profiling = evidence.has_profiled_memory or not is_checked(story.version)
    kept = [
        capture for capture in finished if capture.is_after_profiling or not may_be_of_profiling
    ]
    if mode == "eager":
        if finished:
            yield _contradicted(story, f"{message} captured CUDA graphs")
    elif "NONE" in modes or "True" in evidence.stated("enforce_eager"):
        yield _contradicted(story, f"{message} captured no CUDA graphs")
    elif not kept:
        looked_for = "`Graph capturing finished` line after `Available KV cache memory`"
        yield _not_shown(story, f"{message} captured no CUDA graphs", f"{mode} mode", looked_for)
    elif mode in GRAPH_MODES:
        yield from _graph_kinds(story, mode, modes, {k for one in kept for k in one.kinds})


def _graph_kinds(
    story: RecordedRun, mode: str, modes: set[str], kinds: set[str]
) -> Iterator[Problem]:
    """`modes` are those that vLLM states, and `kinds` those of its progress bars.

    A worker can give up the full graphs of its configuration, but never adds any. Full graphs for
    decoding alone still count.
    """
    message = f"the scenario needs {mode} mode, but vLLM"
    if mode == "piecewise" and any("FULL" in name for name in kinds | modes):
        yield _contradicted(story, f"{message} captured full CUDA graphs")
    elif mode == "full" and "PIECEWISE" in modes:
        yield _contradicted(story, f"{message} captured no full CUDA graphs")
    elif GRAPH_MODES[mode] not in (kinds if mode == "full" else kinds | modes):
        unlogged = (
            f"vLLM did not log which CUDA graphs it captured, so {mode} mode is unproven; "
            "only its progress bar says so, which use-tqdm-on-load must leave on"
        )
        message = f"{message} captured no full CUDA graphs" if kinds else unlogged
        looked_for = f"progress bar `Capturing CUDA graphs ({GRAPH_MODES[mode]})`"
        yield _not_shown(story, message, f"{mode} mode", looked_for)


def startup_problems(story: RecordedRun, has_crashed: bool) -> Iterator[Problem]:
    for event in story.recording.all(EventKind.GAVE_UP):
        if event.fields["stage"] == "startup":
            state = "answers, but gave no tokens" if story.listening < math.inf else "was not ready"
            who = "the server" if story.entrypoint == "serve" else "vLLM"
            problem = Problem(
                Kind.HANG, event.time, f"{who} {state} in {event.fields['seconds']:g} s"
            )
            problem.is_consequence = has_crashed
            if last := story.last_line_before_stop:
                problem.excerpt = [(last.number, shorten(last.text, 1000))]
            yield problem
    yield from topology_problems(story)
