"""Nodes as process trees on this machine."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import AsyncIterator

import psutil

from harness.errors import MachineError
from harness.runtime.base import SUPERVISOR_FOLDER, Channel, NodeNeeds, supervisor_command

# These describe the harness's own Python, not the target's.
_NOT_INHERITED = ("PYTHON", "PYTEST_", "VIRTUAL_ENV", "VLLM_HARNESS_")


class LocalRuntime:
    name = "local"

    async def start(self, needs: NodeNeeds) -> Channel:
        process = await asyncio.create_subprocess_exec(
            *supervisor_command(needs.python, str(SUPERVISOR_FOLDER.parent)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=_environment(),
            # Out of reach of Ctrl-C, which is the harness's to handle.
            start_new_session=True,
        )
        return _LocalChannel(process)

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
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._descendants: dict[int, psutil.Process] = {}

    def send(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def end_input(self) -> None:
        self._stdin.close()

    async def output(self) -> AsyncIterator[bytes]:
        while data := await self._stdout.read(1 << 16):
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
        # psutil checks each one's start time, so a pid that was reused is safe.
        for known in self._descendants.values():
            with contextlib.suppress(psutil.Error):
                for process in (*known.children(recursive=True), known):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        await self._stdout.read()
        errors = await self._stderr.read()
        await self._process.wait()
        return errors.decode(errors="replace")
