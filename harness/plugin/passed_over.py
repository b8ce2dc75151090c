"""The scenarios in a folder that pytest does not enter, such as `dist` or `build`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from harness.plugin.guard import IS_ASKING_PYTEST


class PassedOverFolder(pytest.Collector):
    """A folder of which only the scenarios are collected.

    It is no `pytest.Directory`, so that its tests and its conftest.py stay unread.
    """

    def __init__(self, *, files: list[Path], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._files = files

    def collect(self) -> Iterator[pytest.Collector]:
        with _whatever_the_name(self.config):
            selected = [file for file in self._files if not self._is_ignored(file)]
        for file in selected:
            yield from self.ihook.pytest_collect_file(file_path=file, parent=self)

    def _is_ignored(self, file: Path) -> bool:
        """Whether the user has left a file out, as with `--ignore` or `collect_ignore`."""
        return any(
            self.ihook.pytest_ignore_collect(collection_path=place, config=self.config)
            for place in (file, *file.parents)
            if place.is_relative_to(self.path) and place.name != "__pycache__"
        )


@contextmanager
def _whatever_the_name(config: pytest.Config) -> Iterator[None]:
    """Stops pytest from ignoring a path for `norecursedirs`, or for being in an environment."""
    patterns = config.getini("norecursedirs")
    before = [*patterns], config.option.collect_in_virtualenv
    patterns[:], config.option.collect_in_virtualenv = [], True
    config.stash[IS_ASKING_PYTEST] = True
    try:
        yield
    finally:
        patterns[:], config.option.collect_in_virtualenv = before
        del config.stash[IS_ASKING_PYTEST]
