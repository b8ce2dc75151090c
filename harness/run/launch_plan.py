"""The whole plan of one launch, for a real run and for a dry one."""

from dataclasses import replace

from harness.backends.backend import gpu_count
from harness.core import cache
from harness.core.plan import Allocation, Plan
from harness.run.environment import variables_for_nodes
from harness.run.evidence.instruments import instrumented
from harness.run.placement import PreparedCase
from harness.run.planner import make_plan
from harness.run.remote_paths import plan_on_nodes
from harness.run.roles import plan_roles
from harness.scenario.settings import Settings


def plan_launch(
    prepared: PreparedCase, allocation: Allocation, served_name: str, settings: Settings
) -> tuple[Allocation, Plan]:
    """Returns the part of the case's allocation that this launch uses, and its plan."""
    case, target = prepared.case, prepared.target
    build = [target.packages, target.image_id, *(patch.digest for patch in target.patches)]
    compiled: object = cache.entry_path("compile", cache.digest(build))
    if target.files:
        compiled = f"{target.files}/compile-{cache.digest(build)}"
    scenario, gpus = case.scenario, allocation.gpus
    allocation = replace(
        allocation,
        gpus=gpus if scenario.roles else gpus[: gpu_count(scenario, settings.share_gpu)],
        served_name=served_name,
        shared_compile_cache=str(compiled) if settings.share_compile_cache else None,
    )
    planner = plan_roles if scenario.roles else make_plan
    plan = planner(case, target, prepared.model, allocation, variables_for_nodes(settings))
    used = {uuid for node in plan.nodes for uuid in node.needs.gpu_uuids}
    allocation = replace(allocation, gpus=[gpu for gpu in allocation.gpus if gpu.uuid in used])
    plan = instrumented(plan, scenario.parallel.topology, settings.core_dumps)
    return allocation, plan_on_nodes(plan, target, prepared.model)
