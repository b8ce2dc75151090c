"""Known failures, known findings and ERROR lines that only one side shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.dialect.versions import in_range
from harness.judge.known import known_flaws
from harness.judge.verdict import Check, Failure, Status
from harness.kinds import Kind
from harness.report.failures import summary
from harness.text import counted, percent_sure
from harness.upgrade.chance import surely_more
from harness.upgrade.launch import Launch
from harness.upgrade.row import Judgement, Row
from harness.upgrade.terms import Terms

_GRAVITY = (Judgement.KNOWN, Judgement.SUSPECT, Judgement.REGRESSION)
_ERRORS_SHOWN = 4


def with_known_failures(
    row: Row, old: Sequence[Launch], new: Sequence[Launch], terms: Terms
) -> Row:
    """Both sides fail only as the scenario expects, but one known failure excuses no other."""
    notes = [f"Only OLD shows this: {summary(cause)}" for _, cause in _unshared(old, new)]
    for launch, cause in _unshared(new, old):
        notes.append(f"Only NEW shows this: {summary(cause)}")
        if not (tested := [x for x in old if _could_show(x, cause)]):
            continue
        shown, entries = sum(_shows(x, launch, cause) for x in new), launch.entries_for(cause)
        sure = surely_more(shown, len(new), 0, len(tested))
        hope = surely_more(shown + terms.most - len(new), terms.most, 0, terms.most)
        if sure >= terms.confidence:
            judgement, change = Judgement.REGRESSION, f"confidence {percent_sure(sure):g}%"
            row = replace(row, change=change, numbers={"confidence": round(sure, 6)})
        elif any(entry in x.known_failures for x in old for entry in entries):
            judgement = Judgement.KNOWN  # it is known of OLD too, and may show in only some runs
        else:
            judgement = Judgement.SUSPECT
        row = replace(
            row,
            judgement=max(row.judgement, judgement, key=_GRAVITY.index),
            is_open=row.is_open or hope >= terms.confidence or judgement is Judgement.SUSPECT,
        )
    is_open = row.is_open and row.judgement is not Judgement.REGRESSION
    return replace(row, notes=[*row.notes, *notes], is_open=is_open)


def _unshared(own: Sequence[Launch], others: Sequence[Launch]) -> list[tuple[Launch, Failure]]:
    causes = {cause.signature: (x, cause) for x in own for cause in x.verdict.causes}
    return [pair for pair in causes.values() if not any(_shows(x, *pair) for x in others)]


def _shows(launch: Launch, origin: Launch, cause: Failure) -> bool:
    """Versions word one failure differently, so the entry that names it counts as well. But one
    entry can name two failures, so each stands for only one, and must do the same harm."""
    if any(own.signature == cause.signature for own in launch.verdict.causes):
        return True
    entries = origin.entries_for(cause)
    paired = {other.signature for other in origin.verdict.causes}
    unpaired = (own for own in launch.verdict.causes if own.signature not in paired)
    is_named = any(entry in entries for own in unpaired for entry in launch.entries_for(own))
    return is_named and launch.is_cut_short == origin.is_cut_short


def _could_show(launch: Launch, cause: Failure) -> bool:
    """A launch that crashed earlier says nothing about what would have come later."""
    if cause.phase == "startup":
        return launch.verdict.checks[Check.STARTUP] is Status.PASSED
    if cause.phase == "shutdown" and launch.verdict.checks[Check.SHUTDOWN] is Status.NOT_RUN:
        return False
    return not launch.is_cut_short


def with_known_findings(row: Row, old: Sequence[Launch], new: Sequence[Launch]) -> Row:
    """They fail nothing without --strict, so they cost no launches here."""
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


def with_logged_errors(row: Row, old: Sequence[Launch], new: Sequence[Launch]) -> Row:
    """ERROR lines that no rule knows. Like known findings, they fail only under --strict."""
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
    """Their signatures."""
    return _of_new_alone(row, "logged_errors")


def _of_new_alone(row: Row, field: str) -> list[str]:
    counts = row.numbers.get(field, {}) if row.numbers.get("old", {}).get("runs") else {}
    return [name for name, count in counts.items() if not count["old"]]


def _logged_errors(launch: Launch) -> dict[str, Failure]:
    notes = launch.verdict.notes if launch.verdict.has_run else []
    return {note.signature: note for note in notes if note.kind is Kind.LOGGED_ERROR}


def _sentences(
    name: str, reason: str, old: Sequence[Launch], new: Sequence[Launch]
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


def _count(side: Sequence[Launch], name: str) -> int:
    return sum(any(f.name == name for f in x.verdict.known_findings) for x in side)


def _runs(side: Sequence[Launch]) -> int:
    return sum(launch.verdict.has_run for launch in side)
