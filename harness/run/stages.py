"""What the stages of every entry point share. They record, and decide only when to stop waiting."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple, Unpack, cast

from harness.core.gpus import Gpu, leaked_gpu_memory
from harness.core.kinds import OF_A_HANG
from harness.core.recording.format import EventKind, GaveUpFields, ShmFileFields
from harness.core.text import progress
from harness.run import waits
from harness.run.deployment import Deployment
from harness.run.evidence.gpu_monitor import GpuMonitor
from harness.run.evidence.hangs import (
    CompileWatch,
    keep_sampling_stacks,
    record_stacks_of_the_killed,
    take_stacks,
)
from harness.run.evidence.instruments import collect_dumps, let_dumps_finish
from harness.run.evidence.usage import sampling_usage
from harness.run.load.sender import cancel
from harness.run.ray_cluster import RayCluster
from harness.scenario.cases import Case

POLL = 0.05
_QUIET_AFTER_CRASH = 1.0  # lets the other ranks log their errors before they are signalled
_LONGEST_SETTLING = 3.0
_SHUTDOWN_AFTER_FAILURE = 20.0  # the verdict is red anyway, and other cases need the GPUs
_SHUTDOWN_AFTER_FAILED_START = 3.0  # not judged; only for its last log lines
_GPU_MEMORY_PATIENCE = 10.0  # the driver frees memory a moment after its owner has gone


class ServerAddress(NamedTuple):
    """What a program needs in order to send requests to a running server."""

    url: str
    model: str
    api_key: str | None
    recording: Path


class ExternalClient(NamedTuple):
    """A program that sends its own requests, between a server's startup and its load."""

    start: Callable[[ServerAddress], None]
    is_done: Callable[[], bool]


