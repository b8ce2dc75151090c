"""Comparing lm-eval's score, and the figures of the user's own client."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from harness.analysis.checks.accuracy import Scored
from harness.core.scores import drop_between
from harness.core.verdict import ACCURACY
from harness.search.compare.launch import ComparedLaunch
from harness.search.compare.options import ComparisonOptions
from harness.search.compare.row import Judgement, Row


def score_rows(
    old: Sequence[ComparedLaunch],
    new: Sequence[ComparedLaunch],
    options: ComparisonOptions,
    max_drop: float,
) -> Iterator[Row]:
    names = dict.fromkeys(name for launch in (*old, *new) for name in launch.scores)
    for name in names:
        before, after = ([x.scores[name] for x in side if name in x.scores] for side in (old, new))
        yield _row(name, before, after, max_drop, options.risk(len(names)))


def _row(name: str, old: list[Scored], new: list[Scored], max_drop: float, risk: float) -> Row:
    before, after = ([scored.score.value for scored in side] for side in (old, new))
    cells = [f"{fmean(values):.4g}" if values else "" for values in (before, after)]
    numbers = {"old": before, "new": after}
    row = Row(name, name, cells[0], cells[1], Judgement.NOT_COMPARED, numbers=numbers)
    if not (old and new):
        return replace(row, is_missing=True)
    change = fmean(after) - fmean(before)
    when = f"{name}{'<' if change < 0 else '>'}{fmean(before) + change / 2:.6g}"
    row = replace(row, change=f"{change:+z.3g}")
    if name != ACCURACY:  # only its bounds, which the verdicts have, say which way is worse
        if min(after) <= max(before) and min(before) <= max(after):
            return replace(row, judgement=Judgement.SAME)
        return replace(row, judgement=Judgement.CHANGED, when=when)
    if len({(scored.prompts, len(scored.samples)) for scored in (*old, *new)}) > 1:
        return replace(row, notes=["The launches were scored on other samples."], is_missing=True)

    theirs, ours = _by_sample(old), _by_sample(new)
    drop = drop_between(ours, theirs, max_drop, risk)
    row = replace(row, change=f"{row.change} ({drop.worse} samples worse, {drop.better} better)")
    if drop.fails:
        return replace(row, judgement=Judgement.REGRESSION, when=when)
    if drop_between(theirs, ours, max_drop, risk).fails:
        return replace(row, judgement=Judgement.BETTER, when=when)
    seen = f"A drop of {drop.visible:.3g}" if drop.visible else "No drop"
    judgement = Judgement.NO_WORSE if drop.worse or drop.better else Judgement.SAME
    return replace(
        row,
        judgement=judgement if drop.is_telling else Judgement.UNCERTAIN,
        notes=[f"{seen} in accuracy would have shown on these {len(ours)} samples."],
    )


def _by_sample(side: list[Scored]) -> list[float]:
    """Returns each sample's mean over the launches, which are no further samples of the task."""
    return [*map(fmean, zip(*(scored.samples for scored in side), strict=True))]
