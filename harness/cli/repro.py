"""vllm-harness import and bundle"""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from harness.analysis.diagnose import open_source
from harness.cli import common
from harness.core.errors import MachineError, UsageError
from harness.core.recording.secrets import Masker
from harness.core.text import counted, printable, progress, shorten
from harness.repro.bundle.packing import GITHUB_ATTACHMENT_LIMIT, ISSUE, bundle_of
from harness.repro.importing.draft import Draft
from harness.repro.importing.launch import UNKNOWN
from harness.repro.importing.report import BugReport, read_report
from harness.repro.replay.source import read_replay
from harness.run.results import folder_name
from harness.scenario.writing import as_yaml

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


def _heading(report: BugReport, draft: Draft) -> Iterator[str]:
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


def bundle(options: Namespace) -> int:
    if options.recording.lower().endswith(".zip"):
        raise UsageError("name a recording's folder; a zip file is a bundle already")
    if any(len(text.strip()) < 3 for text in options.redact):
        raise UsageError("--redact takes a text of at least 3 characters")
    replay = read_replay(options.recording, Path())
    name = folder_name(replay.case.id)
    is_telling = any(text.lower() in name.lower() for text in options.redact)
    out = Path(options.out or f"{'bundle' if is_telling else name}.zip")
    if out.suffix != ".zip" or not out.parent.is_dir():
        raise UsageError(f"--out: {out} must end in .zip, and be in a folder that exists")
    issue = out.with_suffix(".md")
    for taken in filter(Path.exists, (out, issue)):
        raise UsageError(f"{taken} exists already; name another file with --out")
    try:
        packed = bundle_of(replay, options.redact, out.name)
        packed.write(out)
        issue.write_bytes(packed.files[ISSUE])
    except OSError as error:
        raise MachineError(f"cannot pack {out}: {error}") from None
    if out.stat().st_size > GITHUB_ATTACHMENT_LIMIT:
        progress(f"{out} is over the 25 MB that GitHub takes; shrink the case, and bundle that")
    if options.json:
        fields = {"title": packed.title, "files": [*packed.files], "redacted": packed.redacted}
        common.print_json({"bundle": str(out), "issue": str(issue), **fields})
        return 0
    counts = "".join(f", {kind} ({count})" for kind, count in packed.redacted.items())
    lines = [f"Title:    {packed.title}", f"Text:     {issue}", f"Attach:   {out}"]
    lines += [f"Yours:    {name}" for name in packed.own_files]
    lines += [f"The script does not {gap}." for gap in packed.script_gaps]
    lines += [f"Redacted: tokens of known forms and names{counts}"]
    lines += ["Patterns can miss, so read both files before you post them."]
    print(printable("\n".join(lines)))
    return 0
