"""Choosing a run's back end and device, and what a prepared case needs of that back end."""

from collections.abc import Iterable
from dataclasses import dataclass

from harness.backends.backend import (
    Backend,
    CaseNeeds,
    find_backend,
)
from harness.backends.base import Runtime
from harness.core.plan import NodeNeeds
from harness.core.server_url import UNKNOWN
from harness.core.target import Target
from harness.run.node_checks import needs_of
from harness.run.remote_paths import needs_on_nodes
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

    def node_needs(self) -> NodeNeeds:
        """Returns what each of its nodes needs besides devices."""
        needs = needs_of(self.case.id, self.case, self.target, self.model)
        return needs_on_nodes(needs, self.target, self.model)[0]

    def needs(self, exclusive: bool = False, parts: Iterable["PreparedCase"] = ()) -> CaseNeeds:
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
            launches=tuple(one.node_needs() for one in (self, *parts)),
        )


def backend_for(settings: Settings, device: str) -> Backend:
    return find_backend(settings.runtime)(settings, device)


def choose_device(settings: Settings) -> str:
    if settings.url:  # this host's says nothing about the server's
        return settings.device or UNKNOWN
    return settings.device or find_backend(settings.runtime).default_device()
