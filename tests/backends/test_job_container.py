"""The harness inside a container that has the engine's socket."""

import json
import os
from pathlib import Path

import pytest

from fixtures.job import JobBox
from harness.backends.docker.host_access import prove
from harness.backends.docker.job_container import JobContainer
from harness.backends.host.lease_folder import lease_folder
from harness.backends.host.leases import Claim, Lease
from harness.core.errors import MachineError
from harness.scenario.project import find_project
from harness.scenario.settings import load_settings
from harness.targets.resolve import Resolver
from tests.support import COMMAND, REPOSITORY, wait_until


def test_paths_are_translated_to_the_hosts():
    sources = {"/": "/merged", "/w": "/srv/a", "/w/cache": "/srv/b", "/run/t": None}
    job = JobContainer("id", "host", sources)
    assert list(job.mounts_for("/opt/env")) == [("/opt/env", "/merged/opt/env")]
    assert list(job.mounts_for("/w2")) == [("/w2", "/merged/w2")]
    assert list(job.mounts_for("/w/cache/x")) == [("/w/cache/x", "/srv/b/x")]
    assert list(job.mounts_for("/w")) == [("/w", "/srv/a"), ("/w/cache", "/srv/b")]
    with pytest.raises(MachineError, match="only inside this job's container"):
        list(job.mounts_for("/run/t/x"))


def test_the_proof_fails_for_leases_that_are_not_the_hosts(docker_client, tmp_path):
    (here := tmp_path / "here").mkdir()
    proofs = prove(docker_client, tmp_path / "there", here, [here], [])
    assert [name for name, holds in proofs.items() if not holds] == ["leases"]


def test_a_case_runs_beside_its_job_and_waits_for_the_hosts_leases(bench, docker_client):
    bench.scenario(name="beside")
    leases = Path(os.environ["VLLM_HARNESS_LEASES"])
    cores = [f"core-{core}" for core in os.sched_getaffinity(0)]
    with JobBox(docker_client, bench.folder, [bench.double], leases) as job:
        doctor = json.loads(job.start(COMMAND, "doctor", "--quick", "--json").output())
        (check,) = (check for check in doctor["checks"] if check["name"] == "leases")
        assert (check["status"], "beside this job's" in check["detail"]) == ("ok", True)

        with Lease(leases, Claim(who="host", choices=cores, count=len(cores)), dict, 0):
            run = job.start(*bench.command("run", "beside", "--runtime", "docker", "--json"))
            wait_until(lambda: len(list(leases.glob("*.json"))) == 2)
            (waiting,) = bench.folder.glob("results/*/beside")
            verdict = json.loads((waiting / "verdict.json").read_text())
            assert verdict["root_cause"]["kind"] == "interrupted"  # until it has been judged
            assert (bench.processes(), (waiting / "combined.log").read_text()) == ([], "")
        summary = json.loads(run.output())
    assert summary["results"].startswith("/job/")
    assert summary["attempts"][0]["outcome"] == "passed"


@pytest.mark.real_vllm
def test_real_vllm_runs_beside_its_job(tmp_path, docker_client):
    settings = load_settings(find_project(REPOSITORY), {"vllm": "community-cpu:0.19.1"})
    environment = Path(Resolver(settings, "cpu").resolve()[0].python).parents[1]
    options = ["--vllm", f"python:{environment}", "--device", "cpu", "--runtime", "docker"]
    (tmp_path / "two.yaml").write_text("model: tiny-dense\nparallel: {tp: 2}\n")
    with JobBox(docker_client, tmp_path, [environment], lease_folder()) as job:
        summary = json.loads(job.start(COMMAND, "run", "two.yaml", "--json", *options).output())
    assert summary["attempts"][0]["outcome"] == "passed"
