"""A log's bytes, unpacked and in UTF-8, in blocks of whole lines."""

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO, Any

from harness.core.errors import UsageError
from harness.core.text import as_utf8

READ_SIZE = 1 << 18
LONGEST_PIECE = 1 << 20
GZIP = b"\x1f\x8b"
ARCHIVES = {  # which are not read
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\x00": "xz",
    b"BZh91AY&SY": "bzip2",
}


class Source:
    """One log, from a file or a pipe, which is read once and never held in memory whole."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name = name
        self.damage: str | None = None  # why the end could not be read
        self._stream = stream

    def blocks(self) -> Iterator[bytes]:
        """Yields blocks that end with a line, but for pieces of an overlong line and the last."""
        rest = b""
        for chunk in as_utf8(self._unpacked()):
            rest += chunk
            if cut := rest.rfind(b"\n") + 1 or (len(rest) if len(rest) >= LONGEST_PIECE else 0):
                yield rest[:cut]
                rest = rest[cut:]
        if rest:
            yield rest

    def _unpacked(self) -> Iterator[bytes]:
        start = self._stream.read(16)
        for magic, archive in ARCHIVES.items():
            if start.startswith(magic):
                raise UsageError(f"{self.name} is packed with {archive}; unpack it first")
        stream: io.BufferedIOBase = io.BufferedReader(_Rewound(start, self._stream))
        if start.startswith(GZIP):
            stream = gzip.GzipFile(fileobj=stream)
        try:
            # Unlike read, read1 loses nothing that came before the damage.
            while chunk := stream.read1(READ_SIZE):
                yield chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.damage = f"{self.name} is damaged, so its end is missing: {error}"


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek back over them."""

    def __init__(self, start: bytes, stream: IO[bytes]) -> None:
        self._start, self._stream = io.BytesIO(start), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
