"""A run's folder: one folder for each attempt, an index of them, and JUnit XML.

Once it has begun, any of the run's processes can add to it.
"""

import errno
import itertools
import json
import re
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from pydantic import TypeAdapter

from harness.analysis.reports.attempt import Attempt, failure_rates
from harness.analysis.reports.junit import junit_xml
from harness.core.errors import UsageError
from harness.core.recording.format import (
    COMBINED_LOG,
    INDEX,
    JUNIT,
    MANIFEST,
    write_atomically,
    write_json,
)
from harness.core.verdict import Outcome

INDEX_FORMAT = 1
_OF_THE_RUN = ("started", "ended", "night", "shard", "selected", "in_all_shards")


def folder_name(text: str) -> str:
    """`dp2_ep[eager]` gives `dp2_ep-eager`, which needs no quoting in a shell."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-.")[:150] or "case"


class ResultsFolder:
    """The folder of one run. Nothing is written until it has begun or gets an attempt."""

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise UsageError(f"the results option needs a folder, and {root} is a file")
        self.folder = root / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        self.attempts: list[Attempt] = []
        self.shared: Path | None = None  # what the processes pass each other
        self._run: dict[str, Any] = dict.fromkeys(_OF_THE_RUN) | {"started": _now(), "selected": []}
        self._read: set[str] = set()

    @classmethod
    def join(cls, folder: Path) -> Self:
        """Opens a run that another process has begun."""
        results = cls(folder.parent)
        results.folder, results.shared = folder, folder / ".running"
        index = json.loads((folder / INDEX).read_text())
        results._run = {key: index[key] for key in (*_OF_THE_RUN, "url") if key in index}
        return results

    @property
    def started(self) -> float:
        return datetime.fromisoformat(self._run["started"]).timestamp()

    def note_all_shards(self, cases: list[str]) -> None:
        """Records every shard's cases, so that a report notices one that no shard ran."""
        self._run["in_all_shards"] = cases

    def note_url(self, url: str) -> None:
        """Marks a run against a running server, which a history keeps apart from full ones."""
        self._run["url"] = url

    def begin(self, selected: list[str], shard: tuple[int, int] | None, night: str | None) -> None:
        """Writes the index with the selected cases, so that a killed run says what it left out."""
        self._run |= {"selected": selected, "night": night}
        self._run["shard"] = shard and {"index": shard[0], "count": shard[1]}
        (self.folder / ".running").mkdir(parents=True)
        self.shared = self.folder / ".running"
        self._write()

    def end(self) -> None:
        self.refresh()
        self._run["ended"] = _now()
        self._write()
        if self.shared:
            shutil.rmtree(self.shared)
        self.shared = None

    def new_folder(self, case_id: str, fill: Callable[[Path], None] | None = None) -> Path:
        """Makes an attempt's folder, which gets its name only once `fill` has written to it."""
        name, draft = folder_name(case_id), self.folder / f".draft-{secrets.token_hex(4)}"
        draft.mkdir(parents=True)
        try:
            (draft / COMBINED_LOG).touch()  # a rename would replace an empty folder
            if fill:
                fill(draft)
            numbers = itertools.count(2 if name in (INDEX, JUNIT) else 1)
            while True:
                number = next(numbers)
                folder = self.folder / (name if number == 1 else f"{name}-{number}")
                try:
                    return draft.rename(folder)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def unlisted(self, case_id: str) -> Path | None:
        """Finds the recording of a case whose process died before it was added."""
        listed = {attempt.folder for attempt in self.refresh()}
        for file in self.folder.glob(f"{folder_name(case_id)}*/{MANIFEST}"):
            if file.parent not in listed and json.loads(file.read_text())["case"] == case_id:
                return file.parent
        return None

    def add(self, attempt: Attempt) -> None:
        """Adds an attempt and rewrites the index and the XML, in case the run is killed."""
        self.attempts.append(attempt)
        attempt.write_verdict()
        if not self.shared:
            self._write()
            return
        with FileLock(self.shared / "lock"):
            self._read.add(name := f"attempt-{time.time_ns()}.json")
            content = _attempts().dump_python(attempt, mode="json", warnings=False)
            write_json(self.shared / name, content)
            self.refresh()
            self._write()

    def refresh(self) -> list[Attempt]:
        """Reads the attempts that other processes have added, and returns all attempts."""
        for file in sorted(self.shared.glob("attempt-*.json")) if self.shared else ():
            if file.name not in self._read:
                self.attempts.append(_attempts().validate_python(json.loads(file.read_text())))
                self._read.add(file.name)
        return self.attempts

    @property
    def in_order(self) -> list[Attempt]:
        """The attempts in the order of the selection, however they were scheduled."""
        places = {case: place for place, case in enumerate(self._run["selected"])}
        return sorted(self.attempts, key=lambda attempt: places.get(attempt.case, 0))

    def summary(self) -> dict[str, Any]:
        rates = [asdict(rate) for rate in failure_rates(self.in_order)]
        return {"attempts": self._index(), "rates": rates}

    def _head(self) -> dict[str, Any]:
        return {"format": INDEX_FORMAT, **self._run}

    def _write(self) -> None:
        write_atomically(self.folder / JUNIT, junit_xml(self.in_order, self._unfinished))
        write_json(self.folder / INDEX, self._head() | self.summary())

    @property
    def _missing(self) -> list[str]:
        tried = {attempt.case for attempt in self.attempts}
        return [case for case in self._run["selected"] if case not in tried]

    @property
    def _unfinished(self) -> list[str]:
        """The entries that keep a killed run's XML red, also between two repeats of a case."""
        is_under_way = self.shared and not self._run["ended"]
        return self._missing or (["the run is complete"] if is_under_way else [])

    def _index(self) -> list[dict[str, object]]:
        numbers: Counter[str] = Counter()
        entries: list[dict[str, object]] = []
        for attempt in self.in_order:
            numbers[attempt.case] += 1
            entries.append(
                {
                    "case": attempt.case,
                    "target": attempt.manifest.get("target", {}).get("spec"),
                    "number": numbers[attempt.case],
                    "folder": attempt.folder.name if attempt.folder else None,
                    "outcome": attempt.verdict.outcome,
                    "seconds": round(attempt.seconds, 3),
                    "stand_ins": attempt.verdict.stand_ins,
                }
            )
        return entries

    @property
    def exit_code(self) -> int:
        verdicts = [attempt.verdict for attempt in self.attempts]
        if any(verdict.is_unexpected_failure for verdict in verdicts):
            return 1
        has_error = self._missing or any(verdict.outcome is Outcome.ERROR for verdict in verdicts)
        return 3 if has_error or not any(verdict.has_run for verdict in verdicts) else 0


@cache
def _attempts() -> TypeAdapter[Attempt]:
    return TypeAdapter(Attempt)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
