"""The lines that are recorded and not yet analysed. They wait on disk, and a flood is skimmed.

Skimming can only put off the end of a run: the judge reads every line.
"""

from collections import deque
from functools import cached_property
from itertools import accumulate, islice

from harness.dialect.markers import LOADS_MODEL, RANK_ANNOUNCEMENTS
from harness.logs.detector import Detector
from harness.logs.keywords import required_words
from harness.logs.roster import Process
from harness.logs.splitter import RankLogs
from harness.pasted.skim import Skimmer
from harness.record.format import COMBINED_LOG, LINE_INDEX, RANK_LOGS
from harness.record.reader import line_from
from harness.record.writer import Recorder

_FLOOD = 2000  # lines that wait
_BLOCK = 1 << 15
_LONGEST_PREFIXES = 300
_MOST_PREFIXES = 4096


class Backlog:
    def __init__(self, recorder: Recorder, detector: Detector) -> None:
        self.lines_read = 0
        self.time_reached = 0.0
        self.rank_logs = RankLogs(recorder.folder / RANK_LOGS, detector.roster)
        self._recorder, self._detector = recorder, detector
        self._offsets = {COMBINED_LOG: 0, LINE_INDEX: (recorder.folder / LINE_INDEX).stat().st_size}
        self._block: deque[tuple[bytes, bytes, bool]] = deque()
        self._owners: dict[tuple[bytes, bytes], Process] = {}  # by writer and prefixes

    def __len__(self) -> int:
        return self._recorder.line_count - self.lines_read

    def read_line(self) -> None:
        """Into the detector, and into the log of the process that it belongs to."""
        self.lines_read += 1
        if not self._block:
            self._read_block()
        row, raw, can_matter = self._block.popleft()
        last_pid = raw.rfind(b"pid=", 0, _LONGEST_PREFIXES)
        prefixes = raw[: last_pid + len(b"pid=4194304")] if last_pid >= 0 else b""
        key = (row.partition(b"\t")[2], prefixes)
        process = None if can_matter else self._owners.get(key)
        if process is None or process.has_exited:
            line = line_from(self.lines_read, row, raw[:-1])
            process, self.time_reached = self._detector.feed_line(line), line.time
            # A record that is glued to other text says nothing of its writer's next line.
            if not (can_matter or b"\r" in raw or b"pid=" in raw[len(prefixes) :]):
                self._owners[key] = process
        self.rank_logs.write(process, raw)

    def _read_block(self) -> None:
        if len(self._owners) > _MOST_PREFIXES:
            self._owners.clear()
        folder, offsets = self._recorder.folder, self._offsets
        with (folder / COMBINED_LOG).open("rb") as log, (folder / LINE_INDEX).open("rb") as index:
            log.seek(offsets[COMBINED_LOG])
            index.seek(offsets[LINE_INDEX])
            lines = log.readlines(_BLOCK)
            rows = list(islice(index, len(lines)))
            self._offsets = {COMBINED_LOG: log.tell(), LINE_INDEX: index.tell()}
        self._block.extend(zip(rows, lines, self._which_can_matter(lines), strict=True))

    def _which_can_matter(self, lines: list[bytes]) -> list[bool]:
        if len(self) < _FLOOD or not self._skimmer.is_possible:
            return [True] * len(lines)
        block = b"".join(lines)
        if any(map(block.lower().__contains__, self._words_of_ranks)):
            return [True] * len(lines)
        picked = {end for _, end in self._skimmer.pick(block)}
        return [end in picked for end in accumulate(map(len, lines))]

    @cached_property
    def _skimmer(self) -> Skimmer:
        return Skimmer(self._detector.rules)

    @cached_property
    def _words_of_ranks(self) -> list[bytes]:
        patterns = (marker.pattern for marker in (LOADS_MODEL, *RANK_ANNOUNCEMENTS))
        return [word.encode() for one in patterns for word in required_words(one) or {""}]
