"""Targets that run under Docker: images, their additions and patches, and environments."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import docker

from harness.backends.base import Runtime
from harness.backends.docker import engine, images
from harness.backends.docker.containers import DockerRuntime, read_only_mounts
from harness.backends.docker.engine import (
    LABEL,
    connect,
    engine_errors,
    owner_labels,
    remove_container,
)
from harness.backends.docker.job_container import job_container
from harness.core import cache, downloads
from harness.core.debug import debug
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.core.target import Target
from harness.core.target_spec import Spec, SpecForm
from harness.core.text import progress
from harness.core.waiting import Wait
from harness.scenario.settings import Settings
from harness.targets import patching
from harness.targets.additions import require_added
from harness.targets.patch import Patch
from harness.targets.pins import Pins
from harness.targets.probe import EnvironmentInfo, probe
from harness.targets.uv import run_uv

INSIDE = "/.vllm-harness-additions"
_PLACEHOLDER = "PLACEHOLDER"


def image_with(
    client: docker.DockerClient,
    base: images.Image,
    found: EnvironmentInfo,
    additions: Sequence[str],
) -> images.Image:
    """Returns a copy of an image that has the `--with` packages.

    The host's uv fetches them, so the image needs no tools and no credentials.
    """
    name, what = f"{LABEL}-with:{cache.digest([base.id, additions])}", ", ".join(additions)
    images.hold(name)
    with engine_errors(f"add {what} to {base.name}"):
        if not images.exists(client, name):
            expected = _in_image(found.as_target("", found.python), base, [])
            downloads.before_installing(what, expected)
            progress(f"Adding {what} to a copy of {base.name}")
            with tempfile.TemporaryDirectory() as folder:
                fetch_what_is_missing(found, additions, Path(folder))
                script = Path(__file__).with_name("replace_script.py").read_text()
                with Wait("building the image"):
                    derive(client, base, [found.python, "-c", script, INSIDE], folder, name)
            images.remember(client, name, shared_with=base)
    return images.ensure_image(client, name)


def fetch_what_is_missing(found: EnvironmentInfo, additions: Sequence[str], folder: Path) -> None:
    # With a placeholder for each of the image's packages, uv keeps all those that fit.
    for name, version in found.packages.items():
        record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
        record.mkdir()
        (record / _PLACEHOLDER).touch()
        (record / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        (record / "RECORD").write_text(
            "".join(f"{record.name}/{file},,\n" for file in ("METADATA", "RECORD", _PLACEHOLDER))
        )
    run_uv(
        f"install {', '.join(additions)}",
        *("pip", "install", "--target", folder, "--python-version", found.python_version),
        *("--python", sys.executable, "--only-binary", ":all:", *additions),
    )
    for placeholder in list(folder.glob(f"*.dist-info/{_PLACEHOLDER}")):
        shutil.rmtree(placeholder.parent)
    shutil.rmtree(folder / "bin", ignore_errors=True)
    folder.chmod(0o755)


def derive(
    client: docker.DockerClient, base: images.Image, command: list[str], folder: str, name: str
) -> None:
    """Commits a copy of `base` as `name`, after running `command` with `folder` at INSIDE."""
    api = client.api
    container = api.create_container(
        base.id,
        entrypoint=command,
        user="0",
        labels=owner_labels(),
        host_config=api.create_host_config(
            network_mode="none", mounts=read_only_mounts({INSIDE: folder}, job_container(client))
        ),
    )["Id"]
    try:
        api.start(container)
        if api.wait(container)["StatusCode"] != 0:
            cause = api.logs(container).decode(errors="replace").strip()[-500:]
            raise MachineError(f"cannot install into {base.name}: {cause}")
        own = api.inspect_image(base.id)["Config"]
        kept = [f"{key.upper()} {json.dumps(own.get(key) or [])}" for key in ("Entrypoint", "Cmd")]
        repository, tag = name.split(":")
        api.commit(container, repository, tag, changes=[f"USER {own.get('User') or 0}", *kept])
    finally:
        remove_container(client, container)


class Containers:
    """Makes targets for Docker: images, and environments of the host mounted into an image."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = engine.connect()
        self._runtime = DockerRuntime(self._client)

    def image_target(self, spec: Spec, name: str) -> tuple[Target, Runtime]:
        image = self._image_of_the_night(spec, name)
        found = probe(self._runtime, NodeNeeds(f"the image {name}", "python3", image.id))
        if added := self._settings.additions:
            image = image_with(self._client, image, found, added)
            found = probe(self._runtime, NodeNeeds(f"the image {image.name}", "python3", image.id))
            require_added(found, added)
        target = found.as_target(str(spec), found.python)
        return _in_image(target, image, []), self._runtime

    def _image_of_the_night(self, spec: Spec, name: str) -> images.Image:
        """Returns the image that had this tag for the night's first run, by its digest."""
        pins, is_nightly = Pins(self._settings), spec.form is SpecForm.NIGHTLY
        version = spec.value if spec.form is SpecForm.RELEASE else Target.UNKNOWN_VERSION

        def ensure(wanted: str, refresh: bool = False) -> images.Image:
            return self._image(wanted, Target.expected(version, "<in the image>", wanted), refresh)

        if not (digest := pins.get(name)):
            image = ensure(name, refresh=is_nightly)
            can_move = is_nightly or (spec.form is SpecForm.IMAGE and "@" not in name)
            if not (can_move and "@" in image.digest):
                return image
            # Another shard may have been quicker with its pull.
            if (digest := pins.agree(name, lambda: image.digest)) == image.digest:
                return image
        try:
            return replace(ensure(digest), name=name)
        except MachineError as error:  # such as an image that each machine builds for itself
            progress(f"Taking {name} as it is now, unlike the night's first run ({error})")
            return ensure(name, refresh=is_nightly)

    def with_digest(self, spec: Spec, device: str) -> str:
        """Returns an image's name with the digest that its registry has for it now."""
        name = spec.value
        if spec.form is not SpecForm.IMAGE:
            name = images.official_image_name(spec, device, self._settings.image_repository)
        if "@" in name:
            return name
        with engine_errors(f"look up {name} in its registry"):
            return f"{name}@{self._client.images.get_registry_data(name).id}"

    def patched(self, target: Target, patches: Sequence[Patch]) -> Target:
        return image_patched(target, self._runtime, patches)

    def runtime_for(self, target: Target) -> Runtime:
        return self._runtime

    def contain(self, target: Target, folders: list[str]) -> tuple[Target, Runtime]:
        """Mounts a host's environment into an image. `folders` are those that its Python reads."""
        if name := self._settings.base_image:
            image = self._image(name, target)
            # The image brings its own system; a Python under /usr has to be there too.
            folders = [f for f in folders if not Path(f).resolve().is_relative_to("/usr")]
        else:
            image = images.host_system_image(self._client)
        target = _in_image(target, image, folders)
        where = f"{target.spec} in the image {image.name}"
        probe(self._runtime, NodeNeeds(where, target.python, image.id, read_only=target.mounts))
        return target, self._runtime

    def _image(self, name: str, expected: Target, refresh: bool = False) -> images.Image:
        with engine_errors(f"find the image {name}"):
            if refresh or not images.exists(self._client, name):
                downloads.before_installing(f"the image {name}", expected)
            else:
                debug(f"Docker has the image {name}")
        return images.ensure_image(self._client, name, refresh=refresh)