class Stages(ABC):
    """Takes a deployment from its start to its end. Each entry point supplies `_work`.

    It only records, and decides when to stop waiting. The verdict is the judge's.
    """

    def __init__(self, deployment: Deployment, case: Case, used: list[Gpu]) -> None:
        self._deployment = deployment
        self._case = case
        self._scenario = case.scenario
        self._gpus = used
        self._monitor = GpuMonitor(deployment, used)
        self._ray = RayCluster(deployment)
        self._has_answered = self._has_hung = self._has_stacks = False
        self.dump_limit = 0
        self.external_client: ExternalClient | None = None

    @abstractmethod
    async def _work(self) -> float | None:
        """Runs until vLLM should exit. Gives the seconds it has for that, or None on failure."""

    async def run(self) -> None:
        deployment = self._deployment
        await deployment.reach_nodes()
        memory_before = await deployment.gpu_memory(self._gpus)
        if memory_before:
            deployment.record(EventKind.GPU_MEMORY, when="before", bytes=memory_before)
        async with self._monitor:
            if self._ray:
                await self._ray.start(self._scenario.timeouts.startup)
            deployment.spawn()
            async with sampling_usage(deployment, self._monitor):
                limit = await self._work()
            if limit is None:
                limit = await self._stop_after_failure()
            await self._wait_for_end(limit)
            if deployment.broken.is_set():
                return
            await self._record_leftovers()
            await self._record_cpu_waits()
            await self._watch_gpu_memory(memory_before)
            await deployment.analysis.catch_up()
            # A failed start gets no time for a proper stop, so it cannot be said to hang in it.
            if self._has_hung and (self._has_answered or not deployment.crashed.is_set()):
                await self._take_stacks()
            if not self._has_stacks:
                await record_stacks_of_the_killed(deployment)
        if self._gpus:
            await collect_dumps(deployment, self._monitor.has_bad_access, self.dump_limit)

    async def _start(self, proof: Awaitable[bool], lag: Callable[[], float] = lambda: 0) -> bool:
        """Waits for proof of startup. `lag` is how late our own analysis can make that proof."""
        began, limit = self._deployment.now(), self._scenario.timeouts.startup
        try:
            with waits.showing(lambda: waits.of_startup(self._deployment.startup_steps())):
                return await self._unless_crashed(proof, lambda: began + limit + lag())
        except TimeoutError:
            self._give_up(stage="startup", seconds=limit)
            return False

    def _note_ready(self) -> None:
        self._has_answered = True
        self._deployment.record(EventKind.READY)
        self._deployment.analysis.when_caught_up(self._monitor.note_ready)  # it needs the ranks
        progress(f"  ready after {self._deployment.now() - self._deployment.started:.0f} s")

    async def _unless_stalled(
        self, work: Awaitable[bool], since: Callable[[], float], unfinished: Callable[[], int]
    ) -> bool:
        """Gives the result of `work`, or False on a crash or when progress has stopped.

        `since` gives the time of the last progress. A vLLM that is compiling gets longer.
        """
        deployment, timeouts, open_requests = self._deployment, self._scenario.timeouts, 0
        compiling, patience = CompileWatch(deployment, timeouts), timeouts.stall
        excused_since: float | None = None

        def deadline() -> float:
            nonlocal open_requests, patience, excused_since
            open_requests, began = unfinished(), since()
            patience = compiling.patience(began)
            if deployment.now() < began + timeouts.stall:
                return began + timeouts.stall
            if deployment.now() < began + patience and began != excused_since:
                excused_since = began
                deployment.record(EventKind.COMPILING, seconds=timeouts.stall, sign=compiling.sign)
                progress(f"  no token for {timeouts.stall:g} s, but it is compiling")
            return began + patience

        looking = asyncio.create_task(compiling.keep_looking(since))
        try:
            what = "script" if self._scenario.entrypoint == "script" else "load"
            with waits.showing(lambda: waits.of_load(deployment, what, unfinished(), since())):
                return await self._unless_crashed(work, deadline)
        except TimeoutError:
            self._give_up(stage="load", seconds=patience, unfinished=open_requests)
            return False
        finally:
            await cancel([looking])

    async def _unless_crashed(self, work: Awaitable[bool], deadline: Callable[[], float]) -> bool:
        """Gives the result of `work`, or False on a crash. The deadline may move meanwhile."""
        deployment = self._deployment
        task = asyncio.ensure_future(work)
        alarms = [asyncio.create_task(alarm.wait()) for alarm in self._alarms()]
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

    def _alarms(self) -> list[asyncio.Event]:
        return [self._deployment.crashed, self._deployment.broken]

    async def _until(self, condition: Callable[[], object]) -> bool:
        while not condition():  # noqa: ASYNC110 - it is a state of the log, which has no event
            await asyncio.sleep(POLL)
        return True

    def _give_up(self, **fields: Unpack[GaveUpFields]) -> None:
        self._has_hung = True
        self._deployment.record(EventKind.GAVE_UP, **fields)

    async def _stop_after_failure(self) -> float:
        """Gathers evidence, signals vLLM, and gives the seconds that it has to exit."""
        deployment, limit = self._deployment, self._scenario.timeouts.shutdown
        await deployment.analysis.catch_up()
        # Where vLLM has noticed the hang, it is about to end the ranks itself.
        if self._has_hung or any(f.is_fatal and f.kind in OF_A_HANG for f in deployment.findings):
            await self._take_stacks()
        began = deployment.now()
        while not (deployment.emptied.is_set() or deployment.broken.is_set()):
            quiet = deployment.now() - max(began, deployment.last_output_time)
            if quiet > _QUIET_AFTER_CRASH or deployment.now() - began > _LONGEST_SETTLING:
                break
            await asyncio.sleep(POLL)
        await deployment.analysis.catch_up()
        await let_dumps_finish(deployment)
        if not deployment.broken.is_set():
            await self._monitor.poll()  # what the driver has seen so far came before the signal
            await deployment.ask_to_stop("failure")
        if not self._has_answered:
            return min(limit, _SHUTDOWN_AFTER_FAILED_START)
        is_broken = self._has_hung or deployment.crashed.is_set()
        return min(limit, _SHUTDOWN_AFTER_FAILURE) if is_broken else limit

    async def _take_stacks(self) -> None:
        deployment = self._deployment
        if not (self._has_stacks or deployment.emptied.is_set() or deployment.broken.is_set()):
            self._has_stacks = True
            await self._monitor.poll()
            await take_stacks(deployment, self._monitor.utilisation)

    async def _wait_for_end(self, limit: float) -> None:
        deployment = self._deployment
        sampling = asyncio.create_task(keep_sampling_stacks(deployment))
        try:
            with waits.showing(lambda: waits.of_end(deployment)):
                ends_within = self._ray.outlives_vllm if self._ray else deployment.ends_within
                has_ended = await ends_within(limit)
        finally:
            await cancel([sampling])
        if not has_ended:
            self._give_up(stage="shutdown", seconds=limit)
        elif self._ray and not deployment.broken.is_set():
            await self._ray.stop(self._scenario.timeouts.shutdown if self._has_answered else limit)

    async def _record_leftovers(self) -> None:
        deployment = self._deployment
        nodes = await deployment.inspect()
        ports = {port for node in nodes for port in node["ports"]}
        for service in deployment.services:
            ports |= {port for port in service.listeners if await service.is_listening(port)}
        deployment.record(
            EventKind.LEFTOVERS,
            processes=[{"node": i, "pid": p} for i, node in enumerate(nodes) for p in node["pids"]],
            shm=[
                cast(ShmFileFields, {"node": i, **file})
                for i, node in enumerate(nodes)
                for file in node["shm"]
            ],
            ports=sorted(ports),
        )

    async def _record_cpu_waits(self) -> None:
        for node in range(len(self._deployment.plan.nodes)):
            answer = await self._deployment.ask(node, "cpu-waits")
            if "trouble" not in answer:
                self._deployment.record(
                    EventKind.CPU_WAIT,
                    node=node,
                    cores=answer["cores"],
                    seconds=answer["seconds"],
                    samples=answer["samples"],
                )

    async def _watch_gpu_memory(self, before: dict[str, int]) -> None:
        if not before:
            return
        deadline = time.monotonic() + _GPU_MEMORY_PATIENCE
        while leaked_gpu_memory(before, after := await self._deployment.gpu_memory(self._gpus)):
            if time.monotonic() > deadline or not self._deployment.emptied.is_set():
                break
            await asyncio.sleep(POLL)
        self._deployment.record(EventKind.GPU_MEMORY, when="after", bytes=after)
