"""The kernels and compilers that vLLM's image has and an environment may lack."""

import os

import pytest

from fixtures.bundles import publish_wheel
from fixtures.cuda_wheels import cuda_environment, publish_torch, publish_vllm
from fixtures.logs import API_FRAMES, started, traceback
from harness.backends.agent.supervisor.cuda import missing_tools
from harness.core.compat.builds import kernel_notes
from harness.targets import additions
from harness.targets.resolve import Resolver
from tests.support import diagnose, recorded

FLASHINFER = {"flashinfer-python": "0.7.6"}
WHOLE = FLASHINFER | {"flashinfer-cubin": "0.7.6", "flashinfer-jit-cache": "0.7.6+cu130"}
NO_TOOLS = {"CC": "/nowhere/gcc", "CUDA_HOME": "/nowhere"}
NO_HEADERS = "a.c:5:10: fatal error: Python.h: No such file or directory"
GCC_FAILS = """
import subprocess, sys
print({line!r}, file=sys.stderr, flush=True)
raise subprocess.CalledProcessError(1, ["/usr/bin/gcc", "/tmp/a/cuda_utils.c"])
"""


@pytest.fixture
def kernel_index(site, monkeypatch):
    url = os.environ["PIP_INDEX_URL"].replace("/pypi", "/flashinfer")
    monkeypatch.setattr(additions, "_INDEX", url)
    publish_vllm(site / "pypi", "0.36.0", "13.2", "flashinfer-python==0.7.6")
    publish_torch(site / "pypi", "2.14.0", "13.2")
    for version in ("0.7.6", "0.8.0"):
        publish_wheel(site / "pypi", "flashinfer-python", version)
    return site / "flashinfer"


def publish_jit_cache(index, version):
    provider = "flashinfer-jit-cache-sm90a"
    for variant in ("cu130", "cu134"):
        publish_wheel(index / variant, provider, f"{version}+{variant}")
        needs = (f"{provider}=={version}+{variant}",)
        publish_wheel(index / variant, "flashinfer-jit-cache", f"{version}+{variant}", needs)


def flashinfer_of(bench, **options):
    target, _ = Resolver(bench.settings(vllm="0.36.0", **options), "cuda").resolve()
    return {n.removeprefix("flashinfer-"): v for n, v in target.packages.items() if "flash" in n}


@pytest.mark.slow
def test_a_wheel_gets_both_of_flashinfers_wheels_or_neither(bench, kernel_index, monkeypatch):
    assert flashinfer_of(bench) == {"python": "0.7.6"}
    publish_jit_cache(kernel_index, "0.7.6")
    assert flashinfer_of(bench) == {"python": "0.7.6"}
    publish_wheel(kernel_index, "flashinfer-cubin", "0.7.6")
    whole = {"python": "0.7.6", "cubin": "0.7.6"}
    whole |= dict.fromkeys(("jit-cache", "jit-cache-sm90a"), "0.7.6+cu130")
    assert flashinfer_of(bench) == whole
    monkeypatch.setenv("UV_OFFLINE", "1")
    assert flashinfer_of(bench) == whole


@pytest.mark.slow
def test_the_kernels_follow_a_flashinfer_that_was_added(bench, site, kernel_index):
    publish_jit_cache(kernel_index, "0.8.0")
    publish_wheel(site / "pypi", "flashinfer-cubin", "0.8.0")
    found = flashinfer_of(bench, additions=["flashinfer-python==0.8.0"])
    assert (found["cubin"], found["jit-cache"]) == ("0.8.0", "0.8.0+cu130")


