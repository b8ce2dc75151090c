"""The build that fits the NVIDIA driver, with real uv against indexes on loopback."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fixtures.cuda_wheels import build_libcuda, cuda_environment, publish_torch, publish_vllm
from harness.backends.base import SUPERVISOR_FOLDER, supervisor_command
from harness.backends.local import LocalRuntime
from harness.backends.survey import allocation_from, require_drivers
from harness.core import cache
from harness.core.compat.builds import cuda_of_driver
from harness.core.errors import MachineError, UnavailableError
from harness.core.target import Target
from harness.core.target_spec import parse_spec
from harness.run import preparer
from harness.run.placement import PreparedCase
from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.targets import wheels
from harness.targets.containers import Containers
from harness.targets.models import ReadyModel
from harness.targets.nvidia_driver import (
    Driver,
    DriverError,
    driver_for,
    require_runs,
    variants_for,
)
from harness.targets.resolve import Resolver

COMMIT = "0123456789abcdef0123456789abcdef01234567"
OLD, NEW = Driver("12.8", "GPU-0"), Driver("13.0", "GPU-0")
OLD_IN_A_DATACENTER = replace(OLD, has_datacenter_gpu=True)
TOO_OLD = "the driver supports CUDA 12.8, and"


@pytest.fixture
def old_driver(simulate_gpus):
    nvml = simulate_gpus(2)
    nvml.driver, nvml.cuda = "570.133.20", 12080
    return nvml


@pytest.fixture
def torches(site, monkeypatch):
    """PyPI's torch is for CUDA 13.0, and PyTorch's own indexes are folders."""
    publish_torch(site / "pypi", "2.14.0", "13.0")
    for variant, cuda in {"cu129": "12.9", "cu132": "13.2"}.items():
        publish_torch(site / variant, f"2.14.0+{variant}", cuda)
    run_uv, url = wheels.run_uv, os.environ["PIP_INDEX_URL"].removesuffix("/pypi")

    def on_loopback(doing, *words, **keys):
        words = list(words)
        if "--torch-backend" in words:
            at = words.index("--torch-backend")
            if words[at + 1] != "cu139":  # which uv refuses before it asks any index
                words[at : at + 2] = ["--index", f"{url}/{words[at + 1]}"]
        run_uv(doing, *words, **keys)

    monkeypatch.setattr(wheels, "run_uv", on_loopback)


def resolve(bench, vllm, driver):
    return Resolver(bench.settings(vllm=vllm), "cuda").resolve(driver)[0]


@pytest.mark.parametrize(
    ("vllm", "driver", "in_image", "variants"),
    [
        ("0.36.0", NEW, False, [None]),
        ("0.36.0", Driver(), False, [None]),
        ("0.19.1", OLD, False, [None]),
        ("0.20.0", OLD, False, ["cu129"]),
        ("0.32.0", OLD_IN_A_DATACENTER, True, ["cu129"]),
        ("0.32.0", NEW, False, [None]),
        (COMMIT, OLD, False, ["cu129", None]),
        ("0.33.0", OLD_IN_A_DATACENTER, True, [None]),
        ("nightly", replace(OLD, is_replaced=True), False, [None]),
        ("0.33.0", OLD_IN_A_DATACENTER, False, None),
        ("0.33.0", OLD, True, None),
        ("nightly", OLD, False, None),
        ("0.26.0", Driver("11.4"), False, None),
    ],
)
def test_the_builds_that_are_tried(vllm, driver, in_image, variants):
    if variants:
        assert variants_for(parse_spec(vllm), driver, in_image) == variants
    else:
        with pytest.raises(DriverError, match=r"needs 13\. Upgrade the driver to 580 or later"):
            variants_for(parse_spec(vllm), driver, in_image)


@pytest.mark.parametrize("vllm", ["0.33.0", "latest", "nightly", None, "python"])
def test_a_mismatch_is_an_error_before_any_download(bench, site, old_driver, monkeypatch, vllm):
    publish_vllm(site / "pypi", "0.33.0", "13.0")
    publish_vllm(site / "wheels/nightly/cu129", "0.32.1.dev1+g0123.cu129", "13.0")  # left behind
    monkeypatch.setattr(preparer, "prepare_model", None)
    vllm = cuda_environment(bench.folder / "env", "13.0") if vllm == "python" else vllm
    verdict = bench.run(options={"vllm": vllm, "device": "cuda"}).verdict
    assert (verdict.outcome, verdict.root_cause.kind) == ("error", "machine")
    assert TOO_OLD in verdict.root_cause.message
    assert "--vllm 0.32.0 is the last" in verdict.root_cause.message
    assert cache.entries("environments") == []


def test_a_driver_runs_a_newer_minor_version(bench):
    assert resolve(bench, cuda_environment(bench.folder / "env", "13.2"), NEW).cuda == "13.2"


@pytest.mark.parametrize(
    "env", [{"VLLM_ENABLE_CUDA_COMPATIBILITY": "True"}, {"LD_LIBRARY_PATH": "/opt/compat"}]
)
def test_a_scenario_with_its_own_libcuda_is_not_refused_with_the_others(bench, old_driver, env):
    vllm = cuda_environment(bench.folder / "env", "13.0")
    session = Session(bench.settings(vllm=vllm, device="cuda"))
    (plain,), (own,) = load_cases(bench.scenario()), load_cases(bench.scenario(name="o", env=env))
    session.begin([plain, own])
    with pytest.raises(DriverError):
        session.prepare(plain)
    assert session.prepare(own).target.cuda == "13.0"


@pytest.mark.slow
def test_each_driver_gets_its_own_environment_of_a_release(bench, site, torches, old_driver):
    publish_vllm(site / "pypi", "0.32.0", "13.0")
    publish_vllm(site / "wheels/0.32.0/cu129", "0.32.0+cu129", "13.0")
    assert resolve(bench, "0.32.0", NEW).cuda == "13.0"
    attempt = bench.run(options={"vllm": "0.32.0", "device": "cuda"})
    target = attempt.manifest["target"]
    assert (attempt.verdict.outcome, target["spec"]) == ("passed", "0.32.0")
    assert (target["version"], target["cuda"]) == ("0.32.0+cu129", "12.9")
    assert any(note.startswith("build: cu129, since") for note in attempt.verdict.stand_ins)
    assert resolve(bench, "0.32.0", NEW).variant is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "main", "driver", "torch"),
    [
        ("0.36.1.dev1+g0123", "13.2", NEW, "13.2"),
        ("0.36.1.dev1+g0123", "13.2", Driver(), "13.2"),
        ("0.18.1.dev1+g0123", "12.9", NEW, "12.9"),
        ("0.11.1.dev1+g0123.cu129", "12.8", NEW, "12.9"),
        ("0.40.1.dev1+g0123", "13.9", NEW, "13.0"),
    ],
)
def test_torch_goes_by_the_wheel_not_the_driver(bench, site, torches, version, main, driver, torch):
    publish_vllm(site / "wheels/nightly", version, main)
    assert resolve(bench, "nightly", driver).cuda == torch


@pytest.mark.slow
def test_a_torch_of_another_major_version_is_never_kept(bench, site, torches):
    publish_vllm(site / "pypi", "0.19.1", "12.9")
    with pytest.raises(UnavailableError, match=r"built for CUDA 12.9, but the torch .* for 13.0"):
        resolve(bench, "0.19.1", NEW)
    assert cache.entries("environments") == []


@pytest.mark.slow
def test_a_commit_on_an_old_driver(bench, site, torches):
    alias, variant, without = (letter * 40 for letter in "abc")
    publish_vllm(site / "wheels" / alias / "cu129", "0.18.1.dev1+gaaaa", "12.9")
    publish_vllm(site / "wheels" / variant / "cu129", "0.30.1.dev1+gbbbb.cu129", "13.0")
    publish_vllm(site / "wheels" / without, "0.34.1.dev1+gcccc", "13.0")
    found = [resolve(bench, commit, OLD) for commit in (alias, variant)]
    assert [(one.cuda, one.variant) for one in found] == [("12.9", None), ("12.9", "cu129")]
    with pytest.raises(DriverError, match=r"vLLM 0.34.1.dev1\+gcccc needs 13"):
        resolve(bench, without, OLD)
    assert len(cache.entries("environments")) == 2


@pytest.mark.slow
def test_a_search_never_calls_a_build_bad_for_the_driver(bench, old_driver, ask):
    names = [cuda_environment(bench.folder / cuda, cuda) for cuda in ("12.8", "13.0", "12.9")]
    command = 'case "$VLLM_HARNESS_TARGET" in *12.8*) exit 0;; esac; exit 1'
    ask("bisect", "--device", "cuda", "--run", command, "--versions", ",".join(names))
    (journal,) = bench.folder.rglob("journal.jsonl")
    rows = map(json.loads, journal.read_text().splitlines())
    (trial,) = (row for row in rows if "/13.0" in row.get("candidate", ""))
    assert (trial["result"], TOO_OLD in trial["reason"]) == ("untestable", True)


@pytest.mark.parametrize(
    ("vllm", "driver", "tags", "outcome"),
    [
        ("0.32.0", OLD, ["v0.32.0-cu129"], "image"),
        ("0.36.0", OLD, [], "refused"),
        ("0.36.0", OLD_IN_A_DATACENTER, ["v0.36.0"], "image"),
        (COMMIT, OLD, [f"cu129-nightly-{COMMIT}"], "wheel"),
        ("0.35.0", NEW, ["v0.35.0"], "wheel"),
        ("0.35.0", OLD_IN_A_DATACENTER, ["v0.35.0"], "refused"),
    ],
)
def test_the_images_that_are_pulled(bench, monkeypatch, vllm, driver, tags, outcome):
    """Commits have no image, and the container toolkit refuses that of 0.35.0."""
    pulled = []

    def refuse(*_):
        raise MachineError("requirement error: unsatisfied condition: cuda>=13.2")

    def pull(_, spec, name):
        pulled.append(name.partition(":")[2])
        if vllm == COMMIT:
            raise UnavailableError("no image")
        cuda = "13.2" if vllm == "0.35.0" else None
        target = Target("image", vllm, "python3", "vllm", {}, name, "id", cuda=cuda)
        return target, SimpleNamespace(run_python=refuse)

    monkeypatch.setattr("harness.backends.docker.engine.connect", lambda: None)
    monkeypatch.setattr(Containers, "image_target", pull)
    monkeypatch.setattr(wheels, "official_environment", lambda *_: bench.double / "bin/python")
    try:
        found = "image" if resolve(bench, vllm, driver).image_id else "wheel"
    except DriverError:
        found = "refused"
    assert (pulled, found) == (tags, outcome)


@pytest.mark.parametrize(
    ("libcuda", "error", "switch", "refusal"),
    [
        (13000, 0, "", None),
        (12080, 0, "1", None),
        (12080, 0, "0", "loads no forward-compatibility library"),
        (13000, 804, "", "fails here with error 804"),
    ],
)
def test_an_image_is_judged_by_its_own_libcuda(
    tmp_path, monkeypatch, libcuda, error, switch, refusal
):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_libcuda(tmp_path, libcuda, error)))
    monkeypatch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", switch)
    target = Target("image:mine", "0.36.0", sys.executable, "vllm", {}, "mine", "id", cuda="13.0")
    try:
        require_runs(target, LocalRuntime(), OLD)
        said = None
    except DriverError as refused:
        said = str(refused)
    assert refusal in said if refusal else said is None


@pytest.mark.parametrize(
    ("vllm", "status", "words"),
    [
        ("latest", "error", f"{TOO_OLD} vLLM latest needs 13. Upgrade the driver to 580"),
        ("0.32.0", "ok", "as its cu129 build"),
        ("0.19.1", "ok", "unless it is cached"),
        (COMMIT, "warning", "the run checks that CUDA 12.8 is enough"),
        ("python", "error", "needs 13.0"),
    ],
)
def test_the_quick_doctor_knows_the_driver(bench, site, old_driver, ask, vllm, status, words):
    vllm = cuda_environment(bench.folder / "env", "13.0") if vllm == "python" else vllm
    found = ask("doctor", "--quick", "--device", "cuda", "--vllm", vllm)
    (check,) = (check for check in found.checks if check["name"] == "target")
    assert (check["status"], found.code) == (status, 3 if status == "error" else 0)
    assert words in check["detail"]


@pytest.mark.parametrize(("name", "is_datacenter"), [("NVIDIA L4", True), ("GeForce 4090", False)])
def test_the_driver_of_this_host(bench, old_driver, name, is_datacenter):
    old_driver.name = name
    assert driver_for(bench.settings(), "cuda") == Driver("12.8", "GPU-0abc", is_datacenter)
    assert driver_for(bench.settings(), "cpu") == Driver()


def test_under_slurm_the_submitting_hosts_driver_does_not_count(bench, old_driver, monkeypatch):
    settings = bench.settings(runtime="slurm")
    assert driver_for(settings, "cuda") == Driver()
    monkeypatch.setenv("UV_CUDA_DRIVER_VERSION", "570.133.20")
    assert driver_for(settings, "cuda") == Driver("12")
    assert [cuda_of_driver(one) for one in ("470.1", "580.1", "latest")] == ["11", None, None]


def test_a_jobs_node_reports_its_driver_and_compilers(bench):
    tool = bench.folder / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '0, GPU-0, 81920, 0, 570.1, 9.0, Simulated GPU'\n")
    tool.chmod(0o755)
    asked = {"addresses": {"n1": ""}, "wants_gpus": True, "in_private_shm": [], "port_blocks": 1}
    asked["search_paths"] = {"CUDA_HOME": "/nowhere"}
    command = supervisor_command(sys.executable, str(SUPERVISOR_FOLDER.parent), "survey")
    env = {"SLURMD_NODENAME": "n1", "PATH": bench.folder}
    env["LD_LIBRARY_PATH"] = build_libcuda(bench.folder, 12080)
    printed = subprocess.check_output([*command, json.dumps(asked)], env=env, text=True)
    reports = [json.loads(printed.removeprefix("survey "))]
    assert {"C compiler", "nvcc"} <= set(allocation_from(reports, 1, "7").missing_tools)

    (case,) = load_cases(bench.scenario())
    target = Target("0.36.0", "0.36.0", "python", "vllm", {}, cuda="12.9")
    prepared = PreparedCase(case, target, None, ReadyModel("", "", True))
    require_drivers(reports, prepared.needs())
    with pytest.raises(MachineError, match=f"node n1: {TOO_OLD} .* UV_CUDA_DRIVER_VERSION=570.1,"):
        require_drivers(reports, replace(prepared.needs(), target=replace(target, cuda="13.0")))
