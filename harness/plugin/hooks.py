"""Options and collection. They load in every project, so the rest is imported only on need."""

from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import UsageError
from harness.plugin.guard import IS_ASKING_PYTEST
from harness.scenario.options import OPTIONS
from harness.scenario.project import DEFAULT_FOLDER, SCENARIO_SUFFIXES, Project, may_have_table

if TYPE_CHECKING:
    from harness.plugin.scope import Scope

_SCOPE: "pytest.StashKey[Scope]" = pytest.StashKey()
# The folders that pytest would have left out, each with its scenarios.
_PASSED_OVER: pytest.StashKey[dict[Path, list[Path]]] = pytest.StashKey()
_may_have_table = cache(may_have_table)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vllm-harness", "vLLM regression scenarios")
    for option in OPTIONS:
        group.addoption(option.pytest_flag, dest=option.pytest_dest, **option.argparse_keywords())


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    if not (project := _project_with_scenarios(config)):
        return None
    from harness.plugin.run import new_session

    # One more, which fetches its model and stands in line while the others run.
    return new_session(config, project).most_at_once() + 1


def pytest_configure(config: pytest.Config) -> None:
    has_workers = config.getoption("tx", None) and not config.getoption("collectonly")
    is_controller = has_workers and not hasattr(config, "workerinput")
    if is_controller and (project := _project_with_scenarios(config)):
        from harness.plugin.run import Controller

        config.pluginmanager.register(Controller(config, project))


def _project_with_scenarios(config: pytest.Config) -> Project | None:
    """Returns the project if the arguments can select scenarios. xdist asks before collection."""
    paths = (config.invocation_params.dir / name.partition("::")[0] for name in config.args)
    try:
        return next(filter(None, map(_scope(config).project_selected_by, paths)), None)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True)
def pytest_ignore_collect(
    collection_path: Path, config: pytest.Config
) -> Generator[None, bool | None, bool | None]:
    """Keeps the scenarios in folders that pytest leaves out, such as `dist` and `build`."""
    is_ignored, path = (yield), collection_path
    if not is_ignored or IS_ASKING_PYTEST in config.stash:
        return is_ignored
    if not (DEFAULT_FOLDER in path.parts or any(map(_may_have_table, path.parents))):
        return True
    try:
        files = _scope(config).scenarios_under(path, config.getini("norecursedirs"))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    if files:
        config.stash.setdefault(_PASSED_OVER, {})[path] = files
    return not files


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not (files := parent.config.stash.get(_PASSED_OVER, {}).get(path)):
        return None
    from harness.plugin.passed_over import PassedOverFolder

    return PassedOverFolder.from_parent(parent, name=path.name, path=path, files=files)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.lower().endswith(SCENARIO_SUFFIXES):
        return None
    try:
        is_named = parent.session.isinitpath(file_path)
        project = _scope(parent.config).claim(file_path, is_named)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    if not project:
        return None
    from harness.plugin.run import scenario_file

    return scenario_file(parent, file_path, project)


def pytest_terminal_summary(terminalreporter: Any, exitstatus: int, config: pytest.Config) -> None:
    scope = config.stash.get(_SCOPE, None)
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and scope and scope.has_passed_over_some():
        terminalreporter.line(
            f"If {DEFAULT_FOLDER}/ holds vllm-harness scenarios, run `vllm-harness init` once."
        )


def _scope(config: pytest.Config) -> "Scope":
    if _SCOPE not in config.stash:
        from harness.plugin.scope import Scope

        is_asked_for = any(config.getoption(o.pytest_dest) for o in OPTIONS)
        config.stash[_SCOPE] = Scope(config.rootpath, is_asked_for)
    return config.stash[_SCOPE]
