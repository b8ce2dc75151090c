"""What shows beside the main answer: in a comparison, in a bisection, behind a known failure."""

import json
from itertools import cycle

import pytest

from fixtures import logs
from fixtures.comparing import compared, passed
from fixtures.edited import Edited
from fixtures.nights import BOOM, Try
from harness.analysis.reports.attempt import Attempt
from harness.core.kinds import Kind
from harness.core.verdict import Failure, KnownFinding
from harness.search.command import CommandSubject
from harness.search.compare import summary
from harness.search.compare.options import ComparisonOptions
from harness.search.compare.pair import Side
from harness.search.compare.summary import CaseSummary, Summary
from harness.search.subjects import BugFilter, as_trial
from harness.search.trial import Bug, Trial, TrialResult

pytest_plugins = ["fixtures.reporting"]


def logging(*messages):
    launch = passed()
    launch.verdict.notes = [
        Failure(kind=Kind.LOGGED_ERROR, message=text, signature=text) for text in messages
    ]
    return launch


@pytest.mark.parametrize(
    ("old", "new", "judgement", "outcome", "side"),
    [
        ([], ["No FSM"], "changed", "changed", "NEW"),
        (list("abcde"), ["No FSM"], "changed", "changed", "NEW"),
        (["No FSM"], [], "changed", "no-worse", "OLD"),
        (["No FSM"], ["No FSM"], "same", "no-worse", None),
    ],
)
def test_an_error_line_of_one_side(old, new, judgement, outcome, side):
    pair = compared(
        ComparisonOptions(), cycle([logging(*old)]).__next__, cycle([logging(*new)]).__next__
    )
    pair.without_outputs = "the model has dummy weights"
    case = CaseSummary("case", pair.outcome(), [(row, None) for row in pair.rows()], [], 0)
    found = Summary(dict.fromkeys(Side, "x"), False, 0.1, [case])
    assert (pair.rows()[0].judgement, pair.outcome(), found.exit_code) == (judgement, outcome, 0)
    assert any("Only NEW logs" in warning for warning in found.warnings) == (side == "NEW")
    for text in (summary.as_markdown(found), summary.as_junit(found)):
        assert (f"Only {side} logs this ERROR" in text and "No FSM" in text) == bool(side)


def test_a_good_versions_finding_and_error_line_are_listed(bisect, monkeypatch):
    verdict = logging("No FSM").verdict
    verdict.known_findings = [KnownFinding("a-leak", "Its reason.", "leaked")]
    trials = {
        "a": as_trial("a", Attempt("case", {}, verdict), BugFilter()),
        "b": Trial("b", TrialResult.REPRODUCED, bug=Bug("boom")),
    }
    monkeypatch.setattr(CommandSubject, "prepare", lambda _, name, *__: lambda _: trials[name])
    found = bisect("--run", "x", "--no-install", "--versions", "a,b")
    assert (found.last_good, len(found.evidence[0]["other_failures"])) == ("a", 2)
    assert "only under --strict: the known finding a-leak" in found.markdown
    assert "only under --strict: logged-error: No FSM" in found.markdown


def test_a_new_failure_behind_a_known_one_makes_the_night_red(nights, report, tmp_path):
    entry = {"kind": "python-exception", "message": "optional", "device": "cuda", "reason": "ours"}
    known = logs.logged(logs.worker(1), 9, *logs.traceback("ImportError: optional"), level="ERROR")
    seen = []
    for error in (None, BOOM, None):
        run = nights.add("0.36.0", Try(error=error, keys={"known_failure": entry}))
        edited = Edited(run / "case0")
        verdict = edited.says(edited.process("rank1"), *known, at=30).verdict()
        assert any("optional" in cause.message for cause in verdict.causes)
        (run / "case0" / "verdict.json").write_text(json.dumps(verdict.as_json()))
        index = json.loads((run / "index.json").read_text())
        index["attempts"][0]["outcome"] = verdict.outcome
        (run / "index.json").write_text(json.dumps(index))
        found = report()
        seen.append((found.states["moe"], found.code))
        assert not error or "the router chose no expert" in found.markdown
    assert seen == [("known-failure", 0), ("new-failure", 1), ("known-failure", 0)]
