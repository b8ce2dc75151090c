"""From the `--vllm` and `--runtime` settings to an installed target and a runtime for it."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol

from harness.backends.backend import (
    ContainerUse,
    find_backend,
)
from harness.backends.base import Runtime
from harness.backends.local import LocalRuntime
from harness.core.compat.builds import NEWEST_CUDA, cuda_in, default_cuda
from harness.core.compat.versions import CPU_RELEASE
from harness.core.errors import MachineError, UnavailableError, UsageError
from harness.core.plan import NodeNeeds
from harness.core.target import Target
from harness.core.target_spec import Spec, SpecForm, is_image_file, parse_spec
from harness.core.text import progress
from harness.scenario.settings import BUNDLED_FALLBACK, Settings
from harness.targets import additions, community, patching, wheels
from harness.targets.dating import day_of_dependencies
from harness.targets.nvidia_driver import Driver, DriverError, require_runs, variants_for
from harness.targets.patch import Patch, read_patch
from harness.targets.pins import Pins
from harness.targets.probe import EnvironmentInfo, probe
from harness.targets.wheels import latest_release

_ENVIRONMENTS = (SpecForm.PYTHON, SpecForm.COMMUNITY_CPU)


class ImageSource(Protocol):
    """Turns images into targets for one container engine. It is made from the settings."""

    def image_target(self, spec: Spec, name: str) -> tuple[Target, Runtime]:
        """Raises UnavailableError if there is no such image."""

    def with_digest(self, spec: Spec, device: str) -> str:
        """Returns an image's name with the digest that its tag has now."""

    def patched(self, target: Target, patches: Sequence[Patch]) -> Target: ...

    def contain(self, target: Target, folders: list[str]) -> tuple[Target, Runtime]:
        """Mounts an environment of this host into an image, for `ContainerUse.ALWAYS`."""

    def runtime_for(self, target: Target) -> Runtime:
        """Gives the runtime for a target that another process has resolved."""


class Installer(Protocol):
    """Has a back end's nodes get a vLLM by themselves. It is made from the settings and device."""

    def install(
        self, spec: Spec, patches: list[Patch], driver: Driver
    ) -> tuple[Target, Runtime]: ...

    def fixed_name(self, spec: Spec) -> str: ...

    def runtime_for(self, target: Target) -> Runtime: ...


class _Found(NamedTuple):
    """An installed target, with the runtime that starts it on this host."""

    target: Target
    runtime: Runtime
    environment: EnvironmentInfo | None = None  # unless it is an image


def spec_for(text: str, settings: Settings) -> Spec:
    """Parses a value of --vllm, whose path need not exist here if the nodes are elsewhere."""
    return parse_spec(text, is_here=not find_backend(settings.runtime).sends_files)


