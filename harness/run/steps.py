"""Taking a load's steps, and recording what shows that each took effect."""

from __future__ import annotations

import asyncio
import math
import statistics
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from harness.core.compat.idle import may_hold_blocks
from harness.core.compat.markers import PREEMPTIONS_METRIC, REJECTED_WHILE_PAUSED
from harness.core.compat.versions import Feature, has
from harness.core.recording.format import (
    EventKind,
    Manifest,
    RequestEvent,
    RequestLabels,
    StepEvidence,
    StepPlace,
    StepPurpose,
    read_manifest,
)
from harness.core.text import progress, shorten
from harness.run.deployment import Deployment
from harness.run.evidence.gpu_monitor import GpuMonitor
from harness.run.load import patterns
from harness.run.load.control import WEIGHT_CHECKER, call_for, state_shown_after
from harness.run.load.probes import Probes
from harness.run.load.sender import cancel, send_batch
from harness.run.probing import Send
from harness.scenario.load import Load
from harness.scenario.requests import Batch, Request
from harness.scenario.schema import Scenario
from harness.scenario.steps import (
    LOAD_ADAPTER,
    PAUSE,
    RELOAD_WEIGHTS,
    RESET_PREFIX_CACHE,
    RESET_WEIGHTS,
    SLEEP,
    UNLOAD_ADAPTER,
    WAKE_UP,
    ServerState,
    Step,
)

if TYPE_CHECKING:
    from harness.run.load.client import Client, Reply

_SHORTEST_HOLD = 0.5  # seconds in which a paused server has to stay silent
_MOST_HOLDS = 4  # for tokens that were on their way when it paused
_REJECTION_PATIENCE = 10.0
_CACHED_LENGTHS = (160, 2200)  # more than a usual block, and than one of a hybrid model
_ADAPTER_PROMPTS = 3
_MOVING_WEIGHTS = (SLEEP, WAKE_UP, RESET_WEIGHTS, RELOAD_WEIGHTS, LOAD_ADAPTER)


class _Failed(Exception):
    """A step or one of its requests has failed, and the run may not go on."""


