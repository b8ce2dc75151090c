"""The stages of a case with roles: what it adds to a server's, and the fault of one replica."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Awaitable
from functools import cached_property
from typing import TYPE_CHECKING

from harness.core.recording.format import EventKind
from harness.core.text import progress
from harness.core.topology import DECODE, PREFILL, ROUTER
from harness.core.waiting import Wait
from harness.run.deployment import RunningService
from harness.run.load.sender import cancel
from harness.run.serving import FAULT_SIGNALS, ServingStages
from harness.run.traffic import Traffic
from harness.scenario.mix import controls_of
from harness.scenario.sections import Fault

if TYPE_CHECKING:
    from harness.run.routing import RoutingClient
    from harness.run.transfers import Transfers

_ROUTER_STALLS = 3  # by default vllm-router leaves a failed server alone for a minute


class RoleStages(ServingStages):
    """Proves each transfer around a server's stages. After a fault, the other servers go on."""

    @cached_property
    def _routing(self) -> RoutingClient:
        from harness.run.routing import RoutingClient

        assert isinstance(self._client, RoutingClient)
        return self._client

    @cached_property
    def _transfers(self) -> Transfers:
        from harness.run.transfers import Transfers

        return Transfers(self._deployment, self._routing, self._scenario)

    def _running(self, *roles: str) -> list[RunningService]:
        return [one for one in self._deployment.services if one.role in roles and one.is_running]

    async def _wait_for_services(self) -> None:
        await super()._wait_for_services()
        for router in (one for one in self._deployment.services if one.role == ROUTER):
            self._deployment.spawn([router])
            await self._wait_for_http(router)

    async def _prove_engines(self, traffic: Traffic) -> bool:
        """Directly first, so that a router is not blamed for what the servers do."""
        wants_logprobs = self._scenario.outputs or controls_of(self._scenario.load)
        if wants_logprobs and not await self._transfers.warm_up():
            return False
        if not await self._transfers.prove():
            return False
        if self._scenario.router and not await self._transfers.prove_router():
            return False
        return await super()._prove_engines(traffic)

    async def _serve(self, load: Awaitable[bool], traffic: Traffic) -> bool:
        transfers = self._transfers

        async def counted() -> bool:
            async with transfers.counting("load") as goes_on:
                servers = self._running(PREFILL, DECODE)
                goes_on.append(await load and await transfers.wait_for_blocks(servers))
            return all(goes_on)

        def since() -> float:
            return transfers.last_progress if transfers.in_flight else traffic.waiting_since()

        return await self._unless_stalled(
            counted(), since, lambda: traffic.in_flight + transfers.in_flight
        )

    async def _inject(self, fault: Fault) -> float | None:
        """Ends one replica under load, sees what becomes of the rest, and then stops them."""
        deployment, timeouts, stress = self._deployment, self._scenario.timeouts, self._stress
        assert fault.role and stress
        victim = self._running(fault.role)[fault.replica or 0]
        between_steps = await self._begin_a_request(victim)
        if between_steps is None:
            return None
        progress(f"  fault: {fault.action} {victim.name}")
        await self._monitor.poll()  # the kill must not excuse an Xid that came before it
        await self._signal(victim, FAULT_SIGNALS[fault.action], fault.victim_rank)
        stress.send_no_more()
        stress.add(asyncio.ensure_future(between_steps))
        if fault.freeze is not None and fault.victim_rank is None:
            # Nothing in a frozen server can answer, so it ends as a liveness probe would end it.
            await self._within(timeouts.stall, "the open requests", stress.ended())
            await self._signal(victim, signal.SIGKILL, None)
        limit = timeouts.shutdown + (timeouts.stall if fault.freeze is not None else 0)
        if not await self._within(limit, f"{victim.name} to exit", self._until(victim.is_empty)):
            self._give_up(stage="shutdown", seconds=limit, server=victim.name)
        else:
            await self._within(timeouts.stall, "the open requests", stress.ended())
        await stress.wind_up()
        self._stress = None
        if not self._has_hung and await self._survivors_serve():
            if fault.restart:
                await self._restart()
            else:
                await self._blocks_are_freed(self._running(PREFILL, DECODE))
        if self._has_hung or deployment.broken.is_set():
            return None
        await deployment.ask_to_stop("idle", spared=victim)
        return timeouts.shutdown

    async def _begin_a_request(self, victim: RunningService) -> Awaitable[bool] | None:
        """Takes a first step now, and gives the second, so that the fault meets a transfer."""
        from harness.run.routing import Route

        client, transfers = self._routing, self._transfers
        prefiller, decoder = (
            Route(next(one for one in client.endpoints if one.service is service))
            for role in (PREFILL, DECODE)
            for service in [victim if victim.role == role else self._running(role)[0]]
        )
        (request,) = await transfers.fresh_requests(1)
        step = asyncio.ensure_future(client.prefill(prefiller, request))
        began = self._deployment.now()
        if not await self._unless_stalled(_to_its_end(step), lambda: began, lambda: 1):
            return None
        second = transfers.recorded(
            client.decode(decoder, request, step.result(), lambda: None), "stress"
        )
        if step.result().error:
            await second
            return None
        return second

    async def _signal(
        self, victim: RunningService, number: signal.Signals, rank: int | None
    ) -> None:
        if rank is None:
            await self._deployment.inject_into_all(victim, number)
        else:
            await self._deployment.inject(self._holder_of(rank, victim), number, rank)

    async def _survivors_serve(self) -> bool:
        """Each server that is left has to answer by itself, and each pair that is left together."""
        transfers, stall = self._transfers, self._scenario.timeouts.stall

        async def ask() -> bool:
            servers = self._running(PREFILL, DECODE)
            if not all(
                await asyncio.gather(*(transfers.step_engines(s, "survivor") for s in servers))
            ):
                return False
            if not (self._running(PREFILL) and self._running(DECODE)):
                return True
            if not await transfers.prove():
                return False
            return not self._scenario.router or await transfers.retry_router(stall)

        return await self._unless_silent(ask())

    async def _blocks_are_freed(self, servers: list[RunningService]) -> bool:
        with Wait("waiting for the KV blocks of lost requests to be freed"):
            return await self._unless_silent(self._transfers.wait_for_blocks(servers))

    async def _restart(self) -> None:
        """The others' leases run out while the server starts."""
        deployment, transfers, timeouts = self._deployment, self._transfers, self._scenario.timeouts
        service, spawned, is_serving = deployment.services[-1], deployment.now(), False
        freeing = asyncio.create_task(self._blocks_are_freed(self._running(PREFILL, DECODE)))
        progress(f"  starting {service.name}")
        deployment.spawn([service])

        async def come_back() -> None:
            nonlocal is_serving
            await self._wait_for_http(service)
            if self._scenario.outputs and not await transfers.warm_up():
                return
            is_serving = await transfers.prove(service)
            if is_serving and self._scenario.router:
                is_serving = False
                await asyncio.shield(freeing)  # a try that fails begins a new lease
                is_serving = await transfers.retry_router(_ROUTER_STALLS * timeouts.stall, service)

        try:
            has_died = self._until(service.has_lost_a_top)
            await self._within(timeouts.startup, service.name, come_back(), has_died)
            deployment.record(
                EventKind.RESTART, server=service.name, spawned=spawned, is_serving=is_serving
            )
            if await freeing and is_serving:
                await self._blocks_are_freed([service])
        finally:
            await cancel([freeing])

    async def _unless_silent(self, work: Awaitable[bool]) -> bool:
        """Gives the result of `work`, or False once a request has had no answer for too long."""
        deployment, transfers, stall = (
            self._deployment,
            self._transfers,
            self._scenario.timeouts.stall,
        )

        def is_silent() -> bool:
            return bool(transfers.in_flight) and deployment.now() > transfers.last_progress + stall

        task = asyncio.ensure_future(work)
        try:
            await self._until(lambda: task.done() or is_silent() or deployment.broken.is_set())
            if not task.done() and is_silent():
                self._give_up(stage="load", seconds=stall, unfinished=transfers.in_flight)
            return task.done() and task.result()
        finally:
            await cancel([task])

    async def _within(self, seconds: float, what: str, *ends: Awaitable[object]) -> bool:
        """Whether one of `ends` comes in time. By now a crash is no reason to stop waiting."""
        tasks = [*map(asyncio.ensure_future, ends)]
        broken = asyncio.create_task(self._deployment.broken.wait())
        try:
            with Wait(f"waiting for {what}"):
                done, _ = await asyncio.wait(
                    [*tasks, broken], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
                )
            for task in done:
                task.result()
            return bool(done)
        finally:
            await cancel([*tasks, broken])


async def _to_its_end(task: Awaitable[object]) -> bool:
    await task
    return True
