"""Images: vLLM's own, pulling one, and the nearly empty one that borrows this host's system."""

import io
import json
import os
import platform
import re
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import docker
from docker.errors import ImageNotFound

from harness.backends.docker.engine import LABEL, connect, engine_errors
from harness.core import cache
from harness.core.errors import MachineError, UnavailableError
from harness.core.recording.format import write_atomically
from harness.core.target_spec import Spec, SpecForm
from harness.core.text import progress
from harness.core.waiting import Wait

_MISSING = re.compile(
    r"manifest unknown|manifest for .* not found|no matching manifest|: not found"
)
_DENIED = re.compile(r"(?i)unauthorized|denied|no basic auth|authentication required|forbidden")
_SYSTEM_FOLDERS = ("/bin", "/sbin", "/lib", "/lib64")
_SYSTEM_SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs")


@dataclass(frozen=True)
class Image:
    """An image that the engine has, with the host's folders that it needs mounted."""

    name: str
    id: str
    digest: str  # the registry's where there is one; an image that was built here has only its id
    mounts: tuple[str, ...] = ()


def official_image_name(
    spec: Spec, device: str, repository: str, variant: str | None = None
) -> str:
    tag = {SpecForm.RELEASE: f"v{spec.value}", SpecForm.COMMIT: f"nightly-{spec.value}"}.get(
        spec.form
    )
    if variant:
        return f"{repository}:" + (
            f"{variant}-{tag}" if spec.form is SpecForm.COMMIT else f"{tag}-{variant}"
        )
    if device == "cuda":
        return f"{repository}:{tag or 'nightly'}"
    if spec.form is SpecForm.COMMIT:  # published only as one manifest for all architectures
        return f"{repository}-cpu:{tag}"
    architecture = {"aarch64": "arm64"}.get(platform.machine(), platform.machine())
    return f"{repository}-cpu:{tag or 'nightly'}-{architecture}"


def ensure_image(client: docker.DockerClient, name: str, *, refresh: bool = False) -> Image:
    hold(name)
    with engine_errors(f"find the image {name}"):
        is_new = not exists(client, name)
        if refresh or is_new:
            _pull(client, name)
        if is_new:
            remember(client, name)
        details = client.api.inspect_image(name)
    return Image(name, details["Id"], next(iter(details["RepoDigests"] or []), details["Id"]))


def host_system_image(client: docker.DockerClient) -> Image:
    """Returns a nearly empty image that mounts the libraries a host's environment is built for."""
    links = {path: os.readlink(path) for path in _SYSTEM_FOLDERS if os.path.islink(path)}
    folders = ["/usr", *(path for path in _SYSTEM_FOLDERS if path not in links), *_SYSTEM_SETTINGS]
    repository, tag = f"{LABEL}-host", cache.digest(links)
    with engine_errors("create a base image"):
        if not exists(client, f"{repository}:{tag}"):
            changes = [f"LABEL {LABEL}=1"]
            client.api.import_image_from_data(_skeleton(links), repository, tag, changes)
    image = ensure_image(client, f"{repository}:{tag}")
    return Image(image.name, image.id, image.digest, tuple(f for f in folders if Path(f).exists()))


def hold(name: str) -> None:
    """Keeps the cache from evicting the image while this process runs."""
    cache.hold(_entry(name))


def remember(client: docker.DockerClient, name: str, shared_with: Image | None = None) -> None:
    """Counts an image that the harness itself pulled or built towards the cache's limit."""
    details = client.api.inspect_image(name)
    shared = client.api.inspect_image(shared_with.id)["Size"] if shared_with else 0
    record = {"name": name, "id": details["Id"], "bytes": max(0, details["Size"] - shared)}
    with suppress(OSError):
        _entry(name).mkdir(parents=True, exist_ok=True)
        write_atomically(_entry(name) / "image.json", json.dumps(record))


def remove(name: str, image_id: str) -> bool:
    """Removes an image unless its name has moved to another. Returns false if it has to stay."""
    try:
        client = connect()
        with engine_errors(f"remove the image {name}"):
            if exists(client, name) and client.api.inspect_image(name)["Id"] == image_id:
                client.api.remove_image(name)
    except MachineError:
        return False
    return True


def _entry(name: str) -> Path:
    return cache.entry_path("images", cache.digest(name))


def exists(client: docker.DockerClient, name: str) -> bool:
    try:
        client.api.inspect_image(name)
    except ImageNotFound:
        return False
    return True


def _pull(client: docker.DockerClient, name: str) -> None:
    """Says nothing until a layer has to be fetched: the image may be up to date, or not exist."""
    layers: dict[str, tuple[int, int]] = {}  # the bytes that have come, and all
    coming: set[str] = set()
    is_announced = False
    try:
        with engine_errors(f"pull {name}"), Wait(f"looking up {name}") as wait:
            for update in client.api.pull(name, stream=True, decode=True):
                if "error" in update:
                    raise MachineError(f"Docker could not pull {name}: {update['error']}")
                status, layer = update.get("status"), update.get("id", "")
                if status in ("Pulling fs layer", "Downloading"):
                    if not is_announced:
                        progress(f"Pulling {name}")
                    counts, is_announced = update.get("progressDetail") or {}, True
                    layers[layer] = (counts.get("current", 0), counts.get("total", 0))
                    coming.add(layer)
                elif status in ("Download complete", "Pull complete") and layer in coming:
                    layers[layer] = (layers[layer][1], layers[layer][1])
                    coming.remove(layer)
                if coming:
                    done, total = (sum(part) >> 20 for part in zip(*layers.values(), strict=True))
                    wait.update(f"downloading {name}", f"{done:,} of {total:,} MiB")
                elif layers:
                    wait.update(f"unpacking {name}")
    except MachineError as error:
        if "Credentials store error" in str(error):
            raise MachineError(f"{error}; check the helper in Docker's config.json") from error
        if _DENIED.search(str(error)):
            fix = "check its name, and log in with `docker login` or a credential helper"
            raise MachineError(f"{error}; {fix}") from error
        if _MISSING.search(str(error)):
            raise UnavailableError(f"there is no image {name}") from error
        raise


def _skeleton(links: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:

        def add(name: str, kind: bytes, mode: int, content: bytes = b"", link: str = "") -> None:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.size, entry.linkname = kind, mode, len(content), link
            archive.addfile(entry, io.BytesIO(content))

        for folder, mode in (("etc", 0o755), ("root", 0o700), ("tmp", 0o1777)):
            add(folder, tarfile.DIRTYPE, mode)
        add("etc/passwd", tarfile.REGTYPE, 0o644, b"root:x:0:0::/root:/bin/sh\n")
        for path, destination in links.items():
            add(path.lstrip("/"), tarfile.SYMTYPE, 0o777, link=destination)
    return buffer.getvalue()
