"""Telling a lower score from chance. Each sample of a task scores between 0 and 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

RISK = 0.01  # the most that a server which meets its bound may fail by chance
# Beside a reference it takes 8 lost answers to rule out chance, and they may be half at most.
FEWEST_PAIRS = 16
_ROUNDING = 1e-9


def lowest_passing(min_score: float, samples: int) -> float:
    """Returns the score below which a server is surely under `min_score`, by the binomial test."""
    if min_score == 1:
        return 1.0
    right, wrong, chance = math.log(min_score), math.log1p(-min_score), 0.0
    for count in range(samples):
        ways = math.lgamma(samples + 1) - math.lgamma(count + 1) - math.lgamma(samples - count + 1)
        chance += math.exp(ways + count * right + (samples - count) * wrong)
        if chance > RISK:
            return min(min_score, count / samples)
    return min_score


def too_few_for(min_score: float, samples: int) -> str | None:
    """Says why the samples cannot decide `min_score`, if even half of it would pass."""
    lowest = lowest_passing(min_score, samples)
    if lowest > min_score / 2:
        return None
    enough = math.ceil(4 * NormalDist().inv_cdf(RISK) ** 2 * (1 - min_score) / min_score)
    return (
        f"with a sample of {samples}, even a score of {lowest:.3g} may be chance beside "
        f"{min_score:g}; use about {enough + math.ceil(2 / min_score)} samples or more"
    )


@dataclass(frozen=True)
class Drop:
    """How far a score lies below a reference's on the same samples."""

    size: float
    worse: int  # samples
    better: int
    fails: bool
    visible: float | None  # the least drop that would have failed; None if none would
    is_telling: bool  # losing half of the reference's score, or more than is allowed, would fail


def drop_between(
    ours: Sequence[float], theirs: Sequence[float], max_drop: float, risk: float = RISK
) -> Drop:
    """Compares sample by sample, by McNemar's test with a continuity correction.

    A drop fails if it is larger than `max_drop`, and too one-sided for answers that flip by chance.
    """
    gaps = [other - own for own, other in zip(ours, theirs, strict=True)]
    total, squares, largest = sum(gaps), sum(gap**2 for gap in gaps), max(map(abs, gaps))
    size, bound = total / len(gaps), -NormalDist().inv_cdf(risk)

    def is_failure() -> bool:
        is_large = total / len(gaps) > max_drop + _ROUNDING
        return is_large and total - largest > bound * math.sqrt(max(squares, 0))

    fails = would_fail = is_failure()
    # Lose further answers that both have, while those that differ stay as they are.
    for own, other in sorted(zip(ours, theirs, strict=True), key=min, reverse=True):
        if would_fail:
            break
        total, squares = total + own, squares + other**2 - (other - own) ** 2
        largest = max(largest, other)
        would_fail = is_failure()
    visible = total / len(gaps) if would_fail else None
    large = max(fmean(theirs) / 2, max_drop + 1 / len(gaps)) + _ROUNDING
    is_telling = fails or (visible is not None and visible <= large)
    worse, better = sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)
    return Drop(size, worse, better, fails, visible, is_telling)
