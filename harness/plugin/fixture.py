"""The `vllm_server` fixture. It loads in every project, so the rest is imported only on need."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from harness.plugin.guard import FIXTURE, MARK, Guard

if TYPE_CHECKING:
    from harness import Server


def pytest_configure(config: pytest.Config) -> None:
    meaning = f"{MARK}(name, scope='function'): the scenario that the {FIXTURE} fixture starts"
    config.addinivalue_line("markers", meaning)
    config.pluginmanager.register(Guard(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if mark := metafunc.definition.get_closest_marker(MARK):
        from harness.plugin.serving import parametrize

        parametrize(metafunc, mark)


@pytest.fixture
def vllm_server(request: pytest.FixtureRequest) -> Iterator["Server"]:
    """A running vLLM server, of the scenario that the test's `vllm_scenario` mark names.

    After the test, it gets the scenario's load, is stopped, and is judged.
    """
    from harness.plugin.serving import serve_for

    yield from serve_for(request)
