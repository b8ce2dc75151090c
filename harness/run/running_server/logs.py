"""Following a running server's logs into the recording, from the start of the run to its end.

A log that is read from outside does not say how far it has come. So the run makes a request with
a mark of its own before and after the load, and looks for that in vLLM's access log.
"""

import asyncio
import io
import os
import secrets
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from harness.analysis.log_files.growing import GrowingSource
from harness.analysis.log_files.lines import LogSet
from harness.analysis.log_files.source import LONGEST_PIECE, Source
from harness.analysis.logs.rules import RuleBook
from harness.backends.local import LocalRuntime
from harness.backends.task import Task
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.core.recording.format import FollowedLogFields
from harness.core.recording.secrets import without_tokens
from harness.core.text import shorten
from harness.core.waiting import Wait
from harness.run.load.sender import cancel
from harness.scenario.settings import Settings

_POLL = 0.1
_BETWEEN_MARKS = 0.5
_FOR_A_MARK = 10.0  # seconds; then the log is taken to have no access log
_FOR_A_BACKLOG = 120.0  # of old lines that keep coming
_QUIET = 1.0
_QUIET_AFTER_FAILURE = 3.0  # vLLM names a dead rank a moment after its requests have failed

Mark = Callable[[str], Awaitable[None]]


def names_of_logs(settings: Settings) -> list[str]:
    commands = map(without_tokens, settings.server_log_commands)
    return [*settings.server_logs, *commands]


class CommandOutput(Source):
    """What a shell command prints, such as `kubectl logs -f`. It runs under a supervisor."""

    def __init__(self, command: str, start_mark: str) -> None:
        super().__init__(without_tokens(command), io.BytesIO())
        self.is_old = True  # what it prints is from before the run, and is dropped
        self.last_heard = time.monotonic()
        self._mark, self._unread, self._tail = start_mark.encode(), bytearray(), b""
        needs = NodeNeeds("the server's log", sys.executable)
        self._task = Task(LocalRuntime(shares_shm=True), needs, self._hear)
        self._exit = asyncio.create_task(
            self._task.run(["/bin/sh", "-c", command], os.environ, Path.cwd())
        )

    @property
    def ending(self) -> str | None:
        """How the command has ended by itself, if it has."""
        if not self._exit.done():
            return None
        if error := self._exit.exception():
            return str(error)
        said = self._tail.decode(errors="replace").strip().splitlines()[-1:]
        words = [shorten(without_tokens(line), 300) for line in said]
        return ": ".join([f"it exited with {self._exit.result()}", *words])

    def blocks(self) -> Iterator[bytes]:
        unread = self._unread
        is_all = self._exit.done() or len(unread) > LONGEST_PIECE
        if not self.is_old and (end := len(unread) if is_all else unread.rfind(b"\n") + 1):
            block, self._unread = bytes(unread[:end]), unread[end:]
            yield block

    async def close(self) -> None:
        await cancel([self._exit])
        await self._task.close()

    def _hear(self, data: bytes) -> None:
        self.last_heard, self._tail = time.monotonic(), (self._tail + data)[-4096:]
        self._unread += data
        if self.is_old:  # only the line that has the mark, or may yet get it, is kept
            place = self._unread.find(self._mark)
            self.is_old = place < 0
            del self._unread[: self._unread.rfind(b"\n", 0, None if self.is_old else place) + 1]


def _from_its_end(name: str) -> GrowingSource:
    if not os.path.isfile(name):
        raise MachineError(f"--server-log: there is no file {name}")
    source = GrowingSource(name, lambda: False)
    source.skip_to_end()
    return source


@dataclass
class _Seen:
    """What one log has shown during the run."""

    lines: int = 0
    marks: set[str] = field(default_factory=set)
    nodes: set[int] = field(default_factory=set)


