"""The settings that make a replay the run that was recorded."""

import json
import os
import re
import shlex
from datetime import date
from pathlib import Path
from typing import Any

from harness import cache
from harness.errors import UsageError
from harness.record.format import write_atomically
from harness.record.redaction import PLACEHOLDER
from harness.record.secrets import MASK
from harness.replay import archive
from harness.replay.source import Replay
from harness.scenario.consistency import conflicts
from harness.scenario.schema import Scenario
from harness.target_spec import Form, parse_spec

_AS_API_KEY = re.compile(rf"""(?i)(?:api[_-]key[ =]|Bearer )["']?{re.escape(MASK)}""")


def recorded_options(replay: Replay, has_other_vllm: bool, scratch: Path) -> dict[str, Any]:
    """By the names of `Settings`. Another vLLM comes without the recorded one's changes."""
    manifest = replay.manifest
    options: dict[str, Any] = {name: bool(manifest.get(name)) for name in ("share_gpu", "strict")}
    if has_other_vllm:
        return options | {"device": manifest["device"]}
    return options | {
        "device": manifest["device"],
        "runtime": manifest["runtime"] if manifest["runtime"] in ("docker", "local") else None,
        "vllm": _target(replay),
        "additions": list(replay.build.additions),
        "patch": _patch(replay, scratch),
        "dependencies_as_of": _day(replay),
    }


def require_whole(replay: Replay) -> None:
    case = replay.case
    if found := PLACEHOLDER.search(json.dumps(case.scenario.model_dump(mode="json"))):
        raise UsageError(
            f"its scenario has {found[0]} for something that was redacted; unzip the bundle, "
            f"put your own value into {archive.SCENARIO}, and name that folder"
        )
    if unset := [name for name in case.scenario.secret_names if not os.environ.get(name)]:
        raise UsageError(f"no secret is recorded, so set {' and '.join(unset)} to the whole value")
    if command := next(filter(_lacks_a_secret, _commands(case.scenario)), None):
        raise UsageError(
            f"no secret is recorded, and `{shlex.join(command)}` needs one; run the scenario's own "
            f"file, or unzip the bundle and put the value into {archive.SCENARIO}"
        )
    for _, cause in conflicts(case.scenario, case.file.parent):
        raise UsageError(f"its scenario does not work here: {cause}")


def _commands(scenario: Scenario) -> list[list[str]]:
    loads = (load.command for load in scenario.load)
    return [*filter(None, (scenario.script, scenario.container.entrypoint, *loads))]


def _lacks_a_secret(command: list[str]) -> bool:
    """The mask will do as the server's key, since the server gets it too."""
    return MASK in _AS_API_KEY.sub("", " ".join(command))


def _target(replay: Replay) -> str:
    build, fix = replay.build, "name that vLLM, or another, with --vllm"
    lost = f"it ran vLLM {build.version} as {build.pinned}"
    if build.pinned == Form.NIGHTLY or PLACEHOLDER.search(build.pinned):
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
    """A release gets the dependencies of its own day anyway, and an image brings its own."""
    manifest = replay.manifest
    if asked := manifest.get("dependencies_as_of"):
        return str(asked)
    if replay.build.pinned != replay.build.revision or replay.build.is_release:
        return None
    day = str(manifest["target"].get("dependencies_as_of") or manifest.get("started", "")[:10])
    return day if "" < day < str(date.today()) else None
