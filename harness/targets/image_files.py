"""Targets for Apptainer and Pyxis: a registry's image as a file in the cache, or the user's own."""

import hashlib
import os
import platform
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from harness.backends import apptainer
from harness.backends.agent.supervisor import scratch
from harness.backends.base import Runtime
from harness.backends.docker.images import official_image_name
from harness.backends.image_file import ImageFile
from harness.backends.slurm import cluster
from harness.backends.slurm.containers import Step
from harness.backends.slurm.short_jobs import PyxisScripts, run_on_a_node
from harness.core import cache, downloads
from harness.core.debug import debug_command
from harness.core.errors import MachineError, UnavailableError, UsageError
from harness.core.lifetime import end_with_parent
from harness.core.plan import NodeNeeds
from harness.core.recording.format import write_atomically
from harness.core.target import Target
from harness.core.target_spec import Spec, SpecForm, is_image_file
from harness.core.text import progress
from harness.core.waiting import Wait
from harness.scenario.settings import Settings
from harness.targets import overlays, patching, registry
from harness.targets.additions import require_added
from harness.targets.eviction import keep_under
from harness.targets.patch import Patch
from harness.targets.pins import Pins
from harness.targets.probe import probe
from harness.targets.registry import Reference


class _Image(NamedTuple):
    """An image that is ready as a file."""

    file: ImageFile
    digest: str  # the registry's, or else that of the file


