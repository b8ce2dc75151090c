"""The search beside plain bisection and git_bayesect, on made-up bugs. See docs/benchmarks.md."""

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean, median, quantiles

import numpy as np
from git_bayesect import Bisector

from harness.search.bisect.candidates import BisectOptions
from harness.search.strategy import SearchOutcome, Strategy, simulate
from harness.search.trial import TrialResult

CANDIDATES = 64
DEFAULTS = BisectOptions()


@dataclass
class SimulatedBug:
    """A made-up bug among the candidates, which counts the runs that a search spends on it."""

    culprit: int
    rate: float
    untestable: set[int]
    draw: Callable[[], float]
    runs: int = 0

    def run(self, index: int) -> TrialResult:
        self.runs += 1
        if index in self.untestable:
            return TrialResult.UNTESTABLE
        shows = index >= self.culprit and self.draw() < self.rate
        return TrialResult.REPRODUCED if shows else TrialResult.CLEAN


Answer = tuple[range, float | None]  # the suspects, and the stated confidence


def harness(bug: SimulatedBug, confidence: float) -> Answer:
    strategy = Strategy(confidence, DEFAULTS.min_rate)
    answer, _ = simulate(strategy, CANDIDATES, bug.run, DEFAULTS.max_runs)
    is_answer = answer.outcome in (SearchOutcome.FOUND, SearchOutcome.UNTESTABLE)
    return (answer.suspects, answer.confidence) if is_answer else (range(0), None)


def plain(bug: SimulatedBug, _: float) -> Answer:
    good, bad = 0, CANDIDATES - 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if bug.run(middle) is TrialResult.REPRODUCED else (middle, bad)
    return range(bad, bad + 1), 1.0


def bayesect(bug: SimulatedBug, confidence: float) -> Answer:
    """Searches with git_bayesect, which counts from the newest and takes both ends on trust."""
    bisector = Bisector([1.0] * CANDIDATES)
    with np.errstate(all="ignore"):
        while bisector.distribution.max() < confidence and bug.runs < 1000:
            index = bisector.select()
            bisector.record(index, bug.run(CANDIDATES - 1 - index) is TrialResult.REPRODUCED)
    culprit = CANDIDATES - 1 - int(bisector.distribution.argmax())
    return range(culprit, culprit + 1), float(bisector.distribution.max())


def measure(
    search: Callable[[SimulatedBug, float], Answer],
    rate: float | None,
    options: argparse.Namespace,
    confidence: float = DEFAULTS.confidence,
    untestable: int = 0,
) -> str:
    """Returns one line of the table: how often a search is right, and the runs that it takes."""
    runs, right, stated = [], [], []
    for number in range(options.searches):
        chance = random.Random(f"{options.seed} {rate} {number}")
        culprit = 1 + number % (CANDIDATES - 1)
        broken = set(chance.sample(range(1, CANDIDATES - 1), untestable))
        # Without a rate: half of the bugs always show, and the rest at any rate from 15%.
        own = rate or chance.choice([1.0, chance.uniform(DEFAULTS.min_rate, 1)])
        bug = SimulatedBug(culprit, own, broken, chance.random)
        suspects, claim = search(bug, confidence)
        runs.append(bug.runs)
        right.append(culprit in suspects)
        stated += [claim] if claim else []
    cells = ["mixed" if rate is None else f"{rate:.0%}", search.__name__, untestable, confidence]
    cells += [f"{mean(stated):.1%}", f"{mean(right):.1%}", f"{median(runs):g}"]
    return " | ".join(map(str, [*cells, f"{quantiles(runs, n=10)[-1]:.0f}"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("rate | search | untestable | asked | stated | right | median runs | 90th percentile")
    for rate in (1.0, 0.5, 0.2):
        for search in (harness, bayesect, plain):
            print(measure(search, rate, options), flush=True)
        print(measure(harness, rate, options, untestable=CANDIDATES // 5), flush=True)
    for confidence in (0.8, 0.9, 0.99, 0.999):
        for untestable in (0, CANDIDATES // 5):
            print(measure(harness, None, options, confidence, untestable), flush=True)
    print(measure(harness, 0.5, options, 0.999))


if __name__ == "__main__":
    main()
