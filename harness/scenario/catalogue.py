"""Finding scenarios by name, in the user's project and in the bundled catalogue."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.text import did_you_mean, progress
from harness.scenario.cases import Case, load_cases
from harness.scenario.inheritance import bundled_folder
from harness.scenario.project import SCENARIO_SUFFIXES, Project, has_scenarios_name


def select_cases(project: Project, names: Sequence[str]) -> list[Case]:
    """Returns the cases of the named scenarios, cases, files and folders. No names means all."""
    candidates = _files_in(project.scenario_folders)
    own = [file for file in candidates if project.owns(file)]
    bundled = _files_in([bundled_folder()])
    if not names:
        for file in sorted({*candidates} - {*own}):
            progress(
                f"{file}: passed over, since it does not look like a scenario", logging.WARNING
            )
        names = [str(file) for file in own or bundled]
    cases: dict[str, Case] = {}
    problems = []
    for name in _with_folders_opened(names, {file.stem for file in own + bundled}):
        try:
            for case in _cases_named(name, own, bundled):
                twin = cases.setdefault(case.id, case).file
                if not twin.samefile(case.file):
                    raise UsageError(f"{twin} and {case.file} both have {case.id}; rename one")
        except UsageError as error:
            problems.append(str(error))
    if problems:
        raise UsageError("\n".join(problems))
    return list(cases.values())


def _with_folders_opened(names: Sequence[str], stems: set[str]) -> Iterator[str]:
    for name in names:
        is_folder = name not in stems and os.path.isdir(name)
        files = _files_in([Path(name)]) if is_folder else []
        yield from map(str, files) if files else [name]


def _cases_named(name: str, own: list[Path], bundled: list[Path]) -> list[Case]:
    path = Path(name)
    if os.path.exists(name) and not os.path.isdir(name):
        return load_cases(path)
    stem = name.partition("[")[0]
    files = [f for f in own if f.stem == stem] or [f for f in bundled if f.stem == stem]
    if len(files) > 1:
        raise UsageError(f"'{stem}' is both {files[0]} and {files[1]}; name the file")
    if files:
        cases = load_cases(files[0])
        if chosen := [case for case in cases if name in (stem, case.id)]:
            return chosen
        raise UsageError(f"there is no case '{name}'; {did_you_mean(name, (c.id for c in cases))}")
    if os.path.isdir(name):
        raise UsageError(f"{name}: this folder has no scenario files")
    if "/" in name or path.suffix in SCENARIO_SUFFIXES:
        raise UsageError(f"{name}: there is no such file")
    stems = {file.stem for file in own + bundled}
    raise UsageError(f"there is no scenario '{name}'; {did_you_mean(stem, stems)}")


def _files_in(folders: Iterable[Path]) -> list[Path]:
    files = (file for folder in folders for file in folder.rglob("*"))
    return sorted(f for f in files if has_scenarios_name(f) and f.is_file())
