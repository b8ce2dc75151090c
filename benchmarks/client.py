"""The load client beside `vllm bench serve`, against one mock. See docs/benchmarks.md."""

import argparse
import asyncio
import json
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from urllib.request import urlopen

from harness.core.recording.format import EVENTS
from harness.core.recording.secrets import Masker
from harness.core.recording.writer import Recorder
from harness.core.topology import Topology
from harness.run.load.client import Client
from harness.run.traffic import Traffic
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.targets.tiny_models import tiny_model

STREAMS, REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 1000, 5000, 64, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="the path of a `vllm` command")
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    command = [sys.executable, "-m", "benchmarks.mock_server"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            compare(int(server.stdout.readline()), options.vllm, options.pairs)
        finally:
            server.kill()


def compare(port: int, vllm: str, pairs: int) -> None:
    reset(port, hold_for=STREAMS)
    ours(port)
    seen = reset(port)
    print(f"{seen['most_open']} streams open at once; {seen['answered']} of {REQUESTS} answered")
    rates = [(ours(port), theirs(port, vllm)) for _ in range(pairs)]
    for name, results in zip(
        ("harness", "vllm bench serve"), zip(*rates, strict=True), strict=True
    ):
        print(
            f"{name}: {median(results):.0f} requests/s ({min(results):.0f} to {max(results):.0f})"
        )
    print(f"ratio: {median(mine / other for mine, other in rates):.2f}")


def ours(port: int) -> float:
    """As in a run: the prompts are made, and each request is recorded, on the clock."""
    load = {"pattern": "concurrency", "requests": REQUESTS, "concurrency": STREAMS}
    load |= {"prompt_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    with tempfile.TemporaryDirectory() as name:
        recorder = Recorder(Path(name), Masker([]))
        plan = SimpleNamespace(can_pin_engine=False)
        deployment: Any = SimpleNamespace(now=recorder.now, record=recorder.event, plan=plan)
        case = Case("mock", Path(name), Scenario(model="tiny-dense", load=load))
        asyncio.run(send(port, deployment, case))
        *requests, done = map(json.loads, Path(name, EVENTS).read_text().splitlines())
    if sum(request.get("tokens") == OUTPUT_TOKENS for request in requests) != REQUESTS:
        sys.exit("the harness lost requests")
    return REQUESTS / done["seconds"]


async def send(port: int, deployment: Any, case: Case) -> None:
    async with Client(port, "mock", None) as client:
        await Traffic(deployment, client, case)._send_pattern(0, case.scenario.load[0])


def theirs(port: int, vllm: str) -> float:
    """By its own clock, which leaves out its start and the making of its prompts."""
    options = {
        "base-url": f"http://127.0.0.1:{port}",
        "model": tiny_model("tiny-dense", Topology(), 512),
        "dataset-name": "random",
        "random-input-len": PROMPT_TOKENS,
        "random-output-len": OUTPUT_TOKENS,
        "num-prompts": REQUESTS,
        "max-concurrency": STREAMS,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [vllm, "bench", "serve", *flags, "--disable-tqdm"]
    report = subprocess.run(command, capture_output=True, text=True)
    figures = dict(re.findall(r"^(.+?): +([\d.]+) *$", report.stdout, re.MULTILINE))
    if figures.get("Successful requests") != str(REQUESTS):
        sys.exit(f"vllm bench serve failed:\n{report.stdout[-2000:]}{report.stderr[-2000:]}")
    return float(figures["Request throughput (req/s)"])


def reset(port: int, hold_for: int = 0) -> dict[str, int]:
    with urlopen(f"http://127.0.0.1:{port}/reset?hold_for={hold_for}") as response:
        return json.load(response)


if __name__ == "__main__":
    main()
