"""What a failed case's own commands printed: a load's `command`, or a script."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.analysis.masking import masked_text
from harness.core.recording.format import COMBINED_LOG, EventKind
from harness.core.recording.reader import Recording
from harness.core.text import printable, shorten, signal_name
from harness.nightly.formats.excerpt import LONGEST_LINE


class CommandLog(NamedTuple):
    """The beginning and the end of a command's output, masked."""

    title: str
    command: str
    ending: str
    has_failed: bool
    file: str
    text: str


def command_logs(recording: Recording, budget: int) -> list[CommandLog]:
    """Returns the output of each command that was started, about `budget` bytes in all."""
    found = [one for one in _commands(recording) if (recording.folder / one.file).is_file()]
    return [
        one._replace(text=_excerpt(recording.folder / one.file, budget // len(found)))
        for one in found
    ]


def _commands(recording: Recording) -> Iterator[CommandLog]:
    scenario = recording.manifest["scenario"]
    if script := scenario.get("script"):
        spawned, exits = recording.first(EventKind.SPAWNED), recording.all(EventKind.EXIT)
        own = (e for e in exits if spawned and e.fields["pid"] == spawned.fields["pid"])
        code = next((event.fields.get("code") for event in own), None)
        yield _command("The script", script, code, COMBINED_LOG)
        return
    loads = scenario["load"] if isinstance(scenario["load"], list) else [scenario["load"]]
    done = {event.fields["pattern"]: event for event in recording.all(EventKind.PATTERN_DONE)}
    for index, load in enumerate(loads):
        if words := load.get("command"):
            title = f"The command of load {index + 1}" if loads[1:] else "The load's command"
            code = done[index].fields.get("code") if index in done else None
            yield _command(title, words, code, f"load{index}.log")


def _command(title: str, words: list[str], code: int | None, file: str) -> CommandLog:
    if code is None:
        ending = "did not finish"
    else:
        ending = f"exited with {code}" if code >= 0 else f"ended by {signal_name(-code)}"
    return CommandLog(title, _shown(shlex.join(words)), ending, code != 0, file, "")


def _excerpt(file: Path, budget: int) -> str:
    """Reads a whole log, or else its first lines and four times as much of its end."""
    with file.open("rb") as stream:
        if (size := stream.seek(0, os.SEEK_END)) <= budget:
            return _text(os.pread(stream.fileno(), size, 0))
        head = os.pread(stream.fileno(), budget // 5, 0)
        tail = os.pread(stream.fileno(), budget - len(head), size - budget + len(head))
    # A secret whose name has been cut off would no longer be recognised.
    head, tail = head.rpartition(b"\n")[0], tail.replace(b"\r\n", b"\n")
    start = min((at for at in map(tail.find, (b"\n", b"\r")) if at >= 0), default=len(tail))
    tail = tail[start + 1 :]
    gap = f"[… about {size - len(head) - len(tail):,} bytes left out …]"
    return "\n".join(filter(None, (_text(head), gap, _text(tail))))


def _text(data: bytes) -> str:
    """Of a progress bar, only the last state is kept, as on a terminal."""
    lines = data.decode(errors="replace").rstrip().split("\n")
    return "\n".join(_shown(line.rstrip("\r").rpartition("\r")[2]) for line in lines)


def _shown(line: str) -> str:
    return shorten(masked_text(printable(line)), LONGEST_LINE)
