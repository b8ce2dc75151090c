"""The server's counters, which trail the tokens that they count."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from typing import TYPE_CHECKING

from harness.core.compat.markers import (
    FINISHED_REQUESTS_METRIC,
    GENERATED_TOKENS_METRIC,
    HTTP_RESPONSES,
)
from harness.run.load.polling import POLL, poll

if TYPE_CHECKING:
    from harness.run.load.client import Client


class Counters:
    """Reads the server's metrics, and waits up to `patience` seconds for them to catch up."""

    def __init__(
        self, client: Client, patience: float, tokens_metric: str = GENERATED_TOKENS_METRIC
    ) -> None:
        self._client, self._patience, self.tokens_metric = client, patience, tokens_metric

    async def by_engine(self) -> dict[int, int]:
        return await self._client.by_engine(self.tokens_metric)

    async def read(self, metric: str, engine: int | None, expected: int = 0) -> int | None:
        """Reads one engine's count or the total, once it reaches `expected`. None if absent."""

        async def count() -> int | None:
            counts = await self._client.by_engine(metric)
            return sum(counts.values()) if counts and engine is None else counts.get(engine or 0)

        return await poll(count, lambda now: (now or 0) >= expected, self._patience)

    async def generated(self, engine: int | None, expected: int = 0) -> int:
        return await self.read(self.tokens_metric, engine, expected) or 0

    async def gains(self, before: dict[int, int], expected: int) -> list[int]:
        """Gives the tokens that each engine has generated since, or nothing if unknown."""

        async def gains() -> list[int]:
            now = await self.by_engine()
            if now.keys() != before.keys() or sorted(now) != [*range(len(now))]:
                return []
            return [now[engine] - before[engine] for engine in sorted(now)]

        return await poll(gains, lambda now: all(now) or sum(now) >= expected, self._patience)

    async def responses(self) -> Counter[str] | None:
        """Counts responses by class, such as `5xx`, and under `error` the streams that failed."""
        await asyncio.sleep(POLL)  # a response is counted after it has been sent
        samples = await self._client.samples(HTTP_RESPONSES, FINISHED_REQUESTS_METRIC)
        counts: Counter[str] = Counter()
        for sample in samples or ():
            labels, status = sample.labels, f"{sample.labels.get('status', '')[:1]}xx"
            # A client may look for endpoints that vLLM does not have.
            is_work = labels.get("method") == "POST" and labels.get("handler") != "none"
            if labels.get("finished_reason") == "error":
                counts["error"] += int(sample.value)
            elif status == "5xx" or is_work:
                counts[status] += int(sample.value)
        return None if samples is None else counts

    async def errors(self) -> int | None:
        """Counts the requests that have ended with the finish reason `error`."""
        samples = await self._client.samples(FINISHED_REQUESTS_METRIC)
        failed = (s for s in samples or () if s.labels.get("finished_reason") == "error")
        return None if samples is None else sum(int(sample.value) for sample in failed)

    async def settled_total(self) -> int:
        """Waits until the token count is steady, so that a command gets no earlier tokens."""
        earlier, deadline = None, time.monotonic() + 2 * self._patience
        while (total := await self.generated(None, expected=1)) != earlier:
            if time.monotonic() > deadline:  # a server with other clients is never steady
                break
            earlier = total
            await asyncio.sleep(5 * POLL)
        return total
