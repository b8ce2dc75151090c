"""Sending probes: to the idle server first, and then within the load until a difference repeats."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count
from typing import TYPE_CHECKING, Protocol, Unpack

from harness.core.compat.markers import PREEMPTIONS_METRIC, RUNNING_REQUESTS_METRIC
from harness.core.probe_comparison import ProbeComparison
from harness.core.recording.format import EventKind, RequestEvent, RequestLabels
from harness.run.deployment import Deployment
from harness.run.load.patterns import PatternContext
from harness.run.load.probes import KINDS, Probe, Probes
from harness.run.load.sender import cancel, send_batch
from harness.scenario.load import Load
from harness.scenario.requests import Batch, Request

if TYPE_CHECKING:
    from harness.run.load.client import Client

_REPEATS = 3  # after which each kind of probe has been in each place
_POLL = 0.05


class Send(Protocol):
    """Sends a request and records it. Gives its event, or None if the run may not go on."""

    async def __call__(
        self, request: Request, /, **labels: Unpack[RequestLabels]
    ) -> RequestEvent | None: ...


class Prober:
    """Probes one server. A method's boolean says whether the run may go on."""

    def __init__(
        self, deployment: Deployment, client: Client, probes: Probes, tolerance: float
    ) -> None:
        self._deployment, self._client = deployment, client
        self._probes, self._tolerance = probes, tolerance
        self._idle: list[RequestEvent] = []
        self._pins = probes.pins

    async def when_idle(self, send: Send) -> bool:
        async def ask(engine: int | None) -> bool:
            for batch in self._probes.when_idle(engine):
                if not await send_batch(batch, self._keeping(send, self._idle)):
                    return False
            return True

        # Each engine has one request at a time, so they need not wait for each other.
        turns = Batch([Request({}, engine=engine) for engine in dict.fromkeys(self._pins)])
        return await send_batch(turns, lambda turn: ask(turn.engine))

    async def within(self, send: Send, load: Load, context: PatternContext, pattern: int) -> bool:
        """Repeats a pattern until every engine has had each kind of probe, and no doubt is left."""
        answers: list[RequestEvent] = []
        earlier, first_doubt = self._probes.sent.copy(), None
        engines = [load.dp_rank] if load.pattern == "one_rank" else self._pins
        for number in count():
            before = await self._client.by_engine(PREEMPTIONS_METRIC)
            keep = self._keeping(send, answers, pattern)
            for batch in self._probes.mixed_into(load, context, pattern, number):
                if not await send_batch(batch, keep):
                    return False
            await self._note_round(pattern, number, before)
            compared = ProbeComparison([*self._idle, *answers], self._tolerance)
            if compared.wrong and first_doubt is None:
                first_doubt = number
            is_covered = all(self._probes.sent[e] - earlier[e] >= KINDS for e in engines)
            is_settled = first_doubt is None or number - first_doubt >= _REPEATS
            if compared.repeated or (is_covered and is_settled):
                break
        return True

    async def beside(
        self, send: Send, work: Awaitable[int | None], pattern: int
    ) -> tuple[int | None, int]:
        """Probes while a command keeps the server busy. Gives its result and the probes' tokens."""
        command, tokens = asyncio.ensure_future(work), 0
        before, number = await self._client.by_engine(PREEMPTIONS_METRIC), 0
        try:
            while not command.done():
                if running := sum((await self._client.by_engine(RUNNING_REQUESTS_METRIC)).values()):
                    answers: list[RequestEvent] = []
                    probes = [self._probes.next(pin, pattern, number) for pin in self._pins]
                    for probe in probes:
                        probe.labels["in_flight"] = running + len(probes)
                    may_go_on = await send_batch(Batch(probes), self._keeping(send, answers))
                    tokens += sum(answer.fields["tokens"] or 0 for answer in answers)
                    number += 1
                    if not may_go_on:
                        break
                # Ever longer, so that a long command gets few.
                await asyncio.wait([command], timeout=_POLL * (1 + number))
            await self._note_round(pattern, number, before)
            return await command, tokens
        finally:
            await cancel([command])

    def _keeping(
        self, send: Send, kept: list[RequestEvent], pattern: int = 0
    ) -> Callable[[Request], Awaitable[bool]]:
        async def send_one(request: Request) -> bool:
            if not isinstance(request, Probe):
                return await send(request, stage="rerun", pattern=pattern) is not None
            event = await send(request, **request.labels)
            if event:
                kept.append(event)
            return event is not None

        return send_one

    async def _note_round(self, pattern: int, number: int, before: dict[int, int]) -> None:
        after = await self._client.by_engine(PREEMPTIONS_METRIC)
        gain = sum(after.values()) - sum(before.values()) if before and after else None
        self._deployment.record(EventKind.PROBED, pattern=pattern, round=number, preemptions=gain)
