"""A loopback port of this host that leads to one of a node's, through its supervisor's streams."""

import asyncio
import base64
import itertools
import socket
from collections.abc import Callable
from functools import partial
from typing import cast

from harness.runtime.node import Message, Node
from harness.runtime.supervisor.loopback import LOOPBACK

_PIECE = 1 << 15


class Tunnel:
    """supervisor/relay.py is its other end."""

    def __init__(self, node: Node, port: int) -> None:
        self._node, self._port = node, port
        self._numbers = itertools.count()
        self._clients: dict[int, asyncio.Transport] = {}
        self._server: asyncio.Server | None = None

    async def open(self) -> int:
        """The port on this host."""
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self._accept, LOOPBACK, 0, backlog=socket.SOMAXCONN)
        return int(self._server.sockets[0].getsockname()[1])

    def hear(self, message: Message) -> None:
        if client := self._clients.get(message["connection"]):
            if message["step"] == "data":
                client.write(base64.b64decode(message["data"]))
            else:
                client.close()

    def close(self) -> None:
        if self._server:
            self._server.close()
        for client in list(self._clients.values()):
            client.abort()

    def _accept(self) -> asyncio.Protocol:
        number = next(self._numbers)
        tell = partial(self._node.request, "tunnel", connection=number, port=self._port)
        return _Connection(number, self._clients, tell)


class _Connection(asyncio.Protocol):
    def __init__(
        self, number: int, clients: dict[int, asyncio.Transport], tell: Callable[..., None]
    ) -> None:
        self._number, self._clients, self._tell = number, clients, tell

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._clients[self._number] = cast(asyncio.Transport, transport)
        self._tell(step="open")

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            self._tell(step="data", data=base64.b64encode(data[start : start + _PIECE]).decode())

    def eof_received(self) -> bool:
        self._tell(step="end")
        return True  # the client may still be reading

    def connection_lost(self, error: Exception | None) -> None:
        del self._clients[self._number]
        self._tell(step="close")
