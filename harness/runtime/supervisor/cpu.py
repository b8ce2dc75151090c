"""How long the family waited for a CPU, and who used its cores meanwhile."""

from __future__ import annotations

import os
import time
from collections import deque
from typing import Any

from . import procfs

_INTERVAL = 1.0
_MOST_KEPT = 3600
_LEAST_KEPT = 0.05  # of an interval, for a process's wait
_OWN_COST = 0.02  # of a core; a large vLLM has thousands of threads
_TICK = 1 / os.sysconf("SC_CLK_TCK")


class CpuWaits:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, dict[str, Any]]] = deque(maxlen=_MOST_KEPT)
        self._waits: dict[int, dict[str, float]] = {}
        self._total = self._next = 0.0
        self._last: tuple[float, int, int] | None = None

    def look(self, family: list[int]) -> None:
        now, cost = time.monotonic(), time.process_time()
        if now < self._next:
            return
        # Compilers come and go between two looks, and then count among their parents' children.
        stats = filter(None, map(procfs.stat, [os.getpid(), *family]))
        own = sum(stat.ticks + stat.childrens_ticks for stat in stats)
        busy, waited = procfs.busy_ticks(os.sched_getaffinity(0)), self._longest_waits(family)
        if self._last:
            then, own_before, busy_before = self._last
            sample = {
                "seconds": round(now - then, 3),
                "own": round((own - own_before) * _TICK, 2),
                "busy": round((busy - busy_before) * _TICK, 2),
                "waited": {p: round(s, 3) for p, s in waited if s >= _LEAST_KEPT * (now - then)},
            }
            self._samples.append((now, sample))
            self._total += max((seconds for _, seconds in waited), default=0)
        self._last = (now, own, busy)
        self._next = now + max(_INTERVAL, (time.process_time() - cost) / _OWN_COST)

    def report(self) -> dict[str, Any]:
        """A sample's `age` is that of its end, since the harness has another clock."""
        now, is_told = time.monotonic(), bool(procfs.cpu_waits(os.getpid()))
        return {
            "cores": len(os.sched_getaffinity(0)),
            "seconds": round(self._total, 3) if is_told else None,
            "samples": [{"age": round(now - end, 3), **sample} for end, sample in self._samples],
        }

    def _longest_waits(self, family: list[int]) -> list[tuple[int, float]]:
        """Of one thread in each process: the short waits of a hundred idle ones mean nothing."""
        before, self._waits = self._waits, {pid: procfs.cpu_waits(pid) for pid in family}
        return [
            (pid, max(wait - before.get(pid, {}).get(name, 0) for name, wait in threads.items()))
            for pid, threads in self._waits.items()
            if threads
        ]
