"""Several cases at once, under the command and under xdist."""

import errno
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import psutil
import pytest
from junitparser import JUnitXml

from fixtures.bundles import make_environment, publish_wheel
from fixtures.witness import Witness
from harness.backends import local
from harness.backends.host import leases
from harness.backends.host.backend import HostBackend
from harness.backends.host.lease_folder import lease_folder
from harness.backends.host.leases import Claim
from harness.cli.main import main
from harness.core.recording.writer import Recorder
from harness.run.session import Session
from harness.scenario.cases import load_cases
from tests.support import REPOSITORY, events, wait_until

pytestmark = pytest.mark.usefixtures("_short_waits")


@pytest.fixture
def witness(bench):
    bench.double = make_environment(bench.folder / "double", "0.32.0")
    return Witness(bench.folder / "witness", bench.double)


def run(bench, *arguments, device="cuda"):
    code = main(["run", *arguments, "--vllm", f"python:{bench.double}", "--device", device])
    assert bench.processes() == []
    return code, the_index(bench)


def the_index(bench):
    (folder,) = (bench.folder / "results").iterdir()
    index = json.loads((folder / "index.json").read_text())
    (suite,) = JUnitXml.fromfile(str(folder / "junit.xml"))
    cut_short = [] if index["ended"] else ["the run is complete"]
    assert [case.name for case in suite][len(index["attempts"]) :] == cut_short
    assert suite.tests == len(index["attempts"]) + len(cut_short)
    index["outcomes"] = [(attempt["case"], attempt["outcome"]) for attempt in index["attempts"]]
    return index | {"folder": folder}


def worker_of(witness, case):
    start = wait_until(lambda: next((s for s in witness.starts if s["case"] == case), None))
    return psutil.Process(start["pid"]).parent().parent()


@pytest.mark.slow
def test_the_command_fills_the_visible_gpus_and_survives_a_killed_worker(
    bench, witness, simulate_gpus, monkeypatch
):
    simulate_gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-3abc")
    for name, gpus, seconds in (("a", 1, 600), ("b", 1, 0), ("c", 4, 0)):
        bench.scenario(**witness.keys(name, gpus, seconds))

    def kill_once_both_run():
        wait_until(lambda: len(witness.starts) == 2)
        worker_of(witness, "a").kill()

    threading.Thread(target=kill_once_both_run).start()
    main(["run", "scenarios", "--vllm", f"python:{bench.double}", "--device", "cuda"])
    wait_until(lambda: not bench.processes())
    index = the_index(bench)
    assert index["outcomes"] == [("a", "error"), ("b", "passed"), ("c", "skipped")]
    assert sorted(gpu for start in witness.starts for gpu in start["gpus"]) == ["1", "3"]
    assert "ended by SIGKILL" in (index["folder"] / "a/verdict.json").read_text()
    assert index["ended"]
    assert not list(index["folder"].glob(".*"))


@pytest.mark.slow
def test_a_cases_clocks_start_only_once_it_has_its_gpus(bench, simulate_gpus):
    simulate_gpus(2)
    claim = Claim(who="other", choices=["GPU-1abc"], count=1)
    other = leases.Lease(lease_folder(), claim, dict, 0).__enter__()

    def release_once_it_waits():
        wait_until(lambda: len(list(lease_folder().iterdir())) == 2)
        other.__exit__()

    threading.Thread(target=release_once_it_waits).start()
    attempt = bench.run(options={"device": "cuda"}, mode="eager")
    placed, spawned, closed = (
        events(attempt.folder, k)[0] for k in ("placed", "spawned", "closed")
    )
    assert attempt.verdict.outcome == "passed"
    assert placed["time"] < spawned["time"]
    assert attempt.seconds == pytest.approx(closed["time"] - placed["time"])


def test_on_the_cpu_a_case_keeps_to_its_cores(bench, monkeypatch):
    cores = sorted(os.sched_getaffinity(0))
    monkeypatch.setattr(HostBackend, "share", lambda *_: 1)
    (bench.folder / "scenarios").mkdir()
    Path("scenarios/cores.py").write_text("import os; print('cores', *os.sched_getaffinity(0))")
    file = bench.folder / "scenarios/case.yaml"
    file.write_text("model: tiny-dense\nscript: cores.py\n")
    attempt = Session(bench.settings()).run(load_cases(file)[0])
    assert f"cores {cores[0]}\n" in (attempt.folder / "combined.log").read_text()


