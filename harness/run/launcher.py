"""From a prepared case and its devices to its running deployment."""

import os
import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.analysis.logs.detector import Detector
from harness.analysis.logs.roster import Roster
from harness.analysis.logs.rules import RuleBook
from harness.backends.backend import (
    Backend,
)
from harness.backends.base import Runtime
from harness.backends.host.ports import outwait_closed_connections
from harness.core import cache
from harness.core.compat.versions import reuses_address
from harness.core.plan import Allocation, Plan
from harness.core.recording.format import DUMPS, MANIFEST, Manifest
from harness.core.recording.writer import Recorder
from harness.core.text import progress
from harness.core.topology import Topology
from harness.run import manifest
from harness.run.deployment import Deployment
from harness.run.environment import forwarded_variables
from harness.run.evidence.collective import plan_collective, run_collective
from harness.run.evidence.instruments import instrumented
from harness.run.interrupts import run_then_clean_up
from harness.run.offline import OfflineStages, ScriptStages
from harness.run.placement import PreparedCase
from harness.run.planner import make_plan
from harness.run.serving import ServingStages
from harness.run.stages import ExternalClient, Stages
from harness.scenario.settings import Settings

_STAGES: dict[str, type[Stages]] = {
    "serve": ServingStages,
    "offline": OfflineStages,
    "script": ScriptStages,
}


class Launcher:
    def __init__(self, settings: Settings, backend: Backend, rules: RuleBook) -> None:
        self._settings, self._backend, self._rules = settings, backend, rules

    def deploy(
        self,
        prepared: PreparedCase,
        allocation: Allocation,
        runtime: Runtime,
        recorder: Recorder,
        described: Manifest,
        guest: ExternalClient | None = None,
    ) -> None:
        case, target, topology = (
            prepared.case,
            prepared.target,
            prepared.case.scenario.parallel.topology,
        )
        allocation, plan = self._plan(prepared, allocation)
        launch = manifest.describe_launch(
            described, target, runtime.name, prepared.model, allocation, plan
        )
        recorder.write_manifest(launch)
        progress(f"Starting {case.id} on vLLM {target.version}; logs: {recorder.folder}")
        deployment = self._deployment(plan, topology, runtime, recorder)
        stages = _STAGES[case.scenario.entrypoint](deployment, case, allocation.gpus)
        stages.dump_limit = self._settings.dump_limit - _dumped_earlier(recorder.folder)
        stages.guest = guest
        run_then_clean_up(stages.run, deployment.close)

    def all_reduce(
        self,
        prepared: PreparedCase,
        allocation: Allocation,
        runtime: Runtime,
        recorder: Recorder,
        described: Manifest,
    ) -> None:
        """On the nodes that the case would have, in place of vLLM."""
        target, topology = (
            prepared.target,
            Topology(tp=prepared.case.scenario.parallel.topology.world_size),
        )
        allocation, plan = self._plan(prepared, allocation)
        plan = plan_collective(plan, allocation, topology.tp)
        launch = manifest.describe_launch(
            described, target, runtime.name, prepared.model, allocation, plan
        )
        recorder.write_manifest(launch | {"topology": manifest.describe_topology(topology)})
        progress(f"Trying a plain all-reduce in {target.spec}; logs: {recorder.folder}")
        deployment = self._deployment(plan, topology, runtime, recorder)
        run_then_clean_up(partial(run_collective, deployment, allocation.gpus), deployment.close)

    def _deployment(
        self, plan: Plan, topology: Topology, runtime: Runtime, recorder: Recorder
    ) -> Deployment:
        deployment = Deployment(plan, Detector(Roster(topology), self._rules), runtime, recorder)
        deployment.log_limit = int(self._settings.log_limit)
        return deployment

    def _plan(self, prepared: PreparedCase, allocation: Allocation) -> tuple[Allocation, Plan]:
        case, target = prepared.case, prepared.target
        if not allocation.hosts:
            outwait_closed_connections(allocation.ports[0], reuses_address(target.version))
        build = [target.packages, target.image_id, *(patch.digest for patch in target.patches)]
        compiled = cache.entry_path("compile", cache.digest(build))
        allocation = replace(
            allocation,
            gpus=allocation.gpus[: self._backend.share(case)],
            # A name of its own, so that an earlier server on this port cannot answer for it.
            served_name=f"harness-{secrets.token_hex(6)}",
            shared_compile_cache=str(compiled) if self._settings.share_compile_cache else None,
        )
        plan = make_plan(case, target, prepared.model, allocation, forwarded_variables(os.environ))
        topology = case.scenario.parallel.topology
        return allocation, instrumented(plan, topology, self._settings.core_dumps)


def _dumped_earlier(folder: Path) -> int:
    """The bytes of the dumps of the case that this launch is a part of."""
    is_part = (folder.parent / MANIFEST).exists()
    return sum(f.stat().st_size for f in folder.parent.glob(f"**/{DUMPS}/*")) if is_part else 0
