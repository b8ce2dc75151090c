"""The hosts of `ssh-hosts`: what each has, and which of them cannot be used."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import TypeVar

from pydantic import TypeAdapter

from harness.backends.ssh.connection import Connection, NotInstalled, connected
from harness.core import downloads
from harness.core.errors import MachineError, UsageError
from harness.core.gpus import Gpu
from harness.scenario.settings import Settings

_Answer = TypeVar("_Answer")
_AT_ONCE = 16


@dataclass(frozen=True)
class Machine:
    """A host as it describes itself."""

    host: str  # as `ssh` takes it
    identity: str  # the same under any of its names
    address: str  # at which its sshd was reached
    cores: int
    gpus: tuple[Gpu, ...]
    idle: int  # GPUs, or cores, that nobody holds or waits for
    docker: str | None  # the engine's version


_MACHINE = TypeAdapter(Machine)


def require_hosts(settings: Settings) -> None:
    if not settings.ssh_hosts:
        raise UsageError("the ssh runtime needs `ssh-hosts` in [tool.vllm-harness]")


@contextmanager
def first_that_answers(settings: Settings) -> Iterator[Connection]:
    errors = []
    with ExitStack() as stack:
        for host in settings.ssh_hosts:
            try:
                connection = stack.enter_context(connected(settings, host))
            except MachineError as error:
                errors.append(str(error))
            else:
                yield connection
                return
    raise MachineError("; ".join(errors))


def describe(settings: Settings, device: str, host: str, may_install: bool = True) -> Machine:
    """Raises NotInstalled in a dry run, or without `may_install`, if the host has no copy yet."""
    try:
        with connected(settings, host, may_install) as connection:
            found = connection.call("describe", device=device)
    except NotInstalled:
        downloads.note(f"on {host}, the harness and its dependencies")
        raise
    return _MACHINE.validate_python(found | {"host": host})


def ask_each(
    hosts: Iterable[str], ask: Callable[[str], _Answer]
) -> dict[str, _Answer | MachineError]:
    """Asks the hosts side by side. An interrupt does not wait for them."""

    def answer(host: str) -> _Answer | MachineError:
        try:
            return ask(host)
        except MachineError as error:
            return error

    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        asked = {host: pool.submit(copy_context().run, answer, host) for host in hosts}
        return {host: future.result() for host, future in asked.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
