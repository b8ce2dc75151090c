"""From inside a job container: reaching a folder of the host, and proving what nodes rely on."""

import fcntl
import json
import os
import secrets
import socket
import sys
from pathlib import Path

import docker

from harness.backends.base import SUPERVISOR_FOLDER
from harness.backends.docker import engine, images
from harness.backends.docker.containers import DockerRuntime
from harness.backends.docker.job_container import JobContainer, job_container
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds

_LEASES = "/.vllm-harness-leases"
# An open folder keeps its mount alive, so the container that opened it can go at once.
_HAND_OVER = """
import os, socket
os.chmod({folder!r}, 0o777)
peer = socket.socket(socket.AF_UNIX)
peer.connect({address!r})
socket.send_fds(peer, [{secret!r}], [os.open({folder!r}, os.O_RDONLY)])
print("sent")
"""
_PROOF = """
import ctypes, fcntl, json, os, socket
def works(check):
    try:
        return check() is not False
    except OSError:
        return False
def is_locked():
    try:
        fcntl.flock(os.open({lock!r}, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
def has_gpus():
    nvml, handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.byref(ctypes.c_void_p())
    find = nvml.nvmlDeviceGetHandleByUUID
    return not nvml.nvmlInit_v2() and not any(find(uuid.encode(), handle) for uuid in {uuids!r})
print(json.dumps({{
    "paths": works(lambda: all(os.stat(p).st_ino == inode for p, inode in {inodes!r}.items())),
    "loopback": works(lambda: socket.create_connection(("127.0.0.1", {port}), 5)),
    "leases": works(is_locked),
    "GPUs": not {uuids!r} or works(has_gpus),
}}))
"""


def find_job() -> tuple[docker.DockerClient, JobContainer] | None:
    """Returns the engine and our own container, if the harness runs in one of its containers."""
    try:
        client = engine.connect()
    except MachineError:
        return None
    with engine.engine_errors("describe this job's container"):
        job = job_container(client)
    return (client, job) if job else None


def open_on_host(folder: Path) -> Path | None:
    """Returns a path by which this process reaches the host's folder of that name."""
    if not (found := find_job()):
        return None
    client, job = found
    if job.sources.get(str(folder)) == str(folder):
        return folder
    address, secret = f"\0vllm-harness-{secrets.token_hex(8)}", secrets.token_bytes(16)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        listener.settimeout(10)
        _run_beside(
            client, _HAND_OVER.format(folder=_LEASES, address=address, secret=secret), folder
        )
        while True:
            with listener.accept()[0] as peer:
                peer.settimeout(10)
                said, descriptors, *_ = socket.recv_fds(peer, len(secret), 1)
            if said == secret:
                os.set_inheritable(descriptors[0], False)
                return Path(f"/proc/self/fd/{descriptors[0]}")


def prove(
    client: docker.DockerClient, on_host: Path, here: Path, folders: list[Path], uuids: list[str]
) -> dict[str, bool]:
    """Whether a container beside this one has our files, our loopback, our locks and our GPUs."""
    inodes = {str(folder): folder.stat().st_ino for folder in (*folders, SUPERVISOR_FOLDER)}
    name = f"proof-{secrets.token_hex(8)}"
    with socket.create_server(("127.0.0.1", 0)) as server, (here / name).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            port = server.getsockname()[1]
            script = _PROOF.format(lock=f"{_LEASES}/{name}", inodes=inodes, port=port, uuids=uuids)
            printed = _run_beside(client, script, on_host, tuple(inodes), tuple(uuids))
        finally:
            (here / name).unlink()
    return dict(json.loads(printed))


def _run_beside(
    client: docker.DockerClient,
    script: str,
    leases: Path,
    folders: tuple[str, ...] = (),
    uuids: tuple[str, ...] = (),
) -> str:
    """Runs a script in a sibling container, with our own Python so that nothing is pulled."""
    image = images.host_system_image(client)
    own = () if sys.base_prefix.startswith("/usr") else (sys.base_prefix,)
    needs = NodeNeeds(
        "a look at the host",
        os.path.realpath(sys.executable),
        image.id,
        gpu_uuids=uuids,
        read_only=tuple({*image.mounts, *own, *folders}),
    )
    return DockerRuntime(client, binds=[f"{leases}:{_LEASES}"]).run_python(needs, script)
