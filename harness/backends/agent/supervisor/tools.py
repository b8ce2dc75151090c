"""Tools that the supervisor runs on its node: py-spy for stacks, and cuda-gdb for core dumps."""

from __future__ import annotations

import base64
import contextlib
import glob
import json
import os
import select
import shutil
import subprocess
import tempfile
import time
from typing import IO, Any, NamedTuple

from . import procfs

_POLL_MS = 10
_LONGEST_OUTPUT = 1 << 22

FOLDER = "dumps"  # each is named after its process's pid
PATIENCE = 180.0
_CHUNK = 1 << 19


_PATIENCE_NATIVE, _PATIENCE_PYTHON = 35.0, 10.0
_CPU_WINDOW = 0.2
_LONGEST_NAME = 160  # C++ templates run to pages
_IN_PASSING = "this is from shortly before vLLM killed it, taken without a pause"
# py-spy has to pause a process for its native stack, and cannot in these states.
_CANNOT_PAUSE = {"T": "it is stopped", "t": "it is being traced", "D": "it is inside the kernel"}


class ToolResult(NamedTuple):
    """What a tool wrote to its standard output and error."""

    output: str
    errors: str


def run_all(
    commands: list[list[str]], patience: float, requests: int | None = 0
) -> list[ToolResult]:
    """Runs the commands at once, until they end, the time is up or `requests` is closed.

    The supervisor waits for them here, so it never takes them for processes of vLLM.
    """
    deadline, closing = time.monotonic() + patience, select.poll()
    if requests is not None:
        closing.register(requests, select.POLLRDHUP)
    with contextlib.ExitStack() as stack:
        started = []
        for command in commands:
            output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            process = None
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
                )
                stack.callback(_end, process)
            except OSError as error:
                errors.write(f"{command[0]} does not run: {error.strerror}".encode())
            started.append((process, output, errors))
        while any(process and process.poll() is None for process, _, _ in started):
            if time.monotonic() > deadline or closing.poll(_POLL_MS):
                break
        late = f"it gave no answer in {patience:g} s"
        return [
            ToolResult(_text(output), late if process and process.poll() is None else _text(errors))
            for process, output, errors in started
        ]


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(_LONGEST_OUTPUT).decode(errors="replace")


def find_debugger() -> str | None:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    homes += ["/usr/local/cuda", *sorted(glob.glob("/usr/local/cuda-*"), reverse=True)]
    folders = [*os.get_exec_path(), *(os.path.join(home, "bin") for home in homes if home)]
    return shutil.which("cuda-gdb", path=os.pathsep.join(folders))


def debug(debugger: str, path: str, requests: int | None = 0) -> str:
    """Returns cuda-gdb's output whatever its exit code: 13.0 names the kernel, then crashes."""
    command = [debugger, "-nx", "-batch"]
    for step in ("set width 0", f"target cudacore {path}", "backtrace"):
        command += ["-ex", step]
    (ran,) = run_all([command], PATIENCE, requests)
    return ran.output + ran.errors


def listing(folder: str) -> list[dict[str, Any]]:
    """Lists the core dumps in the order in which they were finished."""
    found = {int(e.name): e.stat() for e in os.scandir(folder) if e.name.isdigit()}
    by_age = sorted(found, key=lambda pid: found[pid].st_mtime)
    return [{"pid": pid, "bytes": found[pid].st_size} for pid in by_age]


def chunk(path: str, offset: int) -> str:
    with open(path, "rb") as file:
        file.seek(offset)
        return base64.b64encode(file.read(_CHUNK)).decode()


def take(py_spy: str, pids: list[int]) -> list[dict[str, Any]]:
    """Returns each process's stacks from py-spy, and its state from the kernel."""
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


class StackSampler:
    """Takes Python stacks without pausing anything, for a vLLM that may still be healthy."""

    def __init__(self, *options: str) -> None:
        self._options = ["--json", "--nonblocking", *options]
        self._taken: list[tuple[dict[str, Any], IO[bytes], subprocess.Popen[bytes]]] = []

    def take(self, py_spy: str, pids: list[int]) -> list[int]:
        """Starts py-spy on each process, and returns py-spy's own pids."""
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


def _complaint(ran: ToolResult) -> str:
    said = " ".join((ran.errors or ran.output).partition("Stack backtrace")[0].split())
    return f"py-spy: {said[:300] or 'no output'}"
