"""What tonight means for one case, in the light of its earlier nights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import takewhile

from harness.history.flakiness import WINDOW, FailureRate, failure_rate, is_flaky, recent
from harness.history.observation import Observation
from harness.history.series import Point
from harness.judge.verdict import Failure, Outcome
from harness.kinds import Kind
from harness.report.failures import brief, summary
from harness.text import counted


class State(StrEnum):
    NEW_FAILURE = "new-failure"
    STILL_FAILING = "still-failing"
    FLAKY = "flaky"
    NOT_RUN = "not-run"
    FIXED = "fixed"
    KNOWN_FAILURE = "known-failure"
    PASSED = "passed"

    @property
    def words(self) -> str:
        return self.replace("-", " ")


@dataclass(eq=False)
class Change:
    case: str
    state: State
    point: Point | None = None  # tonight's, unless it has no attempt
    earlier: Sequence[Point] = ()  # the runs that vouch for it, oldest first
    is_red: bool = False
    failure: Failure | None = None  # tonight's, or else the one that has gone
    shown_by: Observation | None = None  # tonight
    streak: Sequence[Point] = ()  # the nights in a row with that failure
    last_good: Point | None = None
    rate: FailureRate | None = None
    reason: str | None = None  # for not running, or of the known failure
    notes: list[str] = field(default_factory=list)

    @property
    def since(self) -> Point | None:
        return self.streak[0] if self.streak else None


def change_of(point: Point, earlier: Sequence[Point]) -> Change:
    """Of a case that ran."""
    change = Change(point.case, State.PASSED, point, earlier)
    (_judge_failure if point.failures else _judge_pass)(change, point, earlier)
    if errors := [seen for seen in point.attempts if seen.verdict.outcome is Outcome.ERROR]:
        ended = f"{counted(len(errors), 'attempt')} ended in an error"
        change.notes.append(f"{ended}: {errors[-1].headline}")
    notes = (note for seen in point.attempts for note in seen.verdict.notes)
    logged = {note.signature: note for note in notes if note.kind is Kind.LOGGED_ERROR}
    change.notes += [f"It logged an ERROR: {brief(note)}" for note in [*logged.values()][:3]]
    return change


def _judge_failure(change: Change, point: Point, earlier: Sequence[Point]) -> None:
    previous, points = earlier[-1] if earlier else None, [*earlier, point]
    seen, failure = change.shown_by, change.failure = _most_telling(point, previous)
    change.is_red = not seen.verdict.expected
    change.streak = _streak(points, failure)
    before = points[: -len(change.streak)]
    change.last_good = next((p for p in reversed(before) if not p.failures), None)
    if not change.is_red:
        change.state, change.reason = State.KNOWN_FAILURE, seen.verdict.reason
    elif is_flaky(points, failure):
        change.state = State.FLAKY
    else:
        change.state = State.STILL_FAILING if len(change.streak) > 1 else State.NEW_FAILURE
    if point.passes or change.state is State.FLAKY:
        change.rate = failure_rate(points, failure)
    if change.state is State.FLAKY and earlier and not any(p.showing(failure) for p in earlier):
        change.notes.append("This failure is new tonight")
    if change.state is State.NEW_FAILURE:
        if previous and previous.failures:
            was = summary(previous.failures[0].causes[0])
            change.notes.append(f"On {previous.night.day} it failed in another way: {was}")
        if again := next((p for p in reversed(before) if p.showing(failure)), None):
            change.notes.append(f"It had this failure before, last on {again.night.day}")
    others = {s.causes[0].signature: s for s in point.failures if not s.cause_like(failure)}
    change.notes += [f"Another attempt failed differently: {s.headline}" for s in others.values()]
    if change.state is State.STILL_FAILING and previous:
        added = [cause for cause in seen.causes if not previous.showing(cause)]
        change.notes += [f"New beside it: {summary(cause)}" for cause in added[:3]]


def _most_telling(point: Point, previous: Point | None) -> tuple[Observation, Failure]:
    """A failure that is not acknowledged outranks one that is, and a new one an old one."""
    attempts = [seen for seen in point.failures if not seen.verdict.expected] or point.failures
    was_known = previous is not None and all(s.verdict.expected for s in previous.failures)
    for seen in attempts:
        # A known failure may come first, and hide a new one behind it.
        for cause in seen.causes if was_known and not seen.verdict.expected else seen.causes[:1]:
            if not (previous and previous.showing(cause)):
                return seen, cause
    return attempts[0], attempts[0].causes[0]


def _judge_pass(change: Change, point: Point, earlier: Sequence[Point]) -> None:
    points = [*earlier, point]
    if point.last.verdict.unexpected_pass:
        change.notes.append("It passed despite its known_failure, which may be stale")
    failed = [seen for other in points[-WINDOW:] for seen in other.failures]
    latest = {seen.causes[0].signature: seen.causes[0] for seen in reversed(failed)}
    for failure in latest.values():
        if is_flaky(points, failure):
            change.state, change.failure = State.FLAKY, failure
            change.rate = failure_rate(points, failure)
            change.streak = [p for p in recent(points, failure) if p.showing(failure)]
            return
    if earlier and (previous := earlier[-1]).failures:
        change.state, change.failure = State.FIXED, previous.failures[-1].causes[0]
        change.streak = _streak(earlier, change.failure)
        if point.build and point.build.is_fixed and point.build.is_same_as(previous.build):
            change.notes.append("vLLM is the same as when it failed, so the failure may return")


def _streak(points: Sequence[Point], failure: Failure) -> list[Point]:
    return list(takewhile(lambda point: point.showing(failure), reversed(points)))[::-1]
