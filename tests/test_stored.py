"""What release 0.1.0 stored still opens, and the searches that it began go on."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from fixtures.bundles import make_environment
from fixtures.stored import SEARCHES, VERSIONS, WRITTEN_IN, unpack
from harness.run.session import Session
from harness.search.command import CommandSubject
from harness.search.shrink import shrinking
from harness.search.subjects import CaseSubject
from harness.search.trial import Bug, Trial, TrialResult


@pytest.fixture
def results(bench):
    return unpack(bench.folder) / "results"


@pytest.fixture
def resume(results, ask):
    """Gives a search's command again, and checks that it goes on in the stored journal."""
    for version in VERSIONS:
        make_environment(Path("envs", version), version)

    def run(name, stored):
        (file,) = results.glob(f"{stored}-*/journal.jsonl")
        journals, before = {*results.glob("*/*/journal.jsonl")}, file.read_text()
        found = ask(*SEARCHES[name], "--device", "cpu", "--results", results)
        assert "Resuming after 3 runs" in found.progress
        assert {*results.glob("*/*/journal.jsonl")} == journals
        assert file.read_text().startswith(before)
        found.stored = [json.loads(line)["candidate"] for line in before.splitlines()[1:]]
        return found

    return run


def trial(name, has_bug):
    return (
        Trial(name, TrialResult.REPRODUCED, bug=Bug("boom"))
        if has_bug
        else Trial(name, TrialResult.CLEAN)
    )


def bisect_with(monkeypatch, subject, is_bad):
    """Lets a function decide each trial, and gives the list of the candidates that were tried."""
    tried = []

    def prepare(_, name, _settings, _loads):
        def run(_wanted):
            tried.append(name)
            return trial(name, is_bad(name))

        return run

    monkeypatch.setattr(subject, "prepare", prepare)
    return tried


def test_every_recording_is_judged_as_it_was(results, ask):
    def essence(verdict):
        cause = verdict["root_cause"] or {}
        return verdict["outcome"], [cause.get(k) for k in ("kind", "rank", "phase", "signature")]

    files = [*results.glob("2*/*/verdict.json")]
    assert len(files) == 16
    for file in files:
        again = vars(ask("diagnose", file.parent))
        assert essence(again) == essence(json.loads(file.read_text())), file


def test_its_nights_are_one_history(results, ask):
    assert {case["case"]: case["state"] for case in ask("report").cases} == {
        **dict.fromkeys(("exception", "hang", "leak"), "new-failure"),
        "segfault": "still-failing",
        "fixed": "fixed",
        "restart": "passed",
        "known": "known-failure",
        "skipped": "not-run",
    }


@pytest.mark.usefixtures("results", "_short_waits")
def test_its_bundle_replays(on_double):
    with zipfile.ZipFile("bundle.zip") as bundle:
        (name,) = (name for name in bundle.namelist() if name.endswith("verdict.json"))
        signature = json.loads(bundle.read(name))["root_cause"]["signature"]
    again = on_double("run", "bundle.zip", "--trust")
    assert (again.code, again.replay["shown"]) == (1, 1)
    assert again.attempts[0]["verdict"]["root_cause"]["signature"] == signature


@pytest.mark.parametrize("name", ["case", "command"])
def test_a_bisection_resumes(resume, ask, monkeypatch, results, name):
    if name == "case":
        stored, subject, first_bad = "bisect/exception", CaseSubject, "python:envs/0.31.0"
    else:
        stored, subject, first_bad = "bisect/test", CommandSubject, "d"
        monkeypatch.chdir("/")  # where it was begun, which is part of its journal's name
    tried = bisect_with(monkeypatch, subject, lambda candidate: candidate >= first_bad)
    found = resume(name, stored)
    assert (found.first_bad, found.runs) == (first_bad, 3 + len(tried))
    resumed = [*found.stored, *tried]
    tried.clear()
    ask(*SEARCHES[name], "--device", "cpu", "--results", results, "--fresh")
    assert resumed == tried


def test_a_shrink_resumes(resume, ask, monkeypatch):
    # The environment's path is part of the journal's name.
    spec = f"python:{WRITTEN_IN}/envs/0.32.0/bin/python"
    prepare, tried = Session.prepare, []

    def prepare_as_stored(session, case):
        prepared = prepare(session, case)
        return SimpleNamespace(model=prepared.model, target=replace(prepared.target, spec=spec))

    def prepare_trial(_, name, step):
        tried.append(name)
        has_bug = step.keys.get("parallel", {}).get("dp", 1) > 1
        return lambda: lambda _wanted: trial(name, has_bug)

    monkeypatch.setattr(Session, "prepare", prepare_as_stored)
    monkeypatch.setattr(shrinking.Shrinking, "_prepare", prepare_trial)
    found = resume("shrink", "shrink/exception")
    assert (found.outcome, found.runs) == ("smallest", 3 + len(tried))
    resumed = [*found.stored, *tried]
    tried.clear()
    ask(*SEARCHES["shrink"], "--device", "cpu", "--fresh")
    assert resumed == tried
