"""ci/nightly, as a team's job calls it."""

import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support import REPOSITORY, wait_until

pytestmark = pytest.mark.slow
OUT = Path("nightly-report")


def night(bench, *arguments):
    command = [REPOSITORY / "ci/nightly", "--device", "cpu", "--vllm", f"python:{bench.double}"]
    env = os.environ | {"DOCKER_HOST": f"unix://{bench.folder}/no-engine"}
    return subprocess.Popen([*command, *arguments], env=env)


def test_a_green_night_and_then_one_that_cannot_start_leaves_no_green_page(bench):
    bench.scenario(tags=["nightly"])
    assert night(bench).wait() == 0
    with tarfile.open(OUT / "recordings.tar.gz") as archive:
        assert any(name.endswith("/case/ranks/rank1.log") for name in archive.getnames())
    assert (OUT / "report.html").exists()
    assert night(bench, "--tag", "nighty").wait() == 2
    assert list(OUT.iterdir()) == []


def test_a_wrong_budget_is_refused_before_anything_runs(bench, monkeypatch):
    bench.scenario(tags=["nightly"])
    monkeypatch.setenv("NIGHTLY_BISECT", "soon")
    assert (night(bench).wait(), Path("results").exists()) == (2, False)


def test_the_servers_go_when_the_job_is_killed(bench):
    bench.scenario("hang:0:load", tags=["nightly"], timeouts={"stall": 600})
    with night(bench) as job:
        bench.wait_for_event("ready")
        job.kill()
    wait_until(lambda: not bench.processes())


def test_a_cancelled_night_is_reported_and_is_not_green(bench):
    bench.scenario("hang:0:load", tags=["nightly"])
    with night(bench) as job:
        bench.wait_for_event("ready")
        job.terminate()
    assert job.returncode != 0
    assert "stopped by SIGTERM" in (OUT / "summary.md").read_text()
    assert bench.processes() == []
