"""A served case as a fixture's parameter, and its verdict as pytest's outcome."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from harness.api.result import NotPassed
from harness.api.running import Server, serving
from harness.core.errors import MachineError, UsageError
from harness.core.text import printable
from harness.plugin.guard import CANNOT_RUN, FIXTURE, IS_INTERRUPTED, MARK, ServerFault
from harness.plugin.items import progress_shown
from harness.plugin.run import settings_of
from harness.scenario.catalogue import select_cases
from harness.scenario.project import find_project

_SCOPES = ("function", "class", "module")  # a session's server would keep other cases waiting


def parametrize(metafunc: pytest.Metafunc, mark: pytest.Mark) -> None:
    """Makes a test run once for each case. A file is named from the test's own folder."""
    if FIXTURE not in metafunc.fixturenames:
        return
    scope, folder = mark.kwargs.get("scope", "function"), metafunc.definition.path.parent
    with _as_outcome():
        if not mark.args or mark.kwargs.keys() - {"scope"} or scope not in _SCOPES:
            raise UsageError(f"{MARK} takes scenarios, and a scope among {', '.join(_SCOPES)}")
        names = [str(folder / n if Path(folder, n).is_file() else n) for n in mark.args]
        cases = select_cases(find_project(metafunc.config.rootpath), names)
    ids = [case.id for case in cases]
    metafunc.parametrize(FIXTURE, cases, indirect=True, ids=ids, scope=scope)


def serve_for(request: pytest.FixtureRequest) -> Iterator[Server]:
    config = request.config
    with _as_outcome(), ExitStack() as running:
        if not hasattr(request, "param"):
            raise UsageError(f'{FIXTURE} needs a mark such as @pytest.mark.{MARK}("tp2")')
        settings = settings_of(config, find_project(config.rootpath))
        config.stash[IS_INTERRUPTED] = False
        with progress_shown(config):
            server = running.enter_context(serving(request.param, settings))
        yield server
        if config.stash[IS_INTERRUPTED]:  # stop it now, without its load and without a pass
            running.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)


@contextmanager
def _as_outcome() -> Iterator[None]:
    """Turns the API's exceptions into pytest's failures, skips and expected failures."""
    try:
        yield
    except (UsageError, MachineError, pytest.UsageError) as error:
        raise ServerFault(printable(str(error)), pytrace=False) from None
    except NotPassed as error:
        result, headline = error.result, error.result.report.partition("\n")[0]
        if result.outcome == "skipped":
            reason = f"{CANNOT_RUN}: {printable(result.verdict['reason'])}"
            raise pytest.skip.Exception(reason, _use_item_location=True) from None
        if result.expected:
            raise pytest.xfail.Exception(headline) from None
        raise ServerFault(result.report, pytrace=False) from None
