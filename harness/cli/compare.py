"""The command `vllm-harness run`, when it compares two vLLMs."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from harness.cli import common
from harness.cli.dry_run import dry_run
from harness.core.errors import UsageError
from harness.core.recording.format import JUNIT, write_atomically, write_json
from harness.core.text import printable
from harness.run.order import shard_of
from harness.run.placement import choose_device
from harness.scenario.cases import Case
from harness.search.compare.comparison import Comparison
from harness.search.compare.launch import measured
from harness.search.compare.options import ComparisonOptions, sides_of
from harness.search.compare.pair import Side
from harness.search.compare.summary import Summary, as_junit, as_markdown, show, summarise
from harness.search.runner import interruptible

_OF_A_PLAIN_RUN = ("jobs", "retries", "night", "follow_up", "known_good")


def compare(options: Namespace, selected: Sequence[Case]) -> int:
    _refuse_contradictions(options)
    named = options.vllm or []
    settings = common.settings(Namespace(**vars(options) | {"vllm": named[-1:] or None}))
    if (options.max_launches or settings.repeat) < settings.repeat:
        raise UsageError("--max-launches cannot be less than --repeat")
    cases, sides = shard_of(selected, settings.shard), sides_of(named, settings)
    if options.dry_run:
        device = choose_device(sides.new)
        launched = [measured(case, device, settings.tiny).case for case in cases]
        return dry_run(options, launched, {Side.OLD: sides.old, Side.NEW: sides.new})
    given = {"margin": options.margin and options.margin / 100, "confidence": options.confidence}
    comparison_options = ComparisonOptions(
        sides.is_patch,
        min_launches=settings.repeat,
        limit=options.max_launches,
        cases=len(selected),
        must_conclude=options.fail_if_inconclusive,
        **{name: value for name, value in given.items() if value},
    )
    comparison = Comparison(cases, sides, comparison_options)
    results = comparison.results
    comparison.begin()
    try:
        with interruptible(lambda: f", and the recording is in {results.folder}"):
            for one in comparison.cases:
                _write(comparison)  # a run that is killed still says how far it came
                comparison.run(one)
    finally:
        summary = _write(comparison)
    results.end()
    stream = sys.stderr if options.json else sys.stdout
    show(summary, stream)
    print(printable(f"Results: {results.folder}"), file=stream)
    if options.json:
        common.print_json(common.run_json(results) | {"comparison": summary.as_json()})
    return summary.exit_code


def _refuse_contradictions(options: Namespace) -> None:
    count, margin, sure = len(options.vllm or ()), options.margin, options.confidence
    mistakes = {
        "--vllm can be given twice at most: OLD, and then NEW": count > 2,
        "--against-base takes one --vllm, and finds the other": options.against_base and count > 1,
        "--max-launches must be from 1 to 1000": options.max_launches is not None
        and not 1 <= options.max_launches <= 1000,
        "--margin is a percentage from 1 to 90, such as 10": margin is not None
        and not 1 <= margin <= 90,
        "--confidence must be above 0.5 and below 1, such as 0.95": sure is not None
        and not 0.5 < sure < 1,
        **{
            f"--{name.replace('_', '-')} does not go with a comparison": True
            for name in _OF_A_PLAIN_RUN
            if getattr(options, name) is not None
        },
    }
    common.refuse(mistakes)


def _write(comparison: Comparison) -> Summary:
    summary, folder = summarise(comparison, common.project()), comparison.results.folder
    write_json(folder / "comparison.json", summary.as_json())
    write_atomically(folder / "comparison.md", as_markdown(summary))
    write_atomically(folder / JUNIT, as_junit(summary))
    return summary
