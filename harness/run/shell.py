"""The shell command of `bisect --run`, in a target, with its output on record."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from harness.backends.base import Runtime
from harness.backends.task import Task
from harness.core.plan import NodeNeeds
from harness.core.recording.format import Line
from harness.core.recording.writer import Recorder
from harness.core.waiting import Wait
from harness.run.interrupts import run_then_clean_up


class ShellRun:
    """Runs a shell command in a target, and records and shows its output."""

    def __init__(self, recorder: Recorder, on_line: Callable[[str], None]) -> None:
        self._recorder, self._on_line = recorder, on_line

    def run(
        self, command: str, runtime: Runtime, needs: NodeNeeds, env: dict[str, str], timeout: float
    ) -> int | None:
        """Runs the command in the working folder. Gives its exit code, or None after a timeout."""
        task = Task(runtime, needs, lambda data: self._show(self._recorder.output(0, 0, data)))
        codes = []

        async def work() -> None:
            with suppress(TimeoutError):
                codes.append(await task.run(["/bin/sh", "-c", command], env, Path.cwd(), timeout))

        async def clean_up() -> None:
            await task.close()
            self._show(self._recorder.unfinished_lines())

        with Wait("running the command"):
            run_then_clean_up(work, clean_up)
        return codes[0] if codes else None

    def _show(self, lines: Iterable[tuple[Line, bytes]]) -> None:
        for line, _ in lines:
            self._on_line(line.text)
