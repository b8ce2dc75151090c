"""What a scenario without a server cannot have."""

import os
from collections.abc import Iterator
from pathlib import Path

from harness.scenario.document import KeyPath
from harness.scenario.schema import Scenario

_OFFLINE_PATTERNS = ("burst", "one_rank", "waves", "sweep", "shared_prefix")
_UNFIT = {
    "serve": ("script", "placeholder_prompt"),
    "offline": ("script", "shutdown", "fault"),
    "script": ("args", "load", "outputs", "shutdown", "fault", "placeholder_prompt"),
}


def entrypoint_conflicts(scenario: Scenario, folder: Path) -> Iterator[tuple[KeyPath, str]]:
    entrypoint = scenario.entrypoint
    for key in _UNFIT[entrypoint]:
        if getattr(scenario, key) != Scenario.model_fields[key].default:
            yield (key,), f"`{key}` has no meaning with the entrypoint {entrypoint}; remove it"
    if entrypoint == "script" and scenario.script is None:
        yield ("entrypoint",), "this entrypoint needs `script`; add it"
    if scenario.script and not os.path.isfile(folder / scenario.script[0]):
        cause = f"script: there is no file {folder / scenario.script[0]}"
        yield ("script",), f"{cause}; to give arguments, write a list such as [run.py, --fast]"
    for index, load in enumerate(scenario.load if entrypoint == "offline" else ()):
        if load.pattern not in _OFFLINE_PATTERNS:
            choices = ", ".join(_OFFLINE_PATTERNS)
            yield ("load", index, "pattern"), f"load: {load.pattern} needs a server; use {choices}"
        if load.api == "chat":
            yield ("load", index, "api"), "load.api: chat needs a server; remove it"
        if load.limits.ttft or load.limits.itl:
            yield ("load", index, "limits"), "load.limits: only throughput can be seen offline"
