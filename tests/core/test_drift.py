"""Evidence of topology and mode is shown, contradicted or not shown, whatever vLLM's version."""

import sys
from functools import cache

import pytest

from fixtures.bundles import make_environment
from harness.core.compat.versions import NEWEST_CHECKED, is_checked
from harness.search.subjects import BugFilter, as_trial
from harness.search.trial import Bug
from tests.support import ALL_PASSED, COMMAND, cause, execute

pytestmark = pytest.mark.usefixtures("_short_waits")

NEWER = "99.1.dev7+g1234567"
EP = {"parallel": {"dp": 2, "ep": True}}
DEEPEP = {"args": {"all2all-backend": "deepep_low_latency"}, **EP}
RAY_DP = {"args": {"data-parallel-backend": "ray"}}
COMMAND_LOAD = {"parallel": {}, "load": {"pattern": "command", "command": [sys.executable, "-V"]}}


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    @cache
    def make(version):
        folder = make_environment(tmp_path_factory.mktemp("double") / "env", version)
        for name in ("deep_ep", "ray"):
            (record := next(folder.glob("lib/*/site-packages")) / f"{name}-1.dist-info").mkdir()
            (record / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        return f"python:{folder}"

    return make


@pytest.fixture
def run(bench, simulate_gpus, environment):
    simulate_gpus(2)
    return lambda version, faults="", **keys: bench.run(
        faults, {"device": "cuda", "vllm": environment(version)}, **keys
    )


@pytest.mark.parametrize(
    ("version", "is_old"),
    [
        *((version, True) for version in ("0.6.0", f"{NEWEST_CHECKED}+cu130", "0.35.1rc1.dev9")),
        *((version, False) for version in (NEWER, "0.1.dev1+gabcdef0", "main")),
    ],
)
def test_a_version_is_checked_unless_it_may_be_newer(version, is_old):
    assert is_checked(version) == is_old


@pytest.mark.parametrize(
    ("version", "keys"),
    [
        ("0.26.0", {}),
        ("0.33.0", {}),
        (NEWEST_CHECKED, {"mode": "full"}),
        (NEWER, DEEPEP),
        (NEWER, RAY_DP),
    ],
)
def test_a_healthy_server_passes_in_the_order_of_its_own_log(run, version, keys):
    assert run(version, **keys).verdict.checks == ALL_PASSED


@pytest.mark.slow
def test_the_configuration_proves_piecewise_mode_without_a_progress_bar(run):
    assert run(NEWER, "no-bar", mode="piecewise").verdict.checks == ALL_PASSED


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


NOT_SHOWN = [
    ("reword:capturing", {}, "`Graph capturing finished` line"),
    ("profiles-graphs no-graphs", {}, "`Graph capturing finished` line"),
    slow("profiles-graphs downgrades reword:setting", {"mode": "full"}, "graphs (FULL)`"),
    ("reword:Expert", EP, "Expert parallelism is enabled` line"),
    ("reword:generation_tokens", {}, "`vllm:generation_tokens_total` for any engine"),
    ("reword:all2all", DEEPEP, "`Using DeepEPLLAll2AllManager all2all manager` line"),
    slow("reword:DeepEPLL", DEEPEP, "`Using DeepEPLLAll2AllManager all2all manager` line"),
    slow("reword:Capturing", {"mode": "full"}, "progress bar `Capturing CUDA graphs (FULL)`"),
    slow("reword:Initializing", {}, "with config` line"),
    slow("reword:tensor_parallel", {}, "`tensor_parallel_size=` in"),
    slow("reword:Worker reword:world_size reword:Starting", {}, "line for 2 ranks"),
    slow("reword:engine=", {}, "`vllm:generation_tokens_total` for any engine"),
    slow("reword:ray-based", RAY_DP, "data parallel backend` line"),
    slow("", {"args": {"distributed-executor-backend": "ray"}}, "rank named `RayWorker"),
    slow("reword:generation_tokens", COMMAND_LOAD, "`vllm:generation_tokens_total` in /metrics"),
]


@pytest.mark.parametrize(("faults", "keys", "looked_for"), NOT_SHOWN)
def test_what_a_newer_vllm_does_not_show_is_unproven(run, faults, keys, looked_for):
    verdict = run(NEWER, faults, **keys).verdict
    assert (verdict.outcome, {cause.kind for cause in verdict.causes}) == ("error", {"unproven"})
    assert looked_for in verdict.root_cause.message
    assert sorted(verdict.checks.values()) == ["error", "passed", "passed", "passed"]


@pytest.mark.slow
@pytest.mark.parametrize(("faults", "keys", "looked_for"), NOT_SHOWN)
def test_a_checked_vllm_has_no_such_excuse(run, faults, keys, looked_for):
    assert run(NEWEST_CHECKED, faults, **keys).verdict.outcome == "failed"


@pytest.mark.parametrize(
    ("faults", "keys", "words"),
    [
        ("graphs-off", {}, "captured no CUDA graphs"),
        ("skips-graphs", {}, "captured no CUDA graphs"),
        ("all2all-falls-back", DEEPEP, "deepep_low_latency, but vLLM used AgRsAll2AllManager"),
        ("other-dp-backend", {}, "DP back end mp, but vLLM started its engines through Ray"),
        ("downgrades", {"mode": "full"}, "captured no full CUDA graphs"),
        ("idle-engine", {}, "DP engines [1] generated no tokens"),
        ("wrong-tp reword:capturing", {"parallel": {"tp": 2}}, "but vLLM ran with 1"),
    ],
)
@pytest.mark.slow
def test_what_a_newer_vllm_contradicts_fails(run, faults, keys, words):
    verdict = run(NEWER, faults, **keys).verdict
    assert (verdict.outcome, verdict.root_cause.kind) == ("failed", "wrong-topology")
    assert words in verdict.root_cause.message


@pytest.mark.slow
def test_graphs_that_may_be_of_memory_profiling_are_unproven(run):
    assert run(NEWER, "profiles-graphs no-graphs reword:Available reword:cache").verdict.is_unproven


@pytest.mark.slow
def test_graphs_from_memory_profiling_alone_fail(run):
    assert cause(run("0.33.0", "no-graphs")) == ("wrong-topology", None, "startup")


@pytest.mark.slow
def test_a_bug_that_shows_is_the_verdict_and_counts_in_a_search(run):
    attempt = run(NEWER, "reword:capturing reword:generation_tokens exception:1:load")
    verdict = attempt.verdict
    assert [cause.kind for cause in verdict.causes] == ["python-exception"]
    assert (verdict.outcome, verdict.checks["startup"]) == ("failed", "error")
    assert any("graph mode is unproven" in note for note in verdict.evidence_notes)
    assert as_trial("new", attempt, BugFilter(any_failure=True)).result == "reproduced"
    of_startup = BugFilter(bug=Bug("another", signature="1:0", check="startup"))
    assert as_trial("new", attempt, of_startup).result == "untestable"


@pytest.mark.slow
def test_an_unproven_case_is_not_said_to_fail_only_in_its_stop(run):
    verdict = run(NEWER, "reword:capturing exit-1:1:shutdown").verdict
    assert (verdict.outcome, verdict.shutdown_failures) == ("failed", [])


def test_a_known_failure_does_not_make_an_unproven_case_green(run):
    known = {"kind": "python-exception", "message": "NotImplementedError", "reason": "Known."}
    known["device"] = "cuda"
    attempt = run(NEWER, "reword:capturing exception:1:shutdown", known_failure=known)
    assert (attempt.verdict.is_unproven, attempt.verdict.expected) == (True, False)
    assert as_trial("new", attempt, BugFilter(text="NotImplementedError")).result == "reproduced"
    assert as_trial("new", attempt, BugFilter(text="unproven")).result == "untestable"


@pytest.mark.slow
def test_an_unproven_case_ends_the_command_with_3(bench, simulate_gpus, environment):
    bench.scenario("reword:Expert", **EP)
    done = execute(*bench.command("run", "case", "--vllm", environment(NEWER)))
    assert (done.returncode, "ERROR case: unproven" in done.stdout) == (3, True), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [[], ["--any-failure"]])
