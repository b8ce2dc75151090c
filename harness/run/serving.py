"""The stages of `vllm serve`: prove it ready, send the load, and bring about its end."""

from __future__ import annotations

import asyncio
import importlib
import signal
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, Self

from harness.analysis.checks.judge import is_healthy_so_far
from harness.analysis.checks.requests import request_failure
from harness.analysis.logs.roster import Process
from harness.core.compat.markers import tokens_metric
from harness.core.errors import MachineError
from harness.core.plan import ApiServer, Readiness
from harness.core.recording.format import EventKind, LoadDoneFields
from harness.core.recording.reader import Recording
from harness.core.text import progress
from harness.run.deployment import Deployment, RunningService
from harness.run.evidence.usage import record_usage
from harness.run.load import patterns
from harness.run.load.sender import cancel
from harness.run.stages import POLL, ServerAddress, Stages
from harness.run.traffic import Traffic, is_known_failure
from harness.scenario.requests import Request
from harness.scenario.schema import Scenario
from harness.scenario.sections import Fault

if TYPE_CHECKING:
    from harness.run.load.client import Client

_STREAMS = 8
_LAST_BYTES = 1.0  # seconds for a client to notice that its server has gone
FAULT_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


class ServingStages(Stages):
    """The stages of a server: startup, load, and then a stop or a fault."""

    _client: Client
    _stress: Stress | None = None

    async def run(self) -> None:
        # Under stress, the client has to outlive the server.
        async with AsyncExitStack() as self._open:
            await super().run()

    async def _work(self) -> float | None:
        deployment, scenario = self._deployment, self._scenario
        if scenario.shutdown.when == "startup":
            return await self._stop_during_startup()
        client = self._client = await self._open_client()
        traffic = self._new_traffic()
        traffic.stepper.monitor = self._monitor
        if not await self._start(self._prove_ready(traffic)):
            return None
        self._note_ready()
        await deployment.analysis.catch_up()  # so that it takes no time from the load's client
        if not await self._serve(self._send_load(traffic), traffic):
            return None
        for number, load in enumerate(self._case.further_loads, 2):
            if traffic.corrupted or not await self._is_healthy():
                break
            progress(f"  no failure so far; load {number} on the same server")
            deployment.record(EventKind.NEXT_LOAD, load=[x.model_dump(mode="json") for x in load])
            traffic = traffic.followed_by(load)
            if not await self._serve(traffic.send_load(), traffic):
                return None
        await record_usage(deployment, self._monitor)  # what the idle server still holds
        counted: LoadDoneFields = {"corrupted": traffic.corrupted} if traffic.corrupted else {}
        deployment.record(EventKind.LOAD_DONE, **counted)

        if scenario.fault or scenario.shutdown.when == "load":
            stress = Stress(deployment, client, scenario)
            self._stress = await self._open.enter_async_context(stress)
            began = deployment.now()
            if not await self._unless_stalled(stress.build_up(), lambda: began, stress.unfinished):
                return None
        if scenario.fault:
            return await self._inject(scenario.fault)
        await deployment.ask_to_stop(scenario.shutdown.when)
        if self._stress:
            self._stress.send_no_more()
        return scenario.timeouts.shutdown

    async def _open_client(self) -> Client:
        # It is slow to import, so vLLM gets a head start, and its output is recorded meanwhile.
        await asyncio.to_thread(importlib.import_module, "harness.run.load.client")
        from harness.run.load.client import Client

        deployment, plan = self._deployment, self._deployment.plan
        if sum(len(service.api_servers) for service in plan.services) <= 1:
            client = Client(deployment.frontend.local_port, plan.served_name, plan.api_key)
            return await self._open.enter_async_context(client)
        from harness.run.proxy import proxy_for
        from harness.run.routing import RoutingClient

        routing = await self._open.enter_async_context(RoutingClient(deployment))
        if not self._scenario.router:
            deployment.proxy_port = await self._open.enter_async_context(proxy_for(routing))
        return routing

    def _new_traffic(self) -> Traffic:
        return Traffic(self._deployment, self._client, self._case)

    async def _serve(self, load: Awaitable[bool], traffic: Traffic) -> bool:
        return await self._unless_stalled(load, traffic.waiting_since, lambda: traffic.in_flight)

    async def _is_healthy(self) -> bool:
        """Asks the judge, since most checks see what does not stop a run."""
        deployment = self._deployment
        await self._monitor.poll()
        recording = Recording(deployment.recorder.folder)
        has_passed = await asyncio.to_thread(
            is_healthy_so_far, recording, deployment.rules, deployment.now()
        )
        return has_passed and not any(alarm.is_set() for alarm in self._alarms())

    async def _send_load(self, traffic: Traffic) -> bool:
        """An external client goes first, so that the load shows that the server survived it."""
        if client := self.external_client:
            plan, recording = self._deployment.plan, self._deployment.recorder.folder
            self._deployment.record(EventKind.EXTERNAL_CLIENT)
            client.start(ServerAddress(traffic.url, plan.model_names[0], plan.api_key, recording))
            await traffic.watch_others(self._until(client.is_done))
        return await traffic.send_load()

    async def _stop_during_startup(self) -> float | None:
        """Stops vLLM once every rank has a process, since that leaves the most to clean up."""
        deployment, topology = self._deployment, self._scenario.parallel.topology
        spawned = (one.plan.server for one in deployment.services if one.is_spawned)
        ranks = sum(one.topology.world_size for one in spawned if one) or topology.world_size
        has_ranks = self._until(lambda: len(deployment.roster.holders) >= ranks)
        if not await self._start(has_ranks, lambda: deployment.analysis.lag):
            return None
        if all([await one.is_listening() for one in deployment.services if one.is_spawned]):
            raise MachineError("the server was up before it could be stopped during its startup")
        await deployment.ask_to_stop("startup")
        return self._scenario.timeouts.shutdown

    async def _inject(self, fault: Fault) -> float | None:
        """Kills or freezes a rank, and gives the seconds that vLLM then has to exit."""
        deployment, timeouts = self._deployment, self._scenario.timeouts
        rank = fault.victim_rank or 0
        victim = self._holder_of(rank, deployment.frontend)
        progress(f"  fault: {fault.action} rank {rank}")
        await self._monitor.poll()  # the kill must not excuse an Xid that came before it
        await deployment.inject(victim, FAULT_SIGNALS[fault.action], rank)
        # Only its own timeout tells vLLM that a rank is frozen.
        return timeouts.shutdown + (timeouts.stall if fault.action == "freeze" else 0)

    def _holder_of(self, rank: int, service: RunningService) -> Process:
        roster = self._deployment.roster.of_node(service.first_node)
        holders = [process for process in roster.holders if roster.rank(process) == rank]
        if len(holders) != 1:
            raise MachineError(f"cannot tell which process holds rank {rank}")
        return holders[0]

    async def _wait_for_end(self, limit: float) -> None:
        await super()._wait_for_end(limit)
        if self._stress:
            await self._stress.wind_up()

    async def _wait_for_services(self) -> None:
        for service in self._deployment.services:
            if service.is_spawned and service.plan.readiness is Readiness.HTTP:
                await self._wait_for_http(service)

    async def _wait_for_http(self, service: RunningService) -> None:
        """Waits until each of its ports answers, and makes sure that it is this launch's."""
        from harness.run.load.client import Client

        plan = self._deployment.plan
        for port, local_port in service.local_ports.items():
            async with Client(local_port, plan.served_name, plan.api_key) as client:
                served = await self._models_at(service, port, client)
                if plan.served_name not in served:
                    raise MachineError(f"another server answers on port {port}; it serves {served}")
                for own in service.plan.api_servers if len(service.listeners) > 1 else ():
                    if own.port == port:
                        await self._record_engines_of(service, own, client)

    async def _models_at(self, service: RunningService, port: int, client: Client) -> list[str]:
        while True:
            await asyncio.sleep(POLL)
            # A bare connection costs far less than a request, and vLLM needs the cores.
            if await service.is_listening(port):
                await service.require_own_listener(port)
                if service.plan.readiness is Readiness.PORT:  # a router need not list any
                    return [self._deployment.plan.served_name]
                if (served := await client.served_models()) is not None:
                    return served

    async def _record_engines_of(
        self, service: RunningService, api_server: ApiServer, client: Client
    ) -> None:
        """With internal load balancing, an API server would have the metrics of every engine."""
        engines = await client.by_engine(tokens_metric(self._scenario.pooling_api))
        self._deployment.record(
            EventKind.API_SERVER,
            node=service.first_node + api_server.node,
            planned=list(api_server.engines),
            engines=sorted(engines),
        )

    async def _prove_ready(self, traffic: Traffic) -> bool:
        await self._wait_for_services()
        self._deployment.record(EventKind.LISTENING, port=self._deployment.frontend.plan.port)
        self._has_answered = True
        return await self._prove_engines(traffic)

    async def _prove_engines(self, traffic: Traffic) -> bool:
        """Whether every DP engine generates tokens."""
        deployment, plan, client = self._deployment, self._deployment.plan, self._client
        count, pins, deadline = self._scenario.parallel.dp, traffic.pins, None
        while True:
            probes = [patterns.probe(self._scenario.load, engine) for engine in pins]
            if not await traffic.send_probes(probes):
                return False
            if count == 1:
                return True
            tokens = await client.by_engine(tokens_metric(self._scenario.pooling_api))
            is_proven = all(tokens.get(engine) for engine in range(count))
            deadline = deadline or traffic.counter_deadline()
            if is_proven or deployment.now() > deadline:
                counted = [tokens.get(engine, 0) for engine in range(count)]
                deployment.record(EventKind.ENGINES, tokens=counted)
                # Without any counter the case cannot pass, but its load may still show a bug.
                return is_proven or not any(counted)
            if not plan.can_pin_engine:  # only a queue makes the balancer turn to another engine
                pins = [None] * (4 * count)
            await asyncio.sleep(POLL)


