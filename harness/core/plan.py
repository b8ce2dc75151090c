"""A plan says what one launch starts and where. It is pure data."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from harness.core.gpus import Gpu
from harness.core.recording.format import OfflineNodeFields
from harness.core.text import with_paths
from harness.core.topology import Server


@dataclass(frozen=True)
class Snapshot:
    """Files of one commit on the hub, which a node fetches itself."""

    name: str
    commit: str
    files: tuple[str, ...]
    token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class NodeNeeds:
    """What a node needs from its runtime. Most of it matters only for a container."""

    name: str
    python: str
    image: str | None = None
    gpu_uuids: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()  # to which it is pinned; none means all
    shm_bytes: int = 1 << 26
    read_only: tuple[str, ...] = ()  # host paths, visible under the same names
    placed: Mapping[str, str] = field(default_factory=dict)  # host paths by path inside
    user: str | None = None  # by default, the image's
    has_host_ipc: bool = False
    devices: tuple[str, ...] = ()  # each HOST[:INSIDE], a file or a folder of them; no GPUs
    capabilities: tuple[str, ...] = ()  # to add, without CAP_
    ulimits: Mapping[str, int] = field(default_factory=dict)  # soft and hard; -1 is no limit
    volumes: Mapping[str, str] = field(default_factory=dict)  # by name, the path inside
    host: str | None = None  # of a cluster; its loopback and its GPUs are out of our reach
    shares_host: bool = False  # as the target has it
    recipe: str | None = None  # that of the target
    # Where the target has `files`, by the path on the node. `read_only` and the values of `placed`
    # are then the node's paths too, and it must have those that are not sent.
    sent: Mapping[str, str] = field(default_factory=dict)  # this host's file or folder
    fetched: Mapping[str, Snapshot] = field(default_factory=dict)
    image_digest: str | None = None  # that of the target


@dataclass(frozen=True)
class Host:
    """A machine of a cluster, as it describes itself."""

    name: str
    address: str  # at which the case's other hosts reach it
    interface: str
    cores: list[int]
    kernel: str
    architecture: str
    boot_id: str  # the same for two names of one machine
    network: str = ""  # its network namespace, in which two pods of one machine differ


@dataclass(frozen=True)
class Allocation:
    """The devices, ports and hosts that a case has been given."""

    device: str
    gpus: list[Gpu]  # node after node
    cores: list[int]
    ports: list[int]  # for HTTP, for the DP handshake and for torch.distributed
    served_name: str
    node_per_rank: bool = False
    shared_compile_cache: str | None = None  # a folder of the host
    hosts: tuple[Host, ...] = ()  # the head first; none where the case runs on this host
    job: str | None = None
    missing_tools: tuple[str, ...] = ()  # the compilers that any of `hosts` lacks
    other_ranks: int = 0  # of the case's other servers, where all share one GPU
    shares_container: bool = False  # a host is a container, in which each node sees all GPUs
    # A pod template's, as written.
    pod_variables: Mapping[str, object] = field(default_factory=dict)

    @property
    def is_simulated(self) -> bool:
        return any(gpu.is_simulated for gpu in self.gpus)

    @property
    def is_one_machine(self) -> bool:
        return len({host.boot_id for host in self.hosts}) <= 1

    @property
    def shares_loopback(self) -> bool:
        return len({(host.boot_id, host.network) for host in self.hosts}) <= 1


@dataclass(frozen=True)
class RayStart:
    """The `ray start` that a node runs from before its command until after it."""

    command: list[str]
    env: dict[str, str]  # besides the node's
    port: int  # of the GCS, on the head


@dataclass(frozen=True)
class NodePlan:
    """The command that one node's supervisor starts, with its environment."""

    needs: NodeNeeds
    command: list[str]  # none on a node that only has Ray's actors
    env: dict[str, str]
    private_folders: dict[str, str]  # variables that each get a fresh folder on the node
    private_files: dict[str, str] = field(default_factory=dict)  # likewise, with this content
    folder: str | None = None  # to run in
    arguments: OfflineNodeFields = field(default_factory=OfflineNodeFields)
    ray: RayStart | None = None


class Readiness(Enum):
    """How a service shows that it has started."""

    HTTP = auto()  # `/v1/models` on its port lists the name of this launch
    OUTPUT = auto()  # a line that it prints says so
    PORT = auto()  # it listens


@dataclass(frozen=True)
class ApiServer:
    """A port at which a service takes requests, and the DP engines that they can reach."""

    node: int  # among the service's own
    port: int
    engines: range


@dataclass(frozen=True)
class Service:
    """One program on one or several nodes, such as `vllm serve` with its headless followers."""

    nodes: list[NodePlan]  # the head first
    port: int  # on the head
    readiness: Readiness
    stop_signal: signal.Signals
    signals_group: bool  # else only each node's top process gets the signal
    api_servers: tuple[ApiServer, ...] = ()  # several with external or hybrid load balancing
    server: Server | None = None  # with roles
    mode: str = "eager"  # with roles; the plan has that of the decoders
    uses_nixl: bool = False
    kv_lease: float | None = None  # seconds for which it keeps blocks that nobody fetches

    @property
    def starts_later(self) -> bool:
        """A router needs its servers, and a restart its fault."""
        return bool(self.server and (self.server.is_router or self.server.is_restarted))


@dataclass(frozen=True)
class Plan:
    """The services of one launch, and what a client has to know about them."""

    services: list[Service]
    mode: str
    served_name: str  # of this launch alone
    model_names: list[str]  # that clients ask for: the model's first, and then any others
    model_folder: str
    api_key: str | None
    can_pin_engine: bool
    can_salt: bool  # whether a request can stay clear of the prefix cache
    checks_drafts: bool
    sends_probes: bool  # to compare outputs under load with the idle server's
    overrides: list[str]  # what differs from the scenario, for people
    stand_ins: list[str]  # what only imitates the scenario, such as a shared GPU
    moved: Mapping[str, str] = field(default_factory=dict)  # the nodes' paths by this host's

    def on_nodes(self, path: str) -> str:
        """Gives the path under which the nodes have a file of this host."""
        return with_paths(path, self.moved)

    @property
    def nodes(self) -> list[NodePlan]:
        """The nodes of all services. A recording numbers them in this order."""
        return [node for service in self.services for node in service.nodes]

    @property
    def servers(self) -> list[Server]:
        """The replicas and the router of a case with roles."""
        return [service.server for service in self.services if service.server]

    @property
    def report_mark(self) -> str:
        return report_mark(self.served_name)


def report_mark(served_name: str) -> str:
    """Gives the prefix by which our own scripts' reports are found in a launch's output."""
    return f"[{served_name}] "
