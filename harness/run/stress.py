"""Streams that are open on every engine at the moment of a signal or a fault."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from itertools import cycle, islice
from typing import TYPE_CHECKING, Self

from harness.deploy.deployment import Deployment
from harness.judge.requests import request_failure
from harness.load import patterns
from harness.load.sender import cancel
from harness.record.format import EventKind
from harness.run.known_failures import is_known_failure
from harness.scenario.request import Request
from harness.scenario.schema import Scenario

if TYPE_CHECKING:
    from harness.load.client import Client

_STREAMS = 8
_LAST_BYTES = 1.0  # seconds for a client to notice that its server has gone


class Stress:
    def __init__(self, deployment: Deployment, client: Client, scenario: Scenario) -> None:
        self._deployment, self._client, self._scenario = deployment, client, scenario
        self._streams: list[asyncio.Task[None]] = []
        self._is_flowing = asyncio.Event()
        self._is_ending = False
        self._known_failures = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(self._streams)

    def unfinished(self) -> int:
        return sum(not stream.done() for stream in self._streams)

    async def build_up(self) -> bool:
        """Whether tokens came, and nothing has failed that is not known to."""
        engines, context = self._scenario.parallel.dp, await self._client.longest_context()
        pins = patterns.pins(engines, self._deployment.plan.can_pin_engine)
        for engine in islice(cycle(pins), max(_STREAMS, 2 * engines)):
            name = self._deployment.plan.model_names[0]
            request = patterns.long_stream(engine, context)
            # A server that has stopped cannot be asked whether its tokens had no text.
            body = request.body | {"skip_special_tokens": False}
            request = replace(request, model=name, body=body)
            self._streams.append(asyncio.create_task(self._keep_asking(request)))
        await self._is_flowing.wait()
        return 0 < self.unfinished() == len(self._streams) - self._known_failures

    def send_no_more(self) -> None:
        self._is_ending = True

    async def wind_up(self) -> None:
        if self._streams:
            done, _ = await asyncio.wait(self._streams, timeout=_LAST_BYTES)
            for stream in done:
                stream.result()
        self._deployment.record(EventKind.STRESS_DONE, unfinished=self.unfinished())
        await cancel(self._streams)

    async def _keep_asking(self, request: Request) -> None:
        """Until a request fails, which after a fault every one has to."""
        is_known = False
        try:
            while not self._is_ending:
                result = await self._client.complete(request, self._is_flowing.set)
                fields = result.fields
                self._deployment.record(
                    EventKind.REQUEST, stage="stress", engine=request.engine, **fields
                )
                if result.error or result.finish_reason != "length":
                    folder = self._deployment.recorder.folder
                    is_known = is_known_failure(request_failure(fields), self._scenario, folder)
                    self._known_failures += is_known
                    return
        finally:
            if not is_known or self.unfinished() == 1:  # else another may yet bring a token
                self._is_flowing.set()