class ServerLogs:
    """The logs that --server-log and --server-log-command name."""

    def __init__(
        self,
        settings: Settings,
        rules: RuleBook,
        on_output: Callable[[int, bytes], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        """`on_output` gets whole lines, and a node's number for the log or pod that wrote them."""
        self._settings, self._on_output, self._on_fault = settings, on_output, on_fault
        token = secrets.token_hex(6)
        self._start, self._end = (f"vllm-harness={when}-{token}" for when in ("start", "end"))
        self._files: list[GrowingSource] = []
        self._commands: list[CommandOutput] = []
        self._seen: dict[Source, _Seen] = {}
        self._rules, self._logs = rules, LogSet([], rules)
        self._reading: list[asyncio.Task[None]] = []
        self._last_line = 0.0

    async def start(self, mark: Mark) -> None:
        """Returns once old lines are out of the way. Raises MachineError for an unusable log."""
        for name in self._settings.server_logs:
            self._files.append(_from_its_end(name))
        for command in self._settings.server_log_commands:
            self._commands.append(CommandOutput(command, self._start))
        self._seen = {source: _Seen() for source in (*self._files, *self._commands)}
        if not self._seen:
            return
        with Wait("waiting for the server's log"):
            await self._skip_backlogs(mark)
        self._logs = LogSet(list(self._seen), self._rules)
        self._reading.append(asyncio.create_task(self._keep_reading()))

    async def finish(self, mark: Mark, has_failed: bool) -> list[FollowedLogFields]:
        """Reads on until the logs have caught up, and describes each."""
        began = marked = self._last_line = time.monotonic()
        if self._seen:
            await mark(self._end)
        while self._seen and (now := time.monotonic()) - began < _FOR_A_MARK:
            is_behind = any(map(self._is_behind, self._seen))
            if has_failed:  # the server may be past answering
                if now - self._last_line > _QUIET_AFTER_FAILURE:
                    break
            elif not is_behind and now - began > _QUIET:
                break
            elif is_behind and now - marked > _BETWEEN_MARKS:
                await mark(self._end)  # a balancer may have sent the last one elsewhere
                marked = now
            await asyncio.sleep(_POLL)
        await cancel(self._reading)
        for file in self._files:
            file.end_line()
        self._read()
        return [self._describe(source, seen) for source, seen in self._seen.items()]

    async def close(self) -> None:
        await cancel(self._reading)
        for file in self._files:
            file.close()
        closing = (command.close() for command in self._commands)
        for fault in filter(None, await asyncio.gather(*closing, return_exceptions=True)):
            raise fault

    def _is_behind(self, source: Source) -> bool:
        has_ended = isinstance(source, CommandOutput) and source.ending
        return self._seen[source].marks == {self._start} and not has_ended

    async def _skip_backlogs(self, mark: Mark) -> None:
        began = time.monotonic()
        await mark(self._start)
        while waiting := [command for command in self._commands if command.is_old]:
            await asyncio.sleep(_BETWEEN_MARKS)
            for command in self._commands:
                if ending := command.ending:
                    raise MachineError(f"`{command.name}` does not follow a log: {ending}")
            now = time.monotonic()
            for command in waiting:
                is_drained = now - command.last_heard > _QUIET or now - began > _FOR_A_BACKLOG
                if is_drained and now - began > _FOR_A_MARK:
                    command.is_old = False
            await mark(self._start)  # a command that skips old lines may have missed the last

    async def _keep_reading(self) -> None:
        try:
            while True:
                self._read()
                await asyncio.sleep(_POLL)
        except Exception as fault:  # such as a file that was replaced by a packed one
            self._on_fault(fault)

    def _read(self) -> None:
        lines = (entry.line for entry in self._logs.entries(skim=False))
        for node, own in groupby(lines, lambda line: line.node):
            text = "".join(f"{line.text}\n" for line in own)
            seen, self._last_line = self._seen[self._logs.source_of(node)], time.monotonic()
            seen.lines += text.count("\n")
            seen.marks |= {mark for mark in (self._start, self._end) if mark in text}
            seen.nodes.add(node)
            self._on_output(node, text.encode(errors="replace"))

    def _describe(self, source: Source, seen: _Seen) -> FollowedLogFields:
        own = shorten(source.name, 80) if len(self._seen) > 1 else None
        writers = {str(node): self._logs.container_of(node) or own for node in sorted(seen.nodes)}
        return {
            "name": source.name,
            "lines": seen.lines,
            "has_end_mark": self._end in seen.marks,
            "ending": source.ending if isinstance(source, CommandOutput) else None,
            "writers": {node: name for node, name in writers.items() if name},
        }