def _in_image(target: Target, image: images.Image, folders: Iterable[str]) -> Target:
    paths = {*image.mounts, *folders}
    outermost = [p for p in paths if not any(str(above) in paths for above in Path(p).parents)]
    return replace(
        target,
        image_name=image.name,
        image_id=image.id,
        image_digest=image.digest,
        mounts=tuple(sorted(outermost)),
    )


def image_patched(target: Target, runtime: Runtime, patches: Sequence[Patch]) -> Target:
    """Applies patches as one more layer on the target's image."""
    assert target.image_name and target.image_id and target.image_digest
    base = images.Image(target.image_name, target.image_id, target.image_digest)
    needs = NodeNeeds(f"the image {base.name}", target.python, base.id)
    changes = patching.changes_for(patches, runtime, needs)
    client, name = connect(), f"{LABEL}-patched:{cache.digest([base.id, changes.files])}"
    images.hold(name)
    with engine_errors(f"patch {base.name}"):
        if not images.exists(client, name):
            downloads.before_installing("", target)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "files.json").write_text(json.dumps(changes.files))
                script = patching.script_calling(f"write_from('{INSIDE}/files.json')")
                derive(client, base, [target.python, "-c", script], folder, name)
            images.remember(client, name, shared_with=base)
    needs = replace(needs, image=images.ensure_image(client, name).id)
    patching.require_imported(changes, runtime, needs)
    # The name and the digest stay the original's, which is what another machine can pull.
    vocabulary = probe(runtime, needs).as_target(target.spec, target.python).vocabulary
    return replace(target, image_id=needs.image, vocabulary=vocabulary)
