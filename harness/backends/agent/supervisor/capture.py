"""Standard output and error of a whole process tree, with the writer of every byte.

The stream is a Unix socket, not a pipe: the kernel stamps each write with the writer's pid.
So a native crash, which has no prefix, still lands in the right rank's log.
"""

from __future__ import annotations

import socket
import struct

_CREDENTIALS = struct.Struct("iII")
_ROOM = 1 << 18  # the kernel doubles it


class OutputCapture:
    """The socket that a process tree writes its output to, which tells who wrote each byte."""

    def __init__(self) -> None:
        self.reader, self.writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_STREAM)
        self.reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.reader.setblocking(False)
        self.writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ROOM)

    def read(self) -> list[tuple[int, bytes]]:
        """Returns the waiting output as (pid, bytes). The pid is 0 where the kernel gives none."""
        chunks: list[tuple[int, bytes]] = []
        # More than the socket can hold, yet bounded, so that a flood cannot starve the rest.
        budget = 1 << 20
        while budget > 0:
            try:
                data, ancillary, _, _ = self.reader.recvmsg(
                    1 << 16, socket.CMSG_SPACE(_CREDENTIALS.size)
                )
            except BlockingIOError:
                break
            if not data:
                break
            budget -= len(data) + 256
            stamps = [value for _, kind, value in ancillary if kind == socket.SCM_CREDENTIALS]
            chunks.append((_CREDENTIALS.unpack(stamps[0])[0] if stamps else 0, data))
        return chunks
