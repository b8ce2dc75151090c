"""What the judge, a comparison and the nightly page make of recorded scores."""

import json

import pytest

from fixtures.browser import chromium, find_chromium
from fixtures.comparing import passed
from fixtures.nights import Try, lm_eval_run, record
from harness.analysis.checks.accuracy import Scored
from harness.analysis.reports.scores import in_words
from harness.core.verdict import Score
from harness.run.load.figures import figures_in
from harness.search.compare.options import ComparisonOptions
from harness.search.compare.pair import Pair
from tests.support import judge_again

pytest_plugins = ["fixtures.reporting"]

LEAST = {"task": "sums", "min_score": 0.8}
BESIDE = {"task": "sums", "reference": "one_rank", "max_drop": 0.03}


@pytest.fixture
def judged(tmp_path):
    def judged(accuracy, own, reference=None):
        record(tmp_path / "case", "0.32.0", Try(keys={"accuracy": accuracy}, accuracy=own))
        if reference:
            keys = {"accuracy": {"task": "sums"}, "parallel": {}}
            record(tmp_path / "case/reference", "0.32.0", Try(keys=keys, accuracy=reference))
        return judge_again(tmp_path / "case")

    return judged


def result(verdict):
    return verdict.outcome, verdict.checks["load"], verdict.root_cause and verdict.root_cause.kind


PASSED, WRONG = ("passed", "passed", None), ("failed", "failed", "wrong-output")
UNDECIDED, REFUSED = ("error", "error", "machine"), ("failed", "failed", "request-failed")


@pytest.mark.parametrize(
    ("own", "expected", "words"),
    [
        (lm_eval_run(70), PASSED, ""),
        (lm_eval_run(69), WRONG, "0.69 on 100 samples, against 0.8, and chance explains down to"),
        (lm_eval_run(2, 2), UNDECIDED, "even a score of 0 may be chance"),
        (None, UNDECIDED, "not on record"),
        (lm_eval_run(90) | {"scores": []}, UNDECIDED, "exited with 0, but gave no score"),
        (lm_eval_run(90) | {"due": 101}, UNDECIDED, "only 100 of 101"),
        (lm_eval_run(90) | {"tokens": 0}, UNDECIDED, "generated nothing"),
        (lm_eval_run(90) | {"code": 1, "error": "no disk"}, UNDECIDED, "with 1: no disk"),
        (lm_eval_run(90) | {"responses": {"5xx": 1}}, REFUSED, "1 failed request"),
        (lm_eval_run(90) | {"responses": {"4xx": 2}}, REFUSED, "2 failed requests"),
        ({"code": 1, "error": "reset", "request_failed": True}, REFUSED, "failed: reset"),
        ({"code": None}, ("failed", "failed", "hang"), "accuracy.timeout"),
    ],
)
def test_a_least_score(judged, own, expected, words):
    verdict = judged(LEAST, own)
    assert result(verdict) == expected
    assert words in (verdict.root_cause.message if verdict.root_cause else "")


@pytest.mark.parametrize(
    ("own", "reference", "expected"),
    [
        (lm_eval_run(73), lm_eval_run(80), PASSED),
        (lm_eval_run(72), lm_eval_run(80), WRONG),
        (lm_eval_run(0), lm_eval_run(0), UNDECIDED),
        (lm_eval_run(12), lm_eval_run(12), UNDECIDED),
        (lm_eval_run(80), lm_eval_run(80) | {"prompts": "others"}, UNDECIDED),
        (lm_eval_run(80), lm_eval_run(80) | {"scores": []}, UNDECIDED),
        (lm_eval_run(80), None, UNDECIDED),
    ],
)
def test_a_drop_beside_a_reference(judged, own, reference, expected):
    assert result(judged(BESIDE, own, reference)) == expected


def test_an_error_of_lm_eval_hides_no_failure_of_the_stop(tmp_path):
    own = lm_eval_run(90) | {"code": 1, "error": "no disk"}
    record(tmp_path / "case", "0.32.0", Try(keys={"accuracy": LEAST}, accuracy=own))
    file = tmp_path / "case/events.jsonl"
    rows = [json.loads(row) for row in file.read_text().splitlines()]
    next(row for row in rows if row["kind"] == "leftovers")["ports"] = [8000]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows if row["kind"] != "load-done"))
    verdict = judge_again(file.parent)
    assert (result(verdict)[:2], verdict.checks["shutdown"]) == (("failed", "error"), "failed")
    assert "no disk" in verdict.evidence_notes[0]


def test_a_pass_says_what_would_have_failed(judged):
    (score,) = judged(LEAST | BESIDE, lm_eval_run(78), lm_eval_run(80)).scores
    assert in_words(score) == (
        "sums (acc,none) is 0.78 on 100 samples; min 0.8, so it fails below 0.7; "
        "one_rank scores 0.8 (2 samples worse, 0 better); a drop of 0.08 would have failed"
    )


