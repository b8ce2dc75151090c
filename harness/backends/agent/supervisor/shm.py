"""Which files in /dev/shm are this node's. Outside a container the folder is shared."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple

from . import procfs

_LOOKS = 3  # a file is created a moment before it is mapped


class _File(NamedTuple):
    """One file in /dev/shm. A new file with the same name is another one."""

    name: str
    inode: tuple[int, int]  # its device and its number


class SharedMemory:
    """Tracks which files in /dev/shm belong to this node's processes."""

    def __init__(self, folder: str = "/dev/shm") -> None:
        self._folder = folder
        self._foreign = set(self._files())
        self._ours: dict[_File, list[int]] = {}  # with the first processes that held each
        self._looks: dict[_File, int] = {}

    def attribute(self, family: list[int]) -> None:
        """Give each new file to whoever holds it."""
        new = set(self._files()) - self._foreign - set(self._ours)
        self._looks = {file: self._looks.get(file, 0) + 1 for file in new}
        undecided = {file for file in new if self._looks[file] <= _LOOKS}
        for pid in family if undecided else ():
            for file in self._held(undecided, {pid}):
                self._ours.setdefault(file, []).append(pid)
        undecided -= set(self._ours)
        if undecided:
            self._foreign |= self._held(undecided, procfs.pids() - set(family))

    def leftovers(self, family: list[int]) -> list[dict[str, Any]]:
        """A new file that nobody was seen to hold is listed too: to omit it could hide a leak."""
        sizes = {file: size for file, size in self._files().items() if file not in self._foreign}
        in_use = self._held(set(sizes), set(family))
        return [
            {
                "name": file.name,
                "bytes": size,
                "ours": file in self._ours,
                "in_use": file in in_use,
                "first_held_by": self._ours.get(file, []),
            }
            for file, size in sorted(sizes.items())
        ]

    def remove_ours(self) -> None:
        for name, _ in set(self._ours) & set(self._files()):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._folder, name))

    def _held(self, files: set[_File], pids: set[int]) -> set[_File]:
        inodes = {inode for pid in pids for inode in procfs.inodes_held(pid, self._folder)}
        return {file for file in files if file.inode in inodes}

    def _files(self) -> dict[_File, int]:
        """The size of each of our user's files."""
        files = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if status.st_uid == os.geteuid():
                        files[_File(entry.name, (status.st_dev, status.st_ino))] = status.st_size
        return files
