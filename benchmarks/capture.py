"""How fast a process can write its log under the harness, beside a file. See docs/benchmarks.md."""

import argparse
import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from signal import SIGTERM
from statistics import median, quantiles

from harness.analysis.logs.detector import Detector
from harness.analysis.logs.roster import Roster
from harness.analysis.logs.rules import built_in_rules
from harness.backends.host.ports import free_block
from harness.backends.local import LocalRuntime
from harness.core.kinds import Kind
from harness.core.plan import NodeNeeds, NodePlan, Plan, Readiness, Service
from harness.core.recording.secrets import Masker
from harness.core.recording.writer import Recorder
from harness.core.topology import Topology
from harness.run.deployment import Deployment

# Each line differs from the others, so that no cache of the detector's helps.
WRITER = """
import os, sys, time
total, each, result = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
line = b"(Worker_TP0 pid=%d) DEBUG 01-02 03:04:05 [runner.py:7] step %%09d " % os.getpid()
line += b"." * (126 - len(line % 0)) + b" \\n"
began = time.monotonic()
for first in range(0, total // 128, each):
    data = b"".join([line % number for number in range(first, first + each)])
    while data:
        data = data[os.write(1, data):]
seconds = time.monotonic() - began
print("RuntimeError: CUDA error: an illegal memory access was encountered")
with open(result, "w") as file:
    file.write(str(seconds))
"""
SECRETS = ["hf_" + "a1b2" * 8, "sesame"]
_TIMER = 0.005


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=64)
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    for each in (256, 1):
        rows = [measure(options.megabytes, each) for _ in range(options.pairs)]
        print(f"{each} lines in each write:")
        for name in rows[0]:
            values = [row[name] for row in rows]
            print(f"  {name}: {median(values):.1f} ({min(values):.1f} to {max(values):.1f})")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB")


def measure(megabytes: int, each: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        result = folder / "seconds"
        command = [sys.executable, "-c", WRITER, str(megabytes * 10**6), str(each), str(result)]
        with (folder / "plain.log").open("wb") as file:
            subprocess.run(command, stdout=file, check=True)
        into_file = float(result.read_text())
        late, late_when_idle, analysis = asyncio.run(capture(command, folder))
        sizes = {os.path.getsize(folder / log) for log in ("plain.log", "combined.log")}
        if len(sizes) != 1:
            sys.exit(f"the logs differ in size: {sizes}")
        return {
            "into a file, MB/s": megabytes / into_file,
            "under the harness, MB/s": megabytes / float(result.read_text()),
            "a timer's delay with a backlog, 99th percentile, ms": late,
            "the same with none": late_when_idle,
            "seconds until the last line's fault is found": analysis,
        }


async def capture(command: list[str], folder: Path) -> tuple[float, float, float]:
    deployment = deployment_of(command, folder)
    try:
        await deployment.reach_nodes()
        deployment.spawn()
        await deployment.ends_within(600)
        ended = time.monotonic()
        late = await timers_delay()
        await deployment.analysis.catch_up()
        analysis = time.monotonic() - ended
        if [finding.kind for finding in deployment.findings] != [Kind.ILLEGAL_MEMORY_ACCESS]:
            sys.exit("the fault in the last line was not found")
        return late, await timers_delay(), analysis
    finally:
        await deployment.close()


def deployment_of(command: list[str], folder: Path) -> Deployment:
    node = NodePlan(NodeNeeds("writer", sys.executable), command, {}, {})
    service = Service([node], free_block(), Readiness.OUTPUT, SIGTERM, signals_group=False)
    plan = Plan([service], "eager", "writer", [], "", None, False, False, False, False, [], [])
    detector = Detector(Roster(Topology()), built_in_rules())
    return Deployment(plan, detector, LocalRuntime(), Recorder(folder, Masker(SECRETS)))


async def timers_delay() -> float:
    """What the load's client, which shares the thread, would add to a latency."""
    delays = []
    for _ in range(200):
        began = time.monotonic()
        await asyncio.sleep(_TIMER)
        delays.append(time.monotonic() - began - _TIMER)
    return quantiles(delays, n=100)[-1] * 1000


if __name__ == "__main__":
    main()
