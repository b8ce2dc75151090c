"""Nodes as Docker containers.

A container runs the supervisor, which outlives the server. It can write to no folder of the
host, so it leaves no file owned by root, and it gets its secrets through standard input, so
`docker inspect` shows none.
"""

import asyncio
import json
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import docker
from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

from harness.backends.base import SUPERVISOR_FOLDER, Channel, supervisor_command
from harness.backends.docker.engine import (
    LABEL,
    engine_errors,
    owner_labels,
    remove_container,
    remove_when_reachable,
)
from harness.backends.docker.job_container import JobContainer, job_container
from harness.core.debug import debug
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds

_INSIDE = "/.vllm-harness"
_FRAME_HEADER = struct.Struct(">BxxxI")  # the stream's number and the payload's length
_STDOUT = 1
_SILENCE = 300.0  # longer than the harness is ever busy with anything else
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class DockerRuntime:
    """Runs each node in a Docker container of its own."""

    name = "docker"

    def __init__(self, client: docker.DockerClient, binds: list[str] | None = None) -> None:
        """`binds` name the host's own paths, which the engine creates if need be."""
        self._client, self._binds = client, binds

    async def start(self, needs: NodeNeeds) -> Channel:
        container, connection = self._launch(needs, supervisor_command(needs.python, _INSIDE))
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        channel = _ContainerChannel(self._client, container, reader, writer)
        channel.keep_pinging()
        return channel

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        async def run() -> tuple[bytes, str]:
            container, connection = self._launch(needs, [needs.python, "-c", script])
            streams = await asyncio.open_unix_connection(sock=connection)
            channel = _ContainerChannel(self._client, container, *streams)
            try:
                async with asyncio.timeout(120):
                    printed = b"".join([data async for data in channel.output()])
            finally:
                errors = await channel.destroy()
            return printed, errors

        printed, errors = asyncio.run(run())
        if not printed:
            raise MachineError(f"{needs.python} does not run in the container: {errors[-500:]}")
        return printed.decode(errors="replace")

    def _launch(self, needs: NodeNeeds, command: list[str]) -> tuple[str, socket.socket]:
        """Starts a container, and returns its id and a socket with its standard streams."""
        api = self._client.api
        with engine_errors(f"start a container for {needs.name}"):
            image = api.inspect_image(needs.image or "").get("Config") or {}
            user = needs.user or image.get("User")
            config = host_config(replace(needs, user=user), job_container(self._client))
            if needs.gpu_uuids and "name=rootless" in (api.info()["SecurityOptions"] or ()):
                # It cannot raise a limit and would start nothing, so only the scenario's stay.
                config["ulimits"] = _ulimits(needs.ulimits)
            name = f"{LABEL}-{secrets.token_hex(6)}"
            debug(f"starting the container {name} of {needs.image} for {needs.name}")
            create = partial(
                api.create_container,
                needs.image or "",
                name=name,
                entrypoint=command,
                # Input closes when we detach, so the supervisor notices even our SIGKILL.
                stdin_open=True,
                detach=False,
                labels=owner_labels() | {f"{LABEL}.node": needs.name},
                healthcheck={"test": ["NONE"]},
                user=needs.user,
                environment=_environment(needs, image.get("Env") or []),
                host_config=api.create_host_config(**config, binds=self._binds),
            )
            try:
                # The engine creates it even if a signal interrupts us, so wait for its answer.
                with ThreadPoolExecutor(1) as thread:
                    container = thread.submit(create).result()["Id"]
                connection = _attach(api, container)
                api.start(container)
            except BaseException:
                remove_container(self._client, name)
                raise
        return container, connection


def _attach(api: docker.APIClient, container: str) -> socket.socket:
    """Returns the only socket on a container's standard streams, so closing it ends the input."""
    # The SDK does not hand out the HTTP response that owns the connection, but requests' hook does.
    responses: list[Any] = []

    def keep(response: Any, **_: object) -> None:
        if f"/{container}/attach" in response.url:
            responses.append(response)

    api.hooks["response"].append(keep)
    try:
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        attached: Any = api.attach_socket(container, params=streams)
        return socket.socket(fileno=socket.dup(attached.fileno()))
    finally:
        api.hooks["response"].remove(keep)
        for response in responses:
            response.close()


