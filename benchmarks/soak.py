"""The harness's own memory during a soak. See docs/benchmarks.md."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.analysis.checks.growth import WARM_UP


class OwnUse(NamedTuple):
    """One of the harness's processes, in resident bytes."""

    warm: int  # after the first quarter of the load
    end: int  # at the end of the load
    peak: int  # until it exits, so with the judge
    cores: float  # that it used during the load


def watch_harness(
    harness: subprocess.Popen[bytes], results: Path, seconds: float
) -> dict[str, OwnUse]:
    """Follows a `run` of one local case from outside until it exits, or ends it after `seconds`."""
    processes = {"harness": psutil.Process(harness.pid)}
    samples: dict[str, list[tuple[float, int, float]]] = {"harness": [], "supervisor": []}
    peaks = dict.fromkeys(samples, 0)
    deadline, seen, events = time.monotonic() + seconds, set[bytes](), None
    while harness.poll() is None:
        if time.monotonic() > deadline:
            harness.terminate()
            raise TimeoutError(f"the run took more than {seconds:g} s")
        time.sleep(0.1)
        events = events or next((f.open("rb") for f in results.glob("*/*/events.jsonl")), None)
        news = events.read() if events else b""
        seen |= {kind for kind in (b'"ready"', b'"load-done"') if kind in news}
        with suppress(psutil.Error):
            if seen and "supervisor" not in processes:
                (processes["supervisor"],) = processes["harness"].children()
            for name, process in processes.items():
                resident = process.memory_info().rss
                peaks[name] = max(peaks[name], resident)
                if seen == {b'"ready"'}:
                    samples[name].append((time.monotonic(), resident, sum(process.cpu_times()[:2])))
    if events:
        events.close()
    return {name: _summary(own, peaks[name]) for name, own in samples.items() if len(own) > 1}


def _summary(samples: list[tuple[float, int, float]], peak: int) -> OwnUse:
    (began, _, cpu_before), (ended, last, cpu) = samples[0], samples[-1]
    warm = samples[int(WARM_UP * len(samples))][1]
    return OwnUse(warm, last, peak, round((cpu - cpu_before) / (ended - began), 4))
