"""Running a scenario, serving one of its cases to the caller's own requests, and judging logs."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from harness.analysis.diagnose import diagnosis_of, find_recording
from harness.api.host import RunnerProcess, RunRequest
from harness.api.result import NotPassed, Result, Results, result_of
from harness.core.errors import UsageError
from harness.core.text import did_you_mean
from harness.scenario.cases import Case
from harness.scenario.catalogue import select_cases
from harness.scenario.options import OPTIONS, BackendName, Option
from harness.scenario.project import find_project
from harness.scenario.settings import Settings, load_settings

StrPath = str | os.PathLike[str]

_shares_taken: list[int] = []


class Options(TypedDict, total=False):
    """The command's options that the API takes. Their defaults come from pyproject.toml."""

    vllm: str
    runtime: BackendName
    device: Literal["cuda", "cpu"]
    url: str
    tiny: bool
    share_gpu: bool
    strict: bool
    patch: StrPath
    rules: StrPath
    results: StrPath


@dataclass(kw_only=True)
class Server:
    """A running vLLM server that the caller can send requests to."""

    url: str  # such as http://127.0.0.1:20016, without /v1
    model: str  # the name to ask for
    api_key: str | None = field(repr=False)
    recording: Path
    result: Result | None = None  # once it has been stopped and judged


def run_scenario(scenario: StrPath, **options: Unpack[Options]) -> list[Result]:
    """Run a scenario, one case, a file or a folder. A failure is a result, and is not raised."""
    with RunnerProcess(RunRequest(*choose(scenario, options))) as runner:
        return Results(runner.receive())


def serve(case: StrPath, **options: Unpack[Options]) -> AbstractContextManager[Server]:
    """Start one case's server for a `with` block, after which it gets its load and is stopped.

    Raises NotPassed, at the start or at the end of the block, unless the case passes.
    """
    cases, settings = choose(case, options)
    if len(cases) > 1:
        raise UsageError(f"name one case to serve: {', '.join(case.id for case in cases)}")
    return serving(cases[0], settings)


def diagnose(
    log: StrPath, *more: StrPath, rules: StrPath | None = None, strict: bool = False
) -> Result:
    """Name the root cause in the logs of one run, or in a recording."""
    names = [os.fspath(name) for name in (log, *more)]
    verdict, report = diagnosis_of(names, Path(rules) if rules else None, is_strict=strict)
    return result_of(verdict, report, None, find_recording(names))


def choose(scenario: StrPath, options: Options) -> tuple[list[Case], Settings]:
    """Returns the cases that a name selects, and the settings that the options give."""
    known = {option.attribute: option for option in OPTIONS if option.in_api}
    for name, value in options.items():
        if name not in known:
            raise UsageError(f"no option '{name}'; {did_you_mean(name, known)}")
        if value is not None:
            _check_type(known[name], value)
    project = find_project(Path.cwd())
    return select_cases(project, [os.fspath(scenario)]), load_settings(project, options)


def _check_type(option: Option, value: object) -> None:
    name = option.attribute
    if option.choices:
        if value not in option.choices:
            fix = did_you_mean(str(value), option.choices)
            raise UsageError(f"{name} cannot be '{value}'; {fix}")
        return
    if option.metavar is None:
        fits, expected = isinstance(value, bool), "True or False"
    elif option.is_path:
        fits, expected = isinstance(value, str | os.PathLike), "a path"
    else:  # as a number, the version 0.30 would be 0.3
        fits, expected = isinstance(value, str), "text"
    if not fits:
        raise UsageError(f"{name} takes {expected}, not {value!r}")


@contextmanager
def serving(case: Case, settings: Settings) -> Iterator[Server]:
    """Starts a case's server for a `with` block, and judges the case when the block ends."""
    if case.scenario.entrypoint != "serve" or case.scenario.shutdown.when == "startup":
        raise UsageError(f"{case.id} never has a running server")
    # Apart from the other runs, since with the caller's requests it is no part of their history.
    settings = settings.model_copy(update={"results": settings.results / "served"})
    with RunnerProcess(RunRequest([case], settings, True, sum(_shares_taken))) as runner:
        if isinstance(message := runner.receive(), list):
            raise NotPassed(message[0])
        address, share = message
        server = Server(**address._asdict())
        _shares_taken.append(share)
        try:
            yield server
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException:  # a crash of the server may be what explains it
            _judge(server, runner)
            raise
        else:
            _judge(server, runner)
        finally:
            _shares_taken.remove(share)


def _judge(server: Server, runner: RunnerProcess) -> None:
    runner.release_server()
    (server.result,) = (result,) = runner.receive()
    if not result.passed:
        raise NotPassed(result)