def test_a_bisection_does_not_blame_a_change_of_wording(bisect, bench, environment, wanted):
    targets = [environment(version) for version in ("0.35.0", "98.0", "98.1", "98.2", "98.3")]
    bench.scenario("reword:Expert@98.0,98.2,98.3 exception:1:load@98.2,98.3", **EP)
    found = bisect("case", "--versions", ",".join(targets), "--confidence", "0.7", *wanted)
    assert (found.outcome, found.first_bad) == ("found", targets[3])
    bench.scenario("reword:Expert@98.0,98.1,98.2,98.3", **EP)
    found = bisect("case", "--versions", ",".join(targets), "--confidence", "0.7", *wanted)
    assert (found.first_bad, "unproven" in found.evidence[-1]["untestable"]) == (None, True)


@pytest.mark.parametrize("parallel", [{"dp": 2}, {"tp": 2, "ep": True}])
@pytest.mark.slow
def test_a_back_end_that_carries_no_tokens_is_listed_as_unchecked(run, parallel):
    stand_ins = run(NEWEST_CHECKED, **DEEPEP | {"parallel": parallel}).verdict.stand_ins
    assert any(note.startswith("all-to-all: deepep_low_latency is not") for note in stand_ins)


@pytest.mark.slow
def test_a_back_end_without_graphs_runs_in_eager_mode_and_says_so(run):
    keys = {"args": {"all2all-backend": "deepep_high_throughput"}, **EP}
    attempt = run(NEWEST_CHECKED, **keys)
    assert (attempt.verdict.checks, attempt.manifest["mode"]) == (ALL_PASSED, "eager")
    assert "no CUDA graphs with deepep_high_throughput" in attempt.manifest["overrides"][0]
    asked = run(NEWEST_CHECKED, mode="graph", **keys).verdict
    assert (asked.outcome, "use `mode: eager`" in asked.reason) == ("skipped", True)


@pytest.mark.slow
def test_neither_a_night_nor_shrinking_takes_unproven_for_the_machine_or_for_health(
    bench, ask, environment
):
    bench.scenario("reword:Expert", **EP)
    target = ("--vllm", environment(NEWER), "--device", "cpu")
    assert ask("run", "case", *target).code == 3
    report = execute(COMMAND, "report", "results", "--out", "out").stdout
    assert ("1 case stayed unproven" in report, "machine" in report) == (True, False), report
    assert ask("shrink", "case", *target).code == 3
