"""A night's news as Markdown, for a CI job's page."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from harness.history.changes import Change, State
from harness.history.entries import Entry
from harness.history.news import News
from harness.history.rerun import command_for
from harness.news import wording
from harness.news.wording import Piece, Sentence
from harness.project import Project
from harness.report.failures import deciding_lines, summary
from harness.report.markdown import block, code, folded, table
from harness.text import counted, shorten

# GitHub and Buildkite each refuse a summary of more than 1 MiB.
_MOST_BYTES = 900_000
_MOST_ENTRIES, _MOST_ROWS, _MOST_LINES, _LONGEST_TEXT = 25, 50, 30, 500
# What can be neither markup, nor a link, a mention or an emoji.
_HARMLESS = re.compile(r"(?!.*www\.)(?:[A-Za-z0-9 ,;.=+'()%/→-]|:(?= |\d\d\b)|(?<=\w)_(?=\w))*")


def summary_markdown(news: News, project: Project) -> str:
    parts = [f"## {wording.title(news)}", _text(wording.context(news))]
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


def _sections(news: News, project: Project) -> Iterator[str]:
    red = [entry for entry in news.entries if entry.lead.is_red]
    for entry in red[:_MOST_ENTRIES]:
        yield from _entry(entry, project)
    if len(red) > _MOST_ENTRIES:
        yield f"{counted(len(red) - _MOST_ENTRIES, 'more failure')} in report.html."
    for title, changes in wording.lists(news):
        yield from (f"### {title}", _cases(changes)) if changes else ()
    if shifts := news.shifts:
        rows = [[code(t.case), str(t.metric), *wording.shift(t)] for t in shifts]
        yield from ("### Speed", _table(["Case", "Figure", "Now", "Before", "Change"], rows))
    if known := news.having(State.KNOWN_FAILURE):
        yield folded(counted(len(known), "known failure"), _cases(known))
    if usual := wording.usual_skips(news):
        yield folded(f"{len(usual)} skipped, as expected", _cases(usual))


def _entry(entry: Entry, project: Project) -> Iterator[str]:
    count = len(entry.changes)
    where = code(entry.lead.case) if count == 1 else f"{count} cases"
    yield f"### {entry.state.words.capitalize()}: {where}"
    yield code(summary(entry.failure))
    facts = list(wording.facts(entry))
    if count == 1:
        facts += [("Note", [wording.plain(note)]) for note in entry.lead.notes]
    yield "\n".join(f"- **{label}**: {_text(words)}" for label, words in facts)
    if count > 1:
        rows = [[code(c.case), c.state.words, _text(wording.detail(c))] for c in entry.changes]
        yield _table(["Case", "State", "Details"], rows)
    if lines := deciding_lines(entry.failure)[-_MOST_LINES:]:
        shown = block(f"{number:>6} | {text}" for number, text in lines)
        yield shown if entry.state is State.NEW_FAILURE else folded("The deciding lines", shown)
    if command := command_for(entry.lead, project):
        yield block([command], "sh")


def _cases(changes: Sequence[Change]) -> str:
    rows = [[code(change.case), _text(wording.detail(change))] for change in changes]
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


def _piece(piece: Piece) -> str:
    if piece.link:
        return f"[{piece.text}]({quote(piece.link, ':/')})"
    return code(shorten(piece.text, _LONGEST_TEXT)) if piece.is_code else _inert(piece.text)


def _inert(text: str) -> str:
    """A backslash does not keep GitHub from making a mention or a link, and a code span does."""
    text = shorten(text, _LONGEST_TEXT)
    return text if _HARMLESS.fullmatch(text) else code(text)
