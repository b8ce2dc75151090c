"""Feeding the detector from the recording on disk, so that capture never waits for it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate, islice

from harness.analysis.log_files.skim import Skimmer
from harness.analysis.logs.detector import Detector
from harness.analysis.logs.keywords import required_words
from harness.analysis.logs.roster import Process
from harness.analysis.logs.splitter import RankLogs
from harness.core.compat.markers import LOADS_MODEL, RANK_ANNOUNCEMENTS
from harness.core.recording.format import COMBINED_LOG, LINE_INDEX, RANK_LOGS, AnyEvent
from harness.core.recording.reader import line_from
from harness.core.recording.writer import Recorder

_FLOOD = 2000  # lines that wait
_BLOCK = 1 << 15
_LONGEST_PREFIXES = 300
_MOST_PREFIXES = 4096
# Analysis shares a thread with capture and the load's client, and delays either by one turn.
_TURN, _PAUSE = 0.0005, 0.001
_TURN_WHEN_AWAITED = 0.002


class Backlog:
    """The lines that are recorded but not yet analysed. They wait on disk.

    A flood of output is only skimmed. That can delay the end of a run but never changes a verdict,
    since the judge reads every line.
    """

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
        """Passes the next line to the detector, and to the log of the process that wrote it."""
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


class Analysis:
    """Feeds the detector lines and events in the order of their recording, however late."""

    def __init__(
        self,
        recorder: Recorder,
        detector: Detector,
        on_crash: Callable[[], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._recorder, self._detector = recorder, detector
        self._on_crash, self._on_fault = on_crash, on_fault
        self._backlog = Backlog(recorder, detector)
        self._awaiting = 0
        self._woken = 0.0
        self._due: deque[tuple[int, Callable[[], None]]] = deque()  # each after so many lines
        self._task: asyncio.Task[None] | None = None

    @property
    def lag(self) -> float:
        """The seconds by which the detector is behind the recording."""
        reached = max(self._woken, self._backlog.time_reached)
        return self._recorder.now() - reached if self._is_behind else 0

    @property
    def _is_behind(self) -> bool:
        return bool(self._due or self._backlog)

    def wake(self) -> None:
        """Starts to work on new lines, unless that is under way."""
        if self._is_behind and (self._task is None or self._task.done()):
            self._woken = self._recorder.now()
            self._task = asyncio.create_task(self._work())

    def add(self, event: AnyEvent) -> None:
        self.when_caught_up(partial(self._detector.feed_event, event))

    def when_caught_up(self, action: Callable[[], None]) -> None:
        """Runs the action after the lines recorded so far, since a flood may have no end."""
        self._due.append((self._recorder.line_count, action))
        self.wake()

    async def catch_up(self) -> None:
        reached = asyncio.Event()
        self.when_caught_up(reached.set)
        self._awaiting += 1
        try:
            await reached.wait()
        finally:
            self._awaiting -= 1

    async def finish(self) -> None:
        await self.catch_up()
        self._backlog.rank_logs.settle_names()

    async def _work(self) -> None:
        while self._is_behind:
            recorded = self._recorder.line_count
            try:
                self._take_turn(_TURN_WHEN_AWAITED if self._awaiting else _TURN)
            except Exception as fault:  # such as a full disk; whoever waits must still be let go
                self._on_fault(fault)
            if self._detector.has_crashed:
                self._on_crash()
            await asyncio.sleep(0)
            is_urgent = self._awaiting and recorded == self._recorder.line_count
            if self._is_behind and not is_urgent:
                await asyncio.sleep(_PAUSE)

    def _take_turn(self, seconds: float) -> None:
        backlog, due, end = self._backlog, self._due, time.monotonic() + seconds
        while time.monotonic() < end:
            if due and due[0][0] <= backlog.lines_read:
                due.popleft()[1]()
            elif backlog:
                backlog.read_line()
            else:
                break
        backlog.rank_logs.flush()
