"""A search's memory: one line for each step, on disk before the next begins."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from harness.errors import MachineError, UsageError
from harness.record.format import require_readable, write_atomically
from harness.record.secrets import Masker
from harness.search.strategy import Outcome
from harness.search.trial import Result, Trial
from harness.text import progress

JOURNAL_FORMAT = 1
_FILE = "journal.jsonl"
_TRIAL = TypeAdapter(Trial)


class Journal:
    def __init__(self, folder: Path, masker: Masker) -> None:
        self.folder, self.file = folder, folder / _FILE
        self.header: dict[str, Any] | None = None
        self.trials: list[Trial] = []
        self.has_answer = False  # and no trial since
        self._masker = masker

    def begin(self, **header: Any) -> None:
        self.header = {"kind": "search", "format": JOURNAL_FORMAT, **header}
        self._append(self.header)

    def add(self, trial: Trial) -> None:
        fields = self._masked(_TRIAL.dump_python(trial, mode="json", exclude_none=True))
        self._append({"kind": "trial", **fields})
        self.trials.append(_TRIAL.validate_python(fields))
        self.has_answer = False

    def conclude(self, outcome: str) -> None:
        if not self.has_answer:
            self._append({"kind": "answer", "outcome": outcome})
        self.has_answer = True

    def set_aside(self) -> None:
        if self.file.exists():
            kept = self.folder / f"journal-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.jsonl"
            progress(f"Starting anew. The earlier journal is now {self.file.rename(kept)}")
        self.header, self.trials, self.has_answer = None, [], False

    def read(self) -> None:
        """What never ran is forgotten: the machine or the index may have been mended since."""
        *lines, torn = self.file.read_bytes().split(b"\n") if self.file.exists() else [b""]
        for number, line in enumerate(lines, 1):
            try:
                self._take(json.loads(line))
            except (ValueError, TypeError, KeyError) as error:
                raise UsageError(
                    f"{self.file}:{number}: this line is damaged. Remove it, or start anew "
                    "with --fresh"
                ) from error
        if torn:  # by a kill in the middle of a write
            os.truncate(self.file, self.file.stat().st_size - len(torn))

    def _take(self, entry: dict[str, Any]) -> None:
        if self.header is None:
            require_readable(self.file, entry["format"], JOURNAL_FORMAT)
            self.header = entry
        elif entry["kind"] == "trial":
            # An earlier release masked less.
            trial, self.has_answer = _TRIAL.validate_python(self._masked(entry)), False
            self.trials += [trial] if trial.is_run else []
        elif entry["kind"] == "answer":
            self.has_answer = True
            if entry["outcome"] == Outcome.BAD_END_UNTESTABLE:  # asking again means it was mended
                self.trials = [t for t in self.trials if t.result is not Result.UNTESTABLE]

    def _masked(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The name is the key by which a trial is found again, so it is never masked."""
        return {**self._masker.value(fields), "candidate": fields["candidate"]}

    def _append(self, entry: dict[str, Any]) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        with self.file.open("a") as stream:
            stream.write(json.dumps({**entry, "time": now}) + "\n")
            stream.flush()
            os.fsync(stream.fileno())


def move_journal(old: Path, new: Path) -> None:
    """With its recordings, whose paths it holds."""
    with _lock(old):
        old.rename(new)
        if (file := new / _FILE).exists():
            write_atomically(file, file.read_text().replace(f"/{old.name}/", f"/{new.name}/"))


@contextmanager
def open_journal(folder: Path, masker: Masker, is_fresh: bool = False) -> Iterator[Journal]:
    folder.mkdir(parents=True, exist_ok=True)
    with _lock(folder):
        journal = Journal(folder, masker)
        if is_fresh:
            journal.set_aside()
        journal.read()
        yield journal


def _lock(folder: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise MachineError(f"the same search is running already, in {folder}") from None
