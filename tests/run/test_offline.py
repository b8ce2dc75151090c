"""The offline entry point, and users' own scripts."""

from collections import Counter

import pytest

from tests.support import ALL_PASSED, cause, events, failed_checks

pytestmark = pytest.mark.usefixtures("_short_waits")

SCRIPT = """
import sys, time
import vllm
llm = vllm.LLM(sys.argv[1], tensor_parallel_size=int(sys.argv[2]))
time.sleep(0.3)  # or the double fails before the harness has read that it is up
llm.generate(["a"], [vllm.SamplingParams(max_tokens=2)])
"""
FORGIVING = (
    SCRIPT.replace("llm.generate", "try: llm.generate") + "except Exception: time.sleep(0.3)"
)


def requests_by_engine(attempt):
    return Counter((r["stage"], r["engine"]) for r in events(attempt.folder, "request"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "parallel", "logs"),
    [
        ("tiny-moe", {"tp": 2}, {"driver0", "engine0"}),
        ("tiny-moe", {"dp": 2}, {"driver0", "driver1", "engine0", "engine1"}),
        ("tiny-dense", {"dp": 2}, {"driver0", "driver1", "engine0", "engine1"}),
    ],
)
def test_a_healthy_run_passes(bench, model, parallel, logs):
    load = [{"requests": 4}, {"pattern": "waves", "requests": 2, "waves": 2, "idle": 0.1}]
    attempt = bench.run(
        "reports-death", entrypoint="offline", model=model, parallel=parallel, load=load
    )
    assert attempt.verdict.checks == ALL_PASSED
    assert [(f.pattern, f.requests) for f in attempt.verdict.load] == [("burst", 4), ("waves", 4)]
    assert set(requests_by_engine(attempt).values()) == {8 // parallel.get("dp", 1)}
    assert {file.stem for file in attempt.folder.glob("ranks/*")} == {*logs, "rank0", "rank1"}
    assert "may take 22 s" in (attempt.folder / "ranks/driver0.log").read_text()
    is_separate = any("separate engines" in note for note in attempt.manifest["overrides"])
    assert is_separate == (model == "tiny-dense")


@pytest.mark.slow
@pytest.mark.parametrize("placeholder", [True, False])
def test_a_rank_without_prompts(bench, placeholder):
    keys = {"load": {"pattern": "one_rank"}, "placeholder_prompt": placeholder}
    attempt = bench.run(entrypoint="offline", **keys)
    assert attempt.verdict.checks == ALL_PASSED
    assert requests_by_engine(attempt) == Counter({("load", 0): 8, ("placeholder", 1): placeholder})


@pytest.mark.slow
def test_a_threads_error_fails_it_although_all_exit_0(bench):
    attempt = bench.run("traceback:1:load", entrypoint="offline")
    assert cause(attempt) == ("python-exception", 1, "serving")
    assert {exit["code"] for exit in events(attempt.folder, "exit")} == {0}


@pytest.mark.parametrize(
    ("fault", "expected", "check"),
    [
        ("exception:1:startup", ("python-exception", 1, "startup"), "startup"),
        ("sigkill:1:load", ("process-died", 1, "serving"), "load"),
        ("hang:1:load", ("hang", 1, "serving"), "load"),
        ("short-output", ("request-failed", None, "serving"), "load"),
        ("stubborn:1", ("forced-kill", 1, "shutdown"), "shutdown"),
        ("survivor:1", ("resource-leak", 1, "shutdown"), "shutdown"),
    ],
)
@pytest.mark.slow
def test_a_fault_is_caught(bench, fault, expected, check):
    attempt = bench.run(fault, entrypoint="offline", timeouts={"stall": 1.5, "shutdown": 2})
    assert (cause(attempt), check in failed_checks(attempt)) == (expected, True)


@pytest.mark.slow
def test_a_long_generate_is_no_stall(bench):
    attempt = bench.run("slow-stream", entrypoint="offline", timeouts={"stall": 1})
    assert attempt.verdict.checks == ALL_PASSED


def test_in_a_container(bench, docker_client):
    attempt = bench.run(entrypoint="offline", options={"runtime": "docker"})
    assert attempt.verdict.checks == ALL_PASSED


class TestScripts:
    @pytest.fixture
    def run(self, bench):
        def run(source, faults="", tp="{tp}", **keys):
            (bench.folder / "scenarios").mkdir()
            (bench.folder / "scenarios/my repro.py").write_text(source)
            script = ["my repro.py", "{model}", tp]
            return bench.run(faults, script=script, load=None, **{"parallel": {"tp": 2}} | keys)

        return run

    def test_a_healthy_one_passes(self, run):
        attempt = run(SCRIPT + "open('case.yaml')", "reports-death stubborn:1")
        assert (attempt.verdict.outcome, attempt.verdict.checks) == ("passed", ALL_PASSED)
        assert (attempt.folder / "ranks/rank1.log").exists()

    def test_in_a_container(self, run, docker_client):
        attempt = run(SCRIPT + "open('case.yaml')", options={"runtime": "docker"})
        assert attempt.verdict.checks == ALL_PASSED

    @pytest.mark.parametrize(
        ("source", "faults", "kind", "rank", "check"),
        [
            (SCRIPT, "traceback:1:load", "python-exception", 1, "load"),
            (
                SCRIPT,
                "quiet-illegal-access:1:load",
                "illegal-memory-access",
                1,
                "illegal_memory_access",
            ),
            (SCRIPT, "sigkill:1:load", "process-died", 1, "load"),
            (FORGIVING, "sigkill:1:load", "process-died", 1, "load"),
            (FORGIVING, "exit-0:1:load", "peer-lost", 1, "load"),
            (SCRIPT, "survivor:1", "resource-leak", 1, "shutdown"),
            (SCRIPT + "sys.exit(3)", "", "process-died", None, "load"),
            (SCRIPT + "time.sleep(60)", "", "hang", None, "load"),
            ("print('no vLLM at all')", "", "wrong-topology", None, "startup"),
        ],
        ids=range(9),
    )
    @pytest.mark.slow
    def test_a_fault_is_caught(self, run, source, faults, kind, rank, check):
        attempt = run(source, faults, timeouts={"stall": 1.5, "shutdown": 1})
        assert (cause(attempt)[:2], check in failed_checks(attempt)) == ((kind, rank), True)

    @pytest.mark.parametrize(
        ("tp", "parallel"), [("1", {"tp": 2}), ("1", {"dp": 2}), ("2", {"tp": 2, "ep": True})]
    )
    def test_another_topology_than_the_scenarios_fails(self, run, tp, parallel):
        assert cause(run(SCRIPT, tp=tp, parallel=parallel))[0] == "wrong-topology"

    def test_its_last_words_are_shown(self, run):
        failure = run(SCRIPT + "sys.exit('wrong answer')").verdict.root_cause
        assert (failure.message, failure.excerpt[0][1]) == (
            "the script exited with code 1",
            "wrong answer",
        )
