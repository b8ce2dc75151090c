"""Choosing a run's back end and device, and what a prepared case needs of that back end."""

from dataclasses import dataclass

from harness.backends.backend import (
    Backend,
    CaseNeeds,
    find_backend,
)
from harness.backends.base import Runtime
from harness.core.server_url import UNKNOWN
from harness.core.target import Target
from harness.scenario.cases import Case
from harness.scenario.settings import Settings
from harness.targets.models import ReadyModel
from harness.targets.nvidia_driver import may_replace_libcuda
from harness.targets.probe import search_paths


@dataclass(frozen=True)
class PreparedCase:
    """A case that can run here, with all that it needs fetched."""

    case: Case
    target: Target
    runtime: Runtime
    model: ReadyModel

    def needs(self, exclusive: bool = False) -> CaseNeeds:
        """Returns the argument for `Backend.reserve`."""
        scenario = self.case.scenario
        return CaseNeeds(
            case=self.case,
            target=self.target,
            runtime=self.runtime,
            model_folder=self.model.folder,
            search_paths=search_paths(scenario.env),
            may_replace_libcuda=may_replace_libcuda(scenario),
            exclusive=exclusive,
        )


def backend_for(settings: Settings, device: str) -> Backend:
    return find_backend(settings.runtime)(settings, device)


def choose_device(settings: Settings) -> str:
    if settings.url:  # this host's says nothing about the server's
        return settings.device or UNKNOWN
    return settings.device or find_backend(settings.runtime).default_device()
