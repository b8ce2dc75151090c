"""All that a report says of one night: changes, what was left out, and trends in speed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from harness.analysis.reports.metric import Metric
from harness.core.kinds import Kind
from harness.core.text import counted, shorten
from harness.core.verdict import Outcome
from harness.nightly.changes import WINDOW, CaseChange, State, change_of
from harness.nightly.culprits import FailureGroup, failure_groups
from harness.nightly.nights import History, Night, Point, points_of
from harness.nightly.observation import median_figures
from harness.nightly.runs import Run, Shard
from harness.nightly.slowdowns import (
    LEAST_SAMPLES,
    MAD_TO_SIGMA,
    Slowdown,
    SlowdownLimit,
    least_difference,
    slowdowns_in,
)

_LEAST_FACTOR = 1.1
_FACTOR_WITHOUT_SPREAD = 1.25


@dataclass(frozen=True)
class Trend:
    """One metric of one case: tonight's value beside those of earlier nights."""

    case: str
    metric: Metric
    samples: list[float]  # before tonight, oldest first
    value: float | None  # tonight's
    usual: tuple[float, float] | None  # None while there are too few samples

    @property
    def median(self) -> float:
        return median(self.samples)

    @property
    def is_unusual(self) -> bool:
        return bool(self.value and self.usual and not self.usual[0] <= self.value <= self.usual[1])

    @property
    def ratio(self) -> float:
        return (self.value or self.median) / self.median

    @property
    def is_worse(self) -> bool:
        return (self.ratio < 1) == (self.metric.name == "throughput")


