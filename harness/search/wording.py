"""A bisection's outcome in a sentence, and what to do next. Both are Markdown."""

from collections.abc import Iterator

from harness.report.markdown import code
from harness.search.conclusion import Conclusion
from harness.search.strategy import Outcome
from harness.search.trial import IF_STRICT, Result
from harness.targets.names import COMMUNITY, release_of, short
from harness.text import counted, percent_sure, shorten

_MOST_WARNED_OF = 4


def named(name: str | None) -> str:
    return code(short(name or ""))


def percent(chance: float) -> str:
    return f"{percent_sure(chance)}%"


def headline(found: Conclusion) -> str:
    finding, is_fix = found.finding, found.question.find_fix
    what = f"first {'fixed' if is_fix else 'bad'} {finding.row.kind}"
    good_end, bad_end, suspects = finding.names[0], finding.names[-1], found.suspects
    match found.outcome:
        case Outcome.FOUND if finding.row.kind == "commit" and release_of(found.culprit or ""):
            return f"The change is in the last commit of {named(found.culprit)}, or in its build"
        case Outcome.FOUND:
            return f"The {what} is {named(found.culprit)}"
        case Outcome.UNTESTABLE if finding.good_side is None:
            side = "after" if is_fix else "before"
            return f"No good {finding.row.kind} {side} {named(finding.bad_side)} can be tested"
        case Outcome.UNTESTABLE:
            return f"The {what} is one of {len(suspects)}, which cannot be tested apart"
        case Outcome.NOT_REPRODUCED:
            return "The bug does not reproduce"
        case Outcome.GOOD_END_FAILS if not (found.question.good or found.question.versions):
            return f"Even {named(good_end)} has the bug, and nothing lies beyond it"
        case Outcome.GOOD_END_FAILS if not found.counts(bad_end)[0]:
            return f"The good end, {named(good_end)}, fails, and the bad end has not"
        case Outcome.GOOD_END_FAILS:
            return f"The good end, {named(good_end)}, fails too"
        case Outcome.MERGE_BASE:
            older, base = map(named, finding.row.names[:2])
            has = f"{older} has the bug, and its merge base {base} does not"
            return has if is_fix else f"The merge base {base} has the bug, though {older} does not"
        case Outcome.BAD_END_UNTESTABLE:
            return f"The bad end, {named(bad_end)}, cannot be tested"
        case Outcome.ERROR:
            return "Errors of the machine stopped the search"
        case Outcome.OUT_OF_BUDGET:
            if not found.bug:
                return "The budget ran out before the bug showed"
            return f"The budget ran out with {counted(len(suspects), 'candidate')} left"


def failures_of_the_good(found: Conclusion) -> Iterator[tuple[str, str, str]]:
    """The candidate, in how many of its runs, and the failure, as plain text."""
    for name in found.good_but_failing:
        runs = counted(sum(trial.candidate == name for trial in found.runs), "run")
        yield from ((name, f"{x.runs} of {runs}", x.summary) for x in found.other_failures(name))


def warnings(found: Conclusion) -> Iterator[str]:
    """What a reader must know before blaming the culprit."""
    if found.is_replay:
        yield "Nothing was run now: this is from an earlier search. `--fresh` starts anew."
    failures = sorted(failures_of_the_good(found), key=lambda x: x[2].startswith(IF_STRICT))
    for name, share, summary in failures[:_MOST_WARNED_OF]:
        how = f"fails in another way in {share}"
        yield f"{named(name)} counts as good, but {how}: {_reason(summary)}"
    if more := failures[_MOST_WARNED_OF:]:
        yield f"Good candidates have {counted(len(more), 'more failure')}; see all runs below."
    near, first = found.bug, found.first_bug
    if found.finding.bad_side and near and first:
        if (near.signature or near.summary) != (first.signature or first.summary):
            yield (
                "This may be another bug than the one at the bad end, which was "
                f"{_reason(first.summary)}. `--error` tells failures apart by their text."
            )
        elif near.check and first.check and near.check != first.check:
            yield f"The error comes in {near.check} here, and in {first.check} at the bad end."
    if found.changes and found.finding.row.kind == "commit":
        packages = counted(len(found.changes), "other package")
        yield f"{packages} changed at the same point, so the cause may not be in vLLM; see below."


def remarks(found: Conclusion) -> Iterator[str]:
    finding, question = found.finding, found.question
    good_end, bad_end = finding.names[0], finding.names[-1]
    if question.good and not found.counts(good_end)[1] and (trouble := found.trouble(good_end)):
        yield f"The good end, {named(good_end)}, could not be checked: {_reason(trouble)}"
    match found.outcome:
        case Outcome.NOT_REPRODUCED:
            yield from _not_reproduced(found)
        case Outcome.GOOD_END_FAILS if not found.counts(bad_end)[0]:
            yield "Are the ends swapped? `--find-fix` searches for a fix."
        case Outcome.GOOD_END_FAILS if found.bug and "the shell" in found.bug.summary:
            yield "The command itself could not be started; check its name and its path."
        case Outcome.GOOD_END_FAILS if question.good:
            yield "Leave `--good` out to walk on until a candidate passes."
        case Outcome.MERGE_BASE if question.find_fix:
            yield "So the bug came in on that release's own branch."
        case Outcome.MERGE_BASE:
            yield (
                "So the bug is older, and that release's branch mended it. To find where it began, "
                f"search with {code(f'--bad {finding.row.names[1]}')} and without `--good`."
            )
        case Outcome.BAD_END_UNTESTABLE:
            yield f"The reason: {_reason(found.trouble(bad_end) or '')}"
        case Outcome.ERROR:
            last = [t for t in found.journal.trials if t.result is Result.ERROR][-1]
            yield f"The last, on {named(last.candidate)}: {_reason(last.reason)}"
            yield "They count as no evidence. The same command goes on from here."
            is_official = release_of(last.candidate) and not last.candidate.startswith(COMMUNITY)
            if is_official and "/cpu/" in last.reason:
                yield "Ends such as `community-cpu:0.19.1` use a third party's builds for the CPU."
        case Outcome.OUT_OF_BUDGET:
            yield "The same command goes on from here, with more `--max-runs` or `--max-time`."
        case Outcome.FOUND if finding.row.kind == "release" and not question.repo:
            yield "To narrow this to a commit, add `--repo` with a clone of vLLM."


def _not_reproduced(found: Conclusion) -> Iterator[str]:
    finding, question = found.finding, found.question
    bad_end = finding.names[-1]
    clean = found.counts(bad_end)[1]
    if question.sample:
        sampled = sum(found.counts(name)[1] for name in finding.names[1:-1])
        yield (
            f"Neither {named(bad_end)} nor {counted(sampled, 'run')} on the "
            f"{counted(len(finding.names) - 2, 'commit')} before it showed it. "
            "A larger `--sample` goes on from here."
        )
        return
    did = "did not show it in" if found.other_failures(bad_end) else "passed"
    yield (
        f"{named(bad_end)} {did} {counted(clean, 'run')}, which rules out a bug that shows in "
        f"at least {found.min_rate:.0%} of runs. A lower `--min-rate` goes on from here."
    )
    if question.good and not question.find_fix and finding.row.kind != "version":
        more = "`--sample 16`" + ("" if question.repo else " and `--repo` with a clone of vLLM")
        yield f"A bug can come and go on main between two ends. To look for it there, add {more}."


def _reason(text: str) -> str:
    return code(shorten(text, 600))
