"""A night's report in sentences, and as Markdown for a CI job's page.

The HTML templates call the public functions here by name, as `wording.NAME`.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from harness.analysis.reports.attempt import layout_of
from harness.analysis.reports.failures import deciding_lines, summary
from harness.analysis.reports.markdown import block, code, folded, table
from harness.core.text import counted, shorten
from harness.core.verdict import Outcome
from harness.nightly.changes import CaseChange, State, command_for, differences
from harness.nightly.culprits import Culprit, Ends, FailureGroup, ends_of
from harness.nightly.night_report import NightReport, Trend
from harness.nightly.nights import Point
from harness.nightly.slowdowns import LEAST_SAMPLES
from harness.scenario.project import Project
from harness.search.bisect.report import percent
from harness.targets.names import REPOSITORY, short

# GitHub and Buildkite each refuse a summary of more than 1 MiB.
_MOST_BYTES = 900_000
_MOST_GROUPS, _MOST_ROWS, _MOST_LINES, _LONGEST_TEXT = 25, 50, 30, 500
# What can be neither markup, nor a link, a mention or an emoji.
_HARMLESS = re.compile(r"(?!.*www\.)(?:[A-Za-z0-9 ,;.=+'()%/→-]|:(?= |\d\d\b)|(?<=\w)_(?=\w))*")


class QuotedText(NamedTuple):
    """Text from outside the harness, such as a log line or a case's name, which is escaped."""

    text: str
    is_code: bool = True
    link: str | None = None


# Markdown and HTML each render it in their own way. A bare `str` is the harness's own wording.
Sentence = list[str | QuotedText]


def plain(text: str) -> QuotedText:
    return QuotedText(text, is_code=False)


def title(report: NightReport) -> str:
    """Returns the headline: red or green, and how many cases are in each state."""
    counts = report.counts
    red = [change for change in report.having(State.NOT_RUN) if change.is_red]
    lost, gone = len(red), sum(change.point is None for change in red)
    is_unproven = any(seen.verdict.is_unproven for seen in report.tonight.observations)
    parts = [] if report.has_run_any else ["unproven" if is_unproven else "nothing ran"]
    if report.problems and report.has_run_any:
        parts.append("incomplete")
    for state, count in (counts | {State.NOT_RUN: counts[State.NOT_RUN] - lost}).items():
        if state is State.NOT_RUN:
            if lost > gone:
                parts.append(f"{lost - gone} now skipped")
            if gone:
                parts.append(f"{gone} gone while failing")
        if count:
            is_noun = state in (State.NEW_FAILURE, State.KNOWN_FAILURE)
            parts.append(counted(count, state.words) if is_noun else f"{count} {state.words}")
    too_slow = {change.case for change in report.having(State.TOO_SLOW)}
    if slower := {trend.case for trend in report.shifts if trend.is_worse} - too_slow:
        parts.append(f"{len(slower)} slower")
    return f"{'Red' if report.exit_code else 'Green'}: {', '.join(parts)}"


def context(report: NightReport) -> Sentence:
    """Says which night and which vLLM this is, and what it is compared with."""
    tonight, nights = report.tonight, report.history.nights
    if not tonight.runs:
        return [f"History has {counted(len(nights), 'night')}."]
    words: Sentence = ["Night ", QuotedText(tonight.id), ", "] if tonight.id else []
    words.append(f"{tonight.day} UTC, {counted(len(tonight.runs), 'run')}")
    if report.builds:
        words += [", vLLM ", *listing(report.builds)]
    if report.is_pair:
        return [*words, ". Compared with ", *listing([run.name for run in nights[0].runs]), "."]
    past = counted(len(nights), "earlier night") if nights else "no earlier night"
    return [*words, f". History has {past}."]


