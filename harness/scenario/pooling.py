"""Mistakes in a scenario for a pooling model. docs/pooling.md is its manual."""

from collections.abc import Iterator

from harness.core.compat.pooling import api_by_flags
from harness.core.pooling import SCORE
from harness.scenario.document import KeyPath
from harness.scenario.schema import Scenario
from harness.scenario.sections import Outputs


def pooling_conflicts(scenario: Scenario) -> Iterator[tuple[KeyPath, str]]:
    api, outputs, plain = scenario.pooling_api, scenario.outputs, Outputs()
    if cause := wrong_api(scenario, api_by_flags(scenario.flags), "by its `args`, vLLM"):
        yield ("load",), f"load: {cause}"
    if outputs and outputs.query and api != SCORE:
        yield ("outputs", "query"), "outputs.query needs `api: score` under `load`; remove it"
    if not api:
        return
    for index, load in enumerate(scenario.load):
        if load.api != api:
            yield ("load", index), f"load: one pattern has `api: {api}`; give it to every pattern"
    if scenario.entrypoint == "offline":
        yield ("load",), f"load.api: {api} needs a server; remove the entrypoint, or use a script"
    if scenario.mode == "full":
        yield ("mode",), "mode: vLLM gives a pooling model only piecewise graphs; write `graph`"
    if scenario.fails_under_load and all(load.command for load in scenario.load):
        cause = "a pooling model gets no probes beside a command; add one of the harness's patterns"
        yield ("outputs", "under_load"), f"outputs.under_load: {cause}"
    if outputs and outputs.tokens != plain.tokens:
        yield ("outputs", "tokens"), "outputs.tokens: a pooling model generates none; remove it"
    if outputs and len(set(outputs.prompts)) < 2:
        yield ("outputs", "prompts"), "outputs.prompts: answers must be told apart; give two texts"
    if outputs and outputs.tolerance >= plain.tolerance:
        cause = f"answers to unrelated texts can be closer than {outputs.tolerance:g}; lower it"
        yield ("outputs", "tolerance"), f"outputs.tolerance: {cause}"


def wrong_api(scenario: Scenario, fitting: str | None, subject: str) -> str | None:
    """Says why the server would not answer the load, given the `api` that fits it."""
    api, shutdown = scenario.pooling_api, scenario.shutdown
    # A failure that is known or reported may come before the first request.
    may_get_no_load = scenario.known_failure or scenario.affected or scenario.script
    if not fitting or may_get_no_load or (shutdown.when == "startup" and not shutdown.restart):
        return None
    if fitting == "completions":
        fix = "write `runner: pooling` under `args`, or remove load.api"
        return api and f"{subject} generates text, and has no {api} endpoint; {fix}"
    if api in (fitting, SCORE):  # an embedding model scores by cosine similarity
        return None
    if api:
        return f"{subject} gives scores, and no embeddings; write `api: score` under `load`"
    choice = "`api: score`" if fitting == SCORE else "`api: embeddings` or `api: score`"
    return f"{subject} pools, and generates no text; write {choice} under `load`"
