"""vllm-harness explore"""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from harness.cli import common, searching
from harness.explore.exploration import Exploration, Explored, Terms
from harness.record.format import write_json
from harness.report.failures import row
from harness.run.interrupts import signals_interrupt
from harness.text import counted, printable, progress, shorten

_REPLAYS = {
    True: "it showed again on a new server",
    False: "it did not show again on a new server, so it may be flaky; try --repeat",
    None: "not replayed within the budget, so it has all that its server was sent",
}


def explore(options: Namespace) -> int:
    limits = {"--max-launches": options.max_launches, "--max-ranks": options.max_ranks}
    common.refuse(
        {f"{name} must be at least 1": n is not None and n < 1 for name, n in limits.items()}
        | {"--sequences must be from 1 to 1000": not 1 <= options.sequences <= 1000}
    )
    seconds = searching.max_seconds(options) or 0
    case, settings, _ = searching.case_and_settings(options)
    seed = case.scenario.seed if options.seed is None else options.seed
    terms = Terms(seed, seconds, options.max_launches, options.max_ranks, options.sequences)
    exploration = Exploration(case, terms, settings)
    explored = exploration.explored
    try:
        with signals_interrupt():
            exploration.run()
    except KeyboardInterrupt:
        so_far = ["Before the last server:", *_lines(explored)] if explored.launches else []
        progress("\n".join(["Interrupted. Nothing is left running", *so_far]))
        raise
    write_json(explored.folder / "exploration.json", result := _as_json(explored, seed))
    if options.json:
        common.print_json(result)
    else:
        print(printable("\n".join(_lines(explored))))
    if explored.finds:
        return 1
    return 3 if explored.errors or not any(one.sequences for one in explored.launches) else 0


def _lines(explored: Explored) -> Iterator[str]:
    for find in explored.finds.values():
        yield f"FOUND {find.error}"
        yield "  " + row("in", find.set_up + f"; {find.times} times in all" * (find.times > 1))
        yield "  " + row("scenario", f"{find.file} ({_REPLAYS[find.replays]})")
        yield "  " + row("logs", str(find.recording))
    yield from (f"Left out {shorten(text, 300)}" for text in explored.left_out)
    yield from (f"Known failure in {shorten(text, 300)}" for text in explored.known_failures)
    yield from (f"ERROR {shorten(text, 300)}" for text in explored.errors)
    launches = explored.launches
    yield (
        f"{counted(len(explored.finds), 'failure')}. {counted(len(launches), 'server')} with "
        f"{counted(len({one.set_up for one in launches}), 'set-up')} took "
        f"{counted(sum(one.requests for one in launches), 'request')}, and completed "
        f"{counted(sum(one.sequences for one in launches), 'sequence')}. Results: {explored.folder}"
    )


def _as_json(explored: Explored, seed: int) -> dict[str, Any]:
    return {
        "format": 1,
        "seed": seed,
        "results": str(explored.folder),
        "failures": [
            asdict(find) | {"file": str(find.file), "recording": str(find.recording)}
            for find in explored.finds.values()
        ],
        "launches": [
            {
                "topology": asdict(one.set_up.topology),
                "mode": one.set_up.mode,
                "outcome": one.attempt.verdict.outcome,
                "sequences": one.sequences,
                "requests": one.requests,
                "recording": str(one.attempt.folder),
            }
            for one in explored.launches
        ],
        "left_out": explored.left_out,
        "known_failures": explored.known_failures,
        "errors": explored.errors,
    }
