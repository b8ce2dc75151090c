"""A check that is listed in the judge's table takes part in the verdict and the report."""

from pathlib import Path

import pytest

from harness.analysis.checks.judge import BY_TIME, CHECKS
from harness.analysis.checks.problem import Problem
from harness.analysis.logs.rules import built_in_rules
from harness.analysis.rejudge import judge_again
from harness.core.kinds import Kind
from harness.core.verdict import Check, Outcome, Status

HEALTHY = Path(__file__).parents[2] / "fixtures" / "recordings" / "sim-0.36.0-dp2-ep-graph"


def judged():
    return judge_again(HEALTHY, built_in_rules(), split=None)


def too_many_ranks(run):
    yield Problem(Kind.WRONG_TOPOLOGY, run.ready, f"{run.topology.world_size} ranks are too many")


def test_a_check_that_finds_nothing_changes_nothing(monkeypatch):
    verdict, report = judged()
    monkeypatch.setitem(CHECKS, lambda run: [], Check.LOAD)
    assert verdict.outcome is Outcome.PASSED
    assert judged() == (verdict, report)


@pytest.mark.parametrize(
    ("registered", "failed"), [*((check, check) for check in Check), (BY_TIME, Check.LOAD)]
)
def test_a_new_checks_problem_fails_the_verdict_and_its_status(monkeypatch, registered, failed):
    monkeypatch.setitem(CHECKS, too_many_ranks, registered)
    verdict, report = judged()
    assert verdict.outcome is Outcome.FAILED
    assert verdict.checks == dict.fromkeys(Check, Status.PASSED) | {failed: Status.FAILED}
    assert report.startswith("FAILED")
    assert "wrong-topology during startup: 2 ranks are too many" in report
    assert f"{failed} failed" in report


def test_problems_of_one_time_keep_the_order_of_the_table(monkeypatch):
    monkeypatch.setitem(CHECKS, too_many_ranks, BY_TIME)
    monkeypatch.setitem(CHECKS, lambda run: [Problem(Kind.TOO_SLOW, run.ready, "slow")], BY_TIME)
    verdict, _ = judged()
    assert [cause.kind for cause in verdict.causes] == [Kind.WRONG_TOPOLOGY, Kind.TOO_SLOW]
