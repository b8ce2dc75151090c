"""The search itself: long steps while the bug shows, and then proof that no short one keeps it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from harness.core import cache
from harness.core.text import progress, shorten
from harness.scenario.writing import Keys
from harness.search.belief import TRIES, chance_of_missing
from harness.search.shrink.steps import (
    Dimension,
    OrderedSteps,
    RemovableItems,
    ShrinkStep,
    dimensions,
    swaps,
)
from harness.search.strategy import SearchOutcome, Strategy
from harness.search.trial import Trial, TrialResult
from harness.search.trials import Prepare, Trials

_RUNS_FOR_A_RATE = 4
# A long step that is wrongly given up only costs runs, since the short ones are tried again.
_SURE_ENOUGH_TO_GO_ON = 0.8


class Stopped(Exception):
    """Raised when the budget is spent or the machine keeps failing."""

    def __init__(self, outcome: SearchOutcome) -> None:
        self.outcome = outcome


class Oracle:
    """Says whether a case shows the bug, from the journal where it can and else by running it.

    It reads the journal's trials in their order, so a resumed search takes the same path.
    """

    def __init__(self, trials: Trials, prepare: Callable[[str, ShrinkStep], Prepare]) -> None:
        self._trials, self._prepare = trials, prepare
        self._seen: dict[str, list[Trial]] = defaultdict(list)

    def trials_of(self, step: ShrinkStep) -> list[Trial]:
        return self._seen[cache.digest(step.keys)]

    @property
    def record(self) -> tuple[int, int]:
        """The hits and the misses of the cases that are known to have the bug."""
        known = [own for own in self._seen.values() if _has_shown(own)]
        # A step is given up after a miss or two, so its first hit would make any bug look steady.
        fair = (own[1:] if n and _has_shown(own[:1]) else own for n, own in enumerate(known))
        results = [trial.result for own in fair for trial in own]
        return results.count(TrialResult.REPRODUCED), results.count(TrialResult.CLEAN)

    def shows_at_all(self, step: ShrinkStep, confidence: float, min_rate: float) -> bool:
        """Returns whether the first case shows the bug, whose rate is not known yet."""
        runs = Strategy(confidence, min_rate).runs_to_give_up
        return self._shows(step, lambda clean: clean >= runs, may_learn=True)

    def shows(self, step: ShrinkStep, confidence: float) -> bool:
        """Returns whether a step shows the bug, after as many runs as its rate calls for."""

        def is_enough(clean: int) -> bool:
            hits, misses = self.record
            shown = [(1, 0)] * hits + [(0, 1)] * misses
            return clean > 0 and chance_of_missing([1] * clean, shown) <= 1 - confidence

        return self._shows(step, is_enough, may_learn=False)

    def measure_rate(self, step: ShrinkStep) -> None:
        """Runs a case that has the bug again, to learn how often the bug shows."""
        for _ in range(_RUNS_FOR_A_RATE - sum(self.record)):
            self._next_trial(step, may_learn=False)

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
            self._next_trial(step, may_learn)
        return True

    def _next_trial(self, step: ShrinkStep, may_learn: bool) -> None:
        """Takes the step's next trial from the journal, or else runs it."""
        name, own = cache.digest(step.keys), self.trials_of(step)
        unseen = [trial for trial in self._trials.so_far if trial.candidate == name][len(own) :]
        own.append(unseen[0] if unseen else self._run(name, step, may_learn))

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


class Reduction:
    """Makes a case smaller: long steps while they work, and then proof that no short one does."""

    def __init__(
        self,
        start: ShrinkStep,
        oracle: Oracle,
        is_valid: Callable[[Keys], bool],
        has_experts: bool,
        confidence: float,
    ) -> None:
        self.smallest = start
        self.taken: dict[str, str] = {}  # the last step in each dimension
        self.refused: list[ShrinkStep] = []  # of the smallest case
        self._oracle, self._is_valid = oracle, is_valid
        self._has_experts, self._confidence = has_experts, confidence

    def run(self) -> None:
        searched: set[str] = set()
        while True:
            while dimension := next(
                (dimension for dimension in self._dimensions() if dimension.name not in searched),
                None,
            ):
                searched.add(dimension.name)
                if isinstance(dimension, OrderedSteps):
                    self._bisect_steps(dimension)
                else:
                    self._remove_items(dimension, dimension.items, [])
            self._oracle.measure_rate(self.smallest._replace(label="the smallest so far, again"))
            if (name := self._take_a_short_step()) is None:
                break
            searched.discard(name)
        for step in filter(lambda step: self._is_valid(step.keys), swaps(self.smallest.keys)):
            if self._oracle.shows(step, self._confidence):
                self.taken[step.label] = step.label
            else:
                self.refused.append(step)

    def _dimensions(self) -> list[Dimension]:
        return dimensions(self.smallest.keys, self._has_experts)

    def _takes(
        self, dimension: Dimension, step: ShrinkStep, confidence: float = _SURE_ENOUGH_TO_GO_ON
    ) -> bool:
        """Makes the step the smallest case if it shows the bug, and returns whether it did."""
        if not (self._is_valid(step.keys) and self._oracle.shows(step, confidence)):
            return False
        self.smallest, self.refused = step, []
        self.taken[dimension.name if isinstance(dimension, OrderedSteps) else step.label] = (
            step.label
        )
        return True

    def _bisect_steps(self, ordered: OrderedSteps) -> None:
        """Tries the smallest step first, since most bugs need none of it, and then bisects."""
        low, high, place = 0, len(ordered.steps), 0
        while low < high:
            if self._takes(ordered, ordered.steps[place]):
                high = place
            else:
                low = place + 1
            place = (low + high) // 2

    def _remove_items(
        self, removable: RemovableItems, items: Sequence[Any], gone: list[Any]
    ) -> None:
        """Leaves out all of `items` if the bug stays, and else tries each half."""
        step = removable.without([*gone, *items])._replace(label=removable.without(items).label)
        if self._takes(removable, step):
            gone += items
        elif len(items) > 1:
            self._remove_items(removable, items[: len(items) // 2], gone)
            self._remove_items(removable, items[len(items) // 2 :], gone)

    def _take_a_short_step(self) -> str | None:
        """Tries every short step again, since a smaller case may need less than a larger one did.

        Returns the name of the dimension in which a step was taken.
        """
        self.refused = []
        for dimension in self._dimensions():
            for step in self._short_steps(dimension):
                if self._takes(dimension, step, self._confidence):
                    return dimension.name
                self.refused.append(step)
        return None

    def _short_steps(self, dimension: Dimension) -> Iterator[ShrinkStep]:
        if isinstance(dimension, RemovableItems):
            singles = (dimension.without([item]) for item in dimension.items)
            yield from (step for step in singles if self._is_valid(step.keys))
        elif not dimension.is_shortcut:
            valid = (step for step in reversed(dimension.steps) if self._is_valid(step.keys))
            yield from filter(None, [next(valid, None)])
