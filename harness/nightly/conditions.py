"""What is wrong tonight, and how that differs from what people were last told."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from harness.analysis.reports.failures import summary
from harness.core.verdict import Outcome
from harness.nightly.changes import CaseChange, State
from harness.nightly.formats.summary import QuotedText, Sentence, detail, listing, onset, shift
from harness.nightly.night_report import NightReport

_MOST_CASES = 5
_FAILING, _FLAKY, _KNOWN = "failing", "flaky", "known"
_SLOWER, _RED, _INCOMPLETE = "slower", "red", "incomplete"
# What tells one night's problem from the same problem on the next.
_PARTICULARS = re.compile(r"\S*\d\S*(?: selected)?(?: cases?)? ?|: there is no run")


class Condition(BaseModel, frozen=True):
    """One thing that is wrong with a case, or with the night if it has no case."""

    case: str = ""
    hardware: str = ""  # none if the case did not run
    kind: str
    names: tuple[str, ...] = ("",)  # such as a failure's signatures; it is the same if one is

    @property
    def place(self) -> tuple[str, str]:
        return self.case, self.hardware

    def continues(self, earlier: "Condition") -> bool:
        # A known failure that comes and goes is no news.
        is_alike = self.kind == earlier.kind or {self.kind, earlier.kind} == {_FLAKY, _KNOWN}
        return is_alike and self.place == earlier.place and bool({*self.names} & {*earlier.names})


class _Item(NamedTuple):
    """What a message says of one case."""

    label: str
    case: str
    detail: Sentence


def differences_from(
    told: Sequence[Condition], report: NightReport
) -> tuple[list[Condition], list[Sentence]]:
    """Returns the conditions after tonight, and a sentence for each change.

    A case that did not run keeps its failure, so that an error in between repeats no message.
    """
    found = list(_conditions(report, told))
    now = [condition for condition, _ in found]
    items = [
        item
        for condition, item in found
        if condition.kind != _KNOWN and not any(map(condition.continues, told))
    ]
    ended = [old for old in told if not any(new.continues(old) for new in now)]
    items += _recoveries(ended, report)

    judged = {("", "")} | {(c.case, "") for c in report.changes if c.point}
    judged |= {(c.case, _hardware(c)) for c in report.changes if c.point}
    flaky = {condition.place for condition in now if condition.kind == _FLAKY}
    # A flaky case may take turns between two failures.
    kept = [c for c in ended if c.place not in judged or (c.kind == _FLAKY and c.place in flaky)]
    return [*now, *kept], list(_sentences(items))


def _hardware(change: CaseChange) -> str:
    point = change.point
    if not (point and point.runs):
        return ""
    return (point.setting and point.setting.hardware) or "unknown"


def _conditions(
    report: NightReport, told: Sequence[Condition]
) -> Iterator[tuple[Condition, _Item]]:
    for problem in report.problems:
        condition = Condition(kind=_INCOMPLETE, names=(_PARTICULARS.sub("", problem),))
        yield condition, _Item("Incomplete", "", [QuotedText(problem)])
    for change in report.changes:
        if change.state is State.NOT_RUN:
            yield from _absence(change)
        elif change.failure and change.state is not State.FIXED:
            yield _failure(change, report, told)
        elif change.is_red:  # it passed, but broke a limit of the report's
            words = change.state.words
            red = Condition(case=change.case, hardware=_hardware(change), kind=_RED, names=(words,))
            yield red, _Item(words.capitalize(), change.case, detail(change))
        for trend in report.trends.get(change, ()):
            if trend.is_unusual and trend.is_worse:
                case, metric, value = change.case, str(trend.metric), shift(trend)[0]
                slower = Condition(
                    case=case, hardware=_hardware(change), kind=_SLOWER, names=(metric,)
                )
                figures = f"{metric} is {value}, and was {trend.metric.format(trend.median)}"
                yield slower, _Item("Slower", case, [figures])


def _absence(change: CaseChange) -> Iterator[tuple[Condition, _Item]]:
    if change.point and change.point.last.verdict.outcome is Outcome.ERROR:
        kind, label = "error", "Error"
    elif change.is_red and change.point:
        kind, label = "skipped", "Now skipped"
    elif change.is_red:
        kind, label = "gone", "Gone while failing"
    else:
        return
    reason = change.point.last.headline if change.point else change.reason or ""
    yield Condition(case=change.case, kind=kind), _Item(label, change.case, [QuotedText(reason)])


def _failure(
    change: CaseChange, report: NightReport, told: Sequence[Condition]
) -> tuple[Condition, _Item]:
    failure, place = change.failure, (change.case, _hardware(change))
    assert failure
    kind = {State.FLAKY: _FLAKY, State.KNOWN_FAILURE: _KNOWN}.get(change.state, _FAILING)
    # Two errors can race to be the first, and a new harness may sign one failure differently.
    before = (seen.cause_like(failure) for point in change.streak for seen in point.failures)
    names = tuple(sorted({cause.signature for cause in (failure, *before) if cause}))
    label = change.state.words.capitalize()
    if change.state is State.NEW_FAILURE and any(
        old.place == place and old.kind == _FAILING for old in told
    ):
        label = "Fails in a new way"
    words: Sentence = [QuotedText(summary(failure))]
    group = next((group for group in report.groups if change in group.changes), None)
    if group and kind == _FAILING:
        words += [", ", *onset(group)]
    condition = Condition(case=place[0], hardware=place[1], kind=kind, names=names)
    return condition, _Item(label, change.case, words)


def _recoveries(ended: Sequence[Condition], report: NightReport) -> Iterator[_Item]:
    """Yields what is well again. A slowdown that ends is left out: it may have become the norm."""
    for change in report.changes:
        if change.state is State.NOT_RUN:
            continue
        own = [old for old in ended if old.case == change.case and old.kind != _SLOWER]
        here = [old for old in own if old.hardware == _hardware(change)]
        if here and change.state in (State.FIXED, State.PASSED):
            label = f"No longer {here[0].names[0]}" if here[0].kind == _RED else "Fixed"
            yield _Item(label, change.case, [])
        elif any(not old.hardware for old in own):
            yield _Item("Runs again", change.case, [])
    if not report.problems and any(old.kind == _INCOMPLETE for old in ended):
        yield _Item("The night is complete again", "", [])


def _sentences(items: Sequence[_Item]) -> Iterator[Sentence]:
    """Puts the cases of which the same is said into one sentence."""
    alike: dict[tuple[str, tuple[str | QuotedText, ...]], list[str]] = defaultdict(list)
    for label, case, said in items:
        alike[label, tuple(said)] += [case] if case else []
    for (label, words), cases in alike.items():
        sentence: Sentence = [label]
        if cases:
            sentence += [": ", *listing(cases[:_MOST_CASES])]
        if more := len(cases[_MOST_CASES:]):
            sentence.append(f" and {more} more")
        yield [*sentence, ": ", *words] if words else sentence
