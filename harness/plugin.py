"""The pytest entry point. It loads in every project, so the rest is imported only on need."""

from pathlib import Path

import pytest

from harness.errors import UsageError
from harness.options import OPTIONS
from harness.project import SCENARIO_SUFFIXES, Project, find_project, looks_like_scenario

PROJECT = pytest.StashKey[Project]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vllm-harness", "vLLM regression scenarios")
    for option in OPTIONS:
        destination = f"vllm_harness_{option.attribute}"
        group.addoption(option.pytest_flag, dest=destination, **option.argparse_keywords())


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() not in SCENARIO_SUFFIXES:
        return None
    config = parent.config
    try:
        if PROJECT not in config.stash:
            config.stash[PROJECT] = find_project(config.rootpath)
        is_named = parent.session.isinitpath(file_path) and looks_like_scenario(file_path)
        if not (is_named or config.stash[PROJECT].owns(file_path)):
            return None
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None

    from harness.pytest_items import scenario_file

    return scenario_file(parent, file_path, config.stash[PROJECT])
