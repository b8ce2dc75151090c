"""Sending a batch of requests on time, and no more of them at once than it allows."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from harness.scenario.requests import Batch, Request


class _Failed(Exception):
    """A request has failed, which cancels the others of its batch."""


async def send_batch(batch: Batch, send: Callable[[Request], Awaitable[bool]]) -> bool:
    """Sends the batch and says whether all went well. The first failure ends the rest."""
    began = time.monotonic()
    slots = asyncio.Semaphore(batch.concurrency) if batch.concurrency else None

    async def send_one(request: Request) -> None:
        if not await send(request):
            raise _Failed
        if slots:
            slots.release()

    try:
        async with asyncio.TaskGroup() as group:
            for request in batch.requests:
                if (wait := began + request.at - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                if slots:
                    await slots.acquire()
                group.create_task(send_one(request))
                if batch.duration and time.monotonic() - began >= batch.duration:
                    break
    except ExceptionGroup as errors:
        for error in errors.exceptions:
            if not isinstance(error, _Failed):
                raise error from None
        return False
    return True


async def cancel(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancels the tasks and waits until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
