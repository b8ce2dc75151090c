"""Waiting until vLLM's gauges show that a load has left no request and no KV block behind."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from harness.core.compat import markers
from harness.core.compat.idle import holds_blocks, holds_requests, may_hold_blocks
from harness.core.compat.versions import Feature, has
from harness.core.recording.format import EngineGaugeFields, EventKind, read_manifest
from harness.run.deployment import Deployment
from harness.scenario.schema import Scenario

if TYPE_CHECKING:
    from harness.run.load.client import Client

_METRICS = (
    markers.RUNNING_REQUESTS_METRIC,
    markers.WAITING_REQUESTS_METRIC,
    markers.KV_CACHE_USAGE,
    markers.GENERATED_TOKENS_METRIC,
)
_POLL = 0.05
_WAITS = (0.5, 0.5, 1.0, 2.0, 4.0)  # seconds, with a request to each engine between them

_Gauges = dict[int, dict[str, float]]  # by engine and metric


class IdleWatch:
    """Compares the gauges after a load with those before it, and records the result."""

    def __init__(self, deployment: Deployment, client: Client, scenario: Scenario) -> None:
        self._deployment, self._client = deployment, client
        self._may_hold_blocks = may_hold_blocks(scenario.args)
        self._before: _Gauges = {}

    async def note_start(self) -> None:
        """Some models keep blocks for good, such as those of their attention sinks."""
        version = read_manifest(self._deployment.recorder.folder)["target"]["version"]
        self._before = await self._read() if has(version, Feature.IDLE_GAUGES) else {}

    async def record_end(self, step_engines: Callable[[], Awaitable[bool]]) -> bool:
        """Says whether the run may go on. A healthy server takes one look.

        Only an engine's step sets its gauges, and with several API servers an older value can be
        written last. So a gauge counts only after `step_engines` has renewed it several times.
        """
        began, engines, is_generating = time.monotonic(), list[EngineGaugeFields](), False
        for number, seconds in enumerate(_WAITS if self._before else ()):
            if number and not await step_engines():
                return False
            engines, is_generating = await self._wait(seconds)
            if not self._is_busy(engines):
                break
        self._deployment.record(
            EventKind.IDLE,
            engines=engines,
            is_generating=is_generating,
            seconds=round(time.monotonic() - began, 3),
        )
        return True

    async def _wait(self, seconds: float) -> tuple[list[EngineGaugeFields], bool]:
        """Gives the last gauges, and whether tokens were counted in the wait's second half."""
        deadline, tokens = time.monotonic() + seconds, []
        while True:
            now = await self._read()
            tokens.append(sum(own[markers.GENERATED_TOKENS_METRIC] for own in now.values()))
            engines = [self._fields(engine, own) for engine, own in sorted(now.items())]
            if not self._is_busy(engines) or time.monotonic() > deadline:
                return engines, tokens[-1] > tokens[len(tokens) // 2]
            await asyncio.sleep(_POLL)

    def _is_busy(self, engines: list[EngineGaugeFields]) -> bool:
        has_blocks = not self._may_hold_blocks and any(map(holds_blocks, engines))
        return has_blocks or any(map(holds_requests, engines))

    def _fields(self, engine: int, gauges: dict[str, float]) -> EngineGaugeFields:
        return {
            "engine": engine,
            "running": int(gauges[markers.RUNNING_REQUESTS_METRIC]),
            "waiting": int(gauges[markers.WAITING_REQUESTS_METRIC]),
            "kv_usage": gauges[markers.KV_CACHE_USAGE],
            "kv_usage_before": self._before.get(engine, {}).get(markers.KV_CACHE_USAGE, 0),
        }

    async def _read(self) -> _Gauges:
        """Leaves out an engine that lacks one of the metrics."""
        found: _Gauges = {}
        for sample in await self._client.samples(*_METRICS) or ():
            engine = sample.labels.get("engine", "")
            if sample.name in _METRICS and engine.isdecimal() and 0 <= sample.value < 1e18:
                found.setdefault(int(engine), {})[sample.name] = sample.value
        return {engine: own for engine, own in found.items() if len(own) == len(_METRICS)}
