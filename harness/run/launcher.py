"""One launch on reserved devices: its plan, its deployment and its recording.

A case has one launch or several, since a restart, a reference and each follow-up is another.
"""

import secrets
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.analysis.logs.rules import RuleBook
from harness.analysis.logs.servers import detector_for
from harness.backends.backend import Reservation
from harness.backends.base import Runtime
from harness.backends.host.ports import outwait_closed_connections
from harness.core.compat.versions import reuses_address
from harness.core.errors import CannotRunHere, MachineError, ModelRulesOut, UsageError
from harness.core.plan import Allocation, Plan
from harness.core.recording.format import DUMPS, MANIFEST, EventKind, MachineErrorFields, Manifest
from harness.core.recording.secrets import secrets_in
from harness.core.recording.writer import Recorder
from harness.core.text import progress
from harness.core.topology import Topology
from harness.run import manifest
from harness.run.deployment import Deployment
from harness.run.environment import masker_for
from harness.run.evidence.collective import plan_collective, run_collective
from harness.run.interrupts import run_then_clean_up, signals_interrupt
from harness.run.launch_plan import plan_launch
from harness.run.offline import OfflineStages, ScriptStages
from harness.run.placement import PreparedCase
from harness.run.preparer import Preparer
from harness.run.role_stages import RoleStages
from harness.run.roles import allocation_for
from harness.run.serving import ServingStages
from harness.run.stages import ExternalClient, Stages
from harness.scenario.cases import Case
from harness.scenario.ports import port_blocks
from harness.scenario.settings import Settings

_STAGES: dict[str, type[Stages]] = {
    "serve": ServingStages,
    "offline": OfflineStages,
    "script": ScriptStages,
}
_EXPECTED_ERRORS = (MachineError, UsageError, OSError)


@dataclass(frozen=True)
class ReservedCase:
    """A prepared case with the devices on which all of its launches run."""

    prepared: PreparedCase
    reservation: Reservation

    def runtime_for(self, other: PreparedCase) -> Runtime:
        # On this host, a target in an image needs Docker whatever the case itself runs in.
        runtime = self.reservation.runtime
        return other.runtime if runtime is self.prepared.runtime else runtime


@dataclass(frozen=True)
class OpenRecording:
    """The recording of a launch while it is being written."""

    recorder: Recorder
    manifest: Manifest  # without what only the plan says
    # Within it, a signal or the deadline raises Interrupted. The caller enters it, since it
    # raises at once after the deadline, and only a `with` of its own can then skip the block.
    interruptible: AbstractContextManager[None]


