"""A new place to run takes one new file and one line in `BACKENDS`."""

import json
import shutil
import sys

import pytest

from harness.backends.backend import ContainerUse, find_backend
from harness.scenario.options import BACKENDS
from tests.support import REPOSITORY, execute

NEW_FILE = """
import os
from contextlib import contextmanager

from harness.backends.backend import Backend, Reservation
from harness.backends.host.ports import free_block
from harness.backends.local import LocalRuntime
from harness.core.plan import Allocation


class SpareRuntime(LocalRuntime):
    name = "spare"


class SpareBackend(Backend):
    def capacity(self):
        return 1

    def share(self, case):
        return 1

    @contextmanager
    def reserve(self, needs):
        port, cores = free_block(), sorted(os.sched_getaffinity(0))
        allocation = Allocation(self.device, [], cores, [port, port + 1, port + 2], served_name="")
        yield Reservation(allocation, SpareRuntime())
"""
REGISTRATION = '    "spare": "harness.backends.spare:SpareBackend",\n'


@pytest.fixture(scope="module")
def extended_package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(REPOSITORY / "harness", folder / "harness")
    (package / "backends/spare.py").write_text(NEW_FILE)
    options, table = package / "scenario/options.py", "\nBACKENDS = {\n"
    options.write_text(options.read_text().replace(table, table + REGISTRATION))
    return folder


@pytest.fixture
def scenario(bench, extended_package, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(extended_package))
    return str(bench.scenario())


@pytest.mark.parametrize("front", ["command", "pytest", "settings", "api"])
def test_a_case_runs_on_a_new_back_end(bench, scenario, front):
    call = f"{scenario!r}, runtime='spare', device='cpu', vllm='python:{bench.double}'"
    commands = {
        "command": bench.command("run", scenario, "--runtime", "spare"),
        "pytest": bench.pytest_command(scenario, "--vllm-runtime", "spare"),
        "settings": bench.command("run", scenario),
        "api": [sys.executable, "-c", f"import harness; harness.run_scenario({call})"],
    }
    if front == "settings":
        (bench.folder / "pyproject.toml").write_text('[tool.vllm-harness]\nruntime = "spare"\n')
    done = execute(*commands[front])
    assert done.returncode == 0, done.stdout + done.stderr
    (manifest,) = bench.folder.glob("results/2*/*/manifest.json")
    assert json.loads(manifest.read_text())["runtime"] == "spare"
    assert json.loads(manifest.with_name("verdict.json").read_text())["outcome"] == "passed"


def test_doctor_asks_a_new_back_end_and_not_this_host(bench, scenario):
    done = execute(*bench.command("doctor", "--quick", "--json", "--runtime", "spare"))
    lines = {line["name"]: line["detail"] for line in json.loads(done.stdout)["checks"]}
    assert lines["spare"] == "room for 1 case at once"
    assert not lines.keys() & {"device", "docker", "leases"}


def test_a_new_back_end_refuses_an_image(bench, scenario):
    done = execute(*bench.command("run", scenario, "--runtime", "spare", "--vllm", "image:any"))
    assert (done.returncode, "cannot use the spare runtime" in done.stderr) == (2, True)


def test_the_built_in_back_ends_are_found_by_name():
    found = {name: find_backend(name) for name in (None, *BACKENDS)}
    traits = {name: (backend.is_this_host, backend.containers) for name, backend in found.items()}
    expected = {
        None: (True, ContainerUse.FOR_IMAGES),
        "docker": (True, ContainerUse.ALWAYS),
        "local": (True, ContainerUse.NEVER),
        "slurm": (False, ContainerUse.NEVER),
    }
    assert expected.items() <= traits.items()
