"""Choosing the build of vLLM that the NVIDIA driver runs, and refusing one that it cannot."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace

from packaging.version import Version

from harness.backends.backend import find_backend
from harness.backends.base import Runtime
from harness.backends.host import gpus
from harness.core import downloads
from harness.core.compat import builds
from harness.core.compat.builds import (
    COMPATIBILITY_VARIABLE,
    CUDA_12_VARIANT,
    NEWEST_CUDA,
    cuda_of_driver,
    cuda_of_number,
)
from harness.core.errors import MachineError, UnavailableError
from harness.core.target import Target
from harness.core.target_spec import Spec, SpecForm
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings
from harness.targets.probe import ask_about_cuda

# cuInit's errors for a forward-compatibility library that the driver, or the GPU, does not take.
_NOT_COMPATIBLE = (803, 804)
_CONSUMER_GPUS = ("GeForce", "TITAN")


class DriverError(UnavailableError):
    """The driver cannot run this build. A search tries another, and never calls this one bad."""


@dataclass(frozen=True)
class Driver:
    """What is known of the NVIDIA driver. An unknown field rules out no build."""

    cuda: str | None = None  # the newest that it supports
    gpu_uuid: str | None = None  # of a GPU that a container can be given
    # NVIDIA's container toolkit can give such a GPU an image's forward-compatibility library.
    has_datacenter_gpu: bool = False
    is_replaced: bool = False  # the user's settings may load another libcuda

    def runs(self, built: str) -> bool:
        """Tells whether the driver itself supports a build for this version of CUDA."""
        return self.cuda is None or builds.runs(self.cuda, built)

    def may_run(self, built: str, in_image: bool) -> bool:
        """Tells whether a build is worth trying, since another libcuda may be loaded."""
        return self.runs(built) or self.is_replaced or (in_image and self.has_datacenter_gpu)

    def require(self, built: str, name: str, in_image: bool = False) -> None:
        if self.cuda and not self.may_run(built, in_image):
            raise DriverError(". ".join(builds.mismatch(self.cuda, built, name)))


def driver_for(settings: Settings, device: str, scenario: Scenario | None = None) -> Driver:
    """Returns what is known of the NVIDIA driver for the cases, before anything is fetched."""
    if device != "cuda":
        return Driver()
    is_replaced = may_replace_libcuda(scenario)
    if not find_backend(settings.runtime).is_this_host:  # the submitting host's own says nothing
        cuda = cuda_of_driver(os.environ.get("UV_CUDA_DRIVER_VERSION", ""))
        return Driver(cuda, is_replaced=is_replaced)
    with suppress(MachineError):  # whoever needs a GPU reports that
        gpu, number = gpus.visible_gpus()[0], gpus.driver_cuda()
        cuda = cuda_of_number(number) if number else None
        is_datacenter = not any(brand in gpu.name for brand in _CONSUMER_GPUS)
        return Driver(cuda, gpu.uuid, is_datacenter, is_replaced)
    return Driver()


def variants_for(spec: Spec, driver: Driver, in_image: bool) -> list[str | None]:
    """Returns the CUDA variants of vLLM's build to try, in order. None is the default build."""
    built = builds.default_cuda(spec.value) if spec.form is SpecForm.RELEASE else NEWEST_CUDA
    if driver.runs(built):
        return [None]
    if driver.runs("12") and spec.form is SpecForm.COMMIT:  # only the index can tell its age
        return [CUDA_12_VARIANT, None]
    has_variant = spec.form is SpecForm.RELEASE and builds.has_cuda_12_variant(spec.value)
    if driver.runs("12") and has_variant:
        return [CUDA_12_VARIANT]
    # Never a nightly's variant: that is still published, but stays at an old commit.
    driver.require(built, f"vLLM {spec}", in_image)
    return [None]


def require_runs(target: Target, runtime: Runtime, driver: Driver) -> None:
    """Raises DriverError if the driver cannot run the CUDA of an installed target's torch."""
    built = target.cuda
    if not (built and driver.cuda) or driver.is_replaced or Version(driver.cuda) >= Version(built):
        return
    if not (target.image_id and driver.gpu_uuid):
        driver.require(built, target.spec)
    elif refusal := _refusal_in_container(target, runtime, driver.gpu_uuid, built):
        cause, fix = builds.mismatch(driver.cuda, built, f"the image {target.image_name}")
        if driver.runs(built):
            fix = "Upgrade the driver, or use a wheel with --runtime local."
        raise DriverError(f"{cause}; {refusal}. {fix}")


def _refusal_in_container(target: Target, runtime: Runtime, gpu: str, built: str) -> str | None:
    """Tries CUDA in the image, and returns why it fails there, if it does.

    An image can bring a newer libcuda, and can demand more than the major version.
    """
    if downloads.is_dry_run():  # which touches no GPU
        return None
    name = f"the image {target.image_name}"
    needs = replace(target.node_needs(name), gpu_uuids=(gpu,))
    asked = f"[driver(), os.environ.get({COMPATIBILITY_VARIABLE!r}, '')]"
    try:
        found, switch = ask_about_cuda(runtime, needs, asked)
    except MachineError as error:
        if "unsatisfied condition" not in str(error):
            raise
        return "NVIDIA's container toolkit refuses it"
    if _is_on(switch) or not found:
        return None
    if found["cuda_init"] in _NOT_COMPATIBLE:
        return f"its forward-compatibility library fails here with error {found['cuda_init']}"
    if not builds.runs(builds.cuda_of_number(found["driver_cuda"]), built):
        return (
            f"it loads no forward-compatibility library, which {COMPATIBILITY_VARIABLE}=1 asks for"
        )
    return None


def may_replace_libcuda(scenario: Scenario | None) -> bool:
    """Tells whether the settings may load another libcuda, so that only a run can check it."""
    if scenario and scenario.roles:
        return all(may_replace_libcuda(replica.scenario) for replica in scenario.replicas)
    own = scenario.env if scenario else {}
    if "LD_LIBRARY_PATH" in own or (scenario and scenario.container.entrypoint):
        return True
    return _is_on({**os.environ, **own}.get(COMPATIBILITY_VARIABLE, ""))


def _is_on(value: str) -> bool:
    """Reads the switch for forward compatibility as vLLM does."""
    return value.strip().lower() in ("1", "true")
