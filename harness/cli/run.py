"""vllm-harness run"""

from argparse import Namespace

from harness.cli import common
from harness.report.rates import failure_rates
from harness.report.results import Results
from harness.report.terminal import describe, tally
from harness.run.session import Session
from harness.scenario.catalogue import select_cases
from harness.text import printable, progress


def run(options: Namespace) -> int:
    cases = select_cases(common.project(), options.scenarios)
    session = Session(common.settings(options))
    results = session.results
    show = progress if options.json else lambda text: print(text, flush=True)
    try:
        for case in cases:
            for attempt in session.repeat(case):
                show(describe(attempt))
    except KeyboardInterrupt:
        progress(f"Interrupted. Nothing is left running, and the recording is in {results.folder}")
        raise
    for rate in failure_rates(results.attempts):
        show(printable(str(rate)))
    show(printable(f"{tally(results.attempts)}. Results: {results.folder}"))
    if options.json:
        common.print_json(_as_json(results))
    return results.exit_code


def _as_json(results: Results) -> dict[str, object]:
    summary = results.summary()
    attempts = [
        entry | {"verdict": attempt.verdict.as_json()}
        for entry, attempt in zip(summary["attempts"], results.attempts, strict=True)
    ]
    return {"results": str(results.folder), **summary, "attempts": attempts}
