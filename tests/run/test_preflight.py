import json
import zipfile

import pytest

from fixtures.bundles import add_torch, make_environment
from fixtures.cuda_wheels import build_libcuda
from harness.analysis.checks.preflight import _nccl_takes
from harness.cli import machine as doctor_command
from harness.cli.main import main
from harness.doctor import self_test
from harness.scenario.cases import load_cases
from tests.support import cause, judge_again

pytestmark = pytest.mark.usefixtures("_short_waits")
BROKEN_GLOO = """
def _refuse(*_, **__):
    raise RuntimeError("Gloo connectFullMesh failed")
distributed.init_process_group = _refuse
"""
NEEDS_CUDA_13 = """
version.cuda = "13.0"
def _refuse(_):
    raise RuntimeError("CUDA error: the driver is too old")
cuda.set_device = _refuse
"""


@pytest.fixture
def target(tmp_path):
    def make(flaw, name="target"):
        return f"python:{add_torch(make_environment(tmp_path / name, '0.32.0'), flaw)}"

    return make


@pytest.fixture
def doctor(bench, capfd):
    def run(*arguments):
        code = main(bench.command("doctor", "--json", *arguments)[1:])
        checks = json.loads(capfd.readouterr().out)["checks"]
        return code, {check["name"]: f"{check['status']}: {check['detail']}" for check in checks}

    return run


@pytest.mark.slow
def test_a_wrong_interface_of_the_hosts_blames_the_machine(bench, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    attempt = bench.run("uses-torch")
    verdict = attempt.verdict
    assert (verdict.outcome, verdict.checks["startup"]) == ("error", "error")
    assert "GLOO_SOCKET_IFNAME=nowhere0 does not fit" in verdict.root_cause.message
    assert verdict.next_steps[0].startswith("Unset GLOO_SOCKET_IFNAME, or set it to one of lo")
    assert "Unable to find address" in verdict.consequences[0].message
    assert {"rank0.log", "rank1.log"} <= {f.name for f in attempt.folder.glob("preflight/ranks/*")}
    assert judge_again(attempt.folder) == verdict


@pytest.mark.parametrize("hosts", ["lo", "nowhere1"])
@pytest.mark.slow
def test_one_of_the_scenarios_does_not(bench, monkeypatch, hosts):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", hosts)
    verdict = bench.run("uses-torch", env={"GLOO_SOCKET_IFNAME": "nowhere0"}).verdict
    assert (verdict.outcome, verdict.preflight.passed) == ("failed", hosts == "lo")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "words"),
    [(BROKEN_GLOO, "nothing points at the machine"), ("raise ImportError", "in importing torch")],
)
def test_a_broken_torch_stays_failed(bench, target, flaw, words):
    verdict = bench.run("uses-torch", {"vllm": target(flaw)}).verdict
    assert (verdict.outcome, words in verdict.preflight.summary) == ("failed", True)


@pytest.mark.parametrize(("flaw", "outcome"), [("", "failed"), (BROKEN_GLOO, "error")])
@pytest.mark.slow
def test_a_known_good_target_decides(bench, target, flaw, outcome):
    options = {"vllm": target(BROKEN_GLOO), "known_good": target(flaw, "good")}
    attempt = bench.run("uses-torch", options)
    assert attempt.verdict.outcome == outcome
    assert options["known_good"] in attempt.verdict.preflight.summary


@pytest.mark.slow
def test_another_failure_in_startup_gets_no_preflight(bench):
    attempt = bench.run("exception:1:startup")
    assert (cause(attempt)[0], attempt.verdict.preflight) == ("python-exception", None)
    assert not (attempt.folder / "preflight").exists()


@pytest.mark.slow
def test_doctor_reduces_across_nodes_and_gives_the_fix(doctor, monkeypatch):
    code, checks = doctor("--share-gpu")
    assert (code, "ok: a plain all-reduce (gloo, 2 ranks) works" in checks["all-reduce"]) == (
        0,
        True,
    )
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    code, checks = doctor("--self-test")
    assert (code, "the machine is at fault" in checks["all-reduce"]) == (3, True)
    assert checks["self-test"] == "warning: not tried, for the error of all-reduce"
    assert "all-reduce" not in doctor("--quick")[1]


