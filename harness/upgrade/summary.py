"""A comparison's answer as data. The table, the JSON and the XML are all made from it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from harness.project import Project
from harness.text import counted, shorten
from harness.upgrade.choices import FLAGS
from harness.upgrade.comparison import Compared, Comparison
from harness.upgrade.handoff import bisect_command
from harness.upgrade.known import errors_of_new_alone, findings_of_new_alone
from harness.upgrade.pair import Side
from harness.upgrade.row import Judgement, Row

COMPARISON_FORMAT = 1
RED = (
    *(Judgement.REGRESSION, Judgement.SUSPECT),
    *(Judgement.NOT_FIXED, Judgement.FAILS_DIFFERENTLY, Judgement.UNPROVEN),
)
WITHOUT_ANSWER = (Judgement.ERROR, Judgement.FAILS_ON_BOTH)
_UNCERTAIN = (Judgement.UNCERTAIN, Judgement.SUSPECT, Judgement.UNPROVEN)
_NOT_COMPARED = (Judgement.NOT_COMPARED, *WITHOUT_ANSWER)


@dataclass(frozen=True)
class CaseSummary:
    case: str
    outcome: Judgement
    rows: list[tuple[Row, str | None]]  # each with the command that bisects it
    stand_ins: list[str]
    seconds: float

    @property
    def coverage(self) -> dict[str, list[Row]]:
        """Its rows, by whether they came to an answer."""
        rows = [row for row, _ in self.rows]
        return {
            "established": [r for r in rows if r.judgement not in (*_UNCERTAIN, *_NOT_COMPARED)],
            "uncertain": [row for row in rows if row.judgement in _UNCERTAIN],
            "not_compared": [row for row in rows if row.judgement in _NOT_COMPARED],
        }

    @property
    def is_conclusive(self) -> bool:
        """What the case can never give, such as the outputs of dummy weights, is not missed."""
        return self.outcome not in (*_UNCERTAIN, *_NOT_COMPARED) and not any(
            row.is_missing or row.judgement in _UNCERTAIN for row, _ in self.rows
        )


@dataclass(frozen=True)
class Summary:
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
    terms = comparison.terms
    return Summary(names, sides.is_patch, terms.margin, cases, terms.must_conclude)


def _case(
    one: Compared, comparison: Comparison, ends: tuple[str, str], project: Project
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
