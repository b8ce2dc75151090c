"""Where each process stands: its stacks by py-spy, and its state by the kernel."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
import time
from typing import IO, Any

from . import procfs
from .tools import Ran, run_all

_PATIENCE_NATIVE, _PATIENCE_PYTHON = 35.0, 10.0
_CPU_WINDOW = 0.2
_LONGEST_NAME = 160  # C++ templates run to pages
_IN_PASSING = "this is from shortly before vLLM killed it, taken without a pause"
# py-spy has to pause a process for its native stack, and cannot in these states.
_CANNOT_PAUSE = {"T": "it is stopped", "t": "it is being traced", "D": "it is inside the kernel"}


def take(py_spy: str, pids: list[int]) -> list[dict[str, Any]]:
    before, began = {pid: procfs.stat(pid) for pid in pids}, time.monotonic()
    time.sleep(_CPU_WINDOW)
    ticks, found = (time.monotonic() - began) * os.sysconf("SC_CLK_TCK"), []
    for pid, earlier in before.items():
        if earlier and (now := procfs.stat(pid)) and not now.is_dead:
            cpu = round((now.ticks - earlier.ticks) / ticks, 2)
            found.append(_described(pid, now.state, cpu, _CANNOT_PAUSE.get(now.state)))
    _dump(py_spy, [p for p in found if not p["trouble"]], "--native", _PATIENCE_NATIVE)
    _dump(py_spy, [p for p in found if not p["threads"]], "--nonblocking", _PATIENCE_PYTHON)
    return found


class Glances:
    """Python stacks while all may still go well, so nothing is paused or waited for."""

    def __init__(self, *options: str) -> None:
        self._options = ["--json", "--nonblocking", *options]
        self._taken: list[tuple[dict[str, Any], IO[bytes], subprocess.Popen[bytes]]] = []

    def take(self, py_spy: str, pids: list[int]) -> list[int]:
        """Returns py-spy's own pids."""
        earlier = len(self._taken)
        for pid in pids:
            if now := procfs.stat(pid):
                output = tempfile.TemporaryFile()  # noqa: SIM115 - it is read much later
                command = [py_spy, "dump", *self._options, "--pid", str(pid)]
                spy = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL
                )
                self._taken.append((_described(pid, now.state, None, _IN_PASSING), output, spy))
        return [spy.pid for _, _, spy in self._taken[earlier:]]

    @property
    def are_done(self) -> bool:
        return all(spy.poll() is not None for _, _, spy in self._taken)

    def latest(self, pids: list[int]) -> list[dict[str, Any]]:
        found = {}
        for process, output, _ in self._taken:
            # py-spy may still be writing, and shares the file's position.
            written = os.pread(output.fileno(), os.fstat(output.fileno()).st_size, 0)
            with contextlib.suppress(ValueError, KeyError, TypeError):
                found[process["pid"]] = {**process, "threads": _threads(json.loads(written))}
        return [found[pid] for pid in pids if pid in found]

    def end(self) -> None:
        for _, _, spy in self._taken:
            spy.kill()


def _described(pid: int, state: str, cpu: float | None, trouble: str | None) -> dict[str, Any]:
    known = {"pid": pid, "state": state, "wchan": procfs.waiting_in(pid), "cpu": cpu}
    return {**known, "threads": [], "trouble": trouble}


def _dump(py_spy: str, processes: list[dict[str, Any]], how: str, patience: float) -> None:
    commands = [[py_spy, "dump", "--json", how, "--pid", str(p["pid"])] for p in processes]
    for process, ran in zip(processes, run_all(commands, patience)):
        try:
            process["threads"] = _threads(json.loads(ran.output))
        except (ValueError, KeyError, TypeError):
            process["trouble"] = _complaint(ran)


def _threads(dumped: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The main thread first, and in each the innermost frame. A native frame has no line."""
    dumped.sort(key=lambda t: (t["os_thread_id"] != t["pid"], t["thread_name"] != "MainThread"))
    return [
        {
            "name": thread["thread_name"] or str(thread["os_thread_id"]),
            "frames": [
                [
                    frame["name"][:_LONGEST_NAME],
                    frame["short_filename"] or frame["filename"],
                    None if frame["module"] else frame["line"],
                ]
                for frame in thread["frames"]
            ],
        }
        for thread in dumped
    ]


def _complaint(ran: Ran) -> str:
    said = " ".join((ran.errors or ran.output).partition("Stack backtrace")[0].split())
    return f"py-spy: {said[:300] or 'no output'}"
