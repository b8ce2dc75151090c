"""Comparing the answers to probes under load with those of the idle server.

A bundle's reproduce.py gets a copy of this file, so it runs without the harness.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from harness.core.logprobs import Match, has_nan, loop_in, match, or_rounding, other_text, steps_of

if TYPE_CHECKING:
    from harness.core.recording.format import RequestEvent

_MARGIN = 2  # times the healthy spread
_WIDEST_SPREAD = 2  # times the scenario's tolerance; more is not taken for rounding
_GROSS = 4  # times the tolerance; a smaller difference may belong to one prompt's rounding
_LOOPS_BY_CHANCE = 2  # prompts, since a healthy answer can fall into one after a near-tie


@dataclass(frozen=True)
class WrongProbe:
    """A probe that did not get the idle server's answer."""

    answer: RequestEvent
    how: str
    difference: float
    is_leak: bool = False  # it has another request's content
    is_loop: bool = False


class ProbeComparison:
    """Compares probes with the first answer that their engine gave when it was idle."""

    def __init__(self, requests: Sequence[RequestEvent], tolerance: float) -> None:
        sound = [r for r in requests if steps_of(r) and not (r.fields["error"] or has_nan(r))]
        idle = [answer for answer in sound if answer.fields["stage"] == "idle"]
        self.idle = {_key(answer): answer for answer in idle if answer.fields["round"] == 0}
        self._markers = {a.fields["marker"] for a in idle if "marker" in a.fields}
        self.probes = [a for a in sound if a.fields["stage"] == "probe" and _key(a) in self.idle]
        self._pairs = pairs = [a for a in idle if a.fields["round"] and _key(a) in self.idle]
        # Coarse logits are allowed for token by token, and must not widen it for all.
        suspects = [answer for answer in pairs if self._match(answer, tolerance / _MARGIN).flaw]
        self.spread = self._largest(pairs)
        widest = self._largest(suspects)
        is_rounding = widest <= _WIDEST_SPREAD * tolerance
        self.tolerance = max(tolerance, _MARGIN * widest) if is_rounding else tolerance

    @cached_property
    def matches(self) -> list[Match]:
        return [self._match(probe, self.tolerance) for probe in self.probes]

    @cached_property
    def wrong(self) -> list[WrongProbe]:
        return [*filter(None, map(self._flaw, self.probes, self.matches))]

    @cached_property
    def wrong_pairs(self) -> list[WrongProbe]:
        """The idle answers in pairs that are too far from those alone to be the healthy spread."""
        widest = _WIDEST_SPREAD * self.tolerance
        flaws = (self._flaw(answer, self._match(answer, widest)) for answer in self._pairs)
        return [flaw for flaw in flaws if flaw and (flaw.difference or flaw.is_leak)]

    @cached_property
    def beyond_rounding(self) -> list[WrongProbe]:
        """The wrong probes that no tolerance could excuse."""
        loops = self._repeating([probe for probe in self.wrong if probe.is_loop])
        return [probe for probe in self.wrong if probe.is_leak] or loops

    @cached_property
    def repeated(self) -> list[WrongProbe]:
        """The wrong probes that chance does not explain."""
        return self.beyond_rounding or self._repeating(self.wrong)

    def _repeating(self, wrong: list[WrongProbe]) -> list[WrongProbe]:
        """The same batch rounds the same way again, so a small difference takes two prompts."""
        by_pattern = defaultdict(list)
        for probe in wrong:
            by_pattern[probe.answer.fields["pattern"]].append(probe)
        for group in by_pattern.values():
            prompts = {probe.answer.fields["prompt"] for probe in group}
            apart = {p.answer.fields["prompt"] for p in group if p.difference > self.tolerance}
            if _rounds(group) > 1 and (len(apart) > 1 or len(prompts) > _LOOPS_BY_CHANCE):
                return group
        gross = [probe for probe in wrong if probe.difference > _GROSS * self.tolerance]
        return gross if _rounds(gross) > 1 else []

    def _flaw(self, probe: RequestEvent, found: Match) -> WrongProbe | None:
        idle, gap = self.idle[_key(probe)], found.largest_difference if found.flaw else 0.0
        ours, theirs = (answer.fields.get("text") or "" for answer in (probe, idle))
        foreign = self._markers - {probe.fields.get("marker")}
        then = f"; {found.flaw}" if found.flaw else ""
        if leaked := [marker for marker in foreign if marker in ours and marker not in theirs]:
            how = f"it says {min(leaked)}, which is from another request's prompt{then}"
            return WrongProbe(probe, how, gap, is_leak=True)
        if loop_in(steps_of(probe), ours) and not loop_in(steps_of(idle), theirs):
            how = f"it repeats itself, as in {ours[-40:]!r}{then}"
            return WrongProbe(probe, how, gap, is_loop=True)
        if not (found.flaw or found.has_near_tie) and (text := other_text(probe, idle)):
            return WrongProbe(probe, text, math.inf)
        return WrongProbe(probe, found.flaw, gap) if found.flaw else None

    def _match(self, answer: RequestEvent, tolerance: float) -> Match:
        return match(steps_of(answer), steps_of(self.idle[_key(answer)]), or_rounding(tolerance))

    def _largest(self, answers: list[RequestEvent]) -> float:
        return max((self._match(a, math.inf).largest_difference for a in answers), default=0.0)

    def disagreements(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each engine whose idle answers are not those of engine 0, and how they differ."""
        allowed, flaws = or_rounding(self.tolerance), defaultdict(list)
        for (engine, prompt), answer in sorted(self.idle.items()):
            first = self.idle.get((0, prompt), answer)
            if flaw := match(steps_of(answer), steps_of(first), allowed).flaw:
                flaws[engine].append(f"prompt {prompt + 1}: {flaw}")
        yield from ((engine, found) for engine, found in flaws.items() if len(found) > 1)


def _key(answer: RequestEvent) -> tuple[int, int]:
    return answer.fields["engine"] or 0, answer.fields["prompt"]


def _rounds(probes: list[WrongProbe]) -> int:
    return len({(p.answer.fields["pattern"], p.answer.fields["round"]) for p in probes})
