"""The search beside plain bisection and git_bayesect, on made-up bugs. See docs/benchmarks.md."""

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import mean

import numpy as np
from git_bayesect import Bisector

from harness.search.bisect.candidates import BisectOptions
from harness.search.bisect.stage import USUAL_LAUNCHES
from harness.search.strategy import SearchOutcome, Step, Strategy, simulate
from harness.search.trial import Trial, TrialResult

CANDIDATES = 64
DEFAULTS = BisectOptions()
START, LOAD = 120, 15  # seconds on a GPU


@dataclass
class SimulatedBug:
    """A made-up bug among the candidates, which counts what a search spends on it."""

    culprit: int
    per_launch: float  # the share of launches that can show it
    per_load: float  # the share of their loads that do
    untestable: set[int]
    draw: Callable[[], float]
    runs: int = 0
    launches: int = 0

    def launch(self, step: Step) -> Trial:
        self.launches += 1
        result, loads = TrialResult.CLEAN, 0
        can_show = step.candidate >= self.culprit and self.draw() < self.per_launch
        while result is TrialResult.CLEAN and loads < step.loads:
            loads += 1
            if step.candidate in self.untestable:
                result = TrialResult.UNTESTABLE
            elif can_show and self.draw() < self.per_load:
                result = TrialResult.REPRODUCED
        self.runs += loads
        return Trial(str(step.candidate), result, seconds=START + loads * LOAD, loads=loads)

    def launch_and_keep(self, step: Step) -> Trial:
        """Also tells the search how long a load takes, once one has come to its end."""
        trial = self.launch(step)
        return replace(trial, load_seconds=LOAD if trial.misses else 0)

    def shows(self, index: int) -> bool:
        return bool(self.launch(Step(index)).hits)


Answer = tuple[range, float | None]  # the suspects, and the stated confidence
Search = Callable[[SimulatedBug, float], Answer]


def kept_servers(bug: SimulatedBug, confidence: float) -> Answer:
    return harness(bug.launch_and_keep, confidence)


def fresh_servers(bug: SimulatedBug, confidence: float) -> Answer:
    return harness(bug.launch, confidence)


def harness(launch: Callable[[Step], Trial], confidence: float) -> Answer:
    answer, trials = simulate(Strategy(confidence, DEFAULTS.min_rate), CANDIDATES, launch)
    is_answer = answer.outcome in (SearchOutcome.FOUND, SearchOutcome.UNTESTABLE)
    is_in_time = len(trials) <= USUAL_LAUNCHES
    return (answer.suspects, answer.confidence) if is_answer and is_in_time else (range(0), None)


def plain(bug: SimulatedBug, _: float) -> Answer:
    good, bad = 0, CANDIDATES - 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if bug.shows(middle) else (middle, bad)
    return range(bad, bad + 1), 1.0


def bayesect(bug: SimulatedBug, confidence: float) -> Answer:
    """Searches with git_bayesect, which counts from the newest and takes both ends on trust."""
    bisector = Bisector([1.0] * CANDIDATES)
    with np.errstate(all="ignore"):
        while bisector.distribution.max() < confidence and bug.runs < 1000:
            index = bisector.select()
            bisector.record(index, bug.shows(CANDIDATES - 1 - index))
    culprit = CANDIDATES - 1 - int(bisector.distribution.argmax())
    return range(culprit, culprit + 1), float(bisector.distribution.max())


def measure(
    search: Search,
    rates: tuple[float, float] | None,
    options: argparse.Namespace,
    confidence: float = DEFAULTS.confidence,
    untestable: int = 0,
    baseline: float | None = None,
) -> float:
    """Prints one line of the table, and returns the mean GPU time of a search."""
    bugs, right, stated = [], [], []
    for number in range(options.searches):
        chance = random.Random(f"{options.seed} {rates} {number}")
        culprit = 1 + number % (CANDIDATES - 1)
        broken = set(chance.sample(range(1, CANDIDATES - 1), untestable))
        bugs.append(SimulatedBug(culprit, *(rates or mixed(chance)), broken, chance.random))
        suspects, claim = search(bugs[-1], confidence)
        right.append(culprit in suspects)
        stated += [claim] if claim else []
    launches, runs = mean(bug.launches for bug in bugs), mean(bug.runs for bug in bugs)
    seconds = launches * START + runs * LOAD
    cells = [rates or "mixed", search.__name__, untestable, confidence]
    cells += [f"{mean(stated):.1%}", f"{mean(right):.1%}", f"{launches:.1f}", f"{runs:.1f}"]
    cells += [f"{seconds:.0f} s", f"{seconds / (baseline or seconds):.3f}"]
    print(*cells, sep=" | ", flush=True)
    return seconds


def mixed(chance: random.Random) -> tuple[float, float]:
    """Half of these bugs always show. The rest show at any rate from 15%, split in any way."""
    rate = chance.choice([1.0, chance.uniform(DEFAULTS.min_rate, 1)])
    at_launch = chance.choice([0, 1, chance.random()])
    return rate**at_launch, rate ** (1 - at_launch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=1008)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("launches, loads | search | untestable | asked | stated | right", end=" | ")
    print("launches | runs | GPU time | beside fresh servers")
    for rates in ((1, 1), (1, 0.5), (1, 0.2), (0.5, 1), (0.5, 0.5)):
        baseline = measure(fresh_servers, rates, options)
        for search in (kept_servers, bayesect, plain):
            measure(search, rates, options, baseline=baseline)
        if rates[1] == 1:  # what it takes to save more on a steady bug
            measure(kept_servers, rates, options, 0.9, baseline=baseline)
    for untestable in (0, CANDIDATES // 5):
        for confidence in (0.8, 0.9, 0.99, 0.999):
            measure(kept_servers, None, options, confidence, untestable)


if __name__ == "__main__":
    main()