class Resolver:
    """Turns the settings into a target. Making one checks them, and only `resolve` fetches."""

    def __init__(self, settings: Settings, device: str) -> None:
        self._settings = settings
        self._device = device
        self._pins = Pins(settings)
        backend = find_backend(settings.runtime)
        self._container_use = backend.container_use(settings)
        self._installer: Installer | None = None
        if backend.installer:
            self._installer = pkgutil.resolve_name(backend.installer)(settings, device)
        self._is_cpu_default = settings.vllm is None and device == "cpu"
        default = CPU_RELEASE if device == "cpu" else "latest"
        self.spec = spec_for(default if settings.vllm is None else settings.vllm, settings)
        if self.spec.form is SpecForm.IMAGE and self._container_use is ContainerUse.NEVER:
            cause = f"is an image, so it cannot use the {settings.runtime} runtime"
            cause += " unless slurm-containers is set" if settings.runtime == "slurm" else ""
            raise UsageError(f"{self.spec} {cause}")
        names = (self.spec.value if self.spec.form is SpecForm.IMAGE else "", settings.base_image)
        file = next((name for name in names if name and is_image_file(name)), None)
        if file and not find_backend(settings.runtime).containers_share_host:
            raise UsageError(f"{file} is an image file, which needs the apptainer or slurm runtime")
        if self.spec.form in _ENVIRONMENTS and self._container_use is ContainerUse.ONLY_IMAGES:
            cause = f"is no image, so it cannot get to the nodes of the {settings.runtime} runtime"
            raise UsageError(f"{self.spec} {cause}; name a release, nightly or image:REF")
        if self.spec.form is SpecForm.COMMUNITY_CPU and device == "cuda":
            raise UsageError(f"{self.spec} runs only on the CPU; choose the cpu device")
        if settings.base_image and self._container_use is not ContainerUse.ALWAYS:
            raise UsageError(
                "the base-image option needs the docker runtime, or Apptainer or Pyxis"
            )
        self._patches = [read_patch(settings.patch)] if settings.patch else []

    def resolve(self, driver: Driver | None = None) -> tuple[Target, Runtime]:
        """Raises DriverError for what the driver cannot run, if possible before it is fetched."""
        driver = driver or Driver()
        spec, patches = self.spec, self._patches
        if spec.form is SpecForm.PULL_REQUEST:
            from harness.targets.pull_request import pull_request  # slow to import

            request = pull_request(spec, self._device, self._settings)
            spec, patches = request.base, [request.patch, *patches]
        return (self._installer or self).install(spec, patches, driver)

    def install(self, spec: Spec, patches: list[Patch], driver: Driver) -> tuple[Target, Runtime]:
        found = self._find(spec, driver)
        target, runtime, environment = self._patched(found, patches) if patches else found
        if environment and self._container_use is ContainerUse.ALWAYS:
            target, runtime = self._containers.contain(target, environment.folders)
        if environment or spec.form is SpecForm.IMAGE:  # vLLM's own image has been checked
            require_runs(target, runtime, driver)
        day = self._settings.dependencies_as_of
        if day and target.dependencies_as_of != str(day):
            own = (
                f"those of {target.dependencies_as_of}" if target.dependencies_as_of else "its own"
            )
            progress(f"{target.spec} cannot have the dependencies of {day}, and has {own}")
        return replace(target, additions=tuple(self._settings.additions)), runtime

    def runtime_for(self, target: Target) -> Runtime:
        """Gives the runtime for a target that another process has resolved."""
        if self._installer:
            return self._installer.runtime_for(target)
        return self._containers.runtime_for(target) if target.image_id else LocalRuntime()

    def fixed_name(self) -> str:
        """Returns a value for `--vllm` that names what this one is now, and fetches no build."""
        spec = self.spec
        if spec.form is SpecForm.PULL_REQUEST:
            raise UsageError(f"{spec} has no fixed name; save its diff, and give that to --patch")
        if self._installer:
            return self._installer.fixed_name(spec)
        if spec.form is SpecForm.LATEST:
            return latest_release(may_be_stale=False)
        if spec.form is SpecForm.IMAGE:
            return f"{SpecForm.IMAGE}:{self._containers.with_digest(spec, self._device)}"
        if spec.form is not SpecForm.NIGHTLY:
            return str(spec)
        if self._container_use is not ContainerUse.NEVER and self._has_engine():
            return f"{SpecForm.IMAGE}:{self._containers.with_digest(spec, self._device)}"
        return self._nightly_commit()

    def _nightly_commit(self) -> str:
        return wheels.nightly_commit(self._device, self._settings.wheel_index)

    def _nightly_of_the_night(self) -> Spec:
        """Returns the commit whose wheel was `nightly` for the night's first run."""
        try:
            commit = self._pins.agree(f"nightly for {self._device}", self._nightly_commit)
            spec = Spec(SpecForm.COMMIT, commit)
            index = wheels.index_of(spec, self._device, self._settings.wheel_index)
            wheels.version_on(index, spec)
        except UnavailableError as error:  # a mirror may have nothing but the nightly
            progress(f"Taking nightly as it is now, which other shards may not have ({error})")
            return Spec(SpecForm.NIGHTLY)
        return spec

    def _find(self, spec: Spec, driver: Driver) -> _Found:
        if self._container_use is ContainerUse.ALWAYS:
            self._containers  # noqa: B018 - no engine is an error before a long install
        if spec.form is SpecForm.IMAGE:
            return _Found(*self._containers.image_target(spec, spec.value))
        if spec.form is SpecForm.PYTHON:
            return self._environment_target(spec, Path(spec.value))
        if spec.form is SpecForm.COMMUNITY_CPU:
            return self._community_target(spec)
        if spec.form is SpecForm.LATEST:
            # Whoever names `latest` must not get a pass for an older one.
            look_up = partial(latest_release, may_be_stale=self._settings.vllm is None)
            spec = Spec(SpecForm.RELEASE, self._pins.agree("latest", look_up))
        return self._official_target(spec, driver)

    @cached_property
    def _containers(self) -> ImageSource:
        """Imports it only now, since Docker's SDK is slow to import."""
        name = find_backend(self._settings.runtime).image_source(self._settings)
        source: ImageSource = pkgutil.resolve_name(name)(self._settings)
        return source

    def _official_target(self, spec: Spec, driver: Driver) -> _Found:
        """Returns vLLM's own image where Docker may be used and has one, else its wheel."""
        if self._container_use is ContainerUse.ONLY_IMAGES:
            return self._first_variant(spec, driver, in_image=True, get=self._official_image)
        if self._container_use is not ContainerUse.NEVER and self._has_engine():
            try:
                return self._first_variant(spec, driver, in_image=True, get=self._official_image)
            except MachineError as error:
                # A pull that broke says nothing about the image, and a wheel is another build.
                if not (isinstance(error, UnavailableError) or self._is_cpu_default):
                    raise
                if isinstance(error, DriverError):  # raises it, if the wheel is no better
                    variants_for(spec, driver, in_image=bool(self._settings.base_image))
                progress(f"Trying vLLM's wheel ({error})")
        return self._first_variant(
            spec, driver, bool(self._settings.base_image), self._official_wheel
        )

    def _first_variant(
        self,
        spec: Spec,
        driver: Driver,
        in_image: bool,
        get: Callable[[Spec, Driver, str | None], _Found],
    ) -> _Found:
        """Returns the first CUDA build that exists and that the driver may run."""
        *earlier, last = variants_for(spec, driver, in_image)
        for variant in earlier:
            try:
                return get(spec, driver, variant)
            except UnavailableError as error:
                progress(f"Trying vLLM's default build, for want of {variant} ({error})")
        return get(spec, driver, last)

    def _official_image(self, spec: Spec, driver: Driver, variant: str | None) -> _Found:
        from harness.backends.docker.images import official_image_name  # the SDK is slow to import

        if spec.form is SpecForm.COMMIT and not variant:  # its wheel tells its age without a pull
            driver.require(NEWEST_CUDA, f"the image of {spec}", in_image=True)
        name = official_image_name(spec, self._device, self._settings.image_repository, variant)
        target, runtime = self._containers.image_target(spec, name)
        require_runs(target, runtime, driver)
        return _Found(replace(target, variant=variant), runtime)

    def _official_wheel(self, spec: Spec, driver: Driver, variant: str | None) -> _Found:
        settings = self._settings
        index, day = settings.wheel_index, settings.dependencies_as_of
        if spec.form is SpecForm.NIGHTLY and self._pins.night:
            spec = self._nightly_of_the_night()
        if spec.form is SpecForm.COMMIT and not (variant or driver.runs(NEWEST_CUDA)):
            version = wheels.version_on(wheels.index_of(spec, self._device, index), spec)
            driver.require(default_cuda(version), f"vLLM {version}", bool(settings.base_image))
        try:
            python = wheels.official_environment(spec, self._device, index, day, variant)
        except MachineError as error:
            if not self._is_cpu_default:
                raise
            return self._fallback_target(error)
        found = self._environment_target(spec, python, adds_kernels=self._device == "cuda")
        # Up to 0.19, the variant is the default build under another name.
        variant = variant if cuda_in(found.target.version) else None
        return found._replace(target=replace(found.target, variant=variant))

    def _fallback_target(self, error: MachineError) -> _Found:
        if not (fallback := self._settings.cpu_fallback):
            raise MachineError(
                f"{error}. `--vllm {BUNDLED_FALLBACK.vllm}` uses a third party's build"
            ) from error
        progress(f"vLLM's own CPU build is out of reach ({error})")
        progress(
            f"Using {fallback.vllm}, a third party's build that is pinned by hash; "
            "`cpu-fallback = false` in [tool.vllm-harness] forbids that"
        )
        return self._community_target(parse_spec(fallback.vllm))

    def _has_engine(self) -> bool:
        try:
            return self._containers is not None
        except MachineError:
            if self._container_use is ContainerUse.ONLY_IMAGES:
                raise
            progress("No Docker engine can be reached, so trying vLLM's wheel")
            return False

    def _community_target(self, spec: Spec) -> _Found:
        pins = (self._settings.cpu_fallback, BUNDLED_FALLBACK)
        pin = next((pin for pin in pins if pin and parse_spec(pin.vllm) == spec), None)
        python = community.community_environment(spec.value, pin, self._settings.dependencies_as_of)
        return self._environment_target(spec, python)

    def _environment_target(self, spec: Spec, python: Path, adds_kernels: bool = False) -> _Found:
        local = LocalRuntime()
        found = probe(local, NodeNeeds(str(spec), str(python)))
        if added := self._settings.additions:
            python = additions.environment_with(found, added)
            found = probe(local, NodeNeeds(str(spec), str(python)))
            additions.require_added(found, added)
        # After --with, which can change FlashInfer's version.
        if adds_kernels and (copy := additions.with_kernels(found, self._settings.additions)):
            python, found = copy, probe(local, NodeNeeds(str(spec), str(copy)))
        target = found.as_target(str(spec), str(python))
        target = replace(target, dependencies_as_of=day_of_dependencies(python))
        return _Found(target, local, found)

    def _patched(self, found: _Found, patches: list[Patch]) -> _Found:
        target, runtime, environment = found
        if environment:
            return _environment_patched(target, runtime, environment, patches)
        target = self._containers.patched(target, patches)
        return _Found(patching.labelled(target, patches), runtime)


def _environment_patched(
    target: Target, runtime: Runtime, original: EnvironmentInfo, patches: list[Patch]
) -> _Found:
    needs = NodeNeeds(target.spec, target.python)
    changes = patching.changes_for(patches, runtime, needs)
    needs = replace(needs, python=str(patching.environment_patched(original, changes)))
    patching.require_imported(changes, runtime, needs)
    own = probe(runtime, needs)
    day = target.dependencies_as_of
    target = replace(
        own.as_target(target.spec, needs.python), dependencies_as_of=day, variant=target.variant
    )
    both = replace(own, folders=[*own.folders, *original.folders])
    return _Found(patching.labelled(target, patches), runtime, both)
