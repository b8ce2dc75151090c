"""Ctrl-C, SIGTERM, SIGHUP and the deadline: the work stops, but the clean-up does not."""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

DEADLINE = signal.SIGUSR2  # not SIGALRM, which pytest-timeout uses
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, DEADLINE)


class Interrupted(KeyboardInterrupt):
    """A signal or the deadline. It is a KeyboardInterrupt, so pytest ends its session as usual."""

    def __init__(self, number: int) -> None:
        cause = "the run's deadline" if number == DEADLINE else signal.Signals(number).name
        super().__init__(f"stopped by {cause}")
        self.number = number


@contextmanager
def suppress_deadline() -> Iterator[None]:
    """Lets the run's deadline end the block quietly. Any other interrupt goes on."""
    try:
        yield
    except Interrupted as interrupt:
        if interrupt.number != DEADLINE:
            raise


class DeferredInterrupt:
    """A block that runs to its end after an interrupt in one of its steps, and then raises it.

    The deadline is not raised, since the remaining cases still have to be listed.
    """

    def __init__(self) -> None:
        self._caught: KeyboardInterrupt | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._caught and not error:
            with suppress_deadline():
                raise self._caught

    @property
    def is_pending(self) -> bool:
        return self._caught is not None

    @contextmanager
    def step(self) -> Iterator[None]:
        """An interrupt ends this step, and the code after it still runs."""
        try:
            yield
        except KeyboardInterrupt as interrupt:
            self._caught = interrupt


@contextmanager
def handling_signals(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    # Under nohup SIGHUP is ignored, and stays so.
    handled = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    previous = {n: signal.signal(n, lambda number, _: handler(number)) for n in handled}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def signals_interrupt(deadline: float | None = None) -> Iterator[None]:
    """Raises Interrupted within the block on a signal, or at the deadline (a Unix time)."""

    def interrupt(number: int) -> None:
        raise Interrupted(number)

    with handling_signals(interrupt):
        if deadline is None:
            yield
            return
        if (left := deadline - time.time()) <= 0:
            interrupt(DEADLINE)
        timer = threading.Timer(left, signal.pthread_kill, (threading.get_ident(), DEADLINE))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def run_then_clean_up(
    work: Callable[[], Coroutine[Any, Any, None]], clean_up: Callable[[], Awaitable[None]]
) -> None:
    """A signal cancels `work`, never `clean_up`, and is raised as Interrupted afterwards."""
    received: list[int] = []

    async def main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work())

        def cancel(number: int) -> None:
            if not received:
                loop.call_soon_threadsafe(task.cancel)
            received.append(number)

        with handling_signals(cancel):
            try:
                with suppress(asyncio.CancelledError):
                    await task
            finally:
                await clean_up()

    try:
        asyncio.run(main())
    finally:
        if received:
            raise Interrupted(next((n for n in received if n != DEADLINE), DEADLINE))
