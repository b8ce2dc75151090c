"""Where a case gets its devices: by a lease on this host, or from a cluster."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from harness.backends.base import Runtime
from harness.backends.host import gpus
from harness.backends.host.gpus import Quarantine
from harness.core.plan import Allocation
from harness.core.target import Target
from harness.scenario.cases import Case
from harness.scenario.settings import Settings
from harness.targets.models import ReadyModel


@dataclass(frozen=True)
class PreparedCase:
    """A case that can run here, with all that it needs fetched."""

    case: Case
    target: Target
    runtime: Runtime
    model: ReadyModel


class Placer(Protocol):
    quarantine: Quarantine

    def capacity(self) -> int:
        """How much can run at once, in the unit of `share`."""

    def share(self, case: Case) -> int:
        """How much of the capacity the case takes. Raises CannotRunHere if it can never fit."""

    def place(self, prepared: PreparedCase) -> AbstractContextManager[tuple[Allocation, Runtime]]:
        """Waits for the devices, and holds them for the case's launch and for its parts."""


def choose_device(settings: Settings) -> str:
    is_login_node = settings.runtime == "slurm"  # whose own hardware says nothing
    return settings.device or ("cuda" if is_login_node or gpus.has_nvidia_hardware() else "cpu")
