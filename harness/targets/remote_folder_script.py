"""Runs on a node, and prints a model's folder without the content of its large files."""

from __future__ import annotations

import base64
import json
import os

_MOST_BYTES = 50 * 10**6  # a tokenizer has up to about 35 MB


def main(folder: str, weights: list[str]) -> None:
    files = {}
    for inner, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in filter(os.path.isfile, (os.path.join(inner, name) for name in names)):
            content = b""
            if not path.endswith(tuple(weights)) and os.path.getsize(path) <= _MOST_BYTES:
                with open(path, "rb") as file:
                    content = file.read()
            files[os.path.relpath(path, folder)] = base64.b64encode(content).decode()
    print("\n" + json.dumps(files))
