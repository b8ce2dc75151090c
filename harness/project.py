"""The user's project: its root, its `[tool.vllm-harness]` table and its scenario folders.

pytest imports this module in every project that has the plugin, so it has to stay light.
"""

import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import UsageError

SCENARIO_SUFFIXES = (".yaml", ".yml")
_SCENARIO_KEY = re.compile(
    rb"^(?:\xef\xbb\xbf)?(?:(?:model|extends|stand_in|parallel|known_failure)[ \t]*:"
    rb"|\w+:.*\b(?:tiny-dense|tiny-moe|eager)\b)",
    re.MULTILINE,
)


class Project(NamedTuple):
    root: Path
    table: dict[str, Any] | None

    @property
    def scenario_folders(self) -> list[Path]:
        names = (self.table or {}).get("scenarios", ["scenarios"])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise self.mistake('scenarios must be a list of folders, such as ["scenarios"]')
        folders = [(self.root / name).resolve() for name in names]
        for folder in folders if "scenarios" in (self.table or {}) else ():
            if not folder.is_dir():
                raise self.mistake(f"scenarios: there is no folder {folder}")
        return folders

    @property
    def rules_file(self) -> Path | None:
        name = (self.table or {}).get("rules")
        if name is not None and not isinstance(name, str):
            raise self.mistake('rules must name a file, such as "rules.toml"')
        return None if name is None else self.root / name

    def mistake(self, cause: str) -> UsageError:
        return UsageError(f"{self.root / 'pyproject.toml'}: [tool.vllm-harness]: {cause}")

    def owns(self, file: Path) -> bool:
        """Whether a file is one of this project's scenarios.

        A project without the table may use `scenarios/` for something else, so there a file
        must also look like a scenario.
        """
        if not has_scenarios_name(file):
            return False
        if not any(file.parent.resolve().is_relative_to(f) for f in self.scenario_folders):
            return False
        return self.table is not None or looks_like_scenario(file)


def has_scenarios_name(file: Path) -> bool:
    """A name that starts with `_` marks settings that scenarios only extend."""
    return file.suffix.lower() in SCENARIO_SUFFIXES and not file.name.startswith("_")


def looks_like_scenario(file: Path) -> bool:
    with file.open("rb") as stream:
        return _SCENARIO_KEY.search(stream.read(1 << 20)) is not None


def find_project(start: Path) -> Project:
    """The nearest folder at or above `start` that has a pyproject.toml, else `start`."""
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if file.is_file():
            try:
                tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {})
            except (OSError, ValueError) as error:
                raise UsageError(f"{file}: {error}") from error
            return Project(folder, tools.get("vllm-harness"))
    return Project(start, None)
