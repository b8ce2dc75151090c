"""The verdict on log files or a recording. It imports little, to answer a log at once."""

import sys
from contextlib import ExitStack
from pathlib import Path

from harness.analysis.checks.log_only import judge_logs
from harness.analysis.log_files.lines import Splitter, require_empty
from harness.analysis.log_files.source import Source
from harness.analysis.logs.rules import RuleBook, load_rules
from harness.analysis.masking import without_secrets
from harness.analysis.reports.failures import describe_log
from harness.core.errors import UsageError
from harness.core.recording.format import MANIFEST
from harness.core.text import counted, progress
from harness.core.verdict import Verdict
from harness.scenario.project import find_project


def diagnosis_of(
    names: list[str], rules_file: Path | None, split: Path | None = None, is_strict: bool = False
) -> tuple[Verdict, str]:
    """Returns the verdict and the report for the named log files, or for one recording."""
    rules = load_rules(rules_file or find_project(Path.cwd()).rules_file)
    if split:
        require_empty(split)
    if recording := find_recording(names):
        from harness.analysis.rejudge import judge_again

        return judge_again(recording, rules, split, is_strict)
    verdict = without_secrets(_judge_logs(names, rules, split, is_strict))
    return verdict, describe_log(verdict)


def find_recording(names: list[str]) -> Path | None:
    """Returns the recording that the names stand for, or None if they name log files."""
    for folder in (Path(name) for name in names if name != "-" and Path(name).is_dir()):
        inside = sorted(file.parent for file in folder.glob(f"*/{MANIFEST}"))
        found = [folder] if (folder / MANIFEST).exists() else inside
        if not found:
            raise UsageError(f"{folder} is a folder but no recording; name its logs themselves")
        if len(found) > 1:
            listing = "".join(f"\n  {case}" for case in found)
            raise UsageError(f"{folder} holds {len(found)} recordings; name one of them:{listing}")
        if len(names) > 1:
            raise UsageError(f"{folder} is a recording, which is judged by itself")
        return found[0]
    return None


def _judge_logs(names: list[str], rules: RuleBook, split: Path | None, is_strict: bool) -> Verdict:
    with ExitStack() as files:
        sources = [open_source(name, files) for name in dict.fromkeys(names)]
        splitter = Splitter(split) if split else None
        verdict, roster = judge_logs(sources, rules, splitter, is_strict)
    if splitter:
        progress(f"Wrote {counted(len(splitter.write(roster)), 'log')} to {split}")
    return verdict


def open_source(name: str, files: ExitStack) -> Source:
    if name == "-":
        return Source("standard input", sys.stdin.buffer)
    try:
        return Source(name, files.enter_context(open(name, "rb")))
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
