"""How often a comparison is wrong, and what it costs.

ci/env python -m benchmarks.upgrade [--runs N]    seeded simulations of the product's decisions
ci/env python -m benchmarks.upgrade --double N    whole comparisons with the test double
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

from fixtures.bundles import make_environment
from fixtures.comparing import chances_of_a_false_fix, compared, failed, noisy, passed
from harness.search.compare.options import ComparisonOptions

NOISES = ((0.01, 0), (0.03, 0), (0.05, 0), (0.1, 0), (0.3, 0), (0.03, 0.2))
RATES = (1.0, 0.8, 0.5, 0.3, 0.2, 0.1)


def speeds(runs, noise, slowness, bursts=0.0):
    chance = random.Random(f"{noise} {slowness} {bursts}")
    sides = (
        lambda: noisy(chance, noise, 1.0, bursts),
        lambda: noisy(chance, noise, slowness, bursts),
    )
    return _tally(compared(ComparisonOptions(), *sides) for _ in range(runs))


def failures(runs, is_patch, *rates):
    chance = random.Random(f"{is_patch} {rates}")
    sides = [lambda rate=rate: failed() if chance.random() < rate else passed() for rate in rates]
    return _tally(compared(ComparisonOptions(is_patch), *sides) for _ in range(runs))


def _tally(pairs):
    """Returns the share of each outcome, and the mean number of launches."""
    ends = [(pair.outcome(), len(pair.old) + len(pair.new)) for pair in pairs]
    counts = Counter(outcome for outcome, _ in ends)
    return Counter({k: n / len(ends) for k, n in counts.items()}), fmean(n for _, n in ends)


def _show(title, shares, launches):
    listed = ", ".join(f"{outcome} {share:.1%}" for outcome, share in shares.most_common())
    print(f"{title:<46}{launches:5.1f} launches: {listed}", flush=True)


def simulate(runs):
    for noise, bursts in NOISES:
        for slowness in (1.0, 1.2):
            title = f"noise {noise:.0%}, bursts {bursts:.0%}, slower by {slowness - 1:.0%}"
            _show(title, *speeds(runs, noise, slowness, bursts))
    for rate in RATES:
        _show(f"both fail {rate:.0%}", *failures(runs, False, rate, rate))
        _show(f"base fails {rate:.0%}, the patch does nothing", *failures(runs, True, rate, rate))
        _show(f"base fails {rate:.0%}, the patch fixes it", *failures(runs, True, rate, 0))
    worst = max(
        chances_of_a_false_fix(ComparisonOptions(is_patch=True), [n / 100 for n in range(1, 101)])
    )
    print(f"A patch that does nothing is called a fix with a chance of {worst:.2%} at most")


def with_the_double(runs, folder):
    sides = [f"--vllm=python:{make_environment(folder / v, v)}" for v in ("0.31.0", "0.32.0")]
    command = [Path(sys.executable).with_name("vllm-harness"), "run", "case.yaml", "--json"]
    env = os.environ | {f"VLLM_HARNESS_{name}": str(folder / name) for name in ("CACHE", "LEASES")}
    for fault in ("", "slower@0.32.0"):
        (folder / "case.yaml").write_text(
            "model: tiny-dense\nload: {requests: 8, prompt_tokens: 16, output_tokens: 1}\n"
            f"env: {{DOUBLE_PACE: 0.02 0.03 0.1, DOUBLE_FAULTS: '{fault}'}}\n"
        )
        outcomes, launches = Counter(), 0
        for _ in range(runs):
            words = [*command, *sides, "--device=cpu"]
            answer = json.loads(
                subprocess.run(words, cwd=folder, env=env, capture_output=True).stdout
            )
            outcomes[answer["comparison"]["cases"][0]["outcome"]] += 1 / runs
            launches += len(answer["attempts"]) / runs
        _show(f"the double, {'20% slower' if fault else 'unchanged'}", outcomes, launches)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--double", type=int)
    options = parser.parse_args()
    if options.double:
        with tempfile.TemporaryDirectory() as scratch:
            with_the_double(options.double, Path(scratch))
    else:
        simulate(options.runs)
