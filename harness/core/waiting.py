"""Saying what a wait is for: as a row of the live view, or else in a few plain lines."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

from harness.core import downloads, live_view
from harness.core.text import duration, labelled, progress

_TICK = 0.25
_FIRST_ROW = 1.0  # seconds; a shorter wait would only flicker
_BRIEF_STEP = 3.0  # a shorter step gets no line
_BETWEEN_LINES = 5.0
_HEARTBEAT, _SLOWEST_HEARTBEAT = 30.0, 300.0  # some CI systems end a job that is silent for longer
_IN_SECONDS = 600


class _Step(NamedTuple):
    name: str
    detail: str
    since: float


class Wait:
    """A block that can take long. It shows its step, and for how long that has lasted.

    A step without a name shows nothing. With `is_announced`, the caller prints its own lines about
    the steps, and a log gets only the heartbeat.
    """

    def __init__(
        self,
        step: str = "",
        is_announced: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock, self._is_announced = clock, is_announced
        self._began = self._last_line = clock()
        self._step = _Step(step, "", self._began)
        self._said = ""
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_showing, daemon=True)

    def __enter__(self) -> Self:
        if not downloads.is_dry_run():  # which prints its plan, and nothing else
            with suppress(RuntimeError):  # a machine without a thread to spare must still clean up
                self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def update(self, step: str, detail: str = "") -> None:
        """Names the current step. A change of its detail alone is worth no line."""
        since = self._step.since if step == self._step.name else self._clock()
        self._step = _Step(step, detail, since)

    def next_line(self) -> str | None:
        """Returns a line for a log, if a new step has lasted or the heartbeat is due."""
        step, now = self._step, self._clock()
        is_news = step.name != self._said and not self._is_announced
        if is_news and now - step.since >= _BRIEF_STEP:
            pause = _BETWEEN_LINES
        else:
            pause = min(max(_HEARTBEAT, (now - self._began) / 10), _SLOWEST_HEARTBEAT)
        if not step.name or now - self._last_line < pause:
            return None
        self._said, self._last_line = step.name, now
        return self._text(step)

    def _text(self, step: _Step) -> str:
        seconds = self._clock() - step.since
        lasted = f"{seconds:.0f} s" if seconds < _IN_SECONDS else duration(seconds)
        return f"  {step.name}, {lasted}" + (f" ({step.detail})" if step.detail else "")

    def _keep_showing(self) -> None:
        key = f"wait {self._began:020.6f}"
        with suppress(OSError):  # the work meets a closed standard error itself
            while not self._has_ended.wait(_TICK):
                if not live_view.is_live():
                    if line := self.next_line():
                        progress(line)
                elif self._clock() - self._began >= _FIRST_ROW:
                    step = self._step
                    live_view.show_rows(key, labelled(self._text(step)) if step.name else "")
            live_view.show_rows(key, "")
