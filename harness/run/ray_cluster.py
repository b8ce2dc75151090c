"""A plan's private Ray cluster while it runs. It starts before vLLM, and is stopped after it."""

import asyncio
import signal
from collections.abc import Callable

from harness.core.compat import ray
from harness.core.errors import MachineError
from harness.core.recording.format import EventKind, Line
from harness.core.recording.reader import Recording
from harness.core.text import shorten
from harness.core.waiting import Wait
from harness.run.deployment import Deployment

_POLL = 0.05


class RayCluster:
    """The `ray start` of every node that has one. With none, it does nothing."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._heads: list[int] = []
        self._others: list[int] = []
        for index, node in enumerate(deployment.plan.nodes):
            if node.ray:
                (self._heads if node.command else self._others).append(index)
        self._joined: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._heads)

    async def start(self, seconds: float) -> None:
        """Returns once every node has joined. Raises MachineError, since vLLM has no part in it."""
        deployment = self._deployment
        deployment.awaited_words.add(ray.STARTED)
        on_line, deployment.on_line = deployment.on_line, self._hear
        try:
            with Wait("starting Ray"):
                # The others show their token only to a port that is known to be the head's.
                for nodes in (self._heads, self._others):
                    await self._start(nodes, seconds)
        finally:
            deployment.on_line = on_line
            deployment.awaited_words.remove(ray.STARTED)

    async def outlives_vllm(self, seconds: float) -> bool:
        """Whether all that is vLLM's exits within that time, while Ray is still up.

        To stop Ray first would end the actors that vLLM has left, and hide them.
        """
        if not await self._within(seconds, self._has_only_ray):
            await self._deployment.analysis.catch_up()
        return self._has_only_ray() or self._deployment.broken.is_set()

    async def stop(self, seconds: float) -> None:
        """Signals each `ray start`, the head's last. What then stays is among the leftovers."""
        deployment = self._deployment
        await deployment.inspect()  # a daemon that has died by now did so unasked
        with Wait("stopping Ray"):
            self._signal(self._others)
            await self._within(seconds, lambda: not self._running(self._others))
            self._signal(self._heads)
            await deployment.ends_within(seconds)

    async def _start(self, nodes: list[int], seconds: float) -> None:
        deployment = self._deployment
        for node in nodes:
            deployment.spawn_ray(node)
        has_joined = await self._within(
            seconds, lambda: self._joined.issuperset(nodes) or deployment.crashed.is_set()
        )
        if deployment.broken.is_set():
            raise MachineError("a node was lost while Ray started")
        for node in nodes if nodes is self._heads else ():
            start = deployment.plan.nodes[node].ray
            if start and (await deployment.ask(node, "taken", port=start.port))["is_taken"]:
                raise MachineError(
                    f"another program listens on port {start.port}, which was for this case's Ray; "
                    "VLLM_HARNESS_PORTS names another range"
                )
        if deployment.crashed.is_set() or not has_joined:
            raise MachineError(await self._why_not(nodes, None if has_joined else seconds))

    async def _why_not(self, nodes: list[int], waited: float | None) -> str:
        deployment = self._deployment
        if not waited:  # the error that was seen first is rarely the last word
            await self._within(3, lambda: len(self._running(nodes)) < len(nodes))
        await deployment.analysis.catch_up()
        failed = [exit.process.node for exit in deployment.exits]
        node = next(iter([*failed, *(n for n in nodes if n not in self._joined), *nodes]))
        lines = Recording(deployment.recorder.folder).lines()
        said = [line.text for line in lines if line.node == node and line.text.strip()]
        how = f" in {waited:g} s" if waited else ""
        return f"Ray did not start on node {node}{how}: {shorten((said or ['no output'])[-1], 300)}"

    def _hear(self, line: Line) -> None:
        if ray.STARTED in line.text:
            self._joined.add(line.node)

    def _signal(self, nodes: list[int]) -> None:
        for node in nodes:
            self._deployment.record(EventKind.RAY_STOP, node=node)
            self._deployment.signal_ray(node, signal.SIGTERM)

    def _running(self, nodes: list[int]) -> set[int]:
        processes = self._deployment.roster.processes
        return {p.node for p in processes if p.daemon == ray.START and not p.has_exited} & {*nodes}

    def _has_only_ray(self) -> bool:
        processes = self._deployment.roster.processes
        has_begun = any(process.is_top for process in processes)  # the roster can trail
        return has_begun and all(p.has_exited or p.is_rays for p in processes)

    async def _within(self, seconds: float, condition: Callable[[], bool]) -> bool:
        deployment = self._deployment
        deadline = deployment.now() + seconds
        while not (condition() or deployment.broken.is_set()):
            if deployment.now() > deadline:
                return False
            await asyncio.sleep(_POLL)
        return True
