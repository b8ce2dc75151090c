"""Writing a recording as things happen, so that whatever ends the run, the evidence is there."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from harness.core.recording import format as files
from harness.core.recording.format import (
    Event,
    Fields,
    GpuWatchFields,
    Keywords,
    Line,
    Manifest,
    TypedKind,
)
from harness.core.recording.secrets import Masker

_LONGEST_LINE = 1 << 20


class Block(NamedTuple):
    """Lines that one process wrote at one time."""

    first: int  # the number of its first line
    time: float
    node: int
    pid: int
    data: bytes  # each line with its end

    def lines(self) -> Iterator[tuple[Line, bytes]]:
        for number, raw in enumerate(self.data.split(b"\n")[:-1], self.first):
            yield Line(number, self.time, self.node, self.pid, raw.decode(errors="replace")), raw


class Recorder:
    """Writes one recording's manifest, events and log, with secrets masked."""

    def __init__(self, folder: Path, masker: Masker) -> None:
        self.folder = folder
        self.masker = masker
        self._began = time.monotonic()
        self.line_count = 0
        self._unfinished: dict[tuple[int, int], bytearray] = {}
        self._last_heard: dict[tuple[int, int], float] = {}
        for name in (files.EVENTS, files.COMBINED_LOG):
            (folder / name).touch()
        (folder / files.LINE_INDEX).write_text("time\tnode\tpid\tended\n")

    def now(self) -> float:
        return round(time.monotonic() - self._began, 6)

    def write_manifest(self, manifest: Manifest) -> None:
        versioned = {"format": files.RECORDING_FORMAT, **manifest}
        files.write_json(self.folder / files.MANIFEST, self.masker.value(versioned))

    def amend_manifest(self, fields: GpuWatchFields) -> None:
        self.write_manifest(json.loads((self.folder / files.MANIFEST).read_text()) | fields)

    def write_text(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_bytes(self.masker.bytes(text.encode(errors="replace")))

    def event(
        self, kind: TypedKind[Keywords, Fields], /, *_: Keywords.args, **fields: Keywords.kwargs
    ) -> Event[Fields]:
        event = Event(self.now(), str(kind), self.masker.value(fields))
        row = json.dumps({"time": event.time, "kind": kind, **event.fields})
        append(self.folder / files.EVENTS, row.encode() + b"\n")
        return event

    def output(self, node: int, pid: int, data: bytes) -> list[tuple[Line, bytes]]:
        """Record the lines that `data` completes, and give them one by one."""
        return [line for block in self.writes(node, [(pid, data)]) for line in block.lines()]

    def unfinished_lines(self) -> list[tuple[Line, bytes]]:
        """Records what was left without a line end, and returns it line by line."""
        return [line for block in self.finish_lines() for line in block.lines()]

    def open_lines(self, most: int) -> dict[tuple[int, int], bytes]:
        """Returns the last bytes, unmasked, of each line that has no end yet, by node and pid."""
        return {writer: bytes(rest[-most:]) for writer, rest in self._unfinished.items()}

    def writes(self, node: int, writes: Iterable[tuple[int, bytes]]) -> list[Block]:
        """Record the lines that these complete. Two processes never share a line.

        vLLM waits while this runs, so it takes no step for each line.
        """
        pieces = []
        for pid, data in writes:
            now = self._last_heard[node, pid] = self.now()
            end = data.rfind(b"\n") + 1
            if end:
                begun = self._unfinished.pop((node, pid), None)
                whole = bytes(begun) + data[:end] if begun else data[:end]
                pieces.append((now, node, pid, self._masked(whole), True))
            if end == len(data):
                continue
            pending = self._unfinished.setdefault((node, pid), bytearray())
            pending += data[end:]
            if len(pending) > _LONGEST_LINE:
                # The tail is held back, since it may be the first half of a secret.
                masked = self.masker.bytes(bytes(pending))
                cut = len(masked) - self.masker.longest
                pending[:] = masked[cut:]
                pieces.append((now, node, pid, masked[:cut] + b"\n", False))
        return self._write(pieces)

    def finish_lines(self, writer: tuple[int, int] | None = None) -> list[Block]:
        """Record what one process, or every process, left without a line end."""
        pieces = []
        for node, pid in [writer] if writer else list(self._unfinished):
            if rest := self._unfinished.pop((node, pid), None):
                now = self._last_heard[node, pid]  # it is only recorded much later
                pieces.append((now, node, pid, self.masker.bytes(bytes(rest)) + b"\n", False))
        return self._write(pieces)

    def _masked(self, lines: bytes) -> bytes:
        if not self.masker.may_change(lines):
            return lines
        return b"\n".join(map(self.masker.bytes, lines.split(b"\n")))

    def _write(self, pieces: list[tuple[float, int, int, bytes, bool]]) -> list[Block]:
        if not pieces:
            return []
        blocks, index, count = [], [], self.line_count
        for now, node, pid, data, has_ended in pieces:
            blocks.append(Block(count + 1, now, node, pid, data))
            lines = data.count(b"\n")
            index.append(b"%.6f\t%d\t%d\t%d\n" % (now, node, pid, has_ended) * lines)
            count += lines
        with _appending(self.folder / files.LINE_INDEX, b"".join(index)):
            append(self.folder / files.COMBINED_LOG, b"".join(block.data for block in blocks))
        self.line_count = count
        return blocks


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