class Stress:
    """Keeps streams open on every engine, so that a signal or a fault meets a busy server."""

    def __init__(self, deployment: Deployment, client: Client, scenario: Scenario) -> None:
        self._deployment, self._client, self._scenario = deployment, client, scenario
        self._streams: list[asyncio.Future[Any]] = []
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
        """Opens the streams, and says whether tokens came without an unexpected failure."""
        engines, context = self._scenario.parallel.dp, await self._client.longest_context()
        pins = patterns.engines_to_pin(engines, self._deployment.plan.can_pin_engine)
        for engine in islice(cycle(pins), max(_STREAMS, 2 * engines)):
            name = self._deployment.plan.model_names[0]
            request = patterns.long_stream(engine, context, self._scenario.pooling_api)
            # A server that has stopped cannot be asked whether its tokens had no text.
            body = request.body | ({"skip_special_tokens": False} if request.stream else {})
            request = replace(request, model=name, body=body)
            self._streams.append(asyncio.create_task(self._keep_asking(request)))
        await self._is_flowing.wait()
        return 0 < self.unfinished() == len(self._streams) - self._known_failures

    def send_no_more(self) -> None:
        self._is_ending = True

    def add(self, request: asyncio.Future[Any]) -> None:
        self._streams.append(request)

    async def ended(self) -> None:
        await asyncio.wait(self._streams)

    async def wind_up(self) -> None:
        """Records how many streams outlived the server, and closes them."""
        if self._streams:
            done, _ = await asyncio.wait(self._streams, timeout=_LAST_BYTES)
            for stream in done:
                stream.result()
        self._deployment.record(EventKind.STRESS_DONE, unfinished=self.unfinished())
        await cancel(self._streams)

    async def _keep_asking(self, request: Request) -> None:
        """Repeats the request until it fails, as every one has to after a fault."""
        is_known = False
        try:
            while not self._is_ending:
                result = await self._client.complete(request, self._is_flowing.set)
                fields = result.fields
                self._deployment.record(
                    EventKind.REQUEST, stage="stress", engine=request.engine, **fields
                )
                if result.error or not (result.pooled or result.finish_reason == "length"):
                    folder = self._deployment.recorder.folder
                    is_known = is_known_failure(request_failure(fields), self._scenario, folder)
                    self._known_failures += is_known
                    return
        finally:
            if not is_known or self.unfinished() == 1:  # else another may yet bring a token
                self._is_flowing.set()
