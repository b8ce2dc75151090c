"""vllm-harness init. It creates files and appends to them, and never changes what is there."""

import configparser
import glob
import json
import os
import shlex
import tomllib
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from harness.cli import common
from harness.cli.pipeline import Pipeline, pipeline_for
from harness.core.errors import UsageError
from harness.core.text import printable
from harness.scenario.cases import load_cases
from harness.scenario.inheritance import bundled_folder
from harness.scenario.project import (
    DEFAULT_FOLDER,
    Project,
    find_project,
    has_scenarios_name,
    is_kept_from_pytest,
)
from harness.scenario.recognition import is_surely_scenario
from harness.scenario.settings import load_settings

# In pytest's order of precedence, each with its section.
_FILES = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}

_STARTER = "my_model.yaml"
_SCHEMA = "scenario.schema.json"


@dataclass
class _Outcome:
    """What `init` has done and what is left for the user, as `--json` prints it."""

    folder: str
    created: list[str] = field(default_factory=list)
    appended: list[str] = field(default_factory=list)
    to_do: list[str] = field(default_factory=list)  # by hand
    next: list[str] = field(default_factory=list)

    def create(self, file: Path, content: bytes) -> None:
        if not os.path.lexists(file):
            with file.open("xb") as stream:
                stream.write(content)
            self.created.append(os.path.relpath(file))

    def append(self, file: Path, text: str) -> None:
        if not file.exists():
            self.create(file, text.encode())
            return
        old = file.read_bytes()
        gap = "" if not old else "\n" if old.endswith(b"\n") else "\n\n"
        try:
            with file.open("a", encoding="utf-8", newline="\r\n" if b"\r\n" in old else "") as end:
                end.write(gap + text)
        except OSError as error:
            self.to_do.append(f"Add to {os.path.relpath(file)} ({error.strerror}):\n{text}".strip())
        else:
            self.appended.append(os.path.relpath(file))


def init(options: Namespace) -> int:
    project, folder = _place(options.folder)
    results = load_settings(project, {}).results
    is_listed = project.table is not None and _holds(project, folder)
    scenarios = sorted(f for f in folder.rglob("*") if has_scenarios_name(f) and f.is_file())
    if not is_listed and (other := next((f for f in scenarios if not _is_scenario(f)), None)):
        raise UsageError(
            f"{os.path.relpath(other)} is no scenario, and would be taken for one; "
            "name another folder, as in `vllm-harness init vllm_scenarios`"
        )
    if options.install_from is not None and not options.ci:
        raise UsageError("--install-from needs --ci")
    pipeline = None
    if options.ci:
        others = (f for top in project.listed_folders for f in top.rglob("*") if f.is_file())
        files = {*scenarios, *filter(project.owns, others)}
        pipeline = pipeline_for(options.ci, project, sorted(files), options.install_from)

    outcome = _Outcome(os.path.relpath(folder))
    folder.mkdir(parents=True, exist_ok=True)
    if not scenarios:
        outcome.create(folder / _STARTER, Path(__file__).with_name("starter.yaml").read_bytes())
    _add_schema(outcome, folder / _SCHEMA)
    if project.table is None:
        results = _add_table(outcome, project, folder, results)
    elif not is_listed:
        names = json.dumps(_folder_names(project, folder), ensure_ascii=False)
        file = os.path.relpath(project.root / "pyproject.toml")
        outcome.to_do.append(f"In {file}, under [tool.vllm-harness], write: scenarios = {names}")
    _ignore(outcome, project.root, results)
    if pipeline:
        _add_pipeline(outcome, pipeline)

    is_here = Path.cwd().is_relative_to(project.root) and folder.is_relative_to(Path.cwd())
    start = Path.cwd() if is_here else project.root
    outcome.to_do += changes_to_reach(folder, start)
    first = scenarios[0] if scenarios else folder / _STARTER
    outcome.next = [
        *([] if is_here else [shlex.join(["cd", os.path.relpath(start)])]),
        "vllm-harness doctor",
        shlex.join(["vllm-harness", "run", os.path.relpath(first, start)]),
        "pytest",
    ]
    common.print_json(asdict(outcome)) if options.json else print(printable(_described(outcome)))
    return 0


def _place(name: str | None) -> tuple[Project, Path]:
    """Returns the project and the folder for its scenarios.

    A folder that is a project's root, or outside this project, gets `scenarios/` inside it.
    """
    here, folder = Path.cwd(), Path(name or ".").resolve()
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{name} is a file; name a folder")
    project = find_project(folder)
    if not (project.root / "pyproject.toml").is_file() and folder.is_relative_to(here):
        project = Project(here, None)
    if folder not in (here, project.root) or _holds(project, folder):
        return project, folder
    listed = [top for top in project.listed_folders if top.is_relative_to(folder)]
    return project, listed[0] if listed else folder / DEFAULT_FOLDER


def _holds(project: Project, folder: Path) -> bool:
    return any(map(folder.is_relative_to, project.listed_folders))


def _is_scenario(file: Path) -> bool:
    try:
        return is_surely_scenario(file) or bool(load_cases(file))
    except UsageError:
        return False


def _add_schema(outcome: _Outcome, file: Path) -> None:
    schema = (bundled_folder() / _SCHEMA).read_bytes()
    outcome.create(file, schema)
    if file.is_file() and file.read_bytes() != schema:
        outcome.to_do.append(
            f"{os.path.relpath(file)} is not this version's; to renew it, delete it and run init"
        )


