"""What the harness costs, each figure beside its baseline. See docs/benchmarks.md."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from fixtures.bundles import make_environment

REPOSITORY = Path(__file__).parents[1]
HARNESS = str(Path(sys.executable).with_name("vllm-harness"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", help="a target for the CPU (default: the test double)")
    parser.add_argument("--case", default="tp1[eager]")
    parser.add_argument("--runtime", default="local")
    parser.add_argument("--pairs", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        target = options.vllm or f"python:{make_environment(folder / 'double', '0.32.0')}"
        run = [HARNESS, "run", "--vllm", target, "--device", "cpu", "--runtime", options.runtime]
        compare_with_bare_script([*run, options.case], options.pairs, folder)
        if options.runtime == "local":
            for phase in ("startup", "load"):
                time_dead_rank(run, phase, folder)
        time_collection(folder)


def compare_with_bare_script(run: list[str], pairs: int, folder: Path) -> None:
    def with_harness(number: int) -> tuple[float, float]:
        seconds, _ = timed([*run, "--results", str(folder / f"run{number}")])
        lives = [
            e["time"] for e in events(folder / f"run{number}") if e["kind"] in ("spawned", "exit")
        ]
        return seconds, seconds - (lives[-1] - lives[0])

    def without(_: int) -> tuple[float, float]:
        # Without -P, the bisect.py beside it would hide the standard library's.
        seconds, printed = timed([sys.executable, "-P", str(bare), str(manifest), stop])
        return seconds, seconds - float(printed)

    with_harness(0)  # installs the target, and warms the page cache
    bare, manifest = REPOSITORY / "benchmarks/bare.py", next(folder.glob("run0/*/*/manifest.json"))
    stop = next(e["signal"] for e in events(folder / "run0") if e["kind"] == "signal")
    results: dict[Any, list[tuple[float, float]]] = {with_harness: [], without: []}
    for number in range(1, pairs + 1):
        for way in list(results)[:: 1 if number % 2 else -1]:
            results[way].append(way(number))

    totals = [[total for total, _ in rows] for rows in results.values()]
    outside = [median(extra for _, extra in rows) for rows in results.values()]
    added = [ours - theirs for ours, theirs in zip(*totals, strict=True)]
    print(f"whole case:   harness {spread(totals[0])}, bare script {spread(totals[1])}")
    print(f"added:        {spread(added)}; ratio {median(totals[0]) / median(totals[1]):.3f}")
    print(
        f"before and after the server's life: harness {outside[0]:.2f} s, bare {outside[1]:.2f} s"
    )


def time_dead_rank(run: list[str], phase: str, folder: Path) -> None:
    """From SIGKILL of rank 1 to the harness's exit, beside the timeout that it did not need."""
    timeouts = {"startup": 900, "stall": 60}
    scenario = {
        "model": "tiny-dense",
        "parallel": {"tp": 2},
        "load": {"output_tokens": 4000},
        "timeouts": timeouts,
        # Holds the double in the phase until the kill. Real vLLM is slow enough by itself.
        "env": {"DOUBLE_FAULTS": "hang:1:startup" if phase == "startup" else "slow-stream"},
    }
    file, results = folder / "dead.yaml", folder / phase
    file.write_text(json.dumps(scenario))
    command = [*run, str(file), "--results", str(results), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as harness:
        while (pid := victim(results, phase)) is None:
            if harness.poll() is not None:
                sys.exit("the case ended before its rank could be killed")
            time.sleep(0.05)
        os.kill(pid, signal.SIGKILL)
        killed = time.monotonic()
        cause = json.loads(harness.communicate()[0])["attempts"][0]["verdict"]["root_cause"]
    seconds, limit = (
        time.monotonic() - killed,
        timeouts["startup" if phase == "startup" else "stall"],
    )
    print(
        f"dead rank in {phase}: {cause['kind']} on rank {cause['rank']} after {seconds:.1f} s; "
        f"{seconds / limit:.3f} of its {limit} s timeout"
    )


def victim(results: Path, phase: str) -> int | None:
    log = next(results.glob("*/*/ranks/rank1.log"), None)
    if log is None or (phase == "load" and not any(e["kind"] == "ready" for e in events(results))):
        return None
    found = re.search(r"pid=(\d+)\)", log.read_text())
    return int(found[1]) if found else None


def time_collection(folder: Path) -> None:
    collect = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider"]
    (folder / "test_one.py").write_text("def test_one(): ...\n")
    ours = [timed(collect)[0] for _ in range(5)]
    plain = [
        timed([*collect, "-p", "no:vllm-harness", str(folder / "test_one.py")])[0] for _ in range(5)
    ]
    print(
        f"collection:   the catalogue {spread(ours)}, one test without the plugin {spread(plain)}"
    )


def timed(command: Sequence[str]) -> tuple[float, str]:
    began = time.monotonic()
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return time.monotonic() - began, done.stdout


def events(results: Path) -> list[dict[str, Any]]:
    rows = next(results.glob("*/*/events.jsonl")).read_text().split("\n")
    return [json.loads(row) for row in rows[:-1]]


def spread(seconds: Sequence[float]) -> str:
    return f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


if __name__ == "__main__":
    main()
