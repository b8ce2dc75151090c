"""Reading a recording, also one that was cut off."""

import heapq
import json
from collections.abc import Iterator
from pathlib import Path
from sys import intern
from typing import Any, cast

from harness.core.recording import format as files
from harness.core.recording.format import AnyEvent, Event, EventKind, Fields, Line, TypedKind


def _with_shared_words(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A soak has millions of events, whose copies of the same keys would be most of its memory."""
    return {intern(key): intern(value) if type(value) is str else value for key, value in pairs}


_DECODER = json.JSONDecoder(object_pairs_hook=_with_shared_words)


class Recording:
    """A recording's folder, opened for reading."""

    def __init__(self, folder: Path, is_strict: bool = False) -> None:
        """With `is_strict`, it reads as if the run had been given --strict."""
        self.folder, self._is_strict = folder, is_strict
        self.manifest = files.read_manifest(folder)
        if is_strict:
            self.manifest["strict"] = True
        rows = map(_DECODER.decode, map(bytes.decode, _whole_lines(folder / files.EVENTS)))
        self.events: list[AnyEvent] = [Event(row.pop("time"), row.pop("kind"), row) for row in rows]

    @property
    def seconds(self) -> float:
        """Seconds from getting the devices to releasing them, with a restart or a reference."""
        parts = filter(None, map(self.part, (files.RESTART, files.REFERENCE)))
        began = placed.time if (placed := self.first(EventKind.PLACED)) else 0
        return (self.events[-1].time - began if self.events else 0) + sum(
            part.seconds for part in parts
        )

    def part(self, name: str) -> "Recording | None":
        """Returns the recording of a further launch, such as the restart, if there was one."""
        has_begun = (self.folder / name / files.MANIFEST).exists()
        return Recording(self.folder / name, self._is_strict) if has_begun else None

    def all(self, kind: TypedKind[..., Fields]) -> list[Event[Fields]]:
        return cast("list[Event[Fields]]", [event for event in self.events if event.kind == kind])

    def first(self, kind: TypedKind[..., Fields]) -> Event[Fields] | None:
        return next(iter(self.all(kind)), None)

    def raw_lines(self) -> Iterator[bytes]:
        return _whole_lines(self.folder / files.COMBINED_LOG)

    def lines(self) -> Iterator[Line]:
        index = _whole_lines(self.folder / files.LINE_INDEX)
        next(index, None)
        for number, (row, raw) in enumerate(zip(index, self.raw_lines(), strict=False), 1):
            yield line_from(number, row, raw)

    def replay(self) -> Iterator[Line | AnyEvent]:
        """Yields lines and events in the order in which they happened."""
        streams: list[Iterator[Line | AnyEvent]] = [self.lines(), iter(self.events)]
        return heapq.merge(*streams, key=lambda item: item.time)


def line_from(number: int, index_row: bytes, raw: bytes) -> Line:
    time, node, pid, *_ = index_row.split(b"\t")
    return Line(number, float(time), int(node), int(pid), raw.decode(errors="replace"))


def _whole_lines(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        yield from (line[:-1] for line in stream if line.endswith(b"\n"))