@pytest.mark.parametrize(
    ("version", "packages", "tools", "words"),
    [
        ("0.36.0", WHOLE, ["nvcc"], None),
        ("0.36.0", {}, [], "no FlashInfer"),
        ("0.36.0", FLASHINFER, ["nvcc"], "turns FlashInfer off"),
        ("0.36.0", FLASHINFER, [], "without the image's flashinfer-cubin and flashinfer-jit-cache"),
        ("0.36.0", WHOLE | {"flashinfer-cubin": "0.7.3"}, [], "the image's flashinfer-cubin"),
        ("0.19.1", WHOLE, [], "no DeepGEMM"),
        ("0.10.0", FLASHINFER, ["nvcc"], None),
    ],
)
def test_how_an_environment_differs_from_the_image(version, packages, tools, words):
    notes = kernel_notes(version, packages, tools)
    assert [words in note for note in notes] == ([True] if words else [])


def test_tools_are_looked_for_where_triton_and_flashinfer_look(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path / "include"))
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    env = {"PATH": str(tmp_path / "bin"), "CUDA_HOME": str(tmp_path)}
    assert missing_tools(env) == ["C compiler", "Python.h", "nvcc"]
    for name in ("bin/clang", "bin/nvcc", "include/Python.h"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch(0o755)
    assert missing_tools(env) == []
    assert missing_tools(env | NO_TOOLS) == ["C compiler", "nvcc"]


def test_a_pass_says_what_was_missing(bench, simulate_gpus, capsys):
    simulate_gpus(2)
    vllm = cuda_environment(bench.folder / "env", "13.0", flashinfer_python="0.7.6")
    verdict = bench.run(options={"vllm": vllm, "device": "cuda"}, env=NO_TOOLS).verdict
    assert verdict.outcome == "passed"
    said = "\n".join(verdict.stand_ins)
    for words in ("kernels: vLLM turns FlashInfer off", "compiler: no C compiler", "no nvcc"):
        assert words in said
    assert "Warning: no C compiler" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("is_own", [True, False])
def test_the_doctor_only_warns(bench, site, simulate_gpus, ask, monkeypatch, is_own):
    simulate_gpus(2)
    for name, value in NO_TOOLS.items():
        monkeypatch.setenv(name, value)
    vllm = cuda_environment(bench.folder / "env", "13.0") if is_own else "0.36.0"
    found = ask("doctor", "--quick", "--device", "cuda", "--vllm", vllm)
    (check,) = (check for check in found.checks if check["name"] == "kernels")
    assert (found.code, check["status"]) == (0, "warning")
    assert "Install gcc" in check["detail"]
    assert ("no FlashInfer" in check["detail"]) == is_own


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "outcome"),
    [
        (
            GCC_FAILS.format(line=NO_HEADERS),
            "error",
        ),
        (GCC_FAILS.format(line="a.c:5:10: error: expected ';'"), "failed"),
        ("raise RuntimeError('Failed to find C compiler. Please specify via CC')", "error"),
    ],
    ids=["no-headers", "bad-source", "no-compiler"],
)
def test_a_missing_compiler_is_the_machines_error(bench, flaw, outcome):
    vllm = cuda_environment(bench.folder / "env", "13.0", flaw)
    verdict = bench.run("uses-torch", {"vllm": vllm}).verdict
    assert verdict.outcome == outcome
    assert any("python3-dev" in step for step in verdict.next_steps) == (outcome == "error")


@pytest.mark.parametrize(
    ("said", "outcome"),
    [
        ("sh: 1: /usr/local/cuda/bin/nvcc: not found", "error"),
        ("a.cu(3): error: no", "failed"),
    ],
)
def test_ninjas_output_tells_the_machine_from_the_source(said, outcome):
    lines = traceback("RuntimeError: Ninja build failed. Ninja output:", API_FRAMES)
    lines += ["[1/2] /usr/local/cuda/bin/nvcc -c a.cu", "FAILED: a.o", said]
    assert diagnose([*started(), *lines]).outcome == outcome


def test_a_compilers_complaint_alone_fails_nothing():
    assert diagnose([*started(), NO_HEADERS]).root_cause is None


def test_a_toolkit_without_its_headers_is_the_machines_error():
    verdict = diagnose(recorded("sim-0.36.0-tp1-no-curand"))
    assert (verdict.outcome, "curand.h" in verdict.root_cause.message) == ("error", True)
