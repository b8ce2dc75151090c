"""What one server of an exploration was sent, and which sequence a failure goes back to."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from harness.explore.draws import Sequence, SetUp
from harness.judge.verdict import Failure
from harness.record.format import EventKind
from harness.record.reader import Recording
from harness.report.attempt import Attempt
from harness.scenario.writing import Keys


@dataclass
class Launch:
    set_up: SetUp
    keys: Keys  # without a load
    drawn: list[Sequence]
    attempt: Attempt

    @cached_property
    def _recording(self) -> Recording:
        assert self.attempt.folder
        return Recording(self.attempt.folder)

    @cached_property
    def _ends(self) -> list[float]:
        return [event.time for event in self._recording.all(EventKind.PATTERN_DONE)]

    @property
    def sequences(self) -> int:
        """That were answered to their end."""
        return self._sequence_of(len(self._ends))

    @property
    def has_taken_its_load(self) -> bool:
        return self._recording.first(EventKind.LOAD_DONE) is not None

    @property
    def requests(self) -> int:
        return sum(
            event.fields["stage"] == "load" for event in self._recording.all(EventKind.REQUEST)
        )

    @property
    def load_seconds(self) -> float:
        ready = self._recording.first(EventKind.READY)
        return self._ends[-1] - ready.time if ready and self._ends else 0.0

    def suspects(self, failure: Failure) -> list[list[Sequence]]:
        """The sequence that it struck in; that with the one before; and all up to it."""
        pattern = len(self._ends)
        if failure.line and not self.attempt.verdict.part:
            lines = (line for line in self._recording.lines() if line.number == failure.line)
            pattern = next((bisect_right(self._ends, line.time) for line in lines), pattern)
        if self._recording.first(EventKind.LOAD_DONE):
            pattern = min(pattern, len(self._ends) - 1)
        end = self._sequence_of(pattern) + 1
        return [self.drawn[start:end] for start in sorted({end - 1, max(0, end - 2), 0})[::-1]]

    def _sequence_of(self, pattern: int) -> int:
        return bisect_right([*accumulate(map(len, self.drawn))], pattern)
