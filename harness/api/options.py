"""Keyword arguments as a run's settings, and names as its cases."""

import os
from pathlib import Path
from typing import Literal, TypedDict

from harness.errors import UsageError
from harness.options import OPTIONS
from harness.project import find_project
from harness.scenario.cases import Case
from harness.scenario.catalogue import select_cases
from harness.settings import Settings, load_settings
from harness.text import did_you_mean

StrPath = str | os.PathLike[str]
_TYPES: dict[object, tuple[tuple[type, ...], str]] = {
    str: ((str,), "text"),  # as a number, the version 0.30 would be 0.3
    bool: ((bool,), "True or False"),
    StrPath: ((str, os.PathLike), "a path"),
}


class Options(TypedDict, total=False):
    """Each is the command's option of that name. The defaults come from pyproject.toml."""

    vllm: str
    runtime: Literal["docker", "local", "slurm"]
    device: Literal["cuda", "cpu"]
    tiny: bool
    share_gpu: bool
    strict: bool
    patch: StrPath
    rules: StrPath
    results: StrPath


def choose(scenario: StrPath, options: Options) -> tuple[list[Case], Settings]:
    choices = {option.attribute: option.choices for option in OPTIONS}
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise UsageError(f"no option '{name}'; {did_you_mean(name, Options.__annotations__)}")
        if choices[name] and value not in (*choices[name], None):
            raise UsageError(
                f"{name} cannot be '{value}'; {did_you_mean(str(value), choices[name])}"
            )
        wanted = Options.__annotations__[name]
        if not (choices[name] or value is None or isinstance(value, _TYPES[wanted][0])):
            raise UsageError(f"{name} takes {_TYPES[wanted][1]}, not {value!r}")
    project = find_project(Path.cwd())
    return select_cases(project, [os.fspath(scenario)]), load_settings(project, options)
