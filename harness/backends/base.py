"""The interface of a runtime, which starts a node's supervisor with or without a container."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Protocol

from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds

SUPERVISOR_FOLDER = Path(__file__).parent / "agent" / "supervisor"


class Evicted(MachineError):
    """The cluster took its devices back, and with them whatever vLLM was doing."""


class Channel(Protocol):
    """The standard streams of one supervisor."""

    def send(self, data: bytes) -> None: ...

    def end_input(self) -> None: ...

    def output(self) -> AsyncIterator[bytes]: ...

    def saw_process(self, pid: int) -> None:
        """A descendant, for `destroy` to end if the supervisor cannot."""

    async def destroy(self) -> str:
        """Leave nothing running, and return the supervisor's own error output.

        Raises Evicted if the node did not have its devices to the end.
        """


class Runtime(Protocol):
    """Starts processes on devices that are already reserved, with or without a container."""

    name: str  # recorded in the manifest, and given as --runtime to repeat the run

    async def start(self, needs: NodeNeeds) -> Channel:
        """Start a supervisor."""

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        """Run a short script where a node would run, and return what it prints."""


def supervisor_command(python: str, parent_folder: str, module: str = "main") -> list[str]:
    """Returns the command that runs a module of the supervisor, isolated from site packages."""
    bootstrap = (
        f"import sys; sys.path.append(sys.argv[1]); from supervisor.{module} import main; main()"
    )
    return [python, "-I", "-S", "-B", "-c", bootstrap, parent_folder]
