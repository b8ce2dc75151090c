"""Comparing two greedy answers by their log-probabilities, and telling when one is stuck.

A bundle's reproduce.py gets a copy of this file, so it runs without the harness.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict, cast

if TYPE_CHECKING:
    from harness.core.recording.format import RequestEvent

LOOP_TOKENS = 16
_LONGEST_PERIOD = 3  # healthy small models repeat whole phrases
_REPEATED_TEXT = re.compile(r"(.{1,40}?)\1{4}.{0,40}\Z", re.DOTALL)
_COARSE_STEPS = (2.0, 1.0, 0.5, 0.25)  # of bfloat16, for logits from 256 down to 32
_NOISE = 0.002


class Step(TypedDict):
    """One token of an answer, with its log-probability and those of the likeliest tokens."""

    chosen: str
    logprob: float
    top: dict[str, float]


@dataclass
class Match:
    """How an answer compares with the expected one, up to the first token in which they part."""

    tokens: int = 0
    largest_difference: float = 0.0
    has_near_tie: bool = False
    is_telling: bool = False  # somewhere, the second choice would have been refused
    flaw: str | None = None


def steps_of(answer: RequestEvent) -> list[Step]:
    return cast("list[Step]", answer.fields.get("logprobs") or [])


def has_nan(answer: RequestEvent) -> bool:
    return any(None in (step["logprob"], *step["top"].values()) for step in steps_of(answer))


def match(ours: Sequence[Step], theirs: Sequence[Step], allowed: Callable[[Step], float]) -> Match:
    """Compares token by token. `allowed` gives the tolerance at an expected token."""
    found = Match()
    for mine, other in zip(ours, theirs):  # noqa: B905 - Python 3.9 has no `strict`
        gap = _difference(mine, other)
        found.tokens += 1
        found.largest_difference = max(found.largest_difference, gap)
        found.is_telling |= lead(other) > allowed(other)
        if gap > allowed(other):
            found.flaw = f"token {found.tokens} {_describe(mine, other, gap)}"
            break
        if mine["chosen"] != other["chosen"]:  # from here on they continue different texts
            found.has_near_tie = True
            break
    return found


def other_text(ours: RequestEvent, theirs: RequestEvent, is_same_vllm: bool = True) -> str | None:
    """Returns how the texts of two answers with the same tokens differ, if they do."""
    mine, other = ours.fields.get("text"), theirs.fields.get("text")
    if mine is None or other is None or len(steps_of(ours)) != len(steps_of(theirs)):
        return None
    if not is_same_vllm:  # releases differ in spaces, and in what half a character becomes
        mine, other = (re.sub(r"[\s\ufffd]", "", text) for text in (mine, other))
    if mine == other:
        return None
    same = next(n for n in range(len(mine) + 1) if mine[n : n + 1] != other[n : n + 1])
    mine, other = (repr(text[max(0, same - 10) :][:60]) for text in (mine, other))
    return f"the token ids are the same, but the text has {mine}, not {other}"


def or_rounding(tolerance: float) -> Callable[[Step], float]:
    """Gives the tolerance or, where logits are coarse, what rounding two of them can do."""
    return lambda step: max(tolerance, 2 * _rounding_step(step) + _NOISE)


def _rounding_step(step: Step) -> float:
    """Returns the step of the logits' type, of which all gaps between tokens are multiples."""
    gaps = {step["logprob"] - logprob for logprob in step["top"].values()} - {0}
    for size in _COARSE_STEPS if len(gaps) > 1 else ():
        if all(abs(gap - size * round(gap / size)) < _NOISE for gap in gaps):
            return size
    return 0.0


def lead(step: Step) -> float:
    """Returns by how much the chosen token is likelier than the next."""
    others = [logprob for token, logprob in step["top"].items() if token != step["chosen"]]
    return float(step["logprob"] - max(others, default=step["logprob"]))


def loop_in(steps: Sequence[Step], text: str | None) -> frozenset[str]:
    """Returns the tokens that an answer only repeats at its end, if it does.

    A loop without text does not count, since a model that has said all it has repeats its EOS.
    """
    tail = [step["chosen"] for step in steps[-LOOP_TOKENS:]]
    has_period = any(tail[n:] == tail[:-n] for n in range(1, _LONGEST_PERIOD + 1))
    is_visible = text is None or _REPEATED_TEXT.search(text[-400:])
    return frozenset(tail if len(tail) == LOOP_TOKENS and has_period and is_visible else ())


def _difference(ours: Step, theirs: Step) -> float:
    """Returns the gap in log-probability between two steps.

    Where the tokens differ, each side must have found the other's almost as likely.
    """
    return float(
        max(
            abs(ours["logprob"] - theirs["logprob"]),
            ours["logprob"] - _at_most(ours, theirs["chosen"]),
            theirs["logprob"] - _at_most(theirs, ours["chosen"]),
        )
    )


def _at_most(step: Step, token: str) -> float:
    """Returns a bound on a token's log-probability: if unlisted, that of the last one listed."""
    listed = {**step["top"], step["chosen"]: step["logprob"]}
    return float(listed.get(token, min(listed.values())))


def _describe(ours: Step, theirs: Step, difference: float) -> str:
    mine, other = (str(step["chosen"]).replace("token_id:", "") for step in (ours, theirs))
    choice = "is the same" if mine == other else f"has the id {mine}, not {other}"
    return f"{choice}, with log-probabilities {difference:.2f} apart"
