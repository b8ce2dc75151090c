"""Running the user's own client. It runs on the host, without a shell, in the scenario's folder."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from harness.backends.local import LocalRuntime
from harness.backends.task import Task
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.core.recording.secrets import Masker
from harness.core.recording.writer import append
from harness.core.text import shorten
from harness.scenario.cases import Case
from harness.scenario.load import Load

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_LONGEST_LINE = 1 << 20


def require_programs(case: Case) -> None:
    """Checks that the load's commands exist, before any GPU is taken."""
    for load in case.scenario.load:
        if load.command and not _program(load, case.file.parent):
            raise MachineError(f"the load's command needs '{load.command[0]}', which is not here")


def filled_in(words: list[str], values: Mapping[str, str]) -> list[str]:
    """Replaces each `{name}` that has a value, and leaves other braces alone."""
    return [_PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word) for word in words]


class ClientCommand:
    """One run of a load's `command`, with its output masked and kept."""

    def __init__(self, load: Load, folder: Path, values: Mapping[str, str]) -> None:
        self.last_line = ""
        self._load, self._folder = load, folder
        self._words = filled_in(load.command, values)
        self._unfinished = b""

    async def run(self, env: Mapping[str, str], log: Path, masker: Masker) -> int | None:
        """Gives the exit code, or None after a timeout. All that the command started is ended."""
        words = [_program(self._load, self._folder) or self._words[0], *self._words[1:]]
        on_output = partial(self._on_output, log, masker)
        task = Task(LocalRuntime(shares_shm=True), NodeNeeds("the load", sys.executable), on_output)
        try:
            async with asyncio.timeout(self._load.timeout):
                unbuffered = {**os.environ, "PYTHONUNBUFFERED": "1", **env}
                return await task.run(words, unbuffered, self._folder)
        except TimeoutError:
            return None
        finally:
            await task.close()
            self._keep(masker.bytes(self._unfinished), log)

    def _on_output(self, log: Path, masker: Masker, data: bytes) -> None:
        """Only whole lines are masked, since a secret can lie across two reads."""
        rest = self._unfinished + data
        cut = rest.rfind(b"\n") + 1 or (len(rest) if len(rest) > _LONGEST_LINE else 0)
        self._unfinished = rest[cut:]
        self._keep(masker.bytes(rest[:cut]), log)

    def _keep(self, output: bytes, log: Path) -> None:
        append(log, output)
        if lines := output.decode(errors="replace").strip().splitlines():
            self.last_line = shorten(lines[-1], 300)


def _program(load: Load, folder: Path) -> str | None:
    name = load.command[0]
    found = shutil.which(str(folder / name) if "/" in name else name)
    return found and os.path.abspath(found)
