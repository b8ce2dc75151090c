"""How a bisection saves GPU time: kept servers, idle GPUs and runs that were made elsewhere."""

import itertools
import json
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from fixtures.bundles import make_environment
from harness.backends.host.lease_folder import lease_folder
from harness.backends.host.leases import Claim, Lease
from harness.scenario.cases import load_cases
from harness.search.bisect.bisection import Bisection
from harness.search.bisect.candidates import BisectOptions
from harness.search.bisect.stage import BuildTrials
from harness.search.subjects import BugFilter, CaseSubject
from harness.search.trial import Bug, OtherFailure, Trial, TrialResult
from tests.support import REPOSITORY, wait_until

NAMES = [f"0.{minor}.0" for minor in range(20, 28)]


@pytest.fixture
def search(bench, monkeypatch):
    """Bisects a case, with `launch(name, loads)` in place of each launch."""

    def run(launch, known=(), device="cpu", with_filter=False, **options):
        def prepare(_subject, name, _settings, loads):
            return partial(launch, name, loads) if with_filter else lambda _: launch(name, loads)

        monkeypatch.setattr(CaseSubject, "prepare", prepare)
        subject = CaseSubject(*load_cases(bench.scenario(**options.pop("keys", {}))))
        options = BisectOptions(versions=tuple(NAMES), no_install=True, **options)
        settings = bench.settings(device=device, vllm=None)
        return Bisection(options, subject, BugFilter(), settings).run(False, known)

    return run


def flaky(check="load"):
    """From 0.24.0 on, every third run shows the bug."""
    runs = iter(range(10**6))

    def launch(name, loads):
        load, is_hit = 0, False
        while load < loads and not is_hit:
            load, is_hit = load + 1, name >= "0.24.0" and next(runs) % 3 == 0
        trial = Trial(name, TrialResult.CLEAN, seconds=120 + 15 * load, loads=load, load_seconds=15)
        bug = Bug("boom", signature="boom", check=check)
        return replace(trial, result=TrialResult.REPRODUCED, bug=bug) if is_hit else trial

    return launch


def steady(name, _loads=1):
    if name < "0.24.0":
        return Trial(name, TrialResult.CLEAN)
    return Trial(name, TrialResult.REPRODUCED, bug=Bug("boom", signature="boom"))


def test_runs_count_loads_and_a_resumed_search_repeats_none(search):
    def launch(name, loads):
        made.append(decide(name, loads))
        return made[-1]

    made, decide = [], flaky()
    first = search(launch, max_runs=10).as_json()
    assert (first["outcome"], first["runs"]) == ("out-of-budget", 10)
    found = search(launch).as_json()
    assert found["first_bad"] == "0.24.0"
    assert found["runs"] == sum(row["reproduced"] + row["clean"] for row in found["evidence"])
    assert len(made) == found["launches"] < found["runs"] == sum(trial.loads for trial in made)


@pytest.mark.parametrize(
    ("check", "options"), [("startup", {}), ("shutdown", {}), ("load", {"keeps_servers": False})]
)
def test_no_server_is_kept_for_a_bug_of_its_start_or_stop_or_on_request(search, check, options):
    found = search(flaky(check), confidence=0.9, **options).as_json()
    assert (found["first_bad"], found["launches"]) == ("0.24.0", found["runs"])


@pytest.mark.parametrize("check", ["load", "shutdown"])
def test_a_failure_of_used_servers_alone_soon_gives_way_to_the_bug(search, check):
    """The bad end passes at first, so its next server is kept, and that has a leak."""

    def launch(name, loads, bug_filter):
        trial = Trial(name, TrialResult.CLEAN, seconds=150, loads=min(loads, 3), load_seconds=15)
        if name >= "0.24.0" and next(has_the_bug):
            bug, trial = Bug("boom", signature="boom", check="load"), replace(trial, loads=1)
        elif name >= "0.24.0" and loads >= 3:
            bug = Bug("leak", signature="leak", check=check)
        else:
            return trial
        if bug_filter.bug not in (None, bug):
            return replace(trial, result=TrialResult.UNTESTABLE, may_differ=True)
        return replace(trial, result=TrialResult.REPRODUCED, bug=bug)

    has_the_bug = itertools.chain([False], itertools.cycle([False, True]))
    found = search(launch, with_filter=True, confidence=0.9)
    assert (found.culprit, found.bug.summary) == ("0.24.0", "boom")
    assert found.as_json()["launches"] < 45


