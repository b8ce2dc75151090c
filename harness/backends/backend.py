"""Back ends: the places where a case gets its devices, such as this host or a Slurm cluster.

A `Backend` holds the devices, and a `Runtime` starts processes on them, with or without a
container. To add a place, subclass `Backend` and name it in `BACKENDS` in scenario/options.py.
"""

import json
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from harness.backends.base import Runtime
from harness.core.errors import CannotRunHere
from harness.core.gpus import Gpu
from harness.core.plan import Allocation, NodeNeeds
from harness.core.recording.format import write_json
from harness.core.target import Target
from harness.core.text import counted
from harness.scenario.cases import Case
from harness.scenario.options import BACKENDS, DEFAULT_BACKEND
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings

_NOMINAL_SHARE = 0.9  # a GPU that is sold as having 24 GB reports less


@dataclass(frozen=True)
class CaseNeeds:
    """What a back end is told about the case that it reserves devices for."""

    case: Case
    target: Target
    runtime: Runtime  # starts the target on this host: in Docker if it has an image
    model_folder: str
    search_paths: Mapping[str, str]  # the scenario's variables that say where compilers are
    may_replace_libcuda: bool  # then the node's own driver rules out no build
    exclusive: bool = False  # no other case may run on the machine meanwhile
    # Without devices, the case's own first: what its nodes can fetch before they hold any GPU.
    launches: tuple[NodeNeeds, ...] = ()


@dataclass
class Reservation:
    """The devices that a case holds, and the runtime that starts its nodes on them."""

    allocation: Allocation
    runtime: Runtime
    had_neighbours: bool = False  # set on release, if other cases ran on the machine meanwhile


class ContainerUse(Enum):
    """When a back end runs vLLM in a container."""

    NEVER = auto()
    FOR_IMAGES = auto()  # and a release comes as its image if Docker can be reached
    ALWAYS = auto()  # a wheel or a python: target is mounted into one
    ONLY_IMAGES = auto()  # since a wheel or a python: target cannot get to its nodes


class Spread(NamedTuple):
    """How many machines a case takes, and how many ranks and GPUs on each."""

    nodes: int
    ranks: int
    gpus: int


