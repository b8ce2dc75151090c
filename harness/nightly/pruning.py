"""Removing old logs. All that history reads stays, and so do the lines that decided a failure."""

import json
import os
import shutil
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.core.recording.format import (
    ACCURACY_LOG,
    COMBINED_LOG,
    DUMPS,
    EVENTS,
    FOLLOW_UPS,
    LINE_INDEX,
    MANIFEST,
    RANK_LOGS,
    REFERENCE,
    RESTART,
    EventKind,
)
from harness.core.verdict import machine_verdict
from harness.nightly.night_report import NightReport
from harness.nightly.observation import Observation, observations_of
from harness.nightly.runs import SEARCHES, Run, runs_in

NIGHTS_KEPT = 14
DECIDING_LOG = "deciding.log"
_LINES_BEFORE, _LINES_AFTER = 400, 40  # room for the tracebacks of several ranks, interleaved
_LONGEST_LINE = 4000
_BULKY_EVENTS = (EventKind.REQUEST, EventKind.PROCESS)


@dataclass
class PruneResult:
    """How many recordings lost their logs, and how many bytes that freed."""

    recordings: int = 0
    bytes: int = 0


def prune(report: NightReport, results: Path) -> PruneResult:
    """Removes the logs from before the last NIGHTS_KEPT nights.

    The last good and the first bad run of a case that still fails keep theirs.
    """
    pruned, nights = PruneResult(), [*report.history.nights, report.tonight]
    # Nights in which nothing ran must not push out the last logs that there are.
    with_runs = [n for n in nights if any(seen.verdict.has_run for seen in n.observations)]
    if len(with_runs) < NIGHTS_KEPT:
        return pruned
    oldest_kept = with_runs[-NIGHTS_KEPT].started
    ends = [end for c in report.changes if c.shown_by for end in (c.last_good, c.since) if end]
    kept = {seen for point in ends for seen in point.runs}
    old = [s for n in report.history.nights if n.started < oldest_kept for s in n.observations]
    for night in report.history.nights:
        if night.started < oldest_kept:
            old += [seen for run in night.runs for seen in _unlisted(run)]
    for search in (results / SEARCHES).glob("*"):
        runs = [run for run in runs_in(search) if run.started < oldest_kept]
        old += [seen for run in runs for seen in (*observations_of(run), *_unlisted(run))]
    root = results.resolve()
    for seen in old:
        folder = seen.folder
        if folder is None or seen in kept or not (folder / COMBINED_LOG).exists():
            continue
        if folder.resolve().is_relative_to(root):  # what a link leads to is somebody else's
            before = _size(folder)
            _prune_recording(seen, folder)
            pruned.recordings += 1
            pruned.bytes += before - _size(folder)
    return pruned


def _unlisted(run: Run) -> Iterator[Observation]:
    """Yields the recordings that the index lacks, because the run was killed during them."""
    listed = {attempt.folder for attempt in run.index.attempts}
    for folder in () if run.damage else run.folder.iterdir():
        if folder.name not in listed and (folder / MANIFEST).exists():
            yield Observation(run, folder.name, machine_verdict("never judged"), folder=folder)


def _prune_recording(seen: Observation, folder: Path) -> None:
    """Removes one recording's logs, its main log last so that an interrupted pruning resumes."""
    verdict = seen.verdict
    causes = verdict.causes
    for part in (RESTART, REFERENCE, *FOLLOW_UPS, ""):
        launch = folder / part
        if launch.is_symlink() or not (log := launch / COMBINED_LOG).exists():
            continue
        if part == (verdict.part or "") and causes:
            lines = _deciding(log, {cause.line for cause in causes if cause.line})
            _replace(launch / DECIDING_LOG, lines)
        if (events := launch / EVENTS).exists():
            _replace(events, _without_bulk(events))
        shutil.rmtree(launch / RANK_LOGS, ignore_errors=True)
        bulk = [*launch.glob("load[0-9]*.log"), *launch.glob(f"{DUMPS}/*.nvcudmp")]
        for file in (*bulk, launch / ACCURACY_LOG, launch / LINE_INDEX, log):
            file.unlink(missing_ok=True)


def _deciding(log: Path, numbers: set[int]) -> Iterator[bytes]:
    """Yields the lines around each of the line numbers, or the log's end if there are none."""
    before: deque[bytes] = deque(maxlen=_LINES_BEFORE)
    until = 0
    with log.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            before.append(line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + b"\n")
            until = number + _LINES_AFTER if number in numbers else until
            if number <= until:
                yield from before
                before.clear()
    if not numbers:
        yield from before


def _without_bulk(events: Path) -> Iterator[bytes]:
    """Yields the events, but for those of processes and of requests that succeeded."""
    with events.open("rb") as rows:
        for row in rows:
            try:
                event = json.loads(row)
                is_bulk = event["kind"] in _BULKY_EVENTS and not event.get("error")
            except (ValueError, KeyError, TypeError):
                is_bulk = False
            if not is_bulk:
                yield row


def _replace(file: Path, lines: Iterator[bytes]) -> None:
    draft = file.with_name(f".{file.name}.draft")
    with draft.open("wb") as stream:
        stream.writelines(lines)
    os.replace(draft, file)


def _size(folder: Path) -> int:
    return sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())
