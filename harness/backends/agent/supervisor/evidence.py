"""The supervisor's answers to the questions that gather evidence."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time
from collections import deque
from typing import Any

from . import flight, procfs, tools
from .family import Family
from .gpu_watch import GpuWatch

_INTERVAL = 1.0
_MOST_KEPT = 3600
_LEAST_KEPT = 0.05  # of an interval, for a process's wait
_OWN_COST = 0.02  # of a core; a large vLLM has thousands of threads
_TICK = 1 / os.sysconf("SC_CLK_TCK")

SCRATCH = "<scratch>/"  # at the start of a variable's value, it stands for the node's own folder
_LONGEST_COMMAND = 1000


class CpuWaits:
    """Samples how long vLLM's processes waited for a CPU, and who used their cores meanwhile."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, dict[str, Any]]] = deque(maxlen=_MOST_KEPT)
        self._waits: dict[int, dict[str, float]] = {}
        self._total = self._next = 0.0
        self._last: tuple[float, int, int] | None = None

    def look(self, family: list[int]) -> None:
        now, cost = time.monotonic(), time.process_time()
        if now < self._next:
            return
        # Compilers come and go between two looks, and then count among their parents' children.
        stats = filter(None, map(procfs.stat, [os.getpid(), *family]))
        own = sum(stat.ticks + stat.childrens_ticks for stat in stats)
        busy, waited = procfs.busy_ticks(os.sched_getaffinity(0)), self._longest_waits(family)
        if self._last:
            then, own_before, busy_before = self._last
            sample = {
                "seconds": round(now - then, 3),
                "own": round((own - own_before) * _TICK, 2),
                "busy": round((busy - busy_before) * _TICK, 2),
                "waited": {p: round(s, 3) for p, s in waited if s >= _LEAST_KEPT * (now - then)},
            }
            self._samples.append((now, sample))
            self._total += max((seconds for _, seconds in waited), default=0)
        self._last = (now, own, busy)
        self._next = now + max(_INTERVAL, (time.process_time() - cost) / _OWN_COST)

    def report(self) -> dict[str, Any]:
        """A sample's `age` is that of its end, since the harness has another clock."""
        now, is_told = time.monotonic(), bool(procfs.cpu_waits(os.getpid()))
        return {
            "cores": len(os.sched_getaffinity(0)),
            "seconds": round(self._total, 3) if is_told else None,
            "samples": [{"age": round(now - end, 3), **sample} for end, sample in self._samples],
        }

    def _longest_waits(self, family: list[int]) -> list[tuple[int, float]]:
        """Returns each process's longest wait of one thread, since idle threads' waits add up."""
        before, self._waits = self._waits, {pid: procfs.cpu_waits(pid) for pid in family}
        return [
            (pid, max(wait - before.get(pid, {}).get(name, 0) for name, wait in threads.items()))
            for pid, threads in self._waits.items()
            if threads
        ]


class EvidenceCollector:
    """Answers the harness's requests for stacks, core dumps and the state of the GPUs."""

    def __init__(self, family: Family) -> None:
        self._family, self._scratch = family, ""
        self.glances = tools.StackSampler()  # during a stop
        self.peeks = tools.StackSampler()  # during a wait for tokens
        self.cpu_waits = CpuWaits()
        self._watch: GpuWatch | None = None

    def settle_in(self, scratch: str, env: dict[str, str]) -> dict[str, str]:
        """Makes the evidence folders, and returns the variables with their paths filled in."""
        self._scratch = scratch
        for folder in (tools.FOLDER, flight.FOLDER):
            os.makedirs(os.path.join(scratch, folder), exist_ok=True)
        return {
            name: os.path.join(scratch, text[len(SCRATCH) :]) if text.startswith(SCRATCH) else text
            for name, text in env.items()
        }

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Reports a failure as `trouble`, since lost evidence must not cost the verdict."""
        try:
            return self._answer(request)
        except Exception as error:
            return {"trouble": f"{type(error).__name__}: {error}"}

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        kind, folder = request["kind"], os.path.join(self._scratch, tools.FOLDER)
        pids = [pid for pid in request.get("pids", ()) if pid in self._family.pids]
        if kind == "stacks":
            return {"processes": tools.take(request["py_spy"], pids)}
        if kind == "glance":
            self._family.disown(self.glances.take(request["py_spy"], pids))
            return {}
        if kind == "glances":
            return {"processes": self.glances.latest(request["pids"])}
        if kind == "peek":
            return {"processes": self._peek(request["py_spy"], pids)}
        if kind == "cpu-waits":
            return self.cpu_waits.report()
        if kind == "flight":
            return {"ranks": flight.collect(os.path.join(self._scratch, flight.FOLDER))}
        if kind == "dumps":
            return {"dumps": tools.listing(folder), "debugger": tools.find_debugger()}
        if kind == "dump":
            return {"data": tools.chunk(f"{folder}/{request['pid']:d}", request["offset"])}
        if kind == "debug":
            return {"output": tools.debug(request["debugger"], f"{folder}/{request['pid']:d}")}
        if kind == "watch":
            sys.path.append(request["library"])
            self._watch = GpuWatch(importlib.import_module("pynvml"), request["uuids"])
            return self._watch.describe()
        assert kind == "poll"
        assert self._watch
        return self._watch.poll()

    def _peek(self, py_spy: str, pids: list[int]) -> list[dict[str, Any]]:
        """Lists every process with the stacks that the last call asked for, so nothing blocks."""
        family, peeks = self._family.pids, self.peeks
        threads = {found["pid"]: found["threads"] for found in peeks.latest(family)}
        if peeks.are_done:
            # A short name lacks the package wherever a folder has no __init__.py.
            self.peeks = tools.StackSampler("--full-filenames")
            with contextlib.suppress(OSError):  # without py-spy, compilers still show
                self._family.disown(self.peeks.take(py_spy, pids))
        return [
            {
                "pid": pid,
                "program": procfs.title(pid)[:_LONGEST_COMMAND],
                "state": stat.state,
                "ticks": stat.ticks + stat.childrens_ticks,
                "threads": threads.get(pid, []),
            }
            for pid in family
            if (stat := procfs.stat(pid))
        ]
