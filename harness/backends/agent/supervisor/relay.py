"""Connections to this node's loopback, on behalf of a harness that runs on another machine.

Each has a number, and goes through the steps open, data, end (of the client's data) and close.
Nothing here blocks: a server that hangs must not take the supervisor with it.
"""

from __future__ import annotations

import base64
import errno
import resource
import select
import socket
from typing import Any

from .loopback import LOOPBACK


class _Connection:
    """One connection to a local port, with the bytes that it has yet to send."""

    def __init__(self) -> None:
        self.socket = socket.socket()
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unsent = bytearray()
        self.is_ending = False

    @property
    def has_to_write(self) -> bool:
        return bool(self.unsent) or self.is_ending

    def write(self) -> None:
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
            if self.is_ending and not self.unsent:
                self.is_ending = False
                self.socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:  # a server may answer without reading all; the next read tells
            self.unsent.clear()

    def read(self) -> bytes | None:
        """None if nothing is waiting, and empty at the end."""
        try:
            return self.socket.recv(1 << 16)
        except BlockingIOError:
            return None
        except OSError:
            return b""


class Relay:
    """The node's end of a tunnel, which connects to local ports for the harness."""

    def __init__(self) -> None:
        self._connections: dict[int, _Connection] = {}

    def register(self, poller: select.poll) -> None:
        for connection in self._connections.values():
            writing = select.POLLOUT if connection.has_to_write else 0
            poller.register(connection.socket, select.POLLIN | writing)

    def handle(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        number, step = request["connection"], request["step"]
        if step == "open":
            return self._open(number, request["port"])
        if number not in self._connections:
            return []
        if step == "data":
            self._connections[number].unsent += base64.b64decode(request["data"])
        elif step == "end":
            self._connections[number].is_ending = True
        else:
            self._connections.pop(number).socket.close()
        return []

    def pump(self, ready: set[int]) -> list[dict[str, Any]]:
        messages = []
        for number, connection in list(self._connections.items()):
            if connection.socket.fileno() not in ready:
                continue
            connection.write()
            data = connection.read()
            if data:
                messages.append(_message(number, "data", data=base64.b64encode(data).decode()))
            elif data is not None:
                self._connections.pop(number).socket.close()
                messages.append(_message(number, "close"))
        return messages

    def _open(self, number: int, port: int) -> list[dict[str, Any]]:
        # Only now, so that vLLM has been started with the limit that its users have.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        try:
            connection = self._connections[number] = _Connection()
            connection.socket.connect((LOOPBACK, port))
        except OSError as error:
            if error.errno not in (errno.EINPROGRESS, errno.ECONNREFUSED):
                return [{"kind": "failure", "message": f"the node cannot connect to vLLM: {error}"}]
        return []


def _message(number: int, step: str, **fields: str) -> dict[str, Any]:
    return {"kind": "tunnel", "connection": number, "step": step, **fields}
