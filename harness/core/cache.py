"""Cache entries that are built once, by one process, and are either whole or absent."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from harness.core.debug import debug
from harness.core.text import progress
from harness.core.waiting import Wait

_in_use: dict[Path, int] = {}  # the descriptors of this process's locks


def cache_folder() -> Path:
    """Returns the folder for environments, tiny models and shared compile caches."""
    chosen = os.environ.get("VLLM_HARNESS_CACHE")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("vllm-harness")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def entry_path(kind: str, name: str) -> Path:
    return cache_folder() / kind / name


def build_once(entry: Path, build: Callable[[Path], object]) -> Path:
    """Have `build` fill a folder that gets the entry's name only once it is complete."""
    if entry.exists():
        debug(f"the cache has {entry}")
        return entry
    debug(f"the cache lacks {entry}")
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


def entries(kind: str) -> list[Path]:
    found = (cache_folder() / kind).glob("*")
    return [path for path in found if path.is_dir() and ".building-" not in path.name]


def hold(entry: Path) -> None:
    """Keeps every process from evicting the entry, until this one releases it or ends."""
    with suppress(OSError):  # in a cache that cannot be written, nothing is evicted
        if entry not in _in_use:
            _in_use[entry] = _open_use(entry)
            fcntl.flock(_in_use[entry], fcntl.LOCK_SH)
        os.utime(_in_use[entry])


def release_all() -> None:
    while _in_use:
        os.close(_in_use.popitem()[1])


def last_use(entry: Path) -> float:
    return max((p.stat().st_mtime for p in (entry, _use_file(entry)) if p.exists()), default=0)


def evict(entry: Path, remove_rest: Callable[[Path], bool]) -> bool:
    """Removes an entry unless it is in use, and returns whether it is gone.

    `remove_rest` removes what belongs to it outside the cache, and may refuse.
    """
    use = _open_use(entry)
    try:
        fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not remove_rest(entry):
            return False
        debug(f"evicting {entry}")
        # Half an entry must never pass for a whole one.
        with _lock(entry):
            shutil.rmtree(entry.rename(entry.with_name(f"{entry.name}.building-{os.getpid()}")))
    except BlockingIOError:
        return False
    except FileNotFoundError:  # another process was faster
        pass
    finally:
        os.close(use)
    return True


def _use_file(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.use")


def _open_use(entry: Path) -> int:
    entry.parent.mkdir(parents=True, exist_ok=True)
    return os.open(_use_file(entry), os.O_RDWR | os.O_CREAT, 0o666)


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
        with Wait(f"waiting for {entry.name}", is_announced=True):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()
