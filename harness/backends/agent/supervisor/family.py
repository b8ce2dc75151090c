"""Every descendant of the supervisor, from its birth to its exit code and what killed it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import time
from dataclasses import dataclass
from typing import Any

from . import procfs

_LONGEST_DEATH = 30.0  # a process takes seconds to give back much memory
_COUNT = re.compile(r"^oom_kill (\d+)", re.MULTILINE)

_PR_SET_CHILD_SUBREAPER = 36
_TITLE_LENGTH = 200
_ORDERLY_CODES = (0, -signal.SIGTERM, None)


class OomKills:
    """Tells from the kernel's counter whether a SIGKILL came from the OOM killer."""

    def __init__(self, counter: str | None = None) -> None:
        self._counter = counter or _narrowest_counter()
        self._count = self._read()
        self._unclaimed: list[float] = []

    def look(self) -> None:
        count, now = self._read(), time.monotonic()
        self._unclaimed += [now] * (count - self._count)
        self._unclaimed = [seen for seen in self._unclaimed if now < seen + _LONGEST_DEATH]
        self._count = count

    def claim(self) -> bool:
        """Returns whether a recent OOM kill explains a death by SIGKILL. Each explains only one."""
        self.look()
        return bool(self._unclaimed and self._unclaimed.pop(0))

    def _read(self) -> int:
        found = _COUNT.search(procfs.read(self._counter))
        return int(found[1]) if found else 0


def _narrowest_counter() -> str:
    """A container has its own cgroup at the mount's root, whatever path /proc gives."""
    files = []
    for row in procfs.read("/proc/self/cgroup").splitlines():
        _, controllers, path = row.split(":", 2)
        if "memory" in controllers.split(","):
            files += [f"/sys/fs/cgroup/memory{own}/memory.oom_control" for own in (path, "")]
        elif not controllers:
            files += [f"/sys/fs/cgroup{own}/memory.events" for own in (path, "")]
    counters = (os.path.normpath(file) for file in files if _COUNT.search(procfs.read(file)))
    return next(counters, "/proc/vmstat")


@dataclass
class _Member:
    """What is known about one descendant."""

    ppid: int
    started: int
    pidfd: int | None
    title: str | None = None
    wait_status: int | None = None
    is_frozen: bool = False


def become_subreaper() -> None:
    """Adopts orphans, so that not even a daemon can leave the process tree."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


class Family:
    """Tracks every descendant of the supervisor, from its start to its exit code.

    vLLM before 0.23 kills its workers without a word, so their exit codes are the only evidence. A
    grandchild's code is read while it exits or is a zombie, or afterwards from its pidfd.
    """

    def __init__(self) -> None:
        self._members: dict[int, _Member] = {}
        self._seen = procfs.pids()
        self._oom_kills = OomKills()
        self.has_children = False

    @property
    def pids(self) -> list[int]:
        return list(self._members)

    @property
    def pidfds(self) -> list[int]:
        return [member.pidfd for member in self._members.values() if member.pidfd is not None]

    def has_seen(self, pid: int) -> bool:
        return pid in self._seen

    def disown(self, tools: list[int]) -> None:
        """Ignores children that are no part of vLLM, and were started since the last look."""
        self._seen.update(tools)

    def births(self) -> list[dict[str, Any]]:
        """A message for each new descendant, and for each one whose title has changed."""
        present = procfs.pids()
        stats = {pid: procfs.stat(pid) for pid in present - self._seen}
        newcomers = {pid: stat for pid, stat in stats.items() if stat}
        self._seen = present
        while True:
            parents = {os.getpid(), *self._members}
            born = [pid for pid, stat in newcomers.items() if stat.ppid in parents]
            if not born:
                break
            for pid in sorted(born, key=lambda pid: (newcomers[pid].started, pid)):
                stat = newcomers.pop(pid)
                self._members[pid] = _Member(stat.ppid, stat.started, procfs.open_pidfd(pid))
        # A newcomer whose parent has just gone may be ours by the next look.
        known = {pid for pid in present if stats.get(pid, True)}
        self._seen -= {pid for pid, stat in newcomers.items() if stat.ppid not in known | {0}}

        messages = []
        for pid, member in self._members.items():
            title = _shortened(procfs.title(pid))
            if member.title is None or (title and title != member.title):
                member.title = title
                messages.append(
                    {"kind": "process", "pid": pid, "ppid": member.ppid, "title": title}
                )
        return messages

    def deaths(self) -> list[dict[str, Any]]:
        """A message for each exit, and for each process that a signal froze or thawed."""
        self._reap()
        self._oom_kills.look()
        messages: list[dict[str, Any]] = []
        for pid, member in list(self._members.items()):
            stat = procfs.stat(pid)
            if stat and stat.started == member.started:
                if stat.wait_status is not None:
                    member.wait_status = stat.wait_status
                if not stat.is_dead:
                    if member.is_frozen != (stat.state == "T"):
                        member.is_frozen = not member.is_frozen
                        messages.append(
                            {"kind": "frozen", "pid": pid, "is_frozen": member.is_frozen}
                        )
                    continue
            status = member.wait_status
            if member.pidfd is not None:
                final = procfs.status_after_reaping(member.pidfd)
                status = status if final is None else final
                os.close(member.pidfd)
            del self._members[pid]
            code = None if status is None else procfs.exit_code(status)
            is_oom = code == -signal.SIGKILL and self._oom_kills.claim()
            cause = {"oom": True} if is_oom else {}
            messages.append({"kind": "exit", "pid": pid, "code": code, **cause})
        # Their order is unknown, and a violent death is more likely to have caused the others.
        return sorted(messages, key=lambda message: message.get("code", 1) in _ORDERLY_CODES)

    def send_signal(self, pid: int, number: int, to_group: bool = False) -> None:
        member, stat = self._members.get(pid), procfs.stat(pid)
        if member and stat and stat.started == member.started:
            with contextlib.suppress(OSError):
                (os.killpg if to_group else os.kill)(pid, number)

    def kill(self) -> None:
        self.signal_all(signal.SIGKILL)

    def signal_all(self, last: int) -> None:
        # Stopped first, so that none of them reports the death of another as an error.
        for number in (signal.SIGSTOP, last):
            for pid in self.pids:
                self.send_signal(pid, number)

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self.has_children = False
                return
            self.has_children = True
            if pid == 0:
                return
            if pid in self._members:
                self._members[pid].wait_status = status


def _shortened(title: str) -> str:
    """Cuts a title between words, since half a secret could not be masked."""
    return title if len(title) <= _TITLE_LENGTH else title[:_TITLE_LENGTH].rpartition(" ")[0]
