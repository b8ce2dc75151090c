"""Sampling what each process and each GPU holds, for as long as a case works."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from harness.core.errors import MachineError
from harness.core.recording.format import EventKind, ProcessUsageFields
from harness.run.deployment import Deployment
from harness.run.evidence.gpu_monitor import BEHIND_A_TOOL, GpuMonitor
from harness.run.load.sender import cancel

_INTERVAL = 1.0
# After so many samples of one pattern the interval grows with its age, so a day takes 2,000.
_EVEN_SAMPLES = 300


def interval_at(age: float) -> float:
    """Gives the seconds between two samples of a pattern that has run for so long."""
    return max(_INTERVAL, age / _EVEN_SAMPLES)


async def record_usage(deployment: Deployment, monitor: GpuMonitor) -> None:
    nodes = range(len(deployment.plan.nodes))
    answers = await asyncio.gather(*(deployment.ask(n, "usage", BEHIND_A_TOOL) for n in nodes))
    processes: list[ProcessUsageFields] = [
        {"node": node, **usage}  # type: ignore[typeddict-item]
        for node, answer in enumerate(answers)
        for usage in answer["processes"]
    ]
    deployment.record(EventKind.USAGE, processes=processes, gpus=monitor.memory)


@asynccontextmanager
async def sampling_usage(deployment: Deployment, monitor: GpuMonitor) -> AsyncIterator[None]:
    task = asyncio.create_task(_keep_sampling(deployment, monitor))
    try:
        yield
    finally:
        await cancel([task])


async def _keep_sampling(deployment: Deployment, monitor: GpuMonitor) -> None:
    last = 0.0
    with suppress(MachineError, OSError):  # the deployment meets the same, and reports it
        while True:
            await asyncio.sleep(_INTERVAL)
            now = deployment.now()
            if now - last >= interval_at(now - deployment.pattern_began):
                last = now
                await record_usage(deployment, monitor)
