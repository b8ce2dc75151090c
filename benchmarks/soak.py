"""The harness's own memory during a soak. See docs/benchmarks.md."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from fixtures.bundles import make_environment
from harness.analysis.checks.growth import WARM_UP
from harness.core.recording.format import VERDICT


class OwnUse(NamedTuple):
    """One of the harness's processes, in resident bytes."""

    warm: int  # after the first quarter of the load
    end: int  # at the end of the load
    peak: int  # until it exits, so with the judge
    cores: float  # that it used during the load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=180)
    seconds = parser.parse_args().seconds
    load = {"pattern": "soak", "duration": seconds, "concurrency": 64, "output_tokens": 4}
    keys = {"model": "tiny-dense", "parallel": {"tp": 2}, "mode": "eager", "load": load}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "soak.yaml").write_text(json.dumps(keys | {"limits": {"memory_growth": "50MB"}}))
        double = make_environment(folder / "double", "0.32.0")
        words = [Path(sys.executable).with_name("vllm-harness"), "run", "soak.yaml", "--device=cpu"]
        with subprocess.Popen([*words, f"--vllm=python:{double}"], cwd=folder) as harness:
            own = watch_harness(harness, folder / "results", 2 * seconds + 120)
        (figures,) = json.loads(next(folder.glob(f"results/*/*/{VERDICT}")).read_text())["load"]
    print(f"{figures['requests']} requests in {figures['seconds']:.0f} s")
    for name, use in own.items():
        warm, end, peak = (f"{count / 1e6:.1f} MB" for count in use[:3])
        print(f"{name}: {warm} warm, {end} at the end, {peak} at most; {use.cores:.1%} of a core")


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


if __name__ == "__main__":
    main()