class _ImageFiles(ABC):
    """Makes targets of image files. The cache keeps them by digest, so a moved tag is a miss."""

    engine: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self._settings, self._runtime = settings, runtime

    @abstractmethod
    def _convert(self, image: Reference, file: Path) -> None:
        """Pulls an image by its digest, and writes it as that file."""

    def image_target(self, spec: Spec, name: str) -> tuple[Target, Runtime]:
        version = spec.value if spec.form is SpecForm.RELEASE else Target.UNKNOWN_VERSION
        expected = Target.expected(version, "<in the image>", name)
        image = self._image(
            name, expected, can_move=spec.form in (SpecForm.NIGHTLY, SpecForm.IMAGE)
        )
        what, runtime = f"the image {name}", self._runtime
        found = probe(runtime, NodeNeeds(what, "python3", image.digest, recipe=image.file.recipe))
        target = _in_image(found.as_target(str(spec), found.python), image)
        if added := self._settings.additions:
            copy = overlays.with_additions(target, runtime, found, added)
            require_added(found := probe(runtime, copy.node_needs(what)), added)
            target = _in_image(found.as_target(str(spec), found.python), image)
            target = replace(target, image_id=copy.image_id, recipe=copy.recipe)
        return target, runtime

    def with_digest(self, spec: Spec, device: str) -> str:
        name = spec.value
        if spec.form is not SpecForm.IMAGE:
            name = official_image_name(spec, device, self._settings.image_repository)
        if "@" in name or is_image_file(name):
            return name
        return f"{name}@{registry.pinned(name).partition('@')[2]}"

    def patched(self, target: Target, patches: Sequence[Patch]) -> Target:
        what, runtime = f"the image {target.image_name}", self._runtime
        changes = patching.changes_for(patches, runtime, target.node_needs(what))
        target = overlays.with_changes(target, runtime, changes)
        patching.require_imported(changes, runtime, target.node_needs(what))
        found = probe(runtime, target.node_needs(what)).as_target(target.spec, target.python)
        return replace(target, vocabulary=found.vocabulary)

    def contain(self, target: Target, folders: list[str]) -> tuple[Target, Runtime]:
        if name := self._settings.base_image:
            image = self._image(name, target, can_move=True)
            # The image brings its own system; a Python under /usr has to be there too.
            paths = {f for f in folders if not Path(f).resolve().is_relative_to("/usr")}
        else:
            paths = {*apptainer.system_paths(), *folders}
            entry = cache.entry_path("systems", cache.digest(apptainer.system_paths()))
            folder = cache.build_once(entry, apptainer.write_skeleton)
            image = _Image(ImageFile("this host's system", str(folder)), entry.name)
        outermost = [p for p in paths if paths.isdisjoint(map(str, Path(p).parents))]
        target = replace(_in_image(target, image), mounts=tuple(sorted(outermost)))
        probe(self._runtime, target.node_needs(f"{target.spec} in the image {target.image_name}"))
        return target, self._runtime

    def runtime_for(self, target: Target) -> Runtime:
        image, images = ImageFile.of(target.recipe), cache.cache_folder() / "images"
        for path in map(Path, (image.path, *image.overlays.values())):
            if path.is_relative_to(images):
                cache.hold(images / path.relative_to(images).parts[0])
        return self._runtime

    def _image(self, name: str, expected: Target, can_move: bool) -> _Image:
        if is_image_file(name):
            return self._own_file(os.path.abspath(os.path.expanduser(name)))
        if can_move and "@" not in name:  # all shards of a night take the first one's
            pinned = Pins(self._settings).agree(name, lambda: self._look_up(name, can_move))
        else:
            pinned = self._look_up(name, can_move)
        if not (file := self._cached(pinned)).exists():
            downloads.before_installing(f"the image {name}", expected)
            keep_under(self._settings.cache_limit)  # each night's would soon fill a home folder

        def build(draft: Path) -> None:
            progress(f"Pulling {name}, and converting it for {self.engine}")
            with Wait(f"converting {name}"):
                self._convert(Reference.of(pinned), draft / file.name)

        cache.hold(file.parent)
        cache.build_once(file.parent, build)
        return _Image(ImageFile(name, str(file)), pinned)

    def _cached(self, pinned: str) -> Path:
        image, suffix = Reference.of(pinned), self.suffixes[0]
        key = cache.digest([image.digest, platform.machine(), suffix])
        return cache.entry_path("images", f"{Path(image.path).name}-{key}") / f"image{suffix}"

    def _look_up(self, name: str, can_move: bool) -> str:
        """Without its registry, only a release or a commit is still what it was last time."""
        note = cache.entry_path("tags", cache.digest(name))
        try:
            pinned = registry.pinned(name)
        except registry.Unreachable as error:
            if not (note.is_file() and self._cached(last := note.read_text()).exists()):
                raise
            if can_move:
                fix = f"The cache has what it was before, which you can name as {last}"
                raise MachineError(f"{error}. {fix}") from error
            progress(f"Taking {name} from the cache ({error})")
            return last
        _remember(note, pinned)
        return pinned

    def _own_file(self, path: str) -> _Image:
        if not path.endswith(self.suffixes):
            raise UsageError(f"{self.engine} takes a {self.suffixes[0]} file, and not {path}")
        if not os.path.isfile(path):
            raise UnavailableError(f"there is no image file {path}")
        status = os.stat(path)
        state = [path, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if (note := cache.entry_path("tags", cache.digest(state))).is_file():
            return _Image(ImageFile(path, path), note.read_text())
        with Wait(f"reading {path}"), open(path, "rb") as file:
            digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        _remember(note, digest)
        return _Image(ImageFile(path, path), digest)


class ApptainerImages(_ImageFiles):
    """SIF files. This host converts them and looks into them, also for Slurm's nodes."""

    engine, suffixes = "Apptainer", (".sif",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, apptainer.ApptainerRuntime(settings.runtime == "slurm"))

    def _convert(self, image: Reference, file: Path) -> None:
        program, env = apptainer.require_program(), apptainer.without_flags(os.environ)
        if login := registry.login_for(image.host):
            env["APPTAINER_DOCKER_USERNAME"], env["APPTAINER_DOCKER_PASSWORD"] = login
        source = f"docker://{image.host}/{image.path}@{image.digest}"
        command = [program, "--quiet", "build", str(file), source]
        _run_converter(command, env, "APPTAINER_CACHEDIR", "APPTAINER_TMPDIR", file)


class PyxisImages(_ImageFiles):
    """Enroot's squashfs files. A job converts them unless this host has Enroot."""

    engine, suffixes = "Pyxis", (".sqsh", ".squashfs")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, PyxisScripts(settings.slurm_options))

    def _convert(self, image: Reference, file: Path) -> None:
        # Older releases of Enroot take a digest only in the place of a tag.
        source = f"docker://{image.host}#{image.path}:{image.digest}"
        command = ["enroot", "import", "--output", str(file), source]
        if shutil.which("enroot"):
            _run_converter(command, os.environ, "ENROOT_CACHE_PATH", "ENROOT_TEMP_PATH", file)
        else:
            step = Step(command, [str(file.parent)], cluster.environment())
            run_on_a_node(f"the import of {image.path}", self._settings.slurm_options, step)


def _run_converter(
    command: list[str], env: Mapping[str, str], for_layers: str, for_temp: str, file: Path
) -> None:
    """The two variables name its folders. Its layers would else stay in the home folder."""
    temp, layers = scratch.create(), file.with_name("layers")
    layers.mkdir()
    debug_command(command)
    try:
        done = subprocess.run(
            command,
            env={for_temp: temp, **env, for_layers: str(layers)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            preexec_fn=end_with_parent,
        )
    finally:
        for folder in (temp, layers):
            shutil.rmtree(folder, ignore_errors=True)
    if done.returncode != 0:
        cause = cluster.last_words(done.stderr)
        fix = f"; {for_temp} names a larger folder" if "no space left" in cause.lower() else ""
        raise MachineError(f"cannot convert {command[-1]}: {cause}{fix}")


def _in_image(target: Target, image: _Image) -> Target:
    return replace(
        target,
        image_name=image.file.name,
        image_id=image.digest.rpartition("@")[2],
        image_digest=image.digest,
        recipe=image.file.recipe,
        shares_host=True,
    )


def _remember(note: Path, text: str) -> None:
    with suppress(OSError):  # a cache that cannot be written is only slower
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, text)
