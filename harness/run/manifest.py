"""What a recording says about how its case was run."""

import getpass
import os
import platform
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from typing import Any, cast

from harness.core.compat.builds import compiler_notes, kernel_notes
from harness.core.compat.flags import dcp_in
from harness.core.plan import Allocation, NodePlan, Plan, Service
from harness.core.recording.format import (
    GpuFields,
    MadeByFields,
    Manifest,
    ModelFields,
    NodeFields,
    ServerFields,
    TargetFields,
    TopologyFields,
)
from harness.core.server_url import ServerUrl
from harness.core.target import Target
from harness.core.topology import Topology
from harness.run.spec import RunSpec
from harness.scenario.cases import Case
from harness.scenario.settings import Settings
from harness.targets.models import ReadyModel


def describe_case(case: Case, settings: Settings, device: str) -> Manifest:
    """Gives the part of the manifest that is known even of a case that never starts."""
    described: Manifest = {
        "harness": metadata.version("vllm-harness"),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "case": case.id,
        "file": str(case.file),
        "scenario": case.scenario.model_dump(mode="json"),
        "topology": describe_topology(case.by_role[-1].scenario.parallel.topology),
        "seed": case.scenario.seed,
        "load_seconds": case.load_seconds or 0,
        "made_by": made_by(),
        "device": device,
        # These are the `OptionFields`, but mypy unpacks only a whole manifest into one.
        **cast(Manifest, RunSpec.from_settings(settings).manifest_fields()),
        "host": {
            "kernel": platform.release(),
            "architecture": platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
        },
        "stand_ins": ["device: the CPU, not a GPU"] if device == "cpu" else [],
    }
    if not case.load_seconds:
        del described["load_seconds"]
    if case.base:
        described["base"] = case.base
    if settings.url:
        described["url"] = ServerUrl.parse(settings.url).base
    return described


def made_by() -> MadeByFields:
    """Names the user and the host, so that a bundle can redact them wherever it is packed."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return {"user": user, "host": platform.node()}


def describe_launch(
    described: Manifest,
    target: Target,
    runtime: str,
    model: ReadyModel,
    allocation: Allocation,
    plan: Plan,
) -> Manifest:
    """Adds to the case's manifest what is known once it has its devices."""
    if allocation.hosts:  # the machine that only submitted the job says nothing about the result
        target, head = replace(target, missing_tools=allocation.missing_tools), allocation.hosts[0]
        described = described | {
            "job": allocation.job,
            "host": {
                "kernel": head.kernel,
                "architecture": head.architecture,
                "cores": len(head.cores),
            },
        }
    if allocation.pod_variables:
        described = described | {"pod_variables": dict(allocation.pod_variables)}
    if moved := {here: there for here, there in plan.moved.items() if here != there}:
        described = described | {"moved": moved}
    if plan.servers:
        described = described | {"servers": list(map(_describe_server, plan.services))}
    elif (dcp := dcp_in(described["scenario"]["args"])) > 1 and not model.stands_in_for:
        described = described | {"topology": {**described["topology"], "dcp": dcp}}
    return described | {
        "target": cast(TargetFields, _recorded(target)),
        "runtime": runtime,
        "model": cast(ModelFields, _recorded(model)),
        "mode": plan.mode,
        "gpus": [cast(GpuFields, asdict(gpu)) for gpu in allocation.gpus],
        "driver": allocation.gpus[0].driver if allocation.gpus else None,
        "nodes": [_describe_node(node) for node in plan.nodes],
        "overrides": plan.overrides,
        "stand_ins": _stand_ins(target, model, allocation, plan),
    }


def _recorded(part: Target | ReadyModel) -> dict[str, Any]:
    left_out = ("vocabulary", "files", "recipe", "code", "shares_host", "remote")
    return {name: value for name, value in asdict(part).items() if name not in left_out}


def describe_topology(topology: Topology) -> TopologyFields:
    sizes = TopologyFields(dp=topology.dp, tp=topology.tp, pp=topology.pp, ep=topology.ep)
    return {**sizes, "dcp": topology.dcp} if topology.dcp > 1 else sizes


def _describe_server(service: Service) -> ServerFields:
    server, uuids = service.server, (uuid for n in service.nodes for uuid in n.needs.gpu_uuids)
    assert server
    return {
        "role": server.role,
        "replica": server.replica,
        "is_restarted": server.is_restarted,
        "nodes": list(server.nodes),
        "topology": describe_topology(server.topology),
        "mode": service.mode,
        "gpus": list(dict.fromkeys(uuids)),
        "uses_nixl": service.uses_nixl,
        "kv_lease": service.kv_lease,
    }


def _describe_node(node: NodePlan) -> NodeFields:
    fields = NodeFields(
        command=node.command, env=node.env, private_folders=list(node.private_folders)
    )
    if node.needs.host:
        fields["host"] = node.needs.host
    if node.ray:
        fields["ray"] = {"command": node.ray.command, "env": node.ray.env}
    return {**fields, **node.arguments}


def _stand_ins(target: Target, model: ReadyModel, allocation: Allocation, plan: Plan) -> list[str]:
    notes = []
    if allocation.device == "cpu":
        notes.append("device: the CPU, not a GPU")
    notes += plan.stand_ins
    if model.stands_in_for:
        notes.append(f"model: {model.name}, not {model.stands_in_for}")
    elif model.dummy_weights:
        notes.append(f"model: {model.name} with dummy weights")
    if model.layers:
        notes.append(f"layers: {model.layers[0]} of {model.layers[1]}")
    if target.is_community_build:
        notes.append("build: community-cpu, a third party's, not vLLM's own")
    if target.variant:
        notes.append(f"build: {target.variant}, since the driver cannot run vLLM's default build")
    if allocation.device == "cuda" and target.is_cuda_environment and not allocation.is_simulated:
        notes += kernel_notes(target.version, target.packages, target.missing_tools)
        notes += compiler_notes(target.missing_tools)
    return notes
