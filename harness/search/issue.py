"""A bisection's result as Markdown for a vLLM issue."""

import shlex
from collections.abc import Iterator

from harness.dialect.versions import USUAL_SUSPECTS
from harness.options import OPTIONS
from harness.record.secrets import without_tokens
from harness.report.markdown import block, code, folded, table
from harness.run.spec import RunSpec
from harness.search.candidates import target_of
from harness.search.conclusion import Change, Conclusion
from harness.search.strategy import Outcome
from harness.search.trial import IF_STRICT
from harness.search.wording import headline, named, percent, remarks, warnings
from harness.text import counted, duration, shorten

_MOST_LISTED = 30


def issue_text(found: Conclusion) -> str:
    parts = [
        f"### {headline(found)}",
        *(f"> {warning}" for warning in warnings(found)),
        "\n".join(f"- **{label}**: {text}" for label, text in _facts(found)),
        *_suspects(found),
        *_error(found),
        *_dependencies(found),
        *_evidence(found),
        *remarks(found),
    ]
    return "\n\n".join(parts) + "\n"


def _facts(found: Conclusion) -> Iterator[tuple[str, str]]:
    older, newer = found.sides(found.finding)
    is_fix, is_found = found.question.find_fix, found.outcome is Outcome.FOUND
    before, after = ("bad", "good") if is_fix else ("good", "bad")
    sure = "" if is_found else "known "
    for label, name in (
        (f"Last {sure}{before}", older),
        (f"First {sure}{after}", newer),
    ):
        if name:
            yield label, _candidate(found, name)
    if (confidence := found.finding.answer.confidence) is not None:
        yield (
            "Confidence",
            percent(confidence) + ("" if is_found else " that it lies between these"),
        )
    if found.pull_request:
        yield "Pull request", found.pull_request
    elif found.compare_link:
        yield "Changes", found.compare_link
    if found.releases:
        yield "Between the releases", " and ".join(map(named, found.releases))
    yield "Bisected", code(found.title)
    if found.bug and found.bug.setting:
        yield "Set-up", code(found.bug.setting[0])
        yield from (("Stand-in", code(note)) for note in found.bug.setting[1:])
    if found.settings.additions:
        yield (
            "In every candidate",
            ", ".join(code(without_tokens(x)) for x in found.settings.additions),
        )
    if found.settings.patch:
        yield "Patch on every candidate", code(found.settings.patch.parent.name)
    trials = found.journal.trials
    cost = f"{counted(len(found.runs), 'run')} in {duration(sum(t.seconds for t in trials))}"
    if not found.question.no_install:
        cost += f", and {duration(sum(t.fetch_seconds for t in trials))} of waiting for builds"
    yield "Cost", cost


def _candidate(found: Conclusion, name: str) -> str:
    shown, runs = found.counts(name)
    commit = found.commit(name)
    subject = f" {code(commit.subject)}" if commit else ""
    fails = any(not other.summary.startswith(IF_STRICT) for other in found.other_failures(name))
    also = ", and fails in another way" if fails else ""
    return f"{code(name)}{subject} (shows the bug in {shown} of {counted(runs, 'run')}{also})"


def _suspects(found: Conclusion) -> Iterator[str]:
    if found.culprit or not (suspects := found.suspects) or not found.bug:
        return
    if found.outcome is Outcome.MERGE_BASE:
        return
    rows = []
    for name in suspects[-_MOST_LISTED:]:
        commit = found.commit(name)
        subject = f" {code(commit.subject)}" if commit else ""
        shown, runs = found.counts(name)
        seen = f"shows it in {shown} of {runs}" if runs else "not tried"
        note = code(shorten(found.trouble(name) or "", 160)) or seen
        rows.append([named(name) + subject, percent(found.chances.get(name, 0)), note])
    if len(suspects) > _MOST_LISTED:
        rows.insert(0, [f"… {len(suspects) - _MOST_LISTED} more", "", ""])
    yield table(["It is one of", "Chance", "Evidence"], rows)


def _error(found: Conclusion) -> Iterator[str]:
    if bug := found.bug:
        yield "#### The error"
        yield block([bug.summary, *([""] if bug.lines else []), *bug.lines])
        if bug.command:
            yield block([bug.command], "sh")


def _dependencies(found: Conclusion) -> Iterator[str]:
    older, newer = found.sides(found.finding)
    build, changes = found.build(older), found.changes
    if changes is None or build is None:
        return
    yield "#### Dependencies"
    usual = [change for change in changes if USUAL_SUSPECTS.fullmatch(change.package)]
    same = {n: v for n, v in build.packages.items() if USUAL_SUSPECTS.fullmatch(n)}
    same = {n: v for n, v in same.items() if n not in {change.package for change in usual}}

    def listed(changes: list[Change]) -> str:
        rows = ([code(cell) if cell else "none" for cell in change] for change in changes)
        return table(["Package", named(older), named(newer)], rows)

    if not changes:
        yield "None changed between the two."
    if usual:
        yield listed(usual)
    if same and changes:
        yield f"The same in both: {', '.join(code(f'{n} {v}') for n, v in same.items())}."
    if others := [change for change in changes if change not in usual]:
        yield folded(f"{counted(len(others), 'other package')} changed", listed(others))
    if newer and (pin := next((c for c in usual + others if c.before and c.after), None)):
        options = _options_to_test(found, newer, pin)
        yield f"The cause may be one of these. To test one, run with, say, {code(options)}."


def _options_to_test(found: Conclusion, name: str, pin: Change) -> str:
    """Those of a trial of `name`, with one package as it was before."""
    settings, commit = found.settings, found.commit(name)
    build = RunSpec({}).replace(
        vllm=target_of(name, found.question),
        dependencies_as_of=settings.dependencies_as_of or (commit and commit.day),
        additions=[f"{pin.package}=={(pin.before or '').partition('+')[0]}", *settings.additions],
    )
    paths = (option.attribute for option in OPTIONS if option.is_path)  # the text is made public
    others = RunSpec.from_settings(settings).without(*build.options, *paths)
    return shlex.join(map(without_tokens, [*build.flags(), *others.flags()]))


def _evidence(found: Conclusion) -> Iterator[str]:
    rows = []
    for name in found.tried:
        (shown, runs), build = found.counts(name), found.build(name)
        day = f"dependencies of {build.dependencies_as_of}" if build else ""
        trouble = found.trouble(name) or ""
        notes = [code(shorten(trouble, 160))] if trouble else []
        notes += [
            f"in {counted(other.runs, 'run')} also {code(shorten(other.summary, 160))}"
            for other in found.other_failures(name)
            if runs or other.summary not in trouble
        ]
        note = "; ".join(notes) or (day if build and build.dependencies_as_of else "")
        if runs or len(found.tried) <= _MOST_LISTED:
            rows.append([named(name), f"{shown} of {runs}" if runs else "untestable", note])
    if rows:
        yield folded("All runs", table(["Candidate", "Shows the bug", "Note"], rows))
