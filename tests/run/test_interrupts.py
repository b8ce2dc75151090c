"""However a run ends, nothing is left running, and its recording is kept."""

import json
import signal
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from harness.run.interrupts import DEADLINE, DeferredInterrupt, Interrupted
from tests.support import events, judge_again, wait_until

# Nothing here stops by itself.
STUCK = "stalled-stream deaf-server survivor daemon:0"


def start(command):
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize(
    "runtime", ["local", pytest.param("docker", marks=pytest.mark.xdist_group("docker"))]
)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_signal_to_the_command(bench, request, runtime, number):
    client = request.getfixturevalue("docker_client") if runtime == "docker" else None
    bench.scenario(STUCK, name=bench.id)
    harness = start(bench.command("run", bench.id, "--runtime", runtime))
    folder = bench.wait_for_event("ready")
    assert bench.processes()
    harness.send_signal(number)
    output, _ = harness.communicate(timeout=60)

    def leftovers():
        label = {"label": f"vllm-harness.node={bench.id} node 0"}
        return bench.processes() + (
            client.api.containers(all=True, filters=label) if client else []
        )

    if number == signal.SIGKILL:
        wait_until(lambda: not leftovers())
    else:
        assert leftovers() == []
        assert harness.returncode == 128 + number
        assert json.loads((folder / "verdict.json").read_text())["outcome"] == "error"
    assert "Traceback" not in output
    assert judge_again(folder).root_cause.kind == "interrupted"
    assert (folder / "ranks/rank1.log").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_to_pytest_ends_the_whole_session(bench, number):
    for name in ("first", "second"):
        bench.scenario(STUCK, name=name)
    harness = start(bench.pytest_command("--junitxml=own.xml"))
    folder = bench.wait_for_event("ready")
    harness.send_signal(number)
    harness.communicate(timeout=60)
    assert (harness.returncode, bench.processes()) == (pytest.ExitCode.INTERRUPTED, [])
    index = json.loads((folder.parent / "index.json").read_text())
    assert [(a["case"], a["outcome"]) for a in index["attempts"]] == [("first", "error")]
    assert 'errors="1"' in Path("own.xml").read_text()


@pytest.mark.slow
def test_a_killed_supervisor_is_an_error_and_its_family_is_still_ended(bench):
    bench.scenario(STUCK)
    harness = start(bench.command("run", "case"))
    folder = bench.wait_for_event("ready")
    supervisor = events(folder, "process")[0]["ppid"]
    (scratch,) = Path(tempfile.gettempdir()).glob(f"vllm-harness-{supervisor}-*")
    psutil.Process(supervisor).kill()
    output, _ = harness.communicate(timeout=60)
    assert harness.returncode == 3
    assert "supervisor was lost" in output
    assert not scratch.exists()
    wait_until(lambda: not bench.processes())


@pytest.mark.parametrize("number", [signal.SIGTERM, DEADLINE])
def test_a_deferred_interrupt_lets_the_block_finish_and_only_a_signal_is_raised(number):
    reached = []
    outcome = nullcontext() if number == DEADLINE else pytest.raises(Interrupted, match="SIGTERM")
    with outcome, DeferredInterrupt() as interrupt:
        with interrupt.step():
            raise Interrupted(number)
        reached.append(interrupt.is_pending)
    assert reached == [True]
