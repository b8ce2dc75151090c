"""What a known failure excuses in a comparison, and what a comparison says it has established."""

import io
import json
from itertools import cycle
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from fixtures.bundles import make_environment
from fixtures.comparing import compared, failed, passed
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import not_shown
from harness.analysis.reports.metric import Metric
from harness.cli.main import main
from harness.core.verdict import Failure, KnownFinding, Outcome, Verdict, machine_verdict
from harness.scenario.sections import KnownFailure
from harness.search.compare.launch import ComparedLaunch, MeasuredCase, read_launch
from harness.search.compare.options import ComparisonOptions
from harness.search.compare.pair import Side
from harness.search.compare.summary import CaseSummary, Summary, as_junit, as_markdown, show

SKIP = ComparedLaunch(Verdict(outcome=Outcome.SKIPPED, reason="too few GPUs"))
FINDING = KnownFinding("engine-dead-error-on-stop", "Its reason.", "EngineDeadError")


def run(old, new, options=None):
    pair = compared(options or ComparisonOptions(), cycle(old).__next__, cycle(new).__next__)
    pair.without_outputs = "the model has dummy weights"
    return pair


def summary(*pairs):
    cases = [
        CaseSummary(f"case{n}", pair.outcome(), [(row, None) for row in pair.rows()], [], 0)
        for n, pair in enumerate(pairs)
    ]
    options = pairs[0].options
    return Summary(dict.fromkeys(Side, "x"), options.is_patch, 0.1, cases, options.must_conclude)


def texts(found):
    show(found, terminal := io.StringIO())
    return terminal.getvalue(), as_markdown(found), as_junit(found)


def stopping_badly(*messages, slowness=1.0, entries=None, expected=True):
    """Each message is its own signature, and by default its own entry."""
    launch = failed(messages[0], "shutdown", expected=expected)
    launch.verdict.other_failures = [
        Failure(kind="hang", message=m, signature=m) for m in messages[1:]
    ]
    launch.figures = passed(slowness).figures
    launch.known_failures = [
        KnownFailure(device="cpu", kind="hang", message=m, reason="Known.")
        for m in entries or messages
    ]
    return launch


@pytest.mark.parametrize("expected", [True, False])
def test_a_failed_stop_on_both_sides_hides_no_slowdown(expected):
    sides = ([stopping_badly("leak", slowness=n, expected=expected)] for n in (1, 15))
    pair = run(*sides)
    assert (pair.outcome(), len(pair.new), summary(pair).exit_code) == ("regression", 2, 1)


@pytest.mark.parametrize(
    ("old", "new", "outcome", "launches"),
    [
        ([stopping_badly("leak")], [stopping_badly("leak")], "known-failure", 2),
        ([stopping_badly("leak")], [stopping_badly("leak", "abort")], "regression", 3),
        ([stopping_badly("leak")], [stopping_badly("abort")], "regression", 3),
        ([stopping_badly("leak", "abort")], [stopping_badly("leak")], "known-failure", 2),
        pytest.param(
            [stopping_badly("leak of a port", entries=["leak"])],
            [stopping_badly("a port's leak", entries=["leak"])],
            *("known-failure", 2),
            id="one entry in two wordings",
        ),
        pytest.param(
            [stopping_badly("leak", entries=["leak|abort"])],
            [stopping_badly("leak", "abort", entries=["leak|abort"])],
            *("regression", 3),
            id="one entry for two failures",
        ),
        pytest.param(
            [stopping_badly("leak")],
            [stopping_badly("leak", "abort"), *[stopping_badly("leak")] * 9],
            *("suspect", 6),
            id="seldom, and not known of OLD",
        ),
        pytest.param(
            [stopping_badly("leak", entries=["leak", "abort"])],
            [stopping_badly("leak", "abort"), *[stopping_badly("leak")] * 9],
            *("known-failure", 4),
            id="seldom, and known of OLD too",
        ),
        pytest.param(
            [failed("crash", expected=True)],
            [stopping_badly("leak")],
            *("known-failure", 1),
            id="OLD never came that far",
        ),
    ],
)
def test_one_known_failure_excuses_no_other(old, new, outcome, launches):
    pair = run(old, new)
    assert (pair.outcome(), len(pair.new)) == (outcome, launches)


def finding(version="0.32.0", shows=True):
    return passed(known_findings=[FINDING] if shows else [], vllm_version=version)


@pytest.mark.parametrize(
    ("old", "new", "judgement", "outcome", "may_be_chance"),
    [
        ([finding("0.17.0", shows=False)], [finding()], "changed", "changed", False),
        ([finding(shows=False)], [finding(), finding(shows=False)], "changed", "changed", True),
        ([finding()], [finding("0.36.0", shows=False)], "changed", "no-worse", False),
        ([finding(shows=False), finding()], [finding()], "same", "no-worse", False),
    ],
)
def test_a_known_finding_of_one_side(old, new, judgement, outcome, may_be_chance):
    found = summary(pair := run(old, new))
    assert (pair.rows()[0].judgement, pair.outcome(), found.exit_code) == (judgement, outcome, 0)
    assert any("Only NEW" in warning for warning in found.warnings) == (outcome == "changed")
    for text in texts(found):
        assert FINDING.name in text
        assert ("may be chance" in text) == may_be_chance


