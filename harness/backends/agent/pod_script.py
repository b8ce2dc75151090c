"""Runs in a pod, and gives it what a node needs. Standard library only, but for the hub's own."""

from __future__ import annotations

import fcntl
import glob
import json
import os
import resource
import shutil
import sys
import tarfile
from typing import Any


def prepare(asked: dict[str, Any]) -> None:
    """Unpacks the archive on standard input, and exits with what the pod lacks, if anything."""
    if asked["has_archive"]:
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz") as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall("/")
    for path, advice in asked["present"].items():
        if not os.path.exists(path):
            sys.exit(f"it has no {path}; {advice}")
    try:
        set_limits(asked["ulimits"])
    except ValueError as error:
        sys.exit(str(error))
    if signal := asked["signal"]:
        # The container ends once it can lock this file, which is when this process has ended.
        fcntl.flock(os.open(f"{signal}.new", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
        os.rename(f"{signal}.new", signal)
    report_oom_kills()


def set_limits(ulimits: dict[str, int]) -> None:
    for name, limit in ulimits.items():
        number = 10 if name == "locks" else getattr(resource, f"RLIMIT_{name.upper()}")
        try:
            resource.setrlimit(number, (limit, limit))
        except (ValueError, OSError):
            fix = "the capability IPC_LOCK does without it" if name == "memlock" else "ask for less"
            raise ValueError(
                f"a pod cannot raise the ulimit {name} above its container runtime's "
                f"{resource.getrlimit(number)[1]}; {fix}"
            ) from None


def report_oom_kills() -> None:
    """Under cgroup v1 the kernel kills a single process, and Kubernetes does not tell."""
    count = 0
    for name in ("memory.events", "memory/memory.oom_control"):
        if os.path.exists(path := f"/sys/fs/cgroup/{name}"):
            with open(path) as file:
                count += sum(int(row.split()[1]) for row in file if row.startswith("oom_kill "))
    print("\n" + json.dumps(count))


def fetch(place: str, snapshot: dict[str, Any], spare_cache: str, endpoint: str | None) -> None:
    """Fetches files of one commit into the pod's hub cache, and links them into `place`."""
    name, files = snapshot["name"], snapshot["files"]
    if endpoint:
        os.environ.setdefault("HF_ENDPOINT", endpoint)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    home = os.path.expanduser("~/.cache")
    if not {"HF_HOME", "HF_HUB_CACHE"} & {*os.environ} and not _is_on_a_volume(home):
        os.environ["HF_HOME"] = spare_cache  # which outlasts a change of the image
    try:
        from huggingface_hub import constants, snapshot_download

        cache = constants.HF_HUB_CACHE
        folder = f"{cache}/models--{name.replace('/', '--')}/snapshots/{snapshot['commit']}"
        if absent := [file for file in files if not os.path.exists(f"{folder}/{file}")]:
            snapshot_download(
                name,
                revision=snapshot["commit"],
                allow_patterns=list(map(glob.escape, absent)),
                token=snapshot["token"],
            )
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by release
        sys.exit(f"cannot fetch {name}: {' '.join(str(error).split()) or type(error).__name__}")
    for file in files:
        source, own = f"{folder}/{file}", f"{place}/{file}"
        if not os.path.exists(source):  # without a connection, the library takes what it has
            sys.exit(f"the download of {name} broke off before {file}")
        os.makedirs(os.path.dirname(own), exist_ok=True)
        if os.path.lexists(own):
            os.remove(own)
        # vLLM refuses a sentence-transformers module whose config links out of the model.
        (shutil.copyfile if file.endswith(".json") else os.symlink)(source, own)


def _is_on_a_volume(home: str) -> bool:
    folders = (os.path.dirname(home), home, f"{home}/huggingface", f"{home}/huggingface/hub")
    return any(folder != "/" and os.path.ismount(folder) for folder in folders)


def become(command: list[str], ulimits: dict[str, int]) -> None:
    set_limits(ulimits)
    os.execvp(command[0], command)
