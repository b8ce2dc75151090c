"""Fetching the likely next candidate while this one runs.

It is a process of its own, so that it can have a low priority and can be called off.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from harness.core.waiting import Wait
from harness.run.interrupts import signals_interrupt
from harness.scenario.settings import Settings
from harness.search.runner import resolve_target
from harness.targets.eviction import keep_under

_STOP_TIMEOUT = 20.0
_NICE = 10  # not the lowest, since the search may come to wait for it


class Prefetcher:
    """Fetches one candidate at a time in a background process."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._name: str | None = None

    def start(self, name: str, settings: Settings) -> None:
        if name == self._name:
            return
        self.stop()
        self._name = name
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # the search meets the same error when it gets there
            start_new_session=True,
        )
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(settings.model_dump_json(by_alias=True).encode() + b"\n")
            self._process.stdin.flush()

    def make_way_for(self, name: str) -> None:
        """Waits for the fetch if it is of `name`, and cancels any other."""
        if self._process and name == self._name and self._process.poll() is None:
            with Wait(f"preparing {name}"):  # it may only be finding that all is cached
                self._process.wait()
        self.stop()

    def stop(self) -> None:
        if process := self._process:
            try:
                process.communicate(timeout=_STOP_TIMEOUT)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        self._process = self._name = None


def _fetch() -> None:
    """Runs in the background process, and fetches the vLLM of the settings on its stdin."""
    settings = Settings.model_validate_json(sys.stdin.readline())
    os.nice(_NICE)
    with suppress(OSError):  # where the kernel shares the cores by session, that has a nice too
        Path("/proc/self/autogroup").write_text(str(_NICE))

    def end_with_input() -> None:
        os.read(0, 1)  # it ends when we are called off, and when the search is killed
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    with suppress(KeyboardInterrupt), signals_interrupt():
        threading.Thread(target=end_with_input, daemon=True).start()
        resolve_target(settings)
        keep_under(settings.cache_limit)


if __name__ == "__main__":
    _fetch()