@pytest.mark.slow
def test_the_deadline_ends_the_run_with_every_case_reported(bench, witness):
    for name in "ab":
        bench.scenario(**witness.keys(name, 1, 600))
    bench.scenario(name="c", mode="graph")
    code, index = run(bench, "scenarios", "--deadline", "1s", "--jobs", "1", device="cpu")
    assert (code, index["outcomes"]) == (
        3,
        [("a", "error"), ("b", "error"), ("c[graph]", "skipped")],
    )
    assert "stopped by the run's deadline" in (index["folder"] / "b/verdict.json").read_text()
    assert index["ended"]


@pytest.mark.slow
def test_a_retry_that_passes_leaves_the_run_red(bench):
    turn = bench.folder / "turn"
    turn.write_text("x")
    bench.scenario("every-other-run", env={"DOUBLE_TURN": str(turn)}, tags=["nightly"])
    bench.scenario(name="untagged")
    arguments = ("--tag", "nightly", "--retries", "5", "--shard", "1/1", "--night", "n1")
    code, index = run(bench, *arguments, device="cpu")
    assert (code, index["outcomes"]) == (1, [("case", "failed"), ("case", "passed")])
    assert (index["night"], index["shard"]) == ("n1", {"index": 1, "count": 1})
    assert index["in_all_shards"] == ["case"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("case --shard 0/2", "counting from 1"),
        ("case --shard 3/2", "not a shard"),
        ("case --deadline never", "not a positive duration"),
        ("case --retries -1", "from 0"),
        ("case --patch a --patch b", "--patch is given twice"),
        ("case --jobs 0", "at least 1"),
        ("--tag eagr", "no case has the tag 'eagr'"),
        ("", "name a scenario"),
    ],
)
def test_mistakes_in_the_options(bench, capsys, arguments, words):
    bench.scenario()
    assert main(["run", *arguments.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_nightly_does_not_move_under_a_run(bench, site):
    publish_wheel(site / "wheels/nightly/cpu", "vllm", "0.32.0.dev1")
    (case,) = load_cases(bench.scenario())
    controller = Session(bench.settings(vllm="nightly"))
    controller.begin([case])
    controller.resolve_targets(case)
    publish_wheel(site / "wheels/nightly/cpu", "vllm", "0.32.0.dev2")
    attempt = controller.for_another_process().run(case)
    assert attempt.manifest["target"]["version"] == "0.32.0.dev1"
    assert attempt.verdict.outcome == "passed"


# These leave files in the host's /dev/shm or judge by it, so they take turns.
uses_the_hosts_shm = pytest.mark.xdist_group("shm")


@pytest.fixture
def run_beside_a_neighbours_file(bench, simulate_gpus, monkeypatch):
    def leave_a_file(neighbour):
        bench.wait_for_event("spawned")
        Path(f"/dev/shm/double-{bench.id}").touch()
        bench.wait_for_event("leftovers")
        neighbour.__exit__()

    def run(is_private):
        if is_private and not local.has_private_shm():
            pytest.skip("this system allows no mount namespace")
        monkeypatch.setattr(local, "has_private_shm", lambda: is_private)
        simulate_gpus(3)
        claim = Claim(who="neighbour", choices=["GPU-2abc"], count=1)
        neighbour = leases.Lease(lease_folder(), claim, dict, 0).__enter__()
        (thread := threading.Thread(target=leave_a_file, args=(neighbour,))).start()
        attempt = bench.run("slow-start", {"device": "cuda"}, mode="eager")
        thread.join()
        return attempt

    return run


def kept_cause(folder):
    verdict = json.loads((folder / "verdict.json").read_text())
    return verdict["outcome"], verdict["root_cause"]["kind"]


@uses_the_hosts_shm
@pytest.mark.parametrize("is_private", [True, False])
@pytest.mark.slow
def test_a_neighbours_shared_memory_is_not_blamed(run_beside_a_neighbours_file, is_private):
    attempt = run_beside_a_neighbours_file(is_private)
    assert attempt.verdict.outcome == "passed"
    kept = [kept_cause(folder) for folder in attempt.folder.glob("crowded")]
    assert kept == ([] if is_private else [("failed", "resource-leak")])
    assert ("see crowded/" in "".join(attempt.verdict.evidence_notes)) != is_private
    assert [path.name for path in attempt.folder.parent.glob("case*")] == [attempt.folder.name]


@uses_the_hosts_shm
@pytest.mark.slow
def test_a_full_disk_before_the_run_alone_keeps_the_first_recording(
    bench, run_beside_a_neighbours_file, monkeypatch
):
    write_manifest = Recorder.write_manifest

    def write_while_there_is_room(recorder, manifest):
        if any(b"leftovers" in file.read_bytes() for file in bench.folder.rglob("events.jsonl")):
            raise OSError(errno.ENOSPC, "No space left on device")
        write_manifest(recorder, manifest)

    monkeypatch.setattr(Recorder, "write_manifest", write_while_there_is_room)
    attempt = run_beside_a_neighbours_file(is_private=False)
    assert attempt.verdict.outcome == "error"
    kept = [kept_cause(folder) for folder in bench.folder.glob("results/*/case-eager")]
    assert kept == [("failed", "resource-leak")]


@uses_the_hosts_shm
def test_a_private_shm_still_shows_what_was_there(bench):
    if not local.has_private_shm():
        pytest.skip("this system allows no mount namespace")
    there, new = Path(f"/dev/shm/double-{bench.id}"), Path(f"/dev/shm/new-{bench.id}")
    there.write_text("weights")
    command = [*local._IN_PRIVATE_SHM, "/bin/sh", "-c", f"cp {there} {new} && cat {new}"]
    assert (subprocess.check_output(command), new.exists()) == (b"weights", False)


def under_xdist(bench, *arguments):
    options = ("-p", "fixtures.eight_gpus", "--vllm-device", "cuda", *arguments)
    env = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    command = bench.pytest_command(*options)
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_xdist_and_a_second_invocation_never_share_a_gpu_though_a_worker_is_killed(bench, witness):
    sizes = {"whole": 8, "half": 4, "victim": 3, "pair": 2, "one": 1, "other": 1}
    for name, gpus in sizes.items():
        bench.scenario(**witness.keys(name, gpus, 600 if name == "victim" else 0.5))
    Path("test_own.py").write_text("def test_a(): pass\ndef test_b(): pass\n")
    second = ("-k", "half or pair", "--vllm-results", "second")
    with under_xdist(bench, "-n", "4") as first, under_xdist(bench, *second) as second:
        worker_of(witness, "victim").kill()
        printed = first.stdout.read()
    assert (first.returncode, second.returncode) == (1, 0)
    assert "1 failed, 7 passed" in printed
    assert "ERROR victim: interrupted: the xdist worker for this case died" in printed
    expected = dict.fromkeys(sizes, "passed") | {"victim": "error"}
    assert sorted(the_index(bench)["outcomes"]) == sorted(expected.items())
    assert [start["shared"] for start in witness.starts] == [[]] * 8
    assert bench.processes() == []


@pytest.mark.slow
def test_auto_counts_workers_by_gpus_and_leaves_other_tests_to_xdist(bench, monkeypatch):
    bench.scenario()
    Path("test_own.py").write_text("def test_a(): pass\n")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,5")
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    for arguments, words in ((["-k", "test_a"], "3 workers"), (["test_own.py"], "1 worker ")):
        with under_xdist(bench, "-n", "auto", *arguments) as done:
            printed = done.stdout.read()
        assert (done.returncode, words in printed, "1 passed" in printed) == (0, True, True)
    assert not Path("results").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_command_ends_its_workers_and_their_servers(bench, witness, number):
    for name in "ab":
        bench.scenario(**witness.keys(name, 1, 600))
    with subprocess.Popen(bench.command("run", "scenarios")) as command:
        wait_until(lambda: witness.starts and len(list(lease_folder().iterdir())) == 2)
        workers = psutil.Process(command.pid).children()
        command.send_signal(number)
    wait_until(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))
    assert (len(workers), bench.processes()) == (2, [])
    index = the_index(bench)
    assert (index["outcomes"], index["ended"]) == ([("a", "error"), ("b", "error")], None)
