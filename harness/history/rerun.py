"""The options that a recording was made with, and the command that makes it again."""

import math
from pathlib import Path

from harness.history.changes import Change
from harness.history.observation import Observation
from harness.project import Project
from harness.run.spec import RunSpec
from harness.scenario.inheritance import bundled_folder
from harness.scenario.variables import names_in
from harness.target_spec import Form


def recorded_spec(seen: Observation, project: Project) -> RunSpec:
    """The project's own rules win, since the recorded path may be another machine's."""
    assert seen.build
    spec = RunSpec.from_manifest(seen.manifest, seen.build.pinned)
    return spec.without("rules") if project.rules_file else spec


def command_for(change: Change, project: Project) -> str | None:
    """A flaky case is repeated until its failure has 19 chances in 20 to show."""
    seen, rate = change.shown_by, change.rate
    if seen is None or seen.build is None:
        return None
    is_flaky = rate and 0 < rate.failures < rate.runs
    repeat = math.ceil(math.log(0.05, 1 - rate.failures / rate.runs)) if rate and is_flaky else 1
    command = recorded_spec(seen, project).command("run", _name(seen, project))
    if repeat > 1:
        command += f" --repeat {repeat}"
    scenario = seen.manifest["scenario"]
    if names := names_in([scenario.get("args"), scenario.get("env")]):
        command += f"  # set {' and '.join(names)} first"
    if seen.build.pinned == Form.NIGHTLY and seen.build.revision:  # --vllm takes only a full hash
        command += f"  # nightly has moved on: name the full hash of {seen.build.revision}"
    return command


def _name(seen: Observation, project: Project) -> str:
    """A file outside the project's folders cannot be found by its name."""
    file = Path(seen.manifest.get("file", ""))
    is_elsewhere = file.is_file() and not project.owns(file)
    if is_elsewhere and not file.resolve().is_relative_to(bundled_folder().resolve()):
        return str(file)
    return seen.case
