"""A comparison's answer as data, and as a table, Markdown and JUnit XML."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TextIO

from junitparser import Error, Failure, Skipped
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.analysis.reports import markdown
from harness.analysis.reports.junit import as_xml, bare_case
from harness.core.text import counted, printable, shorten
from harness.run.spec import RunSpec
from harness.scenario.cases import Case
from harness.scenario.inheritance import bundled_folder
from harness.scenario.project import Project
from harness.scenario.settings import Settings
from harness.search.compare.comparison import ComparedCase, Comparison
from harness.search.compare.failures import errors_of_new_alone, findings_of_new_alone
from harness.search.compare.figures import FLAGS
from harness.search.compare.pair import Side
from harness.search.compare.row import Judgement, Row
from harness.targets.names import COMMUNITY, is_commit, release_of

COMPARISON_FORMAT = 1
RED = (
    *(Judgement.REGRESSION, Judgement.SUSPECT),
    *(Judgement.NOT_FIXED, Judgement.FAILS_DIFFERENTLY, Judgement.UNPROVEN),
)
WITHOUT_ANSWER = (Judgement.ERROR, Judgement.FAILS_ON_BOTH)
_UNCERTAIN = (Judgement.UNCERTAIN, Judgement.SUSPECT, Judgement.UNPROVEN)
_NOT_COMPARED = (Judgement.NOT_COMPARED, *WITHOUT_ANSWER)
_HEADING = ("", "OLD", "NEW", "change (95% interval)", "")
_WIDTH_IN_A_FILE, _LONGEST_CELL = 140, 120
_STYLES = {
    **dict.fromkeys((*RED, *WITHOUT_ANSWER), "bold red"),
    **dict.fromkeys((Judgement.UNCERTAIN, Judgement.CHANGED), "yellow"),
    **dict.fromkeys((Judgement.BETTER, Judgement.FIXED), "green"),
}


@dataclass(frozen=True)
class CaseSummary:
    """The outcome and the rows of one case."""

    case: str
    outcome: Judgement
    rows: list[tuple[Row, str | None]]  # each with the command that bisects it
    stand_ins: list[str]
    seconds: float

    @property
    def coverage(self) -> dict[str, list[Row]]:
        """The rows, grouped by whether they came to an answer."""
        rows = [row for row, _ in self.rows]
        return {
            "established": [r for r in rows if r.judgement not in (*_UNCERTAIN, *_NOT_COMPARED)],
            "uncertain": [row for row in rows if row.judgement in _UNCERTAIN],
            "not_compared": [row for row in rows if row.judgement in _NOT_COMPARED],
        }

    @property
    def is_conclusive(self) -> bool:
        """Whether all that the case can show was established. Dummy weights show no outputs."""
        return self.outcome not in (*_UNCERTAIN, *_NOT_COMPARED) and not any(
            row.is_missing or row.judgement in _UNCERTAIN for row, _ in self.rows
        )


@dataclass(frozen=True)
class Summary:
    """A comparison's answer. The table, the JSON and the XML are all made from it."""

    names: dict[Side, str]
    is_patch: bool
    margin: float
    cases: list[CaseSummary]
    must_conclude: bool = False

    @property
    def is_conclusive(self) -> bool:
        return bool(self.cases) and all(case.is_conclusive for case in self.cases)

    @property
    def exit_code(self) -> int:
        outcomes = {case.outcome for case in self.cases}
        if outcomes & {*RED}:
            return 1
        if outcomes & {*WITHOUT_ANSWER} or outcomes <= {Judgement.NOT_COMPARED}:
            return 3
        if self.is_patch and Judgement.FIXED not in outcomes:
            return 1
        return 3 if self.must_conclude and not self.is_conclusive else 0

    @property
    def headline(self) -> str:
        counts = Counter(case.outcome for case in self.cases)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        if Judgement.REGRESSION in counts or Judgement.SUSPECT in counts:
            answer = "Regression" if Judgement.REGRESSION in counts else "Suspected regression"
        elif code := replace(self, must_conclude=False).exit_code:
            answer = "No answer" if code == 3 else "No fix shown"
        elif self.is_conclusive:
            answer = "Fixed" if self.is_patch else "No regression found"
        else:
            start = "Fixed, but" if self.is_patch else "Inconclusive:"
            answer = f"{start} a regression is not ruled out"
        return f"{answer}. {counted(len(self.cases), 'case')}" + (f": {tally}" if tally else "")

    @property
    def warnings(self) -> list[str]:
        rows = [row for case in self.cases for row, _ in case.rows]
        flags = dict.fromkeys(r.label for r in rows if r.name == FLAGS and r.new == "translated")
        open_rows = sum(row.judgement is Judgement.UNCERTAIN for row in rows)
        verdicts = [row for row in rows if row.name == "verdict"]
        findings = dict.fromkeys(name for row in verdicts for name in findings_of_new_alone(row))
        open_cases = [case.case for case in self.cases if not case.is_conclusive]
        warnings = []
        if flags:
            warnings.append(f"NEW does not take these as written: {', '.join(flags)}")
        if findings:
            warnings.append(f"Only NEW shows these known findings: {', '.join(findings)}")
        if errors := {key for row in verdicts for key in errors_of_new_alone(row)}:
            lines = counted(len(errors), "ERROR line")
            warnings.append(f"Only NEW logs {lines} that no rule knows; --strict fails on such")
        if open_rows:
            advice = "--repeat N makes more launches"
            warnings.append(f"Too uncertain to call: {counted(open_rows, 'row')}; {advice}")
        if open_cases:
            warnings.append(f"Not all was established for {shorten(', '.join(open_cases), 400)}")
        return warnings

    def as_json(self) -> dict[str, Any]:
        return {
            "format": COMPARISON_FORMAT,
            **{str(side): name for side, name in self.names.items()},
            "question": "patch" if self.is_patch else "upgrade",
            "margin": self.margin,
            "exit_code": self.exit_code,
            "headline": self.headline,
            "conclusive": self.is_conclusive,
            "cases": [
                {
                    "case": case.case,
                    "outcome": case.outcome,
                    "conclusive": case.is_conclusive,
                    **{key: [row.name for row in rows] for key, rows in case.coverage.items()},
                    "stand_ins": case.stand_ins,
                    "rows": [_row_json(row, command) for row, command in case.rows],
                }
                for case in self.cases
            ],
        }


