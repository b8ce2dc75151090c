"""A server's stages without its start and its stop: the same proof of its engines, and load."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from harness.analysis.checks.running_server import has_other_engines
from harness.core.compat.markers import FINISHED_REQUESTS_METRIC
from harness.core.recording.format import EventKind, PatternCounts, read_manifest
from harness.core.text import shorten
from harness.core.waiting import Wait
from harness.run.deployment import Deployment
from harness.run.load import patterns
from harness.run.load.command import ClientCommand
from harness.run.proxy import on_loopback
from harness.run.running_server.client import ServerClient
from harness.run.running_server.logs import ServerLogs
from harness.run.running_server.relay import Relay
from harness.run.serving import ServingStages
from harness.run.traffic import Traffic
from harness.scenario.cases import Case

_MOST_REFUSALS = 5


class RunningServer(Deployment):
    """A deployment without nodes, and so without a way to signal anything."""

    def hear(self, node: int, lines: bytes) -> None:
        """Records lines of the server's log, which do not say which process wrote them."""
        message = {"kind": "output", "data": lines, "pids": [0], "sizes": [len(lines)]}
        self._on_message(self.frontend, node, message)

    def give_up(self, fault: Exception) -> None:
        self._break(fault)


class _SharedTraffic(Traffic):
    """The traffic of one client among others."""

    relay: Relay

    async def send_load(self) -> bool:
        # Only a last request shows that the server has outlived a command that ignores errors.
        return await super().send_load() and await self._step_engines()

    async def _run_client(
        self,
        command: ClientCommand,
        variables: dict[str, str],
        log: str,
        pattern: int | None = None,
    ) -> tuple[float, PatternCounts]:
        before = self.relay.responses.copy()
        seconds, counted = await super()._run_client(command, variables, log, pattern)
        in_streams = {k: n for k, n in counted.get("responses", {}).items() if k == "error"}
        counted["responses"] = dict(self.relay.responses - before) | in_streams
        return seconds, counted


class RunningServerStages(ServingStages):
    """Follows the logs around a server's usual work. The case has no fault and no steps."""

    _traffic: Traffic

    def __init__(
        self, deployment: Deployment, case: Case, client: ServerClient, logs: ServerLogs
    ) -> None:
        super().__init__(deployment, case, [])
        self._server, self._logs = client, logs
        self._relay = Relay(client, deployment.plan.api_key)

    async def run(self) -> None:
        deployment, client = self._deployment, self._server
        deployment.record(EventKind.LISTENING)
        if has_other_engines(read_manifest(deployment.recorder.folder)):
            return
        await self._logs.start(client.mark_log)
        async with AsyncExitStack() as self._open:
            has_worked = await self._work() is not None
        if has_worked:
            await client.confirm_counters(self._patience)
            finished = sum((await client.by_engine(FINISHED_REQUESTS_METRIC)).values())
            deployment.record(
                EventKind.COUNTERS, sent=client.sent, finished=finished, doubt=client.doubt
            )
        for call in sorted(self._relay.refused)[:_MOST_REFUSALS]:
            deployment.record(EventKind.NOT_SENT, call=shorten(call, 100))
        for log in await self._logs.finish(client.mark_log, has_failed=not has_worked):
            deployment.record(EventKind.FOLLOWED_LOG, **log)

    @property
    def _patience(self) -> float:
        return self._traffic.counter_deadline() - self._deployment.now()

    async def _open_client(self) -> ServerClient:
        scenario = self._scenario
        if self.external_client or scenario.accuracy or any(x.command for x in scenario.load):
            relay = on_loopback(self._relay.forward)
            self._deployment.proxy_port = await self._open.enter_async_context(relay)
        return self._server

    def _new_traffic(self) -> Traffic:
        traffic = self._traffic = _SharedTraffic(self._deployment, self._server, self._case)
        traffic.relay = self._relay
        return traffic

    async def _start(self, proof: Awaitable[bool], lag: Callable[[], float] = lambda: 0) -> bool:
        """A server that has just been rolled out may still compile for its first request."""
        began, limit = self._deployment.now(), self._scenario.timeouts.startup
        try:
            with Wait("waiting for the first tokens"):
                return await self._unless_crashed(proof, lambda: began + limit)
        except TimeoutError:
            self._give_up(stage="startup", seconds=limit)
            return False

    async def _prove_ready(self, traffic: Traffic) -> bool:
        probes = [patterns.probe(self._scenario.load, engine) for engine in traffic.pins]
        if not await traffic.send_probes(probes):
            return False
        await self._server.confirm_counters(self._patience)
        if self._server.doubt or self._scenario.parallel.dp == 1:
            return True
        return await self._prove_engines(traffic)
