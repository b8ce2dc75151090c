"""A comparison for people: in a terminal, as Markdown and as JUnit XML."""

import shlex
from collections.abc import Iterator
from typing import TextIO

from junitparser import Error, Failure, Skipped
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.report import markdown
from harness.report.junit import as_xml, bare_case
from harness.text import printable, shorten
from harness.upgrade.pair import Side
from harness.upgrade.row import Judgement, Row
from harness.upgrade.summary import RED, WITHOUT_ANSWER, CaseSummary, Summary

_HEADING = ("", "OLD", "NEW", "change (95% interval)", "")
_WIDTH_IN_A_FILE, _LONGEST_CELL = 140, 120
_STYLES = {
    **dict.fromkeys((*RED, *WITHOUT_ANSWER), "bold red"),
    **dict.fromkeys((Judgement.UNCERTAIN, Judgement.CHANGED), "yellow"),
    **dict.fromkeys((Judgement.BETTER, Judgement.FIXED), "green"),
}


def show(summary: Summary, stream: TextIO) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in _HEADING:
        table.add_column(title, overflow="fold")
    for case in summary.cases:
        table.add_row(Text(printable(case.case), "bold"))
        for row, _ in case.rows:
            label, *cells = map(Text, _cells(row))
            judgement = Text(row.judgement, _STYLES.get(row.judgement, ""))
            table.add_row(Text("  ") + label, *cells, judgement)
    console = Console(file=stream, width=None if stream.isatty() else _WIDTH_IN_A_FILE)
    with console.capture() as drawn:
        console.print(table)
    lines = ["", *map(printable, _sides(summary)), "", *drawn.get().splitlines()]
    for case in summary.cases:
        lines += ["", printable(f"{case.case}: {case.outcome}")]
        lines += [printable(f"  {line}") for line in _details(case)]
    lines += ["", *map(printable, (*summary.warnings, summary.headline))]
    print("\n".join(line.rstrip() for line in lines), file=stream, flush=True)


def as_markdown(summary: Summary) -> str:
    rows = []
    for case in summary.cases:
        rows.append([f"**{markdown.code(case.case)}**", "", "", "", f"**{case.outcome}**"])
        rows += [[*map(markdown.code, _cells(row)), row.judgement] for row, _ in case.rows]
    parts = [f"### {summary.headline}", markdown.block([*_sides(summary), *summary.warnings])]
    parts.append(markdown.table(_HEADING, rows))
    for case in summary.cases:
        if details := list(_details(case)):
            parts += [f"#### {markdown.code(case.case)}", markdown.block(details)]
    return "\n\n".join(parts) + "\n"


def as_junit(summary: Summary) -> str:
    tests = []
    for case in summary.cases:
        values = {"outcome": case.outcome, **{str(k): v for k, v in summary.names.items()}}
        test = bare_case(case.case, 1, case.seconds, values)
        rows = (" | ".join([*_cells(row), row.judgement]) for row, _ in case.rows)
        text = printable("\n".join([*rows, *_details(case)]))
        result: Failure | Error | Skipped | None = None
        if case.outcome in RED:
            result = Failure(str(case.outcome))
        elif case.outcome in WITHOUT_ANSWER:
            result = Error(str(case.outcome))
        elif not case.is_conclusive:
            message = f"{case.outcome}; " + "; ".join(_coverage(case))
            result = (Error if summary.must_conclude else Skipped)(printable(message))
        elif case.outcome in (Judgement.NOT_REPRODUCED, Judgement.KNOWN):
            result = Skipped(str(case.outcome))
        if result is None:
            test.system_out = text
        else:
            result.text, test.result = text, [result]
        tests.append(test)
    return as_xml(tests)


def _sides(summary: Summary) -> list[str]:
    return [f"{side.upper()}: {summary.names[side]}" for side in Side]


def _cells(row: Row) -> list[str]:
    cells = (row.label, row.old or "-", row.new or "-", row.change)
    return [shorten(printable(cell), _LONGEST_CELL) for cell in cells]


def _coverage(case: CaseSummary) -> Iterator[str]:
    for key, rows in case.coverage.items():
        if rows or key == "established":
            labels = ", ".join(row.label for row in rows) or "nothing"
            yield f"{key.replace('_', ' ')}: {shorten(labels, 400)}"


def _details(case: CaseSummary) -> Iterator[str]:
    """Of the mere changes, one command is shown. It stands for the others."""
    yield from _coverage(case)
    yield from (note for row, _ in case.rows for note in row.notes)
    yield from (f"stand-in: {note}" for note in case.stand_ins)
    commands = [(row, command) for row, command in case.rows if command]
    grave = [(row, command) for row, command in commands if row.judgement in RED]
    others = [pair for pair in commands if pair not in grave]
    for row, command in (*grave, *others[:1]):
        yield f"bisect {row.label}: {command}"
    if others[1:]:
        yield "bisect the others: " + ", ".join(
            f"--when {shlex.quote(row.when or '')}" for row, _ in others[1:]
        )
