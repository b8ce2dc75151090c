"""Every process's stacks before anything kills it, and whether a silent vLLM is compiling."""

import asyncio
import math
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

from harness.analysis.checks.stacks import frame_in_words, state_in_words
from harness.analysis.logs.roster import Process
from harness.backends.node import Message
from harness.core.compat import waits
from harness.core.errors import MachineError
from harness.core.recording.format import STACKS, EventKind, ProcessStateFields, StackFields
from harness.core.text import progress
from harness.run.deployment import Deployment
from harness.run.evidence.instruments import py_spy
from harness.scenario.schema import Timeouts

_FIRST_GLANCE = 3.0  # seconds; older releases kill a worker after 4
_LOOKS_IN_A_STALL = 6
_LONGEST_PAUSE = 10.0
_BUSY = 5  # ticks a second, of 100
# Asleep in a compiler, a rank may be waiting for another case's build, or may be deadlocked.
_STALLS_WHILE_ASLEEP = 5


async def take_stacks(deployment: Deployment, busy: dict[str, int]) -> None:
    """Records every process's stacks, before anything kills it. `busy` is GPU utilisation."""
    progress("  it hangs; taking stacks")
    stacks = await ask_all(deployment, "stacks", deployment.vital_processes)
    flights = await ask_all(deployment, "flight", [])
    collectives = {rank: last for one in flights for rank, last in one.get("ranks", {}).items()}
    _record(deployment, stacks, busy, collectives)


async def keep_sampling_stacks(deployment: Deployment) -> None:
    """Samples stacks during a stop, since vLLM kills a hung process before our timeout."""
    pause = _FIRST_GLANCE
    with suppress(MachineError):  # the deployment meets the same, and reports it
        while True:
            await asyncio.sleep(pause)
            await ask_all(deployment, "glance", deployment.vital_processes)
            pause *= 1.5


async def record_stacks_of_the_killed(deployment: Deployment) -> None:
    """Records the last sampled stacks of the processes that ended by SIGKILL."""
    killed = [exit.process for exit in deployment.exits if exit.code == -signal.SIGKILL]
    stacks = await ask_all(deployment, "glances", killed) if killed else []
    if any(answer.get("processes") for answer in stacks):
        _record(deployment, stacks, {}, {})


async def ask_all(deployment: Deployment, kind: str, about: Sequence[Process]) -> list[Message]:
    tool = deployment.plan.on_nodes(py_spy())
    questions = (
        deployment.ask(node, kind, py_spy=tool, pids=[p.pid for p in about if p.node == node])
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
        missing = "native stack" if process["threads"] else "stack"
        lines.append(f"No {missing}: {process['trouble']}")
    for thread in process["threads"]:
        lines += ["", f"Thread {thread['name']}"]
        lines += [f"    {frame_in_words(frame)}" for frame in thread["frames"]]
    return "\n".join(lines) + "\n"


class CompileWatch:
    """Finds out whether a silent vLLM is compiling, as it may for a new kind of request."""

    def __init__(self, deployment: Deployment, timeouts: Timeouts) -> None:
        self.sign = ""  # the latest, in words
        self._deployment, self._stall = deployment, timeouts.stall
        # vLLM's own timeouts for a step are raised beyond this one.
        self._longest = max(timeouts.startup, timeouts.stall)
        self._seen = -math.inf
        self._ticks: dict[tuple[int, int], int] = {}

    def patience(self, silent_since: float) -> float:
        """Gives the seconds that this silence may last, by what has been seen in it so far."""
        return min(self._stall + math.ceil(max(self._seen - silent_since, 0)), self._longest)

    async def keep_looking(self, silent_since: Callable[[], float]) -> None:
        pause = min(self._stall / _LOOKS_IN_A_STALL, _LONGEST_PAUSE)
        with suppress(MachineError):  # the deployment meets the same, and reports it
            while self._longest > self._stall:
                await asyncio.sleep(pause)
                silence = self._deployment.now() - silent_since()
                if silence < pause:
                    self._ticks = {}
                elif sign := await self._look(pause, silence < _STALLS_WHILE_ASLEEP * self._stall):
                    self.sign, self._seen = sign, self._deployment.now()

    async def _look(self, pause: float, may_sleep: bool) -> str | None:
        answers = await ask_all(self._deployment, "peek", self._deployment.vital_processes)
        found = {
            (node, process["pid"]): process
            for node, answer in enumerate(answers)
            for process in answer.get("processes", [])
        }
        before, self._ticks = self._ticks, {who: one["ticks"] for who, one in found.items()}
        # The first look of a silence only counts ticks: its stacks are from an earlier one.
        for who, process in found.items() if before else ():
            is_busy = process["ticks"] - before.get(who, 0) >= _BUSY * pause
            if sign := sign_of_compiling(process, is_busy, may_sleep):
                return sign
        return None


def sign_of_compiling(process: Message, is_busy: bool, may_sleep: bool) -> str | None:
    """Says in words what shows that the process is compiling, if anything does."""
    if process["state"] == "T":
        return None
    if is_busy and (compiler := waits.COMPILER.match(process["program"])):
        return f"{compiler['name'] or compiler['pool']} was running"
    for thread in process["threads"] if is_busy or may_sleep else ():
        for frame in map(frame_in_words, thread["frames"]):
            # An autotuner runs kernels, and waits behind a collective that hangs.
            if waits.FOR_PEERS.match(frame) or waits.FOR_THE_GPU.match(frame):
                break
            if waits.COMPILING.match(frame):
                return f"a stack was in {frame}"
    return None
