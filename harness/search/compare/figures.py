"""Comparing what vLLM chose for itself, its outputs and its speed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from harness.analysis.reports.metric import Metric
from harness.core.compat.choices import BACK_ENDS, plain
from harness.core.text import counted
from harness.core.topology import PREFILL
from harness.search.compare.launch import ComparedLaunch, OutputCheck, name_of
from harness.search.compare.options import ComparisonOptions
from harness.search.compare.row import Judgement, Row, student_bound, surely_more

KV_CACHE, FLAGS = "kv_cache", "flags"
_UNCHANGED = 0.01  # the free memory of a GPU varies a little
_FAR_BEYOND = 10  # times what OLD differs from itself
_SHOWN_TAIL = 0.025
_LEAST_SPREAD = 0.005  # a few launches can agree by chance
_HOPEFUL = 0.6  # and they can overstate the spread
_LEAST_SECONDS = {"startup": 1.0, "throughput": 0.0}  # below which no change matters
_LEAST_LATENCY = 0.0002


def capacity_row(
    old: Sequence[ComparedLaunch], new: Sequence[ComparedLaunch], options: ComparisonOptions
) -> Row:
    """Returns the row that compares the sizes of the KV cache."""
    before, after = ([n for x in side if (n := x.choices.kv_tokens)] for side in (old, new))
    cells = (KV_CACHE, "KV cache", _tokens(before), _tokens(after))
    numbers = {"old": before, "new": after}
    if not (before and after):
        return Row(*cells, Judgement.NOT_COMPARED, numbers=numbers)
    lowest, highest = min(after) / max(before), max(after) / min(before)
    judgement, when = Judgement.UNCERTAIN, None
    if highest < 1 - _UNCHANGED:
        judgement = Judgement.REGRESSION if highest < 1 - options.margin else Judgement.CHANGED
        when = f"{KV_CACHE}<{(max(after) + min(before)) // 2}"
    elif lowest > 1 + _UNCHANGED:
        judgement, when = Judgement.BETTER, f"{KV_CACHE}>{(min(after) + max(before)) // 2}"
    elif lowest >= 1 - options.margin:
        judgement = Judgement.SAME if highest <= 1 + options.margin else Judgement.NO_WORSE
    change = " to ".join(dict.fromkeys(f"{ratio - 1:+.0%}" for ratio in (lowest, highest)))
    return Row(*cells, judgement, change, numbers=numbers, when=when)


def choice_rows(old: Sequence[ComparedLaunch], new: Sequence[ComparedLaunch]) -> Iterator[Row]:
    """Yields a row for each back end, and for each other setting of vLLM that differs."""
    names = dict.fromkeys(name for x in (*old, *new) for name in x.choices.settings)
    back_ends = {*BACK_ENDS, *(f"{PREFILL}.{name}" for name in BACK_ENDS)}
    for name in sorted(names, key=lambda name: name not in back_ends):
        before, after = (_values(side, name) for side in (old, new))
        cells = (name, name, " or ".join(before.values()), " or ".join(after.values()))
        if before and after and not before.keys() & after.keys():
            if len(before) == len(after) == 1:  # else it is a name that each launch makes up
                yield Row(*cells, Judgement.CHANGED, when=f"{name}={cells[3]}")
            elif name in back_ends:
                yield Row(*cells, Judgement.CHANGED)
        elif name in back_ends and not (before and after):
            yield Row(*cells, Judgement.NOT_COMPARED)
        elif name in back_ends:
            is_same = before.keys() == after.keys()
            yield Row(*cells, Judgement.SAME if is_same else Judgement.UNCERTAIN)


def flag_rows(old: Sequence[str], new: Sequence[str]) -> Iterator[Row]:
    """Yields a row for each flag or variable that the harness translated for either side."""
    for note in dict.fromkeys((*new, *old)):
        subject = note.split()[0]
        before, after = ("translated" if note in side else "as written" for side in (old, new))
        judgement = Judgement.SAME if before == after else Judgement.CHANGED
        when = f"{FLAGS}={subject}" if note not in old else None
        yield Row(FLAGS, subject, before, after, judgement, note, when=when)


def _values(side: Sequence[ComparedLaunch], name: str) -> dict[str, str]:
    return {plain(value): value for x in side if (value := x.choices.settings.get(name))}


def _tokens(counts: list[int]) -> str:
    ends = dict.fromkeys(f"{count:,}" for count in sorted(counts)[:: max(1, len(counts) - 1)])
    return f"{' to '.join(ends)} tokens" if counts else ""


def outputs_row(
    old: Sequence[ComparedLaunch],
    new: Sequence[ComparedLaunch],
    options: ComparisonOptions,
    why_not: str | None,
) -> Row:
    """Compares outputs. OLD's first answers are the reference, and its later ones the noise."""
    row = Row("outputs", "outputs", "", "", Judgement.NOT_COMPARED, why_not or "")
    reference = next((launch for launch in old if launch.has_outputs), None)
    own, theirs = ([x.outputs for x in side if x.outputs] for side in (old, new))
    if not (reference and theirs):
        return replace(row, is_missing=not why_not)
    noisy, differing = ([x.difference for x in side if x.difference] for side in (own, theirs))
    largest = max(check.figures.largest_difference for check in theirs)
    is_pooled = bool(theirs[0].figures.inputs)
    apart = f"up to {largest:.2g}" if is_pooled else f"log-probabilities up to {largest:.3f}"
    row = replace(
        row,
        old=f"{len(noisy)} of {len(own) + 1} differ" if noisy else "the reference",
        new=f"{len(differing)} of {len(theirs)} differ" if differing else _agreement(theirs[0]),
        change=f"{apart} apart",
        notes=[f"{n}: outputs differ {x[0]}" for n, x in (("OLD", noisy), ("NEW", differing)) if x],
        numbers={"largest_difference": largest, "differing": len(differing)},
    )
    if not differing:
        if all(check.is_telling for check in theirs):
            return replace(row, judgement=Judgement.SAME)
        cause = "OLD's answers are all alike" if is_pooled else "OLD is sure of no token"
        note = f"{cause}, so no answer could differ; lower outputs.tolerance."
        return replace(row, judgement=Judgement.UNCERTAIN, notes=[note])
    if noisy:
        return replace(row, judgement=Judgement.UNCERTAIN)
    noise = max((check.figures.largest_difference for check in own), default=largest)
    is_steady = len(differing) == len(theirs) > 1 and noise * _FAR_BEYOND < largest
    is_sure = surely_more(len(differing), len(theirs), 0, len(own)) >= options.confidence
    judgement = Judgement.REGRESSION if is_steady or is_sure else Judgement.SUSPECT
    return replace(
        row,
        judgement=judgement,
        when=f"outputs!={reference.folder}",
        is_open=judgement is Judgement.SUSPECT,
    )


