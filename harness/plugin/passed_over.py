"""The scenarios in a folder that pytest does not enter, such as `dist` or `build`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from harness.plugin.guard import WANTS_OWN_ANSWER


class PassedOverFolder(pytest.Collector):
    """No `pytest.Directory`, so that its tests and its conftest.py stay unread."""

    def __init__(self, *, files: list[Path], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._files = files

    def collect(self) -> Iterator[pytest.Collector]:
        with _whatever_the_name(self.config):
            wanted = [file for file in self._files if not self._is_ignored(file)]
        for file in wanted:
            yield from self.ihook.pytest_collect_file(file_path=file, parent=self)

    def _is_ignored(self, file: Path) -> bool:
        """On purpose, as by `--ignore` or `collect_ignore`."""
        return any(
            self.ihook.pytest_ignore_collect(collection_path=place, config=self.config)
            for place in (file, *file.parents)
            if place.is_relative_to(self.path) and place.name != "__pycache__"
        )


@contextmanager
def _whatever_the_name(config: pytest.Config) -> Iterator[None]:
    """pytest does not say why it ignores a path, so it is asked without these two reasons."""
    patterns = config.getini("norecursedirs")
    before = [*patterns], config.option.collect_in_virtualenv
    patterns[:], config.option.collect_in_virtualenv = [], True
    config.stash[WANTS_OWN_ANSWER] = True
    try:
        yield
    finally:
        patterns[:], config.option.collect_in_virtualenv = before
        del config.stash[WANTS_OWN_ANSWER]
