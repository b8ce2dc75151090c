"""One case on both sides. The table and the next launch are pure functions of those so far."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from harness.search.compare.failures import errors_of_new_alone, findings_of_new_alone, verdict_row
from harness.search.compare.figures import (
    capacity_row,
    choice_rows,
    flag_rows,
    outputs_row,
    speed_rows,
)
from harness.search.compare.launch import ComparedLaunch
from harness.search.compare.options import ComparisonOptions
from harness.search.compare.row import Judgement, Row
from harness.search.compare.scores import score_rows


class Side(StrEnum):
    """One of the two vLLMs of a comparison."""

    OLD = "old"
    NEW = "new"


@dataclass
class Pair:
    """The launches of one case on both sides."""

    options: ComparisonOptions
    without_outputs: str | None = None
    old: list[ComparedLaunch] = field(default_factory=list)
    new: list[ComparedLaunch] = field(default_factory=list)
    translated: dict[Side, list[str]] = field(default_factory=dict)
    max_drop: float = 0.0

    def of(self, side: Side) -> list[ComparedLaunch]:
        return self.old if side is Side.OLD else self.new

    def rows(self) -> list[Row]:
        """Returns the case's rows of the table. The first is that of the verdicts."""
        old, new, options = self.old, self.new, self.options
        verdict = verdict_row(old, new, options)
        flags = flag_rows(*(self.translated.get(side, []) for side in Side))
        if not all(any(launch.verdict.has_run for launch in side) for side in (old, new)):
            return [verdict, *(flags if len(self.translated) == len(Side) else ())]
        outputs = outputs_row(old, new, options, self.without_outputs)
        measured = [*speed_rows(old, new, options), capacity_row(old, new, options)]
        scores = score_rows(old, new, options, self.max_drop)
        return [verdict, outputs, *scores, *measured, *choice_rows(old, new), *flags]

    def outcome(self) -> Judgement:
        """Returns the most severe judgement among the rows."""
        rows = self.rows()
        found, verdict = {row.judgement for row in rows}, rows[0].judgement
        for judgement in (Judgement.REGRESSION, Judgement.SUSPECT):
            if judgement in found:
                return judgement
        if verdict not in (Judgement.SAME, Judgement.CHANGED):
            return verdict
        if Judgement.UNCERTAIN in found:
            return Judgement.UNCERTAIN
        only_new = findings_of_new_alone(rows[0]) or errors_of_new_alone(rows[0])
        return Judgement.CHANGED if only_new else Judgement.NO_WORSE

    def next_side(self) -> Side | None:
        """Returns the side to launch next, or None when the case is done."""
        old, new, options = self.old, self.new, self.options
        if any(launch.verdict.outcome == "error" for launch in (*old, *new)):
            return None
        if not (old and new):
            return Side.NEW if old else Side.OLD
        if not all(launch.verdict.has_run for launch in (*old, *new)):
            return None
        count = min(len(old), len(new))
        if count < options.min_launches:
            return self._turn()
        if options.is_patch and any(launch.has_failed for launch in old):
            verdict = verdict_row(old, new, options)
            if verdict.is_open and count < options.max_launches:
                return Side.NEW if len(new) < len(old) else Side.OLD
            if verdict.judgement is not Judgement.FIXED:
                return None
        # Only whole pairs are looked at, so a pair that is begun is finished.
        rows = replace(self, old=old[:count], new=new[:count]).rows()
        if count > 1 and any(row.judgement is Judgement.REGRESSION for row in rows):
            return None
        if self._wants_a_pair(rows, count):
            return self._turn()
        is_reproducing = rows[0].judgement is Judgement.NOT_REPRODUCED and not any(
            launch.has_failed for launch in old
        )
        return Side.OLD if is_reproducing and len(old) < options.max_launches_to_reproduce else None

    def _wants_a_pair(self, rows: list[Row], count: int) -> bool:
        verdict, *others = rows
        if verdict.is_open and verdict.judgement is not Judgement.UNPROVEN:
            return count < self.options.max_launches
        is_open = any(row.is_open for row in others)
        if count == 1 and not (self.old[0].has_failed and self.new[0].has_failed):
            is_open = True
        elif count == 1 and verdict.judgement is not Judgement.KNOWN:
            # It is red already, and startup time alone is not worth another pair.
            is_open &= not (self.old[0].is_cut_short or self.new[0].is_cut_short)
        return is_open and count < self.options.max_launches_for_figures

    def _turn(self) -> Side:
        """Alternates the sides, and sometimes starts with NEW, so that drift looks like noise."""
        if len(self.old) != len(self.new):
            return Side.OLD if len(self.old) < len(self.new) else Side.NEW
        return Side.NEW if len(self.old) // 2 % 2 else Side.OLD
