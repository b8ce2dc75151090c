"""Whether vLLM is compiling while no token comes. The first request of a new kind can do that."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from harness.deploy.deployment import Deployment
from harness.dialect import waits
from harness.errors import MachineError
from harness.evidence.hangs import ask_all
from harness.judge.stacks import frame_in_words
from harness.runtime.node import Message
from harness.scenario.schema import Timeouts

_LOOKS_IN_A_STALL = 6
_LONGEST_PAUSE = 10.0
_BUSY = 5  # ticks a second, of 100
# Asleep in a compiler, a rank may be waiting for another case's build, or may be deadlocked.
_STALLS_WHILE_ASLEEP = 5


class CompileWatch:
    def __init__(self, deployment: Deployment, timeouts: Timeouts) -> None:
        self.sign = ""  # the latest, in words
        self._deployment, self._stall = deployment, timeouts.stall
        # vLLM's own timeouts for a step are raised beyond this one.
        self._longest = max(timeouts.startup, timeouts.stall)
        self._seen = -math.inf
        self._ticks: dict[tuple[int, int], int] = {}

    def patience(self, silent_since: float) -> float:
        """The seconds that this silence may last, by what has been seen in it so far."""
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
