"""Reading a file that a person wrote: a scenario, requests to replay, or rules."""

import json
import os
from pathlib import Path

from harness.errors import UsageError


def require_file(file: Path) -> None:
    """A pipe could block for ever, and a device need not end."""
    if os.path.exists(file) and not os.path.isfile(file):
        raise UsageError(f"cannot read {file}: it is a folder, a pipe or a device, and no file")


def read_text(file: Path, what: str, most_mib: int) -> str:
    """From UTF-8, UTF-16 or UTF-32, with a plain line feed for each kind of line end."""
    require_file(file)
    try:
        if file.stat().st_size > most_mib << 20:
            raise UsageError(f"{file} is larger than the limit of {most_mib} MiB")
        content = file.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"{file}: cannot read the {what}: {cause}") from error
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{file}:{line}: this line is not UTF-8; save the file as UTF-8"
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
