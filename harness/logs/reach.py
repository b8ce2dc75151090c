"""Whether two lines of one process are close enough to be parts of one error."""

from harness.record.format import Line

# How many lines can come between two lines of one error.
REACH = 40
# A process can pause this long within an error, as when it looks up a stack's symbols.
_PAUSE_SECONDS = 10


class Reach:
    """The place of a process's latest line, on a scale that other ranks' output cannot stretch."""

    def __init__(self) -> None:
        self.place = 0
        self._previous: Line | None = None

    def advance(self, line: Line) -> None:
        previous, self._previous = self._previous, line
        if previous is None:
            return
        gap = line.number - previous.number
        # A pasted log has neither writers nor exact times, so there every line counts.
        is_one_burst = line.pid != 0 and line.time - previous.time <= _PAUSE_SECONDS
        self.place += min(gap, 1) if is_one_burst else gap

    def is_near(self, place: int) -> bool:
        return self.place - place <= REACH
