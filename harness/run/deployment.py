"""A plan's nodes while they run: starting, watching, signalling and ending them."""

import asyncio
import json
import math
import shlex
import signal
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate
from typing import Any, Literal, cast

from harness.analysis.logs.detector import Detector
from harness.analysis.logs.findings import Finding
from harness.analysis.logs.rank_steps import RankSteps
from harness.analysis.logs.roster import Process
from harness.analysis.logs.timeline import step_in
from harness.backends.agent.supervisor import loopback
from harness.backends.base import Evicted, Runtime
from harness.backends.host import gpus, ports
from harness.backends.node import Message, Node, Tunnel, writes_in
from harness.core.compat.prefixes import parse_line
from harness.core.compat.ray import TOKEN_FILE
from harness.core.debug import debug, is_verbose
from harness.core.errors import MachineError
from harness.core.gpus import Gpu
from harness.core.kinds import Kind
from harness.core.plan import Plan, Service
from harness.core.recording.format import (
    Event,
    EventKind,
    ExitFields,
    FaultFields,
    Fields,
    Keywords,
    Line,
    PidFields,
    SignalFields,
    TypedKind,
)
from harness.core.recording.writer import Block, Recorder
from harness.core.text import shorten
from harness.core.topology import DECODE, ROUTER
from harness.core.waiting import Wait
from harness.run.live_analysis import Analysis
from harness.run.load.sender import cancel

_LONGEST_BAR = 500  # bytes
_TOO_MANY_TO_SHOW = (EventKind.REQUEST, EventKind.USAGE)


class RunningService:
    """A service's nodes while they run, and the way to its ports from this host."""

    def __init__(self, plan: Service, first_node: int) -> None:
        self.plan, self.first_node = plan, first_node
        self.nodes: list[Node] = []
        # By port: the node that listens there, and where this host reaches it.
        self.listeners = {plan.port: 0} | {one.port: one.node for one in plan.api_servers}
        self.local_ports = {port: port for port in self.listeners}
        self.tunnels: dict[int, Tunnel] = {}  # by node, where that is on another host
        self.is_spawned = False
        self.tops_gone = self.nodes_empty = 0

    @property
    def role(self) -> str | None:
        return self.plan.server.role if self.plan.server else None

    @property
    def name(self) -> str:
        return self.plan.server.name if self.plan.server else "vLLM"

    @property
    def local_port(self) -> int:
        return self.local_ports[self.plan.port]

    @property
    def is_remote(self) -> bool:
        return bool(self.plan.nodes[0].needs.host)

    @property
    def is_running(self) -> bool:
        return self.is_spawned and not self.has_lost_a_top()

    def has_lost_a_top(self) -> bool:
        return self.tops_gone > 0

    def is_empty(self) -> bool:
        return not self.is_spawned or self.nodes_empty == len(self.nodes)

    async def open_tunnels(self) -> None:
        for port, node in self.listeners.items():
            self.tunnels[node] = Tunnel(self.nodes[node], port)
            self.local_ports[port] = await self.tunnels[node].open()

    async def is_listening(self, port: int | None = None) -> bool:
        port = port or self.plan.port
        if not self.tunnels:
            return loopback.is_listening(port)
        answer = await self.nodes[self.listeners[port]].ask("listening", port=port)
        return bool(answer["is_listening"])

    async def require_own_listener(self, port: int) -> None:
        """Raises MachineError if another program listens on the port.

        A vLLM whose port is taken between its bind and its listen says nothing, and stays.
        """
        if (await self.nodes[self.listeners[port]].ask("taken", port=port))["is_taken"]:
            raise _port_is_taken(port)


