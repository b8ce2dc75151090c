"""The stages of `vllm serve`: prove it ready, send the load, and bring about its end."""

from __future__ import annotations

import asyncio
import importlib
import signal
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from harness.dialect.markers import GENERATED_TOKENS_METRIC
from harness.errors import MachineError
from harness.load import patterns
from harness.record.format import EventKind, LoadDoneFields
from harness.run.guest import Address
from harness.run.stages import POLL, Stages
from harness.run.stress import Stress
from harness.run.traffic import Traffic
from harness.scenario.ending import Fault
from harness.text import progress

if TYPE_CHECKING:
    from harness.load.client import Client

_FAULT_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


class ServingStages(Stages):
    _stress: Stress | None = None

    async def run(self) -> None:
        # Under stress, the client has to outlive the server.
        async with AsyncExitStack() as self._open:
            await super().run()

    async def _work(self) -> float | None:
        deployment, scenario, plan = self._deployment, self._scenario, self._deployment.plan
        if scenario.shutdown.when == "startup":
            return await self._stop_during_startup()
        # It is slow to import, so vLLM gets a head start, and its output is recorded meanwhile.
        await asyncio.to_thread(importlib.import_module, "harness.load.client")
        from harness.load.client import Client

        client = Client(deployment.port, plan.served_name, plan.api_key)
        traffic = Traffic(deployment, await self._open.enter_async_context(client), self._case)
        if not await self._start(self._prove_ready(client, traffic)):
            return None
        self._note_ready()
        await deployment.analysis.catch_up()  # so that it takes no time from the load's client
        load = self._guest_and_load(traffic)
        if not await self._unless_stalled(load, traffic.waiting_since, lambda: traffic.in_flight):
            return None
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

    async def _guest_and_load(self, traffic: Traffic) -> bool:
        """In this order, so that the load proves that the server has survived its guest."""
        if guest := self.guest:
            plan, recording = self._deployment.plan, self._deployment.recorder.folder
            self._deployment.record(EventKind.GUEST)
            guest.invite(Address(traffic.url, plan.model_names[0], plan.api_key, recording))
            await traffic.watch_others(self._until(guest.has_left))
        return await traffic.send_load()

    async def _stop_during_startup(self) -> float | None:
        """Once every rank has a process, since that leaves the most to clean up."""
        deployment, ranks = self._deployment, self._scenario.parallel.topology.world_size
        has_ranks = self._until(lambda: len(deployment.roster.holders) >= ranks)
        if not await self._start(has_ranks, lambda: deployment.analysis.lag):
            return None
        if await deployment.is_listening():
            raise MachineError("the server was up before it could be stopped during its startup")
        await deployment.ask_to_stop("startup")
        return self._scenario.timeouts.shutdown

    async def _inject(self, fault: Fault) -> float:
        deployment, timeouts = self._deployment, self._scenario.timeouts
        victims = [p for p in deployment.roster.holders if deployment.roster.rank(p) == fault.rank]
        if len(victims) != 1:
            raise MachineError(f"cannot tell which process holds rank {fault.rank}")
        progress(f"  fault: {fault.action} rank {fault.rank}")
        await self._monitor.poll()  # the kill must not excuse an Xid that came before it
        await deployment.inject(victims[0], _FAULT_SIGNALS[fault.action], rank=fault.rank)
        # Only its own timeout tells vLLM that a rank is frozen.
        return timeouts.shutdown + (timeouts.stall if fault.action == "freeze" else 0)

    async def _wait_for_end(self, limit: float) -> None:
        await super()._wait_for_end(limit)
        if self._stress:
            await self._stress.wind_up()

    async def _prove_ready(self, client: Client, traffic: Traffic) -> bool:
        deployment, plan = self._deployment, self._deployment.plan
        served = None
        while served is None:
            await asyncio.sleep(POLL)
            # A bare connection costs far less than a request, and vLLM wants the cores.
            if await deployment.is_listening():
                await deployment.require_no_stranger()
                served = await client.served_models()
        if plan.served_name not in served:
            raise MachineError(f"another server answers on port {plan.port}; it serves {served}")
        deployment.record(EventKind.LISTENING, port=plan.port)
        self._has_answered = True

        count, pins, deadline = self._scenario.parallel.dp, traffic.pins, None
        while True:
            probes = [patterns.probe(self._scenario.load, engine) for engine in pins]
            if not await traffic.send_probes(probes):
                return False
            if count == 1:
                return True
            tokens = await client.by_engine(GENERATED_TOKENS_METRIC)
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
