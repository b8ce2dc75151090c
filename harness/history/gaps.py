"""What a night left out: shards, the ends of runs, and cases. None of it may look green."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness.history.changes import Change, State
from harness.history.nights import Night
from harness.history.runs import Run, Shard
from harness.history.series import History, Point
from harness.judge.verdict import Outcome
from harness.text import counted, shorten


def run_problems(night: Night) -> Iterator[str]:
    shards = {run.index.shard for run in night.runs if run.index.shard}
    for count in sorted({shard.count for shard in shards}):
        missing = [n for n in range(1, count + 1) if Shard(index=n, count=count) not in shards]
        if len(missing) == 1:
            yield f"Shard {missing[0]} of {count} is missing"
        elif missing:
            yield f"Shards {shorten(', '.join(map(str, missing)), 200)} of {count} are missing"
    for run in night.runs:
        if run.damage:
            yield f"The index of the run {run} cannot be read: {run.damage}"
        elif not run.has_ended and not _was_done_again(run, night):
            yield f"The run {run} did not end"


def run_warnings(night: Night) -> Iterator[str]:
    for run in night.runs:
        if not (run.has_ended or run.damage) and _was_done_again(run, night):
            yield f"The run {run} did not end, and a later one took its place"
    runs: dict[str, dict[str, None]] = defaultdict(dict)
    for seen in night.observations:
        if build := seen.build:
            image = f" ({build.image.partition('@')[2][:19]})" if build.image else ""
            shard = seen.run.index.shard
            runs[f"{build}{image}"][f"shard {shard}" if shard else seen.run.name] = None
    if len(runs) > 1:
        each = "; ".join(f"{build} in {', '.join(where)}" for build, where in runs.items())
        yield f"Different vLLMs ran: {each}"


def cases_in_two_shards(night: Night) -> list[str]:
    """Shards that split the catalogue in different ways also leave cases out."""
    owners: dict[tuple[str, int], set[int]] = defaultdict(set)
    for run in night.runs:
        if shard := run.index.shard:
            for case in run.index.selected:
                owners[case, shard.count].add(shard.index)
    return [case for (case, _), indices in owners.items() if len(indices) > 1]


def cases_in_no_shard(night: Night) -> list[str]:
    meant = (case for run in night.runs for case in run.index.in_all_shards or ())
    taken = {case for run in night.runs for case in run.index.selected}
    return [case for case in dict.fromkeys(meant) if case not in taken]


def never_attempted(night: Night) -> Iterator[Change]:
    owed: dict[str, Run] = {}
    for run in night.runs:
        owed |= dict.fromkeys(run.index.selected, run)
        for listed in run.index.attempts:
            owed.pop(listed.case, None)
    for case, run in owed.items():
        yield Change(case, State.NOT_RUN, reason=f"selected in {run}, but never attempted")


def not_run(point: Point, history: History) -> Change:
    """Of a case that was skipped, or had only errors."""
    is_skipped = point.last.verdict.outcome is Outcome.SKIPPED
    reason = f"{'skipped' if is_skipped else 'error'}: {point.last.headline}"
    change = Change(point.case, State.NOT_RUN, point, reason=reason)
    everywhere = history.named(point.case)
    here = [p for p in everywhere if p.device == point.device or None in (p.device, point.device)]
    # A first night on the CPU may be one that has lost all its GPUs.
    before = here or everywhere
    if ran := [other for other in before if other.runs]:
        change.earlier = [other for other in ran if other.setting == ran[-1].setting]
        change.is_red = is_skipped and not _is_acknowledged(point, before, ran[-1])
        change.notes.append(_last_word(ran[-1]))
    return change


def no_longer_selected(history: History, tonight: Night, cases: set[str]) -> Iterator[Change]:
    """Those of the night before, which a run by hand is not. That they are gone is said once."""
    of_a_job = [night for night in history.nights if night.id and tonight.id]
    points = history.points[(of_a_job or history.nights)[-1]] if history.nights else []
    for point in {point.case: point for point in points if point.runs}.values():
        if point.case not in cases:
            earlier = [p for p in history.named(point.case) if p.setting == point.setting]
            reason, notes = "in none of tonight's runs", [_last_word(point)]
            change = Change(point.case, State.NOT_RUN, None, earlier, reason=reason, notes=notes)
            change.is_red = bool(of_a_job) and any(not s.verdict.expected for s in point.failures)
            yield change


def error_problems(points: Sequence[Point]) -> Iterator[str]:
    """Only a later attempt makes up for an error."""
    verdicts = [point.attempts[-1].verdict for point in points]
    unproven = sum(verdict.is_unproven for verdict in verdicts)
    if errors := sum(verdict.outcome is Outcome.ERROR for verdict in verdicts) - unproven:
        yield f"{counted(errors, 'case')} ended in an error of the machine"
    if unproven:
        yield f"{counted(unproven, 'case')} stayed unproven on a vLLM newer than those checked"


def _is_acknowledged(point: Point, before: Sequence[Point], last_run: Point) -> bool:
    """The skip has been reported, and the scenario's `requires` has changed since it ran."""
    since = before[before.index(last_run) + 1 :]
    was_reported = any(other.last.verdict.outcome is Outcome.SKIPPED for other in since)
    requirements = (point.last.requirements, last_run.last.requirements)
    return was_reported and None not in requirements and requirements[0] != requirements[1]


def _last_word(point: Point) -> str:
    where = f" ({point.setting.hardware})" if point.setting else ""
    outcome = "failed" if point.failures else "passed"
    return f"It last ran on {point.night.day}{where}, and {outcome}"


def _was_done_again(run: Run, night: Night) -> bool:
    return any(
        later.has_ended
        and later.index.shard == run.index.shard
        and {*later.index.selected} >= {*run.index.selected}
        for later in night.runs[night.runs.index(run) + 1 :]
        if run.index.selected
    )
