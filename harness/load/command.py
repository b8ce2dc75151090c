"""Running the user's own client. It runs on the host, without a shell, in the scenario's folder."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from harness.errors import MachineError
from harness.record.secrets import Masker
from harness.scenario.cases import Case
from harness.scenario.load import Load
from harness.text import shorten

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_LAST_WORDS = 2.0  # seconds for the output of a command that has exited
_LONGEST_LINE = 1 << 20


def require_programs(case: Case) -> None:
    """Before any GPU is taken."""
    for load in case.scenario.load:
        if load.command and not _program(load, case.file.parent):
            raise MachineError(f"the load's command needs '{load.command[0]}', which is not here")


def filled_in(words: list[str], values: Mapping[str, str]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word) for word in words]


class Command:
    def __init__(self, load: Load, folder: Path, values: Mapping[str, str]) -> None:
        self.last_line = ""
        self._load, self._folder = load, folder
        self._words = filled_in(load.command, values)

    async def run(self, env: Mapping[str, str], log: Path, masker: Masker) -> int | None:
        """Its exit code, or None if its time ran out. Its whole process group is ended."""
        process = subprocess.Popen(  # noqa: ASYNC220 - asyncio's waits for orphans' pipes
            [_program(self._load, self._folder) or self._words[0], *self._words[1:]],
            cwd=self._folder,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        copying = asyncio.create_task(self._copy_output(process, log, masker))
        has_exited = False
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._load.timeout):
                    while not _has_exited(process.pid):  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
                    has_exited = True
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            code = process.wait()
            with suppress(TimeoutError):
                await asyncio.wait_for(copying, _LAST_WORDS)
        return code if has_exited else None

    async def _copy_output(
        self, process: subprocess.Popen[bytes], log: Path, masker: Masker
    ) -> None:
        reader = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), process.stdout
        )
        rest = b""
        try:
            while data := await reader.read(1 << 16):
                # Only whole lines are masked, since a secret can lie across two reads.
                rest += data
                cut = rest.rfind(b"\n") + 1 or (len(rest) if len(rest) > _LONGEST_LINE else 0)
                self._keep(masker.bytes(rest[:cut]), log)
                rest = rest[cut:]
        finally:
            pipe.close()
            self._keep(masker.bytes(rest), log)

    def _keep(self, output: bytes, log: Path) -> None:
        with log.open("ab") as stream:
            stream.write(output)
        if lines := output.decode(errors="replace").strip().splitlines():
            self.last_line = shorten(lines[-1], 300)


def _has_exited(pid: int) -> bool:
    """Left unreaped, it keeps its pid, so its group cannot become another's."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _program(load: Load, folder: Path) -> str | None:
    name = load.command[0]
    found = shutil.which(str(folder / name) if "/" in name else name)
    return found and os.path.abspath(found)
