"""The statistics of a search, against made-up runs."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.search import belief
from harness.search.belief import CandidateEvidence
from harness.search.strategy import Costs, SearchAnswer, Step, Strategy, simulate
from harness.search.trial import Trial, TrialResult

USUAL = Strategy(confidence=0.99, min_rate=0.15)
KEEPING = replace(USUAL, costs=Costs(launch=120, load=15))


def searched(strategy, count, run, max_runs=300):
    """Searches with `run(index, load)`, which gives the result of a server's nth load."""

    def launch(step):
        for load in range(1, step.loads + 1):
            if (result := run(step.candidate, load)) is not TrialResult.CLEAN:
                break
        timed = {"seconds": 120 + 15 * load, "load_seconds": 15} if strategy.costs else {}
        return Trial(str(step.candidate), result, loads=load, **timed)

    return simulate(strategy, count, launch, max_runs)


def search(count, culprit, untestable=(), rate=1.0, strategy=USUAL, max_runs=300, seed=0):
    draw = random.Random(seed).random

    def run(index, _load):
        if index in untestable:
            return TrialResult.UNTESTABLE
        return shown_if(index >= culprit and draw() < rate)

    answer, trials = searched(strategy, count, run, max_runs)
    return answer, [int(trial.candidate) for trial in trials]


def shown_if(shows):
    return TrialResult.REPRODUCED if shows else TrialResult.CLEAN


def evidence_of(names, *servers):
    trials = (Trial(name, shown_if(shows), loads=loads) for name, shows, loads in servers)
    return CandidateEvidence(names, trials)


def test_the_posterior_is_what_bayes_rule_gives():
    servers = [("a", 0, 1), ("b", 0, 3), ("d", 1, 2), ("d", 0, 4), ("f", 1, 1), ("f", 0, 1)]

    def likelihood(culprit, per_launch, per_load):
        for name, shows, loads in servers:
            if name >= culprit and shows:
                yield per_launch * (1 - per_load) ** (loads - 1) * per_load
            elif name >= culprit:
                yield 1 - per_launch + per_launch * (1 - per_load) ** loads

    by_hand = [
        sum(
            prior * share * np.prod([*likelihood(culprit, rate**x, rate ** (1 - x))])
            for rate, prior in zip(belief._RATES, belief._RATE_PRIOR, strict=True)
            for x, share in belief._AT_LAUNCH.items()
        )
        for culprit in "abcd"
    ]
    posterior = belief.Belief(evidence_of("abcdef", *servers)).culprit
    assert posterior == pytest.approx(np.array(by_hand) / sum(by_hand))


def test_no_number_of_clean_loads_on_one_server_clears_a_candidate():
    flaky = [("a", 0, 1), ("c", 1, 1), ("c", 0, 1), ("c", 1, 1)]
    assert KEEPING.next_step(evidence_of("abc", *flaky, ("b", 0, 30))).candidate == 1
    assert KEEPING.next_step(evidence_of("abc", *flaky, *[("b", 0, 1)] * 30)).outcome == "found"


def test_later_loads_add_no_confidence_until_one_has_shown_the_bug():
    def confidence(*servers):
        return KEEPING.so_far(evidence_of("abcd", ("c", 1, 1), *servers), "found").chances[-1]

    assert confidence(("b", 0, 20), ("d", 1, 1)) == confidence(("b", 0, 1), ("d", 1, 1))
    assert confidence(("b", 0, 20), ("d", 1, 2)) > confidence(("b", 0, 1), ("d", 1, 2))


def test_a_flaky_bug_takes_fewer_than_half_as_many_launches_as_runs():
    draw = random.Random(0).random
    answer, trials = searched(KEEPING, 64, lambda i, _: shown_if(i >= 40 and draw() < 0.3))
    assert list(answer.suspects) == [40]
    assert 2 * len(trials) < sum(trial.loads for trial in trials)
    assert any(trial.hits and trial.loads == 1 for trial in trials if trial.candidate == "40")


@pytest.mark.parametrize("worn_from", [0, 3])
def test_what_only_a_used_server_shows_is_not_the_answer(worn_from):
    def run(index, load):
        return shown_if(index >= 12 or (index >= worn_from and load > 1))

    answer, trials = searched(KEEPING, 16, run)
    assert any(trial.hits and int(trial.candidate) < 12 for trial in trials)
    assert (answer.outcome, list(answer.suspects)) == ("found", [12])
    assert len(trials) < 30


