"""Before a case takes any device: its reasons to skip, its target and its model."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from pydantic import TypeAdapter

from harness.backends.backend import (
    Backend,
    ContainerUse,
    find_backend,
)
from harness.backends.base import Runtime
from harness.core import cache
from harness.core.compat.builds import compiler_notes
from harness.core.compat.model_config import ModelFiles
from harness.core.debug import debug
from harness.core.errors import CannotRunHere, MachineError, UsageError
from harness.core.recording.format import write_atomically
from harness.core.target import Target
from harness.core.target_spec import SpecForm
from harness.core.text import progress
from harness.run import node_checks, requirements
from harness.run.accuracy import Evaluation, TaskChecker
from harness.run.environment import api_key_for, hub_token_for, variables_for_nodes
from harness.run.load.command import require_programs
from harness.run.parts import ExtraLaunch
from harness.run.placement import PreparedCase
from harness.run.refusals import reason_to_launch, require_fitting_model
from harness.run.remote_paths import needs_on_nodes
from harness.run.results import ResultsFolder
from harness.scenario.cases import Case
from harness.scenario.sections import sources_by_place
from harness.scenario.settings import Settings
from harness.targets.models import (
    ReadyModel,
    RemoteNodes,
    choose_model,
    prepare_model,
    with_companions,
)
from harness.targets.nvidia_driver import Driver, DriverError, driver_for
from harness.targets.probe import missing_tools
from harness.targets.remote_folder import copy_without_weights
from harness.targets.resolve import Resolver

Resolved = tuple[Target, Runtime]
_PIN: TypeAdapter[Target | str] = TypeAdapter(Target | str)  # a text is why there is none


def resolve_once(folder: Path, name: object, resolver: Resolver, driver: Driver) -> Resolved:
    """Resolves a target once for all of a run's processes, so that `nightly` cannot move.

    `name` is JSON that tells this target from the run's others.
    """
    file = folder / f"target-{cache.digest(name)}.json"
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            try:
                resolved = resolver.resolve(driver)
            except DriverError:
                raise  # another scenario may bring its own libcuda
            except MachineError as error:
                write_atomically(file, _PIN.dump_json(str(error)).decode())
                raise
            write_atomically(file, _PIN.dump_json(resolved[0]).decode())
            return resolved
    if isinstance(target := _PIN.validate_json(file.read_bytes()), str):
        raise MachineError(target)
    return target, resolver.runtime_for(target)


class Preparer:
    """Checks that a case can run, and fetches its target and its model."""

    def __init__(
        self, settings: Settings, device: str, results: ResultsFolder, backend: Backend
    ) -> None:
        self._results = results
        self._settings, self._device = settings, device
        self.backend = backend
        self._resolvers = {settings.vllm: Resolver(settings, device)}
        self._resolved: dict[str | None, tuple[Target, Runtime] | MachineError] = {}
        self._refused: dict[tuple[str | None, Driver], DriverError] = {}
        self._adding: dict[tuple[str, ...], Preparer] = {}
        self._runs_ray: dict[tuple[str, str | None], bool] = {}
        self._warned: set[str] = set()
        self._tasks = TaskChecker()

    def share(self, case: Case) -> int:
        """Returns the case's share of the capacity, or skips it without fetching anything."""
        settings, device = self._settings, self._device
        if settings.url:
            return 0
        chosen = choose_model(case, device, settings.tiny)
        for role in case.by_role:
            requirements.require_setting(role.scenario, chosen, device, settings.share_gpu)
        require_programs(case)
        return self.backend.share(case)

    def target_for(self, case: Case, vllm: str | None) -> tuple[Target, Runtime]:
        """Resolves `vllm`, or the case's own target if that is None."""
        if vllm and self._settings.patch:  # a reference with the patch would share its faults
            return self._unpatched.target_for(case, vllm)
        settings, scenario = self._settings, case.scenario
        vllm = vllm or self._vllm_for(case)
        spec = self._resolver(vllm).spec
        if spec.form in (SpecForm.RELEASE, SpecForm.COMMUNITY_CPU):
            self._require_features(spec.value, case)
        resolved = self._resolve(vllm, driver_for(settings, self._device, scenario))
        lacking = requirements.packages_for_roles(scenario, resolved[0])
        added = {Requirement(text).name for text in settings.additions}
        if not (lacking := [name for name in lacking if name not in added]):
            return resolved
        if spec.form is SpecForm.PYTHON:  # its owner decides what it has
            options = " ".join(f"--with {name}" for name in lacking)
            raise CannotRunHere(f"{spec} lacks the package {lacking[0]}; add {options}")
        self._require_of(resolved[0], case)
        return self._with(*lacking).target_for(case, vllm)

    def prepare(self, case: Case, vllm: str | None = None, is_part: bool = False) -> PreparedCase:
        """Fetches what the case needs, unless there is a reason to skip or refuse it."""
        settings, scenario, device = self._settings, case.scenario, self._device
        self.share(case)
        api_key_for(scenario, variables_for_nodes(settings))  # every secret has to be usable
        if not find_backend(settings.runtime).sends_files:  # else the nodes may have them
            node_checks.require_mounts(case)
        target, runtime = self.target_for(case, vllm)
        if device == "cuda" and target.is_cpu_build:
            raise MachineError(f"{target.spec} is a build for the CPU; choose the cpu device")
        chosen = choose_model(case, device, settings.tiny)
        self._require_of(target, case)
        if scenario.uses_ray and device == "cpu" and target.packages:
            self._require_ray_on_cpu(target, runtime)
        roles, has_stand_in = case.by_role, chosen != scenario.model
        options = [requirements.options_for(target, one.scenario, has_stand_in) for one in roles]
        target = self._with_tools(target, runtime, case)
        token = hub_token_for(scenario)

        def check(files: ModelFiles) -> None:
            for server in (role.scenario for role in roles):
                # A part asks no more of the model than its case, which may have been let through.
                own = reason_to_launch(server, target, settings, device)
                doubt = "its case is" if is_part else own
                require_fitting_model(server, target, chosen.name, doubt, files)

        nodes = None
        if target.files:
            placed = sources_by_place(scenario.mounts, case.file.parent)
            needs, _ = needs_on_nodes(replace(target.node_needs(case.id), placed=placed), target)
            nodes = RemoteNodes(
                partial(copy_without_weights, runtime, needs), bool(target.image_id)
            )
        model = prepare_model(chosen, case, device, token, check, nodes)
        debug(f"{case.id} has the model {model.folder}")
        for role, own in zip(roles, options, strict=True):
            model = with_companions(model, role, own.flags, token, target)
        self._check_container(case, target, model, runtime)
        if accuracy := scenario.accuracy:
            self._tasks.require_usable(Evaluation(case, accuracy, model.folder, model.companions))
        return PreparedCase(case, target, runtime, model)

    def prepare_part(self, part: ExtraLaunch, own: PreparedCase) -> PreparedCase:
        try:
            prepared = self.prepare(part.case, part.vllm, is_part=True)
        except (CannotRunHere, MachineError, UsageError) as error:
            cause = str(error).replace("--vllm ", "")
            raise type(error)(f"for {part.case.id}: {cause}") from error
        if part.vllm and prepared.target.is_same_as(own.target):
            raise CannotRunHere(f"its reference, {part.vllm}, is the vLLM under test itself")
        return prepared

    def _require_features(self, version: str, case: Case) -> None:
        share_gpu, has_roles = self._settings.share_gpu, bool(case.scenario.roles)
        for server in (role.scenario for role in case.by_role):
            mode = requirements.mode_on(self._device, server)
            requirements.require_features(version, server, mode, share_gpu, has_roles)

    def _require_ray_on_cpu(self, target: Target, runtime: Runtime) -> None:
        """Asks each target once, since that imports its vLLM."""
        if (key := (target.python, target.image_id)) not in self._runs_ray:
            self._runs_ray[key] = requirements.runs_ray_on_cpu(target, runtime)
        if not self._runs_ray[key]:
            raise CannotRunHere(f"vLLM {target.version} does not run Ray on the CPU")

    def _require_of(self, target: Target, case: Case) -> None:
        self._require_features(target.version, case)
        for role in case.by_role:
            requirements.require_packages(target, role.scenario)
        requirements.require_ray_cluster(target, case.scenario, self._settings.share_gpu)

    def _check_container(
        self, case: Case, target: Target, model: ReadyModel, runtime: Runtime
    ) -> None:
        node_checks.check_container(case, target, model, runtime)

    def _with_tools(self, target: Target, runtime: Runtime, case: Case) -> Target:
        """Warns of missing compilers. That is no error, since a case may build no kernel."""
        # Other machines report their own compilers once they are reserved.
        is_here = find_backend(self._settings.runtime).is_this_host
        if not (self._device == "cuda" and target.is_cuda_environment and is_here):
            return target
        needs = target.node_needs(target.spec)
        missing = missing_tools(runtime, needs, case.scenario.env)
        for note in compiler_notes(missing):
            if note not in self._warned:
                progress(f"Warning: {note.removeprefix('compiler: ')}")
                self._warned.add(note)
        return replace(target, missing_tools=missing)

    def _vllm_for(self, case: Case) -> str | None:
        """Prefers the run's vLLM to the scenario's image, since comparing and bisecting vary it."""
        settings, image = self._settings, case.scenario.container.image
        if settings.vllm or not image:
            return settings.vllm
        if find_backend(settings.runtime).container_use(settings) is ContainerUse.NEVER:
            cause = f"its image cannot use the {settings.runtime} runtime"
            fixes = {"slurm": "set slurm-containers", "ssh": "remove ssh-runtime"}
            fix = fixes.get(settings.runtime or "", "use the docker runtime")
            raise UsageError(f"{cause}; name a vLLM with --vllm, or {fix}")
        return f"{SpecForm.IMAGE}:{image}"

    def _resolver(self, vllm: str | None) -> Resolver:
        if vllm not in self._resolvers:
            settings = self._settings.model_copy(update={"vllm": vllm})
            self._resolvers[vllm] = Resolver(settings, self._device)
        return self._resolvers[vllm]

    @cached_property
    def _unpatched(self) -> "Preparer":
        settings = self._settings.model_copy(update={"patch": None})
        return type(self)(settings, self._device, self._results, self.backend)

    def _with(self, *packages: str) -> "Preparer":
        """Gives the preparer whose targets also have these packages, as after --with."""
        if packages not in self._adding:
            additions = sorted([*self._settings.additions, *packages])
            settings = self._settings.model_copy(update={"additions": additions})
            self._adding[packages] = type(self)(settings, self._device, self._results, self.backend)
        return self._adding[packages]

    def _resolve(self, vllm: str | None, driver: Driver) -> tuple[Target, Runtime]:
        """Resolves once per run: `nightly` must not move, nor a failed pull be repeated."""
        if refusal := self._refused.get((vllm, driver)):
            raise refusal
        if vllm not in self._resolved:
            resolver, shared = self._resolver(vllm), self._results.shared
            name = [vllm, str(self._settings.patch), *self._settings.additions]
            try:
                self._resolved[vllm] = (
                    resolve_once(shared, name, resolver, driver)
                    if shared
                    else resolver.resolve(driver)
                )
            except DriverError as error:
                self._refused[vllm, driver] = error
                raise
            except MachineError as error:
                self._resolved[vllm] = error
        if isinstance(resolved := self._resolved[vllm], MachineError):
            raise resolved
        target = resolved[0]
        debug(f"{target.spec} is vLLM {target.version} in {target.image_name or target.python}")
        return resolved
