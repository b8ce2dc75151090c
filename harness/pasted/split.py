"""Writing a log's lines to one file for each rank."""

import struct
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from harness.errors import UsageError
from harness.logs.roster import Process, Roster

_HEADER = struct.Struct("II")  # the process, and the length of its line
_MOST_OPEN_FILES = 200


def require_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"--split: {folder} exists and is no empty folder; name a new one")


class Splitter:
    """Lines wait in a spool, since a process can say late in the log which rank it is."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._spool = (folder / ".spool").open("w+b")
        (folder / ".spool").unlink()
        self._numbers: dict[Process, int] = {}

    def add(self, process: Process, raw: bytes) -> None:
        if raw:
            raw += b"" if raw.endswith(b"\n") else b"\n"
            number = self._numbers.setdefault(process, len(self._numbers))
            self._spool.write(_HEADER.pack(number, len(raw)) + raw)

    def write(self, roster: Roster) -> list[Path]:
        files = [self._folder / f"{roster.label(process)}.log" for process in self._numbers]
        streams: dict[Path, IO[bytes]] = {}
        with self._spool as spool, ExitStack() as open_files:
            spool.seek(0)
            while header := spool.read(_HEADER.size):
                number, length = _HEADER.unpack(header)
                file = files[number]
                if file not in streams:
                    if len(streams) == _MOST_OPEN_FILES:
                        open_files.close()
                        streams.clear()
                    streams[file] = open_files.enter_context(file.open("ab"))
                streams[file].write(spool.read(length))
        return sorted(set(files))