@pytest.mark.slow
def test_a_driver_too_old_for_the_target(bench, doctor, target, simulate_gpus, monkeypatch):
    simulate_gpus(2)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_libcuda(bench.folder, 12040)))
    _, checks = doctor("--device", "cuda", "--vllm", target(NEEDS_CUDA_13))
    assert "supports CUDA 12.4, and the target needs 13.0. Upgrade" in checks["all-reduce"]
    (manifest,) = bench.folder.glob("results/doctor/*/all-reduce/preflight/manifest.json")
    assert json.loads(manifest.read_text())["nodes"][0]["env"]["NCCL_DEBUG"] == "INFO"


@pytest.mark.slow
def test_the_self_test_fails_where_a_fault_goes_unseen(bench, doctor, monkeypatch):
    def planted_case(name, fault, *_):
        faults = "hang:1:load" if fault == "hang" else ""
        return load_cases(bench.scenario(faults, timeouts={"stall": 0.5, "shutdown": 0.5}))[0]

    monkeypatch.setattr(self_test, "planted_case", planted_case)
    code, checks = doctor("--self-test")
    assert (code, checks["graph"]) == (3, "warning: not tried: a kernel's fault needs a GPU")
    assert checks["hang"].startswith("warning: caught on rank 1, but not traced")
    assert checks["leak"].startswith("error: the planted fault was not caught")


@pytest.mark.parametrize(
    ("setting", "taken"),
    [
        ("eth", "eth0 eth10"),
        ("=eth1", ""),
        ("=eth0,lo", "lo eth0"),
        ("^eth", "lo"),
        ("^=eth0", "lo eth10"),
    ],
)
def test_nccls_names_for_interfaces(setting, taken):
    assert [name for name in ("lo", "eth0", "eth10") if _nccl_takes(setting, name)] == taken.split()


@pytest.fixture
def gpu_test(bench, doctor, simulate_gpus, monkeypatch):
    """With the double, whose only kernel fault is one that it is told to have."""
    simulate_gpus(1)
    planted = bench.scenario("kernel:1:load print-env", parallel={"tp": 2}, mode="eager")
    monkeypatch.setattr(self_test, "planted_case", lambda *_: load_cases(planted)[0])
    monkeypatch.setattr(self_test, "_OF_THE_GPU_TEST", ("dp2_ep[graph]", "graph", "offline"))
    return lambda file="gpu.zip": doctor("--gpu-test", file, "--device", "cuda")


@pytest.mark.slow
def test_the_gpu_test_leaves_redacted_recordings_that_can_be_judged(bench, gpu_test, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada-lovelace")
    monkeypatch.setenv("HF_TOKEN", "hf_" + "k" * 34)
    _, checks = gpu_test()
    assert [checks[name][:10] for name in ("dp2_ep[graph]", "offline")] == ["ok: passed"] * 2
    assert list(bench.folder.glob("results/doctor/*/case-eager/dumps/*"))
    with zipfile.ZipFile("gpu.zip") as packed:
        packed.extractall("unpacked")
        content = b"".join(map(packed.read, packed.namelist()))
    assert [x for x in (b"ada-lovelace", b"k" * 34, b"\x7fELF") if x in content] == []
    listed = json.loads((bench.folder / "unpacked/doctor.json").read_text())["checks"]
    assert [check["name"] for check in listed] == [*checks]
    assert judge_again(bench.folder / "unpacked/dp2_ep-graph").outcome == "passed"
    root = judge_again(bench.folder / "unpacked/case-eager").root_cause
    assert (root.kind, root.rank) == ("illegal-memory-access", 1)


def test_the_gpu_test_keeps_to_its_time_and_is_then_red(bench, gpu_test, monkeypatch):
    monkeypatch.setattr(doctor_command, "_GPU_TEST_SECONDS", 0.001)
    code, checks = gpu_test()
    assert (code, checks["offline"]) == (3, "error: not tried, since the time had run out")
    assert zipfile.is_zipfile("gpu.zip")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["pyproject.toml", "--device", "cuda"], "exists already"),
        (["nowhere/gpu.zip", "--device", "cuda"], "cannot write to the folder nowhere"),
        (["gpu.zip", "--device", "cpu"], "needs the cuda device"),
    ],
)
def test_the_gpu_test_refuses_before_it_takes_the_gpu(bench, capfd, arguments, words):
    (bench.folder / "pyproject.toml").write_text("")
    assert main(bench.command("doctor", "--gpu-test", *arguments)[1:]) == 2
    assert words in capfd.readouterr().err
