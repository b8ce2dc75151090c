"""A shrink on kept servers and on fresh ones, for made-up bugs. See docs/benchmarks.md."""

import argparse
import contextlib
import io
import random
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from fixtures.shrinks import Servers
from harness.core.recording.secrets import Masker
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.search.runner import Budget
from harness.search.shrink.cases import StepCases
from harness.search.shrink.launcher import Launcher, Stopped
from harness.search.shrink.shrinking import USUAL_LAUNCHES
from harness.search.shrink.steps import ShrinkStep
from harness.search.subjects import BugFilter
from harness.search.trials import Journal, Trials

CONFIDENCE, MIN_RATE = 0.95, 0.25
CASE = {
    "model": {"name": "org/model"},
    "parallel": {"tp": 2},
    "mode": "graph",
    "args": {"max-num-seqs": 64, "max-logprobs": 5, "enable-prefix-caching": True},
    "load": [{"requests": 50, "prompt_tokens": 1000, "output_tokens": 64}],
}


class Kind(NamedTuple):
    """When a case that is large enough shows the bug."""

    per_launch: float = 1
    per_load: float = 1
    adds_up: bool = False  # the requests of earlier loads count too
    is_first_only: bool = False


KINDS = {
    "always": Kind(),
    "half of the runs": Kind(per_load=0.5),
    "a fifth of the runs": Kind(per_load=0.2),
    "half of the launches": Kind(per_launch=0.5),
    "always, and earlier requests count": Kind(adds_up=True),
    "always, in the first load alone": Kind(is_first_only=True),
}


class Outcome(NamedTuple):
    """What one shrink spent and found."""

    servers: Servers
    is_done: bool
    is_smallest: bool
    needs: list[bool]  # whether each is true


class _Unwritten(Journal):
    def _append(self, entry: dict[str, Any]) -> None:
        pass


def has_bug(chance: random.Random) -> Callable[[list[Scenario]], bool]:
    """Draws a bug that needs TP 2, graphs, one flag and a load above some size."""
    requests, prompt = chance.randint(2, 48), chance.choice([1, 1, 16, 200])

    def has(had: list[Scenario]) -> bool:
        last = had[-1]
        is_set_up = last.parallel.tp > 1 and last.mode == "graph" and "max-num-seqs" in last.args
        is_many = sum(scenario.load[0].requests for scenario in had) >= requests
        return is_set_up and is_many and last.load[0].prompt_tokens[1] >= prompt

    return has


def shrink(kind: Kind, seed: str, keeps_servers: bool, launches: int) -> Outcome:
    chance = random.Random(seed)
    has, can_show = has_bug(chance), True

    def shows(had: list[Scenario]) -> bool:
        nonlocal can_show
        is_first = len(had) == 1
        can_show = chance.random() < kind.per_launch if is_first else can_show
        is_open = can_show and (is_first or not kind.is_first_only)
        return (
            is_open and has(had if kind.adds_up else had[-1:]) and chance.random() < kind.per_load
        )

    servers, start = Servers(shows), ShrinkStep("as it is", CASE)
    cases = StepCases(Case("case", Path("case.yaml"), Scenario.model_validate(CASE)), "1.0", False)
    journal, budget = _Unwritten(Path(), Masker([])), Budget(None, None, launches)
    trials = Trials(BugFilter(), journal, budget, keeps_servers)
    launcher = Launcher(start, cases, trials, servers.prepare, CONFIDENCE, MIN_RATE)
    is_done = False
    with contextlib.suppress(Stopped), contextlib.redirect_stderr(io.StringIO()):
        if launcher.oracle.shows_at_all(start):
            launcher.reduction.run()
            is_done = True
    # At the end, every single further step is a need.
    needs = [not has([cases.scenario(step)]) for step in launcher.reduction.refused if is_done]
    is_smallest = is_done and all(needs) and has([cases.scenario(launcher.reduction.smallest)])
    return Outcome(servers, is_done, is_smallest, needs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--launches", type=int, default=1000, help="the budget")
    options = parser.parse_args()
    print("the bug shows | servers | launches | runs | GPU time | beside fresh | worst", end=" | ")
    print(f"done | within {USUAL_LAUNCHES} launches | smallest | true needs")
    for name, kind in KINDS.items():
        seeds = [f"{options.seed} {number}" for number in range(options.searches)]
        fresh: list[float] = []
        for keeps_servers in (False, True):
            found = [shrink(kind, seed, keeps_servers, options.launches) for seed in seeds]
            seconds = [one.servers.seconds for one in found]
            fresh = fresh or seconds
            launches = [one.servers.launches for one in found]
            shares = (
                [one.is_done for one in found],
                [one.is_done and len(one.servers.launches) <= USUAL_LAUNCHES for one in found],
                [one.is_smallest for one in found],
                [need for one in found for need in one.needs],
            )
            cells = [name, "kept" if keeps_servers else "fresh", f"{mean(map(len, launches)):.1f}"]
            cells += [f"{mean(sum(map(len, one)) for one in launches):.1f}"]
            cells += [f"{mean(seconds):.0f} s", f"{mean(seconds) / mean(fresh):.2f}"]
            cells += [f"{max(own / other for own, other in zip(seconds, fresh, strict=True)):.2f}"]
            print(*cells, *(f"{mean(share):.1%}" for share in shares), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