class Launcher:
    """Launches vLLM, or the plain all-reduce, and records how each launch ends."""

    def __init__(
        self,
        settings: Settings,
        device: str,
        preparer: Preparer,
        rules: RuleBook,
        deadline: float | None,
    ) -> None:
        self._settings, self._device, self._preparer = settings, device, preparer
        self._rules, self._deadline = rules, deadline

    @property
    def is_past_deadline(self) -> bool:
        return self._deadline is not None and time.time() >= self._deadline

    @contextmanager
    def record(
        self, case: Case, folder: Path, until: float | None = None
    ) -> Iterator[OpenRecording]:
        """Opens a launch's recording, and closes it with whatever ended the block.

        A skip or an error becomes an event and goes no further. An interrupt is recorded and
        raised again. `until` is a deadline for this launch alone.
        """
        described = manifest.describe_case(case, self._settings, self._device)
        recorder = Recorder(folder, masker_for(case.scenario, secrets_in(self._settings.ssh_env)))
        recorder.write_manifest(described)
        try:
            yield OpenRecording(recorder, described, self._interruptible(case, until))
        except CannotRunHere as reason:
            recorder.event(EventKind.SKIPPED, reason=str(reason))
        except KeyboardInterrupt as interrupt:
            with suppress(OSError):
                recorder.event(EventKind.INTERRUPTED, reason=str(interrupt) or "stopped by Ctrl-C")
                recorder.event(EventKind.CLOSED)
            raise
        except Exception as error:
            fields = MachineErrorFields(message=describe_error(error))
            if not isinstance(error, _EXPECTED_ERRORS):
                fields["traceback"] = traceback.format_exc()
            if isinstance(error, ModelRulesOut):
                fields["refused"] = True
            recorder.event(EventKind.MACHINE_ERROR, **fields)
        recorder.event(EventKind.CLOSED)

    def deploy(
        self,
        prepared: PreparedCase,
        reserved: ReservedCase,
        launch: OpenRecording,
        client: ExternalClient | None = None,
    ) -> None:
        """Starts vLLM, takes it through its entry point's stages, and leaves nothing running."""
        case, target, recorder = prepared.case, prepared.target, launch.recorder
        runtime = reserved.runtime_for(prepared)
        whole, allocation = reserved.prepared.case.scenario, reserved.reservation.allocation
        allocation, plan = self._plan(prepared, allocation_for(case.scenario, whole, allocation))
        described = manifest.describe_launch(
            launch.manifest, target, runtime.name, prepared.model, allocation, plan
        )
        recorder.write_manifest(described)
        progress(f"Starting {case.id} on vLLM {target.version}; logs: {recorder.folder}")
        case = replace(case, scenario=case.scenario.for_clients)
        deployment = self._deployment(plan, case.scenario.parallel.topology, runtime, recorder)
        stages_of = RoleStages if case.scenario.roles else _STAGES[case.scenario.entrypoint]
        stages = stages_of(deployment, case, allocation.gpus)
        stages.dump_limit = self._settings.dump_limit - _dumped_earlier(recorder.folder)
        stages.external_client = client
        run_then_clean_up(stages.run, deployment.close)

    def all_reduce(
        self, prepared: PreparedCase, reserved: ReservedCase, launch: OpenRecording
    ) -> None:
        """Runs the plain all-reduce in place of vLLM, on the nodes that the case would have."""
        target, recorder, runtime = prepared.target, launch.recorder, reserved.runtime_for(prepared)
        topology = Topology(tp=prepared.case.scenario.parallel.topology.world_size)
        allocation, plan = self._plan(prepared, reserved.reservation.allocation)
        plan = plan_collective(plan, allocation, topology.tp)
        described = manifest.describe_launch(
            launch.manifest, target, runtime.name, prepared.model, allocation, plan
        )
        recorder.write_manifest(described | {"topology": manifest.describe_topology(topology)})
        progress(f"Trying a plain all-reduce in {target.spec}; logs: {recorder.folder}")
        deployment = self._deployment(plan, topology, runtime, recorder)
        run_then_clean_up(partial(run_collective, deployment, allocation.gpus), deployment.close)

    @contextmanager
    def _interruptible(self, case: Case, until: float | None) -> Iterator[None]:
        if self.is_past_deadline:
            self._preparer.share(case)  # what could never have run here is still a skip
        with signals_interrupt(min(filter(None, (self._deadline, until)), default=None)):
            yield

    def _deployment(
        self, plan: Plan, topology: Topology, runtime: Runtime, recorder: Recorder
    ) -> Deployment:
        detector = detector_for(topology, plan.servers, self._rules)
        deployment = Deployment(plan, detector, runtime, recorder)
        deployment.log_limit = int(self._settings.log_limit)
        return deployment

    def _plan(self, prepared: PreparedCase, allocation: Allocation) -> tuple[Allocation, Plan]:
        if not allocation.hosts:
            reuses, blocks = (
                reuses_address(prepared.target.version),
                port_blocks(prepared.case.scenario),
            )
            outwait_closed_connections(allocation.ports[0], reuses, blocks)
        # A name of its own, so that an earlier server on this port cannot answer for it.
        return plan_launch(prepared, allocation, f"harness-{secrets.token_hex(6)}", self._settings)


def describe_error(error: Exception) -> str:
    """Words an error for a verdict. One that nobody expected is a bug of the harness."""
    if isinstance(error, _EXPECTED_ERRORS):
        return str(error)
    return f"the harness itself failed: {type(error).__name__}: {error}"


def _dumped_earlier(folder: Path) -> int:
    """Counts the bytes of core dumps that the case's earlier launches have kept."""
    is_part = (folder.parent / MANIFEST).exists()
    return sum(f.stat().st_size for f in folder.parent.glob(f"**/{DUMPS}/*")) if is_part else 0
