"""The package's exports, and the fixture that gives a user's test a server."""

import inspect
import json
import logging
import signal
import subprocess
import sys
import urllib.request
from logging.handlers import BufferingHandler

import pytest
from junitparser import JUnitXml

import harness
from tests.support import ALL_PASSED, REPOSITORY, events, execute, wait_until


def ask(server):
    body = json.dumps({"model": server.model, "prompt": [1] * 16, "max_tokens": 3}).encode()
    with urllib.request.urlopen(f"{server.url}/v1/completions", body) as answer:
        return json.load(answer)["usage"]["completion_tokens"]


@pytest.fixture
def options(bench):
    yield {"vllm": f"python:{bench.double}", "device": "cpu"}
    assert bench.processes() == []


def test_the_exports_are_there_and_nothing_else_is():
    assert all(callable(getattr(harness, name)) for name in harness.__all__)
    with pytest.raises(AttributeError):
        harness.Session  # noqa: B018


def test_a_log_is_diagnosed():
    result = harness.diagnose(REPOSITORY / "fixtures/recordings/cpu-0.32.0-tp2-kill1.log")
    assert (result.outcome, result.root_cause.rank, result.root_cause.line) == ("failed", 1, 109)
    assert result.report.startswith("FAILED: peer-lost")
    assert result.verdict["silent_ranks"] == [1]
    assert not result


