"""Reading something again until it is as expected, since counters trail what they count."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

POLL = 0.05  # seconds
COUNTER_PATIENCE = 5.0

_T = TypeVar("_T")


async def poll(
    read: Callable[[], Awaitable[_T]], is_done: Callable[[_T], object], seconds: float
) -> _T:
    """Gives the first reading that `is_done` accepts, or else the one after so many seconds."""
    deadline = time.monotonic() + seconds
    while True:
        reading = await read()
        if is_done(reading) or time.monotonic() > deadline:
            return reading
        await asyncio.sleep(POLL)
