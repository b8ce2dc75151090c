"""The statistics of a search, against made-up runs."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.search import belief
from harness.search.belief import CandidateEvidence
from harness.search.strategy import SearchAnswer, Strategy, simulate
from harness.search.trial import Trial, TrialResult

USUAL = Strategy(confidence=0.99, min_rate=0.15)


def search(count, culprit, untestable=(), rate=1.0, strategy=USUAL, max_runs=300, seed=0):
    draw = random.Random(seed).random

    def run(index):
        if index in untestable:
            return TrialResult.UNTESTABLE
        return TrialResult.REPRODUCED if index >= culprit and draw() < rate else TrialResult.CLEAN

    return simulate(strategy, count, run, max_runs)


def test_the_posterior_is_what_bayes_rule_gives():
    hits, misses = np.array([0, 0, 0, 1, 0, 2]), np.array([1, 3, 2, 1, 1, 0])
    by_hand = [
        sum(
            prior * np.prod(rate ** hits[culprit:] * (1 - rate) ** misses[culprit:])
            for rate, prior in zip(belief._RATES, np.exp(belief._LOG_PRIOR), strict=True)
        )
        for culprit in range(4)
    ]
    assert belief.Belief(hits, misses).culprit == pytest.approx(np.array(by_hand) / sum(by_hand))


def test_a_steady_bug_is_found_wherever_it_is_and_both_ends_are_run():
    lengths = []
    for culprit in range(1, 64):
        answer, tried = search(64, culprit)
        assert (answer.outcome, list(answer.suspects)) == ("found", [culprit])
        assert answer.confidence >= 0.99
        assert tried[:2] == [63, 0]
        lengths.append(len(tried))
    assert np.median(lengths) <= 12


@pytest.mark.slow
def test_a_flaky_bug_is_found_as_often_as_the_confidence_says():
    modest = Strategy(confidence=0.9, min_rate=0.05)
    answers = [search(16, 1 + n % 15, rate=0.3, strategy=modest, seed=n)[0] for n in range(90)]
    right = [list(answer.suspects) == [1 + n % 15] for n, answer in enumerate(answers)]
    assert 0.8 <= np.mean(right) < 1


@pytest.mark.parametrize(
    ("keys", "outcome", "suspects"),
    [
        ({"culprit": 0}, "good-end-fails", []),
        ({"culprit": 10}, "not-reproduced", []),
        ({"culprit": 5, "untestable": {9}}, "bad-end-untestable", []),
        ({"culprit": 5, "untestable": {3, 4, 5}}, "untestable", [3, 4, 5, 6]),
        ({"culprit": 5, "untestable": {0, 1, 7}}, "found", [5]),
        ({"culprit": 1, "untestable": {0, 1}}, "untestable", [0, 1, 2]),
        ({"culprit": 5, "max_runs": 2}, "out-of-budget", list(range(10))),
    ],
)
def test_honest_answers(keys, outcome, suspects):
    answer, _ = search(10, **keys)
    assert (answer.outcome, list(answer.suspects)) == (outcome, suspects)


def test_not_reproducing_takes_the_runs_that_rule_the_lowest_rate_out():
    _, tried = search(10, culprit=10)
    assert 0.85 ** tried.count(9) <= 0.01 < 0.85 ** (tried.count(9) - 1)
    assert tried.count(0) == 1


def test_without_a_good_end_the_steps_back_double():
    answer, tried = search(100, 88, strategy=Strategy(0.99, 0.15, has_good_end=False))
    assert list(answer.suspects) == [88]
    assert tried[:5] == [99, 98, 96, 92, 84]
    assert min(tried) == 84


def test_a_long_broken_stretch_is_not_walked_through():
    answer, tried = search(400, 330, untestable=set(range(100, 300)))
    assert list(answer.suspects) == [330]
    assert sum(100 <= index < 300 for index in tried) < 15


def test_one_stray_failure_does_not_make_a_culprit():
    for stray in range(1, 7):
        once = {stray}

        def run(index, once=once):
            shows = index >= 7 or index in once
            once.discard(index)
            return TrialResult.REPRODUCED if shows else TrialResult.CLEAN

        assert list(simulate(USUAL, 16, run, 300)[0].suspects) == [7]


def test_errors_are_no_evidence():
    trials = [Trial("c", TrialResult.REPRODUCED), Trial("a", TrialResult.CLEAN)]
    evidence = CandidateEvidence(
        "abc", [*trials, Trial("b", TrialResult.ERROR), Trial("b", TrialResult.ERROR)]
    )
    assert (list(evidence.hits), list(evidence.misses)) == ([0, 0, 1], [1, 0, 0])
    assert USUAL.next_step(evidence) == 1


def test_a_candidate_that_failed_otherwise_once_gets_a_second_run_if_it_matters():
    trials = [Trial("c", TrialResult.REPRODUCED)] * 5 + [Trial("a", TrialResult.CLEAN)] * 5
    other = Trial("b", TrialResult.UNTESTABLE, may_differ=True)
    assert USUAL.next_step(CandidateEvidence("abc", [*trials, other])) == 1
    assert (
        USUAL.next_step(CandidateEvidence("abc", [*trials, other, other])).outcome == "untestable"
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(2, 20), st.randoms(use_true_random=True), st.booleans())
def test_whatever_the_runs_say_it_ends_and_claims_only_what_it_saw(count, chance, has_good_end):
    strategy, evidence = (
        Strategy(0.9, 0.3, has_good_end),
        CandidateEvidence([*map(str, range(count))]),
    )
    odds = [[chance.random() ** 3 for _ in TrialResult] for _ in range(count)]
    for _ in range(3000):
        if isinstance(step := strategy.next_step(evidence), SearchAnswer):
            break
        (result,) = chance.choices(list(TrialResult), odds[step])
        evidence.add(Trial(str(step), result, may_differ=result is TrialResult.UNTESTABLE))
    assert isinstance(step, SearchAnswer)
    if step.outcome == "found":
        (culprit,) = step.suspects
        assert culprit > 0
        assert evidence.hits[culprit] and evidence.misses[culprit - 1]  # noqa: PT018
        assert not evidence.hits[:culprit].any()
