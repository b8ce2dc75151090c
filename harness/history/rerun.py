"""The options that a recording was made with, and the command that makes it again."""

import math
import shlex
from datetime import date
from pathlib import Path
from typing import Any

from harness.history.changes import Change
from harness.history.observation import Observation
from harness.project import Project
from harness.scenario.inheritance import bundled_folder
from harness.scenario.variables import names_in
from harness.target_spec import Form

_SWITCHES = ("tiny", "share_gpu", "share_compile_cache", "strict", "core_dumps")
_VALUES = ("dependencies_as_of", "base_image")


def recorded_settings(seen: Observation) -> dict[str, Any]:
    """By the names of `Settings`."""
    manifest = seen.manifest
    is_tiny = manifest["device"] != "cpu" and bool(manifest["model"].get("stands_in_for"))
    # Older recordings lack some of these, and then the project's own settings hold.
    names = ("base_image", "share_compile_cache", "core_dumps")
    given = {name: value for name in names if (value := manifest.get(name))}
    if day := manifest.get("dependencies_as_of"):
        given["dependencies_as_of"] = date.fromisoformat(day)
    return given | {
        "device": manifest["device"],
        "runtime": manifest["runtime"],
        "tiny": is_tiny,
        "share_gpu": bool(manifest.get("share_gpu")),
        "strict": bool(manifest.get("strict")),
        "additions": list(seen.build.additions if seen.build else ()),
        "patch": Path(patch) if (patch := seen.build and seen.build.patch_option) else None,
    }


def command_for(change: Change, project: Project) -> str | None:
    """A flaky case is repeated until its failure has 19 chances in 20 to show."""
    seen, rate = change.shown_by, change.rate
    if seen is None or seen.build is None:
        return None
    is_flaky = rate and 0 < rate.failures < rate.runs
    repeat = math.ceil(math.log(0.05, 1 - rate.failures / rate.runs)) if rate and is_flaky else 1
    settings, target = recorded_settings(seen), seen.build.pinned
    words = ["vllm-harness", "run", _name(seen, project), "--vllm", target]
    words += ["--patch", settings["patch"]] if settings["patch"] else []
    words += ["--device", settings["device"], "--runtime", settings["runtime"]]
    for name in filter(settings.get, (*_SWITCHES, *_VALUES)):
        words.append(f"--{name.replace('_', '-')}")
        if name in _VALUES:
            words.append(settings[name])
    words += [word for addition in settings["additions"] for word in ("--with", addition)]
    if (rules := seen.manifest.get("rules")) and project.rules_file is None:
        words += ["--rules", rules]
    command = shlex.join(map(str, words + ["--repeat", str(repeat)] * (repeat > 1)))
    scenario = seen.manifest["scenario"]
    if names := names_in([scenario.get("args"), scenario.get("env")]):
        command += f"  # set {' and '.join(names)} first"
    if target == Form.NIGHTLY and seen.build.revision:  # --vllm takes only a full hash
        command += f"  # nightly has moved on: name the full hash of {seen.build.revision}"
    return command


def _name(seen: Observation, project: Project) -> str:
    """A file outside the project's folders cannot be found by its name."""
    file = Path(seen.manifest.get("file", ""))
    is_elsewhere = file.is_file() and not project.owns(file)
    if is_elsewhere and not file.resolve().is_relative_to(bundled_folder().resolve()):
        return str(file)
    return seen.case
