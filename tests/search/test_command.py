"""The leases and the time limits of `bisect --run`."""

import json
import os
import sys
from pathlib import Path

import pytest

from harness.backends.host import gpus, leases
from harness.backends.host.backend import lease_for_command
from harness.backends.host.lease_folder import lease_folder
from harness.backends.host.leases import Claim, Lease
from harness.run.shell import ShellRun
from tests.support import COMMAND

LABELS = ("--no-install", "--versions", "a,b,c", "--confidence", "0.7")


@pytest.fixture
def exits(monkeypatch):
    """Each candidate's exit code, or None for a timeout, and the leases held during each run."""

    def given(**codes):
        def run(shell, command, runtime, needs, env, timeout):
            claims = [json.loads(file.read_text()) for file in lease_folder().glob("*.json")]
            held.append([claim["held"] for claim in claims if not claim["free_from"]])
            shell._on_line("the output")
            return codes[needs.name]

        held = []
        monkeypatch.setattr(ShellRun, "run", run)
        return held

    return given


@pytest.mark.slow
@pytest.mark.parametrize(
    ("b", "c", "options", "suspects"),
    [
        (None, None, (), "b"),
        (0, None, (), "c"),
        (None, 1, (), "bc"),
        (None, 1, ("--any-failure",), "b"),
        (None, 1, ("--error", "output"), "b"),
        (None, None, ("--error", "other"), ""),
    ],
)
def test_a_timeout_is_the_bug_only_if_the_bug_may_be_a_hang(bisect, exits, b, c, options, suspects):
    exits(a=0, b=b, c=c)
    found = bisect("--run", "x", *LABELS, *options)
    assert (found.first_bad or "".join(found.candidates)) == suspects


def test_verbose_shows_each_run_and_no_secret(bisect, exits):
    exits(a=0, b=None, c=None)
    said = bisect("--run", "x --api-key Zq7xW2mKp9Lr", *LABELS, "-v").progress
    assert " c runs x --api-key [masked]\n" in said
    assert " c timed out\n" in said
    assert " exited with 0\n" in said


def test_another_timeout_is_another_search_and_a_wrong_one_is_refused(bisect, exits):
    exits(a=0, b=1, c=1)
    limits = ((), ("--run-timeout", "24h"), ("--run-timeout", "1h"))
    usual, same, other = (bisect("--run", "x", *LABELS, *limit).journal for limit in limits)
    assert usual == same != other
    assert "--run-timeout: '0'" in bisect("--run", "x", *LABELS, "--run-timeout", "0").progress
    assert "needs --run" in bisect("case", "--bad", "0.2", "--run-timeout", "1").progress


@pytest.mark.parametrize("visible", ["1,2", ""])
def test_it_holds_the_visible_gpus_or_else_the_cores(
    ask, exits, simulate_gpus, monkeypatch, visible
):
    simulate_gpus(4)
    expected = [gpu.uuid for gpu in gpus.visible_gpus()[1:3]]
    if not visible:
        expected = [f"core-{core}" for core in sorted(os.sched_getaffinity(0))]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(leases, "is_busy", lambda *_: True)  # with the user's own server
    held = exits(a=0, b=1, c=1)
    found = ask("bisect", "--device", "cuda", "--run", "x", *LABELS)
    assert (found.first_bad, held) == ("b", [[expected]] * found.runs)


@pytest.mark.parametrize("is_in_project", [False, True])
def test_it_waits_for_a_lease_until_its_time_is_up(bisect, bench, exits, is_in_project):
    held, limit = exits(a=0, b=1, c=1), ("--max-time", "0.1")
    if is_in_project:
        (bench.folder / "pyproject.toml").write_text("[tool.vllm-harness]\ndeadline = 0.1")
    claim = Claim(who="case", choices=[f"core-{min(os.sched_getaffinity(0))}"], count=1)
    with Lease(lease_folder(), claim, dict, 0):
        found = bisect("--run", "x", *LABELS, *(() if is_in_project else limit))
    assert (found.outcome, found.runs, held) == ("out-of-budget", 0, [])


@pytest.mark.slow
def test_a_hang_is_ended_and_a_run_that_is_cut_off_is_no_evidence(bisect, bench):
    command = f"test $VLLM_HARNESS_TARGET = a || DOUBLE_ID={bench.id} sleep 600"
    arguments = ("--run", command, "--no-install", "--versions", "a,b", "--confidence", "0.7")
    cut = bisect(*arguments, "--max-time", "1")
    assert (cut.outcome, cut.runs, cut.error, bench.processes()) == ("out-of-budget", 0, None, [])
    found = bisect(*arguments, "--run-timeout", "2")
    assert (found.first_bad, found.error["signature"], bench.processes()) == ("b", "hang", [])


@pytest.mark.slow
def test_a_harness_within_the_command_runs_while_others_wait(bisect, bench):
    bench.scenario()
    # A stranger's claim, first in the queue, that waits for the command's end.
    Path("stranger.py").write_text(f"""
import time, pathlib
from harness.backends.host.leases import Claim, Registry
registry = Registry(pathlib.Path({str(lease_folder())!r}))
with registry.locked():
    registry.publish(Claim(who="x", choices=["core-0"], count=1, is_alone=True, seen=1e12))
pathlib.Path("queued").touch()
time.sleep(600)
""")
    inner = f"{COMMAND} run case --vllm python:{bench.double} --device cpu"
    command = f"{sys.executable} stranger.py & until test -e queued; do sleep 0.1; done; {inner}"
    found = bisect("--run", command, *LABELS, "--max-runs", "1", "--run-timeout", "60")
    assert "Run 1: c clean" in found.progress


def test_only_a_descendant_shares_a_commands_lease(bench):
    with lease_for_command("command", []):
        other = lease_for_command("other", [])
        assert "held by command" in other._try()
