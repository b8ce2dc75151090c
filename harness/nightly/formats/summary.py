"""A night's report in sentences, and as Markdown for a CI job's page."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from harness.analysis.reports.failures import deciding_lines, summary
from harness.analysis.reports.markdown import block, code, folded, table
from harness.core.text import counted, shorten
from harness.core.verdict import Outcome
from harness.nightly.changes import CaseChange, State, command_for, differences
from harness.nightly.culprits import Culprit, Ends, FailureGroup, ends_of
from harness.nightly.night_report import LEAST_SAMPLES, NightReport, Trend
from harness.nightly.nights import Point
from harness.scenario.project import Project
from harness.search.bisect.report import percent
from harness.targets.names import REPOSITORY, short

# GitHub and Buildkite each refuse a summary of more than 1 MiB.
_MOST_BYTES = 900_000
_MOST_ENTRIES, _MOST_ROWS, _MOST_LINES, _LONGEST_TEXT = 25, 50, 30, 500
# What can be neither markup, nor a link, a mention or an emoji.
_HARMLESS = re.compile(r"(?!.*www\.)(?:[A-Za-z0-9 ,;.=+'()%/→-]|:(?= |\d\d\b)|(?<=\w)_(?=\w))*")


#: A night's news in sentences, which Markdown and HTML each render in their own way.


class QuotedText(NamedTuple):
    """A bare `str` in a sentence is the harness's own wording. This is anybody's."""

    text: str
    is_code: bool = True
    link: str | None = None


Sentence = list[str | QuotedText]


def plain(text: str) -> QuotedText:
    return QuotedText(text, is_code=False)


def title(news: NightReport) -> str:
    counts = news.counts
    red = [change for change in news.having(State.NOT_RUN) if change.is_red]
    lost, gone = len(red), sum(change.point is None for change in red)
    is_unproven = any(seen.verdict.is_unproven for seen in news.tonight.observations)
    parts = [] if news.has_run_any else ["unproven" if is_unproven else "nothing ran"]
    parts += ["incomplete"] * bool(news.problems and news.has_run_any)
    for state, count in (counts | {State.NOT_RUN: counts[State.NOT_RUN] - lost}).items():
        if state is State.NOT_RUN:
            parts += [f"{lost - gone} now skipped"] * (lost > gone)
            parts += [f"{gone} gone while failing"] * bool(gone)
        if count:
            is_noun = state in (State.NEW_FAILURE, State.KNOWN_FAILURE)
            parts.append(counted(count, state.words) if is_noun else f"{count} {state.words}")
    if slower := {trend.case for trend in news.shifts if trend.is_worse}:
        parts.append(f"{len(slower)} slower")
    return f"{'Red' if news.exit_code else 'Green'}: {', '.join(parts)}"


def context(news: NightReport) -> Sentence:
    tonight, nights = news.tonight, news.history.nights
    if not tonight.runs:
        return [f"History has {counted(len(nights), 'night')}."]
    words: Sentence = ["Night ", QuotedText(tonight.id), ", "] if tonight.id else []
    words.append(f"{tonight.day} UTC, {counted(len(tonight.runs), 'run')}")
    if news.builds:
        words += [", vLLM ", *listing(news.builds)]
    if news.is_pair:
        return [*words, ". Compared with ", *listing([run.name for run in nights[0].runs]), "."]
    past = counted(len(nights), "earlier night") if nights else "no earlier night"
    return [*words, f". History has {past}."]


def facts_of(entry: FailureGroup) -> Iterator[tuple[str, Sentence]]:
    lead = entry.lead
    if lead.reason:
        yield "Known", [plain(lead.reason)]
    if entry.shared:
        yield "In common", [plain(in_common(entry))]
    if lead.rate:
        yield "Rate", [f"{lead.rate}"]
    if entry.culprit and entry.culprit.first_bad:
        yield "Culprit", _culprit(entry.culprit)
    if entry.culprit and (others := entry.culprit.other_failures):
        more = f" (and {len(others) - 1} more in the bisection's report)" if others[1:] else ""
        yield "Also fails", [plain(others[0]), more]
    if lead.since and entry.state is not State.FLAKY:
        nights = f", {len(lead.streak)} nights in a row" if len(lead.streak) > 1 else ""
        yield "Since", [*when(lead.since), nights]
    if entry.state in (State.NEW_FAILURE, State.STILL_FAILING):
        yield from _origin(entry)
    if setting := entry.shown_by.setting:
        ran = f"{entry.shown_by.attempt.topology}; {setting.model}; {setting.hardware}"
        yield "Set-up" if len(entry.changes) == 1 else "First set-up", [plain(ran)]
    if stand_ins := entry.shown_by.verdict.stand_ins:
        yield "Stand-ins", [plain("; ".join(stand_ins))]


def in_common(entry: FailureGroup) -> str:
    shared = "all " + " and ".join(entry.shared)
    if not entry.passing:
        return f"{shared}; no case passed to compare them with"
    if not entry.passing_alike:
        return f"{shared}, unlike the {counted(entry.passing, 'case')} that passed"
    return f"{shared}, like {entry.passing_alike} of the {entry.passing} that passed"


def detail(change: CaseChange) -> Sentence:
    """Beside its state, in a list of cases."""
    words: Sentence = []
    if change.state is State.NOT_RUN:
        words = [plain(change.reason or "")]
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
        words += [". "] * bool(words) + [plain(note)]
    return words


def lists(news: NightReport) -> Iterator[tuple[str, list[CaseChange]]]:
    """The cases that did not fail tonight, and of which there is something to say."""
    absent, usual = news.having(State.NOT_RUN), usual_skips(news)
    yield "Ran before, and is now skipped", [c for c in absent if c.is_red and c.point]
    yield "Was failing, and is no longer selected", [c for c in absent if c.is_red and not c.point]
    yield "Not run", [change for change in absent if not change.is_red and change not in usual]
    yield "Fixed", news.having(State.FIXED)
    yield "Flaky, though it passed tonight", [c for c in news.having(State.FLAKY) if not c.is_red]
    yield "Passed, with a note", [change for change in news.having(State.PASSED) if change.notes]


def usual_skips(news: NightReport) -> list[CaseChange]:
    absent = [change for change in news.having(State.NOT_RUN) if not change.is_red]
    return [c for c in absent if c.point and c.point.last.verdict.outcome is Outcome.SKIPPED]


def onset(entry: FailureGroup) -> Sentence:
    """The shortest answer to "since which vLLM?"."""
    if entry.culprit and entry.culprit.first_bad:
        return ["bisected to ", QuotedText(short(entry.culprit.first_bad))]
    if entry.state is State.FLAKY or entry.lead.since is None:
        return [str(entry.lead.rate or "")]
    return ["since ", *when(entry.lead.since)]


def shift(trend: Trend) -> tuple[str, str, str]:
    """Tonight's value, the usual one, and the change."""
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
        words += [", "] * bool(words) + [QuotedText(name)]
    return words


