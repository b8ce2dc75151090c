"""Running a scenario, and serving one of its cases to the caller's own requests."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from harness.api.host import Host, Order
from harness.api.options import Options, StrPath, choose
from harness.api.result import NotPassed, Result, Results
from harness.errors import UsageError
from harness.scenario.cases import Case
from harness.settings import Settings

_shares_taken: list[int] = []


@dataclass(kw_only=True)
class Server:
    url: str  # such as http://127.0.0.1:20016, without /v1
    model: str  # the name to ask for
    api_key: str | None = field(repr=False)
    recording: Path
    result: Result | None = None  # once it has been stopped and judged


def run_scenario(scenario: StrPath, **options: Unpack[Options]) -> list[Result]:
    """Run a scenario, one case, a file or a folder. A failure is a result, and is not raised."""
    with Host(Order(*choose(scenario, options))) as host:
        return Results(host.hear())


def serve(case: StrPath, **options: Unpack[Options]) -> AbstractContextManager[Server]:
    """Start one case's server for a `with` block, after which it gets its load and is stopped.

    Raises NotPassed, at the start or at the end of the block, unless the case passes.
    """
    cases, settings = choose(case, options)
    if len(cases) > 1:
        raise UsageError(f"name one case to serve: {', '.join(case.id for case in cases)}")
    return serving(cases[0], settings)


@contextmanager
def serving(case: Case, settings: Settings) -> Iterator[Server]:
    if case.scenario.entrypoint != "serve" or case.scenario.shutdown.when == "startup":
        raise UsageError(f"{case.id} never has a running server")
    # Apart from the other runs, since with a guest's requests it is no part of their history.
    settings = settings.model_copy(update={"results": settings.results / "served"})
    with Host(Order([case], settings, True, sum(_shares_taken))) as host:
        if isinstance(heard := host.hear(), list):
            raise NotPassed(heard[0])
        address, share = heard
        server = Server(**address._asdict())
        _shares_taken.append(share)
        try:
            yield server
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException:  # a crash of the server may be what explains it
            _judge(server, host)
            raise
        else:
            _judge(server, host)
        finally:
            _shares_taken.remove(share)


def _judge(server: Server, host: Host) -> None:
    host.let_go()
    (server.result,) = (result,) = host.hear()
    if not result.passed:
        raise NotPassed(result)
