import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.analysis.reports.attempt import Attempt
from harness.core.kinds import Kind
from harness.core.recording.format import no_manifest
from harness.core.topology import Topology
from harness.core.verdict import machine_verdict
from harness.scenario.cases import load_cases
from harness.scenario.schema import Scenario
from harness.search.runner import TrialRunner
from harness.search.shrink import shrinking
from harness.search.trial import Bug, Trial, TrialResult

PADDING = {f"needless-{letter}": 1 for letter in "abcde"}
PADDED = {
    "parallel": {"dp": 2, "ep": True},
    "args": PADDING,
    "load": {"requests": 50, "prompt_tokens": 1000, "output_tokens": 64},
}


@pytest.fixture
def shrunk(bench, on_double, monkeypatch):
    """A function of the scenario says whether the bug shows, and nothing is started."""
    model = SimpleNamespace(revision=None, has_experts=True)
    target = SimpleNamespace(spec="1.0", packages={}, image_id=None, patches=[])
    monkeypatch.setattr(
        TrialRunner, "prepare", lambda *_: SimpleNamespace(model=model, target=target)
    )

    def run(shows, *options, **keys):
        tried = []

        def prepare(_, name, step):
            def try_(_bug_filter):
                tried.append(scenario := Scenario.model_validate(step.keys))
                result = shows(scenario)
                result = TrialResult({True: "reproduced", False: "clean"}.get(result, result))
                bug = Bug("boom", signature="s") if result is TrialResult.REPRODUCED else None
                reason = "fails in another way" if result is TrialResult.UNTESTABLE else ""
                return Trial(name, result, reason, bug=bug, recording="r")

            return lambda: try_

        monkeypatch.setattr(shrinking.Shrinking, "_prepare", prepare)
        found = on_double("shrink", bench.scenario(**keys), *options)
        found.tried = tried
        if getattr(found, "file", None):
            found.smallest = load_cases(Path(found.file))[0].scenario
            found.changes = [need["change"] for need in found.needs]
        return found

    return run


def test_a_padded_case_shrinks_in_few_runs_and_says_what_it_needs(shrunk):
    found = shrunk(lambda s: s.parallel.dp > 1 and s.model.name == "tiny-moe", **PADDED)
    assert (found.code, found.outcome) == (0, "smallest")
    assert (found.smallest.parallel.topology, found.smallest.args) == (Topology(dp=2), {})
    assert (found.smallest.load[0].requests, found.smallest.load[0].prompt_tokens) == (1, (1, 1))
    assert found.changes == ["with DP 1", "with a dense model"]
    assert "without EP" in found.needless
    assert found.runs == len(found.tried) <= 15


def test_a_bug_of_ep_is_told_from_one_of_dp(shrunk):
    found = shrunk(lambda s: bool(s.parallel.ep), **PADDED)
    assert "without EP" in found.changes
    assert "with EP over TP 2 in place of DP" in found.needless
    found = shrunk(lambda s: s.parallel.ep and s.parallel.dp > 1, "--fresh", **PADDED)
    assert {"without EP", "with EP over TP 2 in place of DP"} <= {*found.changes}


def test_what_the_bug_needs_is_kept_exactly(shrunk):
    def shows(s):
        loads = [x for x in s.load if x.requests >= 17 and x.prompt_tokens[1] >= 200]
        return bool(loads) and s.parallel.tp >= 2 and {"needless-b", "needless-e"} <= s.args.keys()

    keys = PADDED | {"parallel": {"dp": 2, "tp": 4}, "load": [{"requests": 3}, PADDED["load"]]}
    found = shrunk(shows, **keys)
    (load,) = found.smallest.load
    assert (load.requests, load.prompt_tokens, load.output_tokens) == (17, (256, 256), (1, 1))
    assert (found.smallest.parallel.topology, found.smallest.env) == (Topology(tp=2), {})
    assert [*found.smallest.args] == ["needless-b", "needless-e"]
    assert {"with 16 requests", "without --needless-b", "with TP 1"} <= {*found.changes}


