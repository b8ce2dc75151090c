import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from fixtures.shrinks import LOAD, START, Servers
from harness.analysis.reports.attempt import Attempt
from harness.core.kinds import Kind
from harness.core.recording.format import EventKind, no_manifest
from harness.core.recording.reader import Recording
from harness.core.topology import Topology
from harness.core.verdict import machine_verdict
from harness.scenario.cases import load_cases
from harness.scenario.schema import Scenario
from harness.search.runner import Budget, TrialRunner
from harness.search.shrink import shrinking
from harness.search.shrink.cases import StepCases
from harness.search.shrink.evidence import StepEvidence
from harness.search.shrink.steps import ShrinkStep
from harness.search.subjects import BugFilter
from harness.search.trial import Bug, Trial, TrialResult
from harness.search.trials import Trials

PADDING = {f"needless-{letter}": 1 for letter in "abcde"}
PADDED = {
    "parallel": {"dp": 2, "ep": True},
    "args": PADDING,
    "load": {"requests": 50, "prompt_tokens": 1000, "output_tokens": 64},
}


@pytest.fixture
def _nothing_to_fetch(monkeypatch):
    model = SimpleNamespace(revision=None, has_experts=True)
    target = SimpleNamespace(spec="1.0", version="1.0", packages={}, image_id=None, patches=[])
    monkeypatch.setattr(
        TrialRunner, "prepare", lambda *_: SimpleNamespace(model=model, target=target)
    )


@pytest.fixture
def shrunk(bench, on_double, monkeypatch, _nothing_to_fetch):
    """A function of the scenario says whether the bug shows, and nothing is started."""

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


def test_steps_that_the_bug_does_not_need_are_dropped(shrunk):
    during = ["reset_prefix_cache", {"pause": "keep"}, "reload_weights", "resume"]
    load = [{"before": ["pause", "resume"]}, {"pattern": "waves", "during": during}]
    found = shrunk(lambda s: "keep" in str(s.steps), model="org/big", load=load)
    (left,) = found.smallest.load
    assert ([*map(str, left.before)], left.during) == (["pause: keep", "resume"], [])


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


SMALL = {"parallel": {}, "load": {"requests": 20, "prompt_tokens": 4, "output_tokens": 1}}


@pytest.fixture
def kept(bench, on_double, monkeypatch, _nothing_to_fetch):
    """Shrinks on made-up servers, which can take further loads."""

    def run(servers, *options, **keys):
        monkeypatch.setattr(shrinking.Shrinking, "_prepare", servers.prepare)
        found = on_double("shrink", bench.scenario(**SMALL | keys), *options)
        found.smallest = load_cases(Path(found.file))[0].scenario
        (proof,) = servers.launches[int(found.recording)]
        assert proof.load == found.smallest.load
        return found

    return run


def has_seven(had):
    return had[-1].load[0].requests >= 7


def test_a_steady_bug_gets_the_same_answer_from_fewer_launches(kept):
    servers, fresh = Servers(has_seven), Servers(has_seven)
    found, before = kept(servers), kept(fresh, "--fresh", "--fresh-servers")
    assert (found.scenario, found.needs) == (before.scenario, before.needs)
    assert before.runs == before.launches == len(fresh.launches)
    assert (found.runs, found.launches) == (sum(map(len, servers.launches)), len(servers.launches))
    assert servers.seconds <= fresh.seconds - 2 * START
    for first, *further in servers.launches:
        assert all(one.model_copy(update={"load": first.load}) == first for one in further)


@pytest.mark.parametrize("check", ["startup", "shutdown"])
def test_no_server_is_kept_for_a_bug_of_its_start_or_stop(kept, check):
    found = kept(Servers(has_seven, check))
    assert found.runs == found.launches


def test_a_recordings_bug_takes_its_check_from_its_first_run():
    trials = Trials(BugFilter(bug=Bug("boom")), None, Budget(None, None), keeps_servers=True)
    shown = Trial("a", TrialResult.REPRODUCED, bug=Bug("boom", check="load"), load_seconds=0)
    assert (trials.costs_after([]), bool(trials.costs_after([shown]))) == (None, True)


def test_a_small_load_is_not_blamed_for_what_earlier_ones_left_behind(kept):
    servers = Servers(lambda had: sum(one.load[0].requests for one in had) >= 10)
    found = kept(servers)
    assert any(len(had) > 1 and had[-1].load[0].requests < 10 for had in servers.launches)
    assert (found.outcome, found.smallest.load[0].requests, found.misses) == ("smallest", 10, 0)
    assert "with 9 requests" in [need["change"] for need in found.needs]


def test_later_loads_that_never_show_the_bug_prove_nothing_and_are_given_up(kept):
    def shows(had):
        return len(had) == 1 and has_seven(had)

    servers, fresh = Servers(shows), Servers(shows)
    found, before = kept(servers), kept(fresh, "--fresh", "--fresh-servers")
    assert (found.scenario, found.needs) == (before.scenario, before.needs)
    assert fresh.seconds < servers.seconds <= fresh.seconds + 5 * LOAD


def one_in_three():
    chance = random.Random(0)
    return lambda had: has_seven(had) and chance.random() < 1 / 3


