"""What a recording says about how its case was run."""

import getpass
import os
import platform
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from harness.deploy.plan import Allocation, Plan
from harness.dialect.kernels import compiler_notes, kernel_notes
from harness.models.choice import ReadyModel
from harness.run.spec import RunSpec
from harness.scenario.cases import Case
from harness.settings import Settings
from harness.targets.target import Target


def describe_case(case: Case, settings: Settings, device: str) -> dict[str, Any]:
    """The part that is known even of a case that never starts."""
    return {
        "harness": metadata.version("vllm-harness"),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "case": case.id,
        "file": str(case.file),
        "scenario": case.scenario.model_dump(mode="json"),
        "topology": asdict(case.scenario.parallel.topology),
        "seed": case.scenario.seed,
        **({"load_seconds": case.load_seconds} if case.load_seconds else {}),
        "made_by": made_by(),
        "device": device,
        **RunSpec.from_settings(settings).manifest_fields(),
        "host": {
            "kernel": platform.release(),
            "architecture": platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
        },
        "stand_ins": ["device: the CPU, not a GPU"] if device == "cpu" else [],
    }


def made_by() -> dict[str, str]:
    """So that a bundle can leave these names out, wherever it is packed."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return {"user": user, "host": platform.node()}


def describe_launch(
    target: Target, runtime: str, model: ReadyModel, allocation: Allocation, plan: Plan
) -> dict[str, Any]:
    if allocation.hosts:
        target = replace(target, missing_tools=allocation.missing_tools)
    return _cluster(allocation) | {
        "target": {k: v for k, v in asdict(target).items() if k != "vocabulary"},
        "runtime": runtime,
        "model": asdict(model),
        "mode": plan.mode,
        "gpus": [asdict(gpu) for gpu in allocation.gpus],
        "driver": allocation.gpus[0].driver if allocation.gpus else None,
        "nodes": [
            {
                "command": node.command,
                "env": node.env,
                "private_folders": list(node.private_folders),
                **({"host": node.needs.host} if node.needs.host else {}),
                **node.arguments,
            }
            for node in plan.nodes
        ],
        "overrides": plan.overrides,
        "stand_ins": _stand_ins(target, model, allocation, plan),
    }


def _cluster(allocation: Allocation) -> dict[str, Any]:
    """The machine that only submitted the job says nothing about the result."""
    if not allocation.hosts:
        return {}
    head = allocation.hosts[0]
    host = {"kernel": head.kernel, "architecture": head.architecture, "cores": len(head.cores)}
    return {"job": allocation.job, "host": host}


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