def test_a_real_model_loses_its_weights_and_layers(shrunk):
    def shows(s):
        return s.model.name == "org/big" and (s.model.layers or 99) >= 3

    model = shrunk(shows, model="org/big").smallest.model
    assert (model.name, model.weights, model.layers) == ("org/big", "dummy", 4)


def test_graphs_give_way_to_eager_mode(shrunk, monkeypatch):
    monkeypatch.setattr(shrinking, "choose_device", lambda _: "cuda")
    assert shrunk(lambda s: True, mode="graph").smallest.mode == "eager"
    found = shrunk(lambda s: s.mode == "graph", "--fresh", mode="graph")
    assert (found.smallest.mode, found.changes) == ("graph", ["in eager mode"])


def test_another_failure_is_not_the_bug(shrunk):
    found = shrunk(lambda s: s.parallel.dp > 1 or "untestable")
    assert found.smallest.parallel.dp == 2
    assert (found.needs[0]["result"], found.needs[0]["reason"]) == (
        "untestable",
        "fails in another way",
    )


@pytest.mark.slow
def test_a_flaky_bug_is_mostly_shrunk_to_the_end(shrunk):
    exact = 0
    for seed in range(10):
        chance = random.Random(seed)

        def shows(s, chance=chance):
            return s.parallel.dp > 1 and "needless-c" in s.args and chance.random() < 0.5

        found = shrunk(shows, "--fresh", "--max-runs", 300, **PADDED)
        assert found.smallest.parallel.dp == 2
        assert "needless-c" in found.smallest.args
        exact += found.changes == ["with DP 1", "without --needless-c"]
    assert exact >= 8


def test_it_resumes_without_repeating_a_run(shrunk):
    def shows(s):
        return s.parallel.dp > 1

    first = shrunk(shows, "--max-runs", 4, **PADDED)
    assert (first.code, first.outcome, len(first.tried)) == (1, "out-of-budget", 4)
    assert shows(first.smallest)
    rest, whole = shrunk(shows, **PADDED), shrunk(shows, "--fresh", **PADDED)
    assert (first.tried + rest.tried, rest.scenario) == (whole.tried, whole.scenario)


def test_no_bug_and_a_broken_machine_are_no_success(shrunk):
    found = shrunk(lambda s: False)
    assert (found.code, found.outcome, found.scenario, found.runs) == (
        1,
        "not-reproduced",
        None,
        11,
    )
    found = shrunk(lambda s: s.parallel.dp > 1 or "error", "--fresh")
    assert (found.code, found.outcome) == (3, "error")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-runs", 0], "--max-runs must be"),
        (["--max-time", "soon"], "--max-time:"),
        (["--out", "scenarios/case.yaml"], "exists already"),
    ],
)
def test_bad_options(shrunk, options, cause):
    found = shrunk(lambda s: True, *options)
    assert (found.code, cause in found.progress, found.tried) == (2, True, [])


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
def test_a_recording_of_the_double_is_shrunk_and_its_result_fails_alike(bench, ask, on_double):
    failed = bench.run("exception:1:load", parallel={"dp": 3}, args={"max-num-seqs": 9})
    found = ask("shrink", failed.folder, "--out", "small.yaml")
    small = load_cases(bench.folder / "small.yaml")[0].scenario
    assert (small.parallel.dp, small.args, [*small.env]) == (2, {}, ["DOUBLE_FAULTS"])
    assert small.load[0].prompt_tokens == (16, 16)
    (again,) = on_double("run", "small.yaml").attempts
    assert again["verdict"]["root_cause"]["signature"] == found.signature
    assert found.signature == failed.verdict.root_cause.signature


def test_unproven_runs_do_not_rule_the_bug_out_even_after_resuming(bench, on_double, monkeypatch):
    def run(_runner, case):
        verdict = machine_verdict("the topology is unproven", Kind.UNPROVEN)
        return Attempt(case.id, no_manifest(), verdict)

    monkeypatch.setattr(TrialRunner, "run", run)
    for _ in range(2):
        found = on_double("shrink", bench.scenario())
        assert (found.code, found.outcome, found.runs) == (3, "error", 3)
    assert "Resuming after 3 runs" in found.progress
