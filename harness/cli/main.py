"""The command's arguments and exit codes. Each subcommand is imported only when it is used."""

import argparse
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from harness.cli import arguments
from harness.core.errors import MachineError, UsageError
from harness.core.live_view import live_view
from harness.core.text import logger, progress
from harness.scenario.options import BY_ATTRIBUTE, OPTIONS, Affects

_SCENARIOS = "a scenario's name, one case such as 'dp2_ep[eager]', a file or a folder"
_START_NO_VLLM = ("init", "list", "validate", "diagnose", "clean", "import", "bundle", "compare")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and turns its errors into a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the letters of a log
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(argv)
    module, function = options.handler

    def command() -> int:
        handler = getattr(importlib.import_module(f"harness.cli.{module}"), function)
        # A night's steps are processes, and each draws its own view.
        with nullcontext() if function == "nightly" else live_view():
            return int(handler(options))

    level = logger.level
    logger.setLevel(logging.DEBUG if getattr(options, "verbose", False) else level)
    try:
        return exit_code_of(command)
    finally:
        logger.setLevel(level)


def exit_code_of(command: Callable[[], int]) -> int:
    try:
        exit_code = command()
        sys.stdout.flush()
    except UsageError as error:
        progress(str(error), logging.ERROR)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (MachineError, OSError) as error:
        progress(f"error: {error}", logging.ERROR)
        return 3
    except KeyboardInterrupt as interrupt:
        return 128 + int(getattr(interrupt, "number", signal.SIGINT))
    return exit_code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-harness",
        description="A reproducible multi-GPU regression harness for vLLM.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, module: str, function: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("--json", action="store_true", help="print the result as JSON")
        if name not in _START_NO_VLLM:
            added.add_argument("-v", "--verbose", action="store_true", help="log each step")
        added.set_defaults(handler=(module, function))
        return added

    init = command("init", "init", "init", "start a folder of your own scenarios")
    init.add_argument("folder", nargs="?", metavar="FOLDER", help="(default: scenarios)")
    arguments.add_pipeline(init)
    run = command("run", "run", "run", "run scenarios and judge them")
    named = f"{_SCENARIOS}; or one recording or bundle, to replay"
    run.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=named)
    run.add_argument("--trust", action="store_true", help=arguments.TRUST)
    run.add_argument("--tag", help="only the cases with this tag or mark, of all if none is named")
    run.add_argument("--jobs", type=int, metavar="N", help="at most this many cases at once")
    run.add_argument("--dry-run", action="store_true", help="show what would start, and stop there")
    _add_comparing(run)
    for name, function, summary in (
        ("list", "list_cases", "list the cases of all scenarios, or of those named"),
        ("validate", "validate", "check all scenario files, or those named, for mistakes"),
    ):
        added = command(name, "scenarios", function, summary)
        added.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=_SCENARIOS)
    diagnose = command("diagnose", "diagnose", "diagnose", "name the root cause in a log")
    diagnose.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="a log, several of one run, a recording, or - for stdin",
    )
    either = diagnose.add_mutually_exclusive_group().add_argument
    either("--split", metavar="DIR", help="write one log for each rank there")
    either("--follow", action="store_true", help="read on as it grows, until the first failure")
    diagnose.add_argument(
        "--strict", action="store_true", help="let an ERROR line that no rule knows fail the log"
    )
    diagnose.add_argument("--rules", **BY_ATTRIBUTE["rules"].argparse_keywords())
    doctor = command("doctor", "machine", "doctor", "check that this machine can run scenarios")
    depth = doctor.add_mutually_exclusive_group()
    depth.add_argument("--quick", action="store_true", help="fetch nothing, and take no GPU")
    depth.add_argument("--self-test", action="store_true", help="also plant faults, and catch them")
    depth.add_argument(
        "--gpu-test",
        type=Path,
        metavar="FILE.zip",
        help="run all that needs a real GPU, on one, within ten minutes, and pack the recordings",
    )
    clean = command("clean", "machine", "clean", "remove what killed runs have left behind")
    clean.add_argument("--runtime", **BY_ATTRIBUTE["runtime"].argparse_keywords())
    bisect = command("bisect", "search", "bisect", "find the first vLLM that has a bug")
    arguments.add_bisect(bisect)
    importing = command("import", "repro", "import_", "make a scenario of a deployment or a report")
    arguments.add_import(importing)
    shrink = command("shrink", "search", "shrink", "find the smallest case with the same failure")
    arguments.add_shrink(shrink)
    explore = command("explore", "search", "explore", "search around a scenario for new failures")
    arguments.add_explore(explore)
    arguments.add_bundle(
        command("bundle", "repro", "bundle", "pack a failure for a report to vLLM")
    )
    arguments.add_report_and_compare(
        command("report", "report", "report", "say what changed since earlier runs"),
        command("compare", "report", "compare", "say what changed from one run to another"),
    )
    nightly = command("nightly", "nightly", "nightly", "run a whole night, and report on it")
    arguments.add_nightly(nightly, _SCENARIOS)
    resolve = command("resolve", "nightly", "resolve", "print what nightly or latest is right now")
    for name in ("vllm", "runtime", "device"):
        resolve.add_argument(f"--{name}", **BY_ATTRIBUTE[name].argparse_keywords())
    for option in OPTIONS:
        nightly.add_argument(option.flag, dest=option.attribute, **option.argparse_keywords())
        searches = [shrink, explore] if option.name == "vllm" else [shrink, explore, bisect]
        for added in (run,) if option.affects is Affects.WHOLE_RUN else (run, doctor, *searches):
            added.add_argument(option.flag, dest=option.attribute, **option.argparse_keywords())
    # A night calls `run`, so it needs the defaults of the arguments that it does not take.
    nightly.set_defaults(**vars(run.parse_args([])) | {"handler": nightly.get_default("handler")})
    return parser


def _add_comparing(run: argparse.ArgumentParser) -> None:
    add = run.add_argument_group("comparing, with --vllm OLD --vllm NEW").add_argument
    add("--against-base", action="store_true", help="compare a patched target with its base")
    add("--margin", type=float, metavar="PERCENT", help="the least that matters (default: 10)")
    add("--confidence", type=float, metavar="P", help="that failures differ (default: 0.95)")
    add(
        "--max-launches",
        type=int,
        metavar="N",
        help="of each side for one case (default: 6, and 30 to prove a fix)",
    )
    add("--fail-if-inconclusive", action="store_true", help="exit with 3 if anything stays open")


class _Version(argparse.Action):
    """The `--version` flag. It looks the version up only when it is given, which is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata

        print(f"vllm-harness {metadata.version('vllm-harness')}")
        parser.exit()
