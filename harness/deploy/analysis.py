"""Feeding the detector from the recording on disk, so that capture never waits for it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from harness.deploy.backlog import Backlog
from harness.logs.detector import Detector
from harness.record.format import AnyEvent
from harness.record.writer import Recorder

# It shares a thread with capture and with the load's client, and delays either by one turn.
_TURN, _PAUSE = 0.0005, 0.001
_TURN_WHEN_AWAITED = 0.002


class Analysis:
    """The detector gets lines and events in the order of their recording, however late."""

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
        """The seconds by which the detector is behind."""
        reached = max(self._woken, self._backlog.time_reached)
        return self._recorder.now() - reached if self._is_behind else 0

    @property
    def _is_behind(self) -> bool:
        return bool(self._due or self._backlog)

    def wake(self) -> None:
        """There are new lines."""
        if self._is_behind and (self._task is None or self._task.done()):
            self._woken = self._recorder.now()
            self._task = asyncio.create_task(self._work())

    def add(self, event: AnyEvent) -> None:
        self.when_caught_up(partial(self._detector.feed_event, event))

    def when_caught_up(self, action: Callable[[], None]) -> None:
        """With what is recorded by now, since a flood may have no end."""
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
