"""Shards, re-runs, gaps and damage: nothing that is missing may look green."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from fixtures.nights import BOOM, Try
from harness.nightly.pruning import NIGHTS_KEPT
from tests.support import diagnose

pytest_plugins = ["fixtures.reporting"]

A, B = Try("a"), Try("b", keys={"seed": 1})


def test_shards_are_merged_also_from_outside_the_results(nights, report, tmp_path):
    nights.add("0.20.0", A, shard=(1, 2))
    nights.add("0.20.0", B, shard=(2, 2), hours=1)
    assert (report().states, report().earlier_nights) == ({"a": "passed", "b": "passed"}, 0)
    second = nights.add("0.21.0", B, shard=(2, 2), into=tmp_path / "from2")
    first = nights.add("0.21.1", Try("a", BOOM), shard=(1, 2), hours=1, into=tmp_path / "from1")
    shutil.copytree(second, nights.results / second.name)
    found = report(first, tmp_path / "from2", second)
    assert (found.states, found.earlier_nights) == ({"a": "new-failure", "b": "passed"}, 1)
    assert found.warnings == ["Different vLLMs ran: 0.21.0 in shard 2/2; 0.21.1 in shard 1/2"]
    tests = ElementTree.fromstring(found.junit).iter("testcase")
    changes = [(t.get("name"), t.find("*/*[@name='change']").get("value")) for t in tests]
    assert changes == [("a", "new-failure"), ("b", "passed")]


@pytest.mark.parametrize(
    ("index", "problem"),
    [
        ({"shard": (2, 2)}, "Shard 1 of 2 is missing"),
        ({"shard": (2, 3)}, "Shards 1, 3 of 3 are missing"),
        ({"ended": None}, "did not end"),
        ({"selected": ["a", "b"]}, "1 selected case had no attempt"),
        ({"attempts": [], "selected": []}, "Nothing ran"),
        ({"attempts": "none"}, "cannot be read"),
        ({"attempts": [{"case": "a", "outcome": "passed", "folder": "../x"}]}, "cannot be read"),
        ({"attempts": [{"case": "a", "outcome": "passed", "folder": "gone"}]}, "in an error"),
        ({"attempts": [{"case": "a", "outcome": "error", "folder": None}]}, "in an error"),
    ],
)
def test_a_gap_is_never_green(nights, report, index, problem):
    nights.add("0.20.0", B, shard=(1, 2))  # last night's shard must not fill in
    nights.add("0.20.0", A, **index)
    found = report()
    assert (found.code, any(problem in text for text in found.problems)) == (3, True)
    assert problem in found.markdown
    assert problem in found.page.read_text()


def test_no_run_or_none_of_this_night_is_nothing_ran(nights, report):
    assert report().code == 3
    nights.add("0.20.0", A, night="monday")
    assert [report("--night", night).code for night in ("monday", "tuesday")] == [0, 3]
    (nights.results / "20270101-020000-abcd").mkdir()
    assert report().code == 3


def test_a_night_of_skips_is_nothing_ran(nights, report):
    nights.add("0.20.0", A)
    nights.add("0.20.0", Try("a", skip="no GPU"))
    assert (report().code, report().problems) == (3, ["Nothing ran"])


def test_a_rerun_mends_a_killed_shard_but_not_a_failure(nights, report):
    nights.add("0.20.0", A, shard=(1, 2), night="n")
    nights.add("0.20.0", shard=(2, 2), night="n", hours=1, ended=None, selected=["b"])
    assert report().code == 3
    nights.add("0.20.0", B, shard=(2, 2), night="n", hours=20)
    assert (report().code, len(report().runs)) == (0, 3)
    nights.add("0.20.0", Try("a", BOOM), night="m")
    rerun = nights.add("0.20.0", A, night="m", hours=1)
    for found in (report(), report(rerun)):
        assert (found.code, found.states["a"]) == (1, "flaky")
        assert found.failures[0]["rerun"].endswith("--repeat 8")


def test_shards_that_split_the_cases_differently_have_lost_some(nights, report):
    nights.add("0.20.0", A, B)
    nights.add("0.20.0", A, shard=(1, 2))
    nights.add("0.20.0", A, shard=(2, 2), hours=1)
    assert (report().code, report().states["b"]) == (3, "not-run")


def test_a_case_that_shards_left_to_each_other_is_missed(nights, report):
    nights.add("0.20.0", A, shard=(1, 2), in_all_shards=["a", "b", "c"])
    nights.add("0.20.0", B, shard=(2, 2), hours=1, in_all_shards=["a", "b"])
    assert (report().code, report().problems) == (3, ["No shard had c"])


def test_a_failing_case_whose_shard_is_missing_is_not_gone(nights, report):
    nights.add("0.20.0", Try("a", BOOM), B, night="1")
    nights.add("0.20.0", B, shard=(2, 2), night="2", in_all_shards=["a", "b"])
    found = report()
    assert (found.code, found.states["a"]) == (3, "not-run")
    assert "no longer selected" not in found.markdown


def test_a_failing_case_cannot_vanish_quietly(nights, report):
    nights.add("0.20.0", Try("a", BOOM), B, night="1")
    nights.add("0.20.0", B)  # by hand
    assert report().code == 0
    nights.add("0.20.0", B, night="2")
    assert (report().code, report().states["a"]) == (1, "not-run")
    (failure,) = ElementTree.fromstring(report().junit).iter("failure")
    assert (failure.text, "it was failing" in failure.text) == (failure.get("message"), True)
    nights.add("0.20.0", B, night="3")
    assert report().code == 0


def test_an_old_index_is_read_and_searches_are_no_history(nights, report):
    run = nights.add("0.20.0", A)
    attempts = json.loads((run / "index.json").read_text())["attempts"]
    (run / "index.json").write_text(json.dumps({"format": 1, "attempts": attempts}))
    nights.add("0.21.0", Try("a", BOOM), into=nights.results / "bisect/a-123")
    assert (report().code, report().runs) == (0, [str(run)])


@pytest.mark.parametrize(
    "name", ["manifest.json", "verdict.json", "events.jsonl", "lines.tsv", "combined.log"]
)
def test_a_failure_stays_red_whatever_is_left_of_its_recording(nights, report, name):
    before, tonight = (nights.add("0.20.0", t) / "case0" / name for t in (A, Try("a", BOOM)))
    for content in ("[1, 2]\n{\n", None):
        for file in (before, tonight):
            file.write_text(content) if content else file.unlink()
        found = report()
        assert (found.code, found.states["a"]) == (1, "new-failure")


def test_kinds_and_fields_of_a_newer_harness_are_kept_but_not_its_formats(nights, report):
    run = nights.add("0.20.0", Try("a", BOOM), surprise=1)
    for name, old, new in (
        ("verdict.json", '"python-exception"', '"cosmic-ray", "colour": 1'),
        ("manifest.json", '"topology": {', '"topology": {"cp": 2,'),
    ):
        file = run / "case0" / name
        file.write_text(file.read_text().replace(old, new))
    assert report().failures[0]["summary"].startswith("cosmic-ray on rank 1")
    nights.add("0.20.0", A, format=2)
    assert (report().code, "upgrade" in report().progress) == (2, True)


def test_mistakes_are_named_and_cost_nothing(nights, report, tmp_path):
    run = nights.add("0.20.0", A, night="n")
    nights.add("0.20.0", A)
    for arguments, message in (
        (["absent"], "no such folder"),
        ([run / "case0"], "has no index.json"),
        (["results"], "holds the runs of 2 nights"),
        (["--results", run], "is one run"),
        (["--out", run], "would be lost"),
        (["--out", run / "index.json"], "is a file"),
        (["--bisect", "soon"], "not a positive duration"),
        (["--repo", "."], "needs --bisect"),
        (["--night", "m", run], "is of the night n"),
    ):
        found = report(*arguments)
        assert (found.code, message in found.progress) == (2, True)
    assert not (tmp_path / "out").exists()


def test_pruning_keeps_the_history_and_what_a_signature_is_made_from(nights, report):
    runs = [nights.add("0.20.0", A) for _ in range(2)]
    runs += [nights.add("0.21.0", Try("a", BOOM, chatter=300 * (n == 1))) for n in range(2)]
    search = nights.add("0.21.0", A, into=nights.results / "bisect/a-123")
    runs += [nights.add("0.21.0", Try("a", BOOM)) for _ in range(NIGHTS_KEPT)]
    nights.add("0.21.0", Try("a", machine="no GPU"), hours=1)
    nights.add("0.21.0", Try("a", BOOM), hours=1)
    old, outside = runs[3] / "case0", nights.results.parent / "outside"
    (old / "ranks").mkdir()
    shutil.copytree(runs[0], outside)
    shutil.copytree(runs[0] / "case0", runs[0] / "killed")
    (nights.results / "linked").symlink_to(outside)

    before = report("--prune")
    assert "Pruned 5 recordings" in before.progress
    assert not (runs[0] / "killed/combined.log").exists()
    whole = [(run / "case0/combined.log").exists() for run in (*runs[:6], search, outside)]
    assert whole == [False, True, True, False, False, True, False, True]
    kept = {"deciding.log", "events.jsonl", "manifest.json", "verdict.json"}
    assert {file.name for file in old.iterdir()} == kept
    deciding = (old / "deciding.log").read_bytes()
    assert diagnose(deciding).root_cause.signature == before.failures[0]["signature"]
    assert deciding.count(b"\n") < 450
    after = report("--prune")
    assert (after.markdown, after.cases) == (before.markdown, before.cases)
    assert "Pruned 0 recordings" in after.progress
    assert "pruned" in report(runs[3]).page.read_text()
