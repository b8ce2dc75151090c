"""A bisection's result as Markdown: in a sentence, and as a vLLM issue."""

import shlex
from collections.abc import Iterator

from harness.analysis.reports.markdown import block, code, folded, table
from harness.core.compat.versions import USUAL_SUSPECTS
from harness.core.recording.secrets import without_tokens
from harness.core.text import counted, duration, percent_sure, shorten
from harness.run.spec import RunSpec
from harness.scenario.options import OPTIONS
from harness.search.bisect.candidates import target_of
from harness.search.bisect.conclusion import Conclusion, PackageChange
from harness.search.strategy import SearchOutcome
from harness.search.trial import IF_STRICT, TrialResult, count_runs, own_launches
from harness.targets.names import COMMUNITY, release_of, short

_MOST_WARNED_OF = 4
_MOST_LISTED = 30


def named(name: str | None) -> str:
    return code(short(name or ""))


def percent(chance: float) -> str:
    return f"{percent_sure(chance)}%"


def headline(found: Conclusion) -> str:
    """Returns the outcome in one sentence."""
    stage, is_fix = found.stage, found.options.find_fix
    what = f"first {'fixed' if is_fix else 'bad'} {stage.candidates.kind}"
    good_end, bad_end, suspects = stage.names[0], stage.names[-1], found.suspects
    match found.outcome:
        case SearchOutcome.FOUND if stage.candidates.kind == "commit" and release_of(
            found.culprit or ""
        ):
            return f"The change is in the last commit of {named(found.culprit)}, or in its build"
        case SearchOutcome.FOUND:
            return f"The {what} is {named(found.culprit)}"
        case SearchOutcome.UNTESTABLE if stage.good_side is None:
            side = "after" if is_fix else "before"
            return f"No good {stage.candidates.kind} {side} {named(stage.bad_side)} can be tested"
        case SearchOutcome.UNTESTABLE:
            return f"The {what} is one of {len(suspects)}, which cannot be tested apart"
        case SearchOutcome.NOT_REPRODUCED:
            return "The bug does not reproduce"
        case SearchOutcome.GOOD_END_FAILS if not (found.options.good or found.options.versions):
            return f"Even {named(good_end)} has the bug, and nothing lies beyond it"
        case SearchOutcome.GOOD_END_FAILS if not found.counts(bad_end)[0]:
            return f"The good end, {named(good_end)}, fails, and the bad end has not"
        case SearchOutcome.GOOD_END_FAILS:
            return f"The good end, {named(good_end)}, fails too"
        case SearchOutcome.MERGE_BASE:
            older, base = map(named, stage.candidates.names[:2])
            has = f"{older} has the bug, and its merge base {base} does not"
            return has if is_fix else f"The merge base {base} has the bug, though {older} does not"
        case SearchOutcome.BAD_END_UNTESTABLE:
            return f"The bad end, {named(bad_end)}, cannot be tested"
        case SearchOutcome.ERROR:
            return "Errors of the machine stopped the search"
        case SearchOutcome.OUT_OF_BUDGET:
            if not found.bug:
                return "The budget ran out before the bug showed"
            return f"The budget ran out with {counted(len(suspects), 'candidate')} left"


def failures_of_the_good(found: Conclusion) -> Iterator[tuple[str, str, str]]:
    """Yields a good candidate, its share of failing runs, and the failure, as plain text."""
    for name in found.good_but_failing:
        runs = counted(sum(t.loads for t in found.runs if t.candidate == name), "run")
        yield from ((name, f"{x.runs} of {runs}", x.summary) for x in found.other_failures(name))


def warnings(found: Conclusion) -> Iterator[str]:
    """Yields what a reader must know before blaming the culprit."""
    if found.is_replay:
        yield "Nothing was run now: this is from an earlier search. `--fresh` starts anew."
    if not found.trusts_later_loads:
        yield (
            "Some candidates failed only on a server that had had earlier loads, so only each "
            "server's first load decided. To search for that failure, make the load longer."
        )
    failures = sorted(failures_of_the_good(found), key=lambda x: x[2].startswith(IF_STRICT))
    for name, share, summary in failures[:_MOST_WARNED_OF]:
        how = f"fails in another way in {share}"
        yield f"{named(name)} counts as good, but {how}: {_reason(summary)}"
    if more := failures[_MOST_WARNED_OF:]:
        yield f"Good candidates have {counted(len(more), 'more failure')}; see all runs below."
    near, first = found.bug, found.first_bug
    if found.stage.bad_side and near and first:
        if (near.signature or near.summary) != (first.signature or first.summary):
            yield (
                "This may be another bug than the one at the bad end, which was "
                f"{_reason(first.summary)}. `--error` tells failures apart by their text."
            )
        elif near.check and first.check and near.check != first.check:
            yield f"The error comes in {near.check} here, and in {first.check} at the bad end."
    if found.changes and found.stage.candidates.kind == "commit":
        packages = counted(len(found.changes), "other package")
        yield f"{packages} changed at the same point, so the cause may not be in vLLM; see below."


