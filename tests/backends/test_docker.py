"""Against a real engine."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from unittest.mock import Mock

import pytest
from docker.errors import DockerException

from fixtures.bundles import image_archive, publish_wheel
from harness.backends.docker import containers as container
from harness.backends.docker import engine
from harness.backends.host.ports import free_block
from harness.core import cache
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.targets.eviction import keep_under
from harness.targets.resolve import Resolver
from tests.support import ALL_PASSED, COMMAND, cause, execute

DOCKER = {"runtime": "docker"}


@pytest.fixture(scope="module")
def image(docker_client):
    """Named as vLLM's own CPU image of 0.32.0 is, but in a repository of the tests."""
    repository = f"localhost/harness-test-{secrets.token_hex(4)}"
    name = f"{repository}-cpu:v0.32.0-{os.uname().machine.replace('aarch', 'arm')}"
    changes = ['ENTRYPOINT ["vllm", "serve"]', 'CMD ["--help"]']
    docker_client.api.import_image_from_data(image_archive("0.32.0"), *name.split(":"), changes)
    yield name
    docker_client.images.remove(name, force=True)


@pytest.fixture
def containers(docker_client):
    def list_ours():
        listed = docker_client.api.containers(all=True, filters={"label": "vllm-harness"})
        return [c for c in listed if c["Labels"].get("vllm-harness.node", "").startswith("boxed")]

    yield list_ours
    assert list_ours() == []


def test_an_image_runs_and_is_recorded_by_digest(bench, image, docker_client, containers):
    options = {"vllm": f"image:{image}"}
    attempt = bench.run("print-shm-size odd-bytes", options, name="boxed", shm_size="3GiB")
    assert attempt.verdict.checks == ALL_PASSED
    assert attempt.manifest["runtime"] == "docker"
    assert attempt.manifest["target"]["image_digest"] == docker_client.images.get(image).id
    log = (attempt.folder / "combined.log").read_bytes()
    assert f"/dev/shm has {3 << 30} bytes".encode() in log
    assert b"invalid \xff\xfe bytes" in log


def test_a_release_means_its_image(bench, image, containers):
    repository = image.partition("-cpu:")[0]
    table = f'[tool.vllm-harness]\nimage-repository = "{repository}"\n'
    (bench.folder / "pyproject.toml").write_text(table)
    attempt = bench.run(options={"vllm": "0.32.0"}, name="boxed")
    assert (attempt.verdict.outcome, attempt.manifest["target"]["image_name"]) == ("passed", image)


def test_an_environment_runs_as_a_container_for_each_node(bench, containers):
    attempt = bench.run(options=DOCKER | {"share_gpu": True}, name="boxed")
    assert attempt.verdict.checks == ALL_PASSED
    assert (attempt.manifest["runtime"], len(attempt.manifest["nodes"])) == ("docker", 2)


def test_an_environment_runs_in_a_base_image(bench, image, containers):
    attempt = bench.run(options=DOCKER | {"base_image": image}, name="boxed")
    assert (attempt.verdict.outcome, attempt.manifest["target"]["image_name"]) == ("passed", image)
    assert "/usr" not in attempt.manifest["target"]["mounts"]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("segfault:1:load", ("native-crash", 1, "serving")),
        ("survivor:1", ("resource-leak", 1, "shutdown")),
        ("stubborn:0", ("forced-kill", 0, "shutdown")),
        ("leak-shm:0", ("resource-leak", None, "shutdown")),
    ],
)
def test_faults_show_inside_a_container(bench, containers, fault, expected):
    assert cause(bench.run(fault, DOCKER, name="boxed", timeouts={"shutdown": 1.5})) == expected


