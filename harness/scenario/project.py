"""The user's project: its root, its `[tool.vllm-harness]` table and its scenario folders.

pytest imports this module in every project that has the plugin, so it has to stay light.
"""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.errors import UsageError

SCENARIO_SUFFIXES = (".yaml", ".yml")
DEFAULT_FOLDER = "scenarios"
_PYTESTS_OWN = ("*.egg", ".*", "_darcs", "build", "CVS", "dist", "node_modules", "venv", "{arch}")
# Left to `re` to compile on first use, which most test runs never get to.
_SCENARIO_KEY = (
    rb"""\n["']?(?:(?:model|extends|stand.in|parallel|known.failure)["']?[ \t]*:"""
    rb"|\w+:.*\b(?:tiny-dense|tiny-moe|eager)\b)"
)
_OUR_TABLE = rb"""\n[ \t\[]*(?:tool *\. *)?["']?vllm.harness["']? *[].=](?!=)"""


class Project(NamedTuple):
    """The user's project. Its table is None if pyproject.toml has no `[tool.vllm-harness]`."""

    root: Path
    table: dict[str, Any] | None

    @property
    def listed_folders(self) -> list[Path]:
        """The scenario folders that the settings name, whether they exist or not."""
        names = (self.table or {}).get("scenarios", [DEFAULT_FOLDER])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise self.mistake('scenarios must be a list of folders, such as ["scenarios"]')
        return [(self.root / name).resolve() for name in names]

    @property
    def scenario_folders(self) -> list[Path]:
        folders = self.listed_folders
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
    """Whether it is a YAML file. A leading `_` marks one that scenarios only extend."""
    return file.suffix.lower() in SCENARIO_SUFFIXES and not file.name.startswith("_")


def is_kept_from_pytest(scenario_folder: Path, norecursedirs: Iterable[str]) -> bool:
    """Whether a pattern that the project added to `norecursedirs` names this very folder."""
    return any(scenario_folder.match(p) for p in norecursedirs if p and p not in _PYTESTS_OWN)


def may_have_table(folder: Path) -> bool:
    try:
        return b"harness" in searchable_text(folder / "pyproject.toml")
    except OSError:
        return False


def looks_like_scenario(file: Path) -> bool:
    return re.search(_SCENARIO_KEY, searchable_yaml(file)) is not None


def searchable_yaml(file: Path | str, limit: int = 1 << 20) -> bytes:
    """Returns `searchable_text` with each top-level key at a line's start, also for JSON."""
    text = searchable_text(file, limit)
    first = re.search(rb"\n(?:--- +)?( *)([^\s#%-])", text)
    if first is None or first[2] != b"{":
        return text.replace(b"\n" + first[1], b"\n") if first else text
    pieces, depth = [], 0
    for piece in re.split(rb"([][{},])\s*", text[first.start(2) :]):
        depth += (piece in (b"[", b"{")) - (piece in (b"]", b"}"))
        pieces.append(b"\n" if depth == 1 and piece in (b"{", b",") else piece)
    return b"".join(pieces)


def searchable_text(file: Path | str, limit: int = 1 << 20) -> bytes:
    """Returns a file's bytes for a search for keys: in lower case, with LF before every line.

    Nothing is decoded. Without its zeros, a key is found even in a file of mixed encodings, which
    is then refused with a cause instead of being passed over.
    """
    with open(file, "rb", buffering=0) as stream:
        content = stream.read(limit)
    return b"\n" + content.lstrip(b"\xef\xbb\xbf\xfe\xff").replace(b"\0", b"").lower()


def find_project(start: Path) -> Project:
    """The nearest folder at or above `start` that has a pyproject.toml, else `start`."""
    for folder in (start, *start.parents):
        if (folder / "pyproject.toml").is_file():
            return project_at(folder)
    return Project(start, None)


def project_at(root: Path) -> Project:
    """Reads a folder's pyproject.toml. A broken one is an error only if it has our table."""
    file, plain = root / "pyproject.toml", Project(root, None)
    try:
        text = searchable_text(file)
        if b"harness" not in text:
            return plain
        tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool")
    except (OSError, ValueError) as error:
        if isinstance(error, ValueError) and not re.search(_OUR_TABLE, text):
            return plain
        raise UsageError(f"{file}: {error}") from error
    tools = tools if isinstance(tools, dict) else {}
    if "vllm_harness" in tools:
        raise plain.mistake("its name has a dash, not an underscore")
    if not isinstance(table := tools.get("vllm-harness"), dict | None):
        raise plain.mistake("it must be one table")
    return Project(root, table)