def remarks(found: Conclusion) -> Iterator[str]:
    """Yields what to do next."""
    stage, options = found.stage, found.options
    good_end, bad_end = stage.names[0], stage.names[-1]
    if options.good and not found.counts(good_end)[1] and (reason := found.why_untested(good_end)):
        yield f"The good end, {named(good_end)}, could not be checked: {_reason(reason)}"
    match found.outcome:
        case SearchOutcome.NOT_REPRODUCED:
            yield from _not_reproduced(found)
        case SearchOutcome.GOOD_END_FAILS if not found.counts(bad_end)[0]:
            yield "Are the ends swapped? `--find-fix` searches for a fix."
        case SearchOutcome.GOOD_END_FAILS if found.bug and "the shell" in found.bug.summary:
            yield "The command itself could not be started; check its name and its path."
        case SearchOutcome.GOOD_END_FAILS if options.good:
            yield "Leave `--good` out to walk on until a candidate passes."
        case SearchOutcome.MERGE_BASE if options.find_fix:
            yield "So the bug came in on that release's own branch."
        case SearchOutcome.MERGE_BASE:
            yield (
                "So the bug is older, and that release's branch fixed it. To find where it began, "
                f"search with {code(f'--bad {stage.candidates.names[1]}')} and without `--good`."
            )
        case SearchOutcome.BAD_END_UNTESTABLE:
            yield f"The reason: {_reason(found.why_untested(bad_end) or '')}"
        case SearchOutcome.ERROR:
            last = [t for t in found.journal.trials if t.result is TrialResult.ERROR][-1]
            yield f"The last, on {named(last.candidate)}: {_reason(last.reason)}"
            yield "They count as no evidence. The same command goes on from here."
            is_official = release_of(last.candidate) and not last.candidate.startswith(COMMUNITY)
            if is_official and "/cpu/" in last.reason:
                yield "Ends such as `community-cpu:0.19.1` use a third party's builds for the CPU."
        case SearchOutcome.OUT_OF_BUDGET:
            yield "The same command goes on from here, with more `--max-runs` or `--max-time`."
        case SearchOutcome.FOUND if stage.candidates.kind == "release" and not options.repo:
            yield "To narrow this to a commit, add `--repo` with a clone of vLLM."


def _not_reproduced(found: Conclusion) -> Iterator[str]:
    stage, options = found.stage, found.options
    bad_end = stage.names[-1]
    shown, runs = found.counts(bad_end)  # in borrowed runs, or only on a used server
    clean = runs - shown
    if options.sample:
        sampled = sum(found.counts(name)[1] for name in stage.names[1:-1])
        yield (
            f"Neither {named(bad_end)} nor {counted(sampled, 'run')} on the "
            f"{counted(len(stage.names) - 2, 'commit')} before it showed it. "
            "A larger `--sample` goes on from here."
        )
        return
    did = "did not show it in" if found.other_failures(bad_end) else "passed"
    yield (
        f"{named(bad_end)} {did} {counted(clean, 'run')}, which rules out a bug that shows in "
        f"at least {found.min_rate:.0%} of runs. A lower `--min-rate` goes on from here."
    )
    if options.good and not options.find_fix and stage.candidates.kind != "version":
        more = "`--sample 16`" + ("" if options.repo else " and `--repo` with a clone of vLLM")
        yield f"A bug can come and go on main between two ends. To look for it there, add {more}."


def _reason(text: str) -> str:
    return code(shorten(text, 600))


def issue_text(found: Conclusion) -> str:
    """Returns the whole report, ready to paste into a vLLM issue."""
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
    older, newer = found.sides(found.stage)
    is_fix, is_found = found.options.find_fix, found.outcome is SearchOutcome.FOUND
    before, after = ("bad", "good") if is_fix else ("good", "bad")
    sure = "" if is_found else "known "
    for label, name in (
        (f"Last {sure}{before}", older),
        (f"First {sure}{after}", newer),
    ):
        if name:
            yield label, _candidate(found, name)
    if (confidence := found.stage.answer.confidence) is not None:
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
    trials = [trial for trial in found.journal.trials if not trial.is_borrowed]
    runs, launches = count_runs(trials), len(own_launches(trials))
    cost = counted(runs, "run") + (f" on {counted(launches, 'server')}" if launches < runs else "")
    cost += f" in {duration(sum(t.seconds for t in trials))}"
    if not found.options.no_install:
        cost += f", and {duration(sum(t.fetch_seconds for t in trials))} of waiting for builds"
    yield "Cost", cost
    if borrowed := len(found.journal.trials) - len(trials):
        yield "Also counted", counted(borrowed, "earlier run")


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
    if found.outcome is SearchOutcome.MERGE_BASE:
        return
    rows = []
    for name in suspects[-_MOST_LISTED:]:
        commit = found.commit(name)
        subject = f" {code(commit.subject)}" if commit else ""
        shown, runs = found.counts(name)
        seen = f"shows it in {shown} of {runs}" if runs else "not tried"
        note = code(shorten(found.why_untested(name) or "", 160)) or seen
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
    older, newer = found.sides(found.stage)
    build, changes = found.build(older), found.changes
    if changes is None or build is None:
        return
    yield "#### Dependencies"
    usual = [change for change in changes if USUAL_SUSPECTS.fullmatch(change.package)]
    same = {n: v for n, v in build.packages.items() if USUAL_SUSPECTS.fullmatch(n)}
    same = {n: v for n, v in same.items() if n not in {change.package for change in usual}}

    def listed(changes: list[PackageChange]) -> str:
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


def _options_to_test(found: Conclusion, name: str, pin: PackageChange) -> str:
    """Returns the flags of a trial of `name`, with one package at its earlier version."""
    settings, commit = found.settings, found.commit(name)
    build = RunSpec({}).replace(
        vllm=target_of(name, found.options),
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
        why_untested = found.why_untested(name) or ""
        notes = [code(shorten(why_untested, 160))] if why_untested else []
        notes += [
            f"in {counted(other.runs, 'run')} also {code(shorten(other.summary, 160))}"
            for other in found.other_failures(name)
            if runs or other.summary not in why_untested
        ]
        note = "; ".join(notes) or (day if build and build.dependencies_as_of else "")
        if runs or len(found.tried) <= _MOST_LISTED:
            rows.append([named(name), f"{shown} of {runs}" if runs else "untestable", note])
    if rows:
        yield folded("All runs", table(["Candidate", "Shows the bug", "Note"], rows))