def test_a_container_can_write_to_no_host_folder_and_shows_no_secret(
    bench, docker_client, containers, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_s3cr3tT0k3nValue")
    bench.scenario("stalled-stream", name="boxed")
    with subprocess.Popen(bench.command("run", "boxed", "--runtime", "docker")) as harness:
        folder = bench.wait_for_event("ready")
        (running,) = containers()
        details = docker_client.api.inspect_container(running["Id"])
        tokens = {process.info["environ"].get("HF_TOKEN") for process in bench.processes()}
        assert engine.remove_abandoned_containers(docker_client) == []
        engine.remove_container(docker_client, running["Id"])
    assert tokens == {"hf_s3cr3tT0k3nValue"}
    assert "s3cr3t" not in json.dumps(details)
    assert {mount["RW"] for mount in details["Mounts"]} == {False}
    # Its removal from outside is the machine's fault, not vLLM's.
    assert harness.returncode == 3
    assert json.loads((folder / "verdict.json").read_text())["outcome"] == "error"


def test_a_shared_compile_cache_is_a_volume(bench, docker_client, containers):
    before = set(docker_client.volumes.list())
    options = DOCKER | {"share_compile_cache": True}
    _, second = (bench.run("write-caches", options, name="boxed") for _ in range(2))
    (volume,) = set(docker_client.volumes.list()) - before
    volume.remove()
    assert "the cache holds 1 files" in (second.folder / "combined.log").read_text()


def test_a_failed_pull_is_an_error(bench, docker_client):
    verdict = bench.run(options={"vllm": f"image:127.0.0.1:{free_block()}/vllm:1"}).verdict
    assert verdict.outcome == "error"
    assert "could not pull" in verdict.root_cause.message


def test_gpus_that_the_engine_cannot_grant_are_an_error(bench, simulate_gpus, containers):
    simulate_gpus(2)
    verdict = bench.run(options=DOCKER | {"device": "cuda"}, name="boxed").verdict
    assert verdict.outcome == "error"
    assert "could not start a container for boxed" in verdict.root_cause.message


def test_no_engine_is_an_error(bench, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{bench.folder}/none")
    verdict = bench.run(options=DOCKER).verdict
    assert verdict.outcome == "error"
    assert "no Docker engine" in verdict.root_cause.message


def test_clean_removes_only_what_a_dead_run_owned(bench, image, docker_client):
    script = (
        "import json; from harness.backends.docker.engine import *; "
        "print(json.dumps(owner_labels()))"
    )
    dead = json.loads(execute(sys.executable, "-c", script).stdout)
    abandoned, *others = (
        docker_client.containers.create(image, labels=labels)
        for labels in (dead, engine.owner_labels(), {})
    )
    removed = json.loads(execute(COMMAND, "clean", "--json").stdout)["containers"]
    for other in others:
        other.remove()
    assert removed == [abandoned.name]


def test_with_derives_an_image_in_which_the_old_package_is_gone(
    bench, image, docker_client, serve, monkeypatch
):
    index = bench.folder / "pypi"
    for name, version, needs in (("helper", "1.0", ()), ("helper", "2.0", ("vllm", "extra"))):
        publish_wheel(index, name, version, needs)
    publish_wheel(index, "extra", "1.0")
    monkeypatch.setenv("PIP_INDEX_URL", serve(index))

    def with_(base, addition):
        return Resolver(bench.settings(vllm=f"image:{base}", additions=[addition]), "cpu").resolve()

    first, _ = with_(image, "helper==1.0")
    second, runtime = with_(first.image_name, "helper==2.0")
    assert second.packages == {"extra": "1.0", "helper": "2.0", "vllm": "0.32.0"}
    script = "import helper, os; print(*os.listdir(helper.__path__[0]))"
    assert (
        runtime.run_python(NodeNeeds("boxed", "python3", second.image_id), script) == "v2.0.txt\n"
    )

    cache.release_all()
    keep_under(0)
    names = {name for listed in docker_client.images.list() for name in listed.tags}
    assert names & {image, first.image_name, second.image_name} == {image}


@pytest.mark.parametrize(("options", "limits"), [(None, ["memlock"]), (["name=rootless"], [])])
def test_only_a_rootful_engine_is_asked_to_lift_the_memlock_limit(monkeypatch, options, limits):
    api = Mock(inspect_image=lambda _: {}, info=lambda: {"SecurityOptions": options})
    api.create_container.side_effect = DockerException("failed to discover GPU vendor from CDI")
    monkeypatch.setattr(container, "job_container", lambda _: None)
    with pytest.raises(MachineError, match="install the NVIDIA Container Toolkit"):
        container.DockerRuntime(Mock(api=api)).run_python(NodeNeeds("a", "b", "c", ("GPU-0",)), "")
    asked = api.create_host_config.call_args.kwargs.get("ulimits", [])
    assert [limit.name for limit in asked] == limits


def test_pings_keep_a_container_alive_through_a_long_silence(bench, containers, monkeypatch):
    monkeypatch.setattr(container, "_SILENCE", 3)
    load = {"pattern": "waves", "waves": 2, "idle": 4, "requests": 2, "prompt_tokens": 16}
    assert bench.run(options=DOCKER, name="boxed", load=load).verdict.checks == ALL_PASSED


def test_a_signal_while_the_engine_creates_a_container_leaves_none(monkeypatch, request):
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    created, removed = [], []

    def create(_image, name, **_):
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.2)  # the engine goes on, whatever becomes of its client
        created.append(name)
        return {"Id": name}

    api = Mock(inspect_image=lambda _: {}, info=lambda: {"SecurityOptions": None})
    api.create_container = create
    api.remove_container = lambda name, **_: removed.append((name, name in created))
    monkeypatch.setattr(container, "job_container", lambda _: None)
    with pytest.raises(KeyboardInterrupt):
        container.DockerRuntime(Mock(api=api)).run_python(NodeNeeds("a", "b", "c"), "")
    assert removed == [(created[0], True)]
