"""A two-GPU bisection on eight simulated GPUs, beside a serial one. See docs/benchmarks.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fixtures.bundles import make_environment
from fixtures.witness import Witness
from tests.support import REPOSITORY, Workbench

VERSIONS = [f"0.32.{patch}" for patch in range(64)]
MAIN = "import sys, fixtures.eight_gpus; from harness.cli.main import main; sys.exit(main())"


def search(folder: Path, culprit: int, witness: Witness, start: float, *flags: str) -> float:
    """Bisects a bug that always shows while serving, and returns the whole command's seconds."""
    bench = Workbench(folder, folder, "benchmark")
    fault = f"exception:1:load@{','.join(VERSIONS[culprit:])}"
    bench.scenario(fault, **witness.keys("case", 2, start))
    targets = [f"python:{folder / version}" for version in VERSIONS]
    command = [sys.executable, "-c", MAIN, "bisect", "case", "--device", "cuda", "--json"]
    command += ["--versions", ",".join(targets), "--fresh", *flags]
    env = os.environ | {"PYTHONPATH": str(REPOSITORY), "VLLM_HARNESS_LEASES": f"{folder}/leases"}
    env["VLLM_HARNESS_CACHE"] = str(folder / "cache")
    began = time.monotonic()
    found = json.loads(subprocess.run(command, cwd=folder, env=env, capture_output=True).stdout)
    seconds = time.monotonic() - began
    assert found["first_bad"] == targets[culprit], found["markdown"]
    assert not any(launch["shared"] for launch in witness.starts)
    assert bench.processes() == []
    print(f"  {' '.join(flags) or 'idle GPUs'}: {seconds:.0f} s, {found['launches']} launches")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=float, default=15, help="seconds added to each start")
    parser.add_argument("--culprits", type=int, nargs="+", default=[7, 30, 58])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environments = [make_environment(folder / version, version) for version in VERSIONS]
        witness = Witness(folder / "witness", *environments)
        for culprit in options.culprits:
            serial = search(folder, culprit, witness, options.start, "--jobs", "1")
            ratio = search(folder, culprit, witness, options.start) / serial
            print(f"culprit {culprit}: {ratio:.2f} of the serial time", flush=True)


if __name__ == "__main__":
    main()
