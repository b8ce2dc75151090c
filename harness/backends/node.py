"""The harness's end of the conversation with one supervisor, and ports tunnelled through it."""

import asyncio
import base64
import itertools
import json
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, cast

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.backends.base import Channel
from harness.core.errors import MachineError

Message = dict[str, Any]

_ANSWER_PATIENCE = 60.0  # also covers the 30 s for which a supervisor tries to kill

_PIECE = 1 << 15


def writes_in(output: Message) -> Iterator[tuple[int, bytes]]:
    """Splits an `output` message into (pid, bytes), in the order of writing."""
    data, start = output["data"], 0
    for pid, size in zip(output["pids"], output["sizes"], strict=True):
        yield pid, data[start : start + size]
        start += size


class Node:
    """The harness's handle on one supervisor.

    It passes the supervisor's messages on, and a last one of kind `lost` when they end.
    """

    def __init__(self, channel: Channel, on_message: Callable[[Message], None]) -> None:
        self._channel = channel
        self._on_message = on_message
        self._questions: dict[int, asyncio.Future[Message | None]] = {}
        self._numbers = itertools.count()
        self._last_message: Message | None = None
        self._listener = asyncio.create_task(self._listen())

    def request(self, kind: str, **fields: Any) -> None:
        self._channel.send(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    async def inspect(self) -> Message:
        """The node's live `pids`, their listening `ports`, and the new files in its `shm`."""
        return await self.ask("inspect")

    async def ask(self, kind: str, extra_seconds: float = 0, **fields: Any) -> Message:
        number = next(self._numbers)
        answer: Message | None = None
        if not self._listener.done():
            future = self._questions[number] = asyncio.get_running_loop().create_future()
            self.request(kind, question=number, **fields)
            try:
                await asyncio.wait([future], timeout=_ANSWER_PATIENCE + extra_seconds)
            finally:
                del self._questions[number]
            answer = future.result() if future.done() else None
        if answer is None:
            raise MachineError("a node's supervisor does not answer")
        if "error" in answer:
            raise MachineError(answer["error"])
        return answer

    async def close(self) -> None:
        """Kill what is left, read its last output, and take the node down."""
        has_left_unasked = self._listener.done()
        self._channel.end_input()
        await asyncio.wait([self._listener], timeout=_ANSWER_PATIENCE)
        self._listener.cancel()
        await asyncio.wait([self._listener])
        errors = (await self._channel.destroy()).strip()
        if not self._listener.cancelled():
            self._listener.result()
        if self._last_message is None:
            raise MachineError(f"a node's supervisor was lost: {errors[-1000:] or 'no message'}")
        if (name := self._last_message["signal"]) or has_left_unasked:
            cause = name or "the loss of its input"
            raise MachineError(f"a node's supervisor was ended from outside, by {cause}")
        if pids := self._last_message["unkillable"]:
            raise MachineError(f"processes {pids} survive SIGKILL; the GPU driver may be stuck")

    async def _listen(self) -> None:
        try:
            async for message in _messages(self._channel.output()):
                self._dispatch(message)
        finally:
            for number in self._questions:
                self._settle(number, None)
            self._on_message({"kind": "lost"})

    def _settle(self, number: int, answer: Message | None) -> None:
        if (future := self._questions.get(number)) and not future.done():
            future.set_result(answer)

    def _dispatch(self, message: Message) -> None:
        if message["kind"] == "answer":
            self._settle(message["question"], message)
        elif message["kind"] == "finished":
            self._last_message = message
        else:
            if message["kind"] == "process":
                self._channel.saw_process(message["pid"])
            self._on_message(message)


async def _messages(stream: AsyncIterator[bytes]) -> AsyncIterator[Message]:
    pending, size = bytearray(), 0
    message: Message | None = None  # while its bytes are still coming
    async for data in stream:
        pending += data
        while True:
            if message is None:
                if not (end := pending.find(b"\n") + 1):
                    break
                message = json.loads(pending[:end])
                size = sum(message["sizes"]) + 1 if message["kind"] == "output" else 0
                del pending[:end]
            if len(pending) < size:
                break
            if size:
                message["data"] = bytes(memoryview(pending)[: size - 1])
                del pending[:size]
            yield message
            message = None


class Tunnel:
    """A loopback port of this host that leads to a node's port, through supervisor/relay.py."""

    def __init__(self, node: Node, port: int) -> None:
        self._node, self._port = node, port
        self._numbers = itertools.count()
        self._clients: dict[int, asyncio.Transport] = {}
        self._server: asyncio.Server | None = None

    async def open(self) -> int:
        """Starts listening, and returns the port on this host."""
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
        return _TunnelConnection(number, self._clients, tell)


class _TunnelConnection(asyncio.Protocol):
    """One client of a tunnel, whose bytes become requests to the supervisor."""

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
