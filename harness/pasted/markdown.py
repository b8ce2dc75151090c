"""Telling a log from the bug report around it."""

import re
from collections.abc import Sequence

from harness.pasted.wrappers import log_starts_at

_FENCE = re.compile(r" {0,3}```+[^`]*$")
_HEADING = re.compile(r"#{1,6} \S")
_BUG_TEMPLATE = re.compile(r"#+ .{0,5}(?:Your current environment|Describe the bug)")


class MarkdownFilter:
    """In an issue's text, only code blocks and what looks like a log are read."""

    def __init__(self, sample: Sequence[str]) -> None:
        first_log = next((n for n, line in enumerate(sample) if _is_log(line)), None)
        before = sample[:first_log]
        self.is_active = any(_FENCE.match(line) or _BUG_TEMPLATE.match(line) for line in before)
        # Without a log to be seen, the prose may hold all that there is.
        self._drops_prose = first_log is not None or any(map(_FENCE.match, before))
        self._is_fenced = self._is_in_log = False

    def keeps(self, text: str) -> bool:
        if not self.is_active:
            return True
        if _FENCE.match(text):
            self._is_fenced, self._is_in_log = not self._is_fenced, False
            return False
        if not self._is_fenced:
            self._is_in_log = _is_log(text) or (self._is_in_log and not _HEADING.match(text))
        return self._is_fenced or self._is_in_log or not self._drops_prose


def _is_log(text: str) -> bool:
    return log_starts_at(text.lstrip()) == 0
