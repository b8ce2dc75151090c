"""Judging a stored recording again. It is apart from diagnose.py, since its imports are slow."""

from pathlib import Path

from harness.analysis.checks.judge import judge
from harness.analysis.checks.running_server import detector_of_logs
from harness.analysis.log_files.lines import Splitter
from harness.analysis.logs.detector import Detector
from harness.analysis.logs.rules import RuleBook
from harness.analysis.logs.servers import detector_for, servers_in
from harness.analysis.masking import without_secrets
from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.terminal import describe
from harness.core.errors import UsageError
from harness.core.recording.format import COMBINED_LOG, VERDICT, Line
from harness.core.recording.reader import Recording
from harness.core.text import counted, progress
from harness.core.verdict import Verdict


def judge_again(
    folder: Path, rules: RuleBook, split: Path | None, is_strict: bool = False
) -> tuple[Verdict, str]:
    """Returns the verdict and the report by today's rules, and leaves the recording as it is."""
    if not (folder / COMBINED_LOG).exists() and (folder / VERDICT).exists():
        raise UsageError(
            f"{folder} has no logs, as after pruning. Its verdict.json stays, and a failure's "
            "deciding.log can be diagnosed"
        )
    try:
        recording = Recording(folder, is_strict)
        verdict = without_secrets(judge(recording, rules))
        attempt = Attempt(
            recording.manifest["case"], recording.manifest, verdict, folder.absolute()
        )
        report = describe(attempt)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{folder} is a damaged recording ({type(error).__name__}: {error}); "
            "its combined.log can still be diagnosed"
        ) from error
    if split and "url" in recording.manifest:
        _split(recording, detector_of_logs(recording.manifest, rules), split)
    elif split:
        _split(
            recording, detector_for(attempt.topology, servers_in(attempt.manifest), rules), split
        )
    return verdict, report


def _split(recording: Recording, detector: Detector, folder: Path) -> None:
    splitter, raws = Splitter(folder), recording.raw_lines()
    for item in recording.replay():
        if isinstance(item, Line):
            splitter.add(detector.feed_line(item), next(raws) + b"\n")
        else:
            detector.feed_event(item)
    progress(f"Wrote {counted(len(splitter.write(detector.roster)), 'log')} to {folder}")
