"""The test double in real Apptainer, on this host and under real Slurm. Pyxis is a stand-in."""

import io
import os
import re
import tarfile

import pytest

from fixtures.apptainer import write_pyxis
from fixtures.bundles import publish_wheel
from fixtures.registry import PASSWORD
from tests.support import ALL_PASSED, cause, events

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("apptainer")]

PATCH = """\
--- /dev/null
+++ b/vllm/added.py
@@ -0,0 +1 @@
+WORD = "patched"
"""
SHOW = """
import importlib.metadata as metadata, os, resource, sys
import vllm.added
print("has", vllm.added.WORD, metadata.version("extra"), resource.getrlimit(resource.RLIMIT_NOFILE))
open(os.path.expanduser("~/written"), "w")
print("sees", os.path.exists(sys.argv[1]), os.access("/data/file", os.W_OK), flush=True)
os.execvp("vllm", ["vllm", "serve", *sys.argv[2:]])
"""


def log_of(attempt):
    return (attempt.folder / "combined.log").read_text()


def variables(attempt, name):
    return set(re.findall(rf"env {name}=(.*)", log_of(attempt)))


def set_up(bench, **keys):
    rows = "".join(f'{key.replace("_", "-")} = "{value}"\n' for key, value in keys.items())
    with (bench.folder / "pyproject.toml").open("a") as file:
        file.write(rows if file.tell() else f"[tool.vllm-harness]\n{rows}")


def run_changed(bench, site, options):
    """Runs an image with a patch, an added package, a mount and a limit, and checks each."""
    publish_wheel(site / "pypi", "extra", "2.0")
    (bench.folder / "add.patch").write_text(PATCH)
    (data := bench.folder / "data").mkdir()
    (data / "file").touch()
    container = {"entrypoint": ["python3", "-c", SHOW, "/etc/fstab"]}  # only the host has that
    container |= {"ulimits": {"nofile": 999}, "user": 1234, "capabilities": ["IPC_LOCK"]}
    options |= {"patch": "add.patch", "additions": ["extra"], "share_compile_cache": True}
    attempt = bench.run(
        "print-env", options, container=container, mounts=[f"{data}:/data"], nodes=2
    )
    assert attempt.verdict.checks == ALL_PASSED, attempt.verdict.root_cause
    assert "has patched 2.0 (999, 999)" in log_of(attempt)
    assert "sees False False" in log_of(attempt)
    left_out = "container: runs without root, so without its user, capabilities"
    assert left_out in attempt.verdict.stand_ins
    assert variables(attempt, "OF_THE_SHELL") == set()
    return attempt


@pytest.fixture
def _busy_shell(monkeypatch):
    for name in ("OF_THE_SHELL", "APPTAINERENV_OF_THE_SHELL", "SINGULARITYENV_OF_THE_SHELL"):
        monkeypatch.setenv(name, "leaked")
    monkeypatch.setenv("APPTAINER_BIND", "/etc")


@pytest.mark.usefixtures("_busy_shell")
def test_an_image_file_takes_a_patch_and_a_package_and_nothing_of_the_shell(bench, site, sif):
    attempt = run_changed(bench, site, {"runtime": "apptainer", "vllm": f"image:{sif}"})
    assert attempt.manifest["runtime"] == "apptainer"


def test_gpus_keep_the_hosts_numbers(bench, simulate_gpus, monkeypatch):
    simulate_gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    options = {"runtime": "apptainer", "device": "cuda"}
    attempt = bench.run("print-env", options, env={"LD_LIBRARY_PATH": "/opt/lib"})
    assert attempt.verdict.checks == ALL_PASSED, attempt.verdict.root_cause
    assert variables(attempt, "CUDA_VISIBLE_DEVICES") == {"2,3"}
    assert variables(attempt, "LD_LIBRARY_PATH") == {"/opt/lib:/.singularity.d/libs"}


@pytest.mark.usefixtures("_short_waits")
def test_a_leak_is_found_and_stays_off_the_host(bench):
    attempt = bench.run("leak-shm:0", {"runtime": "apptainer"})
    assert cause(attempt) == ("resource-leak", None, "shutdown")
    assert not os.path.exists(f"/dev/shm/double-{bench.id}")


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        ({"devices": ["/dev/no-such"]}, "/dev/no-such"),
        ({"ulimits": {"nofile": -1}}, "the ulimit nofile cannot be -1"),
    ],
)
def test_what_the_host_cannot_give_is_an_error_before_any_device(bench, container, expected):
    attempt = bench.run(options={"runtime": "apptainer"}, container=container)
    assert attempt.verdict.outcome == "error"
    assert expected in attempt.verdict.root_cause.message
    assert events(attempt.folder, "placed") == []


@pytest.mark.xdist_group("slurm")
def test_under_slurm_a_release_is_its_image_with_the_jobs_gpus(bench, slurm, tags, sif):
    """--nv brings the nodes' nvidia-smi along, which here is a script for the image's shell."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.add(sif.with_name("root"), ".")
    digest = tags.push("v0.32.0", packed.getvalue())
    set_up(bench, slurm_containers="apptainer", image_repository=tags.repository)
    options = {"runtime": "slurm", "vllm": "0.32.0", "device": "cuda"}
    attempt = bench.run("print-env", options, nodes=2, parallel={"dp": 2, "tp": 2})
    assert attempt.verdict.checks == ALL_PASSED, attempt.verdict.root_cause
    assert attempt.manifest["target"]["image_digest"] == f"{tags.repository}@{digest}"
    assert variables(attempt, "SLURMD_NODENAME") == {"n1", "n2"}
    assert variables(attempt, "CUDA_VISIBLE_DEVICES") == {"0,1"}
    assert variables(attempt, "APPTAINER_NAME") == {"image.sif"}
    kept = [file for file in bench.folder.glob("results/**/*") if file.is_file()]
    assert [file for file in kept if PASSWORD.encode() in file.read_bytes()] == []


@pytest.mark.xdist_group("slurm")
@pytest.mark.usefixtures("_busy_shell")
def test_pyxis_gets_an_imported_image_and_a_dry_run_submits_nothing(
    bench, slurm, site, tags, image_files, ask, monkeypatch
):
    imports = write_pyxis(bench.folder / "pyxis", image_files[1])
    monkeypatch.setenv("PATH", f"{imports.parent}:{os.environ['PATH']}")
    set_up(bench, slurm_containers="pyxis")
    digest, name = tags.push("1", b""), f"image:{tags.repository}:1"
    dry = ("run", bench.scenario(), "--dry-run", "--device=cpu", "--runtime=slurm", "--vllm", name)
    before = slurm.jobs()
    assert (ask(*dry).code, slurm.jobs(), imports.exists()) == (0, before, False)

    run_changed(bench, site, {"runtime": "slurm", "vllm": name})
    host, path = tags.repository.split("/", 1)
    assert imports.read_text() == f"docker://{host}#{path}:{digest}\n"
    before = slurm.jobs()
    assert (ask(*dry).cases[0]["launches"][0]["version"], slurm.jobs()) == ("0.32.0", before)
