"""How the launches of the two sides ended, and what follows from that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.judge.verdict import STAGES, Check, Outcome
from harness.record.format import no_manifest
from harness.report.attempt import Attempt
from harness.report.failures import listed, summary
from harness.report.rates import wilson_interval
from harness.report.terminal import headline
from harness.text import counted, percent_sure
from harness.upgrade.chance import rate_ruled_out, surely_more
from harness.upgrade.known import with_known_failures, with_known_findings, with_logged_errors
from harness.upgrade.launch import Launch
from harness.upgrade.row import Judgement, Row
from harness.upgrade.terms import Terms

_UNPROVEN = " is unproven: "  # beside a real failure, a verdict has it only as a note


@dataclass(frozen=True)
class _Side:
    launches: Sequence[Launch]

    @property
    def runs(self) -> int:
        return sum(launch.verdict.has_run for launch in self.launches)

    @property
    def failed(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.has_failed]

    def by(self, stage: Check) -> int:
        return sum(launch.failed_by(stage) for launch in self.launches)

    def has(self, outcome: Outcome) -> bool:
        return any(launch.verdict.outcome is outcome for launch in self.launches)

    def __str__(self) -> str:
        counts = Counter(launch.verdict.outcome for launch in self.launches)
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())

    def reasons(self, name: str) -> Iterator[str]:
        """One for each way in which it did not pass."""
        ways = {
            frozenset(launch.signatures): launch.verdict
            for launch in reversed(self.launches)
            if launch.verdict.outcome is not Outcome.PASSED
        }
        for verdict in ways.values():
            label = f"{name} (known)" if verdict.expected else name
            yield f"{label}: {headline(Attempt('', no_manifest(), verdict))}"
            yield from listed(f"{label}, also", [summary(x) for x in verdict.other_failures])
        notes = (note for launch in self.launches for note in launch.verdict.evidence_notes)
        yield from (f"{name}: {note}" for note in dict.fromkeys(notes) if _UNPROVEN in note)


def verdict_row(old: Sequence[Launch], new: Sequence[Launch], terms: Terms) -> Row:
    before, after = _Side(old), _Side(new)
    row = Row("verdict", "verdict", str(before), str(after), Judgement.NOT_COMPARED)
    if before.runs and after.has(Outcome.SKIPPED):
        row = replace(row, judgement=Judgement.REGRESSION, when="skipped")
    elif before.has(Outcome.SKIPPED) and any(not x.verdict.expected for x in after.failed):
        row = replace(row, judgement=Judgement.SUSPECT)
    elif before.runs and after.runs:
        decide = _of_a_patch if terms.is_patch and before.failed else _of_an_upgrade
        row = decide(row, before, after, terms)
    if row.judgement is Judgement.KNOWN:
        row = with_known_failures(row, old, new, terms)
    if terms.is_patch and row.judgement is Judgement.SAME:
        rate = rate_ruled_out(before.runs, terms.confidence)
        note = f"The base passed {_launches(before)}, which rules out a rate of {rate:.0%} or more."
        row = replace(row, judgement=Judgement.NOT_REPRODUCED, notes=[note])
    is_red = row.judgement in (Judgement.REGRESSION, Judgement.SUSPECT)
    if not is_red and (before.has(Outcome.ERROR) or after.has(Outcome.ERROR)):
        row = replace(row, judgement=Judgement.ERROR)
    counts = {
        name: {"runs": side.runs, "failures": len(side.failed)}
        for name, side in (("old", before), ("new", after))
    }
    notes = [*before.reasons("OLD"), *after.reasons("NEW"), *row.notes]
    row = replace(row, notes=notes, numbers={"confidence": None} | counts | row.numbers)
    return with_logged_errors(with_known_findings(row, old, new), old, new)


def _of_an_upgrade(row: Row, old: _Side, new: _Side, terms: Terms) -> Row:
    """By stage, so that a flaw in OLD's shutdown does not excuse NEW's crash under load."""
    if not new.failed:
        return replace(row, judgement=Judgement.CHANGED if old.failed else Judgement.SAME)
    is_known = all(launch.verdict.expected for launch in new.failed) and all(
        x.verdict.expected or x.verdict.unexpected_pass for x in old.launches
    )
    worse = [stage for stage in STAGES if new.by(stage) * old.runs > old.by(stage) * new.runs]
    sure = max((surely_more(new.by(s), new.runs, old.by(s), old.runs) for s in worse), default=0)
    is_new = any(not old.by(stage) for stage in worse)
    if sure >= terms.confidence:
        row = replace(row, judgement=Judgement.REGRESSION)
    elif is_new and not is_known:
        note = "Too few launches failed to show that OLD never does."
        row = replace(row, judgement=Judgement.SUSPECT, notes=[note], is_open=True)
    else:
        most = terms.most
        hopes = (surely_more(new.by(s) + most - new.runs, most, old.by(s), most) for s in worse)
        judgement = Judgement.KNOWN if is_known else Judgement.FAILS_ON_BOTH
        return replace(row, judgement=judgement, is_open=max(hopes, default=0) >= terms.confidence)
    # What a later round of the load brought out, the scenario's own load might never show.
    is_late = all(x.verdict.load and not x.failed_by(Check.STARTUP) for x in new.failed)
    return replace(_with_confidence(row, sure), when="fails" if is_late else "")


def _of_a_patch(row: Row, base: _Side, patched: _Side, terms: Terms) -> Row:
    if patched.failed:
        known = {signature for launch in base.failed for signature in launch.signatures}
        is_same = any(launch.signatures & known for launch in patched.failed)
        return replace(
            row, judgement=Judgement.NOT_FIXED if is_same else Judgement.FAILS_DIFFERENTLY
        )
    failures = len(base.failed)
    sure = surely_more(failures, base.runs, 0, patched.runs)
    low, high = wilson_interval(failures, base.runs)
    notes = [
        f"The base failed {failures} of {_launches(base)} (95% interval {low:.0%} to {high:.0%}). "
        f"The patch passed {_launches(patched)}, which rules out a rate of "
        f"{rate_ruled_out(patched.runs, terms.confidence):.0%} or more."
    ]
    is_fixed = sure >= terms.confidence
    judgement = Judgement.FIXED if is_fixed else Judgement.UNPROVEN
    row = replace(row, judgement=judgement, notes=notes, is_open=not is_fixed)
    return _with_confidence(row, sure)


def _with_confidence(row: Row, sure: float) -> Row:
    shown = percent_sure(sure)
    return replace(row, change=f"confidence {shown:g}%", numbers={"confidence": round(sure, 6)})


def _launches(side: _Side) -> str:
    return counted(side.runs, "run")
