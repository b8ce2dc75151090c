"""A log that is still being written: a file, which may appear, shrink or move, or a pipe."""

import codecs
import io
import json
import os
import select
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from harness.analysis.log_files.source import ARCHIVES, GZIP, LONGEST_PIECE, READ_SIZE, Source
from harness.analysis.log_files.wrappers import from_container_file
from harness.core.errors import UsageError
from harness.core.text import progress

MOST_KEPT = 16 << 20  # of a log's start, so that it can be read again
_LONGEST_TURN = 1.0  # seconds, for a pipe that never runs dry
_COMPARED = 256  # bytes by which a file is seen to have been written anew


class GrowingSource(Source):
    """Each call of `blocks` yields the whole lines that have come since the last."""

    def __init__(self, name: str, must_stop: Callable[[], bool]) -> None:
        super().__init__("standard input" if name == "-" else name, io.BytesIO())
        self.size = 0  # of all that has been passed on
        self.has_ended = False  # only a pipe can
        self.is_behind = False  # the last call left something unread
        self.pipe = os.dup(sys.stdin.fileno()) if name == "-" else None
        self._file: int | None = None
        self._must_stop = must_stop
        self._kept: list[bytes] = []
        self._is_rewound = self._is_line_over = False
        self._lines = self._offset = 0
        self._rest = self._last_bytes = b""
        self._open()

    @property
    def exists(self) -> bool:
        return self.pipe is not None or self._file is not None

    @property
    def has_half_a_line(self) -> bool:
        return bool(self._rest)

    def rewind(self) -> None:
        """Has the next call yield all that was passed on, and no more. See `MOST_KEPT`."""
        self._is_rewound = True

    def skip_to_end(self) -> None:
        """Leaves out what a file holds now."""
        if self._file is not None:
            self._offset = os.fstat(self._file).st_size
            compared = min(self._offset, _COMPARED)
            self._last_bytes = os.pread(self._file, compared, self._offset - compared)

    def end_line(self) -> None:
        """Has the next call yield the half line too, since no more of it is expected."""
        self._is_line_over = self.has_half_a_line

    def close(self) -> None:
        for descriptor in (self.pipe, self._file):
            if descriptor is not None:
                os.close(descriptor)

    def blocks(self) -> Iterator[bytes]:
        if self._is_rewound:
            self._is_rewound = False
            yield from Source(self.name, io.BytesIO(b"".join(self._kept))).blocks()
            return
        self._open()
        if self._is_line_over:
            self._is_line_over = False
            yield from self._whole_lines(b"", is_all=True)
        self.is_behind = True
        for chunk in self._of_pipe(self.pipe) if self.pipe is not None else self._of_file():
            yield from self._whole_lines(chunk)
            if self._must_stop():
                return
        self.is_behind = False

    def _whole_lines(self, chunk: bytes, is_all: bool = False) -> Iterator[bytes]:
        text = self._rest + chunk
        if not self.size:
            text = self._require_plain_text(text)
        is_all |= self.has_ended or (len(text) >= LONGEST_PIECE and b"\n" not in text)
        cut = len(text) if is_all else _end_of_whole_lines(text)
        block, self._rest = text[:cut], text[cut:]
        if block:
            self.size += len(block)
            self._lines += block.count(b"\n")
            self._kept.append(block)
            if self.size > MOST_KEPT:
                self._kept.clear()
            yield block

    def _require_plain_text(self, start: bytes) -> bytes:
        is_wide = len(start) >= 4 and start[0] and "utf-8" not in json.detect_encoding(start)
        if is_wide or start.startswith((GZIP, *ARCHIVES)):
            raise UsageError(f"{self.name} is packed or not UTF-8; read it without --follow")
        return start.removeprefix(codecs.BOM_UTF8)

    def _open(self) -> None:
        if self.exists:
            return
        try:
            descriptor = os.open(self.name, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}") from error
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISDIR(mode):
            os.close(descriptor)
            raise UsageError(f"{self.name} is a folder; follow a log, such as its combined.log")
        if stat.S_ISREG(mode):
            self._file = descriptor
        else:
            self.pipe = descriptor

    def _of_pipe(self, pipe: int) -> Iterator[bytes]:
        end = time.monotonic() + _LONGEST_TURN
        while not self.has_ended and time.monotonic() < end and select.select([pipe], [], [], 0)[0]:
            chunk = os.read(pipe, READ_SIZE)
            self.has_ended = not chunk
            yield chunk

    def _of_file(self) -> Iterator[bytes]:
        if self._file is None:
            return
        is_replaced = False
        with suppress(OSError):
            # Until the new file has text, the server may still be writing to the old one.
            named = os.stat(self.name)
            is_replaced = bool(named.st_size) and not os.path.samestat(named, os.fstat(self._file))
        compared = len(self._last_bytes)
        if os.pread(self._file, compared, self._offset - compared) != self._last_bytes:
            yield self._start_anew("truncated")
            with suppress(OSError):  # a writer that does not append goes on after a hole
                self._offset = os.lseek(self._file, 0, os.SEEK_DATA)
        size = os.fstat(self._file).st_size
        while self._offset < size and (chunk := os.pread(self._file, READ_SIZE, self._offset)):
            self._offset += len(chunk)
            self._last_bytes = (self._last_bytes + chunk[-_COMPARED:])[-_COMPARED:]
            yield chunk
        if is_replaced:
            os.close(self._file)
            self._file = None
            yield self._start_anew("replaced")
            self._open()
            yield from self._of_file()

    def _start_anew(self, how: str) -> bytes:
        """Returns what ends the old text's last line."""
        ending = b"\n" if self._rest and not self._rest.endswith(b"\n") else b""
        lines = self._lines + (self._rest + ending).count(b"\n")
        progress(f"{self.name} was {how}; its first line now counts as line {lines + 1}")
        self._offset, self._last_bytes = 0, b""
        return ending


def _end_of_whole_lines(text: bytes) -> int:
    """A container runtime stores a long line as several, which are whole only with the last."""
    cut = end = text.rfind(b"\n") + 1
    while cut and end - cut < LONGEST_PIECE:
        start = text.rfind(b"\n", 0, cut - 1) + 1
        if not from_container_file(text[start : cut - 1].decode(errors="replace"))[1]:
            return cut
        cut = start
    return end if end - cut >= LONGEST_PIECE else 0
