"""What is left on this host when a supervisor itself is killed: its family and its folder."""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from harness.runtime.supervisor import scratch

_PATIENCE = 10.0


def abandoned_folders(owner: int | None = None) -> list[Path]:
    """Only this user's, since anyone can put a list of pids into /tmp."""
    pattern, found = f"{scratch.PREFIX}{owner or '*'}-*", []
    for folder in (path for parent in scratch.parents() for path in Path(parent).glob(pattern)):
        with suppress(OSError, ValueError):
            is_own = not folder.is_symlink() and folder.stat().st_uid == os.geteuid()
            if is_own and scratch.has_ended((folder / scratch.OWNER).read_text()):
                found.append(folder)
    return sorted(found)


def remove(folder: Path) -> list[int]:
    """Ends the processes that the folder lists, with their descendants, and gives their pids."""
    ended = kill_with_descendants(_listed_in(folder))
    shutil.rmtree(folder, ignore_errors=True)
    return ended


def kill_with_descendants(roots: Iterable[psutil.Process]) -> list[int]:
    """psutil checks each one's start time, so a pid that was reused is safe."""
    found: set[psutil.Process] = set()
    for root in roots:
        with suppress(psutil.Error):
            found |= {root, *root.children(recursive=True)}
    for process in found:
        with suppress(psutil.Error):
            process.kill()
    await_end(pids := sorted(process.pid for process in found))
    return pids


def await_end(pids: list[int]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while any(map(scratch.start_of, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _listed_in(folder: Path) -> list[psutil.Process]:
    alive = []
    with suppress(OSError):
        for row in (folder / scratch.FAMILY).read_text(errors="replace").splitlines():
            pid, _, started = row.partition(" ")
            with suppress(psutil.Error, ValueError):
                process = psutil.Process(int(pid))
                if scratch.start_of(process.pid) == started:
                    alive.append(process)
    return alive
