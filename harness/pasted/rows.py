"""Making whole again the lines that a container runtime, a terminal or our own limit has cut."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from harness.pasted.source import LONGEST_PIECE
from harness.pasted.wrappers import from_container_file, log_starts_at, without_markup

_CARRIED = 300  # from one piece of an overlong line to the next: its prefix, and half a phrase
_NARROWEST_TERMINAL, _WIDEST_TERMINAL = 60, 400
_MOST_BREAKS = 500
_PADDING = " " * 16  # some terminals fill every line up to their edge
_NO_DIGITS = str.maketrans("", "", "0123456789")


class Row(NamedTuple):
    number: int
    raw: bytes
    text: str


def whole_rows(raws: Iterable[tuple[int, bytes]]) -> Iterator[Row]:
    """A line beyond the limit comes in overlapping pieces, which all start as it does."""
    pieces: list[Row] = []
    size, is_cut = 0, False
    for number, raw in raws:
        text, is_partial = raw.decode(errors="replace").rstrip("\r\n"), False
        if not is_cut:
            text, is_partial = from_container_file(text)
        is_cut = not raw.endswith(b"\n")
        if not (pieces or is_cut or is_partial):
            yield Row(number, raw, without_markup(text))
            continue
        pieces.append(Row(number, raw, text))
        size += len(raw)
        if size >= LONGEST_PIECE or not (is_cut or is_partial):
            first, raw, text = _joined(pieces)
            yield Row(first, raw, without_markup(text))
            carried = Row(first, b"", f"{text[:_CARRIED]} {text[-_CARRIED:]}")
            pieces, size = [carried] if is_cut or is_partial else [], 0
    if size:
        first, raw, text = _joined(pieces)
        yield Row(first, raw, without_markup(text))


def terminal_width(sample: Sequence[str]) -> int | None:
    """The width at which lines were broken: many have it, and next to none is longer."""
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


def unbroken_rows(rows: Iterable[Row], width: int | None) -> Iterator[Row]:
    if width is None:
        yield from rows
        return
    pieces: list[Row] = []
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


def _joined(pieces: Sequence[Row]) -> Row:
    numbers, raws, texts = zip(*pieces, strict=True)
    return Row(numbers[0], b"".join(raws), "".join(texts))