def facts_of(group: FailureGroup) -> Iterator[tuple[str, Sentence]]:
    """Yields the labelled facts that are listed under a failure."""
    lead = group.lead
    if lead.reason:
        yield "Known", [plain(lead.reason)]
    if group.shared:
        yield "In common", [plain(in_common(group))]
    if lead.rate:
        yield "Rate", [f"{lead.rate}"]
    if group.culprit and group.culprit.first_bad:
        yield "Culprit", _culprit(group.culprit)
    if group.culprit and (others := group.culprit.other_failures):
        more = f" (and {len(others) - 1} more in the bisection's report)" if others[1:] else ""
        yield "Also fails", [plain(others[0]), more]
    if lead.since and group.state is not State.FLAKY:
        nights = f", {len(lead.streak)} nights in a row" if len(lead.streak) > 1 else ""
        yield "Since", [*when(lead.since), nights]
    if group.state in (State.NEW_FAILURE, State.STILL_FAILING):
        yield from _origin(group)
    if setting := group.shown_by.setting:
        ran = f"{layout_of(group.shown_by.manifest)}; {setting.model}; {setting.hardware}"
        yield "Set-up" if len(group.changes) == 1 else "First set-up", [plain(ran)]
    if stand_ins := group.shown_by.verdict.stand_ins:
        yield "Stand-ins", [plain("; ".join(stand_ins))]


def in_common(group: FailureGroup) -> str:
    """Says what a group's cases share, and how many passing cases share it too."""
    shared = "all " + " and ".join(group.shared)
    if not group.passing:
        return f"{shared}; no case passed to compare them with"
    if not group.passing_alike:
        return f"{shared}, unlike the {counted(group.passing, 'case')} that passed"
    return f"{shared}, like {group.passing_alike} of the {group.passing} that passed"


def detail(change: CaseChange) -> Sentence:
    """Returns what a list of cases says beside a case's state."""
    words: Sentence = []
    if change.state is State.NOT_RUN:
        words = [plain(change.reason or "")]
    elif change.slowdowns and change.since and change.last_good:
        first, *rest = change.slowdowns
        also = f". Also slow: {', '.join(str(slow.metric) for slow in rest)}" if rest else ""
        words = [f"Its {first}{also}. Since ", *when(change.since)]
        words += [", after ", *when(change.last_good)]
        if changed := list(differences(change)):
            words += [". Also changed: ", plain(", ".join(changed))]
    elif change.rate:
        words = [f"failed {change.rate}"]
    elif change.state is State.FIXED and change.since:
        words = [f"had failed for {counted(len(change.streak), 'night')}, since "]
        words += when(change.since)
    elif change.since and len(change.streak) > 1:
        words = ["since ", *when(change.since)]
    elif change.last_good:
        words = ["last passed on ", *when(change.last_good)]
    known = [change.reason] if change.reason and change.state is State.KNOWN_FAILURE else []
    for note in (*known, *change.notes):
        if words:
            words.append(". ")
        words.append(plain(note))
    return words


def lists(report: NightReport) -> Iterator[tuple[str, list[CaseChange]]]:
    """Yields titled lists of the cases that did not fail tonight but are worth a mention."""
    absent, usual = report.having(State.NOT_RUN), usual_skips(report)
    yield "Too slow", report.having(State.TOO_SLOW)
    yield "Ran before, and is now skipped", [c for c in absent if c.is_red and c.point]
    yield "Was failing, and is no longer selected", [c for c in absent if c.is_red and not c.point]
    yield "Not run", [change for change in absent if not change.is_red and change not in usual]
    yield "Fixed", report.having(State.FIXED)
    yield "Flaky, though it passed tonight", [c for c in report.having(State.FLAKY) if not c.is_red]
    yield "Passed, with a note", [change for change in report.having(State.PASSED) if change.notes]


def how_to_accept(report: NightReport, changes: Sequence[CaseChange]) -> Sentence:
    """Names the option that accepts these cases' slowdowns, if they have any."""
    days = [slow.points[0].night.started for change in changes for slow in change.slowdowns]
    if not (days and report.max_slowdown):
        return []
    option = f"--max-slowdown {report.max_slowdown.percent:g}%@{max(days):%Y-%m-%d}"
    return ["To accept this speed as the new baseline, report with ", QuotedText(option), "."]


