"""What chance explains, against exact sums."""

import math
import re

import pytest

from harness.core.scores import FEWEST_PAIRS, RISK, drop_between, lowest_passing, too_few_for


def chance_of(count, samples, rate):
    return math.comb(samples, count) * rate**count * (1 - rate) ** (samples - count)


def paired(both, worse, better, neither, max_drop=0.0):
    ours = [1] * both + [0] * worse + [1] * better + [0] * neither
    return drop_between(ours, [1] * (both + worse) + [0] * (better + neither), max_drop)


@pytest.mark.parametrize("samples", [5, 60, 500])
@pytest.mark.parametrize("bound", [0.05, 0.41, 0.9, 0.999])
def test_a_server_at_its_bound_fails_as_often_as_the_risk_allows_and_no_more(samples, bound):
    lowest = lowest_passing(bound, samples)
    failing = [count for count in range(samples + 1) if count / samples < lowest]
    risk = sum(chance_of(count, samples, bound) for count in failing)
    assert risk <= RISK < risk + chance_of(len(failing), samples, bound)


def test_a_perfect_score_allows_no_miss():
    assert (lowest_passing(1, 10), too_few_for(1, 1)) == (1, None)


@pytest.mark.parametrize("bound", [0.01, 0.05, 0.25, 0.41, 0.5, 0.8, 0.9])
def test_the_advised_sample_is_enough(bound):
    advised = int(re.search(r"about (\d+)", too_few_for(bound, 1))[1])
    assert too_few_for(bound, advised) is None


@pytest.mark.parametrize("flips", [1, 7, 8, 13, 20, 50])
def test_answers_that_flip_either_way_fail_within_the_risk(flips):
    failing = [worse for worse in range(flips + 1) if paired(9, worse, flips - worse, 9).fails]
    assert sum(chance_of(worse, flips, 0.5) for worse in failing) <= RISK
    assert bool(failing) == (flips >= 8)


def test_a_drop_fails_only_beyond_max_drop():
    assert [paired(500, lost, 0, 500 - lost, 0.03).fails for lost in (30, 31)] == [False, True]


@pytest.mark.parametrize(("worse", "better", "max_drop"), [(0, 0, 0), (9, 7, 0), (2, 3, 0.2)])
def test_the_visible_drop_is_the_least_that_fails(worse, better, max_drop):
    lost = round(paired(60, worse, better, 40 - worse - better, max_drop).visible * 100)
    more = lost - (worse - better)
    near = (
        paired(60 - n, worse + n, better, 40 - worse - better, max_drop) for n in (more - 1, more)
    )
    assert [drop.fails for drop in near] == [False, True]


def test_a_sample_tells_only_if_losing_half_of_the_score_would_fail():
    assert [paired(n, 0, 0, 50).is_telling for n in (FEWEST_PAIRS - 1, FEWEST_PAIRS)] == [
        False,
        True,
    ]
    assert paired(20, 0, 0, 980, max_drop=0.03).visible is None
    assert paired(100, 0, 0, 0, max_drop=0.7).is_telling


def test_partial_scores_are_compared_too():
    assert drop_between([0.6] * 50, [0.7] * 50, 0.05).fails
    assert not drop_between([0.6, 0.8] * 25, [0.7] * 50, 0).fails
