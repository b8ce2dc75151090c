"""Outputs. OLD's first answers are the reference, and its later ones show their own noise."""

from collections.abc import Sequence
from dataclasses import replace

from harness.text import counted
from harness.upgrade.chance import surely_more
from harness.upgrade.launch import Launch, OutputCheck
from harness.upgrade.row import Judgement, Row
from harness.upgrade.terms import Terms

_FAR_BEYOND = 10  # times what OLD differs from itself


def outputs_row(
    old: Sequence[Launch], new: Sequence[Launch], terms: Terms, why_not: str | None
) -> Row:
    row = Row("outputs", "outputs", "", "", Judgement.NOT_COMPARED, why_not or "")
    reference = next((launch for launch in old if launch.has_outputs), None)
    own, theirs = ([x.outputs for x in side if x.outputs] for side in (old, new))
    if not (reference and theirs):
        return replace(row, is_missing=not why_not)
    noisy, differing = ([x.difference for x in side if x.difference] for side in (own, theirs))
    largest = max(check.figures.largest_difference for check in theirs)
    row = replace(
        row,
        old=f"{len(noisy)} of {len(own) + 1} differ" if noisy else "the reference",
        new=f"{len(differing)} of {len(theirs)} differ" if differing else _agreement(theirs[0]),
        change=f"log-probabilities up to {largest:.3f} apart",
        notes=[f"{n}: outputs differ {x[0]}" for n, x in (("OLD", noisy), ("NEW", differing)) if x],
        numbers={"largest_difference": largest, "differing": len(differing)},
    )
    if not differing:
        if all(check.is_telling for check in theirs):
            return replace(row, judgement=Judgement.SAME)
        note = "OLD is sure of no token, so no answer could differ; lower outputs.tolerance."
        return replace(row, judgement=Judgement.UNCERTAIN, notes=[note])
    if noisy:
        return replace(row, judgement=Judgement.UNCERTAIN)
    noise = max((check.figures.largest_difference for check in own), default=largest)
    is_steady = len(differing) == len(theirs) > 1 and noise * _FAR_BEYOND < largest
    is_sure = surely_more(len(differing), len(theirs), 0, len(own)) >= terms.confidence
    judgement = Judgement.REGRESSION if is_steady or is_sure else Judgement.SUSPECT
    return replace(
        row,
        judgement=judgement,
        when=f"outputs!={reference.folder}",
        is_open=judgement is Judgement.SUSPECT,
    )


def _agreement(check: OutputCheck) -> str:
    figures = check.figures
    return f"{counted(figures.tokens, 'token')}, {counted(figures.near_ties, 'near-tie')}"