def _origin(entry: FailureGroup) -> Iterator[tuple[str, Sentence]]:
    lead, culprit, ends = entry.lead, entry.culprit, ends_of(entry.lead)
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


#: A night's news as Markdown, for a CI job's page.


def summary_markdown(news: NightReport, project: Project) -> str:
    parts = [f"## {title(news)}", _text(context(news))]
    notices = [f"- **Incomplete**: {_inert(problem)}" for problem in news.problems]
    notices += [f"- **Note**: {_inert(warning)}" for warning in news.warnings]
    parts += ["\n".join(notices[:_MOST_ROWS])] if notices else []
    size = 0
    for part in _sections(news, project):
        if (size := size + len(part.encode()) + 2) > _MOST_BYTES:
            parts.append("The rest is in report.html.")
            break
        parts.append(part)
    return "\n\n".join(parts) + "\n"


def _sections(news: NightReport, project: Project) -> Iterator[str]:
    red = [entry for entry in news.entries if entry.lead.is_red]
    for entry in red[:_MOST_ENTRIES]:
        yield from _entry(entry, project)
    if len(red) > _MOST_ENTRIES:
        yield f"{counted(len(red) - _MOST_ENTRIES, 'more failure')} in report.html."
    for title, changes in lists(news):
        yield from (f"### {title}", _cases(changes)) if changes else ()
    if shifts := news.shifts:
        rows = [[code(t.case), str(t.metric), *shift(t)] for t in shifts]
        yield from ("### Speed", _table(["Case", "Figure", "Now", "Before", "Change"], rows))
    if known := news.having(State.KNOWN_FAILURE):
        yield folded(counted(len(known), "known failure"), _cases(known))
    if usual := usual_skips(news):
        yield folded(f"{len(usual)} skipped, as expected", _cases(usual))


def _entry(entry: FailureGroup, project: Project) -> Iterator[str]:
    count = len(entry.changes)
    where = code(entry.lead.case) if count == 1 else f"{count} cases"
    yield f"### {entry.state.words.capitalize()}: {where}"
    yield code(summary(entry.failure))
    facts = list(facts_of(entry))
    if count == 1:
        facts += [("Note", [plain(note)]) for note in entry.lead.notes]
    yield "\n".join(f"- **{label}**: {_text(words)}" for label, words in facts)
    if count > 1:
        rows = [[code(c.case), c.state.words, _text(detail(c))] for c in entry.changes]
        yield _table(["Case", "State", "Details"], rows)
    if lines := deciding_lines(entry.failure)[-_MOST_LINES:]:
        shown = block(f"{number:>6} | {text}" for number, text in lines)
        yield shown if entry.state is State.NEW_FAILURE else folded("The deciding lines", shown)
    if command := command_for(entry.lead, project):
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
    return code(shorten(piece.text, _LONGEST_TEXT)) if piece.is_code else _inert(piece.text)


def _inert(text: str) -> str:
    """A backslash does not keep GitHub from making a mention or a link, and a code span does."""
    text = shorten(text, _LONGEST_TEXT)
    return text if _HARMLESS.fullmatch(text) else code(text)
