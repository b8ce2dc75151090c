"""Builds the command of each node, for each entry point."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core.compat import flags as vllm_flags
from harness.core.compat.versions import Feature, has
from harness.core.plan import Allocation, NodePlan, report_mark
from harness.core.target import Target
from harness.run import layout, node_checks, offline_job
from harness.run.load.command import filled_in
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.targets.models import ReadyModel

DRIVER = Path(__file__).parents[1] / "backends" / "agent" / "driver" / "offline.py"


def server(scenario: Scenario, target: Target, model: ReadyModel) -> list[str]:
    """Gives the server's command without its flags."""
    words = node_checks.container_for(scenario, target).entrypoint
    if not words:
        return [target.executable, "serve", model.folder]
    return with_model(words, model.folder)


def with_model(entrypoint: list[str], model: str) -> list[str]:
    """Puts the model in the place of `{model}`, or else at the end."""
    placed = [word.replace("{model}", model) for word in entrypoint]
    return [*entrypoint, model] if placed == entrypoint else placed


def serving(
    nodes: list[NodePlan],
    command: list[str],
    flags: dict[str, Any],
    scenario: Scenario,
    allocation: Allocation,
) -> list[NodePlan]:
    """Gives each node its `vllm serve` command. One without an API server is headless."""
    planned, count, parallel = [], len(nodes), scenario.parallel
    ports = {one.node: one.port for one in layout.api_servers(scenario, count, allocation)}
    for index, node in enumerate(nodes):
        own = flags | layout.node_flags(
            index, count, parallel.topology, allocation, parallel.load_balancing
        )
        if index in ports:
            own |= {"host": LOOPBACK, "port": ports[index]}
        else:
            own.pop("api-server-count", None)
        planned.append(replace(node, command=[*command, *vllm_flags.render_flags(own)]))
    return planned


def running_driver(
    node: NodePlan,
    case: Case,
    target: Target,
    model: ReadyModel,
    allocation: Allocation,
    flags: dict[str, Any],
    overrides: list[str],
) -> NodePlan:
    """Makes the node run our offline driver, and adds any departure to `overrides`."""
    topology = case.scenario.parallel.topology
    if topology.dp == 1:
        envs: list[dict[str, str]] = [{}]
    elif model.has_experts or not has(target.version, Feature.SEPARATE_DENSE_ENGINES):
        envs = offline_job.joined_engines(topology, allocation.ports[2])
    else:
        envs = offline_job.separate_engines(topology, node.env["CUDA_VISIBLE_DEVICES"])
        overrides.append("separate engines, since this vLLM refuses offline DP for a dense model")
    words = vllm_flags.render_flags({k: v for k, v in flags.items() if k != "data-parallel-size"})
    work = offline_job.job_of(case, model.folder, words, report_mark(allocation.served_name), envs)
    return replace(
        _also_reading(node, DRIVER.parent),
        command=[node.needs.python, str(DRIVER)],
        private_files={"HARNESS_JOB": json.dumps(work)},
        arguments={"flags": words, "envs": envs},
    )


def running_script(node: NodePlan, case: Case, words: list[str], model: ReadyModel) -> NodePlan:
    """Makes the node run the user's script, in the scenario's folder."""
    folder, topology = case.file.parent.resolve(), case.scenario.parallel.topology
    script = (folder / words[0]).resolve()
    sizes = {key: str(getattr(topology, key)) for key in ("dp", "tp", "pp", "dcp")}
    values = {"model": model.folder} | sizes
    return replace(
        _also_reading(node, folder, script.parent),
        command=[node.needs.python, str(script), *filled_in(words[1:], values)],
        env={"HARNESS_MODEL": model.folder} | node.env,
        folder=str(folder),
    )


def _also_reading(node: NodePlan, *folders: Path) -> NodePlan:
    read_only = tuple(sorted({*node.needs.read_only, *map(str, folders)}))
    return replace(node, needs=replace(node.needs, read_only=read_only))