def summarise(comparison: Comparison, project: Project) -> Summary:
    sides, names = comparison.sides, {}
    for side, settings in zip(Side, (sides.old, sides.new), strict=True):
        found = next((one.targets[side] for one in comparison.cases if side in one.targets), None)
        names[side] = found.spec if found else settings.vllm or "the default vLLM"
    ends = names[Side.OLD], names[Side.NEW]
    names[Side.NEW] += f" with {sides.new.patch.name}" if sides.new.patch else ""
    cases = [_case(one, comparison, ends, project) for one in comparison.cases]
    options = comparison.options
    return Summary(names, sides.is_patch, options.margin, cases, options.must_conclude)


def _case(
    one: ComparedCase, comparison: Comparison, ends: tuple[str, str], project: Project
) -> CaseSummary:
    rows, outcome = one.pair.rows(), one.pair.outcome()
    if not one.is_done and outcome is not Judgement.REGRESSION:
        outcome, notes = Judgement.ERROR, [*rows[0].notes, "The run ended before this case did."]
        rows[0] = replace(rows[0], judgement=outcome, notes=notes)
    commands = [bisect_command(one.case, row, ends, comparison.sides.new, project) for row in rows]
    attempts = [attempt for attempt in comparison.results.attempts if attempt.case == one.case.id]
    return CaseSummary(
        one.case.id,
        outcome,
        list(zip(rows, commands, strict=True)),
        list(dict.fromkeys(note for attempt in attempts for note in attempt.verdict.stand_ins)),
        sum(attempt.seconds for attempt in attempts),
    )


def _row_json(row: Row, command: str | None) -> dict[str, Any]:
    names = ("name", "label", "old", "new", "change", "judgement", "notes", "numbers")
    return {name: getattr(row, name) for name in names} | {"bisect": command}


def bisect_command(
    case: Case, row: Row, ends: tuple[str, str], settings: Settings, project: Project
) -> str | None:
    """Returns the command that bisects a row's difference, if there is one."""
    old, new = ends
    if row.when is None or old == new or settings.patch or new.startswith("pr:"):
        return None
    words = ["bisect", *_case_arguments(case, project), *_ends(old, new)]
    words += ["--when", row.when] if row.when else []
    command = RunSpec.from_settings(settings).without("vllm").command(*words)
    if "--versions" in words:
        return f"{command}  # list the builds between the two as well"
    return f"{command}  # --repo is your clone of vLLM" if "--repo" in words else command


def _case_arguments(case: Case, project: Project) -> list[str]:
    is_bundled = case.file.resolve().is_relative_to(bundled_folder().resolve())
    return [case.id] if is_bundled or project.owns(case.file) else [str(case.file), "-k", case.id]


def _ends(old: str, new: str) -> list[str]:
    first, last = release_of(old), release_of(new)
    if first and last and old.startswith(COMMUNITY) == new.startswith(COMMUNITY):
        ends = ["--good", old, "--bad", new]
        return [*ends, "--find-fix"] if last < first else ends
    if all(release_of(end) or is_commit(end) or end == "nightly" for end in (old, new)) and not any(
        end.startswith(COMMUNITY) for end in (old, new)
    ):
        return ["--good", old, "--bad", new, "--repo", "vllm"]
    return ["--versions", f"{old},{new}"]


def show(summary: Summary, stream: TextIO) -> None:
    """Prints the table and its notes for a terminal."""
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
    """Yields a case's notes, and bisect commands for its red rows and for one other row."""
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
