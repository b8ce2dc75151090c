"""Startup: it came in time, every engine generated, and what ran is what was asked for."""

import math
from collections.abc import Iterator

from harness.dialect.flags import GRAPH_MODES, canonical_flag
from harness.dialect.versions import Feature, has
from harness.judge.problem import Problem
from harness.judge.story import Story
from harness.judge.verdict import Check
from harness.kinds import Kind
from harness.record.format import EventKind
from harness.text import counted, shorten


def startup_problems(story: Story, has_crashed: bool) -> Iterator[Problem]:
    for event in story.recording.all(EventKind.GAVE_UP):
        if event["stage"] == "startup":
            state = "answers, but gave no tokens" if story.listening < math.inf else "was not ready"
            who = "the server" if story.entrypoint == "serve" else "vLLM"
            problem = Problem(Kind.HANG, event.time, f"{who} {state} in {event['seconds']:g} s")
            problem.is_consequence = has_crashed
            if last := story.last_line_before_stop:
                problem.excerpt = [(last.number, shorten(last.text, 1000))]
            yield problem

    proof = story.recording.first(EventKind.ENGINES)
    if proof and (idle := [engine for engine, tokens in enumerate(proof["tokens"]) if not tokens]):
        yield Problem(Kind.WRONG_TOPOLOGY, proof.time, f"DP engines {idle} generated no tokens")
    if story.has_finished_well and story.ready == math.inf:
        message = "the script ended well, but its log shows no engine of vLLM coming up"
        yield Problem(Kind.WRONG_TOPOLOGY, story.signalled, message, check=Check.STARTUP)
    for message in _differences(story):
        time = min(story.ready, story.signalled)
        yield Problem(Kind.WRONG_TOPOLOGY, time, message, check=Check.STARTUP)


def _differences(story: Story) -> Iterator[str]:
    if story.ready == math.inf:
        if story.was_stopped_starting and story.detector.evidence.configs:
            yield from _settings(story)
        return
    # A script that broke off may not have started all of its engines yet.
    if story.entrypoint == "script" and not story.has_finished_well:
        return
    for check in (_settings, _ranks, _experts, _executor):
        yield from check(story)
    if not _is_mode_open(story):
        yield from _graphs(story)


def _is_mode_open(story: Story) -> bool:
    return story.entrypoint == "script" and story.scenario_keys["mode"] is None


def _settings(story: Story) -> Iterator[str]:
    configs = story.detector.evidence.configs
    if not configs:
        yield "vLLM did not log its engine's configuration, so the topology is unproven"
    # Not the DP size: the engines of a dense model each report 1. Their tokens prove it.
    asked = {
        "tensor_parallel_size": str(story.topology.tp),
        "pipeline_parallel_size": str(story.topology.pp),
        "enforce_eager": str(story.manifest["mode"] == "eager"),
        "device_config": story.manifest["device"],
    }
    if _is_mode_open(story):
        del asked["enforce_eager"]
    for name, value in asked.items():
        for seen in sorted({config.get(name, "nothing") for config in configs} - {value}):
            yield f"the scenario needs {name}={value}, but vLLM ran with {seen}"


def _ranks(story: Story) -> Iterator[str]:
    holders = story.roster.holders
    ranks = [rank for process in holders if (rank := story.roster.rank(process)) is not None]
    wanted = story.topology.world_size
    if story.entrypoint == "script" and len(holders) >= wanted:
        return  # it may start one engine after another
    if len(holders) != wanted:
        yield f"the scenario needs {counted(wanted, 'rank')}, but {len(holders)} ran"
    elif len(set(ranks)) != len(ranks) or any(rank >= wanted for rank in ranks):
        yield f"the scenario needs ranks 0 to {wanted - 1}, but these ran: {sorted(ranks)}"


def _experts(story: Story) -> Iterator[str]:
    evidence, topology = story.detector.evidence, story.topology
    size = topology.dp * topology.tp
    if not topology.ep:
        if evidence.ep_sizes or evidence.has_ep_argument:
            yield "the scenario has expert parallelism off, but vLLM ran with it"
    elif has(story.version, Feature.LOGS_EXPERT_MAP):
        if evidence.ep_sizes != {size}:
            seen = f"over {sorted(evidence.ep_sizes)}" if evidence.ep_sizes else "none"
            yield f"the scenario needs experts shared over {size} ranks, but vLLM shared {seen}"
    elif has(story.version, Feature.LOGS_ARGUMENTS) and not evidence.has_ep_argument:
        yield "the scenario needs expert parallelism, but vLLM did not take the flag"


def _graphs(story: Story) -> Iterator[str]:
    evidence, mode = story.detector.evidence, story.manifest["mode"]
    if evidence.has_captured_graphs != (mode != "eager"):
        captured = "captured" if evidence.has_captured_graphs else "captured no"
        yield f"the scenario needs {mode} mode, but vLLM {captured} CUDA graphs"
    elif mode in GRAPH_MODES and not evidence.graph_kinds:
        yield (
            f"vLLM did not log which CUDA graphs it captured, so {mode} mode is unproven; "
            "only its progress bar says so, which use-tqdm-on-load must leave on"
        )
    # vLLM changes the mode without failing. Full graphs for decoding alone still count.
    elif mode in GRAPH_MODES and ("FULL" in evidence.graph_kinds) != (mode == "full"):
        captured = "captured no" if mode == "full" else "captured"
        yield f"the scenario needs {mode} mode, but vLLM {captured} full CUDA graphs"


def _executor(story: Story) -> Iterator[str]:
    flags = {canonical_flag(name): value for name, value in story.scenario_keys["args"].items()}
    if flags.get("distributed-executor-backend") == "ray" and not any(
        process.name and process.name.is_ray_worker for process in story.roster.holders
    ):
        yield "the scenario needs the Ray executor, but no rank ran as a worker of Ray's"
