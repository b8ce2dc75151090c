"""Recording what shows that KV caches travel from prefill to decode, and are freed afterwards."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import cycle, islice, product
from typing import Literal

from harness.analysis.checks.transfers import has_recomputed
from harness.core.compat import markers, transfer
from harness.core.recording.format import (
    EngineTransferFields,
    EventKind,
    RequestLabels,
    RequestStage,
)
from harness.core.response import Response
from harness.core.topology import DECODE, PREFILL
from harness.run.deployment import Deployment, RunningService
from harness.run.load import patterns
from harness.run.load.polling import COUNTER_PATIENCE, POLL, poll
from harness.run.routing import Endpoint, Route, RoutingClient, of_role, routes_to
from harness.scenario.requests import Request
from harness.scenario.schema import Scenario

PROMPT_TOKENS = 600  # two whole chunks for a connector that moves 256 tokens at a time
_MOST_PAIRS = 64
_WARM_BATCH = 3
_COMPARED = 2  # of the prompts of `outputs`
_RETRY_AFTER = 0.5  # seconds
_STEP_EVERY = 1.0  # seconds
LEASE_GRACE = 10.0  # seconds for an engine to notice that a lease has ended
_ROUNDING = 1e-9
_SOURCES = {
    "transferred": transfer.TRANSFERRED,
    "cached": transfer.CACHED,
    "computed": transfer.COMPUTED,
}
_GAUGES = (markers.KV_CACHE_USAGE, markers.RUNNING_REQUESTS_METRIC, markers.WAITING_REQUESTS_METRIC)
_COUNTERS = {
    markers.FIRST_TOKENS: "prompts",
    markers.EXPIRED_TRANSFERS: "expired",
    markers.FAILED_TRANSFERS: "failed",
    markers.FAILED_NOTIFICATIONS: "failed",
}

Over = Literal["pairs", "router", "load", "restart"]
_Counts = dict[tuple[str, int], Counter[str]]  # by server and DP rank


class Transfers:
    """Sends the requests that only a case with roles has. A boolean says whether all went well."""

    def __init__(self, deployment: Deployment, client: RoutingClient, scenario: Scenario) -> None:
        self._deployment, self._client, self._scenario = deployment, client, scenario
        self._chance = random.Random(f"{scenario.seed}/transfers")
        self._idle_usage: dict[str, float] = {}  # by server; some models keep blocks for good
        self._routed_to: set[str] = set()
        self.last_progress = 0.0
        self.in_flight = 0

    async def prove(self, newcomer: RunningService | None = None) -> bool:
        """Sends a prompt from each prefill engine to each decode engine, or those of one server."""
        endpoints = self._client.endpoints
        for service in dict.fromkeys(one.service for one in endpoints if one.service.is_running):
            if service.name not in self._idle_usage:
                self._idle_usage[service.name] = (await self._held_by(service))[0] or 0
        sides = [routes_to(of_role(endpoints, role)) for role in (PREFILL, DECODE)]
        pairs = [p for p in product(*sides) if newcomer in (None, *(r.endpoint.service for r in p))]
        if len(pairs) > _MOST_PAIRS:  # then each engine takes part at least once
            pairs = list(islice(zip(*map(cycle, sides), strict=False), max(map(len, sides))))
        requests = await self.fresh_requests(len(pairs))
        answers = (
            self._client.through(prefiller, decoder, request, self._note_progress)
            for (prefiller, decoder), request in zip(pairs, requests, strict=True)
        )
        sent: list[Awaitable[bool]] = [self.recorded(answer, "transfer") for answer in answers]
        sent += [one for pair in pairs for one in self._to_compare(*pair)]
        return await self._counted("restart" if newcomer else "pairs", sent)

    async def prove_router(self) -> bool:
        """A router can leave out the prefill step, and every answer is then still right."""
        return await self._counted("router", await self._through_router("transfer"))

    async def retry_router(self, seconds: float, newcomer: RunningService | None = None) -> bool:
        """After a fault, a router may need some tries to learn which servers it has.

        Only the last try counts. It has to reach a restarted server that it used before.
        """
        deadline, server = self._deployment.now() + seconds, newcomer and newcomer.plan.server
        is_due = bool(server and replace(server, is_restarted=False).name in self._routed_to)
        while True:
            is_last = self._deployment.now() > deadline or not self._deployment.frontend.is_running
            before, sent = (
                await self._read(),
                await self._through_router("survivor" if is_last else "retry"),
            )
            if all(await asyncio.gather(*sent)):
                engines = await self._gains(before, len(sent))
                has_reached = not is_due or any(
                    one["prompts"] for one in engines if server and one["server"] == server.name
                )
                with_nixl = {one.name: one.plan.uses_nixl for one in self._deployment.services}
                has_fetched = not any(
                    has_recomputed(one, with_nixl[one["server"]], is_long=True)
                    for one in _of_decoders(engines)
                )
                if is_last or (has_reached and has_fetched):
                    self._deployment.record(EventKind.TRANSFERS, over="router", engines=engines)
                    return has_reached
            if is_last:
                return False
            await asyncio.sleep(_RETRY_AFTER)

    async def _through_router(self, stage: RequestStage) -> list[Awaitable[bool]]:
        sides = (routes_to(of_role(self._client.endpoints, role)) for role in (PREFILL, DECODE))
        requests = await self.fresh_requests(2 * max(map(len, sides)))
        answers = (self._client.complete(request, self._note_progress) for request in requests)
        return [self.recorded(answer, stage) for answer in answers]

    def _to_compare(self, prefiller: Route, decoder: Route) -> list[Awaitable[bool]]:
        """Gives the requests whose answers have to be the same before and after a fault."""
        outputs, sent = self._scenario.outputs, list[Awaitable[bool]]()
        prompts = patterns.padded(outputs)[:_COMPARED] if outputs and self._scenario.fault else []
        for number, prompt in enumerate(prompts):
            assert outputs
            salt = {"cache_salt": f"{self._chance.getrandbits(64):x}"}
            request = Request(
                patterns.greedy_body(prompt, outputs.tokens) | salt, wants_logprobs=True
            )
            answer = self._client.through(prefiller, decoder, request, self._note_progress)
            sent.append(self.recorded(answer, "transfer", number))
        return sent

    async def fresh_requests(self, count: int) -> list[Request]:
        """Makes requests whose prompts no cache has seen."""
        context = await self._client.longest_context() or PROMPT_TOKENS
        length = max(1, min(PROMPT_TOKENS, context - 4))
        return [patterns.fresh(self._chance, length) for _ in range(count)]

    @asynccontextmanager
    async def counting(self, over: Over, prompts: int = 0) -> AsyncIterator[list[bool]]:
        """Records what the engines count within the block, unless False is added to the list."""
        before, goes_on = await self._read(), list[bool]()
        yield goes_on
        if not all(goes_on):
            return
        engines = await self._gains(before, prompts)
        if over in ("router", "load"):
            self._routed_to |= {one["server"] for one in engines if one["prompts"]}
        self._deployment.record(EventKind.TRANSFERS, over=over, engines=engines)

    async def _gains(self, before: _Counts, prompts: int) -> list[EngineTransferFields]:
        """Waits until the decoders have counted so many more prompts, since counters trail."""

        async def gains() -> list[EngineTransferFields]:
            now = await self._read()
            return [_fields(*key, now[key] - before.get(key, Counter())) for key in now]

        def has_all(engines: list[EngineTransferFields]) -> bool:
            return sum(one["prompts"] for one in _of_decoders(engines)) >= prompts

        return await poll(gains, has_all, COUNTER_PATIENCE)

    async def wait_for_blocks(self, services: Sequence[RunningService]) -> bool:
        """Waits for as long as the longest lease, until these servers hold no request's blocks."""
        leases = (service.plan.kv_lease or 0 for service in self._deployment.services)
        limit = max(leases) + LEASE_GRACE
        return all(await asyncio.gather(*(self._wait_for_blocks(one, limit) for one in services)))

    async def warm_up(self) -> bool:
        """Has every engine compile its log-probabilities, for one request and for several.

        A decoder that compiles sends no heartbeats, and the leases of waiting requests run out.
        """
        servers = [one for one in self._deployment.services if one.is_running]
        for count in (1, _WARM_BATCH):
            steps = (self.step_engines(one, "startup", True) for one in servers * count)
            if not all(await asyncio.gather(*steps)):
                return False
        return True

    async def step_engines(
        self, service: RunningService, stage: RequestStage, with_logprobs: bool = False
    ) -> bool:
        """Sends each engine of a server a request that needs no other server."""
        routes = routes_to(one for one in self._client.endpoints if one.service is service)
        request = patterns.of_one_token(with_logprobs)
        answers = (self._client.through(None, r, request, self._note_progress) for r in routes)
        return all(await asyncio.gather(*(self.recorded(answer, stage) for answer in answers)))

    async def recorded(
        self, answer: Awaitable[Response], stage: RequestStage, prompt: int | None = None
    ) -> bool:
        if not self.in_flight:
            self._note_progress()
        self.in_flight += 1
        try:
            result = await answer
        finally:
            self.in_flight -= 1
        labels = RequestLabels(stage=stage)
        if prompt is not None:
            labels["prompt"] = prompt
        self._deployment.record(EventKind.REQUEST, **labels, engine=None, **result.fields)
        return result.error is None

    async def _counted(self, over: Over, sent: Sequence[Awaitable[bool]]) -> bool:
        async with self.counting(over, len(sent)) as goes_on:
            goes_on += await asyncio.gather(*sent)
        return all(goes_on)

    async def _wait_for_blocks(self, service: RunningService, limit: float) -> bool:
        """Only an engine's step ends a lease and sets the gauges, so it is given some."""
        began = stepped = time.monotonic()
        while True:
            usage, requests = await self._held_by(service)
            if usage is not None:
                usage = max(0, usage - self._idle_usage.get(service.name, 0))
                usage = 0 if usage < _ROUNDING else usage
            seconds = time.monotonic() - began
            if not (usage or requests) or seconds > limit:
                break
            if time.monotonic() > stepped + _STEP_EVERY:
                if not await self.step_engines(service, "gauges"):
                    return False
                stepped = time.monotonic()
            await asyncio.sleep(4 * POLL)
        self._deployment.record(
            EventKind.HELD_BLOCKS,
            server=service.name,
            kv_usage=usage,
            requests=requests,
            seconds=round(seconds, 3),
        )
        return True

    async def _held_by(self, service: RunningService) -> tuple[float | None, int]:
        own = (one for one in self._client.endpoints if one.service is service)
        answers = await asyncio.gather(*(one.client.samples(*_GAUGES) for one in own))
        samples = [
            sample for answer in answers for sample in answer or () if sample.name in _GAUGES
        ]
        usages = [s.value for s in samples if s.name == markers.KV_CACHE_USAGE]
        requests = sum(int(s.value) for s in samples if s.name != markers.KV_CACHE_USAGE)
        return max(usages) if usages and all(answers) else None, requests

    async def _read(self) -> _Counts:
        running = [one for one in self._client.endpoints if one.service.is_running]
        found: _Counts = {}
        for own in await asyncio.gather(*map(_counts_of, running)):
            found |= own
        return found

    def _note_progress(self) -> None:
        self.last_progress = self._deployment.now()


