"""Exclusive leases on GPUs or cores and on ports, for every harness on the host. First come,
first served, so that a large case is never overtaken by small ones for ever."""

import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from harness.errors import MachineError
from harness.gpu_memory import is_busy, leaked_gpu_memory
from harness.schedule.ports import free_block
from harness.schedule.registry import Claim, Registry
from harness.text import counted, progress


class Memory(NamedTuple):
    used: int
    total: int
    label: str


Usage = Mapping[str, Memory]  # by UUID

_POLL = 0.03
_GRACE = 2.0  # for a dead holder's supervisors to kill what has not yet taken memory
_PATIENCE = 60.0  # with memory that no lease accounts for
_ASLEEP = 10.0  # a waiter that was suspended keeps nobody else waiting
_USAGE_AGE = 1.0


class Lease:
    """Entering waits for it."""

    def __init__(
        self, folder: Path, claim: Claim, read_usage: Callable[[], Usage], host_memory: int
    ) -> None:
        self.claim = claim
        self._registry, self._read_usage, self._memory = Registry(folder), read_usage, host_memory
        self._usage: Usage = {}
        self._usage_read: tuple[float, frozenset[str]] = (0.0, frozenset())
        self._blocked_since: float | None = None

    def __enter__(self) -> Self:
        self.claim.since, is_told = time.time(), False
        try:
            while True:
                with self._registry.locked():
                    obstacle = self._try()
                    self._registry.publish(self.claim)
                if obstacle is None:
                    return self
                if not is_told and time.time() > self.claim.since + 1:
                    progress(f"{self.claim.who} waits: {obstacle}")
                    is_told = True
                time.sleep(_POLL)
        except BaseException:
            self._registry.withdraw(None)
            raise

    def __exit__(self, *_: object) -> None:
        self.claim.free_from = time.time()
        with self._registry.locked():
            self._registry.withdraw(self.claim if self.claim.baseline else None)

    @property
    def had_neighbours(self) -> bool:
        with self._registry.locked():
            return (self._registry.own() or self.claim).had_neighbours

    def _try(self) -> str | None:
        """Takes the lease, or says what stands in its way."""
        claim, now = self.claim, time.time()
        claim.seen = now
        others = self._registry.others(_GRACE)
        self._refresh_usage(now, frozenset(n for n, c in others.items() if c.free_from or c.held))
        holders = {n: c for n, c in others.items() if c.held and not self._has_gone(n, c, now)}
        leased = {name for holder in holders.values() for name in holder.held}
        busy = [
            name
            for name, (used, total, _) in self._usage.items()
            if name not in leased and is_busy(used, total)
        ]
        claim.is_blocked = len(claim.choices) - len(busy) < claim.count
        self._blocked_since = (self._blocked_since or now) if claim.is_blocked else None
        if self._blocked_since:
            held = ", ".join(
                f"{m.used >> 20} MiB of {m.label}" for m in map(self._usage.__getitem__, busy)
            )
            obstacle = f"needs {counted(claim.count, 'idle GPU')}, but other processes hold {held}"
            if now > self._blocked_since + _PATIENCE:
                raise MachineError(obstacle)
            return obstacle

        ahead = sorted(
            (c for c in others.values() if not (c.held or c.is_blocked) and c.since < claim.since),
            key=lambda waiter: waiter.since,
        )
        ahead = [waiter for waiter in ahead if now < waiter.seen + _ASLEEP]
        taken = leased | set(busy)
        for waiter in ahead:
            taken |= set(_first_free(waiter, taken))
        chosen, rivals = _first_free(claim, taken), [*holders.values(), *ahead]
        is_alone = any(c.is_alone for c in (claim, *rivals))
        is_full = claim.memory and sum(c.memory for c in (claim, *rivals)) > self._memory
        if len(chosen) < claim.count or (rivals and (is_alone or is_full)):
            return f"its turn comes after {_names(rivals)}"
        self._grant(chosen, holders)
        return None

    def _grant(self, chosen: list[str], holders: dict[str, Claim]) -> None:
        claim = self.claim
        claim.port = free_block({holder.port for holder in holders.values()})
        claim.held = chosen
        claim.baseline = {name: self._usage[name].used for name in chosen if name in self._usage}
        for name, holder in holders.items():
            if holder.free_from is None:
                claim.had_neighbours = holder.had_neighbours = True
                self._registry.amend(name, holder)

    def _has_gone(self, name: str, holder: Claim, now: float) -> bool:
        """It has let go, and its GPUs have their memory back, as far as we can see them."""
        if holder.free_from is None or now < holder.free_from:
            return False
        seen = {gpu: used for gpu, used in holder.baseline.items() if gpu in self._usage}
        is_back = not leaked_gpu_memory(seen, {gpu: self._usage[gpu].used for gpu in seen})
        is_old = now > holder.free_from + _PATIENCE
        if is_old or (is_back and seen == holder.baseline):
            self._registry.remove(name)
        return is_old or is_back

    def _refresh_usage(self, now: float, claims: frozenset[str]) -> None:
        """NVML is slow, and everyone waits while we ask."""
        read_at, then = self._usage_read
        if claims != then or now > read_at + _USAGE_AGE:
            self._usage, self._usage_read = self._read_usage(), (now, claims)


def _first_free(claim: Claim, taken: set[str]) -> list[str]:
    return [name for name in claim.choices if name not in taken][: claim.count]


def _names(claims: Iterable[Claim]) -> str:
    names = list(dict.fromkeys(claim.who for claim in claims))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
