"""What the installed package costs the test runs of an unrelated project.

ci/env python -m benchmarks.plugin [--runs N] [--files N]

Each round runs pytest once in each of four ways, in a shuffled order, and a difference is the
median over the rounds. That of the fastest runs suffers less from a noisy machine.

`-p no:vllm-harness` leaves the plugin's own cost. An environment with only pytest (and xdist, for
`-n 2`) also shows what the plugins of our dependencies cost, of which anyio's, which comes with
huggingface-hub, is by far the slowest.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from statistics import median

from uv import find_uv_bin

REPOSITORY = Path(__file__).parents[1]
FOREIGN_YAML = "model: openai/gpt-4o\nturns:\n" + "  - {role: user, content: Hello there}\n" * 20
UNCACHED = "One test, with PYTHONDONTWRITEBYTECODE"


def environment(folder, *packages):
    uv, python = [find_uv_bin(), "--quiet"], folder / "bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    install = [*uv, "pip", "install", "--compile-bytecode", "--python", python]
    subprocess.run([*install, *packages], check=True)
    return [python, "-m", "pytest", "-q"]


def project(folder, yaml_folder, files):
    folder.mkdir()
    (folder / "pyproject.toml").write_text('[project]\nname = "other"\n')
    (folder / "test_other.py").write_text("def test_other(): pass\n")
    for number in range(files):
        file = folder / yaml_folder / str(number // 50) / f"{number}.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(FOREIGN_YAML)
    return folder


def timed(command, folder, variables):
    """Wall and CPU time in ms; the latter includes xdist's workers."""

    def now():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    before = now()
    ran = subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=True)
    assert b"1 passed" in ran.stdout
    return [(end - start) * 1000 for start, end in zip(before, now(), strict=True)]


def compare(title, ways, folder, runs, *, writes_bytecode):
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "" if writes_bytecode else "1"}
    times = {name: [] for name in ways}
    for _ in range(runs + 1):
        for name in random.sample([*ways], len(ways)):
            times[name].append(timed(ways[name], folder, variables))
    ours, *others = (rounds[1:] for rounds in times.values())  # the first round writes bytecode
    wall, cpu = map(median, zip(*ours, strict=True))
    print(f"{title}: {wall:.0f} ms wall, {cpu:.0f} ms CPU")
    for name, theirs in zip([*ways][1:], others, strict=True):
        cells = []
        for column, kind in enumerate(("wall", "CPU")):
            pairs = [(a[column], b[column]) for a, b in zip(ours, theirs, strict=True)]
            more, ratio = median(a - b for a, b in pairs), median(a / b for a, b in pairs)
            cells.append(f"{kind} {more:+5.0f} ms (x{ratio:.2f})")
        cells.append(f"fastest runs {min(ours)[0] - min(theirs)[0]:+5.0f} ms")
        print(f"  against {name:<28}{'   '.join(cells)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--files", type=int, default=3000)
    options = parser.parse_args()
    pytest, xdist = (f"{name}=={metadata.version(name)}" for name in ("pytest", "pytest-xdist"))
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        ours = environment(top / "ours", REPOSITORY, pytest, xdist)
        bare, with_xdist = environment(top / "a", pytest), environment(top / "b", pytest, xdist)
        small = project(top / "small", "", 0)
        elsewhere = project(top / "elsewhere", "deploy", options.files)
        worst = project(top / "worst", "scenarios", options.files)
        for title, folder, workers in (
            (UNCACHED, small, []),  # first, since any other row leaves bytecode behind
            ("One test", small, []),
            (f"{options.files} YAML files", elsewhere, []),
            (f"{options.files} YAML files, -n 2", elsewhere, ["-n", "2"]),
            (f"{options.files} YAML files in its own scenarios/", worst, []),
            (f"{options.files} YAML files in its own scenarios/, -n 2", worst, ["-n", "2"]),
        ):
            ways = {
                "installed": [*ours, *workers],
                "-p no:vllm-harness": [*ours, *workers, "-p", "no:vllm-harness"],
                "-p no:anyio": [*ours, *workers, "-p", "no:anyio"],
                "no package": [*(with_xdist if workers else bare), *workers],
            }
            compare(title, ways, folder, options.runs, writes_bytecode=title != UNCACHED)


if __name__ == "__main__":
    main()