async def _counts_of(endpoint: Endpoint) -> _Counts:
    """Leaves out an engine that does not say where its prompt tokens come from."""
    found: _Counts = defaultdict(Counter)
    sources = {label: name for name, label in _SOURCES.items()}
    samples = await endpoint.client.samples(markers.PROMPT_TOKEN_SOURCES_METRIC, *_COUNTERS)
    for sample in samples or ():
        is_source = sample.name == markers.PROMPT_TOKEN_SOURCES_METRIC
        name = (
            sources.get(sample.labels.get("source", ""))
            if is_source
            else _COUNTERS.get(sample.name)
        )
        if name and (engine := sample.labels.get("engine", "")).isdecimal():
            found[endpoint.service.name, int(engine)][name] += int(sample.value)
    return {key: counts for key, counts in found.items() if counts.keys() >= _SOURCES.keys()}


def _of_decoders(engines: list[EngineTransferFields]) -> list[EngineTransferFields]:
    return [one for one in engines if one["server"].startswith(DECODE)]


def _fields(server: str, engine: int, counts: Counter[str]) -> EngineTransferFields:
    return {
        "server": server,
        "engine": engine,
        "prompts": counts["prompts"],
        "transferred": counts["transferred"],
        "cached": counts["cached"],
        "computed": counts["computed"],
        "failed": counts["failed"],
        "expired": counts["expired"],
    }
