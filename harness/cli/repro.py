"""vllm-harness import and bundle"""

import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from harness.analysis.diagnose import open_source
from harness.cli import common
from harness.core.errors import MachineError, UsageError
from harness.core.text import counted, printable, progress
from harness.repro.bundle.packing import GITHUB_ATTACHMENT_LIMIT, ISSUE, bundle_of
from harness.repro.importing.report import read_report
from harness.repro.replay.source import read_replay
from harness.run.results import folder_name
from harness.scenario.importing.account import Account
from harness.scenario.importing.draft import Draft
from harness.scenario.writing import as_yaml

_KEYS = {"topology": "parallel"}


def import_(options: Namespace) -> int:
    folder = Path.cwd() if options.file == "-" else Path(options.file).parent
    for setting in (one for one in options.set if not re.match(r"(?:\w+|@)=", one)):
        raise UsageError(f"--set {setting.partition('=')[0]}: write it as NAME=VALUE")
    values = dict(setting.split("=", 1) for setting in options.set)
    with ExitStack() as files:
        source = open_source(options.file, files)
        account = read_report(source, folder.resolve(), options.nth, values)
    draft = Draft(account, options.model)
    marks = {
        _KEYS.get(k, k): f"NOT IN THE TEXT: the {k}. Assumed: {v}" for k, v in draft.missing.items()
    }
    scenario = as_yaml(draft.keys, [*_heading(account, draft)], marks)
    unresolved = [*dict.fromkeys(map(str, draft.gaps))]
    if options.json:
        common.print_json(
            {
                "scenario": scenario,
                "version": account.version,
                "failure": account.failure and draft.safe(account.failure),
                "missing": [*draft.missing],
                "assumed": draft.assumed,
                "left_out": [*unresolved, *draft.left_out],
                "unresolved": unresolved,
            }
        )
    else:
        sys.stdout.buffer.write(scenario.encode())
    if draft.missing:
        unknown = "; ".join(f"the {what} (assumed: {used})" for what, used in draft.missing.items())
        progress(f"The text does not give {unknown}. Fill that in before you trust a pass.")
    if draft.gaps:
        names = ", ".join(dict.fromkeys(gap.name for gap in draft.gaps))
        progress(f"Not resolved: {names}. The scenario may test something else; see its heading.")
    if draft.open_variables:
        progress(
            f"To supply values: {' '.join(f'--set {name}=…' for name in draft.open_variables)}"
        )
    return 1 if draft.missing or draft.gaps else 0


def _heading(account: Account, draft: Draft) -> Iterator[str]:
    yield draft.safe(f"Imported from {account.deployment.source}.")
    if others := account.others:
        sources = draft.safe(", ".join(other.source for other in others[:5]))
        yield f"The text has {counted(len(others), 'other command')}, for --nth: {sources}"
    if account.version:
        yield f"Reported on vLLM {account.version}"
    if account.failure:
        yield f"Reported failure: {draft.safe(account.failure)}"
    yield from dict.fromkeys(f"NOT RESOLVED: {gap}" for gap in draft.gaps)
    yield from (f"Assumed: {text}" for text in draft.assumed)
    names: dict[str, list[str]] = {}
    for name, _, cause in (note.partition(": ") for note in draft.left_out):
        names.setdefault(cause, []).append(name)
    yield from (f"Left out: {', '.join(alike)}: {cause}" for cause, alike in names.items())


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
