"""Startup, load and shutdown. They record, and decide only when to stop waiting."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from harness.dialect.markers import GENERATED_TOKENS_METRIC
from harness.errors import MachineError
from harness.judge.limits import leaked_gpu_memory
from harness.load import patterns
from harness.load.sender import cancel
from harness.record.format import EventKind
from harness.run.deployment import Deployment
from harness.run.traffic import Traffic
from harness.scenario.cases import Case
from harness.schedule import gpus
from harness.schedule.ports import is_listening
from harness.text import progress

if TYPE_CHECKING:
    from harness.load.client import Client

_POLL = 0.05
_HEARTBEAT = 30.0
_QUIET_AFTER_CRASH = 1.0  # lets the other ranks have their say before they are signalled
_LONGEST_SETTLING = 3.0
_SHUTDOWN_AFTER_FAILURE = 20.0  # the verdict is red anyway, and the GPUs are wanted
_SHUTDOWN_AFTER_FAILED_START = 3.0  # not judged; only for last words
_GPU_MEMORY_PATIENCE = 10.0  # the driver frees memory a moment after its owner has gone


class Stages:
    def __init__(self, deployment: Deployment, case: Case, used: list[gpus.Gpu]) -> None:
        self._deployment = deployment
        self._case = case
        self._scenario = case.scenario
        self._gpus = used
        self._has_answered = self._has_hung = False

    async def run(self) -> None:
        deployment, plan = self._deployment, self._deployment.plan
        memory_before = gpus.memory_used(self._gpus)
        if memory_before:
            deployment.record(EventKind.GPU_MEMORY, when="before", bytes=memory_before)
        await deployment.start()
        from harness.load.client import Client  # slow to import, so vLLM gets a head start

        async with Client(plan.port, plan.served_name, plan.api_key) as client:
            traffic = Traffic(deployment, client, self._case)
            went_well = await self._startup(client, traffic) and await self._load(traffic)
        if not went_well:
            await self._settle()
        if not deployment.broken.is_set():
            await self._shutdown()
            await self._watch_gpu_memory(memory_before)

    async def _startup(self, client: Client, traffic: Traffic) -> bool:
        began, limit = self._deployment.now(), self._scenario.timeouts.startup
        heartbeat = asyncio.create_task(self._show_waiting(began))
        try:
            is_ready = await self._unless_crashed(
                self._prove_ready(client, traffic), lambda: began + limit
            )
        except TimeoutError:
            self._give_up("startup", limit)
            return False
        finally:
            heartbeat.cancel()
        if is_ready:
            self._deployment.record(EventKind.READY)
            progress(f"  ready after {self._deployment.now() - began:.0f} s")
        return is_ready

    async def _prove_ready(self, client: Client, traffic: Traffic) -> bool:
        deployment, plan = self._deployment, self._deployment.plan
        served = None
        while served is None:
            await asyncio.sleep(_POLL)
            # A bare connection costs far less than a request, and vLLM wants the cores.
            served = await client.served_models() if is_listening(plan.port) else None
        if plan.served_name not in served:
            raise MachineError(f"another server answers on port {plan.port}; it serves {served}")
        deployment.record(EventKind.LISTENING, port=plan.port)
        self._has_answered = True

        count = self._scenario.parallel.dp
        pins = list(range(count)) if plan.can_pin_engine else [None] * count
        deadline = None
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
                deployment.record(
                    EventKind.ENGINES, tokens=[tokens.get(e, 0) for e in range(count)]
                )
                return is_proven
            if not plan.can_pin_engine:  # only a queue makes the balancer turn to another engine
                pins = [None] * (4 * count)
            await asyncio.sleep(_POLL)

    async def _load(self, traffic: Traffic) -> bool:
        stall = self._scenario.timeouts.stall
        try:
            is_done = await self._unless_crashed(
                traffic.send_load(), lambda: traffic.waiting_since() + stall
            )
        except TimeoutError:
            self._give_up("load", stall, unfinished=traffic.most_recently_unfinished)
            return False
        if is_done:
            self._deployment.record(EventKind.LOAD_DONE)
        return is_done

    async def _unless_crashed(self, work: Awaitable[bool], deadline: Callable[[], float]) -> bool:
        """The result of `work`, or False on a crash. The deadline may move while it runs."""
        deployment = self._deployment
        task = asyncio.ensure_future(work)
        alarms = [asyncio.create_task(e.wait()) for e in (deployment.crashed, deployment.broken)]
        try:
            while (remaining := deadline() - deployment.now()) > 0:
                done, _ = await asyncio.wait(
                    [task, *alarms], timeout=remaining, return_when=asyncio.FIRST_COMPLETED
                )
                if done:
                    return task in done and task.result()
            raise TimeoutError
        finally:
            await cancel([task, *alarms])

    def _give_up(self, stage: str, seconds: float, **details: int) -> None:
        self._has_hung = True
        self._deployment.record(EventKind.GAVE_UP, stage=stage, seconds=seconds, **details)

    async def _show_waiting(self, began: float) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT)
            progress(f"  still starting after {self._deployment.now() - began:.0f} s")

    async def _settle(self) -> None:
        deployment = self._deployment
        began = deployment.now()
        while not (deployment.emptied.is_set() or deployment.broken.is_set()):
            quiet = deployment.now() - max(began, deployment.last_output_time)
            if quiet > _QUIET_AFTER_CRASH or deployment.now() - began > _LONGEST_SETTLING:
                return
            await asyncio.sleep(_POLL)

    async def _shutdown(self) -> None:
        deployment, limit = self._deployment, self._scenario.timeouts.shutdown
        if not self._has_answered:
            limit = min(limit, _SHUTDOWN_AFTER_FAILED_START)
        elif self._has_hung or deployment.crashed.is_set():
            limit = min(limit, _SHUTDOWN_AFTER_FAILURE)
        # Whatever has died by now must be on record as having died before the signal.
        await deployment.inspect()
        deployment.ask_to_stop()
        ends = [asyncio.create_task(e.wait()) for e in (deployment.emptied, deployment.broken)]
        try:
            done, _ = await asyncio.wait(ends, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(ends)
        if deployment.broken.is_set():
            return
        if not done:
            self._give_up("shutdown", limit)
        nodes = await deployment.inspect()
        ports = {port for node in nodes for port in node["ports"]}
        if is_listening(deployment.plan.port):
            ports.add(deployment.plan.port)
        deployment.record(
            EventKind.LEFTOVERS,
            processes=[{"node": i, "pid": p} for i, node in enumerate(nodes) for p in node["pids"]],
            shm=[{"node": i, **file} for i, node in enumerate(nodes) for file in node["shm"]],
            ports=sorted(ports),
        )

    async def _watch_gpu_memory(self, before: dict[str, int]) -> None:
        if not before:
            return
        deadline = time.monotonic() + _GPU_MEMORY_PATIENCE
        while leaked_gpu_memory(before, after := gpus.memory_used(self._gpus)):
            if time.monotonic() > deadline or not self._deployment.emptied.is_set():
                break
            await asyncio.sleep(_POLL)
        self._deployment.record(EventKind.GPU_MEMORY, when="after", bytes=after)
