"""The files of a recording. docs/recordings.md is their manual."""

import json
import os
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from harness.errors import UsageError

RECORDING_FORMAT = 1

# In the folder of a run.
INDEX = "index.json"
JUNIT = "junit.xml"
# In the recording of one attempt.
MANIFEST = "manifest.json"
EVENTS = "events.jsonl"
COMBINED_LOG = "combined.log"
LINE_INDEX = "lines.tsv"
RANK_LOGS = "ranks"
VERDICT = "verdict.json"
STACKS = "stacks"
DUMPS = "dumps"
# Folders within a recording, each a recording itself.
RESTART = "restart"
REFERENCE = "reference"
CROWDED = "crowded"
WITH_DUMPS = "with-dumps"
BLOCKING = "blocking"
PREFLIGHT = "preflight"
KNOWN_GOOD = "known-good"
FOLLOW_UPS = (WITH_DUMPS, BLOCKING, PREFLIGHT, KNOWN_GOOD)


class EventKind(StrEnum):
    SKIPPED = "skipped"
    MACHINE_ERROR = "machine-error"
    PLACED = "placed"  # it has its devices; all before was fetching and waiting
    GPU_MEMORY = "gpu-memory"
    GPU_EVENT = "gpu-event"  # an Xid, new ECC errors, or a GPU that is lost
    GPU_PROCESSES = "gpu-processes"  # who uses each GPU, once the server is ready
    SPAWNED = "spawned"  # a node's top process
    PROCESS = "process"  # any process, when it is born or changes its title
    FROZEN = "frozen"  # a signal stopped a process, or let it continue
    DRIVER = "driver"  # offline, the process that holds a DP rank's `LLM`
    EXIT = "exit"
    LISTENING = "listening"  # our own server answers; that is not yet proof that it works
    ENGINES = "engines"  # how many tokens each DP engine has generated
    READY = "ready"
    GUEST = "guest"  # a program sends requests of its own, which are not recorded
    REQUEST = "request"
    PATTERN_DONE = "pattern-done"
    LOAD_CUT = "load-cut"  # the time of an exploration's launch ran out between two patterns
    LOAD_DONE = "load-done"
    GAVE_UP = "gave-up"  # the run stopped waiting for something
    COMPILING = "compiling"  # a wait for tokens went past the stall timeout, with good reason
    CPU_WAIT = "cpu-wait"  # how long a node's processes waited for a CPU
    STACKS = "stacks"
    CORE_DUMPS = "core-dumps"  # after a kernel's fault: whether cuda-gdb is at hand, and its words
    COLLECTIVE = "collective"  # a report of the plain all-reduce
    SIGNAL = "signal"  # the request to stop
    FAULT = "fault"  # the harness killed or froze a rank, as the scenario asks
    FINISHED = "finished"  # offline work has come to its own end
    STRESS_DONE = "stress-done"
    LEFTOVERS = "leftovers"
    CLEAN_UP = "clean-up"  # from here on, the harness is the one that kills
    INTERRUPTED = "interrupted"
    CLOSED = "closed"


@dataclass(frozen=True)
class Event:
    time: float  # seconds since the recording began
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    time: float
    node: int
    pid: int  # of the writer; 0 where unknown
    text: str


def require_readable(what: object, its_format: int, newest_known: int) -> None:
    if its_format > newest_known:
        raise UsageError(f"{what} was written by a newer vllm-harness; upgrade to read it")


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    require_readable(folder, manifest["format"], RECORDING_FORMAT)
    return manifest


def write_atomically(file: Path, content: str) -> None:
    draft = file.with_name(f".{file.name}.draft")
    draft.write_text(content, "utf-8")
    os.replace(draft, file)


def write_json(file: Path, value: Any) -> None:
    write_atomically(file, json.dumps(value, indent=2) + "\n")
