"""Runs in a case's container, as its user, and prints what vLLM would trip over."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any


def main(asked: dict[str, Any]) -> None:
    print("\n" + json.dumps(list(_faults(asked))))


def _faults(asked: dict[str, Any]) -> Iterator[str]:
    who = f"user {os.geteuid()}"
    for path in (*asked["present"], *asked["whole"]):
        try:
            names = os.listdir(path) if os.path.isdir(path) else [""]
            for name in names if path in asked["whole"] or names == [""] else ():
                file = os.path.join(path, name) if name else path
                if not (name.startswith(".") or os.path.isdir(file)):
                    os.close(os.open(file, os.O_RDONLY | os.O_NONBLOCK))
        except OSError as error:
            yield f"{who} cannot read {error.filename}: {error.strerror}"
    if not shutil.which(asked["program"]):
        yield f"there is no program {asked['program']} that {who} can run"
    try:
        tempfile.gettempdir()
    except OSError:
        yield f"{who} can write to no temporary folder"