def usual_skips(report: NightReport) -> list[CaseChange]:
    """Returns the skipped cases that do not make the night red."""
    absent = [change for change in report.having(State.NOT_RUN) if not change.is_red]
    return [c for c in absent if c.point and c.point.last.verdict.outcome is Outcome.SKIPPED]


def onset(group: FailureGroup) -> Sentence:
    """Says in a few words since which vLLM the failure shows."""
    if group.culprit and group.culprit.first_bad:
        return ["bisected to ", QuotedText(short(group.culprit.first_bad))]
    if group.state is State.FLAKY or group.lead.since is None:
        return [str(group.lead.rate or "")]
    return ["since ", *when(group.lead.since)]


def shift(trend: Trend) -> tuple[str, str, str]:
    """Formats tonight's value, the usual one, and the change."""
    show, count = trend.metric.format, len(trend.samples)
    spread = f"{show(min(trend.samples)).removesuffix(' tokens/s')} to {show(max(trend.samples))}"
    basis = spread if count >= LEAST_SAMPLES else f"{counted(count, 'run')}, so no spread is known"
    change = f"{trend.ratio - 1:+.0%}, {'worse' if trend.is_worse else 'better'}"
    return show(trend.value or 0), f"{show(trend.median)} ({basis})", change


def when(point: Point) -> Sentence:
    day = point.night.day
    return [day, " with ", QuotedText(str(point.build))] if point.build else [day]


def listing(names: list[str]) -> Sentence:
    words: Sentence = []
    for name in names:
        if words:
            words.append(", ")
        words.append(QuotedText(name))
    return words


def _origin(group: FailureGroup) -> Iterator[tuple[str, Sentence]]:
    """Yields the facts on where a failure began: the last good night, and the bisection."""
    lead, culprit, ends = group.lead, group.culprit, ends_of(group.lead)
    if lead.last_good is None:
        yield "Last good", ["none in this setting"]
        return
    link: Sentence = []
    if isinstance(ends, Ends) and not (culprit and culprit.first_bad):
        link = [" (", QuotedText("changes", False, ends.link), ")"]
    yield "Last good", [*when(lead.last_good), *link]
    if changed := list(differences(lead)):
        yield "Also changed", [plain(", ".join(changed))]
    if culprit and culprit.first_bad:
        return
    if culprit and culprit.runs:
        left = culprit.candidates
        ends_left = [short(name) for name in dict.fromkeys(left[:1] + left[-1:])]
        span: Sentence = [": ", QuotedText(" to ".join(ends_left))] if left else []
        yield "Bisection", [plain(culprit.reason or ""), *span]
    elif reason := culprit.reason if culprit else ends if isinstance(ends, str) else None:
        yield "Not bisected", [plain(reason)]


def _culprit(culprit: Culprit) -> Sentence:
    words: Sentence = [QuotedText(short(culprit.first_bad or ""))]
    words += [" ", QuotedText(culprit.subject)] if culprit.subject else []
    words += [", after ", QuotedText(short(culprit.last_good))] if culprit.last_good else []
    sure = f", {percent(culprit.confidence)} sure" if culprit.confidence else ""
    words.append(f" (bisected in {counted(culprit.runs, 'run')}{sure}")
    if culprit.link and culprit.link.startswith(f"{REPOSITORY}/"):
        label = "pull request" if "/pull/" in culprit.link else "changes"
        words += ["; ", QuotedText(label, False, culprit.link)]
    if not (packages := culprit.changed_packages):
        return [*words, ")"]
    return [*words, f"). {counted(len(packages), 'other package')} changed at the same point"]


