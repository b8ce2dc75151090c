"""The supervisor's answers to the questions that gather evidence."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any

from . import dumps, flight, procfs, stacks
from .cpu import CpuWaits
from .family import Family
from .gpu_watch import GpuWatch

SCRATCH = "<scratch>/"  # at the start of a variable's value, it stands for the node's own folder
_LONGEST_COMMAND = 1000


class Evidence:
    def __init__(self, family: Family) -> None:
        self._family, self._scratch = family, ""
        self.glances = stacks.Glances()  # during a stop
        self.peeks = stacks.Glances()  # during a wait for tokens
        self.cpu_waits = CpuWaits()
        self._watch: GpuWatch | None = None

    def settle_in(self, scratch: str, env: dict[str, str]) -> dict[str, str]:
        """Returns the variables with their paths filled in."""
        self._scratch = scratch
        for folder in (dumps.FOLDER, flight.FOLDER):
            os.mkdir(os.path.join(scratch, folder))
        return {
            name: os.path.join(scratch, text[len(SCRATCH) :]) if text.startswith(SCRATCH) else text
            for name, text in env.items()
        }

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """That evidence cannot be had is `trouble`, and must not cost the case its verdict."""
        try:
            return self._answer(request)
        except Exception as error:
            return {"trouble": f"{type(error).__name__}: {error}"}

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        kind, folder = request["kind"], os.path.join(self._scratch, dumps.FOLDER)
        pids = [pid for pid in request.get("pids", ()) if pid in self._family.pids]
        if kind == "stacks":
            return {"processes": stacks.take(request["py_spy"], pids)}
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
            return {"dumps": dumps.listing(folder), "debugger": dumps.find_debugger()}
        if kind == "dump":
            return {"data": dumps.chunk(f"{folder}/{request['pid']:d}", request["offset"])}
        if kind == "debug":
            return {"output": dumps.debug(request["debugger"], f"{folder}/{request['pid']:d}")}
        if kind == "watch":
            sys.path.append(request["library"])
            self._watch = GpuWatch(importlib.import_module("pynvml"), request["uuids"])
            return self._watch.describe()
        assert kind == "poll"
        assert self._watch
        return self._watch.poll()

    def _peek(self, py_spy: str, pids: list[int]) -> list[dict[str, Any]]:
        """Every process, with the stacks that the last peek asked for, so that nothing waits."""
        family, peeks = self._family.pids, self.peeks
        threads = {found["pid"]: found["threads"] for found in peeks.latest(family)}
        if peeks.are_done:
            # A short name lacks the package wherever a folder has no __init__.py.
            self.peeks = stacks.Glances("--full-filenames")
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