def _add_pipeline(outcome: _Outcome, pipeline: Pipeline) -> None:
    file, content = pipeline.file, pipeline.text.encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(file):
        outcome.create(file, content)
        outcome.to_do += pipeline.to_do
    elif not (file.is_file() and file.read_bytes() == content):
        outcome.to_do.append(
            f"{os.path.relpath(file)} was left as it is; to renew it, delete it and run init"
        )


def _folder_names(project: Project, new: Path) -> list[str]:
    """Lists the new folder and those that hold scenarios already, which must stay in the tests."""
    kept = [
        top
        for top in project.listed_folders
        if top.is_dir()
        and (project.table is not None or any(map(is_surely_scenario, top.rglob("*.y*ml"))))
    ]
    folders = kept if any(map(new.is_relative_to, kept)) else [*kept, new]
    return [os.path.relpath(folder, project.root) for folder in folders]


def _add_table(outcome: _Outcome, project: Project, folder: Path, results: Path) -> Path:
    """Adds the table to pyproject.toml. Returns a results folder that has no other use."""
    names = json.dumps(_folder_names(project, folder), ensure_ascii=False)
    table = f"[tool.vllm-harness]\nscenarios = {names}\n"
    if any(results.glob("*")) and not any(results.glob("*/index.json")):
        results = results.with_name("vllm-results")
        table += f'results = "{results.name}"\n'
    file = project.root / "pyproject.toml"
    try:
        tomllib.loads(f"{file.read_text('utf-8-sig') if file.exists() else ''}\n{table}")
    except ValueError as error:
        outcome.to_do.append(f"Add to {os.path.relpath(file)} ({error}):\n{table}".strip())
    else:
        outcome.append(file, table)
    return results


def _ignore(outcome: _Outcome, root: Path, results: Path) -> None:
    """Adds the folders of the results and of a night's report to .gitignore."""
    file, names = root / ".gitignore", ["nightly-report"]
    if root in results.parents:
        names.append(str(results.relative_to(root)))
    lines = file.read_text("utf-8-sig", errors="replace").splitlines() if file.is_file() else []
    ignored = {line.strip().removesuffix("/*").strip("/") for line in lines}
    if missing := "".join(f"/{name}/\n" for name in names if name not in ignored):
        outcome.append(file, f"# Recordings of vllm-harness\n{missing}")


def changes_to_reach(folder: Path, start: Path) -> Iterator[str]:
    """Yields the changes to pytest's settings without which it would not collect the folder.

    `start` is where pytest is run, at or above `folder`. The settings are read and not tried,
    since collecting runs the project's own code.
    """
    try:
        file, settings = next(_settings_above(start), (start / "pytest.ini", {}))
        paths, options = _words(settings, "testpaths"), _words(settings, "addopts")
        not_entered = _words(settings, "norecursedirs")
    except (configparser.Error, ValueError) as error:
        yield f"Fix pytest's settings, which cannot be read: {error}"
        return
    shown, relative = os.path.relpath(file), os.path.relpath(folder, file.parent)
    tops = [start]
    if paths and start == file.parent:
        tops = [start / top for p in paths for top in glob.glob(p, root_dir=start, recursive=True)]
        tops = tops or [start]  # as pytest does where none of them exists
    if not any(_is_entered(folder, top.resolve(), not_entered) for top in tops):
        paths = [*(paths or ["."]), relative]
        value = json.dumps(paths) if file.suffix == ".toml" else shlex.join(paths)
        yield f"In {shown}, among pytest's settings, write: testpaths = {value}"
    for previous, word in zip(["", *options], options, strict=False):
        option, _, value = word.partition("=") if word.startswith("--") else (previous, "", word)
        is_ignored = (
            option.startswith("--ignore")
            and value
            and any(fnmatch(str(place), str(start / value)) for place in (folder, *folder.parents))
        )
        if is_ignored or word.endswith("no:vllm-harness"):
            yield f"In {shown}, take `{f'{option} {value}'.strip()}` out of addopts"


def _is_entered(folder: Path, top: Path, not_entered: list[str]) -> bool:
    return folder == top or (top in folder.parents and not is_kept_from_pytest(folder, not_entered))


def _settings_above(start: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in (folder / name for folder in (start, *start.parents) for name in _FILES):
        if file.is_file():
            settings = _section(file, _FILES[file.name])
            if settings or "pytest" in file.name:  # pytest's own files count even when empty
                yield file, settings


def _section(file: Path, name: str) -> dict[str, Any]:
    text = file.read_text("utf-8-sig")
    if file.suffix != ".toml":
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        parser.read_string(text, file.name)
        return dict(parser[name]) if name in parser else {}
    table = tomllib.loads(text)
    for key in name.split("."):
        table = table.get(key, {})
    return dict(table.get("ini_options", table))


def _words(settings: dict[str, Any], key: str) -> list[str]:
    value = settings.get(key, [])
    return value if isinstance(value, list) else shlex.split(str(value))


def _described(outcome: _Outcome) -> str:
    lines = [f"created   {name}" for name in outcome.created]
    lines += [f"added to  {name}" for name in outcome.appended]
    lines = lines or [f"{outcome.folder} is set up already."]
    for title, items in (("Left for you to do:", outcome.to_do), ("Next:", outcome.next)):
        indented = [f"  {line}" for item in items for line in item.splitlines()]
        lines += ["", title, *indented] if items else []
    return "\n".join(lines)
