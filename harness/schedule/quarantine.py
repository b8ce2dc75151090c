"""The GPUs that have failed in this run, for all of its processes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harness.record.format import write_json


class Failed(NamedTuple):
    reason: str
    host: str | None  # of a cluster


class Quarantine:
    def __init__(self) -> None:
        self._shared: Callable[[], Path | None] = lambda: None
        self._failed: dict[str, Failed] = {}

    def share_through(self, shared: Callable[[], Path | None]) -> None:
        """`shared` gives the folder that the run's processes have in common, once there is one."""
        self._shared = shared

    def add(self, uuid: str, failed: Failed) -> None:
        self._failed[uuid] = failed
        if folder := self._shared():
            write_json(folder / f"failed-{uuid}.json", [uuid, *failed])

    @property
    def gpus(self) -> dict[str, Failed]:
        for file in folder.glob("failed-*.json") if (folder := self._shared()) else ():
            uuid, *failed = json.loads(file.read_text())
            self._failed[uuid] = Failed(*failed)
        return self._failed
