"""Picking the lines that can matter out of a large log, and reading their time stamps."""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate

from harness.analysis.logs.keywords import required_words, word_finder
from harness.analysis.logs.rules import RuleBook
from harness.analysis.logs.timeline import LONG_SILENCE, step_index
from harness.analysis.logs.tracebacks import REACH
from harness.core.compat import markers
from harness.core.compat.steps import STEPS
from harness.core.kinds import Kind

_DAY = 24 * 3600
_YEAR = 365 * _DAY
_MONTH_STARTS = [0, *accumulate((31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30))]
_TIME = r"(\d\d):(\d\d):(\d\d)"
# vLLM's logger and torch's. Their clock is one; that of a wrapper can be in another zone.
_INNER_STAMP = re.compile(
    rf"(?:(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) (?:\d{{4}}-)?|\b[IWEF])(\d\d?)-?(\d\d) {_TIME}"
)
_OUTER_STAMP = re.compile(rf"\d{{4}}[-/](\d\d)[-/](\d\d)[T ]{_TIME}")
ANY_STAMP = re.compile(rf"(\d\d)[-/](\d\d)[T ]{_TIME}".encode())
_FARTHEST_STAMP = 400

_STACK_WORDS = ("traceback (most", '", line ', "--> ")
_ERROR_WORDS = (
    *("exception: ", "exception in thread", "exception ignored", "critical", "fatal"),
    *(f"error{end}" for end in ' :]\t"\x1b'),
    *(f"{start}e{month}" for start in ("[", "]:", "\n", ") ") for month in "0123456789"),  # glog's
    *("[e ", "==> "),
    *("process enginecore", "process vllmworker", "process apiserver", "process spawn"),
)
# A line of Docker's or of containerd's that the next one continues.
_PARTIAL = re.compile(rb'\S+ std(?:out|err) P |\{"log":".*(?<!\\n)","stream"')
_DOCKER_LINE = 16000


@lru_cache(maxsize=256)
def seconds_into_year(fields: tuple[str | bytes, ...]) -> int | None:
    month, day, hour, minute, second = map(int, fields)
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    return (_MONTH_STARTS[month - 1] + day) * _DAY + hour * 3600 + minute * 60 + second


class Clock:
    """Reads when each line was written from its own stamp. vLLM's has no year and no zone."""

    def __init__(self, sample: Sequence[str], earlier: "Clock | None" = None) -> None:
        """`earlier` has read the log's start, when the sample was shorter."""
        self._stamp = _INNER_STAMP if any(map(_INNER_STAMP.search, sample)) else _OUTER_STAMP
        # Lines before the first stamp count as written at its time; without any, all are at 0.
        first = next(filter(None, map(self._stamp.search, sample)), None)
        self._latest = (first and seconds_into_year(first.groups())) or 0
        if earlier and earlier._stamp is self._stamp:
            self._latest = max(self._latest, earlier._latest)

    def time_of(self, text: str) -> float:
        """Returns a line's time. One without a stamp is as late as the latest before it."""
        found = self._stamp.search(text, 0, _FARTHEST_STAMP)
        if found is None or (time := seconds_into_year(found.groups())) is None:
            return self._latest
        if self._latest - time > _YEAR * 0.9:
            time += round((self._latest - time) / _YEAR) * _YEAR
        self._latest = max(self._latest, time)
        return time


class _Need(IntEnum):
    """How much has to be read where a word occurs."""

    ENDS_OF_RUN = 0  # of a thousand answered requests, the first and the last tell it all
    LINE = 1
    LINES_AFTER = 2


class Skimmer:
    """Picks the lines that can matter out of a large log, without looking at each in Python."""

    def __init__(self, rules: RuleBook) -> None:
        word_sets = [
            (_Need.LINES_AFTER, set(_STACK_WORDS)),
            (_Need.LINE, set(_ERROR_WORDS)),
            (_Need.LINE, required_words(markers.FATAL_ANNOUNCEMENT.pattern)),
        ]
        for rule, words in rules.line_words():
            has_stack = rule.kind is Kind.NATIVE_CRASH
            word_sets.append((_Need.LINES_AFTER if has_stack else _Need.LINE, words))
        for step, words in zip(STEPS, step_index().words, strict=True):
            word_sets.append((_Need.ENDS_OF_RUN if step.is_routine else _Need.LINE, words))
        # A user's pattern without any literal word can match any line.
        self.is_possible = all(words for _, words in word_sets)
        needs = {
            w: need for need, words in sorted(word_sets, key=lambda p: p[0]) for w in words or ()
        }
        self._finder, self._needs = word_finder(needs), list(needs.values())
        self._owed = REACH  # lines still to be read after the last block's

    def pick(self, block: bytes) -> Iterator[tuple[int, int]]:
        """Yields the start and the end of each line to read, in order."""
        last = _line_start(block, len(block) - 1)
        needs = dict.fromkeys([0, *self._ticks(block, 0, last), last], _Need.LINE)
        for start, need in self._hits(block):
            needs[start] = max(need, needs.get(start, need))

        position = 0
        for start in sorted(needs):
            while position <= start:
                if not self._owed:
                    position = _start_of_whole(block, start, position)
                end = block.find(b"\n", position) + 1 or len(block)
                yield position, end
                self._owed = max(self._owed - 1, _is_partial(block, position, end))
                position = end
            if needs[start] is _Need.LINES_AFTER:
                self._owed = REACH

    def _hits(self, block: bytes) -> Iterator[tuple[int, _Need]]:
        routine: dict[int, int] = {}
        line_end, covered = 0, _Need.LINE
        for word, position, _ in self._finder.find_matches_as_indexes(block.lower(), True):
            need = self._needs[word]
            position += block[position] == ord("\n")  # a word that must begin its line
            if position < line_end and need <= covered:
                continue
            if need is _Need.ENDS_OF_RUN:
                if word not in routine:
                    yield _line_start(block, position), need
                routine[word] = position
                continue
            yield from ((_line_start(block, at), _Need.LINE) for at in routine.values())
            routine.clear()
            yield _line_start(block, position), need
            line_end, covered = block.find(b"\n", position) + 1 or len(block), need
        yield from ((_line_start(block, at), _Need.LINE) for at in routine.values())

    def _ticks(self, block: bytes, low: int, high: int) -> Iterator[int]:
        """Yields enough lines between two others that only a real silence looks like one."""
        first = ANY_STAMP.search(block, low, high)
        if first is None:
            return
        yield _line_start(block, first.start())
        last = ANY_STAMP.search(block, high)
        times = [found and seconds_into_year(found.groups()) for found in (first, last)]
        if times[0] and times[1] and abs(times[1] - times[0]) <= LONG_SILENCE / 4:
            return
        if last:  # if there is a silence, this is the line before it
            yield _line_start(block, max(_line_start(block, last.start()) - 1, 0))
        second = block.find(b"\n", first.end(), high) + 1
        if 0 < second < high:
            middle = _line_start(block, (second + high) // 2)
            yield from self._ticks(block, low, middle)
            yield from self._ticks(block, middle, high)


def _line_start(block: bytes, position: int) -> int:
    return block.rfind(b"\n", 0, position) + 1


def _is_partial(block: bytes, start: int, end: int) -> bool:
    return end - start > _DOCKER_LINE and _PARTIAL.match(block, start, end) is not None


def _start_of_whole(block: bytes, start: int, earliest: int) -> int:
    """Returns where a line starts that a container runtime stored in pieces.

    The rest of a prompt must not be read without the start that shows it to be one.
    """
    while start > earliest and _is_partial(block, before := _line_start(block, start - 1), start):
        start = before
    return start
