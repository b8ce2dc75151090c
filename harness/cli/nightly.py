"""vllm-harness nightly, which cleans, runs and reports, and vllm-harness resolve."""

import logging
import multiprocessing
import os
import re
import signal
import sys
import tarfile
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from datetime import UTC, datetime
from pathlib import Path

from harness.cli import common, machine, report, run
from harness.cli.main import exit_code_of
from harness.core.errors import MachineError, UsageError
from harness.core.lifetime import end_with_parent
from harness.core.live_view import live_view
from harness.core.text import counted, progress, shorten
from harness.nightly.notifying import Notifier
from harness.nightly.runs import Run, runs_in
from harness.run.environment import masker_for
from harness.run.interrupts import handling_signals, signals_interrupt
from harness.run.placement import choose_device
from harness.scenario.catalogue import select_cases
from harness.scenario.options import OPTIONS, Affects
from harness.targets.resolve import Resolver

_TAG = "nightly"
_RECORDINGS = "recordings.tar.gz"


def nightly(options: Namespace) -> int:
    options.out = report.out_folder(options.out or _variable("OUT") or "nightly-report")
    # A page from an earlier night must never be taken for tonight's.
    for name in () if options.dry_run else (*report.FILES, _RECORDINGS):
        (options.out / name).unlink(missing_ok=True)
    _complete(options)
    notifier, settings = Notifier.from_environment(), common.settings(options)
    if settings.shard and settings.shard[1] > 1 and not settings.night:
        raise UsageError("--shard needs --night, with an id that all shards of the night share")
    options.night = options.night_id = settings.night or f"{datetime.now(UTC):%Y%m%d-%H%M%S}"
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", options.night):
        raise UsageError("a night's id may hold only letters, digits, _ . and -")
    report.check(options)
    if options.dry_run:
        return _run(options)

    _check_writable(options.out)
    earlier = {one.folder for one in runs_in(settings.results)}
    steps = _Steps()
    with handling_signals(steps.cancel):
        steps.run(lambda: _with_text_output(machine.clean, options))
        ran = steps.cancelled or steps.run(lambda: _with_text_output(_run, options))
        tonight = [one for one in runs_in(settings.results) if one.index.night == options.night]
        if ran == 2 or all(one.folder in earlier for one in tonight):
            progress("Nothing ran", logging.ERROR)
            report.report_no_run(options, notifier, steps.error)
            return ran or 3
        own = _of_the_report(options, may_search=not steps.cancelled)
        reported = steps.run(lambda: report.report_night(own, notifier, bool(settings.shard)))
        _pack(tonight, settings.shard, options.out / _RECORDINGS)
    return reported or ran


def resolve(options: Namespace) -> int:
    settings = common.settings(options)
    name = Resolver(settings, choose_device(settings)).fixed_name()
    common.print_json({"vllm": name}) if options.json else print(name)
    return 0


def _variable(name: str) -> str | None:
    return os.environ.get(f"NIGHTLY_{name}") or None


def _complete(options: Namespace) -> None:
    """Fills in what no flag gave: from the NIGHTLY_ variables, or else a night's defaults."""
    options.results = options.results or _variable("RESULTS")
    options.night = _variable("ID") if options.night is None else options.night
    if options.night == "":
        raise UsageError("--night has an empty value")
    if options.bisect is None:
        options.bisect = os.environ.get("NIGHTLY_BISECT", "1h")
    if options.bisect in ("", "0"):
        options.bisect = None
    else:
        options.repo = options.repo or _variable("REPO")
    if options.retries is None and "retries" not in (common.project().table or {}):
        options.retries = 1
    options.runs = []


def _check_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UsageError(f"--out {out} cannot be written: {error.strerror}") from None


def _run(options: Namespace) -> int:
    """Runs the cases with the tag `nightly`, or all of them if none has it."""
    project = common.project()
    cases = select_cases(project, options.scenarios)
    if not (options.scenarios or any(project.owns(case.file) for case in cases)):
        progress(f"{project.root} has no scenarios of its own, so the bundled ones run")
    if options.tag is None:
        if tagged := sum(_TAG in case.marks for case in cases):
            options.tag = _TAG
            progress(f"Taking the {tagged} of {counted(len(cases), 'case')} with the tag {_TAG}")
        else:
            options.scenarios = options.scenarios or [*dict.fromkeys(str(c.file) for c in cases)]
            progress(f"No case has the tag {_TAG}, so all of them run")
    return run.run(options)


def _of_the_report(options: Namespace, may_search: bool) -> Namespace:
    """Leaves out the run's options: a search goes by the recordings, and has its own time."""
    left_out = [option.attribute for option in OPTIONS if option.affects is not Affects.REPORT]
    if not may_search:
        left_out += ["bisect", "repo"]
    return Namespace(**vars(options) | dict.fromkeys(left_out))


def _with_text_output(command: Callable[[Namespace], int], options: Namespace) -> int:
    """Runs a command without --json, since the night's JSON is the report's alone."""
    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        return command(Namespace(**vars(options) | {"json": False}))


class _Steps:
    """Runs each step in a child, so that a run that crashes or is stopped still gets its report."""

    def __init__(self) -> None:
        self.cancelled = 0  # the exit code for the signal, once there has been one
        self.error: str | None = None  # what the last step raised, in one line
        self._child: multiprocessing.process.BaseProcess | None = None

    def cancel(self, number: int) -> None:
        self.cancelled = 128 + number
        if self._child:
            self._child.terminate()

    def run(self, step: Callable[[], int]) -> int:
        parent = os.getpid()
        errors, to_parent = multiprocessing.Pipe(duplex=False)

        def interruptible() -> int:
            with signals_interrupt():
                # Some runners cancel a job with SIGKILL to its top process alone.
                end_with_parent(signal.SIGTERM)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                try:
                    with live_view():
                        return step() if os.getppid() == parent else 3
                except (UsageError, MachineError, OSError) as error:
                    # Short enough for the pipe, which is read only after the child has ended.
                    line = masker_for().text(str(error)).partition("\n")[0]
                    to_parent.send(shorten(line, 500))
                    raise

        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(exit_code_of(interruptible))
        )
        # A signal waits until both processes are ready for it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            child.start()
            self._child = child
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        child.join()
        with errors, to_parent:
            self.error = errors.recv() if errors.poll() else None
        assert child.exitcode is not None
        return child.exitcode if child.exitcode >= 0 else 128 - child.exitcode


def _pack(runs: Sequence[Run], shard: tuple[int, int] | None, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz", compresslevel=6) as archive:
        for one in runs:
            part = one.index.shard
            # Another shard may still be writing.
            if one.has_ended or not (part and shard) or (part.index, part.count) == shard:
                archive.add(one.folder, one.name)
