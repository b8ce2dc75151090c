"""When a line was written, by its own stamp. vLLM's has no year and no zone."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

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


@lru_cache(maxsize=256)
def seconds_into_year(fields: tuple[str | bytes, ...]) -> int | None:
    month, day, hour, minute, second = map(int, fields)
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    return (_MONTH_STARTS[month - 1] + day) * _DAY + hour * 3600 + minute * 60 + second


class Clock:
    def __init__(self, sample: Sequence[str]) -> None:
        self._stamp = _INNER_STAMP if any(map(_INNER_STAMP.search, sample)) else _OUTER_STAMP
        # Lines before the first stamp count as written at its time; without any, all are at 0.
        first = next(filter(None, map(self._stamp.search, sample)), None)
        self._latest = (first and seconds_into_year(first.groups())) or 0

    def time_of(self, text: str) -> float:
        """A line without a stamp is as late as the latest before it."""
        found = self._stamp.search(text, 0, _FARTHEST_STAMP)
        if found is None or (time := seconds_into_year(found.groups())) is None:
            return self._latest
        if self._latest - time > _YEAR * 0.9:
            time += round((self._latest - time) / _YEAR) * _YEAR
        self._latest = max(self._latest, time)
        return time
