"""vllm-harness import"""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from harness.cli import common
from harness.diagnosis.inputs import open_source
from harness.importing.draft import Draft
from harness.importing.launch import UNKNOWN
from harness.importing.report import Report, read_report
from harness.record.secrets import Masker
from harness.scenario.writing import as_yaml
from harness.text import counted, progress, shorten

_KEYS = {"topology": "parallel"}


def import_(options: Namespace) -> int:
    folder = Path.cwd() if options.file == "-" else Path(options.file).parent
    with ExitStack() as files:
        report = read_report(open_source(options.file, files), folder.resolve(), options.nth)
    draft = Draft(report, options.model)
    masker = Masker(report.secrets)

    def safe(text: str) -> str:
        return shorten(masker.text(text.replace(UNKNOWN, "?")), 500)

    marks = {
        _KEYS.get(k, k): f"NOT IN THE TEXT: the {k}. Assumed: {v}" for k, v in draft.missing.items()
    }
    scenario = as_yaml(draft.keys, [*map(safe, _heading(report, draft))], marks)
    if options.json:
        common.print_json(
            {
                "scenario": scenario,
                "version": report.version,
                "failure": report.failure and safe(report.failure),
                "missing": [*draft.missing],
                "assumed": [*map(safe, draft.assumed)],
                "left_out": [*map(safe, draft.left_out)],
            }
        )
    else:
        sys.stdout.buffer.write(scenario.encode())
    if draft.missing:
        unknown = "; ".join(f"the {what} (assumed: {used})" for what, used in draft.missing.items())
        progress(f"The text does not give {unknown}. Fill that in before you trust a pass.")
    return 1 if draft.missing else 0


def _heading(report: Report, draft: Draft) -> Iterator[str]:
    yield f"Imported from {report.launch.source}."
    if report.others:
        sources = ", ".join(other.source for other in report.others[:5])
        yield f"The text has {counted(len(report.others), 'other command')}, for --nth: {sources}"
    if report.version:
        yield f"Reported on vLLM {report.version}"
    if report.failure:
        yield f"Reported failure: {report.failure}"
    yield from (f"Assumed: {text}" for text in draft.assumed)
    yield from (f"Left out: {text}" for text in draft.left_out)
