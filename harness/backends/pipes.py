"""A supervisor on another machine, whose standard streams a client such as ssh carries."""

import asyncio
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Self

from harness.core.debug import debug_command

HELLO = b'{"kind": "hello"}\n'
EXIT_PATIENCE = 5.0
_BUFFER = 1 << 20

# Gets the client's exit code and error output once it has ended. It raises Evicted if the node was
# lost, and otherwise returns what of that output is worth showing.
Explain = Callable[[int, str], str]


class PipeChannel:
    """The standard streams of a supervisor, as those of this host's client processes."""

    def __init__(
        self, sender: Process, receiver: Process, errors: IO[bytes], explain: Explain
    ) -> None:
        assert sender.stdin and receiver.stdout
        self._sender, self._receiver = sender, receiver
        self._stdin, self._stdout = sender.stdin, receiver.stdout
        self._errors, self._explain = errors, explain
        self._is_greeted = False

    @classmethod
    async def open(
        cls,
        command: Sequence[str],
        explain: Explain,
        env: Mapping[str, str] | None = None,
        sending: Sequence[str] | None = None,
    ) -> Self:
        """Starts the client. With `sending`, that second one carries the input."""
        errors = tempfile.TemporaryFile()  # noqa: SIM115 - `destroy` closes it

        async def start(words: Sequence[str], sends: bool, receives: bool) -> Process:
            debug_command(words)
            return await asyncio.create_subprocess_exec(
                *words,
                stdin=PIPE if sends else asyncio.subprocess.DEVNULL,
                stdout=PIPE if receives else asyncio.subprocess.DEVNULL,
                stderr=errors,
                env=env,
                limit=_BUFFER,
                start_new_session=True,  # out of reach of Ctrl-C, which is the harness's to handle
            )

        sender = await start(sending, True, False) if sending else None
        receiver = await start(command, not sender, True)
        return cls(sender or receiver, receiver, errors, explain)

    def send(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def end_input(self) -> None:
        self._stdin.close()

    async def greeting(self) -> None:
        """Waits until the supervisor runs, or its client has ended."""
        # A login script or a site's task prolog may print first.
        while not self._is_greeted:
            line = await self._stdout.readline()
            self._is_greeted = not line or line.endswith(HELLO)

    def cut(self) -> None:
        """Gives up a connection that would otherwise only fall silent."""
        for client in {self._sender, self._receiver}:
            with suppress(ProcessLookupError):
                client.kill()

    async def output(self) -> AsyncIterator[bytes]:
        await self.greeting()
        while data := await self._stdout.read(_BUFFER):
            yield data

    def saw_process(self, pid: int) -> None:
        """Its pid means nothing on this host."""

    async def destroy(self) -> str:
        self.end_input()
        await asyncio.gather(self._drain(), *map(_end, {self._sender, self._receiver}))
        with self._errors as file:
            file.seek(0)
            errors = file.read().decode(errors="replace")
        code = self._receiver.returncode
        return await asyncio.to_thread(self._explain, -1 if code is None else code, errors)

    async def _drain(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(3 * EXIT_PATIENCE):
                await self._stdout.read()


async def _end(client: Process) -> None:
    for means in (None, client.terminate, client.kill):
        with suppress(TimeoutError, ProcessLookupError):
            if means:
                means()
            async with asyncio.timeout(EXIT_PATIENCE):
                await client.wait()
            return
