"""The search itself: long steps while the bug shows, and then proof that no short one keeps it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from harness.search.shrink.cases import StepCases
from harness.search.shrink.oracle import NeedsUsedServer, Oracle
from harness.search.shrink.steps import Dimension, OrderedSteps, RemovableItems, ShrinkStep, swaps


class _Place(NamedTuple):
    """Where the search stood after it took a step."""

    step: ShrinkStep
    taken: dict[str, str]
    searched: set[str]


class Reduction:
    """Makes a case smaller: long steps while they work, and then proof that no short one does."""

    def __init__(self, start: ShrinkStep, oracle: Oracle, cases: StepCases) -> None:
        self.taken: dict[str, str] = {}  # the last step in each dimension
        self.refused: list[ShrinkStep] = []  # of the smallest case
        self._oracle, self._cases = oracle, cases
        self._searched: set[str] = set()
        self._path = [_Place(start, {}, set())]

    @property
    def smallest(self) -> ShrinkStep:
        return self._path[-1].step

    @property
    def path(self) -> list[ShrinkStep]:
        """The whole case, and each step that was taken."""
        return [place.step for place in self._path]

    def run(self) -> None:
        try:
            self._reduce()
        except NeedsUsedServer:
            self.refused = []
            self.back_to_proof()
            self._reduce()

    def back_to_proof(self) -> None:
        """Takes back the last steps, as far as no fresh server has shown the bug with them."""
        while len(self._path) > 1 and not self._oracle.evidence.proof_of(self.smallest.name):
            _, taken, searched = self._path[-2]
            self.taken, self._searched, self.refused = dict(taken), set(searched), []
            self._path.pop()

    def _reduce(self) -> None:
        oracle = self._oracle
        while True:
            while dimension := next(
                (one for one in self._dimensions() if one.name not in self._searched), None
            ):
                self._searched.add(dimension.name)
                if isinstance(dimension, OrderedSteps):
                    self._bisect_steps(dimension)
                else:
                    self._remove_items(dimension, dimension.items, [])
                if oracle.is_time_to_confirm:
                    oracle.confirm(self.again())
            oracle.confirm(self.again())
            oracle.measure_rate(self.again())
            record = oracle.evidence.record
            if name := self._take_a_short_step():
                self._searched.discard(name)
            elif oracle.evidence.record == record:  # else the needs rest on an outdated rate
                break
        for step in filter(self._cases.is_valid, swaps(self.smallest.keys)):
            if oracle.shows(step, is_need=True):
                oracle.confirm(step)
                self.taken[step.label] = step.label
            else:
                self.refused.append(step)

    def again(self) -> ShrinkStep:
        """Returns the smallest case, labelled for a further run."""
        return self.smallest._replace(label="the smallest so far, again")

    def _dimensions(self) -> list[Dimension]:
        return self._cases.dimensions(self.smallest)

    def _takes(self, dimension: Dimension, step: ShrinkStep, is_need: bool = False) -> bool:
        """Makes the step the smallest case if it shows the bug, and returns whether it did."""
        if not (self._cases.is_valid(step) and self._oracle.shows(step, is_need)):
            return False
        self.refused = []
        self.taken[dimension.name if isinstance(dimension, OrderedSteps) else step.label] = (
            step.label
        )
        self._path.append(_Place(step, dict(self.taken), self._searched - {dimension.name}))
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
                if self._takes(dimension, step, is_need=True):
                    return dimension.name
                self.refused.append(step)
        return None

    def _short_steps(self, dimension: Dimension) -> Iterator[ShrinkStep]:
        if isinstance(dimension, RemovableItems):
            singles = (dimension.without([item]) for item in dimension.items)
            yield from (step for step in singles if self._cases.is_valid(step))
        elif not dimension.is_shortcut:
            valid = (step for step in reversed(dimension.steps) if self._cases.is_valid(step))
            yield from filter(None, [next(valid, None)])