def _agreement(check: OutputCheck) -> str:
    if (figures := check.figures).inputs:
        return counted(figures.inputs, "input")
    return f"{counted(figures.tokens, 'token')}, {counted(figures.near_ties, 'near-tie')}"


def speed_rows(
    old: Sequence[ComparedLaunch], new: Sequence[ComparedLaunch], options: ComparisonOptions
) -> Iterator[Row]:
    """Yields rows for startup time, latency and throughput. Each launch is one sample."""
    metrics = dict.fromkeys(metric for launch in (*old, *new) for metric in launch.figures)
    for metric in metrics:
        values = [
            [x.figures[metric] for x in side if metric in x.figures][
                : options.max_launches_for_figures
            ]
            for side in (old, new)
        ]
        yield _row(metric, values[0], values[1], options, options.risk(len(metrics)))
    # What no launch of either side came to measure has no row of its own.
    if any(ends := [all(launch.is_cut_short for launch in side) for side in (old, new)]):
        before, after = ("cut short" if is_cut else "completed" for is_cut in ends)
        yield Row("load", "whole load", before, after, Judgement.NOT_COMPARED, is_missing=True)


@dataclass(frozen=True)
class _Shift:
    """The logarithm of the ratio between the sides, positive where NEW is worse."""

    size: float
    spread: float  # between the launches of one side
    counts: tuple[int, int]

    def reach(self, tail: float) -> float:
        """Returns the half-width of the confidence interval that leaves `tail` on each side."""
        error = self.spread * math.sqrt(sum(1 / count for count in self.counts))
        return student_bound(tail, sum(self.counts) - 2) * error


def _row(
    metric: Metric, old: list[float], new: list[float], options: ComparisonOptions, risk: float
) -> Row:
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
    margin = math.log1p(max(options.margin, least / before))
    judgement = _judge(shift, margin, risk)
    low, high = (ratio * math.exp(sign * shift.reach(_SHOWN_TAIL)) for sign in (-1, 1))
    numbers["interval"] = [round(low, 4), round(high, 4)]
    is_open = judgement is Judgement.UNCERTAIN and (
        options.must_conclude
        or _may_be_shown(shift, margin, risk, options, is_tail=metric.name.endswith("p99"))
    )
    change = f"{ratio - 1:+z.0%} ({low - 1:+z.0%} to {high - 1:+z.0%})"
    widest = {Judgement.SAME: max(high, 1 / low), Judgement.NO_WORSE: high}.get(judgement, 0)
    if least and widest > 1 + options.margin:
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


def _may_be_shown(
    shift: _Shift, margin: float, risk: float, options: ComparisonOptions, is_tail: bool
) -> bool:
    """Returns whether NEW may be worse, and the launches that are left could show it."""
    may_hide_much = not is_tail and shift.size + shift.reach(_SHOWN_TAIL) > 2 * margin
    at_best = _Shift(
        0,
        shift.spread * _HOPEFUL,
        (options.max_launches_for_figures, options.max_launches_for_figures),
    )
    can_show = max(shift.size, 2 * margin) > at_best.reach(risk)
    return can_show and (shift.size > margin / 2 or may_hide_much)


def _centre(values: list[float]) -> float | None:
    """Returns the geometric mean."""
    return math.exp(fmean(map(math.log, values))) if values else None


def _spread(*sides: list[float]) -> float:
    """Returns the pooled standard deviation of the logarithms."""
    squares = sum(math.log(x / (_centre(side) or x)) ** 2 for side in sides for x in side)
    return max(_LEAST_SPREAD, math.sqrt(squares / (sum(map(len, sides)) - len(sides))))
