"""How fast `diagnose` reads, each figure beside its baseline. See docs/benchmarks.md."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

from fixtures import logs
from harness.analysis.logs.rules import built_in_rules

DIAGNOSE = [str(Path(sys.executable).with_name("vllm-harness")), "diagnose", "--json"]
MB = 10**6


class Run(NamedTuple):
    seconds: float
    megabytes: float
    output: bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="of the debug log")
    parser.add_argument("--tracebacks", type=int, default=1_000_000)
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "vllm.log")
        small_log(file)
        debug_log(file, options.megabytes)
        scaling(file, "one line of {} MB", 100, long_line)
        scaling(file, "{} tracebacks", options.tracebacks, tracebacks)


def small_log(file: Path) -> None:
    write(file, [logs.started(8), logs.debug_second(6)[:280], crash(10)])
    ours = median(diagnose(file).seconds for _ in range(11))
    bare = median(measure([sys.executable, "-c", "pass"]).seconds for _ in range(11))
    print(f"{file.stat().st_size / 1000:.0f} KB: {ours:.2f} s; Python alone {bare:.2f} s")


def debug_log(file: Path, megabytes: int) -> None:
    def parts() -> Iterable[list[str]]:
        yield logs.started(8)
        for second in count(10):
            if file.stat().st_size >= megabytes * MB:
                yield crash(second)
                return
            yield logs.debug_second(second)

    write(file, parts())
    # grep has no lookarounds, so it gets the literal words of the same rules, which is less work.
    words = {word for _, some in built_in_rules().line_words() for word in some or ()}
    pattern = "|".join(re.sub(r"[][\\.*+?(){}|^$]", r"\\\g<0>", word) for word in sorted(words))
    grep = ["env", "LC_ALL=C", "grep", "-ciE", "-e", f"{pattern}|traceback", str(file)]
    size = file.stat().st_size / MB
    pairs = [(diagnose(file), measure(grep)) for _ in range(3)]
    ours, theirs = (median(run.seconds for run in runs) for runs in zip(*pairs, strict=True))
    print(
        f"{size:.0f} MB of debug log: {ours:.1f} s, {size / ours:.0f} MB/s, "
        f"{max(run.megabytes for run, _ in pairs):.0f} MB of memory; "
        f"grep {theirs:.1f} s, {size / theirs:.0f} MB/s; ratio {ours / theirs:.1f}"
    )


def scaling(file: Path, what: str, most: int, make: Callable[[Path, int], None]) -> None:
    runs = []
    for amount in (most // 4, most):
        make(file, amount)
        runs.append(diagnose(file))
        print(f"{what.format(amount)}: {runs[-1].seconds:.1f} s, {runs[-1].megabytes:.0f} MB")
    print(f"  four times the input takes {runs[1].seconds / runs[0].seconds:.1f} times as long")


def long_line(file: Path, megabytes: int) -> None:
    write(file, [logs.started(8)])
    with file.open("a") as stream:
        for _ in range(megabytes):
            stream.write("token_ids=[17, 4, 90211], text=error (pid=3) ".ljust(50) * (MB // 50))
        stream.write("\n" + "\n".join(crash(10)))


def tracebacks(file: Path, number: int) -> None:
    frames = logs.API_FRAMES
    flood = (logs.failure(logs.API, 11 + n // 500, logs.ENGINE_DEAD, frames) for n in range(number))
    write(file, [logs.started(8), crash(10)], flood)


def crash(second: int) -> list[str]:
    return [*logs.worker_failure(5, second, logs.ACCESS), *logs.aftermath(second)]


def write(file: Path, *sources: Iterable[list[str]]) -> None:
    with file.open("w") as stream:
        for parts in sources:
            stream.writelines("\n".join(lines) + "\n" for lines in parts)


def diagnose(file: Path) -> Run:
    run = measure([*DIAGNOSE, str(file)])
    cause = json.loads(run.output)["root_cause"]
    if (cause["kind"], cause["rank"]) != ("illegal-memory-access", 5):
        sys.exit(f"wrong answer: {cause}")
    return run


def measure(command: list[str]) -> Run:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        usage = os.wait4(process.pid, 0)[2]
    return Run(time.perf_counter() - began, usage.ru_maxrss * 1024 / MB, output)


if __name__ == "__main__":
    main()
