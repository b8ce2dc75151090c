"""The Docker engine: reaching it, its errors, and the labels on what the harness puts there."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import docker
from docker.errors import APIError, DockerException, NotFound
from urllib3.exceptions import HTTPError

from harness.backends.agent.supervisor import scratch
from harness.core.errors import MachineError

LABEL = "vllm-harness"
_OWNER_LABEL = f"{LABEL}.owner"
_NO_TOOLKIT = ("could not select device driver", "failed to discover GPU vendor")
_RESTART_PATIENCE = 60.0


def connect() -> docker.DockerClient:
    address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not address.startswith("unix://"):
        raise MachineError(
            f"DOCKER_HOST is {address}, but the harness needs an engine on this machine (unix://)"
        )
    try:
        return docker.from_env(timeout=300)
    except DockerException as error:
        cause = "permission denied" if "Permission" in str(error) else "nothing answers"
        raise MachineError(
            f"no Docker engine at {address}: {cause}. Start one or set DOCKER_HOST, "
            "or use the local runtime with a wheel or python: target"
        ) from error


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    """Turns the SDK's errors into a MachineError that says what was being done."""
    try:
        yield
    except (DockerException, OSError, HTTPError) as error:
        cause = str(error.explanation if isinstance(error, APIError) else error)
        if any(words in cause for words in _NO_TOOLKIT):
            cause += "; install the NVIDIA Container Toolkit"
        raise MachineError(f"Docker could not {doing}: {cause}") from error


def owner_labels() -> dict[str, str]:
    return {LABEL: "1", _OWNER_LABEL: scratch.own_identity()}


def remove_abandoned_containers(client: docker.DockerClient) -> list[str]:
    removed = []
    with engine_errors("remove a container"):
        for container in client.api.containers(all=True, filters={"label": _OWNER_LABEL}):
            if _is_abandoned(container["Labels"][_OWNER_LABEL], container["State"]):
                remove_container(client, container["Id"])
                removed.append(container["Names"][0].lstrip("/"))
    return removed


def remove_container(client: docker.DockerClient, container: str) -> None:
    with suppress(NotFound):
        try:
            client.api.remove_container(container, force=True, v=True)
        except APIError as error:
            if error.status_code != 409:  # the engine is already removing it
                raise
            client.api.wait(container, condition="removed", timeout=60)


def remove_when_reachable(client: docker.DockerClient, container: str) -> None:
    """Waits out an engine's restart, since a container that survives it blocks the next case."""
    deadline = time.monotonic() + _RESTART_PATIENCE
    while True:
        try:
            return remove_container(client, container)
        except (OSError, HTTPError) as error:
            if isinstance(error, APIError) or time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def _is_abandoned(owner: str, state: str) -> bool:
    has_ended = scratch.has_ended(owner)
    return state in ("exited", "dead") if has_ended is None else has_ended
