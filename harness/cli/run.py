"""vllm-harness run"""

import tempfile
from argparse import Namespace
from pathlib import Path

from harness.analysis.reports.attempt import failure_rates
from harness.analysis.reports.terminal import describe, tally
from harness.cli import common
from harness.cli.dry_run import dry_run
from harness.cli.replay import open_replay
from harness.core.errors import UsageError
from harness.core.text import did_you_mean, printable, progress
from harness.repro.replay.differences import as_json, in_words
from harness.repro.replay.source import is_replayable
from harness.run.order import shard_of
from harness.run.pool import run_all
from harness.run.session import Session
from harness.scenario.cases import Case
from harness.scenario.catalogue import select_cases


def run(options: Namespace) -> int:
    if len(options.vllm or ()) > 1 or options.against_base:
        if any(map(is_replayable, options.scenarios)):
            raise UsageError("a comparison takes scenarios; a bundle has its own as scenario.yaml")
        from harness.cli.compare import compare  # slow to import

        return compare(options, _selected(options))
    if any(x is not None for x in (options.margin, options.confidence, options.max_launches)):
        raise UsageError(
            "--margin, --confidence and --max-launches need a second --vllm, or --against-base"
        )
    if options.fail_if_inconclusive:
        raise UsageError("--fail-if-inconclusive needs a second --vllm, or --against-base")
    if options.jobs is not None and options.jobs < 1:
        raise UsageError("--jobs must be at least 1")
    if options.dry_run:
        return _dry_run(options)
    replay = None
    if opened := open_replay(options.scenarios, options):
        replay, settings = opened
        # Apart from the other runs, since a replay is no part of their history.
        settings = settings.model_copy(update={"results": settings.results / "replay"})
        selected = [replay.case]
    else:
        selected, settings = _selected(options), common.settings(options)
    cases, session = shard_of(selected, settings.shard), Session(settings)
    results = session.results
    show = progress if options.json else lambda text: print(text, flush=True)
    session.begin(cases, [case.id for case in selected])
    try:
        run_all(session, cases, options.jobs, lambda attempt: show(describe(attempt)))
    except KeyboardInterrupt:
        progress(f"Interrupted. Nothing is left running, and the recording is in {results.folder}")
        raise
    results.end()
    for rate in failure_rates(results.in_order):
        show(printable(str(rate)))
    if replay:
        show(printable("\n".join(in_words(replay, results.in_order))))
    show(
        printable(
            f"{tally(results.in_order) or 'This shard has no case'}. Results: {results.folder}"
        )
    )
    if options.json:
        compared = {"replay": as_json(replay, results.in_order)} if replay else {}
        common.print_json(common.run_json(results) | compared)
    return results.exit_code


def _dry_run(options: Namespace) -> int:
    with tempfile.TemporaryDirectory() as scratch:  # for a bundle, in place of the results folder
        if opened := open_replay(options.scenarios, options, Path(scratch)):
            selected, settings = [opened[0].case], opened[1]
        else:
            selected, settings = _selected(options), common.settings(options)
        return dry_run(options, shard_of(selected, settings.shard), {None: settings})


def _selected(options: Namespace) -> list[Case]:
    if not (options.scenarios or options.tag):
        raise UsageError("name a scenario, a file or a folder, or give --tag")
    cases = select_cases(common.project(), options.scenarios)
    if tagged := [case for case in cases if options.tag in (None, *case.marks)]:
        return tagged
    marks = {mark for case in cases for mark in case.marks}
    raise UsageError(f"no case has the tag '{options.tag}'; {did_you_mean(options.tag, marks)}")
