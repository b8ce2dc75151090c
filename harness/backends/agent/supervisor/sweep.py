"""Ends what this user's killed supervisors have left on a job's node.

Slurm does that itself only where it tracks a job by its cgroup.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import signal

from . import procfs, scratch


def main() -> None:
    for parent in scratch.parents():
        for folder in glob.glob(os.path.join(glob.escape(parent), f"{scratch.PREFIX}*-*")):
            with contextlib.suppress(OSError):
                is_own = not os.path.islink(folder) and os.stat(folder).st_uid == os.geteuid()
                if is_own and scratch.has_ended(procfs.read(f"{folder}/{scratch.OWNER}")):
                    _sweep(folder)


def _sweep(folder: str) -> None:
    for row in procfs.read(f"{folder}/{scratch.FAMILY}").splitlines():
        pid, _, started = row.partition(" ")
        with contextlib.suppress(OSError, ValueError):
            if scratch.start_of(int(pid)) == started:
                # The group that it leads has the children that were not noted yet.
                kill = os.killpg if os.getpgid(int(pid)) == int(pid) else os.kill
                kill(int(pid), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
