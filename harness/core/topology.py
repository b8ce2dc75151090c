"""Parallel sizes, and the numbering of ranks that follows from them."""

from dataclasses import dataclass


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
