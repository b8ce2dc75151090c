"""Startup time, latency and throughput. A launch is one sample, and ratios are what is compared."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from harness.report.metric import Metric
from harness.upgrade.chance import student_bound
from harness.upgrade.launch import Launch, name_of
from harness.upgrade.row import Judgement, Row
from harness.upgrade.terms import Terms

_SHOWN_TAIL = 0.025
_LEAST_SPREAD = 0.005  # a few launches can agree by chance
_HOPEFUL = 0.6  # and they can overstate the spread
_LEAST_SECONDS = {"startup": 1.0, "throughput": 0.0}  # below which no change matters
_LEAST_LATENCY = 0.0002


def speed_rows(old: Sequence[Launch], new: Sequence[Launch], terms: Terms) -> Iterator[Row]:
    metrics = dict.fromkeys(metric for launch in (*old, *new) for metric in launch.figures)
    for metric in metrics:
        values = [
            [x.figures[metric] for x in side if metric in x.figures][: terms.most_for_figures]
            for side in (old, new)
        ]
        yield _row(metric, values[0], values[1], terms, terms.risk(len(metrics)))
    # What no launch of either side came to measure has no row of its own.
    if any(ends := [all(launch.is_cut_short for launch in side) for side in (old, new)]):
        before, after = ("cut short" if is_cut else "completed" for is_cut in ends)
        yield Row("load", "whole load", before, after, Judgement.NOT_COMPARED, is_missing=True)


@dataclass(frozen=True)
class _Shift:
    """In logarithms, and positive where NEW is worse."""

    size: float
    spread: float  # between the launches of one side
    counts: tuple[int, int]

    def reach(self, tail: float) -> float:
        error = self.spread * math.sqrt(sum(1 / count for count in self.counts))
        return student_bound(tail, sum(self.counts) - 2) * error


def _row(metric: Metric, old: list[float], new: list[float], terms: Terms, risk: float) -> Row:
    before, after = _centre(old), _centre(new)
    texts = [metric.format(centre) if centre else "" for centre in (before, after)]
    cells = (name_of(metric), str(metric), texts[0], texts[1])
    numbers: dict[str, object] = {"old": old, "new": new, "ratio": None, "interval": None}
    if not (before and after):
        return Row(*cells, Judgement.NOT_COMPARED, numbers=numbers, is_missing=True)
    ratio, is_rate = after / before, metric.name == "throughput"
    numbers["ratio"] = round(ratio, 4)
    least = _LEAST_SECONDS.get(metric.name, _LEAST_LATENCY)
    if min(len(old), len(new)) < 2:
        if max(before, after) < least:
            return Row(*cells, Judgement.SAME, f"under {metric.format(least)}", numbers=numbers)
        change = f"{ratio - 1:+.0%} (noise unknown)"
        return Row(*cells, Judgement.UNCERTAIN, change, numbers=numbers, is_open=True)

    shift = _Shift(
        math.log(ratio) * (-1 if is_rate else 1), _spread(old, new), (len(old), len(new))
    )
    margin = math.log1p(max(terms.margin, least / before))
    judgement = _judge(shift, margin, risk)
    low, high = (ratio * math.exp(sign * shift.reach(_SHOWN_TAIL)) for sign in (-1, 1))
    numbers["interval"] = [round(low, 4), round(high, 4)]
    is_open = judgement is Judgement.UNCERTAIN and (
        terms.must_conclude
        or _may_be_shown(shift, margin, risk, terms, is_tail=metric.name.endswith("p99"))
    )
    change = f"{ratio - 1:+z.0%} ({low - 1:+z.0%} to {high - 1:+z.0%})"
    widest = {Judgement.SAME: max(high, 1 / low), Judgement.NO_WORSE: high}.get(judgement, 0)
    if least and widest > 1 + terms.margin:
        change += f", under {metric.format(least)}"
    when = f"{name_of(metric)}{'<' if ratio < 1 else '>'}{math.sqrt(before * after):.4g}"
    return Row(
        *cells,
        judgement,
        change,
        numbers=numbers,
        when=when if judgement in (Judgement.REGRESSION, Judgement.BETTER) else None,
        is_open=is_open,
    )


def _judge(shift: _Shift, margin: float, risk: float) -> Judgement:
    if abs(shift.size) > max(margin, shift.reach(risk)):
        return Judgement.REGRESSION if shift.size > 0 else Judgement.BETTER
    reach = shift.reach(_SHOWN_TAIL)
    if shift.size + reach >= margin:
        return Judgement.UNCERTAIN
    return Judgement.SAME if shift.size - reach > -margin else Judgement.NO_WORSE


def _may_be_shown(shift: _Shift, margin: float, risk: float, terms: Terms, is_tail: bool) -> bool:
    """It may well be worse, and the launches that are left could lift that above the noise."""
    may_hide_much = not is_tail and shift.size + shift.reach(_SHOWN_TAIL) > 2 * margin
    at_best = _Shift(0, shift.spread * _HOPEFUL, (terms.most_for_figures, terms.most_for_figures))
    can_show = max(shift.size, 2 * margin) > at_best.reach(risk)
    return can_show and (shift.size > margin / 2 or may_hide_much)


def _centre(values: list[float]) -> float | None:
    return math.exp(fmean(map(math.log, values))) if values else None


def _spread(*sides: list[float]) -> float:
    squares = sum(math.log(x / (_centre(side) or x)) ** 2 for side in sides for x in side)
    return max(_LEAST_SPREAD, math.sqrt(squares / (sum(map(len, sides)) - len(sides))))
