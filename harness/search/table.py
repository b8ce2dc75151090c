"""The candidates and their evidence, as the search goes on."""

import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from harness.search.belief import Belief
from harness.search.evidence import Evidence
from harness.search.other_failures import other_failures
from harness.search.trial import Result, Trial
from harness.targets.names import short
from harness.text import duration, printable, progress, shorten

_LONG_RUN = 5.0  # after shorter ones, a log would be nothing but tables


class Display:
    """A terminal has the table redrawn in place. A log gets it again before each long run."""

    def __init__(self, find_fix: bool) -> None:
        self._find_fix = find_fix
        self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)
        self._is_live = sys.stderr.isatty()

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(
        self, names: list[str], evidence: Evidence, trials: Sequence[Trial], running: int | None
    ) -> None:
        is_due = running is None or (trials and trials[-1].seconds > _LONG_RUN)
        if not (self._is_live or is_due):
            return
        text = printable("\n".join(self._lines(names, evidence, trials, running)))
        if self._is_live:
            shown = "" if running is None else text
            self._live.update(Text(shown, no_wrap=True, overflow="ellipsis"), refresh=True)
        if running is None or not self._is_live:
            progress(f"\n{text}\n")

    def report(self, trial: Trial, runs: int) -> None:
        label = f"Run {runs}" if trial.is_run else "Not counted"
        took = f" in {duration(trial.seconds)}" if trial.has_run else ""
        reason = f": {shorten(' '.join(trial.reason.split()), 400)}" if trial.reason else ""
        progress(f"{label}: {short(trial.candidate)} {trial.result}{took}{reason}")
        for other in trial.others:
            if other.summary not in trial.reason:
                progress(f"  also: {shorten(other.summary, 400)}")

    def _lines(
        self, names: list[str], evidence: Evidence, trials: Sequence[Trial], running: int | None
    ) -> Iterator[str]:
        hits, misses = evidence.hits, evidence.misses
        chances = Belief(hits, misses).culprit if hits.any() else None
        last = {trial.candidate: trial for trial in trials}

        def state(index: int) -> int | str:
            if hits[index] + misses[index] or index in (0, len(names) - 1, running):
                return index
            return "untestable" if evidence.is_closed[index] else "untried"

        rows = []
        for kind, group in groupby(range(len(names)), state):
            first, *rest = indices = list(group)
            trial, chance = last.get(names[first]), ""
            if chances is not None and (mass := chances[first : indices[-1] + 1].sum()) >= 0.0005:
                chance = f"{mass:.1%}"
            note = "running" if first == running else "untestable" if kind == "untestable" else ""
            if trial and not rest and trial.result in (Result.UNTESTABLE, Result.ERROR):
                note = f"{trial.result}: {shorten(' '.join(trial.reason.split()), 90)}"
            elif evidence.strays[first] and not rest:
                note = note or "and one failure that never came again"
            runs = hits[first] + misses[first]
            if runs and (
                others := other_failures(t for t in trials if t.candidate == names[first])
            ):
                also = f"also fails: {shorten(' '.join(others[0].summary.split()), 90)}"
                note = f"{note}; {also}" if note else also
            name = f"… {len(indices)} more" if rest else short(names[first])
            rows.append((name, f"{hits[first]} of {runs}" if runs else "", chance, note))
        heading = ("candidate", "shows it", "last bad" if self._find_fix else "first bad", "")
        width = max(len(row[0]) for row in (heading, *rows))
        for name, shown, chance, note in (heading, *rows[:: -1 if self._find_fix else 1]):
            yield f"  {name:<{width}}  {shown:>9}  {chance:>9}  {note}".rstrip()
