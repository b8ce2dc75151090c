"""Cache entries that are built once, by one process, and are either whole or absent."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from harness.settings import cache_folder
from harness.text import progress


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def entry_path(kind: str, name: str) -> Path:
    return cache_folder() / kind / name


def build_once(entry: Path, build: Callable[[Path], None]) -> Path:
    """Have `build` fill a folder that gets the entry's name only once it is complete."""
    if entry.exists():
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with _locked(entry):
        if entry.exists():
            return entry
        for abandoned in entry.parent.glob(f"{entry.name}.building-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix=f"{entry.name}.building-", dir=entry.parent))
        try:
            build(draft)
            draft.chmod(0o755)
            draft.rename(entry)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return entry


def remove_abandoned_drafts() -> list[Path]:
    """Remove what killed builders left. A builder that is alive still holds its lock."""
    removed = []
    for draft in sorted(cache_folder().glob("*/*.building-*")):
        entry = draft.with_name(draft.name.partition(".building-")[0])
        try:
            with _lock(entry).acquire(blocking=False):
                if draft.exists():
                    shutil.rmtree(draft)
                    removed.append(draft)
        except Timeout:
            continue
    return removed


def _lock(entry: Path) -> FileLock:
    return FileLock(entry.with_name(f"{entry.name}.lock"))


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    lock = _lock(entry)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        progress(f"Waiting for another process to finish building {entry.name}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
