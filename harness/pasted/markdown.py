"""Telling a log from the bug report around it."""

import re
from collections.abc import Sequence

from harness.pasted.wrappers import log_starts_at

_FENCE = re.compile(r"( *)```+[^`]*$")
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
        self._indent = ""  # of a code block in a list

    def log_text(self, text: str) -> str | None:
        """None for prose."""
        if not self.is_active:
            return text
        if fence := _FENCE.match(text):
            self._is_fenced, self._is_in_log, self._indent = not self._is_fenced, False, fence[1]
            return None
        if self._is_fenced:
            return text.removeprefix(self._indent)
        self._is_in_log = _is_log(text) or (self._is_in_log and not _HEADING.match(text))
        return text if self._is_in_log or not self._drops_prose else None


def _is_log(text: str) -> bool:
    return log_starts_at(text.lstrip()) == 0
