"""The nightly pipeline that `init --ci` writes, and where that installs the harness from."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from harness.core.errors import UsageError
from harness.core.recording.secrets import secrets_in
from harness.nightly.notifying import VARIABLE
from harness.scenario.cases import load_cases
from harness.scenario.project import Project
from harness.scenario.schema import Scenario

_FILES = {
    "github": ".github/workflows/vllm-nightly.yml",
    "buildkite": ".buildkite/vllm-nightly.yml",
}
_ARGUMENTS = {"device": "cuda", "vllm": "nightly", "deadline": "4h"}
_SECRETS = ("HF_TOKEN", VARIABLE)
_ADVICE = "give --install-from a git+ URL, a wheel's URL, or a path in this repository"


class Pipeline(NamedTuple):
    """A pipeline's file, and what the user has to do before it runs."""

    file: Path
    text: str
    to_do: list[str]


def pipeline_for(ci: str, project: Project, files: Iterable[Path], source: str | None) -> Pipeline:
    """Describes the project's pipeline. `files` are its scenarios."""
    above = (project.root, *project.root.parents)
    top = next((folder for folder in above if (folder / ".git").exists()), project.root)
    folder = "" if top == project.root else f"{project.root.relative_to(top)}/"
    if not re.fullmatch(r"([\w.][\w./-]*)?", folder):
        raise UsageError(f"a pipeline cannot name the folder '{folder}'; rename it")
    requirement, to_do = _requirement(_own_source(top) if source is None else source, top)
    scenarios = _scenarios(files)
    # A flag would override the project's own choice.
    chosen = {*(project.table or {})}
    if any(scenario.container.image for scenario in scenarios):
        chosen.add("vllm")
    needed = sorted({name for one in scenarios for name in one.secret_names} - {*_SECRETS})
    if needed:
        to_do.append(f"Add the secrets that your scenarios need: {', '.join(needed)}")
    to_do.append(f"Add the secrets HF_TOKEN for gated models, and {VARIABLE} for messages")
    if ci == "github":
        to_do.append("Give a self-hosted runner with GPUs the label `gpu`")
    else:
        upload = f"buildkite-agent pipeline upload {_FILES[ci]}"
        to_do.append(f"Schedule a pipeline that runs `{upload}`, with agents in the queue `gpu`")
    return Pipeline(top / _FILES[ci], render(ci, requirement, folder, chosen, needed), to_do)


def render(
    ci: str,
    requirement: str | None = None,
    folder: str = "",
    left_out: Iterable[str] = (),
    secrets: Sequence[str] = (),
) -> str:
    """Fills a template in. Without a requirement, it is this repository's, with `ci/nightly`."""
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("pipelines")),
        block_start_string="<%",  # both systems have their own use for braces
        block_end_string="%>",
        variable_start_string="<=",
        variable_end_string="=>",
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=StrictUndefined,
    )
    return templates.get_template(f"{ci}.yml.jinja").render(
        requirement=requirement and shlex.quote(requirement),
        folder=folder,
        arguments="".join(f" --{k} {v}" for k, v in _ARGUMENTS.items() if k not in left_out),
        secrets=[*_SECRETS, *secrets],
    )


def _scenarios(files: Iterable[Path]) -> list[Scenario]:
    return [case.scenario for file in files for case in load_cases(file)]


def _requirement(source: str, top: Path) -> tuple[str, list[str]]:
    """Returns what pip installs, and never a bare name: on PyPI, that could be anyone's."""
    to_do = []
    if re.match(r"(git\+\w+|https?)://", source):
        if secrets_in({"source": source}):
            raise UsageError(f"the harness's URL holds a password or a token; {_ADVICE}")
        requirement = f"vllm-harness[notify] @ {source}"
    else:
        path = Path(_path_of(source)).expanduser().resolve()
        if not (source and ((path / "pyproject.toml").is_file() or path.is_file())):
            raise UsageError(f"there is no wheel or clone of the harness at '{source}'; {_ADVICE}")
        if path.is_relative_to(top):
            requirement = f"./{path.relative_to(top)}[notify]"
            to_do.append(f"Commit {os.path.relpath(path)}, which the pipeline installs")
        else:
            requirement = f"{path}[notify]"
            to_do.append(
                f"Put {path} on the runner, since the pipeline installs it. "
                f"Or delete the pipeline, and {_ADVICE}"
            )
    if "$" in requirement or not requirement.isprintable():  # both systems would expand a $
        raise UsageError(f"a pipeline cannot name a source with $ or a line end in it; {_ADVICE}")
    return requirement, to_do


def _path_of(source: str) -> str:
    return unquote(urlsplit(source).path) if source.startswith("file:") else source


def _own_source(top: Path) -> str:
    """Returns where this installation came from, as its installer recorded that (PEP 610)."""
    recorded = metadata.distribution("vllm-harness").read_text("direct_url.json")
    if not recorded:
        raise UsageError(f"this installation does not say where it came from; {_ADVICE}")
    origin = json.loads(recorded)
    url: str = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif "dir_info" in origin:
        clone = Path(_path_of(url), origin.get("subdirectory", "")).resolve()
        return (not clone.is_relative_to(top) and _pushed_commit(clone)) or str(clone)
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url


def _pushed_commit(clone: Path) -> str | None:
    """Returns the URL of a clone's commit, if its origin has that. A runner lacks the clone."""

    def git(*arguments: str) -> str:
        command = ["git", f"--git-dir={clone / '.git'}", *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    with suppress(OSError, subprocess.CalledProcessError):
        url = re.sub(r"^([\w.-]+@[\w.-]+):/?", r"ssh://\1/", git("remote", "get-url", "origin"))
        url = re.sub(r"^(https?://)[^/]*@", r"\1", url)  # a login is its owner's
        if "://" in url and git("for-each-ref", "--contains", "HEAD", "refs/remotes/origin"):
            return f"git+{url}@{git('rev-parse', 'HEAD')}"
    return None
