"""A user's own command under a supervisor, so that nothing of it outlives its run."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from harness.backends.base import Runtime
from harness.backends.node import Message, Node
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds

_SCRIPT = Path(__file__).parent / "agent" / "driver" / "piped.py"


class Task:
    """One command of the user's, run under a supervisor."""

    def __init__(self, runtime: Runtime, needs: NodeNeeds, on_output: Callable[[bytes], None]):
        self._runtime, self._needs, self._on_output = runtime, needs, on_output
        self._node: Node | None = None
        self._pid: int | None = None
        self._ended = asyncio.Event()
        self._code: int | None = None
        self._trouble = "its supervisor was lost"

    async def run(
        self,
        words: Sequence[str],
        env: Mapping[str, str],
        folder: Path,
        seconds: float | None = None,
    ) -> int:
        """Returns the command's exit code. `close` has to follow, however this ends.

        Raises TimeoutError after `seconds`, which begin once the node has been started.
        """
        self._node = Node(await self._runtime.start(self._needs), self._on_message)
        self._node.request(
            "spawn",
            command=[self._needs.python, "-I", "-S", "-c", _SCRIPT.read_text(), *words],
            env=dict(env),
            folder=str(folder),
            private_folders={"HOME": "home"} if self._needs.shares_host else {},
            private_files={},
        )
        async with asyncio.timeout(seconds):
            await self._ended.wait()
        if self._code is None:
            raise MachineError(f"the command did not run to its end: {self._trouble}")
        return self._code

    async def close(self) -> None:
        if self._node:
            await self._node.close()

    def _on_message(self, message: Message) -> None:
        match message["kind"]:
            case "spawned":
                self._pid = message["pid"]
            case "output":
                self._on_output(message["data"])
            case "exit" if message["pid"] == self._pid:
                self._code = message["code"]
                self._ended.set()
            case "failure" | "lost":
                self._trouble = message.get("message", self._trouble)
                self._ended.set()
