"""pytest, as a user runs it in a repository of their own."""

import sys

import pytest
from junitparser import JUnitXml

from tests.support import REPOSITORY, execute

KNOWN = {"device": "cpu", "kind": "python-exception", "message": "NotImpl", "reason": "a gap"}


def collected(*arguments):
    done = execute(sys.executable, "-m", "pytest", "--collect-only", "-q", *arguments)
    return [line.partition("::")[2] for line in done.stdout.splitlines() if "::" in line]


@pytest.mark.parametrize(
    ("arguments", "ids"),
    [
        (["-k", "dp2_ep"], ["dp2_ep[eager]", "dp2_ep[graph]", "dp2_ep[control-eager]"]),
        (["-k", "tp2 and eager and smoke"], ["tp2[eager]"]),
        (
            ["-m", "smoke and (ep and graph or not multi_gpu)"],
            ["dp2_ep[graph]", "tp1[eager]", "tp1[graph]"],
        ),
    ],
)
@pytest.mark.slow
def test_selection_in_this_repository(monkeypatch, arguments, ids):
    monkeypatch.chdir(REPOSITORY)
    assert collected("--strict-markers", *arguments) == ids


@pytest.mark.slow
def test_only_scenarios_are_collected(bench):
    bench.scenario(tags=["smoke"])
    (bench.folder / "scenarios/load-test.yaml").write_text("users: 10\n")
    (bench.folder / "compose.yaml").write_text("model: x\n")
    (bench.folder / "test_own.py").write_text("def test_own(): pass\n")
    assert collected() == ["case", "test_own"]
    assert collected("--strict-markers", "-m", "smoke") == ["case"]
    assert collected("compose.yaml") == ["compose"]


@pytest.mark.slow
def test_each_outcome(bench):
    bench.scenario(name="a_passed")
    bench.scenario("illegal-access:1:load", name="b_failed")
    bench.scenario("exception:0:load", name="c_xfailed", known_failure=KNOWN)
    bench.scenario(name="d_xpassed", known_failure=KNOWN)
    bench.scenario("stale-server", name="e_error")
    bench.scenario(name="f_skipped", mode="graph")
    done = execute(*bench.pytest_command("--junitxml", "own.xml", "--vllm-results", "out"))
    assert done.returncode == 1
    assert "1 failed, 1 passed, 1 skipped, 1 xfailed, 1 xpassed, 1 error" in done.stdout
    assert "illegal-memory-access on rank 1 (DP1) while serving" in done.stdout
    assert "XFAIL c_xfailed: python-exception on rank 0" in done.stdout
    assert "harness/" not in done.stdout
    for file in (bench.folder / "own.xml", *bench.folder.glob("out/*/junit.xml")):
        (suite,) = JUnitXml.fromfile(str(file))
        assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (6, 1, 1, 2)
        assert 'name="vllm_version" value="0.32.0"' in file.read_text()


@pytest.mark.slow
def test_it_fails_when_scenarios_were_selected_and_none_ran(bench):
    bench.scenario(mode="graph")
    done = execute(*bench.pytest_command("--junitxml", "own.xml"))
    assert done.returncode == 1
    assert "No selected scenario could run" in done.stdout
    assert JUnitXml.fromfile("own.xml").errors == 1


@pytest.mark.slow
def test_an_option_that_nothing_used_is_pointed_out(bench):
    bench.scenario()
    (bench.folder / "test_own.py").write_text("def test_own(): pass\n")
    assert "nothing used --vllm" in execute(*bench.pytest_command("-k", "own")).stdout
    assert "nothing used" not in execute(*bench.pytest_command()).stdout


@pytest.mark.slow
def test_a_mistake_in_any_file_stops_the_run_before_anything_starts(bench):
    bench.scenario(name="good")
    bench.scenario(name="wrong", paralel={})
    done = execute(*bench.pytest_command())
    assert done.returncode == 2
    assert "scenarios/wrong.yaml:6: unknown key 'paralel'" in done.stdout
    assert not (bench.folder / "results").exists()


@pytest.mark.slow
def test_a_bad_option_is_a_usage_error(bench):
    bench.scenario()
    done = execute(*bench.pytest_command("--vllm", "newest"))
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "'newest' is not a release" in done.stderr


@pytest.mark.slow
def test_shards_split_what_is_selected(monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    selection = ("scenarios/dp2_ep.yaml", "scenarios/tp1.yaml", "-m", "eager")
    assert collected(*selection, "--vllm-shard", "2/2") == ["dp2_ep[eager]"]
