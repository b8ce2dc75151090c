"""Users' and logs' text in Markdown, where it must stay text."""

import re
from collections.abc import Iterable, Iterator

from harness.core.text import printable


def code(text: str) -> str:
    text = " ".join(printable(text).split())
    ticks, padding = _longer_than_any_in(text, 1), " " if "`" in text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}" if text else ""


def block(lines: Iterable[str], language: str = "text") -> str:
    text = printable("\n".join(lines))
    fence = _longer_than_any_in(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def table(heading: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Returns a table of cells that are Markdown already."""

    def lines() -> Iterator[Iterable[str]]:
        yield (titles := list(heading))
        yield ["---"] * len(titles)
        # A bar ends a cell even within a code span, and a backslash before it can undo the escape.
        yield from ([re.sub(r"(\\*)\|", r"\1\1\\|", cell) for cell in row] for row in rows)

    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines())


def folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{content}\n\n</details>"


def _longer_than_any_in(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
