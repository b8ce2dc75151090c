"""Nodes as process trees on this machine."""

import asyncio
import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator
from functools import cache
from pathlib import Path

import psutil

from harness.errors import MachineError
from harness.runtime import orphans
from harness.runtime.base import SUPERVISOR_FOLDER, Channel, NodeNeeds, supervisor_command

# These describe the harness's own Python, not the target's.
_NOT_INHERITED = ("PYTHON", "PYTEST_", "VIRTUAL_ENV", "VLLM_HARNESS_")
_NODE_ID = "HARNESS_NODE_ID"
_BUFFER = 1 << 20
_IN_PRIVATE_SHM = (sys.executable, "-I", "-S", str(Path(__file__).with_name("private_shm.py")))


@cache
def has_private_shm() -> bool:
    """It takes root, or a system that lets users have namespaces."""
    trial = subprocess.run([*_IN_PRIVATE_SHM, sys.executable, "-V"], capture_output=True)
    return trial.returncode == 0


class LocalRuntime:
    name = "local"

    def __init__(self, shares_shm: bool = False) -> None:
        self._shares_shm = shares_shm

    async def start(self, needs: NodeNeeds) -> Channel:
        node_id = secrets.token_hex(8)
        process = await asyncio.create_subprocess_exec(
            *(_IN_PRIVATE_SHM if not self._shares_shm and has_private_shm() else ()),
            *supervisor_command(needs.python, str(SUPERVISOR_FOLDER.parent)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            limit=_BUFFER,
            env=_environment() | {_NODE_ID: node_id},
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
                [needs.python, "-c", script],
                env=_environment(),
                cwd="/",
                capture_output=True,
                text=True,
                errors="replace",
                timeout=120,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MachineError(f"{needs.python} does not run: {error}") from error
        if done.returncode != 0:
            raise MachineError(f"{needs.python} does not run: {done.stderr.strip()[-500:]}")
        return done.stdout


def _environment() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}


class _LocalChannel:
    def __init__(self, process: asyncio.subprocess.Process, node_id: str) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._node_id = process, node_id
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._descendants: dict[int, psutil.Process] = {}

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

    async def destroy(self) -> str:
        self.end_input()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), 1)
        if self._process.returncode is None:
            self._process.kill()
            orphans.await_end([self._process.pid])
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
        orphans.kill_with_descendants(found)
        for folder in orphans.abandoned_folders(self._process.pid):
            orphans.remove(folder)
