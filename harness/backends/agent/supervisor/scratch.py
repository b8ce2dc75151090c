"""Temporary folders that name their owner and its descendants, for `clean` after a SIGKILL."""

from __future__ import annotations

import contextlib
import os
import tempfile

from . import procfs

PREFIX = "vllm-harness-"
OWNER = ".owner"
FAMILY = ".family"  # a line for each process: its pid and its start
# In a command, a fresh folder with the shortest path. Ray's sockets lie 64 bytes further down.
SHORT_FOLDER = "<short>"
_LONGEST_PARENT = 40  # vLLM puts sockets there, and their paths end at 107 bytes


def parents() -> list[str]:
    """Where such folders can be. New ones go into the first."""
    temp = tempfile.gettempdir()
    return list(dict.fromkeys([temp if len(temp) <= _LONGEST_PARENT else "/tmp", "/tmp"]))


def create(is_short: bool = False) -> str:
    parent = parents()[-1 if is_short else 0]
    folder = tempfile.mkdtemp(prefix=f"{PREFIX}{os.getpid()}-", dir=parent)
    with open(os.path.join(folder, OWNER), "w") as file:
        file.write(own_identity())
    return folder


def note_descendant(folder: str, pid: int) -> None:
    started = start_of(pid)
    with contextlib.suppress(OSError), open(os.path.join(folder, FAMILY), "a") as file:
        file.write(f"{pid} {started}\n")


def own_identity() -> str:
    return f"{_pid_space()} {os.getpid()} {start_of(os.getpid())}"


def has_ended(identity: str) -> bool | None:
    """Returns whether a process is gone, or None if it is of another boot or container."""
    words = identity.split()
    if len(words) != 3 or words[0] != _pid_space() or not words[1].isdecimal():
        return None
    return start_of(int(words[1])) != words[2]


def start_of(pid: int) -> str | None:
    """Returns a live process's start time, which tells it from a later one with its pid."""
    stat = procfs.stat(pid)
    return str(stat.started) if stat and not stat.is_dead else None


def _pid_space() -> str:
    boot = procfs.read("/proc/sys/kernel/random/boot_id").strip()
    return f"{boot}/{os.readlink('/proc/self/ns/pid')}"