@pytest.mark.slow
def test_a_failure_from_before_the_bug_was_known_counts_once_it_is(search, simulate_gpus):
    def launch(name, _loads):
        if name == "0.27.0" and not Path("passed").exists():
            Path("passed").touch()
            return Trial(name, TrialResult.CLEAN)
        if name == "0.25.0":
            others = [OtherFailure("boom", "boom")]
            return Trial(
                name, TrialResult.UNTESTABLE, "fails: boom", may_differ=True, others=others
            )
        return steady(name)

    simulate_gpus(8)
    for _ in range(2):  # and from the journal
        assert search(launch, device="cuda", max_runs=8).counts("0.25.0") == (1, 1)


def test_borrowed_runs_are_evidence_once_and_cost_nothing(search):
    known = [replace(steady(name), recording=f"{name}/{n}") for name in NAMES[3:] for n in (1, 2)]
    first, again = (search(steady, known).as_json() for _ in range(2))
    assert (first["first_bad"], first["evidence"]) == ("0.24.0", again["evidence"])
    assert first["runs"] == 2


def test_no_answer_rests_on_borrowed_failures_alone(search):
    known = [replace(steady(name), recording=f"{name}/{n}") for name in NAMES for n in (1, 2)]
    found = search(lambda name, _: Trial(name, TrialResult.CLEAN), known, min_rate=0.5)
    assert found.outcome == "not-reproduced"


@pytest.mark.parametrize(
    ("options", "leased", "room"),
    [
        ({}, 0, 4),
        ({}, 3, 2),
        ({}, 8, 1),
        ({"jobs": 3}, 0, 3),
        ({"max_runs": 2}, 0, 2),
        ({"keys": {"load": {"limits": {"ttft": 1}}}}, 0, 1),
    ],
)
def test_only_idle_gpus_are_used_and_none_beside_a_measurement(
    search, simulate_gpus, monkeypatch, options, leased, room
):
    def stop(trials, *_):
        raise StopIteration(trials.room())

    uuids = [simulate_gpus(8).nvmlDeviceGetUUID(index) for index in range(8)]
    monkeypatch.setattr(BuildTrials, "run_trial", stop)
    monkeypatch.setattr(BuildTrials, "run_trials", stop)
    claim = Claim(who="another", choices=uuids, count=leased)
    with Lease(lease_folder(), claim, dict, 0), pytest.raises(StopIteration) as stopped:
        search(steady, device="cuda", **options)
    assert stopped.value.value == room


@pytest.mark.slow
def test_a_candidate_whose_process_dies_is_an_error_and_the_others_count(search, simulate_gpus):
    def launch(name, _loads):
        if name == "0.23.0" and not Path("died").exists():
            Path("died").touch()
            signal.raise_signal(signal.SIGKILL)
        return steady(name)

    simulate_gpus(8)
    found = search(launch, device="cuda")
    assert found.culprit == "0.24.0"
    errors = [trial for trial in found.journal.trials if trial.result == "error"]
    assert [(t.candidate, "SIGKILL" in t.reason) for t in errors] == [("0.23.0", True)]


@pytest.fixture
def doubles(bench):
    versions = ["0.20.0", "0.21.0", "0.22.0", "0.23.0"]
    return [f"python:{make_environment(bench.folder / v, v)}" for v in versions]


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
def test_candidates_run_side_by_side_on_gpus_of_their_own(ask, bench, doubles, simulate_gpus):
    simulate_gpus(8)
    # The last good one fails too, in another way and before the bad end has said what the bug is.
    faults = "exception:1:load@0.22.0,0.23.0 slow-start@0.23.0 segfault:0:shutdown@0.21.0"
    bench.scenario(faults)
    found = ask("bisect", "case", "--versions", ",".join(doubles), "--device", "cuda")
    assert (found.first_bad, found.last_good) == (doubles[2], doubles[1])
    assert "NotImplementedError" in found.error["summary"]
    assert [row["untestable"] for row in found.evidence] == [None] * len(found.evidence)
    assert "counts as good, but fails in another way" in found.markdown
    manifests = list(Path(found.journal).parent.glob("*/*/manifest.json"))
    used = {tuple(gpu["index"] for gpu in json.loads(m.read_text())["gpus"]) for m in manifests}
    assert len(manifests) == found.launches
    assert len(used) > 1
    assert bench.processes() == []


@pytest.mark.slow
def test_a_signal_stops_every_candidate(bench, doubles, monkeypatch):
    bench.scenario("hang:0:load", timeouts={"stall": 20})
    script = "import fixtures.eight_gpus, sys; from harness.cli.main import main; sys.exit(main())"
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    words = ["bisect", "case", "--versions", ",".join(doubles), "--device", "cuda", "--jobs", "2"]
    with subprocess.Popen([sys.executable, "-c", script, *words]) as process:
        events = "results/bisect/*/*/*/events.jsonl"
        try:
            wait_until(lambda: sum('"ready"' in f.read_text() for f in Path().glob(events)) == 2)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert bench.processes() == []
