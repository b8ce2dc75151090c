"""Which of a scenario's `container` and `mounts` apply to a target, and a check that they work."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.backends.base import Runtime
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.core.target import Target
from harness.core.target_spec import SpecForm
from harness.core.text import with_paths
from harness.run.remote_paths import needs_on_nodes
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.scenario.sections import Container, sources_by_place
from harness.scenario.values import with_texts
from harness.targets.models import ReadyModel

_CHECK = Path(__file__).with_name("node_checks_script.py")


def container_for(scenario: Scenario, target: Target) -> Container:
    """Returns the part of a scenario's `container` that applies to this target."""
    container = scenario.container
    if not target.image_id:
        return Container()
    if target.shares_host:  # only root could give these
        devices = [device for device in container.devices if ":" not in device]
        own: dict[str, Any] = {"user": None, "capabilities": [], "devices": devices}
        container = container.model_copy(update=own)
    # An image's start script is in its other builds too, and in no release of vLLM's own.
    if container.image and not target.spec.startswith(f"{SpecForm.IMAGE}:"):
        return container.model_copy(update={"entrypoint": None})
    return container


def stand_ins(scenario: Scenario, target: Target) -> list[str]:
    """Returns notes on how the real container differs from the scenario's."""
    asked, given, notes = scenario.container, container_for(scenario, target), []
    if asked.image and target.spec != f"{SpecForm.IMAGE}:{asked.image}":
        notes.append(f"image: {target.spec}, not {asked.image}")
    keys = (key for key in Container.model_fields if key != "image")
    lost = [key for key in keys if getattr(asked, key) != getattr(given, key)]
    if target.shares_host:
        rootless = [key for key in lost if key != "entrypoint"]
        lost = [key for key in lost if key not in rootless]
        if scenario.shm_size != Scenario.model_fields["shm_size"].default:
            rootless.append("shm_size")
        if rootless:
            listed = ", ".join(rootless).replace("devices", "renamed devices")
            notes.append(f"container: runs without root, so without its {listed}")
    if lost:
        where = "another image" if target.image_id else "none"
        notes.append(f"container: {where}, so without its {', '.join(lost)}")
    return notes


def needs_of(name: str, case: Case, target: Target, model: ReadyModel) -> NodeNeeds:
    """Returns a node's image, mounts and privileges, but no GPUs or cores."""
    container = container_for(case.scenario, target)
    return replace(
        target.node_needs(name),
        shm_bytes=int(case.scenario.shm_size),
        read_only=tuple(sorted({*target.mounts, *model.mounts})),
        placed=sources_by_place(case.scenario.mounts, case.file.parent),
        user=container.user,
        has_host_ipc=container.ipc == "host",
        devices=tuple(container.devices),
        capabilities=tuple(container.capabilities),
        ulimits=container.ulimits,
    )


def with_real_paths(value: Any, case: Case, target: Target) -> Any:
    """Without a container nothing is mounted, so vLLM is told where the host has each path."""
    sources = sources_by_place(case.scenario.mounts, case.file.parent)
    if target.image_id or not sources:
        return value
    return with_texts(value, lambda text: with_paths(text, sources))


def require_mounts(case: Case) -> None:
    for source in sources_by_place(case.scenario.mounts, case.file.parent).values():
        if not os.path.exists(source):
            raise MachineError(f"the scenario mounts {source}, which is not here")


def check_container(case: Case, target: Target, model: ReadyModel, runtime: Runtime) -> None:
    """Starts a container without GPUs, to see that its user can read and run what vLLM needs."""
    scenario = case.scenario
    if not target.image_id or not (
        scenario.container != Container() or scenario.mounts or model.companions
    ):
        return
    needs, moved = needs_on_nodes(needs_of(f"{case.id} check", case, target, model), target, model)
    whole = [with_paths(path, moved) for path in (model.folder, *model.companions.values())]
    entrypoint = container_for(scenario, target).entrypoint
    asked = {
        "whole": [path for path in whole if path not in needs.fetched],
        "present": list(needs.placed),
        "program": entrypoint[0] if entrypoint else target.executable,
    }
    script = f"{_CHECK.read_text()}\nmain({asked!r})"
    printed = runtime.run_python(replace(needs, fetched={}), script)
    if faults := json.loads(printed.strip().rpartition("\n")[2]):
        raise MachineError(f"in the container of {target.image_name}, {faults[0]}")