class Backend(ABC):
    """A place where cases run. Making one checks the settings and touches nothing."""

    containers: ClassVar[ContainerUse] = ContainerUse.NEVER
    containers_share_host: ClassVar[bool] = False  # its images' targets have `shares_host`
    # If false, this host's GPUs, driver and compilers say nothing about those of a case's nodes.
    is_this_host: ClassVar[bool] = False
    # If true, its nodes do not see this host's files, and its targets have `files`.
    sends_files: ClassVar[bool] = False
    # Names the `Installer`, from targets/resolve.py, if its nodes get each vLLM by themselves.
    installer: ClassVar[str | None] = None

    def __init__(self, settings: Settings, device: str) -> None:
        self.settings, self.device = settings, device
        self.quarantine = Quarantine()

    @abstractmethod
    def capacity(self) -> int:
        """Returns how much can run at once, in any unit that `share` uses too, such as GPUs."""

    @abstractmethod
    def share(self, case: Case) -> int:
        """Returns how much of the capacity a case takes. Raises CannotRunHere if it cannot fit."""

    @abstractmethod
    def reserve(self, needs: CaseNeeds) -> AbstractContextManager[Reservation]:
        """Waits for devices that are not in `quarantine`, and holds them until the block ends."""

    def preview(self, case: Case) -> tuple[Allocation, str | None]:
        """Returns an allocation like that of `reserve`, and any command that would ask for it."""
        count = gpu_count(case.scenario, self.settings.share_gpu) if self.device == "cuda" else 0
        gpus = [Gpu(n, f"gpu-{n}", "not chosen yet", 0, "", "") for n in range(count)]
        cores = list(range(case.scenario.ranks))
        ports = [20000, 20001, 20002]
        return Allocation(self.device, gpus, cores, ports, "", self.settings.share_gpu), None

    def spread(self, scenario: Scenario, most_gpus: int) -> Spread:
        """Roles share a machine if they fit its `most_gpus`. Else each replica has its own."""
        servers = [replica.scenario for replica in scenario.replicas]
        fits = self.device == "cpu" or most_gpus >= scenario.ranks
        is_small = all(one.nodes == 1 for one in servers) and (fits or not scenario.roles)
        if self.settings.share_gpu or is_small:
            nodes, ranks = 1, scenario.ranks
        elif scenario.router:
            cause = "its router needs all servers on one node, since they listen on loopback"
            raise CannotRunHere(f"{cause}; without `router` they can have a node each")
        else:
            nodes = sum(one.nodes for one in servers)
            ranks = max(one.parallel.topology.world_size // one.nodes for one in servers)
        gpus = gpu_count(scenario, self.settings.share_gpu) // nodes
        gpus = ranks if scenario.roles and nodes > 1 else gpus
        return Spread(nodes, ranks, gpus if self.device == "cuda" else 0)

    @classmethod
    def container_use(cls, settings: Settings) -> ContainerUse:
        return cls.containers

    @classmethod
    def image_source(cls, settings: Settings) -> str:
        """Names the `ImageSource`, from targets/resolve.py, that turns images into targets."""
        return "harness.targets.containers:Containers"

    @classmethod
    def default_device(cls) -> str:
        """Returns the device for a run without --device."""
        return "cuda"

    def most_at_once(self) -> int:
        """Returns how many of the smallest cases can run at once."""
        return self.capacity()

    def idle_share(self, case: Case) -> int:
        """Returns how much of the capacity that suits the case nobody uses now, or 0 if unknown."""
        return 0

    def examine(self) -> tuple[Literal["ok", "warning", "error"], str]:
        """Returns `doctor`'s line about a place other than this host, without reserving."""
        return "ok", f"room for {counted(self.most_at_once(), 'case')} at once"

    def clean(self) -> list[str]:
        """Removes what killed runs have left in a place other than this host, and names it."""
        return []


def find_backend(name: str | None) -> type[Backend]:
    """Imports the back end that --runtime names."""
    found: type[Backend] = pkgutil.resolve_name(BACKENDS[name] if name else DEFAULT_BACKEND)
    return found


class FailedGpu(NamedTuple):
    """Why a GPU was taken out of the run, and on a cluster which node has it."""

    reason: str
    host: str | None


class Quarantine:
    """The GPUs that have failed in this run, shared between all of the run's processes."""

    def __init__(self) -> None:
        self._shared: Callable[[], Path | None] = lambda: None
        self._failed: dict[str, FailedGpu] = {}

    def share_through(self, shared: Callable[[], Path | None]) -> None:
        """`shared` gives the folder that the run's processes have in common, once there is one."""
        self._shared = shared

    def add(self, uuid: str, failed: FailedGpu) -> None:
        self._failed[uuid] = failed
        if folder := self._shared():
            write_json(folder / f"failed-{uuid}.json", [uuid, *failed])

    @property
    def gpus(self) -> dict[str, FailedGpu]:
        for file in folder.glob("failed-*.json") if (folder := self._shared()) else ():
            uuid, *failed = json.loads(file.read_text())
            self._failed[uuid] = FailedGpu(*failed)
        return self._failed


def gpu_count(scenario: Scenario, share_gpu: bool) -> int:
    return 1 if share_gpu else scenario.requires.gpus or scenario.ranks


def fitting_gpus(
    scenario: Scenario, visible: Sequence[Gpu], settings: Settings
) -> tuple[list[Gpu], int]:
    """Returns the GPUs that meet the scenario's `requires`, and how many of them it takes."""
    count = gpu_count(scenario, settings.share_gpu)
    if len(visible) < count:
        raise CannotRunHere(
            f"needs {count} GPUs, and this machine shows {len(visible)}; "
            "the share-gpu option runs all ranks on one"
        )
    fitting, demands = suitable_gpus(scenario, visible, settings)
    if len(fitting) < count:
        asked = f"{counted(count, 'GPU')} of at least {' and '.join(demands)}"
        raise CannotRunHere(f"requires {asked}, and this machine shows {len(fitting)}")
    return fitting, count


def suitable_gpus(
    scenario: Scenario, visible: Sequence[Gpu], settings: Settings
) -> tuple[list[Gpu], list[str]]:
    """Returns the GPUs that are large and new enough for the scenario, and what that takes."""
    requires = scenario.requires
    fitting, demands = list(visible), []
    if (memory := requires.gpu_memory) and not (settings.tiny and scenario.stand_in):
        needed = memory * (scenario.ranks if settings.share_gpu else 1)
        fitting = [gpu for gpu in fitting if gpu.memory_bytes >= needed * _NOMINAL_SHARE]
        demands.append(f"{needed / 1e9:.0f} GB")
    if lowest := requires.compute_capability:
        fitting = [gpu for gpu in fitting if float(gpu.compute_capability) >= float(lowest)]
        demands.append(f"compute capability {lowest}")
    return fitting, demands
