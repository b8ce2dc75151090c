"""Nodes as process trees on this machine, and what is left if a supervisor is killed."""

import asyncio
import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from harness.backends.agent.supervisor import scratch
from harness.backends.base import SUPERVISOR_FOLDER, Channel, supervisor_command
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds

_PATIENCE = 10.0


# These describe the harness's own Python, not the target's.
_NOT_INHERITED = ("PYTHON", "PYTEST_", "VIRTUAL_ENV", "VLLM_HARNESS_")
_NODE_ID = "HARNESS_NODE_ID"
_BUFFER = 1 << 20
_IN_PRIVATE_SHM = (sys.executable, "-I", "-S", str(SUPERVISOR_FOLDER.with_name("private_shm.py")))


def abandoned_folders(owner: int | None = None) -> list[Path]:
    """Lists dead supervisors' folders: only this user's, since anyone can write to /tmp."""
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
    """Kills process trees and returns their pids. psutil sees through a reused pid."""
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


@cache
def has_private_shm() -> bool:
    """Returns whether a node can have its own /dev/shm, which takes root or user namespaces."""
    trial = subprocess.run([*_IN_PRIVATE_SHM, sys.executable, "-V"], capture_output=True)
    return trial.returncode == 0


class LocalRuntime:
    """Runs each node as a process tree on this host, without a container."""

    name = "local"

    def __init__(self, shares_shm: bool = False) -> None:
        self._shares_shm = shares_shm

    async def start(self, needs: NodeNeeds) -> Channel:
        node_id = secrets.token_hex(8)
        process = await asyncio.create_subprocess_exec(
            *self._supervisor(needs),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            limit=_BUFFER,
            env=self._environment() | {_NODE_ID: node_id},
            # Out of reach of Ctrl-C, which is the harness's to handle.
            start_new_session=True,
        )
        if needs.cores:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(process.pid, needs.cores)
        return _LocalChannel(process, node_id)

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        try:
            done = subprocess.run(
                self._placed(needs, [needs.python, "-c", script]),
                env=self._environment(),
                cwd="/",
                capture_output=True,
                text=True,
                errors="replace",
                timeout=120,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MachineError(f"{self._failure(needs)}: {error}") from error
        if done.returncode != 0:
            raise MachineError(f"{self._failure(needs)}: {done.stderr.strip()[-500:]}")
        return done.stdout

    def _supervisor(self, needs: NodeNeeds) -> list[str]:
        prefix = _IN_PRIVATE_SHM if not self._shares_shm and has_private_shm() else ()
        return [*prefix, *supervisor_command(needs.python, str(SUPERVISOR_FOLDER.parent))]

    def _placed(self, needs: NodeNeeds, command: list[str]) -> list[str]:
        """Returns what runs a command where a node would run."""
        return command

    def _environment(self) -> dict[str, str]:
        return {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}

    def _failure(self, needs: NodeNeeds) -> str:
        return f"{needs.python} does not run"


class _LocalChannel:
    """The pipes of a supervisor that is a child of this process."""

    def __init__(self, process: asyncio.subprocess.Process, node_id: str) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._node_id = process, node_id
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._descendants: dict[int, psutil.Process] = {}
        self._supervisors = {process.pid}  # under Apptainer, it is a child of that process

    def send(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def end_input(self) -> None:
        self._stdin.close()

    async def output(self) -> AsyncIterator[bytes]:
        while data := await self._stdout.read(_BUFFER):
            yield data

    def saw_process(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._descendants[pid] = psutil.Process(pid)
            if len(self._descendants) == 1:
                self._supervisors.add(self._descendants[pid].ppid())

    async def destroy(self) -> str:
        self.end_input()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._process.wait()
        if self._process.returncode is None:
            self._process.kill()
            await_end([self._process.pid])
        if self._process.returncode != 0:
            self._kill_orphans()
        await self._stdout.read()
        errors = await self._stderr.read()
        await self._process.wait()
        return errors.decode(errors="replace")

    def _kill_orphans(self) -> None:
        """The supervisor died. What it had not yet reported has inherited its node's id.

        The id alone would not do, since a process title overwrites the environment.
        """
        found = list(self._descendants.values())
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_NODE_ID) == self._node_id:
                    found.append(process)
        kill_with_descendants(found)
        for folder in (one for pid in self._supervisors for one in abandoned_folders(pid)):
            remove(folder)
