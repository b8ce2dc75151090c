"""How much a series of samples has grown after its warm-up, and whether that growth lasts."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

WARM_UP = 1 / 4  # of a load
FEWEST_SAMPLES = 12  # after the warm-up

# Shares of the time after the warm-up.
_LONGEST_TOOTH = 1 / 3
_STEP = 1 / 8
_LATE = 2 / 5
_MOMENT = 1 / 32
# Shares of the growth.
_BESIDE_ONE_STEP = 1 / 4
_ONCE_LEVEL = 1 / 10


class Growth(NamedTuple):
    """The rise of a series' floor."""

    total: float
    lasting: float  # without a cache that has filled once
    seconds: float  # over which it was measured


def growth_of(times: Sequence[float], values: Sequence[float]) -> Growth:
    """Measures samples that begin after the warm-up.

    The floor at a moment is the least value from then on, so whatever is given back never counts.
    """
    floor = list(accumulate(reversed(values), min))[::-1]
    last, end = len(times) - 1, _before_last_tooth(times, values, floor)
    total, seconds = floor[end] - floor[0], times[end] - times[0]

    def before(index: int, share: float) -> int:
        return max(0, min(bisect_left(times, times[index] - share * seconds), index - 1))

    def rise_until(index: int, share: float) -> float:
        return floor[index] - floor[before(index, share)]

    lasting = total
    beside_a_step = total - max(rise_until(index, _STEP) for index in range(end + 1))
    # A leak that starts late or speeds up is as short as a step, but has not ended.
    ends = (end, before(end, _MOMENT), last, before(last, _MOMENT))
    at_the_end = min(rise_until(index, _MOMENT) for index in ends)
    if beside_a_step <= _BESIDE_ONE_STEP * total and at_the_end <= _ONCE_LEVEL * total:
        lasting = beside_a_step
    if (late := min(rise_until(end, _LATE), rise_until(last, _LATE))) <= _ONCE_LEVEL * total:
        lasting = min(lasting, late / _LATE)
    return Growth(total, lasting, seconds)


def _before_last_tooth(times: Sequence[float], values: Sequence[float], floor: list[float]) -> int:
    """Returns the last sample that counts.

    The last tooth of a sawtooth has not fallen yet. It is taken to be neither longer nor higher
    than those before it.
    """
    heights = [value - low for value, low in zip(values, floor, strict=True)]
    lows = [times[0], *(time for time, height in zip(times, heights, strict=True) if not height)]
    longest = max(later - earlier for earlier, later in pairwise(lows))
    length = min(longest, _LONGEST_TOOTH * (times[-1] - times[0]))
    by_length = bisect_right(times, times[-1] - length) - 1
    # Sample by sample, so that a brief spike excuses only a brief rise.
    tallest = zip(reversed(floor), sorted(heights, reverse=True), strict=True)
    by_height = bisect_left(floor, max(low - height for low, height in tallest))
    return max(1, by_length, by_height)
