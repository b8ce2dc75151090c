"""The test double through real Slurm."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fixtures.bundles import add_ray, make_environment
from fixtures.roles import with_roles
from harness.analysis.reports.terminal import describe
from harness.backends.slurm import backend
from harness.cli.main import main
from harness.doctor.machine import examine
from harness.scenario.project import find_project
from tests.support import ALL_PASSED, cause, events, judge_again, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

CPU = {"runtime": "slurm"}
CUDA = CPU | {"device": "cuda"}
ENDLESS = {"pattern": "soak", "duration": 600, "concurrency": 2, "output_tokens": 4}
REQUEST = """
import json, sys, urllib.request
body = json.dumps({"prompt": "x" * 300_000, "max_tokens": 3}).encode()
print(sys.argv[1], urllib.request.urlopen(sys.argv[1] + "/v1/completions", body).status)
"""


def doctors_line(bench, settings, device):
    settings = settings.model_copy(update={"runtime": "slurm", "device": device})
    line = next(examine(find_project(bench.folder), settings))
    assert line.name == "slurm"
    return line.status, line.detail


def disturbed(bench, slurm, disturb, **keys):
    """A case that is under load when something happens to its job."""

    def when_ready():
        bench.wait_for_event("ready")
        disturb(*slurm.live_jobs())

    with ThreadPoolExecutor() as pool:
        done = pool.submit(when_ready)
        attempt = bench.run(**{"options": CPU, "nodes": 2, "load": ENDLESS} | keys)
        done.result()
    verdict = attempt.verdict
    assert (verdict.outcome, verdict.root_cause.kind) == ("error", "machine")
    assert "failed" not in verdict.checks.values()
    assert verdict.other_failures == []
    assert judge_again(attempt.folder) == verdict
    return verdict.root_cause.message


def test_two_nodes_get_their_gpus_and_share_one_recording(bench, slurm, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setenv("SLURM_JOB_ID", "9999")
    load = [
        {"pattern": "burst", "requests": 50},
        {"pattern": "command", "command": [sys.executable, "-c", REQUEST, "{url}"]},
    ]
    keys = {"parallel": {"dp": 2, "tp": 2}, "outputs": {"reference": "one_rank"}, "load": load}
    (model := bench.folder / "model").mkdir()
    (model / "config.json").write_text('{"vocab_size": 2048}')
    attempt = bench.run("print-env", CUDA, nodes=2, model=str(model), **keys)
    manifest, folder = attempt.manifest, attempt.folder

    assert (attempt.verdict.outcome, attempt.verdict.checks) == ("passed", ALL_PASSED)
    assert (manifest["runtime"], attempt.verdict.stand_ins) == (
        "slurm",
        ["nodes: 2 on one machine"],
    )
    uuids = [f"GPU-{node}-{index}" for node in ("n1", "n2") for index in (0, 1)]
    assert [gpu["uuid"] for gpu in manifest["gpus"]] == uuids
    assert [list(event["bytes"]) for event in events(folder, "gpu-memory")] == [uuids, uuids]
    assert len(list(folder.glob("ranks/rank*.log"))) == 4
    for node in ("n1", "n2"):
        text = next(f for f in folder.glob("ranks/*") if f"NODENAME={node}\n" in f.read_text())
        assert f"env SLURM_JOB_ID={manifest['job']}\n" in text.read_text()
        assert "env CUDA_VISIBLE_DEVICES=0,1\n" in text.read_text()
    # Not vLLM's own port, which on a real cluster is out of reach.
    url, status = (folder / "load1.log").read_text().split()
    assert status == "200"
    assert not url.endswith(f":{events(folder, 'listening')[0]['port']}")
    reference = json.loads((folder / "reference/manifest.json").read_text())
    assert (reference["job"], [node["host"] for node in reference["nodes"]]) == (
        manifest["job"],
        ["n1"],
    )
    assert list((bench.folder / "cache/slurm").iterdir()) == []


@pytest.mark.usefixtures("_short_waits")
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("illegal-access:1:load", ("illegal-memory-access", 1, "serving")),
        ("leak-gpu:1", ("resource-leak", None, "shutdown")),
        ("hang:1:load", ("hang", 1, "serving")),
    ],
)
def test_a_fault_on_the_second_node_is_vllms(bench, slurm, fault, expected):
    attempt = bench.run(fault, CUDA, nodes=2, parallel={"tp": 2}, timeouts={"stall": 3})
    assert (attempt.verdict.outcome, cause(attempt)) == ("failed", expected)


def test_waiting_does_not_count_and_a_neighbours_gpu_is_left_alone(bench, slurm):
    hold = ("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 60", "--gres=gpu:1")
    slurm(*hold, "--nodes=2")
    wait_until(lambda: slurm.jobs("running"))
    late = CUDA | {"slurm_options": ["--begin=now+4"]}
    attempt = bench.run(options=late, parallel={}, timeouts={"startup": 3})
    slurm.clear()
    assert attempt.verdict.outcome == "passed"
    assert events(attempt.folder, "placed")[0]["time"] > 3
    assert attempt.manifest["nodes"][0]["env"]["CUDA_VISIBLE_DEVICES"] == "1"


def test_pre_emption_is_an_error(bench, slurm):
    urgent = ("sbatch", "-p", "urgent", "--nodes=2", "--exclusive", "-o/dev/null", "--wrap=true")
    assert "it was pre-empted" in disturbed(bench, slurm, lambda _: slurm(*urgent))
    slurm.clear()


def test_a_node_failure_is_an_error(bench, slurm):
    down = ("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    try:
        assert "a node failed" in disturbed(bench, slurm, lambda _: slurm(*down))
        assert doctors_line(bench, bench.settings(), "cuda")[0] == "warning"
    finally:
        slurm("scontrol", "update", "nodename=n2", "state=resume")


def test_a_time_limit_is_an_error(bench, slurm):
    def expire(job):
        slurm("scontrol", "update", f"jobid={job}", "endtime=now+1")

    assert "its time limit" in disturbed(bench, slurm, expire)


def test_a_hang_in_a_job_that_was_suspended_is_an_error(bench, slurm):
    def pause(job):
        slurm("scontrol", "suspend", job)
        bench.wait_for_event("gave-up")
        slurm("scontrol", "resume", job)

    assert "it was suspended" in disturbed(bench, slurm, pause, timeouts={"stall": 1})


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_goes_with_the_harness(bench, slurm, number, is_queued):
    site = ["--hold"] * is_queued
    (bench.folder / "pyproject.toml").write_text(f"[tool.vllm-harness]\nslurm-options = {site}\n")
    command = bench.command("run", bench.scenario(load=ENDLESS), "--runtime", "slurm")
    with subprocess.Popen(command, start_new_session=True) as harness:
        wait_until(slurm.live_jobs) if is_queued else bench.wait_for_event("ready")
        os.killpg(harness.pid, number)
    if number == signal.SIGINT:
        assert (harness.returncode, slurm.live_jobs()) == (130, [])
    wait_until(lambda: not (slurm.live_jobs() or bench.processes()), seconds=15)


def test_a_job_ends_itself_when_the_whole_submitting_host_is_lost(bench, slurm):
    impatient = (
        "from harness.backends.slurm import job; job._ORPHAN_PATIENCE = 1\n"
        "from harness.cli.main import main; main()"
    )
    _, *arguments = bench.command("run", bench.scenario(load=ENDLESS), "--runtime", "slurm")
    with subprocess.Popen([sys.executable, "-c", impatient, *arguments]) as harness:
        bench.wait_for_event("ready")
        everything = [(top := psutil.Process(harness.pid)), *top.children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in everything:
                process.send_signal(number)
    wait_until(lambda: not (slurm.live_jobs() or bench.processes()), seconds=15)


def test_a_folder_that_the_nodes_do_not_share_is_named(bench, slurm, monkeypatch):
    monkeypatch.setattr(backend, "SUPERVISOR_FOLDER", own := backend.SUPERVISOR_FOLDER / "none")
    verdict = bench.run(options=CPU).verdict
    assert verdict.outcome == "error"
    assert f"n1 does not see {own}, and the nodes must share" in verdict.root_cause.message


@pytest.mark.parametrize(
    ("site", "keys", "outcome", "words"),
    [
        ([], {"parallel": {"tp": 4}}, "skipped", "needs 1 node with 4 GPUs, and Slurm has 0"),
        ([], {"parallel": {"dp": 3}, "nodes": 3}, "skipped", "needs 3 nodes with 1 GPU"),
        ([], {"requires": {"gpu_memory": "141GB"}}, "skipped", "it was given Simulated GPU"),
        (["-p", "gone"], {}, "error", "no partition gone, only main, urgent"),
        (["--constraint=h9000"], {}, "error", "Invalid feature"),
        (["--time=21"], {}, "error", "will never start job"),
    ],
)
def test_what_the_cluster_cannot_give(bench, slurm, site, keys, outcome, words):
    verdict = bench.run(options=CUDA | {"slurm_options": site}, **keys).verdict
    assert verdict.outcome == outcome
    assert words in (verdict.reason or verdict.root_cause.message)


def test_doctor_tries_the_sites_options(bench, slurm):
    status, detail = doctors_line(bench, bench.settings(), "cuda")
    assert (status, "2 nodes, 4 GPUs" in detail) == ("ok", True)
    status, detail = doctors_line(bench, bench.settings(slurm_options=["--no-such"]), "cuda")
    assert (status, "--no-such" in detail) == ("error", True)


def test_a_ray_cluster_spans_the_nodes_of_a_job(bench, slurm, tmp_path):
    bench.double = add_ray(make_environment(tmp_path / "env", "0.32.0"))
    keys = {"parallel": {"dp": 2, "tp": 2}, "args": {"data-parallel-backend": "ray"}}
    attempt = bench.run("", CUDA, nodes=2, **keys)
    assert attempt.verdict.checks == ALL_PASSED, attempt.verdict.root_cause
    assert [node["host"] for node in attempt.manifest["nodes"] if "ray" in node] == ["n1", "n2"]
    assert len(list(attempt.folder.glob("ranks/rank*.log"))) == 4


class TestRoles:
    def placed(self, manifest):
        return [(node["host"], node["env"]["CUDA_VISIBLE_DEVICES"]) for node in manifest["nodes"]]

    def test_those_that_fit_share_a_node_with_their_router(self, bench, slurm):
        attempt = bench.run(options=CUDA, **with_roles(router="vllm-router"))
        assert attempt.verdict.outcome == "passed", describe(attempt)
        assert self.placed(attempt.manifest) == [("n1", "0"), ("n1", "1"), ("n1", "")]

    def test_others_get_a_node_each_and_the_reference_a_decoders(self, bench, slurm, capsys):
        (model := bench.folder / "model").mkdir()
        (model / "config.json").write_text('{"vocab_size": 2048}')
        outputs = {"reference": "one_server", "under_load": "off"}
        keys = with_roles(decode={"parallel": {"tp": 2}}, model=str(model), outputs=outputs)
        attempt = bench.run(options=CUDA, **keys)
        assert attempt.verdict.outcome == "passed", describe(attempt)
        reference = json.loads((attempt.folder / "reference/manifest.json").read_text())
        assert self.placed(attempt.manifest) == [("n1", "0"), ("n2", "0,1")]
        assert self.placed(reference) == [("n2", "0,1")]

        dry = bench.command("run", "case", "--dry-run", "--runtime", "slurm", "--device", "cuda")
        assert main([*dry[1:], "--json"]) == 0
        launch = json.loads(capsys.readouterr().out)["cases"][0]["launches"][0]
        assert self.placed(launch) == [("<node 0>", "0"), ("<node 1>", "0,1")]

    def test_external_load_balancing_reaches_both_nodes(self, bench, slurm):
        parallel = {"dp": 4, "load_balancing": "external"}
        attempt = bench.run(options=CUDA, parallel=parallel, nodes=2)
        assert attempt.verdict.outcome == "passed", describe(attempt)
        assert self.placed(attempt.manifest) == [(n, gpu) for n in ("n1", "n2") for gpu in "01"]
        assert events(attempt.folder, "pattern-done")[0]["by_engine"] == [4] * 4