def test_a_conclusive_run_passes_also_with_the_option():
    found = summary(run([passed()], [passed()], ComparisonOptions(must_conclude=True)))
    assert (found.exit_code, found.headline) == (0, "No regression found. 1 case: 1 no-worse")
    assert found.as_json()["cases"][0]["not_compared"] == ["outputs", "kv_cache"]
    assert ElementTree.fromstring(as_junit(found)).find(".//system-out") is not None


@pytest.mark.parametrize("must_conclude", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "key", "name"),
    [
        ([passed(1), passed(2)], [passed(2), passed(1)], "uncertain", "throughput"),
        (
            [stopping_badly("leak"), stopping_badly("leak", slowness=2)],
            [stopping_badly("leak", slowness=2), stopping_badly("leak")],
            *("uncertain", "throughput"),
        ),
        ([SKIP], [SKIP], "not_compared", "verdict"),
        ([failed()], [passed()], "not_compared", "throughput"),
        ([failed(expected=True)], [failed(expected=True)], "not_compared", "load"),
    ],
)
def test_what_stays_open_is_said_in_every_form(old, new, key, name, must_conclude):
    options = ComparisonOptions(must_conclude=must_conclude)
    found = summary(run([passed()], [passed()], options), run(old, new, options))
    answer = found.as_json()
    assert answer["headline"].startswith("Inconclusive")
    assert (answer["exit_code"], answer["conclusive"]) == (3 if must_conclude else 0, False)
    assert [case["conclusive"] for case in answer["cases"]] == [True, False]
    assert name in answer["cases"][1][key]
    assert name not in answer["cases"][1]["established"]
    *_, junit = forms = texts(found)
    assert all(f"{key.replace('_', ' ')}: " in text and "established: " in text for text in forms)
    results = ElementTree.fromstring(junit).findall(".//error" if must_conclude else ".//skipped")
    assert len(results) == 1


def test_the_option_spends_the_launches_that_are_left_on_what_is_uncertain():
    sides = [passed(1), passed(1.05)], [passed(1.02), passed(0.97)]
    assert run(*sides).outcome() == "uncertain"
    assert run(*sides, ComparisonOptions(must_conclude=True)).outcome() == "no-worse"


def test_a_fix_does_not_vouch_for_speed_that_was_never_compared():
    found = summary(run([failed()], [passed()], ComparisonOptions(is_patch=True)))
    assert found.exit_code == 0
    assert found.headline.startswith("Fixed, but a regression is not ruled out")


def test_what_is_unproven_shows_beside_a_real_failure_and_alone():
    newer, silence = SimpleNamespace(version="99.1"), Problem("wrong-topology", 0, "no graphs")
    note = not_shown(newer, silence, "graph mode", "capture").message
    beside = failed(evidence_notes=[note, "NVML gives no events here"])
    alone = ComparedLaunch(machine_verdict(note, "unproven"))
    for new, code in ((beside, 1), (alone, 3)):
        found = summary(run([passed()], [new]))
        assert found.exit_code == code
        assert all(note in text and "NVML" not in text for text in texts(found))


def test_the_option_needs_a_comparison(bench, capsys):
    assert main(["run", str(bench.scenario()), "--fail-if-inconclusive"]) == 2
    assert "needs a second --vllm" in capsys.readouterr().err


@pytest.fixture
def compare(bench, capsys, _short_waits):
    def rows(*options, new="0.24.0"):
        sides = [f"--vllm=python:{make_environment(bench.folder / v, v)}" for v in ("0.20.0", new)]
        code = main(["run", "case", "--json", "--device=cpu", *sides, *options])
        (case,) = json.loads(capsys.readouterr().out)["comparison"]["cases"]
        return code, {row["name"]: row for row in case["rows"]}

    return rows


@pytest.mark.slow
def test_a_slowdown_is_found_beside_a_known_failure_of_the_stop(bench, compare):
    bench.scenario(
        "exit-1:0:shutdown slow-stream@0.24.0",
        parallel={"dp": 1},
        load={"requests": 1, "prompt_tokens": 16, "output_tokens": 1},
        known_failure={"device": "cpu", "kind": "process-died", "message": "code 1", "reason": "x"},
    )
    code, rows = compare("--margin=90", "--max-launches=12")
    assert (code, rows["verdict"]["judgement"]) == (1, "known-failure")
    # The launches end with the first of these that is certain.
    assert "regression" in {rows[name]["judgement"] for name in ("throughput", "e2e_p50")}


@pytest.mark.slow
def test_outputs_are_compared_beside_a_known_failure_of_the_load(bench, compare):
    (bench.folder / "model").mkdir()
    (bench.folder / "model/config.json").write_text("{}")
    bench.scenario(
        "in-0.24.0 wrong-token",
        model="../model",
        parallel={"dp": 1},
        load={"requests": 1, "limits": {"throughput": 10**9}},
        known_failure={"device": "cpu", "kind": "too-slow", "message": "burst", "reason": "x"},
    )
    code, rows = compare()
    assert (code, rows["verdict"]["judgement"]) == (1, "known-failure")
    assert rows["outputs"]["judgement"] == "regression"


@pytest.mark.slow
def test_the_rounds_before_a_crash_are_measured(bench):
    loads = [{"requests": 1}, {"pattern": "disconnect", "requests": 17, "output_tokens": 33}]
    attempt = bench.run("batches illegal-access:0:cancel-in-17", load=[*loads, loads[0]])
    launch = read_launch(attempt, MeasuredCase(None, [0, 1, 2], "the model has dummy weights"))
    assert (launch.has_failed, launch.is_cut_short) == (True, True)
    assert [Metric("throughput", n) in launch.figures for n in (0, 2)] == [True, False]
