"""Images as targets on Kubernetes, where only a pod can look into one.

Nothing is built or pushed. A target's `recipe` has the scripts with which each pod's container
gets the `--with` packages and the patches, and the folders that those scripts need.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.backends import sending
from harness.backends.base import Runtime
from harness.backends.docker.images import official_image_name
from harness.backends.kubernetes.manifest import FILES
from harness.backends.kubernetes.runtime import Namespace, Pods
from harness.core import cache, downloads
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.core.target import Target
from harness.core.target_spec import Spec, SpecForm
from harness.core.text import progress
from harness.scenario.settings import Settings
from harness.targets import patching
from harness.targets.additions import require_added
from harness.targets.containers import fetch_what_is_missing
from harness.targets.patch import Patch
from harness.targets.pins import Pins
from harness.targets.probe import EnvironmentInfo, probe

_AS_ITS_USER = """
import os, sys
sys.argv[1:] = {arguments!r}
try:
    exec({script!r})
except OSError as error:
    sys.exit(
        f"user {{os.geteuid()}} cannot change the image's vLLM ({{error}}); "
        "let the pod template run it as root, or build an image with the change"
    )
"""


class PodImages:
    """The `ImageSource` for Kubernetes."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._namespace = settings, Namespace(settings)

    def image_target(self, spec: Spec, name: str) -> tuple[Target, Runtime]:
        version = spec.value if spec.form is SpecForm.RELEASE else Target.UNKNOWN_VERSION
        expected = replace(Target.expected(version, "<in the image>", name), files=FILES)
        downloads.before_installing(f"the image {name}, on each node that lacks it", expected)
        pins, is_nightly = Pins(self._settings), spec.form is SpecForm.NIGHTLY
        if not (digest := pins.get(name)):
            target = self._look_into(spec, name, name, pulls_anew=is_nightly)
            can_move = is_nightly or (spec.form is SpecForm.IMAGE and "@" not in name)
            own = target.image_id or ""
            # Another shard may have been quicker.
            digest = pins.agree(name, lambda: own) if can_move and "@" in own else own
            if digest == own:
                return target, self._namespace
        return self._look_into(spec, name, digest), self._namespace

    def with_digest(self, spec: Spec, device: str) -> str:
        name = spec.value
        if spec.form is not SpecForm.IMAGE:
            name = official_image_name(spec, device, self._settings.image_repository)
        if "@" in name:
            return name
        with self._namespace.pods(_needs(name), pulls_anew=True) as pods:
            _, has_digest, digest = _pinned(name, pods).partition("@")
        if not has_digest:
            raise MachineError(f"the image {name} is from no registry, and so has no digest")
        return f"{name}@{digest}"

    def patched(self, target: Target, patches: Sequence[Patch]) -> Target:
        name = f"the image {target.image_name}"
        with self._namespace.pods(target.node_needs(name)) as pods:
            changes = patching.changes_for(patches, pods, target.node_needs(name))
            write = f"write_into_own({changes.files!r})"
            target = replace(
                target, recipe=_with_script(target.recipe, patching.script_calling(write))
            )
            patching.require_imported(changes, pods, target.node_needs(name))
            found = probe(pods, target.node_needs(name))
        return replace(target, vocabulary=found.as_target(target.spec, target.python).vocabulary)

    def contain(self, target: Target, folders: list[str]) -> tuple[Target, Runtime]:
        raise MachineError(f"{target.spec} is no image, so it cannot get to a pod")

    def runtime_for(self, target: Target) -> Runtime:
        return self._namespace

    def _look_into(self, spec: Spec, name: str, wanted: str, pulls_anew: bool = False) -> Target:
        needs = _needs(wanted)
        with self._namespace.pods(needs, pulls_anew=pulls_anew) as pods:
            found, image, digest = (
                probe(pods, needs),
                _pinned(wanted, pods),
                pods.job.pods[0].image_id,
            )
            if added := self._settings.additions:
                needs = replace(needs, recipe=_adding(found, added))
                require_added(found := probe(pods, needs), added)
        return replace(
            found.as_target(str(spec), found.python),
            image_name=name,
            image_id=image,
            image_digest=image if "@" in image else digest.rpartition("@")[2],
            files=FILES,
            recipe=needs.recipe,
        )


def _needs(image: str) -> NodeNeeds:
    return NodeNeeds(f"the image {image}", "python3", image)


def _pinned(name: str, pods: Pods) -> str:
    """Gives the image by its digest, so that every machine runs the same whatever its tag does.

    One that was loaded into the nodes by hand, as with kind, has no digest under its own name.
    """
    if "@" in name:
        return name
    theirs, has_digest, digest = pods.job.pods[0].image_id.partition("@")
    folder, slash, last = name.rpartition("/")
    last = last.partition(":")[0]
    is_its_own = has_digest and theirs.rpartition("/")[2] == last
    return f"{folder}{slash}{last}@{digest}" if is_its_own else name


def _adding(found: EnvironmentInfo, additions: Sequence[str]) -> str:
    """Returns the recipe for `--with`. This host's uv fetches, so pods need no index."""
    what, key = (
        ", ".join(additions),
        cache.digest([found.packages, found.python_version, additions]),
    )
    progress(f"Adding {what} to the image's pods")
    cache.hold(entry := cache.entry_path("sent", f"with-{key}"))
    folder = cache.build_once(entry, lambda draft: fetch_what_is_missing(found, additions, draft))
    if not any(file.is_file() and file.name != ".lock" for file in folder.rglob("*")):
        return _with_script(None, "")  # the image has them all
    if not (place := sending.place_for(FILES, folder)):
        cause = f"is over {sending.LIMIT}, and so cannot be sent to pods"
        raise MachineError(f"{what} {cause}; build an image that has it")
    script = Path(__file__).with_name("replace_script.py").read_text()
    return _with_script(None, script, {place: str(folder)})


def _with_script(recipe: str | None, script: str, sent: dict[str, str] | None = None) -> str:
    """Adds a script to a recipe. Its arguments are the places of what is sent for it."""
    before = json.loads(recipe) if recipe else {"sent": {}, "scripts": []}
    script = _AS_ITS_USER.format(script=script, arguments=list(sent or ()))
    return json.dumps(
        {"sent": before["sent"] | (sent or {}), "scripts": [*before["scripts"], script]}
    )
