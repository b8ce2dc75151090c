"""Keyword arguments as a run's settings, and names as its cases."""

import os
from pathlib import Path
from typing import Literal, TypedDict

from harness.errors import UsageError
from harness.options import OPTIONS, Option
from harness.project import find_project
from harness.scenario.cases import Case
from harness.scenario.catalogue import select_cases
from harness.settings import Settings, load_settings
from harness.text import did_you_mean

StrPath = str | os.PathLike[str]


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
    known = {option.attribute: option for option in OPTIONS if option.in_api}
    for name, value in options.items():
        if name not in known:
            raise UsageError(f"no option '{name}'; {did_you_mean(name, known)}")
        if value is not None:
            _check_type(known[name], value)
    project = find_project(Path.cwd())
    return select_cases(project, [os.fspath(scenario)]), load_settings(project, options)


def _check_type(option: Option, value: object) -> None:
    name = option.attribute
    if option.choices:
        if value not in option.choices:
            fix = did_you_mean(str(value), option.choices)
            raise UsageError(f"{name} cannot be '{value}'; {fix}")
        return
    if option.metavar is None:
        fits, wanted = isinstance(value, bool), "True or False"
    elif option.is_path:
        fits, wanted = isinstance(value, str | os.PathLike), "a path"
    else:  # as a number, the version 0.30 would be 0.3
        fits, wanted = isinstance(value, str), "text"
    if not fits:
        raise UsageError(f"{name} takes {wanted}, not {value!r}")