@dataclass
class NightReport:
    """Everything that is reported of one night. The modules in `formats` render it."""

    tonight: Night
    history: History
    is_pair: bool  # two runs are compared, and nothing else is known
    max_slowdown: SlowdownLimit | None = None
    changes: list[CaseChange] = field(default_factory=list)
    groups: list[FailureGroup] = field(default_factory=list)
    trends: dict[CaseChange, list[Trend]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # each keeps the night from being green
    warnings: list[str] = field(default_factory=list)

    @property
    def has_run_any(self) -> bool:
        return any(seen.verdict.has_run for seen in self.tonight.observations)

    @property
    def exit_code(self) -> int:
        if self.has_run_any and any(change.is_red for change in self.changes):
            return 1
        return 3 if self.problems else 0

    @property
    def counts(self) -> dict[State, int]:
        counts = Counter(change.state for change in self.changes)
        return {state: counts[state] for state in State}

    @property
    def builds(self) -> list[str]:
        return list(dict.fromkeys(str(s.build) for s in self.tonight.observations if s.build))

    @property
    def shifts(self) -> list[Trend]:
        """The trends that are outside their usual range tonight, the worst first."""
        unusual = [t for found in self.trends.values() for t in found if t.is_unusual]
        return sorted(unusual, key=lambda t: (not t.is_worse, -max(t.ratio, 1 / t.ratio)))

    def having(self, state: State) -> list[CaseChange]:
        return [change for change in self.changes if change.state is state]


def report_of(
    tonight: Night,
    earlier: Sequence[Night],
    is_pair: bool = False,
    max_slowdown: SlowdownLimit | None = None,
) -> NightReport:
    """Compares tonight with the earlier nights. With `is_pair`, only two runs are compared."""
    report = NightReport(tonight, History(earlier), is_pair, max_slowdown)
    points = points_of(tonight)
    unattempted = list(never_attempted(tonight))
    cases = {point.case for point in points} | {change.case for change in unattempted}
    channels: dict[str, set[str]] = {case: set() for case in cases}
    for point in points:
        if point.build:
            channels[point.case].add(point.build.channel)
    for point in points:
        if point.runs:
            _add_run(report, point, cases, has_several_channels=len(channels[point.case]) > 1)
        else:
            report.changes.append(not_run(point, report.history))
    renamed = {other.case for change in report.changes for other in change.earlier}
    gone = list(no_longer_selected(report.history, tonight, cases | renamed))
    unowned = cases_in_no_shard(tonight)
    for change in gone:
        if change.case in unowned:  # it is still selected, and its shard may be yet to come
            change.is_red, change.reason = False, "selected, but in none of tonight's shards"
    order = list(State)
    report.changes += unattempted + gone
    report.changes.sort(key=lambda c: (order.index(c.state), not c.is_red, c.case))
    report.groups = failure_groups(report.changes)

    if not report.has_run_any:
        report.problems.append("Nothing ran" if tonight.runs else "Nothing ran: there is no run")
    report.problems += [*run_problems(tonight), *error_problems(points)]
    if unattempted:
        report.problems.append(f"{counted(len(unattempted), 'selected case')} had no attempt")
    report.warnings += run_warnings(tonight)
    if twice := cases_in_two_shards(tonight):
        split = f"The shards did not split the cases alike: {twice[0]} is in more than one"
        if gone:
            report.problems.append(split)
        else:
            report.warnings.append(split)
    if unowned:
        report.problems.append(f"No shard had {shorten(', '.join(unowned), 200)}")
    if damaged := [run for night in earlier for run in night.runs if run.damage]:
        lost = counted(len(damaged), "earlier run")
        report.warnings.append(f"History lacks {lost} without a readable index, last {damaged[-1]}")
    return report


def _add_run(
    report: NightReport, point: Point, cases: set[str], has_several_channels: bool
) -> None:
    """Adds the state and the trends of a case that ran tonight."""
    earlier = report.history.like(point, cases)
    # A release and a nightly that run side by side each have their own history.
    if has_several_channels and point.build:
        earlier = [p for p in earlier if p.build and p.build.channel == point.build.channel]
    change = change_of(point, earlier)
    ran = (p for p in reversed(report.history.named(point.case)) if p.runs and p.setting)
    other = None if earlier else next(ran, None)
    if other and other.setting and point.setting and other.setting != point.setting:
        outcome = "failed" if other.failures else "passed"
        what = f"another {' and '.join(point.setting.differences(other.setting))}"
        change.notes.append(f"No history: it {outcome} on {other.night.day}, but with {what}")
    if report.max_slowdown and not point.failures:
        _judge_speed(change, list(slowdowns_in([*earlier, point], report.max_slowdown)))
    report.changes.append(change)
    report.trends[change] = list(trends(point, earlier, report.is_pair))


def _judge_speed(change: CaseChange, slowdowns: list[Slowdown]) -> None:
    """Makes a case that passed red, if any of its figures has stayed too slow."""
    if not slowdowns:
        return
    if change.state is not State.PASSED:
        change.notes.append(f"Apart from its speed, it is {change.state.words}")
    change.state, change.is_red, change.slowdowns = State.TOO_SLOW, True, slowdowns
    change.streak = max((slowdown.points for slowdown in slowdowns), key=len)
    before = change.earlier[: change.earlier.index(change.streak[0])]
    change.last_good = next(point for point in reversed(before) if point.passes)
    change.failure = change.rate = None


def run_problems(night: Night) -> Iterator[str]:
    """Yields the missing shards and the unfinished runs. Each keeps the night from being green."""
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
    """Yields what is odd about the night's runs, but leaves it green."""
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
    """Finds cases that several shards selected, a sign that other cases were left out."""
    owners: dict[tuple[str, int], set[int]] = defaultdict(set)
    for run in night.runs:
        if shard := run.index.shard:
            for case in run.index.selected:
                owners[case, shard.count].add(shard.index)
    return [case for (case, _), indices in owners.items() if len(indices) > 1]


def cases_in_no_shard(night: Night) -> list[str]:
    selected_overall = (case for run in night.runs for case in run.index.in_all_shards or ())
    taken = {case for run in night.runs for case in run.index.selected}
    return [case for case in dict.fromkeys(selected_overall) if case not in taken]


def never_attempted(night: Night) -> Iterator[CaseChange]:
    """Yields the cases that a run selected, and that neither it nor a later run attempted."""
    pending: dict[str, Run] = {}
    for run in night.runs:
        pending |= dict.fromkeys(run.index.selected, run)
        for listed in run.index.attempts:
            pending.pop(listed.case, None)
    for case, run in pending.items():
        yield CaseChange(case, State.NOT_RUN, reason=f"selected in {run}, but never attempted")


def not_run(point: Point, history: History) -> CaseChange:
    """Describes a case that was skipped or had only errors. A new skip makes the night red."""
    is_skipped = point.last.verdict.outcome is Outcome.SKIPPED
    reason = f"{'skipped' if is_skipped else 'error'}: {point.last.headline}"
    change = CaseChange(point.case, State.NOT_RUN, point, reason=reason)
    everywhere = history.named(point.case)
    here = [p for p in everywhere if p.device == point.device or None in (p.device, point.device)]
    # A first night on the CPU may be one that has lost all its GPUs.
    before = here or everywhere
    if ran := [other for other in before if other.runs]:
        change.earlier = [other for other in ran if other.setting == ran[-1].setting]
        change.is_red = is_skipped and not _is_acknowledged(point, before, ran[-1])
        change.notes.append(_last_run_note(ran[-1]))
    return change


def no_longer_selected(history: History, tonight: Night, cases: set[str]) -> Iterator[CaseChange]:
    """Yields the cases that ran the night before and are in none of tonight's runs.

    Each is reported once. If tonight has an id, a run by hand does not count as the night before.
    """
    of_a_job = [night for night in history.nights if night.id and tonight.id]
    points = history.points[(of_a_job or history.nights)[-1]] if history.nights else []
    for point in {point.case: point for point in points if point.runs}.values():
        if point.case not in cases:
            earlier = [p for p in history.named(point.case) if p.setting == point.setting]
            reason, notes = "in none of tonight's runs", [_last_run_note(point)]
            change = CaseChange(
                point.case, State.NOT_RUN, None, earlier, reason=reason, notes=notes
            )
            change.is_red = bool(of_a_job) and any(not s.verdict.expected for s in point.failures)
            yield change


def error_problems(points: Sequence[Point]) -> Iterator[str]:
    """Yields how many cases ended in an error. Only a later attempt makes up for one."""
    verdicts = [point.attempts[-1].verdict for point in points]
    unproven = sum(verdict.is_unproven for verdict in verdicts)
    causes = (verdict.root_cause for verdict in verdicts if verdict.outcome is Outcome.ERROR)
    stopped = [cause is not None and cause.kind is Kind.INTERRUPTED for cause in causes]
    if errors := stopped.count(False) - unproven:
        yield f"{counted(errors, 'case')} ended in an error of the machine"
    if any(stopped):
        yield f"{counted(sum(stopped), 'case')} could not finish before the run was stopped"
    if unproven:
        yield f"{counted(unproven, 'case')} stayed unproven"


def _is_acknowledged(point: Point, before: Sequence[Point], last_run: Point) -> bool:
    """Tells whether a skip was reported before, and `requires` has changed since the case ran."""
    since = before[before.index(last_run) + 1 :]
    was_reported = any(other.last.verdict.outcome is Outcome.SKIPPED for other in since)
    requirements = (point.last.requirements, last_run.last.requirements)
    return was_reported and None not in requirements and requirements[0] != requirements[1]


def _last_run_note(point: Point) -> str:
    where = f" ({point.setting.hardware})" if point.setting else ""
    outcome = "failed" if point.failures else "passed"
    return f"It last ran on {point.night.day}{where}, and {outcome}"


def _was_done_again(run: Run, night: Night) -> bool:
    """Tells whether a later run of the same shard took all of this run's cases and ended."""
    return any(
        later.has_ended
        and later.index.shard == run.index.shard
        and {*later.index.selected} >= {*run.index.selected}
        for later in night.runs[night.runs.index(run) + 1 :]
        if run.index.selected
    )


def trends(point: Point, earlier: Sequence[Point], is_pair: bool) -> Iterator[Trend]:
    """Yields a trend for each metric. A sample is a night, or with `is_pair` an attempt."""
    alike = [p for p in earlier[-3 * WINDOW :] if p.passes][-WINDOW:]
    each_attempt = (median_figures([seen]) for p in alike for seen in p.passes)
    samples: dict[Metric, list[float]] = defaultdict(list)
    for figures in each_attempt if is_pair else (p.figures for p in alike):
        for metric, value in figures.items():
            samples[metric].append(value)
    for metric, values in samples.items():
        has_range = is_pair or len(values) >= LEAST_SAMPLES
        usual = usual_range(metric, values) if has_range else None
        yield Trend(point.case, metric, values, point.figures.get(metric), usual)


def usual_range(metric: Metric, values: Sequence[float]) -> tuple[float, float]:
    """Returns the range outside which a value is reported.

    It comes from the median and the median absolute deviation, on a log scale, which one odd night
    does not move.
    """
    logs = list(map(math.log, values))
    centre, factor = median(logs), _FACTOR_WITHOUT_SPREAD
    if len(values) >= LEAST_SAMPLES:
        sigma = MAD_TO_SIGMA * median(abs(value - centre) for value in logs)
        # Few samples often understate the spread.
        factor = max(_LEAST_FACTOR, math.exp(min(50, sigma * (4 + 30 / len(values)))))
    middle, least = math.exp(centre), least_difference(metric)
    return max(0, min(middle / factor, middle - least)), max(middle * factor, middle + least)
