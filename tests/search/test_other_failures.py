"""What else fails during a bisection, a shrink or an exploration is reported."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from fixtures.bundles import make_environment, publish_wheel
from fixtures.nights import BOOM, Try
from harness.analysis.reports.attempt import Attempt
from harness.core.verdict import Check, Failure, Outcome, Status, Verdict
from harness.run.runner import Runner
from harness.scenario.cases import load_cases
from harness.scenario.writing import keys_of
from harness.search.bisect import builds
from harness.search.command import CommandSubject
from harness.search.shrink.shrinking import ShrinkOutcome, ShrinkResult
from harness.search.subjects import BugFilter, CaseSubject, as_trial
from harness.search.trial import Bug, OtherFailure, Trial, TrialResult

pytest_plugins = ["fixtures.reporting"]

SEARCH = ("--run", "x", "--no-install", "--versions", "a,b,c")
BUG = Bug("the bug", signature="bug", check="load")


def failing(name, check, *messages):
    first, *others = (Failure(kind="native-crash", message=m, signature=m) for m in messages)
    checks = dict.fromkeys(Check, Status.PASSED) | {Check(check): Status.FAILED}
    verdict = Verdict(
        outcome=Outcome.FAILED, checks=checks, root_cause=first, other_failures=others
    )
    return as_trial(name, Attempt("case", {}, verdict), BugFilter(bug=BUG))


@pytest.fixture
def search(bisect, monkeypatch):
    """`b` is what the function gives, and `bad` has the bug."""

    def run(of_b, *options, bad="c"):
        def try_(name, _bug_filter):
            if name == bad:
                return Trial(name, TrialResult.REPRODUCED, bug=BUG)
            return of_b() if name == "b" else Trial(name, TrialResult.CLEAN)

        monkeypatch.setattr(CommandSubject, "prepare", lambda _, name, *__: partial(try_, name))
        found = bisect(*SEARCH, *options)
        found.others = {row["candidate"]: row["other_failures"] for row in found.evidence}
        return found

    return run


def test_every_failure_of_the_last_good_shows_also_from_the_journal(search):
    for is_resumed in (False, True):
        found = search(partial(failing, "b", "shutdown", "segfault", "leak"))
        assert (found.last_good, "Nothing was run now" in found.markdown) == ("b", is_resumed)
        assert [other["signature"] for other in found.others["b"]] == ["segfault", "leak"]
        assert found.others["a"] == found.others["c"] == []
        assert found.markdown.count("> `b` counts as good, but fails in another way") == 2
        assert "also fails: native-crash: segfault" in found.progress


def test_a_journal_from_before_other_failures_were_kept_still_tells_of_one(search):
    journal = Path(search(partial(failing, "b", "shutdown", "segfault")).journal)
    entries = [json.loads(line) for line in journal.read_text().splitlines()]
    older = ({k: v for k, v in entry.items() if k != "others"} for entry in entries)
    journal.write_text("".join(json.dumps(entry) + "\n" for entry in older))
    found = search(lambda: pytest.fail("it is all in the journal"))
    assert [other["summary"] for other in found.others["b"]] == ["native-crash: segfault"]
    assert "`b` counts as good" in found.markdown


def test_a_failure_in_one_run_is_not_lost_to_later_clean_ones(search):
    trials = iter([failing("b", "startup", "no start")])
    found = search(lambda: next(trials, Trial("b", TrialResult.CLEAN)))
    assert (found.last_good, found.others["b"][0]["runs"]) == ("b", 1)
    assert "`b` counts as good, but fails in another way in 1 of" in found.markdown


def test_the_first_fixed_version_is_no_different(search):
    found = search(partial(failing, "b", "shutdown", "segfault"), "--find-fix", bad="a")
    assert (found.first_good, "`b` counts as good" in found.markdown) == ("b", True)


def test_a_nights_culprit_tells_of_it(nights, report, site, monkeypatch):
    def try_(name, bug_filter):
        if name == "0.21.0":
            return Trial(name, TrialResult.REPRODUCED, bug=bug_filter.bug)
        return failing(name, "shutdown", "segfault")

    for version in ("0.20.0", "0.21.0"):
        publish_wheel(site / "pypi", "vllm", version)
    monkeypatch.setattr(CaseSubject, "prepare", lambda _, name, *__: partial(try_, name))
    monkeypatch.setattr(builds.Prefetcher, "start", lambda *_: None)
    nights.add("0.20.0", Try("a", None, device="cuda"))
    nights.add("0.21.0", Try("a", BOOM, device="cuda"))
    for found in (report("--bisect", "10m"), report()):
        (other,) = found.failures[0]["culprit"]["other_failures"]
        assert other.startswith("0.20.0 counts as good")
        assert "segfault" in found.markdown


def test_a_shrink_lists_what_failed_in_steps_that_it_passed_over(bench):
    proof = Trial("s", TrialResult.REPRODUCED, bug=BUG, others=[OtherFailure("a leak", "leak")])
    runs = [failing("t", "shutdown", "segfault"), failing("u", "startup", "segfault"), proof]
    (case,) = load_cases(bench.scenario())
    keys = keys_of(case.scenario)
    answer = ShrinkResult(
        ShrinkOutcome.SMALLEST, case, "1.0", keys, proof, "", [], [], (1, 0), runs, Path()
    )
    listed = [(other["signature"], other["runs"]) for other in answer.as_json()["other_failures"]]
    assert listed == [("segfault", 2), ("leak", 1)]
    assert {"  native-crash: segfault", "  a leak"} <= set(answer.lines())


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
@pytest.mark.parametrize(
    ("fault", "options"),
    [("illegal-access:0:load", ()), ("flashinfer", ("--when", "attention=FLASHINFER"))],
)
def test_a_last_good_version_that_crashes_at_every_stop(bisect, bench, fault, options):
    targets = [f"python:{make_environment(bench.folder / v, v)}" for v in ("0.22.0", "0.24.0")]
    bench.scenario(f"segfault:0:shutdown@0.22.0 {fault}@0.24.0", parallel={"dp": 1})
    found = bisect("case", "--versions", ",".join(targets), "--confidence", "0.7", *options)
    assert found.last_good == targets[0]
    assert "native-crash" in found.evidence[0]["other_failures"][0]["summary"]
    assert "counts as good, but fails in another way" in found.markdown


@pytest.mark.slow
def test_a_known_failure_of_the_stop_does_not_end_an_exploration(bench, on_double):
    known = {"device": "cpu", "kind": "process-died", "message": "code 1", "reason": "Known."}
    file = bench.scenario("exit-1:0:shutdown", known_failure=known)
    found = on_double("explore", file, "--max-launches", 1, "--sequences", 2)
    assert (found.code, found.left_out, found.launches[0]["sequences"]) == (0, [], 2)
    assert "exited with code 1" in found.known_failures[0]


@pytest.mark.slow
def test_another_failure_in_a_replay_is_found_too(bench, on_double, monkeypatch):
    faults, run = iter(["exception:0:first-request"]), Runner.run

    def with_a_fault(runner, case):
        env = {"DOUBLE_FAULTS": next(faults, "illegal-access:0:first-request")}
        return run(runner, replace(case, scenario=case.scenario.model_copy(update={"env": env})))

    monkeypatch.setattr(Runner, "run", with_a_fault)
    found = on_double("explore", bench.scenario(), "--max-launches", 1, "--sequences", 1)
    kinds = [(failure["error"].split()[0], failure["replays"]) for failure in found.failures]
    assert kinds == [("python-exception", False), ("illegal-memory-access", True)]
