"""A scenario's own container, against a real engine."""

import os
import re

import pytest

from fixtures.bundles import image_archive
from fixtures.registry import PASSWORD, registry_of, write_credential_helper
from tests.support import ALL_PASSED, cause, events

DOCKER = {"runtime": "docker"}
START = """
import os, sys
print("as", os.getuid(), "in", os.readlink("/proc/self/ns/ipc"), flush=True)
os.execvp("vllm", ["vllm", "serve", *sys.argv[1:]])
"""
SHOW_PRIVILEGES = """
import os, re, resource, sys
effective = int(re.search(r"CapEff:\\s*(\\w+)", open("/proc/self/status").read())[1], 16)
os.close(os.open("/dev/fabric/tun", os.O_RDWR))
print("IPC_LOCK", effective >> 14 & 1, resource.getrlimit(resource.RLIMIT_NOFILE), flush=True)
os.execvp("vllm", ["vllm", "serve", *sys.argv[1:]])
"""


@pytest.mark.filterwarnings("ignore:docker-credential-harness-test not installed")
def test_a_private_image_is_pulled_with_a_helper_and_run_as_production_runs_it(
    bench, docker_client, serve, monkeypatch
):
    registry = serve(registry_of(image_archive("0.31.0"))).removeprefix("http://")
    (start := bench.folder / "start").mkdir()
    (start / "start.py").write_text(START)
    container = {"image": f"{registry}/team/vllm:1", "user": "1234:1234", "ipc": "host"}
    container["entrypoint"] = ["python3", "/opt/start/start.py"]
    keys = {"container": container, "mounts": ["../start:/opt/start"], "options": {"vllm": None}}

    monkeypatch.setenv("DOCKER_CONFIG", str(bench.folder))
    (bench.folder / "config.json").write_text("{}")
    assert "docker login" in bench.run(**keys).verdict.root_cause.message
    write_credential_helper(bench.folder, registry)
    assert "docker-credential-harness-test" in bench.run(**keys).verdict.root_cause.message
    monkeypatch.setenv("PATH", f"{bench.folder}:{os.environ['PATH']}")
    try:
        attempt = bench.run(**keys)
    finally:
        docker_client.images.remove(container["image"], force=True)

    assert attempt.verdict.checks == ALL_PASSED, attempt.verdict.root_cause
    assert attempt.manifest["target"]["image_digest"].startswith(f"{registry}/team/vllm@sha256:")
    log = (attempt.folder / "combined.log").read_text()
    assert f"as 1234 in {os.readlink('/proc/self/ns/ipc')}" in log
    kept = [file.read_bytes() for file in bench.folder.glob("results/**/*") if file.is_file()]
    assert PASSWORD.encode() not in b"".join(kept)


@pytest.mark.usefixtures("docker_client")
@pytest.mark.skipif(not os.path.exists("/dev/net/tun"), reason="no folder of devices to pass on")
def test_a_container_gets_a_folder_of_devices_a_capability_and_a_ulimit(bench, on_double):
    container = {"devices": ["/dev/net:/dev/fabric"], "capabilities": ["IPC_LOCK"]}
    container |= {"ulimits": {"nofile": 999}, "entrypoint": ["python3", "-c", SHOW_PRIVILEGES]}
    attempt = bench.run(options=DOCKER, container=container)
    assert attempt.verdict.checks == ALL_PASSED, attempt.verdict.root_cause
    assert "IPC_LOCK 1 (999, 999)" in (attempt.folder / "combined.log").read_text()

    dry = on_double("run", bench.scenario(container=container), "--dry-run", "--runtime", "docker")
    assert re.search(r"/dev/net:/dev/fabric\n.*IPC_LOCK\n.*nofile=999", dry.progress)


@pytest.mark.usefixtures("docker_client")
def test_with_the_hosts_ipc_a_leak_is_still_found_and_stays_off_the_host(bench):
    attempt = bench.run("leak-shm:0", DOCKER, container={"ipc": "host"})
    assert cause(attempt) == ("resource-leak", None, "shutdown")
    assert not os.path.exists(f"/dev/shm/double-{bench.id}")


@pytest.mark.usefixtures("docker_client")
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"container": {"user": 1234}, "mounts": ["../shut:/a"]}, "user 1234 cannot read /a"),
        ({"container": {"entrypoint": ["/no/start"]}}, "there is no program /no/start"),
        ({"container": {"devices": ["/dev/no-such"]}}, "/dev/no-such"),
        ({"args": {"lora-modules": "sql=/no/sql"}}, "cannot read /no/sql"),
    ],
)
def test_what_the_container_lacks_is_an_error_before_any_device(bench, keys, expected):
    (bench.folder / "shut").mkdir(mode=0o700)
    attempt = bench.run(options=DOCKER, **keys)
    assert attempt.verdict.outcome == "error"
    assert expected in attempt.verdict.root_cause.message
    assert events(attempt.folder, "placed") == []
