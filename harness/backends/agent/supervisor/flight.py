"""torch's flight recorder: the last collectives that each rank began. They come as pickles."""

from __future__ import annotations

import contextlib
import glob
import os
import pickle
import time
from typing import Any, NoReturn

FOLDER = "flight"
PIPE, DUMP = "pipe-", "dump-"  # torch adds the rank, and to the first `.pipe`
_PATIENCE = 4.0  # torch looks at its pipe once a second


class _PlainData(pickle.Unpickler):
    """An unpickler that loads no class, and so runs no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def collect(folder: str) -> dict[str, list[dict[str, Any]]]:
    """Returns, for each rank, the last collective of each of its process groups."""
    asked, deadline = _ask(folder), time.monotonic() + _PATIENCE
    while True:
        found = {}
        for path in glob.glob(os.path.join(glob.escape(folder), f"{DUMP}*")):
            # It may be half written, and a pickle can fail in any way.
            with contextlib.suppress(Exception), open(path, "rb") as file:
                found[path.rpartition(DUMP)[2]] = _last_of_each_group(_PlainData(file).load())
        if asked <= found.keys() or time.monotonic() > deadline:
            return found
        time.sleep(0.1)


def _ask(folder: str) -> set[str]:
    asked = set()
    for path in glob.glob(os.path.join(glob.escape(folder), f"{PIPE}*.pipe")):
        with contextlib.suppress(OSError):  # its reader has gone
            pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, b"1")
            os.close(pipe)
            asked.add(path.rpartition(PIPE)[2][: -len(".pipe")])
    return asked


def _last_of_each_group(dump: dict[str, Any]) -> list[dict[str, Any]]:
    last = {
        str(entry["process_group"][0]): {
            "group": str(entry["process_group"][0]),
            "number": int(entry["collective_seq_id"]),
            "name": str(entry["profiling_name"]),
            "sizes": str(entry["input_sizes"]),
            "is_done": bool(entry["retired"]) or entry["state"] == "completed",
        }
        for entry in dump.get("entries", ())
        if not entry.get("is_p2p")
    }
    return list(last.values())
