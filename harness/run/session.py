"""One run of the harness: one target, one results folder, and its cases one after another."""

import os
import secrets
import traceback
from contextlib import suppress
from functools import cached_property
from typing import Any

from harness import cache
from harness.errors import CannotRunHere, MachineError, UsageError
from harness.judge.judge import judge
from harness.judge.verdict import Verdict, machine_verdict
from harness.load.command import require_programs
from harness.logs.detector import Detector
from harness.logs.roster import Roster
from harness.logs.rule_files import load_rules
from harness.models.choice import choose_model, prepare_model
from harness.record.format import EventKind
from harness.record.reader import Recording
from harness.record.writer import Recorder
from harness.report.attempt import Attempt
from harness.report.results import Results
from harness.run import manifest
from harness.run.deployment import Deployment
from harness.run.environment import forwarded_variables, masker_for
from harness.run.interrupts import run_then_clean_up, signals_interrupt
from harness.run.plan import Allocation, make_plan, mode_on, require_features
from harness.run.stages import Stages
from harness.runtime.base import Runtime
from harness.scenario.cases import Case
from harness.schedule import gpus
from harness.schedule.ports import free_ports
from harness.settings import Settings
from harness.targets.resolve import Resolver
from harness.targets.target import Target
from harness.text import progress


def choose_device(settings: Settings) -> str:
    return settings.device or ("cuda" if gpus.has_nvidia_hardware() else "cpu")


class Session:
    def __init__(self, settings: Settings) -> None:
        """Raises UsageError for settings that cannot work. Touches nothing yet."""
        self._settings = settings
        self._rules = load_rules(settings.rules)
        self._device = choose_device(settings)
        self._resolver = Resolver(settings, self._device)
        self.results = Results(settings.results)

    def run(self, case: Case) -> Attempt:
        """Always gives a verdict. After a signal, it keeps one and raises Interrupted."""
        masker = masker_for(case.scenario)
        described = manifest.describe_case(case, self._settings, self._device)
        attempt = Attempt(case.id, described)
        interrupt = None
        try:
            attempt.folder = self.results.new_folder(case.id)
            recorder = Recorder(attempt.folder, masker)
            recorder.write_manifest(described)
            interrupt = self._record(case, recorder, described)
            recorder.event(EventKind.CLOSED)
            attempt.seconds = recorder.now()
            recording = Recording(attempt.folder)
            attempt.manifest, attempt.verdict = recording.manifest, judge(recording, self._rules)
        except Exception as error:
            attempt.verdict = _failed_to_record(masker.text(_cause(error)))
        try:
            self.results.add(attempt)
        except OSError as error:
            attempt.verdict = _failed_to_record(_cause(error))
        if interrupt:
            raise interrupt
        return attempt

    def _record(
        self, case: Case, recorder: Recorder, described: dict[str, Any]
    ) -> KeyboardInterrupt | None:
        try:
            with signals_interrupt():
                self._launch(case, recorder, described)
        except CannotRunHere as reason:
            recorder.event(EventKind.SKIPPED, reason=str(reason))
        except KeyboardInterrupt as interrupt:
            with suppress(OSError):
                recorder.event(EventKind.INTERRUPTED, reason=str(interrupt) or "stopped by Ctrl-C")
            return interrupt
        except Exception as error:
            is_foreseen = isinstance(error, MachineError | UsageError | OSError)
            details = {} if is_foreseen else {"traceback": traceback.format_exc()}
            recorder.event(EventKind.MACHINE_ERROR, message=_cause(error), **details)
        return None

    def _launch(self, case: Case, recorder: Recorder, described: dict[str, Any]) -> None:
        settings, scenario = self._settings, case.scenario
        topology = scenario.parallel.topology
        # The reasons to skip come first, so that nothing is fetched for a case that cannot run.
        mode = mode_on(self._device, scenario)
        require_programs(case)
        chosen = choose_model(case, self._device, settings.tiny)
        visible = gpus.visible_gpus() if self._device == "cuda" else []
        gpu_count = 1 if settings.share_gpu else topology.world_size
        if visible:
            gpus.require_enough(visible, gpu_count)
        if isinstance(resolved := self._resolved, MachineError):
            raise resolved
        target, runtime = resolved
        if visible and target.is_cpu_build:
            raise MachineError(f"{target.spec} is a build for the CPU; choose the cpu device")
        require_features(target.version, scenario, mode, settings.share_gpu)
        variables = forwarded_variables(os.environ)
        token = (variables | scenario.env).get("HF_TOKEN")
        model = prepare_model(chosen, case, self._device, token)

        allocation = self._allocate(target, gpus.idle_gpus(visible, gpu_count) if visible else [])
        plan = make_plan(case, target, model, allocation, variables)
        launch = manifest.describe_launch(target, runtime.name, model, allocation, plan)
        recorder.write_manifest(described | launch)
        progress(f"Starting {case.id} on vLLM {target.version}; logs: {recorder.folder}")
        deployment = Deployment(plan, Detector(Roster(topology), self._rules), runtime, recorder)
        run_then_clean_up(Stages(deployment, case, allocation.gpus).run, deployment.close)

    @cached_property
    def _resolved(self) -> tuple[Target, Runtime] | MachineError:
        """Once for the whole run: `nightly` must not move, nor a failed pull be repeated."""
        try:
            return self._resolver.resolve()
        except MachineError as error:
            return error

    def _allocate(self, target: Target, chosen: list[gpus.Gpu]) -> Allocation:
        shared_cache = cache.entry_path("compile", cache.digest([target.packages, target.image_id]))
        return Allocation(
            device=self._device,
            gpus=chosen,
            cores=sorted(os.sched_getaffinity(0)),
            ports=free_ports(3),
            served_name=f"harness-{secrets.token_hex(6)}",
            node_per_rank=self._settings.share_gpu,
            shared_compile_cache=str(shared_cache) if self._settings.share_compile_cache else None,
        )


def _cause(error: Exception) -> str:
    if isinstance(error, MachineError | UsageError | OSError):
        return str(error)
    return f"the harness itself failed: {type(error).__name__}: {error}"


def _failed_to_record(cause: str) -> Verdict:
    return machine_verdict(f"the case could not be recorded and judged: {cause}")
