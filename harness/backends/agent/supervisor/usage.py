"""The memory, open files and threads of each process, from counters that the kernel keeps anyway.

smaps would say more, but walks every page table, and holds a process's allocations up meanwhile.
"""

from __future__ import annotations

import os
import re

from . import procfs

_COUNTER = re.compile(r"^(RssAnon|RssShmem|VmSwap|VmData|Threads):\s+(\d+)", re.MULTILINE)
_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) .w.s ", re.MULTILINE)


class UsageMeter:
    """Reads what processes hold. Pages of files, such as mapped weights, never count."""

    def __init__(self) -> None:
        self._shared: dict[int, tuple[int, int]] = {}  # by pid: bytes resident, and mapped

    def read(self, pids: list[int]) -> list[dict[str, int]]:
        self._shared = {pid: self._shared[pid] for pid in pids if pid in self._shared}
        return [usage for usage in map(self._read, pids) if usage]

    def _read(self, pid: int) -> dict[str, int]:
        counts = {name: int(n) for name, n in _COUNTER.findall(procfs.read(f"/proc/{pid}/status"))}
        if "RssAnon" not in counts:  # it is exiting, or the kernel is a sandbox's
            return {}
        shared = counts.get("RssShmem", 0) << 10
        usage = {
            "pid": pid,
            "memory": (counts["RssAnon"] + counts.get("VmSwap", 0) << 10) + shared,
            "mapped": (counts["VmData"] << 10) + self._mapped_shared(pid, shared),
            "threads": counts["Threads"],
        }
        try:
            return {**usage, "files": len(os.listdir(f"/proc/{pid}/fd"))}
        except OSError:  # another user's
            return usage

    def _mapped_shared(self, pid: int, resident: int) -> int:
        """No counter has these bytes, so the list of mappings is read when their use changes."""
        if resident != self._shared.setdefault(pid, (0, 0))[0]:
            ranges = _SHARED_MAPPING.findall(procfs.read(f"/proc/{pid}/maps"))
            mapped = sum(int(end, 16) - int(start, 16) for start, end in ranges)
            self._shared[pid] = (resident, max(mapped, resident))
        return self._shared[pid][1]
