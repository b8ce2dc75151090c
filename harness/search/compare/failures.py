"""How the launches of the two sides ended, and what only one side shows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.analysis.checks.known import known_flaws
from harness.analysis.reports.attempt import Attempt, wilson_interval
from harness.analysis.reports.failures import listed, summary
from harness.analysis.reports.terminal import headline
from harness.core.compat.versions import in_range
from harness.core.kinds import Kind
from harness.core.recording.format import no_manifest
from harness.core.text import counted, percent_sure
from harness.core.verdict import STAGES, Check, Failure, Outcome, Status
from harness.search.compare.launch import ComparedLaunch
from harness.search.compare.options import ComparisonOptions
from harness.search.compare.row import Judgement, Row, rate_ruled_out, surely_more

_GRAVITY = (Judgement.KNOWN, Judgement.SUSPECT, Judgement.REGRESSION)
_ERRORS_SHOWN = 4
# Beside a real failure, a verdict has these only as notes.
_UNPROVEN = re.compile(" is (unproven|not checked): ")


@dataclass(frozen=True)
class _Side:
    """The launches of one side."""

    launches: Sequence[ComparedLaunch]

    @property
    def runs(self) -> int:
        return sum(launch.verdict.has_run for launch in self.launches)

    @property
    def failed(self) -> list[ComparedLaunch]:
        return [launch for launch in self.launches if launch.has_failed]

    def by(self, stage: Check) -> int:
        """Returns how many launches failed in that stage or before it."""
        return sum(launch.failed_by(stage) for launch in self.launches)

    def has(self, outcome: Outcome) -> bool:
        return any(launch.verdict.outcome is outcome for launch in self.launches)

    def __str__(self) -> str:
        counts = Counter(launch.verdict.outcome for launch in self.launches)
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())

    def reasons(self, name: str) -> Iterator[str]:
        """Yields a note for each distinct way in which a launch did not pass."""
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
        yield from (f"{name}: {note}" for note in dict.fromkeys(notes) if _UNPROVEN.search(note))


def verdict_row(
    old: Sequence[ComparedLaunch], new: Sequence[ComparedLaunch], options: ComparisonOptions
) -> Row:
    """Returns the row that compares how the launches of the two sides ended."""
    before, after = _Side(old), _Side(new)
    row = Row("verdict", "verdict", str(before), str(after), Judgement.NOT_COMPARED)
    if before.runs and after.has(Outcome.SKIPPED):
        row = replace(row, judgement=Judgement.REGRESSION, when="skipped")
    elif before.has(Outcome.SKIPPED) and any(not x.verdict.expected for x in after.failed):
        row = replace(row, judgement=Judgement.SUSPECT)
    elif before.runs and after.runs:
        decide = _of_a_patch if options.is_patch and before.failed else _of_an_upgrade
        row = decide(row, before, after, options)
    if row.judgement is Judgement.KNOWN:
        row = with_known_failures(row, old, new, options)
    if options.is_patch and row.judgement is Judgement.SAME:
        rate = rate_ruled_out(before.runs, options.confidence)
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


def _of_an_upgrade(row: Row, old: _Side, new: _Side, options: ComparisonOptions) -> Row:
    """Judges stage by stage, so that OLD's bad shutdown does not excuse NEW's crash under load."""
    if not new.failed:
        return replace(row, judgement=Judgement.CHANGED if old.failed else Judgement.SAME)
    is_known = all(launch.verdict.expected for launch in new.failed) and all(
        x.verdict.expected or x.verdict.unexpected_pass for x in old.launches
    )
    worse = [stage for stage in STAGES if new.by(stage) * old.runs > old.by(stage) * new.runs]
    sure = max((surely_more(new.by(s), new.runs, old.by(s), old.runs) for s in worse), default=0)
    is_new = any(not old.by(stage) for stage in worse)
    if sure >= options.confidence:
        row = replace(row, judgement=Judgement.REGRESSION)
    elif is_new and not is_known:
        note = "Too few launches failed to show that OLD never does."
        row = replace(row, judgement=Judgement.SUSPECT, notes=[note], is_open=True)
    else:
        most = options.max_launches
        hopes = (surely_more(new.by(s) + most - new.runs, most, old.by(s), most) for s in worse)
        judgement = Judgement.KNOWN if is_known else Judgement.FAILS_ON_BOTH
        return replace(
            row, judgement=judgement, is_open=max(hopes, default=0) >= options.confidence
        )
    # What a later round of the load brought out, the scenario's own load might never show.
    is_late = all(x.verdict.load and not x.failed_by(Check.STARTUP) for x in new.failed)
    return replace(_with_confidence(row, sure), when="fails" if is_late else "")


def _of_a_patch(row: Row, base: _Side, patched: _Side, options: ComparisonOptions) -> Row:
    """Judges whether the patch fixes the failure of its base."""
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
        f"{rate_ruled_out(patched.runs, options.confidence):.0%} or more."
    ]
    is_fixed = sure >= options.confidence
    judgement = Judgement.FIXED if is_fixed else Judgement.UNPROVEN
    row = replace(row, judgement=judgement, notes=notes, is_open=not is_fixed)
    return _with_confidence(row, sure)


def _with_confidence(row: Row, sure: float) -> Row:
    shown = percent_sure(sure)
    return replace(row, change=f"confidence {shown:g}%", numbers={"confidence": round(sure, 6)})


def _launches(side: _Side) -> str:
    return counted(side.runs, "run")


def with_known_failures(
    row: Row,
    old: Sequence[ComparedLaunch],
    new: Sequence[ComparedLaunch],
    options: ComparisonOptions,
) -> Row:
    """Judges sides that both fail only as expected. One known failure excuses no other."""
    notes = [f"Only OLD shows this: {summary(cause)}" for _, cause in _unshared(old, new)]
    for launch, cause in _unshared(new, old):
        notes.append(f"Only NEW shows this: {summary(cause)}")
        if not (tested := [x for x in old if _could_show(x, cause)]):
            continue
        shown, entries = sum(_shows(x, launch, cause) for x in new), launch.entries_for(cause)
        sure = surely_more(shown, len(new), 0, len(tested))
        hope = surely_more(
            shown + options.max_launches - len(new), options.max_launches, 0, options.max_launches
        )
        if sure >= options.confidence:
            judgement, change = Judgement.REGRESSION, f"confidence {percent_sure(sure):g}%"
            row = replace(row, change=change, numbers={"confidence": round(sure, 6)})
        elif any(entry in x.known_failures for x in old for entry in entries):
            judgement = Judgement.KNOWN  # it is known of OLD too, and may show in only some runs
        else:
            judgement = Judgement.SUSPECT
        row = replace(
            row,
            judgement=max(row.judgement, judgement, key=_GRAVITY.index),
            is_open=row.is_open or hope >= options.confidence or judgement is Judgement.SUSPECT,
        )
    is_open = row.is_open and row.judgement is not Judgement.REGRESSION
    return replace(row, notes=[*row.notes, *notes], is_open=is_open)


def _unshared(
    own: Sequence[ComparedLaunch], others: Sequence[ComparedLaunch]
) -> list[tuple[ComparedLaunch, Failure]]:
    """Returns the failures of `own` that none of `others` shows, each with its launch."""
    causes = {cause.signature: (x, cause) for x in own for cause in x.verdict.causes}
    return [pair for pair in causes.values() if not any(_shows(x, *pair) for x in others)]


def _shows(launch: ComparedLaunch, origin: ComparedLaunch, cause: Failure) -> bool:
    """Returns whether `launch` has the failure that `origin` had.

    Versions word one failure differently, so the entry that names it counts as well. But one entry
    can name two failures, so each stands for only one, and must do the same harm.
    """
    if any(own.signature == cause.signature for own in launch.verdict.causes):
        return True
    entries = origin.entries_for(cause)
    paired = {other.signature for other in origin.verdict.causes}
    unpaired = (own for own in launch.verdict.causes if own.signature not in paired)
    is_named = any(entry in entries for own in unpaired for entry in launch.entries_for(own))
    return is_named and launch.is_cut_short == origin.is_cut_short


def _could_show(launch: ComparedLaunch, cause: Failure) -> bool:
    """Returns whether a launch got as far as the phase of this failure."""
    if cause.phase == "startup":
        return launch.verdict.checks[Check.STARTUP] is Status.PASSED
    if cause.phase == "shutdown" and launch.verdict.checks[Check.SHUTDOWN] is Status.NOT_RUN:
        return False
    return not launch.is_cut_short


def with_known_findings(
    row: Row, old: Sequence[ComparedLaunch], new: Sequence[ComparedLaunch]
) -> Row:
    """Adds the known findings. They fail only under --strict, so they cost no launches."""
    reasons = {f.name: f.reason for x in (*old, *new) for f in x.verdict.known_findings}
    counts = {name: {"old": _count(old, name), "new": _count(new, name)} for name in reasons}
    notes = [
        " ".join(_sentences(name, reason, old, new))
        for name, reason in reasons.items()
        if _runs(old) and _runs(new)
    ]
    differs = any(0 in count.values() for count in counts.values())
    return replace(
        row,
        judgement=Judgement.CHANGED
        if differs and row.judgement is Judgement.SAME
        else row.judgement,
        notes=[*row.notes, *notes],
        numbers=row.numbers | {"known_findings": counts},
    )


def with_logged_errors(
    row: Row, old: Sequence[ComparedLaunch], new: Sequence[ComparedLaunch]
) -> Row:
    """Adds the ERROR lines that no rule knows, which also fail only under --strict."""
    errors = {key: note for x in (*old, *new) for key, note in _logged_errors(x).items()}
    counts = {
        key: {
            "old": sum(key in _logged_errors(x) for x in old),
            "new": sum(key in _logged_errors(x) for x in new),
        }
        for key in errors
    }
    row = replace(row, numbers=row.numbers | {"logged_errors": counts})
    unshared = sorted(
        (key for key in errors if 0 in counts[key].values()), key=lambda key: counts[key]["old"]
    )
    if not (unshared and _runs(old) and _runs(new)):
        return row
    notes = []
    for key in unshared[:_ERRORS_SHOWN]:
        name, side = ("old", old) if counts[key]["old"] else ("new", new)
        share = f"{counts[key][name]} of {counted(_runs(side), 'run')}"
        notes.append(f"Only {name.upper()} logs this ERROR, in {share}: {summary(errors[key])}")
    if more := unshared[_ERRORS_SHOWN:]:
        notes.append(f"Only one side logs {counted(len(more), 'more ERROR line')}.")
    judgement = Judgement.CHANGED if row.judgement is Judgement.SAME else row.judgement
    return replace(row, judgement=judgement, notes=[*row.notes, *notes])


def findings_of_new_alone(row: Row) -> list[str]:
    return _of_new_alone(row, "known_findings")


def errors_of_new_alone(row: Row) -> list[str]:
    """Returns the signatures of the ERROR lines that only NEW logs."""
    return _of_new_alone(row, "logged_errors")


def _of_new_alone(row: Row, field: str) -> list[str]:
    counts = row.numbers.get(field, {}) if row.numbers.get("old", {}).get("runs") else {}
    return [name for name, count in counts.items() if not count["old"]]


def _logged_errors(launch: ComparedLaunch) -> dict[str, Failure]:
    notes = launch.verdict.notes if launch.verdict.has_run else []
    return {note.signature: note for note in notes if note.kind is Kind.LOGGED_ERROR}


def _sentences(
    name: str, reason: str, old: Sequence[ComparedLaunch], new: Sequence[ComparedLaunch]
) -> Iterator[str]:
    shares = (f"{_count(side, name)} of {counted(_runs(side), 'run')}" for side in (old, new))
    yield "Known finding {}: OLD in {}, NEW in {}.".format(name, *shares)
    yield reason
    ranges = [flaw.versions for flaw in known_flaws() if flaw.name == name]
    for label, side in (("OLD", old), ("NEW", new)):
        versions = {x.verdict.vllm_version for x in side}
        has_cause = any(v and in_range(v, scope) for v in versions for scope in ranges)
        if has_cause and not _count(side, name):
            yield f"{label}'s version can have it too, so the difference may be chance."
    if not _count(old, name):
        yield "It fails a launch only under --strict."


def _count(side: Sequence[ComparedLaunch], name: str) -> int:
    return sum(any(f.name == name for f in x.verdict.known_findings) for x in side)


def _runs(side: Sequence[ComparedLaunch]) -> int:
    return _Side(side).runs
