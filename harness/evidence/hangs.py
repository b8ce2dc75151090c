"""Every process's stacks, into the recording, before anything kills it."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from harness.deploy.deployment import Deployment
from harness.errors import MachineError
from harness.evidence.instruments import py_spy
from harness.judge.stacks import frame_in_words, state_in_words
from harness.logs.roster import Process
from harness.record.format import STACKS, EventKind, ProcessStateFields, StackFields
from harness.runtime.node import Message
from harness.text import progress

_FIRST_GLANCE = 3.0  # seconds; older releases kill a worker after 4


async def take_stacks(deployment: Deployment, busy: dict[str, int]) -> None:
    """`busy` is each GPU's utilisation."""
    progress("  it hangs; taking stacks")
    stacks = await ask_all(deployment, "stacks", deployment.vital_processes)
    flights = await ask_all(deployment, "flight", [])
    collectives = {rank: last for one in flights for rank, last in one.get("ranks", {}).items()}
    _record(deployment, stacks, busy, collectives)


async def keep_glancing(deployment: Deployment) -> None:
    """vLLM kills a process that hangs in its stop before any timeout of ours runs out."""
    pause = _FIRST_GLANCE
    with suppress(MachineError):  # the deployment meets the same, and reports it
        while True:
            await asyncio.sleep(pause)
            await ask_all(deployment, "glance", deployment.vital_processes)
            pause *= 1.5


async def keep_glances_of_the_killed(deployment: Deployment) -> None:
    killed = [exit.process for exit in deployment.exits if exit.code == -signal.SIGKILL]
    stacks = await ask_all(deployment, "glances", killed) if killed else []
    if any(answer.get("processes") for answer in stacks):
        _record(deployment, stacks, {}, {})


async def ask_all(deployment: Deployment, kind: str, about: Sequence[Process]) -> list[Message]:
    questions = (
        deployment.ask(node, kind, py_spy=py_spy(), pids=[p.pid for p in about if p.node == node])
        for node in range(len(deployment.plan.nodes))
    )
    return list(await asyncio.gather(*questions))


def _record(
    deployment: Deployment, by_node: list[Message], busy: dict[str, int], collectives: Message
) -> None:
    roster, processes, files = deployment.roster, [], set()
    for node, answer in enumerate(by_node):
        for found in answer.get("processes", []):
            label = roster.label(roster.get(node, found["pid"]))
            name = f"{label}-node{node}-pid{found['pid']}" if label in files else label
            files.add(name)
            deployment.recorder.write_text(f"{STACKS}/{name}.txt", _in_full(label, found))
            threads = found.pop("threads")
            frames = threads and threads[0]["frames"]
            processes.append(cast(StackFields, {"node": node, **found, "frames": frames}))
    deployment.record(
        EventKind.STACKS,
        processes=processes,
        gpu_utilisation=busy,
        collectives=collectives,
        trouble=[answer["trouble"] for answer in by_node if "trouble" in answer],
    )


def _in_full(label: str, process: dict[str, Any]) -> str:
    state = state_in_words(cast(ProcessStateFields, process))
    lines = [f"{label}, pid {process['pid']}: {state}"]
    if process["trouble"]:
        lines.append(f"No {'native ' * bool(process['threads'])}stack: {process['trouble']}")
    for thread in process["threads"]:
        lines += ["", f"Thread {thread['name']}"]
        lines += [f"    {frame_in_words(frame)}" for frame in thread["frames"]]
    return "\n".join(lines) + "\n"
