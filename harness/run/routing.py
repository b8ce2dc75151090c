"""One client for several API servers: external load balancing, and prefill before decode."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, NamedTuple

from prometheus_client.samples import Sample

from harness.core.compat.transfer import for_prefiller
from harness.core.response import Response
from harness.core.topology import DECODE, PREFILL, ROUTER
from harness.run.deployment import Deployment, RunningService
from harness.run.load.client import Client, Reply
from harness.scenario.requests import Request


@dataclass(frozen=True, eq=False)
class Endpoint:
    """One API server of a running service."""

    service: RunningService
    engines: range  # the DP ranks that it reaches
    client: Client


class Route(NamedTuple):
    """Where one step of a request goes. Without a DP rank, the API server chooses."""

    endpoint: Endpoint
    engine: int | None = None

    @property
    def name(self) -> str:
        return self.endpoint.service.name

    @property
    def header(self) -> int | None:
        """The rank to name in the request, which an API server counts from its own first."""
        engines = self.endpoint.engines
        return None if self.engine is None or len(engines) == 1 else self.engine - engines.start


class Handover(NamedTuple):
    """The end of a request's first step."""

    prefiller: str
    keys: dict[str, Any]  # for the decoder's request
    error: str | None
    seconds: float


class RoutingClient(Client):
    """Does what a router would, or sends to the scenario's own. Metrics come from the decoders.

    Their DP engines are numbered on from replica to replica, and a request may name any of them.
    """

    def __init__(self, deployment: Deployment) -> None:
        plan = deployment.plan
        super().__init__(deployment.frontend.local_port, plan.served_name, plan.api_key)
        self._has_router = deployment.frontend.role == ROUTER
        self.endpoints = [
            Endpoint(service, one.engines, client)
            for service in deployment.services
            for one in service.plan.api_servers
            for client in [Client(service.local_ports[one.port], plan.served_name, plan.api_key)]
        ]
        first = [one for one in self.endpoints if not one.service.plan.starts_later]
        self._decoders = [one for one in first if one.service.role != PREFILL]
        self._engines = routes_to(self._decoders)
        self.first_route = None, Route(self._decoders[0])
        self._next_decoder = cycle(self._decoders)
        self._next_prefiller = cycle([one for one in first if one.service.role == PREFILL])

    async def __aexit__(self, *_: object) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(super().__aexit__, None, None, None)
            for endpoint in self.endpoints:
                stack.push_async_exit(endpoint.client)

    def next_route(self, engine: int | None) -> tuple[Route | None, Route]:
        """Chooses a prefiller, if there are any, and a decoder. Each takes its turn."""
        prefiller = next(self._next_prefiller, None)
        decoder = Route(next(self._next_decoder)) if engine is None else self._engines[engine]
        return Route(prefiller) if prefiller else None, decoder

    async def longest_context(self) -> int | None:
        running = (one for one in self.endpoints if one.service.is_running)
        lengths = await asyncio.gather(*(one.client.longest_context() for one in running))
        return min(filter(None, lengths), default=None)

    async def samples(self, *metrics: str) -> list[Sample] | None:
        answers = await asyncio.gather(*(one.client.samples(*metrics) for one in self._decoders))
        found = []
        for endpoint, samples in zip(self._decoders, answers, strict=True):
            if samples is None:
                return None
            server = endpoint.service.plan.server
            first = server.replica * server.topology.dp if server else 0
            found += [_renumbered(sample, first) for sample in samples]
        return found

    async def call(
        self, method: str, path: str, *, params: dict[str, str] | None = None, json: Any = None
    ) -> list[Reply]:
        """All at once, since the DP engines of an MoE pause and resume only together."""
        calls = (one.client.call(method, path, params=params, json=json) for one in self._decoders)
        return [reply for replies in await asyncio.gather(*calls) for reply in replies]

    async def complete(self, request: Request, on_progress: Callable[[], None]) -> Response:
        if not self._has_router:
            return await self.through(*self.next_route(request.engine), request, on_progress)
        result = await super().complete(request, on_progress)
        result.servers = [ROUTER]
        result.error = result.error and f"through the router: {result.error}"
        return result

    async def through(
        self,
        prefiller: Route | None,
        decoder: Route,
        request: Request,
        on_progress: Callable[[], None],
    ) -> Response:
        handover = prefiller and await self.prefill(prefiller, request)
        if handover and not handover.error:
            on_progress()
        return await self.decode(decoder, request, handover, on_progress)

    async def prefill(self, route: Route, request: Request) -> Handover:
        body = for_prefiller({**request.body, "model": request.model or self._model})
        return await hand_over(route, request.path, body)

    async def decode(
        self,
        route: Route,
        request: Request,
        handover: Handover | None,
        on_progress: Callable[[], None],
    ) -> Response:
        """Takes a request's last step. Its times count from the start of the first."""
        if handover and handover.error:
            result = Response(request.output_tokens, servers=[handover.prefiller])
            result.error, result.seconds = (
                f"in the {PREFILL} step: {handover.error}",
                handover.seconds,
            )
            return result
        body = request.body | (handover.keys if handover else {})
        own = replace(request, body=body, engine=route.header)
        result = await route.endpoint.client.complete(own, on_progress)
        if route.endpoint.service.role:
            result.servers = [handover.prefiller, route.name] if handover else [route.name]
        if handover:
            result.error = result.error and f"in the {DECODE} step: {result.error}"
            result.delay(handover.seconds)
        return result


async def hand_over(route: Route, path: str, body: dict[str, Any]) -> Handover:
    """A connector with a shared store hands nothing over, and its decoder finds the blocks."""
    began = time.monotonic()
    answer, error = await route.endpoint.client.answer(path, body, route.header)
    params = answer.get("kv_transfer_params")
    keys = {"kv_transfer_params": params} if params else {}
    return Handover(route.name, keys, error, round(time.monotonic() - began, 6))


def routes_to(endpoints: Iterable[Endpoint]) -> list[Route]:
    return [Route(endpoint, engine) for endpoint in endpoints for engine in endpoint.engines]


def of_role(endpoints: Sequence[Endpoint], role: str) -> list[Endpoint]:
    return [one for one in endpoints if one.service.role == role and one.service.is_running]


def _renumbered(sample: Sample, first: int) -> Sample:
    engine = sample.labels.get("engine", "")
    if not (first and engine.isdecimal()):
        return sample
    return sample._replace(labels=sample.labels | {"engine": str(first + int(engine))})