def test_a_score_without_a_bound_says_so_and_names_an_engine_that_it_missed(judged):
    verdict = judged({"task": "sums"}, lm_eval_run(0) | {"by_engine": [9, 0]})
    assert in_words(verdict.scores[0]).endswith("not checked, since it has no bound")
    assert "DP engine 1 got none of lm-eval's requests" in verdict.evidence_notes[0]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"f1": 0.8, "cost": 3, "other": NaN}', PASSED),
        ('{"f1": 0.79, "cost": 3}', WRONG),
        ('{"f1": 0.8, "cost": 3.1}', WRONG),
        ('{"f1": NaN, "cost": 3}', WRONG),
        ('{"f1": 1e999, "cost": 3}', WRONG),
        ('{"f1": [1, null], "cost": 3}', WRONG),
        (json.dumps({"f1": [True] * 70 + [False] * 30, "cost": 3}), PASSED),
        (json.dumps({"f1": [1] * 69 + [0] * 31, "cost": 3}), WRONG),
        ('{"f1": [1, 1], "cost": 3}', UNDECIDED),
        ('{"f1": [7], "cost": 3}', UNDECIDED),
        ('{"f1": "0.9", "cost": 3}', UNDECIDED),
        ('{"cost": 3}', UNDECIDED),
        ('{"cost": 4}', WRONG),
        ('{"f1": [1, 1], "cost": 4}', WRONG),
        ('{"model": "moe", "f1": 0.1, "cost": 3}', WRONG),
        ('{"model": "moe", "f1": NaN, "cost": 3}', WRONG),
        ('{"model": "moe", "f1": 0.9, "cost": 3}', UNDECIDED),
        ('{"f1": 0.9, "cost": 3', UNDECIDED),
        ("[0.9]", UNDECIDED),
        (None, UNDECIDED),
    ],
)
def test_the_figures_of_a_client(tmp_path, written, expected):
    if written:
        (tmp_path / "figures.json").write_text(written)
    bounds = {"f1": {"min": 0.8}, "cost": {"max": 3}}
    reported = figures_in(tmp_path / "figures.json")
    record(tmp_path / "case", "0.32.0", Try(client=(0, b""), figures=(bounds, reported)))
    assert result(judge_again(tmp_path / "case")) == expected


def scoring(right, name="accuracy"):
    launch, samples = passed(), lm_eval_run(right)["scores"]
    launch.scores = {name: Scored(Score(name, right / 100, 100), 0, samples)} if right else {}
    return launch


@pytest.mark.parametrize(
    ("name", "old", "new", "max_drop", "judgement", "when"),
    [
        ("accuracy", 80, 80, 0, "same", None),
        ("accuracy", 80, 77, 0, "no-worse", None),
        ("accuracy", 80, 60, 0, "regression", "accuracy<0.7"),
        ("accuracy", 80, 60, 0.25, "no-worse", None),
        ("accuracy", 60, 80, 0, "better", "accuracy>0.7"),
        ("accuracy", 9, 9, 0, "uncertain", None),
        ("accuracy", 80, 0, 0, "not-compared", None),
        ("figures.f1", 80, 80, 0, "same", None),
        ("figures.f1", 80, 60, 0, "changed", "figures.f1<0.7"),
    ],
)
def test_a_comparison_has_a_row_for_each_score(name, old, new, max_drop, judgement, when):
    pair = Pair(ComparisonOptions(), max_drop=max_drop)
    pair.old, pair.new = [scoring(old, name)] * 2, [scoring(new, name)] * 2
    (row,) = [row for row in pair.rows() if row.name == name]
    assert (row.judgement, row.when, row.is_missing) == (judgement, when, not new)


@pytest.mark.slow
@pytest.mark.skipif(not find_chromium(), reason="needs Chromium")
def test_the_page_plots_scores_with_the_night_that_failed(nights, report):
    task = "<img src=x>.yml"
    for right in (84, 82, 85, 83, 40):
        scored = Try("qa", keys={"accuracy": LEAST | {"task": task}}, accuracy=lm_eval_run(right))
        figures = {"f1": {"min": 0.5}}, {"figures": {"f1": 0.9, "loss": -right, "misses": 0}}
        nights.add("0.32.0", scored, Try("own", client=(0, b""), figures=figures))
    found = report()
    with chromium() as context:
        page = context.new_page()
        page.goto(found.page.as_uri())
        rows = [" ".join(row.split()) for row in page.locator("#scores tbody tr").all_inner_texts()]
        assert page.locator("#scores img").count() == 0
    assert sorted(rows, key=lambda row: (row[0] != "q", row)) == [
        f"qa {task} (acc,none) 0.4 failed 0.4 to 0.85 100 samples; min 0.8, so it fails below 0.7",
        "own figures.f1 0.9 always 0.9 fails below 0.5",
        "own figures.loss -40 -85 to -40 not checked, since it has no bound",
        "own figures.misses 0 always 0 not checked, since it has no bound",
    ]
