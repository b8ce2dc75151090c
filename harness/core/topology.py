"""Parallel sizes, and the numbering of ranks that follows from them."""

from dataclasses import dataclass

PREFILL, DECODE, ROUTER = "prefill", "decode", "router"


@dataclass(frozen=True)
class Topology:
    """The data-, tensor- and pipeline-parallel sizes, and whether experts are parallel."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: bool = False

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

    def __str__(self) -> str:
        return f"dp={self.dp} tp={self.tp} pp={self.pp} ep={'on' if self.ep else 'off'}"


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
