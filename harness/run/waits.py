"""What a deployment is waiting for, in words: its ranks' startup, its load or its end."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.analysis.logs.rank_steps import RankSteps
from harness.analysis.reports.failures import ranks
from harness.core.text import counted, shorten
from harness.core.waiting import Wait
from harness.run.deployment import Deployment

_POLL = 0.25
_NOTABLE_STALL = 10.0

Words = tuple[str, str]  # the step, and its detail


@contextmanager
def showing(describe: Callable[[], Words]) -> Iterator[None]:
    """Shows a wait for the length of the block, and keeps asking how far it is."""

    async def keep_asking() -> None:
        while True:
            wait.update(*describe())
            await asyncio.sleep(_POLL)

    with Wait() as wait:
        asking = asyncio.create_task(keep_asking())
        try:
            yield
        finally:
            asking.cancel()


def of_startup(steps: RankSteps) -> Words:
    behind, step, ahead, percent = steps.slowest()
    who = f"{ranks(behind)} of {steps.server}" if steps.server else ranks(behind)
    who = f"{who if behind else steps.server or 'vLLM'} {'are' if len(behind) > 1 else 'is'}"
    if len(behind) > 1:
        step = step.replace("its process", "their processes")
    details = (percent, f"behind {ranks(ahead)}" if ahead else "")
    return f"{who} {step}", ", ".join(filter(None, details))


def of_load(deployment: Deployment, what: str, unfinished: int, last_progress: float) -> Words:
    if deployment.is_lent:  # whoever uses the server is not waiting for it
        return "", ""
    details = []
    if deployment.answered or unfinished:
        details.append(f"{counted(deployment.answered, 'request')} done, {unfinished} open")
    if unfinished and (stalled := deployment.now() - last_progress) >= _NOTABLE_STALL:
        details.append(f"no token for {stalled:.0f} s")
    return f"running the {what}", ", ".join(details)


def of_end(deployment: Deployment) -> Words:
    """Names the ranks that are left, or else the other processes, which wait for the ranks."""
    roster, left = deployment.roster, deployment.vital_processes
    numbers = sorted({rank for rank in map(roster.rank, left) if rank is not None})
    numbers = [] if deployment.plan.servers else numbers  # each server has a rank 0
    who = ranks(numbers) if numbers else shorten(", ".join(sorted(map(roster.label, left))), 80)
    return f"waiting for {who or 'the last processes'} to exit", ""
