import json
import os

import pytest

from harness.analysis.reports.terminal import describe
from harness.core.compat import gpu_faults
from harness.run.session import Session
from harness.scenario.cases import load_cases
from tests.support import REPOSITORY, cause, judge_again

pytestmark = pytest.mark.usefixtures("_short_waits")
REAL_OUTPUT = REPOSITORY / "fixtures/recordings/gpu-torch-graph-coredump.cuda-gdb.txt"
ACCESS = ("illegal-memory-access", 1, "serving")


@pytest.fixture
def run(bench, simulate_gpus, monkeypatch):
    """With a cuda-gdb that, like the real one, names the kernel and then crashes."""
    simulate_gpus(2)
    debugger = bench.folder / "bin/cuda-gdb"
    debugger.parent.mkdir()
    debugger.write_text(f'#!/bin/sh\ntest -s "${{6##* }}" && cat {REAL_OUTPUT}\nexit 134\n')
    debugger.chmod(0o755)
    monkeypatch.setenv("PATH", f"{debugger.parent}:{os.environ['PATH']}")

    def run(faults="kernel:1:load", mode="graph", **options):
        return bench.run(faults, {"device": "cuda", **options}, mode=mode)

    return run


def parts(attempt):
    return {file.parent.name for file in attempt.folder.glob("*/manifest.json")}


@pytest.mark.slow
def test_a_rerun_with_core_dumps_names_the_kernel_under_graphs(run):
    attempt = run()
    kernel = attempt.verdict.kernel
    assert (cause(attempt), attempt.verdict.root_cause.function) == (ACCESS, "bystander")
    assert (kernel.name, kernel.source) == ("planted_oob_indirect", "planted.py:16")
    assert (kernel.exception, kernel.rank, kernel.device) == ("Warp Illegal Address", 1, 3)
    assert (attempt.folder / kernel.dump).read_bytes() == b"\x7fELF" * 200_000
    assert parts(attempt) == {"with-dumps"}
    assert json.loads((attempt.folder / "with-dumps/manifest.json").read_text())["mode"] == "graph"
    assert "kernel:   planted_oob_indirect (planted.py:16), Warp Illegal" in describe(attempt)
    assert judge_again(attempt.folder) == attempt.verdict


@pytest.mark.slow
def test_with_dumps_on_from_the_start_there_is_no_rerun_and_the_limit_holds(run):
    attempt = run(core_dumps=True, dump_limit=1000)
    assert (cause(attempt), parts(attempt)) == (ACCESS, set())
    assert (attempt.verdict.kernel.name, attempt.verdict.kernel.dump) == (
        "planted_oob_indirect",
        None,
    )
    assert list(attempt.folder.rglob("*.nvcudmp")) == []
    assert "over dump-limit" in attempt.verdict.evidence_notes[0]


@pytest.mark.slow
def test_where_the_driver_writes_no_dump_an_eager_rerun_shows_the_launch(run):
    attempt = run("kernel:1:load no-dump")
    kernel = attempt.verdict.kernel
    assert (cause(attempt), parts(attempt)) == (ACCESS, {"with-dumps", "blocking"})
    assert (kernel.found_by, kernel.launched_in, kernel.rank) == (
        "blocking rerun",
        "launch_culprit",
        1,
    )
    assert json.loads((attempt.folder / "blocking/manifest.json").read_text())["mode"] == "eager"


@pytest.mark.slow
def test_without_cuda_gdb_no_time_goes_on_a_dump(bench, run):
    (bench.folder / "bin/cuda-gdb").unlink()
    attempt = run()
    if attempt.verdict.evidence_notes == []:
        pytest.skip("this machine has cuda-gdb")
    assert parts(attempt) == {"blocking"}
    assert "conda install -c conda-forge cuda-gdb" in attempt.verdict.evidence_notes[0]


@pytest.mark.slow
def test_reruns_that_pass_leave_the_verdict_as_it_was(bench, run):
    attempt = run("kernel:1:load kernel-once")
    assert (cause(attempt), attempt.verdict.outcome, attempt.verdict.kernel) == (
        ACCESS,
        "failed",
        None,
    )
    assert [note.endswith("did not have the fault") for note in attempt.verdict.evidence_notes] == [
        True
    ] * 2


@pytest.mark.slow
def test_the_time_for_reruns_is_kept(run):
    attempt = run(follow_up="50ms")
    assert (cause(attempt), parts(attempt)) == (ACCESS, {"with-dumps"})
    assert "was cut short" in attempt.verdict.evidence_notes[0]


@pytest.mark.slow
def test_none_with_no_time_and_one_however_often_the_case_runs(bench, run):
    assert parts(run(follow_up="0")) == set()
    (case,) = load_cases(bench.scenario("kernel:1:load"))
    attempts = Session(bench.settings(device="cuda", repeat=2)).repeat(case)
    assert list(map(parts, attempts)) == [{"with-dumps"}, set()]


@pytest.mark.slow
def test_an_access_after_a_peers_death_is_a_consequence(run):
    attempt = run("sigkill:0:load quiet-illegal-access:1:shutdown", "eager")
    assert (cause(attempt), parts(attempt)) == (("process-died", 0, "serving"), set())
    assert attempt.verdict.other_failures == []
    assert "illegal-memory-access" in [failure.kind for failure in attempt.verdict.consequences]


FOCUS = (
    "[Current focus set to CUDA kernel 0, grid 9, block (1,0,0), thread (0,0,0), device 2, sm 4]"
)
TRIGGER = "CUDA Exception: Warp MMU Fault\nThe exception was triggered at PC 0x7f00"


@pytest.mark.parametrize(
    ("output", "reading"),
    [
        (f"{FOCUS}\n{TRIGGER}  void f<4>(int*, long)", ("void f<4>(int*, long)", None, 2)),
        (
            f"{TRIGGER}  f(int*)  (f.cuh:12)\n#0  0x7f10 in f<<<(1,1,1)>>> () at f.cuh:14",
            ("f(int*)", "f.cuh:12", None),
        ),
        (
            f"{TRIGGER} (f.cu:3)\n#0  0x7f10 in f(int*)<<<(1,1,1),(8,1,1)>>> ()",
            ("f(int*)", "f.cu:3", None),
        ),
        (
            f"{TRIGGER}\n#0  load (p=0) at l.h:5\n#1  g<<<(1,1,1)>>> () at g.cu:9",
            ("g", "l.h:5", None),
        ),
    ],
)
def test_the_forms_of_cuda_gdbs_output(output, reading):
    assert gpu_faults.read(output) == (reading[0], "Warp MMU Fault", *reading[1:])
    assert gpu_faults.read("Opening GPU coredump: x\nFailed to read core file") == (None,) * 4
