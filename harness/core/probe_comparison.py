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

from harness.core.logprobs import Match, has_nan, loop_in, match, or_rounding, steps_of

if TYPE_CHECKING:
    from harness.core.recording.format import RequestEvent

_MARGIN = 2  # times the healthy spread
_WIDEST_SPREAD = 2  # times the scenario's tolerance; more is not taken for rounding
_GROSS = 4  # times the tolerance; a smaller difference may belong to one prompt's rounding
_LEAK = "a request under load got another request's content"
_LOOP = "outputs under load repeat themselves, as the idle server's do not"
DIFFERENCE = "outputs under load differ from the idle server's"


@dataclass(frozen=True)
class WrongProbe:
    """A probe that did not get the idle server's answer."""

    answer: RequestEvent
    what: str
    how: str
    difference: float


class ProbeComparison:
    """Compares probes with the first answer that their engine gave when it was idle."""

    def __init__(self, requests: Sequence[RequestEvent], tolerance: float) -> None:
        sound = [r for r in requests if steps_of(r) and not (r.fields["error"] or has_nan(r))]
        idle = [answer for answer in sound if answer.fields["stage"] == "idle"]
        self.idle = {_key(answer): answer for answer in idle if answer.fields["round"] == 0}
        self._markers = {a.fields["marker"] for a in idle if "marker" in a.fields}
        self.probes = [a for a in sound if a.fields["stage"] == "probe" and _key(a) in self.idle]
        pairs = [a for a in idle if a.fields["round"] and _key(a) in self.idle]
        # Coarse logits are allowed for token by token, and must not widen it for all.
        beyond = (self._match(answer, tolerance / _MARGIN) for answer in pairs)
        suspects = [answer for answer, found in zip(pairs, beyond, strict=True) if found.flaw]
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
    def repeated(self) -> list[list[WrongProbe]]:
        """The wrong probes that chance does not explain, by what is wrong and by pattern."""
        groups = defaultdict(list)
        for probe in self.wrong:
            groups[probe.what, probe.answer.fields["pattern"]].append(probe)
        return [group for group in groups.values() if self._repeats(group)]

    def _repeats(self, group: list[WrongProbe]) -> bool:
        """The same batch rounds the same way again, so it takes another prompt too."""
        rounds, prompts = ({p.answer.fields[key] for p in group} for key in ("round", "prompt"))
        is_gross = all(probe.difference > _GROSS * self.tolerance for probe in group)
        return group[0].what == _LEAK or (len(rounds) > 1 and (len(prompts) > 1 or is_gross))

    def _flaw(self, probe: RequestEvent, found: Match) -> WrongProbe | None:
        idle, gap = self.idle[_key(probe)], found.largest_difference
        ours, theirs = (answer.fields.get("text") or "" for answer in (probe, idle))
        foreign = self._markers - {probe.fields.get("marker")}
        if leaked := [marker for marker in foreign if marker in ours and marker not in theirs]:
            return WrongProbe(probe, _LEAK, f"it says {min(leaked)}, from another's prompt", gap)
        if loop_in(steps_of(probe), ours) and not loop_in(steps_of(idle), theirs):
            how = f"it ends with {ours[-40:]!r}" + (f", and {found.flaw}" if found.flaw else "")
            return WrongProbe(probe, _LOOP, how, gap)
        return WrongProbe(probe, DIFFERENCE, found.flaw, gap) if found.flaw else None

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
