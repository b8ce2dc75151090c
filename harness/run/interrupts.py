"""Ctrl-C, SIGTERM and SIGHUP: the work stops, and the clean-up still runs to its end."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """A KeyboardInterrupt, so that pytest ends its session in its usual way."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.number = number


@contextmanager
def _handling(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    # Under nohup SIGHUP is ignored, and stays so.
    wanted = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    previous = {n: signal.signal(n, lambda number, _: handler(number)) for n in wanted}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def signals_interrupt() -> Iterator[None]:
    def interrupt(number: int) -> None:
        raise Interrupted(number)

    with _handling(interrupt):
        yield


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

        with _handling(cancel):
            try:
                with suppress(asyncio.CancelledError):
                    await task
            finally:
                await clean_up()

    try:
        asyncio.run(main())
    finally:
        if received:
            raise Interrupted(received[0])
