"""The parallel sizes of a run that nobody described, as far as its log proves them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.dialect.prefixes import Role
from harness.logs.roster import Process
from harness.topology import Topology


@dataclass(frozen=True)
class Layout:
    """None stands for a size that the log does not decide."""

    tp: int | None
    pp: int | None
    dp: int | None
    has_dp: bool
    has_separate_worlds: bool  # the engines of a dense model each number their ranks from 0
    announced_world: int | None

    @property
    def ranks_per_engine(self) -> int | None:
        if self.tp and self.pp:
            return self.tp * self.pp
        return None if self.has_dp else self.announced_world

    @property
    def world_size(self) -> int | None:
        engines = self.dp if self.has_dp else 1
        if engines and self.ranks_per_engine:
            return engines * self.ranks_per_engine
        return None if self.has_separate_worlds else self.announced_world

    @property
    def topology(self) -> Topology | None:
        """Good for naming positions, for which it does not matter how many engines there are."""
        if not (self.tp and self.pp):
            return None
        return Topology(self.dp or (2 if self.has_dp else 1), self.tp, self.pp)


def infer_layout(declared: Mapping[str, int], processes: Sequence[Process]) -> Layout:
    tp, pp, dp = (declared.get(key) for key in ("tensor", "pipeline", "data"))
    names = [process.name for process in processes if process.name]
    for name in names:
        if name.role is not Role.WORKER or (name.tp, name.pp, name.dp) == (None, None, None):
            continue
        # A worker's name has a part for each size above one.
        tp = tp or (1 if name.tp is None else None)
        pp = pp or (1 if name.pp is None else None)
        if not tp and name.dp and name.ep and name.ep > (name.tp or 0):
            tp = (name.ep - (name.tp or 0)) // name.dp or None
    # Only an engine without workers joins the world itself.
    announcers = [p for p in processes if p.announced]
    are_engines = all(p.role is Role.ENGINE and not p.is_shared for p in announcers)
    if announcers and are_engines and not any(name.role is Role.WORKER for name in names):
        tp, pp = tp or 1, pp or 1

    engines = max((name.dp + 1 for name in names if name.dp is not None), default=1)
    has_dp = max(dp or 1, engines) > 1
    world = max((p.announced[1] for p in announcers if p.announced), default=None)
    per_engine = tp * pp if tp and pp else None
    if world and per_engine and world > per_engine:
        dp, has_dp = world // per_engine, True
    is_dense = has_dp and world is not None and world == per_engine
    return Layout(tp, pp, dp if (dp or 0) >= engines else None, has_dp, is_dense, world)