@pytest.mark.parametrize(
    ("call", "keys", "words"),
    [
        (lambda: harness.run_scenario("cas"), {}, "did you mean 'case'"),
        (lambda: harness.run_scenario("case", devise="cpu"), {}, "did you mean 'device'"),
        (lambda: harness.run_scenario("case", runtime="doker"), {}, "did you mean 'docker'"),
        (lambda: harness.run_scenario("case", vllm=0.30), {}, "vllm takes text, not 0.3"),
        (lambda: harness.run_scenario("case", strict="no"), {}, "strict takes True or False"),
        (lambda: harness.run_scenario("case", results=1), {}, "results takes a path"),
        (lambda: harness.serve("case"), {"mode": ["eager", "graph"]}, "name one case"),
        (lambda: harness.serve("case").__enter__(), {"entrypoint": "offline"}, "never has a"),
        (lambda: harness.diagnose("none.log"), {}, "cannot read none.log"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(bench, call, keys, words):
    bench.scenario(**keys)
    with pytest.raises(harness.UsageError, match=words):
        call()


@pytest.mark.slow
def test_a_served_case_answers_and_is_judged_afterwards(bench, options):
    bench.scenario()
    with harness.serve("case", **options) as server:
        assert (ask(server), server.result) == (3, None)
    assert (server.result.checks, bool(server.result)) == (ALL_PASSED, True)
    assert server.recording.is_relative_to(bench.folder / "results/served")
    assert (
        events(server.recording, "guest")[0]["time"]
        < events(server.recording, "load-done")[0]["time"]
    )


@pytest.mark.slow
class TestServers:
    def test_each_case_of_a_run_gives_a_result(self, bench, options):
        bench.scenario("segfault:1:load", mode=["eager", "graph"])
        failed, skipped = results = harness.run_scenario("case", **options)
        assert not results
        assert (failed.case, failed.root_cause.kind) == ("case[eager]", "native-crash")
        assert (skipped.outcome, skipped.passed) == ("skipped", False)
        assert harness.diagnose(failed.recording).root_cause == failed.root_cause

    @pytest.mark.parametrize(("mode", "truth"), [(["eager", "graph"], True), ("graph", False)])
    def test_a_run_is_true_if_the_command_would_succeed(self, bench, options, mode, truth):
        bench.scenario(mode=mode)
        assert bool(harness.run_scenario("case", **options)) is truth

    def test_a_mistake_that_only_the_run_finds_is_raised(self, bench):
        bench.scenario()
        with pytest.raises(harness.UsageError, match="runs only on the CPU"):
            harness.run_scenario("case", vllm="community-cpu:0.19.1", device="cuda")

    @pytest.mark.parametrize(
        ("fault", "cause"),
        [
            ("exception:1:startup", ("python-exception", 1, "startup")),
            ("illegal-access:0:load", ("illegal-memory-access", 0, "serving")),
            ("hang:0:load", ("hang", 0, "serving")),
            ("abort:1:shutdown", ("native-crash", 1, "shutdown")),
        ],
    )
    def test_a_fault_of_the_server_is_raised(self, bench, options, fault, cause):
        bench.scenario(fault, parallel={"tp": 2}, timeouts={"stall": 1, "shutdown": 2})
        with pytest.raises(harness.NotPassed) as raised, harness.serve("case", **options) as server:
            ask(server)
        found = raised.value.result.root_cause
        assert (found.kind, found.rank, found.phase) == cause
        assert str(raised.value).startswith(f"FAILED case: {found.kind}")

    def test_the_callers_own_error_comes_through(self, bench, options):
        bench.scenario()
        with pytest.raises(ZeroDivisionError), harness.serve("case", **options) as server:
            raise ZeroDivisionError
        assert server.result.passed

    def test_a_second_server_that_cannot_fit_does_not_wait(self, bench, options):
        bench.scenario(parallel={"dp": 64})
        bench.scenario(name="first")
        second = harness.serve("case", **options)
        with harness.serve("first", **options), pytest.raises(harness.UsageError, match="for ever"):
            second.__enter__()

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
    def test_the_server_ends_with_its_program(self, bench, options, number):
        bench.scenario()
        script = f"import harness, time\nwith harness.serve('case', **{options}): time.sleep(600)"
        with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as program:
            wait_until(lambda: bench.processes() and any(bench.folder.glob("results/*/*/case")))
            (recording,) = bench.folder.glob("results/*/*/case")
            wait_until(lambda: events(recording, "guest"))
            program.send_signal(number)
        wait_until(lambda: events(recording, "closed"))
        assert harness.diagnose(recording).root_cause.kind == "interrupted"


@pytest.mark.slow
class TestFixture:
    def run(self, bench, tests, *arguments):
        (bench.folder / "test_own.py").write_text(
            "\n".join(["import json, pytest, urllib.request", inspect.getsource(ask), tests])
        )
        done = execute(*bench.pytest_command("test_own.py", "-rA", *arguments))
        assert bench.processes() == []
        return done

    def test_tests_share_a_modules_server_for_each_case(self, bench):
        bench.scenario(mode=["eager", "graph"])
        tests = "pytestmark = pytest.mark.vllm_scenario('case', scope='module')\n"
        tests += "".join(f"def test_{n}(vllm_server): assert ask(vllm_server) == 3\n" for n in "ab")
        done = self.run(bench, tests)
        assert (done.returncode, "2 passed, 2 skipped" in done.stdout) == (0, True)
        assert len([*bench.folder.glob("results/served/*/case-eager")]) == 1

    def test_a_fault_after_the_test_is_red(self, bench):
        bench.scenario("segfault:1:shutdown")
        tests = "@pytest.mark.vllm_scenario('scenarios/case.yaml')\ndef test_a(vllm_server): pass"
        done = self.run(bench, tests + "\ndef test_b(vllm_server): pass")
        assert done.returncode == 1
        assert "FAILED case: native-crash on rank 1" in done.stdout
        assert "vllm_server needs a mark" in done.stdout

    @pytest.mark.parametrize("workers", ["0", "1"])
    def test_a_run_in_which_no_server_could_start_is_red(self, bench, workers):
        bench.scenario(mode="graph")
        tests = "@pytest.mark.vllm_scenario('case')\ndef test_a(vllm_server): pass"
        done = self.run(bench, tests, "-n", workers, "--junitxml=own.xml", "--vllm-repeat=2")
        assert (done.returncode, "No vllm_server could run" in done.stdout) == (1, True)
        assert JUnitXml.fromfile("own.xml").errors == 1
        assert "nothing used --vllm-repeat." in done.stdout

    @pytest.mark.parametrize("fault", ["segfault:1:startup", "segfault:1:shutdown"])
    def test_an_xfail_mark_does_not_excuse_the_server(self, bench, fault):
        bench.scenario(fault)
        bench.scenario(name="sound")
        tests = "@pytest.mark.xfail\n@pytest.mark.vllm_scenario('case', 'sound')\n"
        done = self.run(bench, tests + "def test_a(vllm_server): assert False")
        assert (done.returncode, " xfailed, 1 error in" in done.stdout) == (1, True)

    def test_ctrl_c_in_a_test_is_no_pass(self, bench):
        bench.scenario()
        tests = "@pytest.mark.vllm_scenario('case')\n"
        tests += "def test_a(vllm_server): raise KeyboardInterrupt"
        done = self.run(bench, tests, "--junitxml=own.xml")
        (recording,) = bench.folder.glob("results/served/*/case")
        assert (done.returncode, events(recording, "load-done")) == (2, [])
        assert harness.diagnose(recording).root_cause.kind == "interrupted"
        assert JUnitXml.fromfile("own.xml").errors == 1


def test_the_callers_logger_controls_the_progress_of_a_run(bench, options, capfd, monkeypatch):
    bench.scenario()
    assert harness.run_scenario("case", **options)
    assert capfd.readouterr().err.count("Starting case") == 1

    logger, handler = logging.getLogger("harness"), BufferingHandler(1000)
    logger.setLevel(logging.WARNING)
    try:
        assert harness.run_scenario("case", **options)
    finally:
        logger.setLevel(logging.INFO)
    monkeypatch.setattr(logger, "handlers", [handler])
    assert harness.run_scenario("case", **options)
    assert capfd.readouterr().err == ""
    assert sum("Starting case" in record.getMessage() for record in handler.buffer) == 1
