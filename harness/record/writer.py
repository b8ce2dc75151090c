"""Writing a recording as things happen, so that whatever ends the run, the evidence is there."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.record import format as files
from harness.record.format import Event, EventKind, Line
from harness.record.secrets import Masker

_LONGEST_LINE = 1 << 20


class Recorder:
    def __init__(self, folder: Path, masker: Masker) -> None:
        self.folder = folder
        self.masker = masker
        self._began = time.monotonic()
        self._lines = 0
        self._unfinished: dict[tuple[int, int], bytearray] = {}
        self._last_heard: dict[tuple[int, int], float] = {}
        for name in (files.EVENTS, files.COMBINED_LOG):
            (folder / name).touch()
        (folder / files.LINE_INDEX).write_text("time\tnode\tpid\tended\n")

    def now(self) -> float:
        return round(time.monotonic() - self._began, 6)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        versioned = {"format": files.RECORDING_FORMAT, **manifest}
        files.write_json(self.folder / files.MANIFEST, self.masker.value(versioned))

    def amend_manifest(self, fields: dict[str, Any]) -> None:
        self.write_manifest(json.loads((self.folder / files.MANIFEST).read_text()) | fields)

    def write_text(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_bytes(self.masker.bytes(text.encode(errors="replace")))

    def event(self, kind: EventKind, **fields: Any) -> Event:
        event = Event(self.now(), kind, self.masker.value(fields))
        row = json.dumps({"time": event.time, "kind": kind, **event.fields})
        append(self.folder / files.EVENTS, row.encode() + b"\n")
        return event

    def output(self, node: int, pid: int, data: bytes) -> list[tuple[Line, bytes]]:
        """Record the lines that `data` completes. Two processes never share a line."""
        pending = self._unfinished.setdefault((node, pid), bytearray())
        pending += data
        self._last_heard[node, pid] = self.now()
        pieces = []
        if b"\n" in data:
            *complete, rest = bytes(pending).split(b"\n")
            pending[:] = rest
            pieces = [(self.masker.bytes(piece), True) for piece in complete]
        if len(pending) > _LONGEST_LINE:
            # The tail is held back, since it may be the first half of a secret.
            masked = self.masker.bytes(bytes(pending))
            cut = len(masked) - self.masker.longest
            pending[:] = masked[cut:]
            pieces.append((masked[:cut], False))
        return self._write(node, pid, pieces)

    def unfinished_lines(
        self, writer: tuple[int, int] | None = None
    ) -> Iterator[tuple[Line, bytes]]:
        """Record what one process, or every process, left without a line end."""
        for node, pid in [writer] if writer else list(self._unfinished):
            if rest := self._unfinished.pop((node, pid), None):
                yield from self._write(node, pid, [(self.masker.bytes(bytes(rest)), False)])

    def _write(
        self, node: int, pid: int, pieces: list[tuple[bytes, bool]]
    ) -> list[tuple[Line, bytes]]:
        if not pieces:
            return []
        now = self._last_heard[node, pid]  # a line without an end is only recorded much later
        index = "".join(f"{now:.6f}\t{node}\t{pid}\t{int(ended)}\n" for _, ended in pieces)
        with _appending(self.folder / files.LINE_INDEX, index.encode()):
            append(self.folder / files.COMBINED_LOG, b"".join(raw + b"\n" for raw, _ in pieces))
        first, self._lines = self._lines + 1, self._lines + len(pieces)
        return [
            (Line(number, now, node, pid, raw.decode(errors="replace")), raw)
            for number, (raw, _) in enumerate(pieces, first)
        ]


def append(file: Path, data: bytes) -> None:
    with _appending(file, data):
        pass


@contextmanager
def _appending(file: Path, data: bytes) -> Iterator[None]:
    """All or nothing, since half a line from a full disk would spoil the next one too."""
    with file.open("ab", buffering=0) as stream:
        size = stream.tell()
        try:
            while data:
                data = data[stream.write(data) :]
            yield
        except OSError:
            stream.truncate(size)
            raise
