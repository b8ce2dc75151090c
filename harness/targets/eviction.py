"""Keeping what the harness installed and pulled under a size. The longest unused goes first."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.core import cache
from harness.core.errors import MachineError
from harness.core.text import progress
from harness.targets.uv import own_download_cache, run_uv


def evictable() -> set[Path]:
    return {*cache.entries("environments"), *cache.entries("images"), *cache.entries("sent")}


def keep_under(limit: int) -> None:
    """Evicts until the cache takes at most `limit` bytes. What a live process uses stays."""
    entries = evictable()
    downloads = own_download_cache()
    files = {entry: _sizes_by_inode(entry) for entry in entries}
    fetched = _sizes_by_inode(downloads) if downloads else {}

    def is_over() -> bool:
        # Environments share most of their files with each other and with the downloads.
        distinct = dict(fetched)
        for sizes in files.values():
            distinct |= sizes
        return sum(distinct.values()) + sum(map(_image_size, files)) > limit

    for entry in sorted(entries, key=cache.last_use):
        if not is_over():
            return
        packages, name = _packages([entry]), _image(entry).get("name", entry.name)
        if not cache.evict(entry, _remove_image):
            continue
        progress(f"Removed {name}, to keep the cache under its limit")
        del files[entry]
        unneeded = {record.partition("-")[0] for record in packages - _packages(files)}
        if downloads and unneeded:
            _clean_downloads(*unneeded)
            fetched = _sizes_by_inode(downloads)
    if downloads and is_over():
        _clean_downloads()


def _clean_downloads(*packages: str) -> None:
    with suppress(MachineError):  # another install is using them
        run_uv("clean the downloads", "cache", "clean", *packages, UV_LOCK_TIMEOUT="1")


def _sizes_by_inode(top: Path) -> dict[int, int]:
    sizes = {}
    for folder, _, names in os.walk(top):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(f"{folder}/{name}")
                sizes[status.st_ino] = status.st_blocks * 512
    return sizes


def _packages(entries: Iterable[Path]) -> set[str]:
    pattern = "lib/python*/site-packages/*.dist-info"
    return {record.name for entry in entries for record in entry.glob(pattern)}


def _image(entry: Path) -> dict[str, str]:
    record = entry / "image.json"
    return json.loads(record.read_text()) if record.is_file() else {}


def _image_size(entry: Path) -> int:
    return int(_image(entry).get("bytes", 0))


def _remove_image(entry: Path) -> bool:
    if not (image := _image(entry)):
        return True
    from harness.backends.docker import images  # the SDK is slow to import

    return images.remove(image["name"], image["id"])