def test_a_failure_in_ever_other_later_loads_is_set_aside_too():
    draw = random.Random(0).random
    answer, trials = searched(
        KEEPING, 8, lambda i, load: shown_if(i >= 5 and load > 2 and draw() < 0.5), math.inf
    )
    assert any(trial.hits for trial in trials)
    assert (answer.outcome, len(trials) < 60) == ("not-reproduced", True)


def test_kept_servers_do_not_hide_that_the_good_end_fails():
    answer, tried = search(64, culprit=0, strategy=KEEPING)
    assert answer.outcome == "good-end-fails"
    assert len(tried) <= 5


def test_only_fresh_servers_rule_a_bug_out():
    _, tried = search(10, culprit=10, strategy=KEEPING)
    assert tried.count(9) == USUAL.runs_to_give_up


@pytest.mark.parametrize(
    ("runs_left", "seconds_left", "loads"), [(math.inf, 1e6, 30), (20, 1e6, 1), (300, 170, 3)]
)
def test_a_servers_loads_leave_room_in_the_budget(runs_left, seconds_left, loads):
    assert KEEPING.costs.most_loads(runs_left, seconds_left) == loads


def test_a_load_that_has_never_come_to_its_end_is_not_repeated():
    failed_at_once = Trial("c", TrialResult.REPRODUCED, seconds=121, load_seconds=0)
    strategy = replace(USUAL, costs=Costs.of([failed_at_once]), most_loads=30)
    evidence = CandidateEvidence("abc", [failed_at_once, Trial("c", TrialResult.CLEAN)])
    assert strategy.next_step(evidence).loads == 1


def test_four_candidates_at_once_take_less_than_half_of_the_rounds():
    rounds = launches = 0
    for culprit in range(1, 64, 4):
        evidence = CandidateEvidence([*map(str, range(64))])
        while steps := USUAL.next_steps(evidence, 4):
            rounds += 1
            for index, _ in steps:
                evidence.add(Trial(str(index), shown_if(index >= culprit)))
        assert list(USUAL.next_step(evidence).suspects) == [culprit]
        launches += len(search(64, culprit)[1])
    assert rounds < 0.45 * launches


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

        def run(index, _load, once=once):
            shows = index >= 7 or index in once
            once.discard(index)
            return TrialResult.REPRODUCED if shows else TrialResult.CLEAN

        assert list(searched(USUAL, 16, run)[0].suspects) == [7]


def test_errors_are_no_evidence():
    trials = [Trial("c", TrialResult.REPRODUCED), Trial("a", TrialResult.CLEAN)]
    evidence = CandidateEvidence(
        "abc", [*trials, Trial("b", TrialResult.ERROR), Trial("b", TrialResult.ERROR)]
    )
    assert (list(evidence.hits), list(evidence.misses)) == ([0, 0, 1], [1, 0, 0])
    assert USUAL.next_step(evidence) == Step(1)


def test_a_candidate_that_failed_otherwise_once_gets_a_second_run_if_it_matters():
    trials = [Trial("c", TrialResult.REPRODUCED)] * 5 + [Trial("a", TrialResult.CLEAN)] * 5
    other = Trial("b", TrialResult.UNTESTABLE, may_differ=True)
    assert USUAL.next_step(CandidateEvidence("abc", [*trials, other])) == Step(1)
    assert (
        USUAL.next_step(CandidateEvidence("abc", [*trials, other, other])).outcome == "untestable"
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(2, 20), st.randoms(use_true_random=True), st.booleans(), st.sampled_from([1, 5]))
def test_whatever_the_runs_say_it_ends_and_claims_only_what_it_saw(
    count, chance, has_good_end, loads
):
    strategy, evidence = (
        Strategy(0.9, 0.3, has_good_end, KEEPING.costs if loads > 1 else None, loads),
        CandidateEvidence([*map(str, range(count))]),
    )
    odds = [[chance.random() ** 3 for _ in TrialResult] for _ in range(count)]
    for _ in range(3000):
        if isinstance(step := strategy.next_step(evidence), SearchAnswer):
            break
        (result,) = chance.choices(list(TrialResult), odds[step.candidate])
        sent = step.loads if result is TrialResult.CLEAN else chance.randint(1, step.loads)
        may_differ = result is TrialResult.UNTESTABLE
        evidence.add(Trial(str(step.candidate), result, may_differ=may_differ, loads=sent))
    assert isinstance(step, SearchAnswer)
    if step.outcome == "found":
        (culprit,) = step.suspects
        assert culprit > 0
        assert evidence.fresh_hits[culprit] and evidence.misses[culprit - 1]  # noqa: PT018
        assert not evidence.hits[:culprit].any()
