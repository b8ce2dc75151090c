"""A patched run never stands for one without that patch."""

import pytest

from fixtures.nights import BOOM, Try
from harness.run.placement import backend_for
from harness.run.preparer import Preparer
from harness.run.session import Session
from harness.scenario.cases import load_cases

pytest_plugins = ["fixtures.reporting"]

PATCHED = {"patches": [{"source": "/work/fix.patch", "digest": "abc"}]}


def write_patch(bench, text):
    file = bench.folder / "my.patch"
    file.write_text(f"--- /dev/null\n+++ b/vllm/new.py\n@@ -0,0 +1 @@\n+{text}\n")
    return file


def test_a_patched_pass_neither_fixes_nor_vouches(nights, report):
    nights.add("0.20.0", Try(error=BOOM))
    nights.add("0.20.0", Try(target=PATCHED))
    assert report().states == {"moe": "passed"}
    nights.add("0.20.0", Try(error=BOOM))
    assert report().states == {"moe": "still-failing"}
    nights.add("0.20.0", Try(error=BOOM, target=PATCHED))
    assert "--patch /work/fix.patch" in report().markdown


def test_a_patched_pass_does_not_make_up_for_an_error(nights, report):
    nights.add("0.20.0", Try(machine="the disk is full"), night="n")
    nights.add("0.20.0", Try(target=PATCHED), hours=1, night="n")
    assert "not-run" in [case["state"] for case in report().cases]


def test_a_reference_and_a_base_in_the_same_run_have_no_patch(bench):
    (case,) = load_cases(bench.scenario())
    plain, patched = bench.settings(), bench.settings(patch=write_patch(bench, "x = 1"))
    results = Session(plain).results
    results.shared = bench.folder
    one, other = (Preparer(s, "cpu", results, backend_for(s, "cpu")) for s in (patched, plain))
    asked = ((one, None), (one, plain.vllm), (other, None))
    assert [len(p.target_for(case, vllm)[0].patches) for p, vllm in asked] == [1, 0, 0]


@pytest.mark.slow
def test_a_search_begins_anew_when_its_patch_changes(bench, site, bisect):
    versions = f"0.1.0,python:{bench.double}"
    for text in ("x = 1", "x = 2", "x = 1"):
        options = ("--versions", versions, "--max-runs", 1, "--patch", write_patch(bench, text))
        bisect("--run", "python -c 'from vllm.new import x; exit(x)'", *options)
    assert len(list(bench.folder.glob("results/bisect/*/journal.jsonl"))) == 2
