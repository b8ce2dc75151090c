"""Parallel sizes, and the numbering of ranks that follows from them."""

from dataclasses import dataclass

PREFILL, DECODE, ROUTER = "prefill", "decode", "router"


@dataclass(frozen=True)
class Topology:
    """The parallel sizes, and whether experts are parallel."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: bool = False
    dcp: int = 1  # it adds no ranks: this many of each TP group shard the KV cache

    @property
    def ranks_per_engine(self) -> int:
        return self.tp * self.pp

    @property
    def world_size(self) -> int:
        return self.dp * self.ranks_per_engine

    def position(self, rank: int) -> str:
        """Describes a rank, as in "DP1 TP0". Only the sizes above one are named."""
        engine, within = divmod(rank, self.ranks_per_engine)
        stage, shard = divmod(within, self.tp)
        parts = (("DP", engine, self.dp), ("PP", stage, self.pp), ("TP", shard, self.tp))
        return " ".join(f"{name}{index}" for name, index, size in parts if size > 1)

    def dcp_for(self, tp: int) -> int:
        """Gives the DCP size for another TP size, such that the same KV heads allow it."""
        groups = max(1, self.tp // self.dcp)
        return tp // groups if self.dcp > 1 and tp % groups == 0 else 1

    def __str__(self) -> str:
        dcp = f" dcp={self.dcp}" if self.dcp > 1 else ""
        return f"dp={self.dp} tp={self.tp} pp={self.pp}{dcp} ep={'on' if self.ep else 'off'}"


@dataclass(frozen=True)
class Server:
    """One of a launch's several programs: a replica of a role, or the router."""

    role: str
    replica: int
    nodes: range  # its places among all nodes of the launch
    topology: Topology
    is_restarted: bool = False  # it takes the place of one that a fault has ended

    @property
    def name(self) -> str:
        """Such as decode1, with which the names of its logs begin."""
        name = self.role if self.is_router else f"{self.role}{self.replica}"
        return f"{name}-restarted" if self.is_restarted else name

    @property
    def is_decoder(self) -> bool:
        return self.role == DECODE

    @property
    def is_router(self) -> bool:
        return self.role == ROUTER
