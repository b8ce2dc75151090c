"""Which YAML files of a pytest run are scenarios, and of which project.

Other projects' test runs come here for every YAML file that they have, so this has to stay light.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from harness.core.errors import UsageError
from harness.scenario.project import (
    SCENARIO_SUFFIXES,
    Project,
    find_project,
    is_kept_from_pytest,
    looks_like_scenario,
    project_at,
)
from harness.scenario.recognition import is_surely_scenario


class Scope:
    """Decides which files of one pytest run are scenarios."""

    def __init__(self, rootdir: Path, is_asked_for: bool) -> None:
        """`is_asked_for` says that the command line has one of the harness's options."""
        self._main, self._is_asked_for = find_project(rootdir), is_asked_for
        self._claimed: Project | None = None
        self._folders_by_root: dict[Path, list[Path]] = {}
        self._nearest = cache(self._find_nearest)
        self._owner = cache(self._find_owner)
        self._has_sure_scenario = cache(_has_sure_scenario)

    def claim(self, file: Path, is_named: bool) -> Project | None:
        """Returns a file's project if the file is a scenario. All must be of one project."""
        if project := self._project_of(file, is_named):
            self._claimed = first = self._claimed or project
            if first.root != project.root:
                cause = "each have their own settings; run their scenarios apart"
                raise UsageError(f"the projects {first.root} and {project.root} {cause}")
        return project

    def project_selected_by(self, argument: Path) -> Project | None:
        """Returns the project whose scenarios a path on pytest's command line selects."""
        path = argument.resolve()
        if path.is_file():
            is_yaml = path.suffix.lower() in SCENARIO_SUFFIXES
            return self._project_of(path, is_named=True) if is_yaml else None
        for project in (self._main, self._nearest(str(path))):
            for folder in self._folders(project):
                overlap = max(path, folder)  # the inner one, if either holds the other
                is_selected = overlap.is_relative_to(path) and overlap.is_relative_to(folder)
                files = map(Path, _yaml_files(overlap))
                if is_selected and self._is_in_use(project) and any(map(project.owns, files)):
                    return project
        return None

    def scenarios_under(self, folder: Path, norecursedirs: list[str]) -> list[Path]:
        """Lists the scenarios below a folder. Only the scenario folders in it are searched."""
        real, found = folder.resolve(), set[Path]()
        for project in (self._main, self._nearest(str(folder.parent))):
            for top in self._folders(project):
                is_above = top.is_relative_to(real) and not is_kept_from_pytest(top, norecursedirs)
                if is_above or top in real.parents:
                    inner = folder / max(top, real).relative_to(real)
                    found |= {*map(Path, _yaml_files(inner))}
        return sorted(file for file in found if self._project_of(file, is_named=False))

    def has_passed_over_some(self) -> bool:
        """Whether files were left out that `vllm-harness run` would take for scenarios."""
        files = (Path(file) for top in self._folders(self._main) for file in _yaml_files(top))
        with suppress(OSError):
            return not self._is_in_use(self._main) and any(map(self._main.owns, files))
        return False

    def _project_of(self, file: Path, is_named: bool) -> Project | None:
        folder = os.path.dirname(file)
        if (owner := self._owner(folder)) and owner.owns(file):
            return owner
        if not is_named:
            return None
        project = self._nearest(folder)
        is_ours = is_surely_scenario(file) or (
            self._is_in_use(project) and looks_like_scenario(file)
        )
        return project if is_ours else None

    def _find_owner(self, folder: str) -> Project | None:
        place = os.path.realpath(folder) + "/"
        for project in (self._main, self._nearest(folder)):
            is_inside = any(place.startswith(f"{top}/") for top in self._folders(project))
            if is_inside and self._is_in_use(project):
                return project
        return None

    def _find_nearest(self, folder: str) -> Project:
        """Returns the nearest project with the table. In a monorepo it is below pytest's root."""
        if os.path.isfile(f"{folder}/pyproject.toml"):
            project = project_at(Path(folder))
            if project.table is not None:
                return project
        above = os.path.dirname(folder)
        return self._main if folder in (above, str(self._main.root)) else self._nearest(above)

    def _folders(self, project: Project) -> list[Path]:
        if project.root not in self._folders_by_root:
            self._folders_by_root[project.root] = project.scenario_folders
        return self._folders_by_root[project.root]

    def _is_in_use(self, project: Project) -> bool:
        """Whether a project uses the harness. Its `scenarios/` can be another tool's."""
        is_declared = project.table is not None or self._is_asked_for
        return is_declared or any(map(self._has_sure_scenario, self._folders(project)))


def _has_sure_scenario(folder: Path) -> bool:
    return any(map(is_surely_scenario, _yaml_files(folder)))


def _yaml_files(folder: Path | str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _yaml_files(entry.path)
            elif entry.name.lower().endswith(SCENARIO_SUFFIXES) and entry.is_file():
                yield entry.path
