"""The search itself: long steps while the bug shows, and then proof that no short one keeps it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from harness.core import cache
from harness.core.text import progress, shorten
from harness.scenario.writing import Keys
from harness.search.belief import TRIES, chance_of_missing
from harness.search.shrink.steps import OrderedSteps, RemovableItems, ShrinkStep, Way, swaps, ways
from harness.search.strategy import SearchOutcome, Strategy
from harness.search.trial import Trial, TrialResult
from harness.search.trials import Prepare, Trials

_RUNS_FOR_A_RATE = 4


# A long step that is wrongly given up only costs runs, since the short ones are tried again.
_SURE_ENOUGH_TO_GO_ON = 0.8


#: Whether a case shows the bug: by the journal where it can tell, and else by running it.


class Stopped(Exception):
    def __init__(self, outcome: SearchOutcome) -> None:
        self.outcome = outcome


class Oracle:
    """It meets the journal's trials in their order, so a resumed search takes the same way."""

    def __init__(self, trials: Trials, prepare: Callable[[str, ShrinkStep], Prepare]) -> None:
        self._trials, self._prepare = trials, prepare
        self._met: dict[str, list[Trial]] = defaultdict(list)

    def trials_of(self, step: ShrinkStep) -> list[Trial]:
        return self._met[cache.digest(step.keys)]

    @property
    def record(self) -> tuple[int, int]:
        """Hits and misses, of the cases that are known to have the bug."""
        known = [own for own in self._met.values() if _has_shown(own)]
        # A step is given up after a miss or two, so its first hit would make any bug look steady.
        fair = (own[1:] if n and _has_shown(own[:1]) else own for n, own in enumerate(known))
        results = [trial.result for own in fair for trial in own]
        return results.count(TrialResult.REPRODUCED), results.count(TrialResult.CLEAN)

    def shows_at_all(self, step: ShrinkStep, confidence: float, min_rate: float) -> bool:
        runs = Strategy(confidence, min_rate).runs_to_give_up
        return self._shows(step, lambda clean: clean >= runs, may_learn=True)

    def shows(self, step: ShrinkStep, confidence: float) -> bool:
        def is_enough(clean: int) -> bool:
            return clean > 0 and chance_of_missing(clean, *self.record) <= 1 - confidence

        return self._shows(step, is_enough, may_learn=False)

    def measure_rate(self, step: ShrinkStep) -> None:
        """By running a case again that is known to have the bug."""
        for _ in range(_RUNS_FOR_A_RATE - sum(self.record)):
            self._meet_next(step, may_learn=False)

    def _shows(self, step: ShrinkStep, is_enough: Callable[[int], bool], may_learn: bool) -> bool:
        own = self.trials_of(step)
        while not _has_shown(own):
            results = [trial.result for trial in own]
            is_refused = any(t.result is TrialResult.UNTESTABLE and not t.has_run for t in own)
            is_hopeless = may_learn and results.count(TrialResult.UNTESTABLE) >= TRIES
            if is_refused or is_hopeless or results.count(TrialResult.ERROR) >= TRIES:
                return False
            if is_enough(sum(trial.is_run for trial in own)):
                return False
            self._meet_next(step, may_learn)
        return True

    def _meet_next(self, step: ShrinkStep, may_learn: bool) -> None:
        name, own = cache.digest(step.keys), self.trials_of(step)
        unmet = [trial for trial in self._trials.so_far if trial.candidate == name][len(own) :]
        own.append(unmet[0] if unmet else self._run(name, step, may_learn))

    def _run(self, name: str, step: ShrinkStep, may_learn: bool) -> Trial:
        if outcome := self._trials.reason_to_stop():
            raise Stopped(outcome)
        progress(f"Run {len(self._trials.runs) + 1}: {shorten(step.label, 300)}")
        trial = self._trials.carry_out(name, may_learn, self._prepare(name, step))
        words = {
            TrialResult.REPRODUCED: "shows the bug",
            TrialResult.CLEAN: trial.reason or "passes",
        }
        progress(f"  {shorten(words.get(trial.result, trial.reason), 300)}")
        return trial


def _has_shown(trials: list[Trial]) -> bool:
    return any(trial.result is TrialResult.REPRODUCED for trial in trials)


#: The search itself: long steps while they work, and then proof that no short one does.


class Reduction:
    def __init__(
        self,
        start: ShrinkStep,
        oracle: Oracle,
        is_valid: Callable[[Keys], bool],
        has_experts: bool,
        confidence: float,
    ) -> None:
        self.smallest = start
        self.taken: dict[str, str] = {}  # each way's last step
        self.refused: list[ShrinkStep] = []  # of the smallest case
        self._oracle, self._is_valid = oracle, is_valid
        self._has_experts, self._confidence = has_experts, confidence

    def run(self) -> None:
        searched: set[str] = set()
        while True:
            while way := next((way for way in self._ways() if way.name not in searched), None):
                searched.add(way.name)
                self._climb(way) if isinstance(way, OrderedSteps) else self._thin(
                    way, way.items, []
                )
            self._oracle.measure_rate(self.smallest._replace(label="the smallest so far, again"))
            if (name := self._take_a_short_step()) is None:
                break
            searched.discard(name)
        for step in filter(lambda step: self._is_valid(step.keys), swaps(self.smallest.keys)):
            if self._oracle.shows(step, self._confidence):
                self.taken[step.label] = step.label
            else:
                self.refused.append(step)

    def _ways(self) -> list[Way]:
        return ways(self.smallest.keys, self._has_experts)

    def _takes(self, way: Way, step: ShrinkStep, confidence: float = _SURE_ENOUGH_TO_GO_ON) -> bool:
        if not (self._is_valid(step.keys) and self._oracle.shows(step, confidence)):
            return False
        self.smallest, self.refused = step, []
        self.taken[way.name if isinstance(way, OrderedSteps) else step.label] = step.label
        return True

    def _climb(self, ladder: OrderedSteps) -> None:
        """The smallest first, since most bugs need nothing of a kind; then by halves."""
        low, high, place = 0, len(ladder.steps), 0
        while low < high:
            low, high = (
                (low, place) if self._takes(ladder, ladder.steps[place]) else (place + 1, high)
            )
            place = (low + high) // 2

    def _thin(self, heap: RemovableItems, items: Sequence[Any], gone: list[Any]) -> None:
        step = heap.without([*gone, *items])._replace(label=heap.without(items).label)
        if self._takes(heap, step):
            gone += items
        elif len(items) > 1:
            self._thin(heap, items[: len(items) // 2], gone)
            self._thin(heap, items[len(items) // 2 :], gone)

    def _take_a_short_step(self) -> str | None:
        """What a larger case needed, this one may not. Returns the name of the way."""
        self.refused = []
        for way in self._ways():
            for step in self._short_steps(way):
                if self._takes(way, step, self._confidence):
                    return way.name
                self.refused.append(step)
        return None

    def _short_steps(self, way: Way) -> Iterator[ShrinkStep]:
        if isinstance(way, RemovableItems):
            singles = (way.without([item]) for item in way.items)
            yield from (step for step in singles if self._is_valid(step.keys))
        elif not way.is_shortcut:
            valid = (step for step in reversed(way.steps) if self._is_valid(step.keys))
            yield from filter(None, [next(valid, None)])
