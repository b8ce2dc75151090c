"""The settings that make a replay the run that was recorded."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from datetime import date
from pathlib import Path

from harness.backends.backend import (
    ContainerUse,
    find_backend,
)
from harness.core import cache
from harness.core.errors import UsageError
from harness.core.recording.format import write_atomically
from harness.core.recording.redaction import PLACEHOLDER
from harness.core.recording.secrets import MASK
from harness.core.target_spec import SpecForm, parse_spec
from harness.repro.replay import source
from harness.repro.replay.source import Replay
from harness.run.spec import RunSpec
from harness.scenario.consistency import conflicts
from harness.scenario.options import BACKENDS, OPTIONS, Affects
from harness.scenario.schema import Scenario

_AS_API_KEY = re.compile(rf"""(?i)(?:api[_-]key[ =]|Bearer )["']?{re.escape(MASK)}""")


def replay_spec(replay: Replay, given: Mapping[str, object], scratch: Path) -> RunSpec:
    """Returns the options that the recording adds to the `given` ones.

    If another vLLM is given, the recorded one's patches and added packages are dropped.
    """
    spec = RunSpec.from_manifest(replay.manifest, replay.build.pinned)
    redacted = [k for k, v in spec.manifest_fields().items() if PLACEHOLDER.search(str(v))]
    spec = spec.without("tiny", *redacted)  # the case names the model that ran
    if "vllm" in given:
        return spec.without(*given, *(o.attribute for o in OPTIONS if o.affects is Affects.TARGET))
    spec = spec.replace(
        vllm=_target(replay), patch=_patch(replay, scratch), dependencies_as_of=_day(replay)
    )
    recorded = spec.options["runtime"]
    if not (recorded in BACKENDS and find_backend(recorded).is_this_host):
        spec = spec.without("runtime")
    if (
        "runtime" in given
        and find_backend(str(given["runtime"])).containers is not ContainerUse.ALWAYS
    ):
        spec = spec.without("base_image")
    return spec.without(*given)


def require_whole(replay: Replay) -> None:
    """Raises UsageError if the scenario needs a value that was redacted, or cannot run here."""
    case = replay.case
    if found := PLACEHOLDER.search(json.dumps(case.scenario.model_dump(mode="json"))):
        raise UsageError(
            f"its scenario has {found[0]} for something that was redacted; unzip the bundle, "
            f"put your own value into {source.SCENARIO}, and name that folder"
        )
    if unset := [name for name in case.scenario.secret_names if not os.environ.get(name)]:
        raise UsageError(f"no secret is recorded, so set {' and '.join(unset)} to the whole value")
    if command := next(filter(_lacks_a_secret, _commands(case.scenario)), None):
        raise UsageError(
            f"no secret is recorded, and `{shlex.join(command)}` needs one; run the scenario's own "
            f"file, or unzip the bundle and put the value into {source.SCENARIO}"
        )
    for _, cause in conflicts(case.scenario, case.file.parent):
        raise UsageError(f"its scenario does not work here: {cause}")


def _commands(scenario: Scenario) -> list[list[str]]:
    loads = (load.command for load in scenario.load)
    return [*filter(None, (scenario.script, scenario.container.entrypoint, *loads))]


def _lacks_a_secret(command: list[str]) -> bool:
    """Tells whether a command needs a masked value. As an API key the mask itself works."""
    return MASK in _AS_API_KEY.sub("", " ".join(command))


def _target(replay: Replay) -> str:
    """Returns the `--vllm` value for the recorded build, or raises UsageError if there is none."""
    build, fix = replay.build, "name that vLLM, or another, with --vllm"
    lost = f"it ran vLLM {build.version} as {build.pinned}"
    if build.pinned == SpecForm.NIGHTLY or PLACEHOLDER.search(build.pinned):
        raise UsageError(f"{lost}, which does not lead to it any more; {fix}")
    try:
        return str(parse_spec(build.pinned))
    except UsageError:
        raise UsageError(f"{lost}, which is not here; {fix}") from None


def _patch(replay: Replay, scratch: Path) -> Path | None:
    if not (diff := replay.diff):
        return None
    scratch.mkdir(parents=True, exist_ok=True)
    write_atomically(file := scratch / f"{cache.digest(diff)}.patch", diff)
    return file


def _day(replay: Replay) -> str | None:
    """Returns the date of the dependencies to install. A release or an image needs none."""
    manifest = replay.manifest
    if asked := manifest.get("dependencies_as_of"):
        return str(asked)
    if replay.build.pinned != replay.build.revision or replay.build.is_release:
        return None
    day = str(manifest["target"].get("dependencies_as_of") or manifest.get("started", "")[:10])
    return day if "" < day < str(date.today()) else None
