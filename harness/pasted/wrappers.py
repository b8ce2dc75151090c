"""Taking off what Docker, Kubernetes, journald, Slurm, CI and terminals put around each line."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from harness.dialect.prefixes import glued_head, head_of_json_record
from harness.dialect.quotes import is_quoted
from harness.memo import remembering
from harness.text import ANSI_ESCAPE

_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_SYSLOG_DATE = r"[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d(?:\.\d+)?"
_CONTAINERD = re.compile(rf"{_DATE} std(?:out|err) ([PF])(?: |$)")
# These cannot be mistaken for anything else.
_UNMISTAKABLE = (
    rf"(?:{_SYSLOG_DATE}|{_DATE}) [\w.-]+ (?:[\w./@-]+\[\d+\]|kernel):(?: |$)",
    rf"[^\t]{{1,200}}\t[^\t]{{1,200}}\t\ufeff?{_DATE}(?: |$)",  # gh run view --log
    rf"\ufeff?(?:{_DATE}|\[{_DATE}\])(?:[ \t]|$)",
    r"\[(?P<pod>pod/[\w./-]+)\](?: |$)",
    r"##\[\w+\]",
    r"\[default\d+\]:",  # torchrun --tee
)
# These count only in a log that is seen to have them. A label tells writers apart.
_BY_EVIDENCE = (
    r"(?P<label>[\w.-]+) +\|(?: |$)",  # compose
    r"(?P<label>[a-z][a-z\d-]{0,200}-(?:\d+|[a-z\d]{5}) [a-z][a-z\d-]*)(?: |$)",  # stern
    r" *(?P<label>\d+):(?: |$)",  # srun --label
    r"(?P<label>\[\d+,\d+\])<std(?:out|err)>: ?",  # mpirun --tag-output
    r"\d{1,9}[:-](?!\d)",  # grep -n
    r">(?: |$)",
)
_MANGLED_COLOUR = re.compile(
    r"(?:#033|←|␛|\^\[|\\(?:x1b|033|u001b|e)|\ufffd)?\[\d{1,3}(?:;\d{1,3}){0,4}m"
)
_HINT_OF_COLOUR = re.compile(r"\[[\d;]{1,20}m")
_OTHER_ESCAPE = re.compile(r"\x1b?_bk;t=\d+\x07?|\x1b\][^\x07\x1b]{0,300}(?:\x07|\x1b\\)|\x00+")
# A traceback copied from a notebook has its paths and line numbers as Markdown links.
_NOTEBOOK_LINK = re.compile(r"\[([^\[\]]{1,300})\]\((?:https?|file|vscode[\w-]*):[^()\s]{0,600}\)")
_STACK_LINE = re.compile(r'Traceback \(most recent call last\):?\s*$|File "[^"]{1,500}", line \d')
_VARYING = re.compile(r"(\s+)|\b(?:DEBUG|INFO|WARNING|ERROR)\b|[0-9a-f]*\d[0-9a-f]*")
_JSON_TEXT_KEYS = ("log", "message", "MESSAGE", "msg", "textPayload")
_JSON_STACK_KEYS = ("exc_info", "exception")
_LONGEST_MARGIN = 160
_MOST_LAYERS = 6


def from_container_file(text: str) -> tuple[str, bool]:
    """The text of a line that a container runtime stored, and whether the next continues it."""
    if text.startswith('{"log":') and (record := _json_object(text)):
        if isinstance(piece := record["log"], str):
            return piece.rstrip("\r\n"), "stream" in record and not piece.endswith("\n")
    elif found := _CONTAINERD.match(text):
        return text[found.end() :], found[1] == "P"
    return text, False


def log_starts_at(text: str) -> int | None:
    """Where a line starts to look like vLLM's output, if it does."""
    start = glued_head(text)
    frame = _STACK_LINE.search(text, 0, len(text) if start is None else start)
    return frame.start() if frame and not is_quoted(text, frame.start()) else start


class Unwrapper:
    def __init__(self, sample: Sequence[str]) -> None:
        """Learns from the first lines of a log which wrappers it has."""
        self._layers = [re.compile("|".join(_UNMISTAKABLE))]
        self._has_labels = False
        for _ in range(_MOST_LAYERS):
            lines = [text for line in sample if (text := self.unwrap(line)[0][:400]).strip()]
            layer = self._known_layer(lines) or _repeated_margin(lines)
            if layer is None:
                break
            self._layers.append(layer)

    def unwrap(self, text: str) -> tuple[str, str]:
        """The text, and the container or task that wrote it, which has pids of its own."""
        writer = ""
        for _ in range(_MOST_LAYERS):
            for layer in self._layers:
                if found := layer.match(text):
                    break
            else:
                break
            text, groups = text[found.end() :], found.groupdict()
            writer += groups.get("pod") or (self._has_labels and groups.get("label")) or ""
        if text.startswith('{"') and (message := _json_message(text)) is not None:
            return self.unwrap(without_markup(message))
        return text, writer

    def _known_layer(self, lines: list[str]) -> re.Pattern[str] | None:
        for layer in map(re.compile, _BY_EVIDENCE):
            matches = list(filter(None, map(layer.match, lines)))
            if layer in self._layers or not matches:
                continue
            if len(matches) * 2 > len(lines) or any(log_starts_at(m.string) for m in matches):
                # Labels that never repeat are line numbers.
                labels = {found.groupdict().get("label") for found in matches}
                self._has_labels |= 1 < len(labels) <= len(matches) / 2
                return layer
        return None


def _repeated_margin(lines: list[str]) -> re.Pattern[str] | None:
    """Whatever else stands before vLLM's words again and again, such as a parent's logger."""
    shapes: Counter[str] = Counter()
    for line in lines:
        margin = line[: log_starts_at(line) or 0].strip()
        # Not a progress bar, nor Python's own margins, nor one of torch's.
        if margin.strip(" |+E│") and len(margin) < _LONGEST_MARGIN and "%" not in margin:
            shapes[_shape(margin)] += 1
    common = [shape for shape, count in shapes.most_common(4) if count >= 3]
    return re.compile(rf"\s*+(?:{'|'.join(common)})(?:\s|$)") if common else None


def _shape(margin: str) -> str:
    shape, position = "", 0
    for found in _VARYING.finditer(margin):
        shape += re.escape(margin[position : found.start()])
        shape += r"\s++" if found[1] else r"[A-Z]++" if found[0].isalpha() else r"[0-9a-f]++"
        position = found.end()
    return shape + re.escape(margin[position:])


@remembering
def without_markup(text: str) -> str:
    if "\x1b" in text or "_bk;" in text or "\x00" in text:
        text = ANSI_ESCAPE.sub("", _OTHER_ESCAPE.sub("", text))
    if _HINT_OF_COLOUR.search(text):
        text = _MANGLED_COLOUR.sub("", text)
    if "](" in text:
        text = _NOTEBOOK_LINK.sub(r"\1", text)
    return text.replace("\xa0", " ")


def _json_message(text: str) -> str | None:
    """From a line of `journalctl -o json`, or of a JSON log formatter."""
    record = _json_object(text)
    texts = [[record.get(key) for key in keys] for keys in (_JSON_TEXT_KEYS, _JSON_STACK_KEYS)]
    messages, stacks = ([value for value in some if isinstance(value, str)] for some in texts)
    if not messages:
        return None
    lines = "\n".join([messages[0].rstrip("\n"), *stacks]).split("\n")
    head = head_of_json_record(record)
    return "\n".join(head + line for line in lines)


def _json_object(text: str) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return record
