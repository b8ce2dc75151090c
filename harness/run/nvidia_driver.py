"""The NVIDIA driver that a run's cases will get, as far as is known before anything is fetched."""

import os
from contextlib import suppress

from harness.dialect.cuda_builds import cuda_of_driver, cuda_of_number
from harness.errors import MachineError
from harness.scenario.schema import Scenario
from harness.schedule import gpus
from harness.settings import Settings
from harness.targets.nvidia_driver import Driver, may_replace_libcuda

_CONSUMER_GPUS = ("GeForce", "TITAN")


def driver_for(settings: Settings, device: str, scenario: Scenario | None = None) -> Driver:
    if device != "cuda":
        return Driver()
    is_replaced = may_replace_libcuda(scenario)
    if settings.runtime == "slurm":  # the submitting host's own says nothing
        cuda = cuda_of_driver(os.environ.get("UV_CUDA_DRIVER_VERSION", ""))
        return Driver(cuda, is_replaced=is_replaced)
    with suppress(MachineError):  # whoever needs a GPU reports that
        gpu, number = gpus.visible_gpus()[0], gpus.driver_cuda()
        cuda = cuda_of_number(number) if number else None
        is_datacenter = not any(brand in gpu.name for brand in _CONSUMER_GPUS)
        return Driver(cuda, gpu.uuid, is_datacenter, is_replaced)
    return Driver()
