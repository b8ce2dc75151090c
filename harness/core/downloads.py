"""What a run has to download or install, and the mode in which that is only noted."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from harness.core.target import Target


class Download(NamedTuple):
    """Something that is not on this machine yet."""

    what: str
    bytes: int | None = None


class NotInstalled(Exception):
    """A dry run has come to a vLLM that a real one would install now."""

    def __init__(self, what: str, expected: Target) -> None:
        super().__init__(what)
        self.expected = expected


_noted: ContextVar[list[Download] | None] = ContextVar("downloads", default=None)


@contextmanager
def only_noted() -> Iterator[list[Download]]:
    """Within the block, each download goes into the list and is not made."""
    token = _noted.set(noted := list[Download]())
    try:
        yield noted
    finally:
        _noted.reset(token)


def is_dry_run() -> bool:
    return _noted.get() is not None


def note(what: str, size: int | None = None) -> None:
    if (noted := _noted.get()) is not None and Download(what, size) not in noted:
        noted.append(Download(what, size))


def before_installing(what: str, expected: Target) -> None:
    """Raises NotInstalled in a dry run. `expected` is all that is known of the result.

    `what` is that which would be downloaded, and is empty for a patched copy.
    """
    if is_dry_run():
        raise NotInstalled(what, expected)
