"""Undoing what container runtimes, CI, terminals and bug reports do to a log's lines."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from harness.analysis.log_files.source import LONGEST_PIECE
from harness.core.compat.prefixes import glued_head, head_of_json_record, is_quoted
from harness.core.text import ANSI_ESCAPE, remembering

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

_CARRIED = 300  # from one piece of an overlong line to the next: its prefix, and half a phrase
_NARROWEST_TERMINAL, _WIDEST_TERMINAL = 60, 400
_MOST_BREAKS = 500
_PADDING = " " * 16  # some terminals fill every line up to their edge
_NO_DIGITS = str.maketrans("", "", "0123456789")

_FENCE = re.compile(r"( *)```+[^`]*$")
_HEADING = re.compile(r"#{1,6} \S")
_BUG_TEMPLATE = re.compile(r"#+ .{0,5}(?:Your current environment|Describe the bug)")


def from_container_file(text: str) -> tuple[str, bool]:
    """Returns a line as a container runtime stored it, and whether the next continues it."""
    if text.startswith('{"log":') and (record := _json_object(text)):
        if isinstance(piece := record["log"], str):
            return piece.rstrip("\r\n"), "stream" in record and not piece.endswith("\n")
    elif found := _CONTAINERD.match(text):
        return text[found.end() :], found[1] == "P"
    return text, False


def log_starts_at(text: str) -> int | None:
    """Returns where a line starts to look like vLLM's output, if it does."""
    start = glued_head(text)
    frame = _STACK_LINE.search(text, 0, len(text) if start is None else start)
    return frame.start() if frame and not is_quoted(text, frame.start()) else start


class Unwrapper:
    """Takes off what Docker, Kubernetes, journald, Slurm and CI put around each line."""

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
        """Returns the text, and the container or task that wrote it."""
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
    """Finds other text that keeps preceding vLLM's, such as the header of a parent's logger."""
    shapes: Counter[str] = Counter()
    for line in lines:
        margin = line[: log_starts_at(line) or 0].strip()
        # Not a progress bar, nor Python's own margins, nor one of torch's.
        if margin.strip(" |+E│") and len(margin) < _LONGEST_MARGIN and "%" not in margin:
            shapes[_shape(margin)] += 1
    common = [shape for shape, count in shapes.most_common(4) if count >= 3]
    return re.compile(rf"\s*+(?:{'|'.join(common)})(?:\s|$)") if common else None


def _shape(margin: str) -> str:
    """Returns a pattern for a margin with any numbers and any log level."""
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
    """Returns the message in a line of `journalctl -o json`, or of a JSON log formatter."""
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


class RawLine(NamedTuple):
    """A line of a file, as its bytes and as text."""

    number: int
    raw: bytes
    text: str


def whole_rows(raws: Iterable[tuple[int, bytes]]) -> Iterator[RawLine]:
    """Joins the lines that a container runtime or our own reading has cut.

    A line beyond the limit comes in overlapping pieces, which all start as it does.
    """
    pieces: list[RawLine] = []
    size, is_cut = 0, False
    for number, raw in raws:
        text, is_partial = raw.decode(errors="replace").rstrip("\r\n"), False
        if not is_cut:
            text, is_partial = from_container_file(text)
        is_cut = not raw.endswith(b"\n")
        if not (pieces or is_cut or is_partial):
            yield RawLine(number, raw, without_markup(text))
            continue
        pieces.append(RawLine(number, raw, text))
        size += len(raw)
        if size >= LONGEST_PIECE or not (is_cut or is_partial):
            first, raw, text = _joined(pieces)
            yield RawLine(first, raw, without_markup(text))
            carried = RawLine(first, b"", f"{text[:_CARRIED]} {text[-_CARRIED:]}")
            pieces, size = [carried] if is_cut or is_partial else [], 0
    if size:
        first, raw, text = _joined(pieces)
        yield RawLine(first, raw, without_markup(text))


def terminal_width(sample: Sequence[str]) -> int | None:
    """Returns the width at which lines were broken: many have it, and next to none is longer."""
    lengths = Counter(len(line) for line in sample if len(line) >= _NARROWEST_TERMINAL)
    if not lengths:
        return None
    width, count = lengths.most_common(1)[0]
    longer = sum(number for length, number in lengths.items() if length > width)
    is_edge = count >= max(3, len(sample) / 20) and longer <= count / 20
    if not is_edge or width > _WIDEST_TERMINAL:
        return None
    # A line that a server repeats has one length too. But it always ends alike, and what
    # follows it starts like any other line.
    broken = [
        line
        for line, rest in pairwise(sample)
        if len(line) == width and not _starts_afresh(rest) and rest[:4] != line[:4]
    ]
    endings = {line[-8:].translate(_NO_DIGITS) for line in broken}
    return width if len(broken) >= count / 2 and len(endings) >= 3 else None


def unbroken_rows(rows: Iterable[RawLine], width: int | None) -> Iterator[RawLine]:
    """Joins the lines that a terminal of that width has broken."""
    if width is None:
        yield from rows
        return
    pieces: list[RawLine] = []
    for row in rows:
        if pieces and (_starts_afresh(row.text) or len(pieces) == _MOST_BREAKS):
            yield _joined(pieces)
            pieces = []
        pieces.append(row)
        if len(row.text) != width or row.text.endswith(_PADDING):
            yield _joined(pieces)
            pieces = []
    if pieces:
        yield _joined(pieces)


def _starts_afresh(text: str) -> bool:
    return not text or log_starts_at(text) == 0 or text.startswith('  File "')


def _joined(pieces: Sequence[RawLine]) -> RawLine:
    numbers, raws, texts = zip(*pieces, strict=True)
    return RawLine(numbers[0], b"".join(raws), "".join(texts))


class MarkdownFilter:
    """Tells a log from the bug report around it: only code blocks and log lines are read."""

    def __init__(self, sample: Sequence[str]) -> None:
        first_log = next((n for n, line in enumerate(sample) if _is_log(line)), None)
        before = sample[:first_log]
        self.is_active = any(_FENCE.match(line) or _BUG_TEMPLATE.match(line) for line in before)
        # Without a log to be seen, the prose may hold all that there is.
        self._drops_prose = first_log is not None or any(map(_FENCE.match, before))
        self._is_fenced = self._is_in_log = False
        self._indent = ""  # of a code block in a list

    def log_text(self, text: str) -> str | None:
        """Returns the line as part of the log, or None for prose."""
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
