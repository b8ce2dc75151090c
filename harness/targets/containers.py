"""Targets that run under Docker: images, and environments of the host mounted into one."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from harness.runtime import engine
from harness.runtime.base import NodeNeeds, Runtime
from harness.runtime.container import DockerRuntime
from harness.settings import Settings
from harness.target_spec import Form, Spec
from harness.targets import images
from harness.targets.additions import require_added
from harness.targets.image_additions import image_with
from harness.targets.probe import probe
from harness.targets.target import Target


class Containers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = engine.connect()
        self._runtime = DockerRuntime(self._client)

    def official_target(
        self, spec: Spec, device: str, variant: str | None
    ) -> tuple[Target, Runtime]:
        name = images.official_image_name(spec, device, self._settings.image_repository, variant)
        return self.image_target(spec, name)

    def image_target(self, spec: Spec, name: str) -> tuple[Target, Runtime]:
        image = images.ensure_image(self._client, name, refresh=spec.form is Form.NIGHTLY)
        found = probe(self._runtime, NodeNeeds(f"the image {name}", "python3", image.id))
        if added := self._settings.additions:
            image = image_with(self._client, image, found, added)
            found = probe(self._runtime, NodeNeeds(f"the image {image.name}", "python3", image.id))
            require_added(found, added)
        target = found.as_target(str(spec), found.python)
        return _in_image(target, image, []), self._runtime

    def contain(self, target: Target, folders: list[str]) -> tuple[Target, Runtime]:
        """`folders` are those that the target's Python reads from on the host."""
        if name := self._settings.base_image:
            image = images.ensure_image(self._client, name)
            # The image brings its own system; a Python under /usr has to be there too.
            folders = [f for f in folders if not Path(f).resolve().is_relative_to("/usr")]
        else:
            image = images.host_system_image(self._client)
        target = _in_image(target, image, folders)
        where = f"{target.spec} in the image {image.name}"
        probe(self._runtime, NodeNeeds(where, target.python, image.id, read_only=target.mounts))
        return target, self._runtime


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