def test_a_flaky_bugs_needs_get_several_runs_on_one_server_and_resume_alike(kept):
    whole, parts = Servers(one_in_three()), Servers(one_in_three())
    found = kept(whole)
    assert (found.outcome, found.smallest.load[0].requests) == ("smallest", 7)
    assert found.runs > 2 * found.launches
    assert all((2 / 3) ** need["runs"] <= 0.05 for need in found.needs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shrinking, "USUAL_LAUNCHES", found.launches // 2)
        first = kept(parts, "--fresh")
    assert (first.outcome, first.launches) == ("out-of-budget", found.launches // 2)
    assert (kept(parts).needs, parts.launches) == (found.needs, whole.launches)


@pytest.mark.parametrize("most", [8, 10, 25])
def test_a_given_budget_counts_loads_and_the_result_so_far_has_its_proof(kept, most):
    found = kept(Servers(one_in_three() if most > 10 else has_seven), "--max-runs", most)
    assert (found.outcome, found.runs) == ("out-of-budget", most)


def test_a_long_soak_never_follows_another_load(kept):
    servers = Servers(
        lambda had: had[-1].load[0].duration >= 3000, load_seconds=lambda s: s.load[0].duration
    )
    found = kept(servers, load={"pattern": "soak", "duration": "4h", "prompt_tokens": 4})
    assert found.smallest.load[0].duration == 4096
    further = [one.load[0].duration for had in servers.launches for one in had[1:]]
    assert max(further, default=0) <= 5 * START


def test_a_bug_that_half_of_the_launches_show_needs_several_servers_for_each_need(kept):
    servers = Servers(lambda had: has_seven(had) and len(servers.launches) % 2 == 1)
    found = kept(servers)
    assert (found.outcome, found.smallest.load[0].requests) == ("smallest", 7)
    six = found.smallest.load[0].model_dump() | {"requests": 6}
    tried = sum(any(one.load[0].model_dump() == six for one in had) for had in servers.launches)
    assert 0.5**tried <= 0.05


@pytest.mark.parametrize(
    ("model", "load", "can"),
    [
        ("tiny-dense", {"requests": 1}, True),
        ("tiny-dense", {"prompt_tokens": 1000}, False),
        ("org/big", {"prompt_tokens": 1000}, True),
        ("org/big", {"mix": [{"image": True}]}, False),
        ("org/big", {"limits": {"ttft": 1}}, False),
        ("org/big", {"command": ["true"]}, False),
        ("org/big", {"sampling": {"api_key": "not-a-real-key"}}, False),
    ],
)
def test_which_loads_share_a_server(bench, model, load, can):
    cases = StepCases(*load_cases(bench.scenario()), "0.32.0", False)
    plain, other = (ShrinkStep("", {"model": {"name": model}, "load": [x]}) for x in ({}, load))
    assert (cases.can_follow(plain, other), cases.can_follow(other, plain)) == (can, can)


@pytest.mark.parametrize(
    ("result", "check", "runs"),
    [
        ("reproduced", "load", [1, 1]),
        ("untestable", None, [1, 0]),
        ("reproduced", "shutdown", [0, 0]),
    ],
)
def test_only_the_bug_in_its_own_load_is_blamed_on_a_later_step(result, check, runs):
    evidence, bug = StepEvidence(), check and Bug("boom", check=check)
    evidence.add(Trial("x", TrialResult.REPRODUCED, bug=Bug("boom"), loads=2))
    evidence.add(Trial("a", TrialResult(result), bug=bug, loads=2, followers=["b"]))
    assert [len(evidence.trials_of(name)) for name in "ab"] == runs
    assert (evidence.has_shown("a"), evidence.proof_of("b")) == (False, None)


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
def test_the_doubles_fifth_prefill_needs_five_requests_of_its_own(bench, on_double):
    """On a kept server, the prefills of earlier loads count too."""
    load = {"requests": 8, "prompt_tokens": 16, "output_tokens": 1}
    faults = "prefix-cache exception:0:prefill-5"
    found = on_double("shrink", bench.scenario(faults, parallel={}, model="tiny-dense", load=load))
    (smallest,) = load_cases(Path(found.file))[0].scenario.load
    assert (found.outcome, smallest.requests) == ("smallest", 5)
    assert not Recording(Path(found.recording)).all(EventKind.NEXT_LOAD)
    journal = Path(found.file).with_name("journal.jsonl").read_text().splitlines()
    trials = [*map(json.loads, journal[1:])]
    assert any(trial["result"] == "reproduced" and trial["loads"] > 1 for trial in trials)
    assert found.runs == sum(trial["loads"] for trial in trials) > found.launches == len(trials)
    assert bench.processes() == []


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
def test_the_doubles_batch_is_found_on_kept_servers(bench, on_double):
    load = {"pattern": "disconnect", "requests": 4, "prompt_tokens": 16, "output_tokens": 32}
    faults = "batches " + " ".join(f"exception:0:cancel-in-{size}" for size in (3, 4))
    found = on_double("shrink", bench.scenario(faults, parallel={}, model="tiny-dense", load=load))
    (smallest,) = load_cases(Path(found.file))[0].scenario.load
    assert (found.outcome, smallest.pattern, smallest.requests) == ("smallest", "disconnect", 3)
    assert found.launches < found.runs
