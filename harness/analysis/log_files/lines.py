"""From log files to the lines that vLLM wrote, in their order, and back to a file for each rank."""

import heapq
import io
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO

from harness.analysis.log_files.skim import Clock, Skimmer
from harness.analysis.log_files.source import Source
from harness.analysis.log_files.wrappers import (
    MarkdownFilter,
    Unwrapper,
    terminal_width,
    unbroken_rows,
    whole_rows,
)
from harness.analysis.logs.roster import Process, Roster
from harness.analysis.logs.rules import RuleBook
from harness.core.errors import UsageError
from harness.core.recording.format import Line

READ_IN_FULL = 1 << 20  # of each file; the rest is skimmed
_SAMPLE_LINES = 1500
_SAMPLE_BYTES = 1 << 18
_SECTION = re.compile(r"==> (.{1,300}) <==$")  # as head and tail join files
_EXCEPTION = re.compile(r"\w(?:Error|Exception)(?::|`)")

_HEADER = struct.Struct("II")  # the process, and the length of its line
_MOST_OPEN_FILES = 200


@dataclass(slots=True)
class LogLine:
    """A line as vLLM wrote it, and the file's bytes that held it."""

    line: Line
    raw: bytes


class LogSet:
    """The log files of one run, read as one sequence of lines.

    Each file, and each container or task within a file, counts as a node with pids of its own.
    """

    def __init__(self, sources: Sequence[Source], rules: RuleBook) -> None:
        self.sources = sources
        self.is_blank = True
        self.error_in_prose: Line | None = None
        self._rules = rules
        self._files = [_File(rules) for _ in sources]
        self._nodes: dict[tuple[int, str, str], int] = {}
        self._writers: list[tuple[Source, str, str]] = []  # by node

    def source_of(self, node: int) -> Source:
        return self._writers[node][0]

    def label_of(self, node: int) -> str:
        return self._writers[node][1]

    def container_of(self, node: int) -> str | None:
        _, label, section = self._writers[node]
        return (f"task {label}" if label.isdigit() else label) or section or None

    def entries(self, skim: bool) -> Iterator[LogLine]:
        """Yields the lines of all files in the order of time. `skim` skips most of a large file.

        For logs that grow, a further call yields what is new.
        """
        files = [self._read(index, skim) for index in range(len(self.sources))]
        return heapq.merge(*files, key=lambda entry: entry.line.time)

    def _read(self, index: int, skim: bool) -> Iterator[LogLine]:
        file = self._files[index]
        blocks = file.after_sampling(self.sources[index].blocks())
        self.is_blank &= not file.start.strip()
        unwrapper, clock, markdown = file.unwrapper, file.clock, file.markdown

        skim = skim and not (markdown.is_active or file.width)
        for number, raw, wrapped in unbroken_rows(whole_rows(file.rows(blocks, skim)), file.width):
            text, writer = unwrapper.unwrap(wrapped)
            if text.startswith("==> ") and (heading := _SECTION.match(text)):
                file.section = heading[1]
            section = file.section
            node = self._nodes.setdefault((index, writer, section), len(self._writers))
            if node == len(self._writers):
                self._writers.append((self.sources[index], writer, section))
            time = clock.time_of(wrapped)
            for part in text.split("\n"):
                kept = markdown.log_text(part)
                if kept is None and self.error_in_prose is None and self._names_error(part):
                    self.error_in_prose = Line(number, time, node, 0, part)
                yield LogLine(Line(number, time, node, 0, kept or ""), raw)
                raw = b""

    def _names_error(self, prose: str) -> bool:
        match = self._rules.for_line(prose)
        return bool((match and match.rule.fatal) or _EXCEPTION.search(prose))


class _File:
    """A file's format, which its start shows, and how far it has been read."""

    def __init__(self, rules: RuleBook) -> None:
        self.start = b""
        self.section = ""
        self.width: int | None = None
        self.unwrapper, self.clock, self.markdown = Unwrapper([]), Clock([]), MarkdownFilter([])
        self._rules = rules
        self._number, self._size = 1, 0
        self._skimmer: Skimmer | None = None

    def after_sampling(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Learns the format from as many blocks as the sample lacks, and returns all blocks."""
        head = b""
        while len(self.start) + len(head) < _SAMPLE_BYTES and (block := next(blocks, b"")):
            head += block
        if head:
            self.start = (self.start + head)[:_SAMPLE_BYTES]
            sample = list(whole_rows(enumerate(islice(io.BytesIO(self.start), _SAMPLE_LINES))))
            self.width = terminal_width([row.text for row in sample])
            texts = [row.text for row in unbroken_rows(sample, self.width)]
            self.unwrapper, self.clock = Unwrapper(texts), Clock(texts, self.clock)
            if not self.markdown.is_active:
                self.markdown = MarkdownFilter([self.unwrapper.unwrap(text)[0] for text in texts])
        return chain([head], blocks)

    def rows(self, blocks: Iterable[bytes], skim: bool) -> Iterator[tuple[int, bytes]]:
        """Yields numbered lines with their line ends."""
        for block in filter(None, blocks):
            if skim and self._size >= READ_IN_FULL and self._skimmer is None:
                self._skimmer = Skimmer(self._rules)
            skimmer, number, counted = self._skimmer, self._number, 0
            spans = skimmer.pick(block) if skimmer and skimmer.is_possible else _every_line(block)
            for start, end in spans:
                number += block.count(b"\n", counted, start)
                counted = start
                yield number, block[start:end]
            self._number = number + block.count(b"\n", counted)
            self._size += len(block)


def _every_line(block: bytes) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(block):
        end = block.find(b"\n", start) + 1 or len(block)
        yield start, end
        start = end


def require_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"--split: {folder} exists and is no empty folder; name a new one")


class Splitter:
    """Writes a log's lines to one file for each rank.

    Lines wait in a spool, since a process can say late in the log which rank it is.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._spool = (folder / ".spool").open("w+b")
        (folder / ".spool").unlink()
        self._numbers: dict[Process, int] = {}

    def add(self, process: Process, raw: bytes) -> None:
        if raw:
            raw += b"" if raw.endswith(b"\n") else b"\n"
            number = self._numbers.setdefault(process, len(self._numbers))
            self._spool.write(_HEADER.pack(number, len(raw)) + raw)

    def write(self, roster: Roster) -> list[Path]:
        files = [self._folder / f"{roster.label(process)}.log" for process in self._numbers]
        streams: dict[Path, IO[bytes]] = {}
        with self._spool as spool, ExitStack() as open_files:
            spool.seek(0)
            while header := spool.read(_HEADER.size):
                number, length = _HEADER.unpack(header)
                file = files[number]
                if file not in streams:
                    if len(streams) == _MOST_OPEN_FILES:
                        open_files.close()
                        streams.clear()
                    streams[file] = open_files.enter_context(file.open("ab"))
                streams[file].write(spool.read(length))
        return sorted(set(files))
