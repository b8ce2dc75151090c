"""An offline case's work, for driver/offline.py: which rank generates what, and in which order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.recording.format import RequestLabels
from harness.core.topology import Topology
from harness.run.load import patterns
from harness.scenario.cases import Case
from harness.scenario.requests import Request

LAST_PAUSE = 1.0  # as in vLLM's example, for DP engines to pause their loops before the exit
_SLOWEST_HEARTBEAT = 5.0

Labelled = tuple[Request, RequestLabels]


@dataclass
class Round:
    """One call of `generate` on every DP rank."""

    pattern: int | None
    pause: float
    by_engine: list[list[Labelled]]


def rounds_of(case: Case) -> list[Round]:
    """Deals each batch of the case's load out to the DP ranks."""
    scenario, engines = case.scenario, range(case.scenario.parallel.dp)
    rounds = []
    for pattern, requests in _batches(case):
        by_engine: list[list[Labelled]] = [[] for _ in engines]
        for turn, (request, labels) in enumerate(requests):
            engine = turn % len(engines) if request.engine is None else request.engine
            by_engine[engine].append((request, labels))
        for own in by_engine:
            if not own and scenario.placeholder_prompt:
                own.append((patterns.probe(scenario.load, None), {"stage": "placeholder"}))
        rounds.append(Round(pattern, requests[0][0].at, by_engine))
    return rounds


def job_of(
    case: Case, model: str, flags: list[str], mark: str, envs: list[dict[str, str]]
) -> dict[str, Any]:
    """Gives all that the driver has to do, as JSON values."""
    rounds = rounds_of(case)
    return {
        "model": model,
        "flags": flags,
        "mark": mark,
        "last_pause": LAST_PAUSE,
        "heartbeat": min(case.scenario.timeouts.stall / 4, _SLOWEST_HEARTBEAT),
        "engines": [
            {"env": env, "batches": [_batch(one, engine) for one in rounds]}
            for engine, env in enumerate(envs)
        ],
    }


def joined_engines(topology: Topology, port: int) -> list[dict[str, str]]:
    """Gives each DP rank the variables with which it joins the others."""
    shared = {"SIZE": str(topology.dp), "MASTER_IP": LOOPBACK, "MASTER_PORT": str(port)}
    own = ({"RANK": str(n), "RANK_LOCAL": str(n), **shared} for n in range(topology.dp))
    return [{f"VLLM_DP_{name}": value for name, value in env.items()} for env in own]


def separate_engines(topology: Topology, devices: str) -> list[dict[str, str]]:
    """Gives each DP rank its own GPUs, to run as an independent engine."""
    size, names = topology.ranks_per_engine, devices.split(",")
    shares = (names[n * size : (n + 1) * size] for n in range(topology.dp))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]


def _batches(case: Case) -> Iterator[tuple[int | None, list[Labelled]]]:
    scenario = case.scenario
    for index, load in enumerate(scenario.load):
        context, sent = patterns.context_of(case, index, can_pin_engine=True), 0
        for batch in patterns.batches(load, context):
            numbered = list(enumerate(batch.requests, sent))
            sent += len(numbered)
            labels: RequestLabels = {"stage": "load", "pattern": index}
            if numbered:
                yield index, [(request, labels | {"number": n}) for n, request in numbered]
    if scenario.outputs:
        pins = patterns.engines_to_pin(scenario.parallel.dp, can_pin=True)
        yield None, patterns.for_outputs(scenario.outputs, pins)


def _batch(one: Round, engine: int) -> dict[str, Any]:
    requests = []
    for request, _ in one.by_engine[engine]:
        prompt = request.body["prompt"]
        params = {k: v for k, v in request.body.items() if k != "prompt"}
        given = prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt}
        requests.append({"prompt": given, "params": params})
    return {"pause": one.pause, "requests": requests}
