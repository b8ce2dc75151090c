"""Small files of this host that are sent to nodes which do not share its file system."""

import hashlib
import io
import os
import tarfile
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from harness.core import cache

MOST_BYTES = 200 * 10**6  # of one file or folder
MOST_FILES = 5000
_SAMPLE = 1 << 16  # bytes at the end of a file of weights
_LEFT_OUT = {"__pycache__", ".git", ".venv"}
LIMIT = f"{MOST_BYTES // 10**6} MB and {MOST_FILES:,} files"


def place_for(root: str, path: str | Path) -> str | None:
    """Returns where a node keeps a file or folder, or None if this host has nothing small there.

    The place changes with the content, so a node may keep what it has once been sent.
    """
    state, size = [], 0
    for name, file in _files(Path(path)):
        status = file.stat()
        # `cp -p`, tar and rsync keep the mtime, and new weights have the size of the old.
        state.append((name, status.st_size, status.st_ctime_ns, status.st_ino))
        size += status.st_size
        if size > MOST_BYTES or len(state) > MOST_FILES:
            return None
    return f"{root}/{cache.digest([str(path), state])}/{Path(path).name}" if state else None


def marks(path: Path) -> dict[str, str]:
    """Describes the first files of something that is too large to send, by their names."""
    return {name: mark_of(file) for name, file in islice(_files(path), MOST_FILES)}


def mark_of(file: Path) -> str:
    """Tells code, models and adapters apart. Other files, such as logs, may rightly differ."""
    has_weights = file.suffix == ".safetensors"
    if not (has_weights or file.name.endswith((".py", ".sh", "config.json"))):
        return ""
    with file.open("rb") as content:
        size = content.seek(0, os.SEEK_END)
        content.seek(max(0, size - _SAMPLE) if has_weights else 0)
        return f"{size} {hashlib.file_digest(content, 'sha256').hexdigest()}"


def content_digest(path: Path) -> str:
    """Tells two folders apart by their files' names and bytes, wherever they are installed."""
    files = {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in _files(path)}
    return cache.digest(files)


def archive(paths: Mapping[str, str]) -> bytes:
    """Packs this host's files and folders into a tar, each under the name that is its key.

    Links are followed, and any user may read the result, since an image chooses its own.
    """
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as packed:
        for place, path in paths.items():
            for name, file in _files(Path(path)):
                entry, status = tarfile.TarInfo(str(Path(place.lstrip("/"), name))), file.stat()
                entry.size, entry.mtime = status.st_size, int(status.st_mtime)
                entry.mode = 0o755 if status.st_mode & 0o111 else 0o644
                with file.open("rb") as content:
                    packed.addfile(entry, content)
    return buffer.getvalue()


def _files(path: Path) -> Iterator[tuple[str, Path]]:
    """Yields each plain file with its name below `path`, which is empty for `path` itself."""
    if path.is_file():
        yield "", path
    seen = set()
    for folder, folders, names in os.walk(path, followlinks=True):
        seen.add(os.path.realpath(folder))
        inner = (name for name in folders if os.path.realpath(f"{folder}/{name}") not in seen)
        folders[:] = sorted(set(inner) - _LEFT_OUT)
        for file in (Path(folder, name) for name in sorted(names)):
            if file.is_file():
                yield str(file.relative_to(path)), file
