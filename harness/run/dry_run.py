"""What a run would start and download, by the run's own preparation and plan."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from harness.analysis.logs.servers import node_names
from harness.analysis.reports.attempt import layout_of
from harness.backends.backend import ContainerUse
from harness.backends.base import Runtime
from harness.backends.local import LocalRuntime
from harness.core import downloads
from harness.core.errors import CannotRunHere, MachineError, UsageError
from harness.core.plan import Allocation, NodePlan
from harness.core.recording.secrets import secrets_in
from harness.core.target import Target
from harness.core.target_spec import SpecForm
from harness.run import manifest
from harness.run.environment import masker_for
from harness.run.launch_plan import plan_launch
from harness.run.parts import parts_of
from harness.run.placement import PreparedCase, backend_for, choose_device
from harness.run.preparer import Preparer, Resolved
from harness.run.results import ResultsFolder
from harness.run.roles import allocation_for
from harness.scenario.cases import Case
from harness.scenario.settings import Settings
from harness.targets.models import ReadyModel
from harness.targets.nvidia_driver import Driver

WOULD_RUN, SKIPPED, ERROR = "would-run", "skipped", "error"
_SERVED_NAME = "harness-000000000000"
_COPY = "<a changed copy>"
_AS_IN_A_MANIFEST = ("runtime", "device", "topology", "mode", "overrides", "stand_ins")


class _DryPreparer(Preparer):
    """Goes on with what is known of a vLLM that is not installed. That has no packages."""

    def _resolve(self, vllm: str | None, driver: Driver) -> Resolved:
        if (vllm, driver) not in self._missing:
            try:
                return super()._resolve(vllm, driver)
            except downloads.NotInstalled as error:
                self._missing[vllm, driver] = error
        missing = self._missing[vllm, driver]
        if what := str(missing):
            downloads.note(what)
        return self._expected(vllm, missing.expected), LocalRuntime()

    @cached_property
    def _missing(self) -> dict[tuple[str | None, Driver], downloads.NotInstalled]:
        return {}

    def _expected(self, vllm: str | None, target: Target) -> Target:
        settings, spec = self._settings, self._resolver(vllm).spec
        is_image = bool(target.image_name)
        if settings.patch or settings.additions or spec.form is SpecForm.PULL_REQUEST:
            if settings.additions:
                downloads.note(", ".join(settings.additions))
            if is_image:
                target = replace(target, image_id=_COPY)
            else:
                target = replace(
                    target, python=f"{_COPY}/bin/python", executable=f"{_COPY}/bin/vllm"
                )
        if not is_image and self.backend.container_use(settings) is ContainerUse.ALWAYS:
            # Else the engine has been asked.
            if settings.base_image and not target.packages:
                keeper = "the cache" if self.backend.containers_share_host else "Docker"
                downloads.note(f"the image {settings.base_image}, unless {keeper} has it")
            image = settings.base_image or "<this host's system>"
            target = replace(target, image_name=image, image_id=image)
        shares_host = bool(target.image_id) and self.backend.containers_share_host
        return replace(target, spec=str(spec), packages={}, cuda=None, shares_host=shares_host)

    def _require_of(self, target: Target, case: Case) -> None:
        if target.packages:
            super()._require_of(target, case)
        elif target.version != Target.UNKNOWN_VERSION:
            self._require_features(target.version, case)

    def _check_container(
        self, case: Case, target: Target, model: ReadyModel, runtime: Runtime
    ) -> None:
        """It would need the model's files."""


class DryRun:
    """Describes cases as they would run with one vLLM. It reserves and records nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._device = settings, choose_device(settings)
        self._backend = backend_for(settings, self._device)
        results = ResultsFolder(settings.results)  # which writes nothing until it has begun
        self._preparer = _DryPreparer(settings, self._device, results, self._backend)

    def describe(self, case: Case) -> dict[str, Any]:
        """Returns the case's outcome, launches and downloads, with its secrets masked."""
        found: dict[str, Any] = {"case": case.id, "outcome": WOULD_RUN, "reason": None}
        found |= {"launches": [], "downloads": [], "reservation": None}
        with downloads.only_noted() as noted:
            try:
                found |= self._launches(case)
            except CannotRunHere as reason:
                found |= {"outcome": SKIPPED, "reason": str(reason)}
            except (MachineError, UsageError, OSError) as error:
                found |= {"outcome": ERROR, "reason": str(error)}
        found["downloads"] = [download._asdict() for download in noted]
        secrets = secrets_in(self._settings.ssh_env)
        masked: dict[str, Any] = masker_for(case.scenario, secrets).value(found)
        return masked

    def _launches(self, case: Case) -> dict[str, Any]:
        own = self._preparer.prepare(case)
        parts = {n: self._preparer.prepare_part(part, own) for n, part in parts_of(case).items()}
        allocation, reservation = self._backend.preview(case)
        launches = [
            self._launch(name, one, allocation_for(one.case.scenario, case.scenario, allocation))
            for name, one in [(None, own), *parts.items()]
        ]
        return {"launches": launches, "reservation": reservation}

    def _launch(
        self, part: str | None, prepared: PreparedCase, allocation: Allocation
    ) -> dict[str, Any]:
        settings, target, model = self._settings, prepared.target, prepared.model
        allocation, plan = plan_launch(prepared, allocation, _SERVED_NAME, settings)
        runtime = settings.runtime or ("docker" if target.image_id else "local")
        case = manifest.describe_case(prepared.case, settings, self._device)
        whole = manifest.describe_launch(case, target, runtime, model, allocation, plan)
        nodes = zip(node_names(whole), whole["nodes"], plan.nodes, strict=True)
        return {
            "part": part,
            "vllm": target.spec,
            "version": None if target.version == Target.UNKNOWN_VERSION else target.version,
            "is_installed": bool(target.packages),
            "image": target.image_name,
            "model": model.name,
            **{k: v for k, v in whole.items() if k in _AS_IN_A_MANIFEST},
            "layout": layout_of(whole),
            "nodes": [{"name": n, **own, **_place_of(node, allocation)} for n, own, node in nodes],
        }


def _place_of(node: NodePlan, allocation: Allocation) -> dict[str, Any]:
    needs = node.needs
    mounts = {**{path: path for path in needs.read_only}, **needs.placed}
    return {
        "gpus": [f"{g.index} ({g.name})" for g in allocation.gpus if g.uuid in needs.gpu_uuids],
        "cores": list(needs.cores),
        "mounts": mounts if needs.image else {},
        "user": needs.user,
        "devices": list(needs.devices),
        "capabilities": list(needs.capabilities),
        "ulimits": dict(needs.ulimits),
        "folder": node.folder,
        "private_files": list(node.private_files),
    }