def summary_markdown(report: NightReport, project: Project) -> str:
    """Returns the report as Markdown, cut to the size that CI systems accept."""
    parts = [f"## {title(report)}", _text(context(report))]
    notices = [f"- **Incomplete**: {_escaped(problem)}" for problem in report.problems]
    notices += [f"- **Note**: {_escaped(warning)}" for warning in report.warnings]
    parts += ["\n".join(notices[:_MOST_ROWS])] if notices else []
    size = 0
    for part in _sections(report, project):
        if (size := size + len(part.encode()) + 2) > _MOST_BYTES:
            parts.append("The rest is in report.html.")
            break
        parts.append(part)
    return "\n\n".join(parts) + "\n"


def _sections(report: NightReport, project: Project) -> Iterator[str]:
    red = [group for group in report.groups if group.lead.is_red]
    for group in red[:_MOST_GROUPS]:
        yield from _group_section(group, project)
    if len(red) > _MOST_GROUPS:
        yield f"{counted(len(red) - _MOST_GROUPS, 'more failure')} in report.html."
    for title, changes in lists(report):
        yield from (f"### {title}", _cases(changes)) if changes else ()
        if advice := how_to_accept(report, changes):
            yield _text(advice)
    if shifts := report.shifts:
        rows = [[code(t.case), str(t.metric), *shift(t)] for t in shifts]
        yield from ("### Speed", _table(["Case", "Figure", "Now", "Before", "Change"], rows))
    if known := report.having(State.KNOWN_FAILURE):
        yield folded(counted(len(known), "known failure"), _cases(known))
    if usual := usual_skips(report):
        yield folded(f"{len(usual)} skipped, as expected", _cases(usual))


def _group_section(group: FailureGroup, project: Project) -> Iterator[str]:
    count = len(group.changes)
    where = code(group.lead.case) if count == 1 else f"{count} cases"
    yield f"### {group.state.words.capitalize()}: {where}"
    yield code(summary(group.failure))
    facts = list(facts_of(group))
    if count == 1:
        facts += [("Note", [plain(note)]) for note in group.lead.notes]
    yield "\n".join(f"- **{label}**: {_text(words)}" for label, words in facts)
    if count > 1:
        rows = [[code(c.case), c.state.words, _text(detail(c))] for c in group.changes]
        yield _table(["Case", "State", "Details"], rows)
    if lines := deciding_lines(group.failure)[-_MOST_LINES:]:
        shown = block(f"{number:>6} | {text}" for number, text in lines)
        yield shown if group.state is State.NEW_FAILURE else folded("The deciding lines", shown)
    if command := command_for(group.lead, project):
        yield block([command], "sh")


def _cases(changes: Sequence[CaseChange]) -> str:
    rows = [[code(change.case), _text(detail(change))] for change in changes]
    if not any(change.failure for change in changes):
        return _table(["Case", "Details"], rows)
    for row, change in zip(rows, changes, strict=True):
        row.append(code(shorten(summary(change.failure), 200)) if change.failure else "")
    return _table(["Case", "Details", "Failure"], rows)


def _table(heading: list[str], rows: list[list[str]]) -> str:
    if len(rows) > _MOST_ROWS:
        more = f"{len(rows) - _MOST_ROWS} more in report.html"
        rows = [*rows[:_MOST_ROWS], [more, *[""] * (len(heading) - 1)]]
    return table(heading, rows)


def _text(sentence: Sentence) -> str:
    return "".join(word if isinstance(word, str) else _piece(word) for word in sentence)


def _piece(piece: QuotedText) -> str:
    if piece.link:
        return f"[{piece.text}]({quote(piece.link, ':/')})"
    return code(shorten(piece.text, _LONGEST_TEXT)) if piece.is_code else _escaped(piece.text)


def _escaped(text: str) -> str:
    """Puts text that could be markup in a code span. A backslash does not stop a mention."""
    text = shorten(text, _LONGEST_TEXT)
    return text if _HARMLESS.fullmatch(text) else code(text)
