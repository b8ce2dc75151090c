"""The rows at the foot of a terminal that are redrawn in place, below all that is printed.

One process draws. Its forked children send it their rows and whatever they print.
"""

import json
import logging
import os
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, TextIO, cast

from harness.core.text import logger, printable

if TYPE_CHECKING:
    from rich.live import Live

_REDRAW = 0.25
_THROUGH_A_PIPE = 1.0
_SILENCE_OF_THE_DEAD = 3.0  # a child renews its rows, since a killed one cannot take them back
_PIECE = 4096  # characters of a child's text in one packet
_LONGEST_PACKET = 1 << 16

_view: "_View | None" = None


@contextmanager
def live_view() -> Iterator[None]:
    """Lets `show_rows` draw within the block, if someone watches standard error on a terminal."""
    global _view
    # Buildkite, for one, runs its jobs on a terminal.
    is_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    can_draw = sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    is_ours = not logger.handlers and logger.isEnabledFor(logging.INFO)
    if _view or is_ci or not (can_draw and is_ours):
        yield
        return
    with ExitStack() as undo:
        view = _View(sys.stderr)
        undo.callback(view.close)
        undo.enter_context(redirect_stderr(cast(TextIO, _Above(view, sys.stderr))))
        undo.enter_context(redirect_stdout(cast(TextIO, _Above(view, sys.stdout))))
        _view = view
        try:
            yield
        finally:
            _view = None


def is_live() -> bool:
    return _view is not None


def show_rows(key: str, text: str) -> None:
    """Replaces the rows that this process shows under a key. Empty text removes them."""
    if _view:
        _view.show(key, printable(text))


class _View:
    def __init__(self, terminal: TextIO) -> None:
        import socket  # `diagnose` answers sooner without it

        self._terminal, self._owner = terminal, os.getpid()
        self._rows: dict[tuple[int, str], tuple[str, float]] = {}  # each with its last renewal
        self._drawn, self._is_in_a_line = "", False
        self._hidden_until = 0.0
        self.lock = threading.RLock()
        self._inbox, self._outbox = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._inbox.setblocking(False)
        self._outbox.setblocking(True)  # whatever default timeout a test suite has set
        self._is_closed = False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def show(self, key: str, text: str) -> None:
        if os.getpid() != self._owner:
            self._send(key, text[:_PIECE])
            return
        with self.lock:
            self._set((self._owner, key), text)
            self._draw()

    def write(self, stream: TextIO, text: str) -> None:
        if os.getpid() != self._owner:
            for piece in (text[at : at + _PIECE] for at in range(0, len(text), _PIECE)):
                if not (stream.isatty() and self._send(None, piece)):
                    stream.write(piece)
            return
        with self.lock:
            self._receive()  # what a child said before it ended comes before its verdict
            self._print(stream, text)
            self._draw()

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self.lock:
            self._is_closed = True
            self._receive()
            self._erase()
        self._send("", "")  # wakes the listener
        self._listener.join()
        self._inbox.close()
        self._outbox.close()

    def leave_to_parent(self) -> None:
        self.lock = threading.RLock()
        self._inbox.close()  # so that sending fails once the parent has gone

    @cached_property
    def _live(self) -> "Live":
        from rich.console import Console  # slow to import, and most commands never wait
        from rich.live import Live

        console = Console(file=self._terminal, force_terminal=True, force_interactive=True)
        return Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,  # it would end up on standard error
            redirect_stderr=False,
        )

    def _send(self, key: str | None, text: str) -> bool:
        with suppress(OSError):
            return bool(self._outbox.send(json.dumps([os.getpid(), key, text]).encode()))
        return False

    def _listen(self) -> None:
        while not self._is_closed:
            select.select([self._inbox], [], [], _REDRAW)
            with self.lock, suppress(OSError):  # children must not block on a lost terminal
                self._receive()
                self._draw()

    def _receive(self) -> None:
        with suppress(BlockingIOError):
            while packet := self._inbox.recv(_LONGEST_PACKET):
                pid, key, text = json.loads(packet)
                if key is None:
                    self._print(self._terminal, text)
                else:
                    self._set((pid, key), text)

    def _set(self, key: tuple[int, str], text: str) -> None:
        self._rows[key] = (text, time.monotonic())
        if not text:
            del self._rows[key]

    def _print(self, stream: TextIO, text: str) -> None:
        if text:
            self._erase()
            stream.write(text)
            stream.flush()
            if stream.isatty():
                self._is_in_a_line = not text.endswith("\n")
            else:  # `tee` prints it a moment later, and a redraw would erase it
                self._hidden_until = time.monotonic() + _THROUGH_A_PIPE

    def _draw(self) -> None:
        now = time.monotonic()
        oldest = now - _SILENCE_OF_THE_DEAD
        self._rows = {
            key: row for key, row in self._rows.items() if key[0] == self._owner or row[1] > oldest
        }
        text = "\n".join(text for _, (text, _) in sorted(self._rows.items()))
        if not text or self._is_in_a_line or self._is_closed or now < self._hidden_until:
            self._erase()
        elif text != self._drawn:
            from rich.text import Text

            with suppress(OSError):
                # Rows that scroll off the screen could not be erased.
                rows = text.split("\n")[-max(1, self._live.console.height - 1) :]
                self._live.update(Text("\n".join(rows), no_wrap=True, overflow="ellipsis"))
                self._drawn = text
                self._live.start()
                self._live.console.show_cursor()  # a kill or Ctrl-Z would leave it hidden
                self._live.refresh()

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = ""
            with suppress(OSError):
                self._live.stop()
            del self._live  # it would take its old height for rows to erase


class _Above:
    """A stream whose text goes above the view."""

    def __init__(self, view: _View, stream: TextIO) -> None:
        self._view, self._stream = view, stream

    def write(self, text: str) -> int:
        self._view.write(self._stream, text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


# A fork in the middle of a redraw would leave the child with locks that nobody releases.
os.register_at_fork(
    before=lambda: _view.lock.acquire() if _view else None,
    after_in_parent=lambda: _view.lock.release() if _view else None,
    after_in_child=lambda: _view.leave_to_parent() if _view else None,
)