class Stepper:
    """Takes the steps on one server. A method's boolean says whether the run may go on."""

    def __init__(
        self, deployment: Deployment, client: Client, scenario: Scenario, pins: Sequence[int | None]
    ) -> None:
        self._deployment, self._client, self._scenario = deployment, client, scenario
        self._pins = [*dict.fromkeys(pins)]
        self.monitor: GpuMonitor | None = None  # which shows what a sleep frees
        self._state, self._taken, self._chunks = ServerState(), list[Step](), 0
        self._probes: Probes | None = None
        self._cached: Request | None = None  # a prompt that each engine's prefix cache has
        self._held: list[asyncio.Task[RequestEvent | None]] = []
        self._hold, self._chunks_when_silent, self._startup_seconds = _SHORTEST_HOLD, 0, 0.0
        self._calling: tuple[Step, float] | None = None  # with the time at which it began
        self._step_ended = 0.0
        self._has_chunk = asyncio.Event()
        # Like a trainer, the load sends nothing new to a server that is paused or asleep.
        self.is_serving = asyncio.Event()
        self.is_serving.set()

    def note_chunk(self) -> None:
        self._chunks += 1
        self._has_chunk.set()

    def may_reject(self, error: str) -> bool:
        """Whether this is a paused server's answer. The judge decides if it had to be."""
        return bool(self._taken and REJECTED_WHILE_PAUSED.search(error))

    def waiting_since(self, last_progress: float, of_requests: float) -> float:
        """Gives the time from which a stall counts. Requests may stand still until a step ends."""
        if not self._calling:
            return max(of_requests, min(self._step_ended, self._deployment.now()))
        step, began = self._calling
        if step.name in _MOVING_WEIGHTS:  # which may take as long as a start does
            return began + max(0, self._startup_seconds - self._scenario.timeouts.stall)
        return max(began, last_progress) if step == Step(PAUSE, "wait") else began

    async def note_start(self, send: Send, loads: Sequence[Load]) -> bool:
        """Gets the answers that the server has to give again after the steps."""
        if self._probes or not any(load.steps for load in loads):
            return True
        self._startup_seconds = self._deployment.now() - self._deployment.started
        context, outputs = await self._client.longest_context(), self._scenario.outputs_for_steps
        self._probes = Probes(outputs, self._pins, context, can_salt=True)
        progress("  asking for the answers that steps must not change")
        try:
            answers = await self._ask_probes(send, "baseline")
        except _Failed:
            return False
        waits = [answer.fields["first_token_seconds"] or 0 for answer in answers]
        self._hold = max(_SHORTEST_HOLD, 2 * statistics.median(waits))
        return True

    async def before(self, send: Send, load: Load, pattern: int) -> bool:
        try:
            await self._fill_prefix_cache(send, load.before)
            for step in load.before:
                await self._take(send, step, pattern, "before")
                # At once, since the next step could repair what this one has broken.
                if self._state.is_serving:
                    await self._ask_probes(send, "outputs")
            await self._fill_prefix_cache(send, load.during)
        except _Failed:
            return False
        finally:
            await cancel(self._held)
        return True

    async def during(self, send: Send, load: Load, pattern: int, work: Awaitable[bool]) -> bool:
        """Runs a pattern's `work`, and takes each step once a token shows the server to be busy."""
        if not load.during:
            return await work

        async def take_all() -> None:
            for step in load.during:
                if self._state.is_serving:
                    self._has_chunk.clear()
                    await _first_of(asyncio.create_task(self._has_chunk.wait()), sending)
                await self._take(send, step, pattern, "during")

        async def send_all() -> None:
            if not await work:
                raise _Failed

        sending, taking = asyncio.create_task(send_all()), asyncio.create_task(take_all())
        try:
            await asyncio.gather(sending, taking)
            await self._ask_probes(send, "outputs")  # alone again, as they were at first
        except _Failed:
            return False
        finally:
            await cancel([sending, taking, *self._held])
        return True

    @cached_property
    def _manifest(self) -> Manifest:
        return read_manifest(self._deployment.recorder.folder)

    async def _take(
        self, send: Send, step: Step, pattern: int, when: Literal["before", "during"]
    ) -> None:
        deployment, earlier = self._deployment, self._state
        if step.name == UNLOAD_ADAPTER and self._taken[-1].adapter != step.adapter:
            # The steps since it was loaded must have left it working.
            await self._ask_probes(send, "adapter", step.adapter)
        place = StepPlace(number=len(self._taken), step=step.written, pattern=pattern, when=when)
        self._state = earlier.after(step)
        self._taken.append(step)
        is_back = self._state.is_serving and not earlier.is_serving
        if step.stops_generation:
            self.is_serving.clear()
        self._calling, seconds, evidence = (step, deployment.now()), None, StepEvidence()
        deployment.record(EventKind.STEP_BEGAN, **place)
        began = deployment.now()
        try:
            if step.name == SLEEP:
                evidence["gpus_before"] = await self._gpu_memory()
            checksums = await self._checksums() if step.name == RESET_WEIGHTS else {}
            if is_back:
                evidence["chunks_meanwhile"] = self._chunks - self._chunks_when_silent
            began = deployment.now()
            await self._call(step)
            seconds = deployment.now() - began
            evidence |= await self._evidence(step, checksums)
        except _BadReply as error:
            evidence["error"] = shorten(str(error), 500)
        self._calling, self._step_ended = None, math.inf
        seconds = round(deployment.now() - began if seconds is None else seconds, 6)
        if step.stops_generation and "error" not in evidence:
            await self._hold_requests(send, step)
            if step.name == SLEEP:
                evidence["gpus_after"] = await self._gpu_memory()
        self._step_ended = deployment.now()
        deployment.record(
            EventKind.STEP, **place, began=round(began, 6), seconds=seconds, **evidence
        )
        if "error" in evidence:
            raise _Failed
        if is_back:
            self.is_serving.set()
            held, self._held = self._held, []
            await _all_answered(held)
        if is_back or step.name == RESET_PREFIX_CACHE:
            await self._ask_cached(send, "cleared")
        if step.name == LOAD_ADAPTER:
            await self._ask_probes(send, "adapter", step.adapter)

    async def _call(self, step: Step) -> None:
        here, plan = self._manifest["model"].get("companions", {}), self._deployment.plan
        path, params, body = call_for(step, {key: plan.on_nodes(here[key]) for key in here})
        if step.name == RESET_PREFIX_CACHE and may_hold_blocks(self._scenario.args):
            params = (params or {}) | {"reset_external": "true"}  # a connector's hits count too
        replies = await self._client.call("POST", path, params=params, json=body)
        for reply in _accepted(path, replies):
            if isinstance(reply.json, dict) and reply.json.get("success") is False:
                raise _BadReply(f"{path} answered {reply.text}")

    async def _evidence(self, step: Step, checksums: dict[str, str]) -> StepEvidence:
        evidence = StepEvidence()
        if key := state_shown_after(step):
            evidence["states"] = [
                state is True for state in await self._read("GET", f"/{key}", key)
            ]
        if step == Step(PAUSE, "wait"):
            evidence["preemptions"] = sum(
                (await self._client.by_engine(PREEMPTIONS_METRIC)).values()
            )
        if step.name == RESET_WEIGHTS:
            later = await self._checksums()
            evidence["changed"] = sum(later.get(name) != one for name, one in checksums.items())
        if step.adapter:
            lists = await self._read("GET", "/v1/models", "data")
            evidence["states"] = [any(m.get("id") == step.adapter for m in own) for own in lists]
        if step.name == UNLOAD_ADAPTER:
            body = patterns.probe(self._scenario.load, None).body | {"model": step.adapter}
            replies = await self._client.call("POST", "/v1/completions", json=body)
            evidence["statuses"] = [reply.status for reply in replies]
        return evidence

    async def _read(self, method: str, path: str, key: str, body: Any = None) -> list[Any]:
        """Gives one key of each API server's answer."""
        replies = _accepted(path, await self._client.call(method, path, json=body))
        for reply in replies:
            if not (isinstance(reply.json, dict) and key in reply.json):
                raise _BadReply(f"{path} answered without `{key}`: {reply.text}")
        return [reply.json[key] for reply in replies]

    async def _checksums(self) -> dict[str, str]:
        found = await self._read("POST", WEIGHT_CHECKER, "checksums", {"action": "checksum"})
        return {f"{n} {name}": one for n, own in enumerate(found) for name, one in own.items()}

    async def _gpu_memory(self) -> dict[str, int]:
        if not self.monitor:
            return {}
        await self.monitor.poll()
        return self.monitor.memory

    async def _hold_requests(self, send: Send, step: Step) -> None:
        """Sends each engine a request, which must get no token, and waits for silence."""
        requests = (patterns.probe(self._scenario.load, pin) for pin in self._pins)
        labels = self._labels("held")
        self._held = [asyncio.create_task(send(request, **labels)) for request in requests]
        version = self._manifest["target"]["version"]
        if step.rejects_requests and has(version, Feature.PAUSE_REJECTS):
            await asyncio.wait(self._held, timeout=_REJECTION_PATIENCE)
        for _ in range(_MOST_HOLDS):
            self._chunks_when_silent = self._chunks
            await asyncio.sleep(self._hold)
            if self._chunks == self._chunks_when_silent:
                break

    async def _fill_prefix_cache(self, send: Send, steps: Sequence[Step]) -> None:
        """Sends a prompt twice, so that a hit shows what the steps have to clear."""
        if not any(step.clears_prefix_cache for step in steps):
            return
        most = (await self._client.longest_context() or _CACHED_LENGTHS[0]) - 1
        for length in sorted({min(length, most) for length in _CACHED_LENGTHS}):
            self._cached = patterns.cacheable(length)
            for _ in range(2):
                answers = await self._ask_cached(send, "cached")
                if all(answer.fields.get("cached_tokens") for answer in answers):
                    return

    async def _ask_cached(self, send: Send, purpose: StepPurpose) -> list[RequestEvent]:
        assert self._cached
        requests = (Request(self._cached.body, engine=pin) for pin in self._pins)
        labels = self._labels(purpose)
        return await _all_answered([asyncio.create_task(send(r, **labels)) for r in requests])

    async def _ask_probes(
        self, send: Send, purpose: StepPurpose, adapter: str | None = None
    ) -> list[RequestEvent]:
        """Sends each engine the probes one by one, with a salt that its prefix cache lacks."""
        assert self._probes
        probes, labels, answers = self._probes, self._labels(purpose), list[RequestEvent]()
        salt = f"{purpose}-{len(self._taken)}"

        async def ask(turn: Request) -> bool:
            own = probes.alone(turn.engine, salt, labels)
            for probe in own[:_ADAPTER_PROMPTS] if adapter else own:
                if not (answer := await send(replace(probe, model=adapter), **probe.labels)):
                    return False
                answers.append(answer)
            return True

        if not await send_batch(Batch([Request({}, engine=pin) for pin in self._pins]), ask):
            raise _Failed
        return answers

    def _labels(self, purpose: StepPurpose) -> RequestLabels:
        return {"stage": "step", "purpose": purpose, "steps": len(self._taken)}


class _BadReply(Exception):
    """An API server has answered a step with an error."""


def _accepted(path: str, replies: list[Reply]) -> list[Reply]:
    for reply in replies:
        if reply.status != 200:
            how = f"answered HTTP {reply.status}" if reply.status else "gave no answer"
            raise _BadReply(f"{path} {how}: {reply.text}")
    return replies


async def _all_answered(tasks: Sequence[asyncio.Task[RequestEvent | None]]) -> list[RequestEvent]:
    try:
        answers = await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)
    if None in answers:
        raise _Failed
    return [*filter(None, answers)]


async def _first_of(own: asyncio.Task[Any], other: asyncio.Task[Any]) -> None:
    try:
        await asyncio.wait([own, other], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel([own])