def _environment(needs: NodeNeeds, of_image: list[str]) -> dict[str, str]:
    # vLLM's images ask for all GPUs; only the device request may grant any.
    env = {} if needs.gpu_uuids else {"NVIDIA_VISIBLE_DEVICES": "void"}
    path = next((entry[5:] for entry in of_image if entry.startswith("PATH=")), _USUAL_PATH)
    # A scenario's entrypoint calls `vllm` by name, also where that is mounted from the host.
    if (folder := os.path.dirname(needs.python)) and folder not in path.split(":"):
        env["PATH"] = f"{folder}:{path}"
    return env


def read_only_mounts(paths: dict[str, str], job: JobContainer | None) -> list[Mount]:
    """Returns bind mounts for `paths`, which maps a path in the container to one of ours."""
    sources = {
        place + inner.removeprefix(path): source
        for place, path in paths.items()
        for inner, source in (job.mounts_for(path) if job else [(path, path)])
    }
    return [Mount(place, source, "bind", read_only=True) for place, source in sources.items()]


def host_config(needs: NodeNeeds, job: JobContainer | None = None) -> dict[str, Any]:
    """Returns the mounts, devices and limits of a node's container, as the SDK takes them."""
    paths = {f"{_INSIDE}/supervisor": str(SUPERVISOR_FOLDER)} | {p: p for p in needs.read_only}
    paths |= needs.placed
    mounts = read_only_mounts(paths, job)
    mounts += [Mount(path, name, labels={LABEL: "1"}) for name, path in needs.volumes.items()]
    is_root = (needs.user or "0").partition(":")[0] in ("0", "root")
    if not is_root and "/root" not in paths and any(path.startswith("/root/") for path in paths):
        # An image's /root lets no other user through to a mount. An empty volume does.
        mounts.append(Mount("/root", "", no_copy=True, labels={LABEL: "1"}))
    config: dict[str, Any] = {
        "auto_remove": True,
        "network_mode": job.network if job else "host",
        "ipc_mode": "private",
        # SYS_PTRACE is for py-spy; it reaches only the container's own processes.
        "cap_add": sorted({"SYS_PTRACE", *needs.capabilities}),
        "devices": list(needs.devices),
        "ulimits": _ulimits({"memlock": -1, **needs.ulimits} if needs.gpu_uuids else needs.ulimits),
        "shm_size": needs.shm_bytes,
        "mounts": mounts,
        "log_config": LogConfig(type="none"),
    }
    if needs.has_host_ipc:
        # As large as the host's, but its own, or a neighbour's file would look like a leak.
        status = os.statvfs("/dev/shm")
        size = "50%" if job else status.f_blocks * status.f_frsize  # half is the kernel's default
        config |= {"ipc_mode": "host", "tmpfs": {"/dev/shm": f"rw,exec,mode=1777,size={size}"}}
    if 0 < len(needs.cores) < (os.cpu_count() or 0):
        config["cpuset_cpus"] = ",".join(map(str, needs.cores))
    if needs.gpu_uuids:
        gpus = DeviceRequest(device_ids=list(needs.gpu_uuids), capabilities=[["gpu"]])
        config["device_requests"] = [gpus]
    return config


def _ulimits(limits: Mapping[str, int]) -> list[Ulimit]:
    return [Ulimit(name=name, soft=limit, hard=limit) for name, limit in limits.items()]


class _ContainerChannel:
    """The standard streams of a container, which the engine multiplexes over one socket."""

    def __init__(
        self,
        client: docker.DockerClient,
        container: str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._client, self._container = client, container
        self._reader, self._writer = reader, writer
        self._errors = b""
        self._is_open = True

    def keep_pinging(self) -> None:
        """When the engine dies, its containers live on, and their input neither ends nor flows."""
        if self._is_open:
            self.send(json.dumps({"kind": "ping", "patience": _SILENCE}).encode() + b"\n")
            asyncio.get_running_loop().call_later(_SILENCE / 30, self.keep_pinging)

    def send(self, data: bytes) -> None:
        if self._is_open and not self._writer.is_closing():
            self._writer.write(data)

    def end_input(self) -> None:
        self._is_open = False
        with suppress(OSError):
            self._writer.write_eof()

    async def output(self) -> AsyncIterator[bytes]:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                header = await self._reader.readexactly(_FRAME_HEADER.size)
                stream, length = _FRAME_HEADER.unpack(header)
                payload = await self._reader.readexactly(length)
                if stream == _STDOUT:
                    yield payload
                else:
                    self._errors += payload

    def saw_process(self, pid: int) -> None:
        """Removing the container ends all of its processes."""

    async def destroy(self) -> str:
        self._writer.close()
        with engine_errors("remove a container"):
            await asyncio.to_thread(remove_when_reachable, self._client, self._container)
        return self._errors.decode(errors="replace")
