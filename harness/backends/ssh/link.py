"""JSON lines between the harness and its copy on a host, with a heartbeat in both directions.

TCP alone would notice a cut link only after a quarter of an hour, during which GPUs stay taken.
"""

import json
import os
import queue
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

SILENCE = 30.0  # seconds after which the other end counts as lost
HELLO = b"vllm-harness is listening\n"
_BEATS = 10  # within that time


class Link:
    """One end. It reads and writes two descriptors, which it never closes."""

    def __init__(
        self, reading: int, writing: int, silence: float, on_end: Callable[[], None]
    ) -> None:
        self._reading, self._writing, self._silence = reading, writing, silence
        self._on_end = on_end
        self._received: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._lock, self._has_ended = threading.Lock(), threading.Event()
        self.fell_silent = False
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._read, self._beat)]
        for thread in self._threads:
            thread.start()

    def send(self, message: Message) -> None:
        self._write(json.dumps(message).encode() + b"\n")

    def receive(self) -> Message | None:
        """Waits for the next message. There is none once the link has ended."""
        if (message := self._received.get()) is None:
            self._received.put(None)
        return message

    def join(self) -> None:
        """Waits until the descriptors are out of use. The other end has to be gone."""
        for thread in self._threads:
            thread.join()

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._lock, suppress(OSError):  # the reader tells of a link that has ended
            while rest:
                rest = rest[os.write(self._writing, rest) :]

    def _beat(self) -> None:
        while not self._has_ended.wait(self._silence / _BEATS):
            self._write(b"\n")

    def _read(self) -> None:
        pending, poller = bytearray(), select.poll()
        poller.register(self._reading, select.POLLIN)
        with suppress(OSError, ValueError):
            while is_ready := poller.poll(self._silence * 1000):
                if not (data := os.read(self._reading, 1 << 20)):
                    break
                pending += data
                if b"\n" in data:
                    *lines, pending = pending.split(b"\n")
                    for line in filter(None, lines):
                        self._received.put(json.loads(line))
            self.fell_silent = not is_ready
        self._has_ended.set()
        self._received.put(None)
        self._on_end()
