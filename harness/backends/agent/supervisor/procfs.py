"""What the kernel says about a process. Any process can vanish between two reads."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import struct
from typing import NamedTuple

_PF_EXITING = 0x4
_SYS_PIDFD_OPEN = 434  # on x86_64 and aarch64 alike
_PIDFD_GET_INFO = 0xC040FF0B  # _IOWR(0xFF, 11, the first 64 bytes of struct pidfd_info)
_PIDFD_INFO_EXIT = 1 << 3
_TCP_LISTEN = "0A"
_TCP_OPEN = ("01", _TCP_LISTEN)


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that the supervisor uses."""

    state: str
    ppid: int
    threads: int
    started: int
    wait_status: int | None  # set from the moment that the process starts to exit
    ticks: int  # of CPU time
    childrens_ticks: int  # of those that it has collected

    @property
    def is_dead(self) -> bool:
        # The main thread alone can be a zombie while the others still hold the GPU.
        return self.state in "ZX" and self.threads <= 1


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def stat(pid: int) -> Stat | None:
    fields = read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(fields) < 20:
        return None
    is_exiting = int(fields[6]) & _PF_EXITING and len(fields) > 49
    status = int(fields[49]) if is_exiting else None
    ticks = (int(fields[11]) + int(fields[12]), int(fields[13]) + int(fields[14]))
    return Stat(fields[0], int(fields[1]), int(fields[17]), int(fields[19]), status, *ticks)


def cpu_waits(pid: int) -> dict[str, float]:
    """Returns the seconds that each thread has waited for a CPU, if the kernel tells."""
    waits = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            if fields := read(f"/proc/{pid}/task/{thread}/schedstat").split():
                waits[thread] = int(fields[1]) / 1e9
    return waits


def busy_ticks(cores: set[int]) -> int:
    """Returns the ticks for which the cores were busy, also outside this container or VM."""
    names = {f"cpu{core}" for core in cores}
    rows = (row.split() for row in read("/proc/stat").splitlines() if row.startswith("cpu"))
    return sum(int(ticks) for row in rows if row[0] in names for ticks in row[1:4] + row[6:9])


def title(pid: int) -> str:
    return read(f"/proc/{pid}/cmdline").replace("\0", " ").strip()


def waiting_in(pid: int) -> str | None:
    """The kernel's function in which the main thread sleeps."""
    name = read(f"/proc/{pid}/wchan").strip()
    return None if name in ("", "0") else name


def open_pidfd(pid: int) -> int | None:
    """Does what `os.pidfd_open` does, which Python 3.8 and conda's builds lack."""
    pidfd: int = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0)
    return pidfd if pidfd >= 0 else None


def status_after_reaping(pidfd: int) -> int | None:
    """The wait status of a process that its parent has collected. Needs Linux 6.15."""
    info = bytearray(struct.pack("=Q56x", _PIDFD_INFO_EXIT))
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
    except OSError:
        return None
    mask, status = struct.unpack("=Q52xi", info)
    return int(status) if mask & _PIDFD_INFO_EXIT else None


def exit_code(wait_status: int) -> int:
    """Returns the code as subprocess would: negative if a signal ended the process."""
    if os.WIFSIGNALED(wait_status):
        return -os.WTERMSIG(wait_status)
    return os.WEXITSTATUS(wait_status)


def listeners() -> dict[str, int]:
    """The port of each listening socket, by the name that it has among a process's files."""
    return {f"socket:[{inode}]": port for port, state, inode in _tcp() if state == _TCP_LISTEN}


def ports_with_only_closed_connections() -> set[int]:
    """Returns the ports whose sockets are all in TIME_WAIT, or on their way there."""
    sockets = _tcp()
    held = {port for port, state, inode in sockets if inode != "0" or state in _TCP_OPEN}
    return {port for port, _, _ in sockets} - held


def _tcp() -> list[tuple[int, str, str]]:
    """Each socket's own port, state and inode."""
    tables = (read(table).splitlines()[1:] for table in ("/proc/net/tcp", "/proc/net/tcp6"))
    rows = (row.split() for table in tables for row in table)
    return [(int(row[1].rpartition(":")[2], 16), row[3], row[9]) for row in rows]


def listening_ports(owners: list[int]) -> list[int]:
    sockets = {target for pid in owners for _, target in _open_files(pid)}
    return sorted({port for name, port in listeners().items() if name in sockets})


def shows_its_files(pid: int) -> bool:
    """Returns false for another user's process, and for one that is undumpable."""
    return bool(_open_files(pid))


def inodes_held(pid: int, folder: str) -> set[tuple[int, int]]:
    """The files under `folder` that a process has mapped or open, by device and number.

    Each container has a /dev/shm of its own, and each of those counts its inodes from 1.
    """
    prefix = folder.rstrip("/") + "/"
    maps = read(f"/proc/{pid}/maps").splitlines()
    inodes = set()
    for device, number in (row.split()[3:5] for row in maps if f" {prefix}" in row):
        major, minor = (int(part, 16) for part in device.split(":"))
        inodes.add((os.makedev(major, minor), int(number)))
    for link, target in _open_files(pid):
        if target.startswith(prefix):
            with contextlib.suppress(OSError):
                status = os.stat(link)
                inodes.add((status.st_dev, status.st_ino))
    return inodes


def _open_files(pid: int) -> list[tuple[str, str]]:
    files = []
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{name}"
            with contextlib.suppress(OSError):
                files.append((link, os.readlink(link)))
    return files


def read(path: str) -> str:
    try:
        with open(path, "rb") as stream:
            return stream.read().decode(errors="replace")
    except OSError:
        return ""