class Deployment:
    """A running plan. It talks to each node's supervisor and records all that they report."""

    def __init__(self, plan: Plan, detector: Detector, runtime: Runtime, recorder: Recorder):
        self.plan = plan
        firsts = accumulate((len(service.nodes) for service in plan.services), initial=0)
        self.services = list(map(RunningService, plan.services, firsts))
        self.crashed = asyncio.Event()
        self.emptied = asyncio.Event()  # every process of every node is gone
        self.broken = asyncio.Event()  # the machine has failed; `close` raises the cause
        self.started = self.last_output_time = recorder.now()
        # All that comes from the detector trails a flood, until `analysis.catch_up`.
        self.analysis = Analysis(recorder, detector, self.crashed.set, self._break)
        self.roster, self.exits = detector.roster, detector.exits
        # Called at once for each line that has one of the awaited words, in any case.
        self.on_line: Callable[[Line], None] | None = None
        self.awaited_words = {plan.report_mark}
        self.on_top_exit: Callable[[int | None], None] = lambda _: None
        self.log_limit = math.inf
        self.pattern_began = self.started  # or the startup
        self.answered = 0  # of the load's requests
        self.proxy_port: int | None = None  # where the harness itself does the routing
        self.is_lent = False  # to an external client
        self._steps = {own.roster: RankSteps(own.roster) for own in detector.detectors}
        for own in detector.detectors:
            own.on_step = self._steps[own.roster].feed
        self._logged = 0
        self._runtime = runtime
        self.recorder = recorder
        self._detector, self.rules = detector, detector.rules
        self._tops: set[tuple[int, int]] = set()
        self._nodes: list[Node] = []  # of all services, in the order of `plan.nodes`
        self._faults: list[Exception] = []

    def record(
        self, kind: TypedKind[Keywords, Fields], /, *_: Keywords.args, **fields: Keywords.kwargs
    ) -> Event[Fields]:
        """Writes an event to the recording, and passes it to the detector."""
        self.analysis.add(event := self.recorder.event(kind, *_, **fields))
        if is_verbose() and event.kind not in _TOO_MANY_TO_SHOW:
            debug(f"{self.recorder.folder.name}: {kind} {shorten(json.dumps(event.fields), 400)}")
        name = str(kind)
        if name in (EventKind.EXTERNAL_CLIENT, EventKind.REQUEST, EventKind.PATTERN_DONE):
            self.is_lent = name == EventKind.EXTERNAL_CLIENT
        if name in (EventKind.READY, EventKind.PATTERN_DONE):
            self.pattern_began = event.time
        self.answered += name == EventKind.REQUEST and fields.get("stage") == "load"
        return event

    def now(self) -> float:
        return self.recorder.now()

    @property
    def frontend(self) -> RunningService:
        """The service that answers the load: the router, or else the first that generates."""
        in_order = (s for role in (ROUTER, DECODE, None) for s in self.services if s.role == role)
        return next(in_order)

    @property
    def client_port(self) -> int:
        """Where another program on this host sends its requests."""
        return self.proxy_port or self.frontend.local_port

    @property
    def has_fatal_error(self) -> bool:
        return self._detector.has_fatal_error

    @property
    def findings(self) -> list[Finding]:
        return self._detector.findings

    @property
    def vital_processes(self) -> list[Process]:
        return [p for p in self.roster.processes if p.is_vital and not (p.has_exited or p.daemon)]

    def startup_steps(self) -> RankSteps:
        """Gives each rank's step, in the first server that is not up.

        A progress bar counts too, whose line ends only with its step.
        """
        # The lines before the bar come first.
        bars = {} if self.analysis.lag else self.recorder.open_lines(_LONGEST_BAR)
        for (node, pid), text in bars.items():
            parsed = parse_line(text.decode(errors="replace"))[-1]
            if step := step_in(parsed):
                self._steps[self.roster.of_node(node)].feed(
                    self.roster.get(node, pid), step, parsed
                )
        first = [
            self._steps[self.roster.of_node(s.first_node)] for s in self.services if s.is_spawned
        ]
        return next((steps for steps in first if not steps.is_up), first[0])

    async def reach_nodes(self) -> None:
        """Starts every node's supervisor, which runs nothing until `spawn`."""
        with Wait("starting the nodes"):
            await self._reach_nodes()

    async def _reach_nodes(self) -> None:
        for service in self.services:
            for node in service.plan.nodes:
                channel = await self._runtime.start(node.needs)
                running = Node(channel, partial(self._on_message, service, len(self._nodes)))
                self._nodes.append(running)
                service.nodes.append(running)
        for service in self.services:
            if service.is_remote:
                await self.inspect()  # the wait for the cluster is no part of vLLM's startup
                await service.open_tunnels()
                self.started = self.last_output_time = self.pattern_began = self.now()

    async def ends_within(self, seconds: float) -> bool:
        """Whether the last process exits, or the machine fails, within that time."""
        ends = [asyncio.create_task(end.wait()) for end in (self.emptied, self.broken)]
        try:
            done, _ = await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(ends)
        return bool(done)

    def spawn(self, services: Iterable[RunningService] = ()) -> None:
        """Starts these services, or by default all that wait for no other."""
        for service in services or [one for one in self.services if not one.plan.starts_later]:
            service.is_spawned = True
            for index, node in enumerate(service.plan.nodes, service.first_node):
                if node.command:
                    self._spawn(index, node.command, node.env)
        self.emptied.clear()

    def spawn_ray(self, index: int) -> None:
        node = self.plan.nodes[index]
        assert node.ray
        self.recorder.masker = self.recorder.masker.with_more([node.private_files[TOKEN_FILE]])
        self._spawn(index, node.ray.command, node.env | node.ray.env, is_ray=True)

    def signal_ray(self, index: int, number: signal.Signals) -> None:
        self._nodes[index].request("signal", signal=number, to_ray=True)

    def _spawn(
        self, index: int, command: list[str], env: dict[str, str], is_ray: bool = False
    ) -> None:
        node = self.plan.nodes[index]
        words = [*map("=".join, env.items()), *command]
        debug(f"{node.needs.name} runs env {shlex.join(self.recorder.masker.value(words))}")
        self._nodes[index].request(
            "spawn",
            command=command,
            env=env,
            folder=node.folder,
            private_folders=node.private_folders,
            private_files=node.private_files,
            is_ray=is_ray,
        )

    async def ask_to_stop(self, when: str, spared: RunningService | None = None) -> None:
        """Signals each node's top process, as systemd does, or its group, as Ctrl-C does."""
        # Whatever has died by now must be on record as having died before the signal.
        await self.inspect()
        for service in (one for one in self.services if one.is_spawned and one is not spared):
            number, to_group = service.plan.stop_signal, service.plan.signals_group
            to: Literal["group", "server"] = "group" if to_group else "server"
            fields = SignalFields(signal=number.name, to=to, when=when)
            if service.role:
                fields["server"] = service.name
            self.record(EventKind.SIGNAL, **fields)
            for node in service.nodes:
                node.request("signal", signal=number, to_group=to_group)

    async def inject(self, victim: Process, number: signal.Signals, rank: int) -> None:
        """Sends a fault's signal to the process of one rank."""
        await self.inspect()
        fields = FaultFields(signal=number.name, rank=rank, node=victim.node, pid=victim.pid)
        if server := self.roster.of_node(victim.node).server:
            fields["server"] = server.name
        self.record(EventKind.FAULT, **fields)
        self._nodes[victim.node].request("signal", signal=number, pid=victim.pid)

    async def inject_into_all(self, service: RunningService, number: signal.Signals) -> None:
        """Sends a fault's signal to every process of a service, as the loss of its pod would."""
        await self.inspect()
        node, name = service.first_node, service.name
        top = next((pid for its_node, pid in self._tops if its_node == node), 0)
        self.record(EventKind.FAULT, signal=number.name, rank=None, node=node, pid=top, server=name)
        for running in service.nodes:
            await running.ask("signal-all", signal=number)

    async def inspect(self) -> list[Message]:
        """Asks each node which processes, ports and files in /dev/shm it has now."""
        return list(await asyncio.gather(*(node.inspect() for node in self._nodes)))

    async def ask(self, node: int, kind: str, extra_seconds: float = 0, **fields: Any) -> Message:
        return await self._nodes[node].ask(kind, extra_seconds, **fields)

    async def gpu_memory(self, used: list[Gpu]) -> dict[str, int]:
        """Gives the bytes in use on each GPU, by UUID."""
        if not (used and self.frontend.is_remote):
            return gpus.memory_used(used)
        answers = await asyncio.gather(*(node.ask("gpus") for node in self._nodes))
        seen = {gpu["uuid"]: gpu["used_bytes"] for answer in answers for gpu in answer["gpus"]}
        if lost := [gpu.uuid for gpu in used if gpu.uuid not in seen]:
            raise MachineError(f"its node no longer shows {', '.join(lost)}")
        return {gpu.uuid: seen[gpu.uuid] for gpu in used}

    async def close(self) -> None:
        """Ends everything, whatever has gone wrong, and only then raises what went wrong."""
        try:
            self.record(EventKind.CLEAN_UP)
        finally:
            for tunnel in (one for service in self.services for one in service.tunnels.values()):
                tunnel.close()
            closing = (node.close() for node in self._nodes)
            with Wait("cleaning up"):
                results = await asyncio.gather(*closing, return_exceptions=True)
        self._keep(self.recorder.finish_lines())
        await self.analysis.finish()
        if evicted := next((fault for fault in results if isinstance(fault, Evicted)), None):
            self.recorder.event(EventKind.MACHINE_ERROR, message=str(evicted), evicted=True)
            raise evicted
        for fault in (*self._faults, *results):
            if isinstance(fault, BaseException):
                raise fault
        for service in self.services:
            if service.nodes and not service.is_remote:
                self._require_free_ports(service)

    def _require_free_ports(self, service: RunningService) -> None:
        """Raises MachineError if anything still listens, now that our processes are gone.

        vLLM shares its port with any other program that asks to, and would not notice one.
        """
        could_not_bind = any(finding.kind is Kind.PORT_IN_USE for finding in self.findings)
        for port in [
            *service.listeners,
            *(ports.block_from(service.plan.port) if could_not_bind else ()),
        ]:
            if loopback.is_listening(port):
                raise _port_is_taken(port)

    def _on_message(self, service: RunningService, node: int, message: Message) -> None:
        try:
            self._handle(service, node, message)
        except Exception as fault:  # such as a full disk; the node's later messages still count
            self._break(fault)

    def _break(self, fault: Exception) -> None:
        if not self._faults:
            self._faults.append(fault)
        self.broken.set()

    def _handle(self, service: RunningService, node: int, message: Message) -> None:
        match message.pop("kind"):
            case "output" if self._logged <= self.log_limit:
                self._keep(self.recorder.writes(node, writes_in(message)))
                self.last_output_time = self.now()
                self._logged += sum(message["sizes"])
                if self._logged > self.log_limit:
                    raise MachineError(f"vLLM's output passed log-limit ({self.log_limit:,} bytes)")
            case "exit":
                exit = cast(ExitFields, {"node": node, **message})
                who = (node, exit["pid"])
                self._keep(self.recorder.finish_lines(who))
                self.record(EventKind.EXIT, **exit)
                if any((p.node, p.pid) == who for p in self.vital_processes):
                    self.crashed.set()  # the detector may be far behind
                if who in self._tops:
                    self._tops.remove(who)
                    service.tops_gone += 1
                    self.on_top_exit(exit["code"])
            case "spawned":
                top = cast(PidFields, {"node": node, **message})
                self._tops.add((node, top["pid"]))
                self.record(EventKind.SPAWNED, **top)
            case "ray-spawned":
                self.record(EventKind.RAY_START, node=node, **message)
            case "process":
                self.record(EventKind.PROCESS, node=node, **message)
            case "frozen":
                self.record(EventKind.FROZEN, node=node, **message)
            case "empty":
                service.nodes_empty += 1
                if all(one.is_empty() for one in self.services):
                    self.emptied.set()
            case "tunnel" if tunnel := service.tunnels.get(node - service.first_node):
                tunnel.hear(message)
            case "failure":
                raise MachineError(message["message"])
            case "lost":
                self.broken.set()

    def _keep(self, blocks: Iterable[Block]) -> None:
        """Passes newly recorded output to the detector, and awaited lines to `on_line`."""
        self.analysis.wake()
        if not self.on_line:
            return
        words = [word.encode().lower() for word in self.awaited_words]
        for block in blocks:
            if _holds_any(block.data, words):
                for line, raw in block.lines():
                    if _holds_any(raw, words):
                        self.on_line(line)


def _holds_any(data: bytes, words: list[bytes]) -> bool:
    return any(map(data.lower().__contains__, words))


def _port_is_taken(port: int) -> MachineError:
    return MachineError(
        f"another program listens on port {port}, which was this case's; "
        "VLLM_HARNESS_PORTS names another range"
    )
