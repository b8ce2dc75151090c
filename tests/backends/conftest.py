"""The places where cases run, each set up with its real services."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import psutil
import pytest

from fixtures.apptainer import VARIABLES, double_as_files, require_apptainer
from fixtures.kubernetes import private_kubernetes
from fixtures.kubernetes.project import NEW, project_on
from fixtures.slurm import private_slurm
from fixtures.ssh import HOSTS, private_hosts
from tests.support import wait_until


@dataclass
class Place:
    """What the contract has to know of a back end. Its other settings are in pyproject.toml."""

    runtime: str
    left: Callable[[], list] = list  # what runs have left there, beside the double's processes
    options: dict = field(default_factory=dict)  # such as an image as `vllm`


@pytest.fixture(scope="session")
def cluster():
    with private_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster, bench, monkeypatch):
    for name, value in cluster.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("DOUBLE_GPU_MEMORY", str(bench.folder / "gpu-memory"))
    yield cluster
    left = cluster.live_jobs()
    cluster.clear()
    assert left == []


@pytest.fixture(scope="session")
def ssh_hosts(double):
    with private_hosts(double) as hosts:
        yield hosts


@pytest.fixture
def hosts(ssh_hosts, bench, monkeypatch):
    monkeypatch.setenv("PATH", ssh_hosts.variables["PATH"])
    (bench.folder / "pyproject.toml").write_text(ssh_hosts.table(runtime="ssh"))
    yield ssh_hosts
    for host in HOSTS:
        ssh_hosts.link(host, "up")
        ssh_hosts.export(host)
    wait_until(lambda: ssh_hosts.left() == [], 20)


@pytest.fixture(scope="session")
def kubernetes():
    with private_kubernetes() as cluster:
        yield cluster


@pytest.fixture
def pods(kubernetes, bench, monkeypatch):
    with project_on(kubernetes, bench, monkeypatch) as project:
        yield project


@pytest.fixture
def on_kubernetes(pods):
    return Place("kubernetes", pods.cluster.left, {"vllm": NEW})


@pytest.fixture
def apptainer(bench, monkeypatch):
    require_apptainer()
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def image_files(tmp_path_factory):
    require_apptainer()
    return double_as_files(tmp_path_factory.mktemp("images"), "0.32.0")


@pytest.fixture
def sif(image_files, apptainer):
    return image_files[0]


@pytest.fixture
def on_apptainer(apptainer, bench):
    return Place("apptainer", partial(_containers_of, bench))


@pytest.fixture
def on_slurm_in_apptainer(slurm, sif, bench):
    (bench.folder / "pyproject.toml").write_text(
        '[tool.vllm-harness]\nslurm-containers = "apptainer"\n'
    )
    return Place("slurm", slurm.live_jobs, {"vllm": f"image:{sif}"})


def _containers_of(bench):
    """Apptainer's own processes, which have a container's mounts in their variables."""
    found = (
        one for one in psutil.process_iter(["name", "environ"]) if one.info["name"] == "starter"
    )
    return [one for one in found if str(bench.folder) in str(one.info["environ"])]


@pytest.fixture
def on_local():
    return Place("local")


@pytest.fixture
def on_docker(docker_client):
    def left():
        listed = docker_client.api.containers(all=True, filters={"label": "vllm-harness"})
        return [one for one in listed if "contract" in one["Labels"].get("vllm-harness.node", "")]

    return Place("docker", left)


@pytest.fixture
def on_slurm(slurm):
    return Place("slurm", slurm.live_jobs)


@pytest.fixture
def on_ssh(hosts):
    return Place("ssh", hosts.left)
