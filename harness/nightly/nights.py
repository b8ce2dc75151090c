"""Which runs make up one night, and each case's nights, apart for each setting."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

from harness.analysis.reports.metric import Metric
from harness.core.errors import UsageError
from harness.core.recording.format import INDEX
from harness.core.verdict import Failure
from harness.nightly.observation import Observation, RecordedBuild, median_figures, observations_of
from harness.nightly.runs import Run, in_order, is_run, read_run, runs_in
from harness.nightly.setting import Setting

_SHARDS_START_WITHIN = timedelta(hours=12)


@dataclass(eq=False)
class Night:
    """The runs that are reported together, such as the shards and retries of one CI job."""

    runs: list[Run]  # oldest first; none if tonight's never began

    @property
    def started(self) -> datetime:
        return self.runs[0].started

    @property
    def id(self) -> str | None:
        return next((run.index.night for run in self.runs if run.index.night), None)

    @cached_property
    def day(self) -> str:
        return f"{self.started:%Y-%m-%d %H:%M}"

    @cached_property
    def observations(self) -> list[Observation]:
        return [seen for run in self.runs for seen in observations_of(run)]


def as_nights(runs: Iterable[Run]) -> list[Night]:
    """Groups runs into nights, oldest first."""
    nights: list[Night] = []
    open_nights: dict[str | int, Night] = {}  # by id, or else by the number of shards
    for run in in_order(runs):
        key = run.index.night or (run.index.shard.count if run.index.shard else 0)
        night = open_nights.get(key)
        if night is None or not (run.index.night or _is_another_shard_of(run, night)):
            nights.append(night := Night([]))
            open_nights[key] = night
        night.runs.append(run)
    return nights


def tonight_and_before(
    results: Path, folders: Sequence[Path], night_id: str | None
) -> tuple[Night, list[Night]]:
    """Returns the night to report on, and the nights before it.

    Tonight is the runs in `folders` and those with `night_id`, or else the latest night.
    """
    stored = runs_in(results)
    named = [run for folder in folders for run in night_in(folder, night_id).runs]
    named = list({_identity(run): run for run in named}.values())
    # A shard may have been copied into the results, and is still one run.
    copies = set(map(_identity, named))
    runs = [*named, *(run for run in stored if _identity(run) not in copies)]
    nights = as_nights(runs)
    if night_id and (others := [run for run in named if run.index.night not in (None, night_id)]):
        raise UsageError(f"{others[0].folder} is of the night {others[0].index.night}")
    if named or night_id:
        # With the night's earlier tries, so that a re-run cannot hide what they found.
        ids = {night_id, *(run.index.night for run in named)} - {None}
        tonight = Night(in_order(r for r in runs if r in named or r.index.night in ids))
    else:
        tonight = max(nights, key=lambda night: night.runs[-1].started, default=Night([]))
    if not tonight.runs:
        return tonight, nights
    earlier = [night for night in nights if night.started < tonight.started]
    return tonight, [night for night in earlier if not {*night.runs} & {*tonight.runs}]


def night_in(folder: Path, night_id: str | None = None) -> Night:
    """Reads the folder of a run, or a folder that holds the runs of one night."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: there is no such folder")
    if is_run(folder):
        if (run := read_run(folder.resolve())).index.comparison:
            raise UsageError(f"{folder} compares two vLLMs; its report is its comparison.md")
        return Night([run])
    nights = as_nights(runs_in(folder.resolve()))
    if night_id and any(night.id for night in nights):  # such as a shard's results, history and all
        return next((night for night in nights if night.id == night_id), Night([]))
    if len(nights) > 1:
        raise UsageError(f"{folder} holds the runs of {len(nights)} nights; name those of one")
    if not nights:
        raise UsageError(f"{folder} is not the folder of a run: it has no {INDEX}")
    return nights[0]


def _is_another_shard_of(run: Run, night: Night) -> bool:
    taken = {None, *(other.index.shard for other in night.runs)}
    return run.index.shard not in taken and run.started - night.started < _SHARDS_START_WITHIN


def _identity(run: Run) -> object:
    """Returns what a run has in common with a copy of it in another folder."""
    return (run.index.started, run.index.shard) if run.index.started else run.name


@dataclass(eq=False)
class Point:
    """The attempts at one case in one night, with one setting and one vLLM."""

    night: Night
    attempts: list[Observation]

    @cached_property
    def runs(self) -> list[Observation]:
        """The attempts that passed or failed, and so say something about vLLM."""
        return [seen for seen in self.attempts if seen.verdict.has_run]

    @cached_property
    def passes(self) -> list[Observation]:
        return [seen for seen in self.runs if seen.has_passed]

    @cached_property
    def failures(self) -> list[Observation]:
        return [seen for seen in self.runs if seen.has_failed]

    @cached_property
    def figures(self) -> dict[Metric, float]:
        """The speed of the attempts that passed."""
        return median_figures(self.passes)

    @property
    def last(self) -> Observation:
        return (self.runs or self.attempts)[-1]

    @property
    def case(self) -> str:
        return self.last.case

    @property
    def setting(self) -> Setting | None:
        return self.last.setting

    @property
    def device(self) -> str | None:
        return self.setting.device if self.setting else None

    @property
    def build(self) -> RecordedBuild | None:
        return self.last.build

    def showing(self, failure: Failure) -> list[Observation]:
        """Returns the attempts that had this failure."""
        return [seen for seen in self.failures if seen.cause_like(failure)]


def points_of(night: Night) -> list[Point]:
    """Groups a night's attempts by case, setting and vLLM.

    A skip or an error joins an attempt that ran: one of its own run, or else a later rerun.
    """
    by_case: dict[str, list[Observation]] = defaultdict(list)
    for seen in night.observations:
        by_case[seen.case].append(seen)
    points = []
    for attempts in by_case.values():
        groups: dict[object, list[Observation]] = defaultdict(list)
        for number, seen in enumerate(attempts):
            lead = seen if seen.verdict.has_run else _lead(seen, attempts, number)
            groups[lead.setting, lead.build].append(seen)
        points += [Point(night, group) for group in groups.values()]
    return points


def _lead(seen: Observation, attempts: list[Observation], number: int) -> Observation:
    """Returns the attempt that makes up for a skip or an error, or else `seen` itself."""
    own = [other for other in attempts if other.run is seen.run]
    for other in (*own, *attempts[number:]):
        if other.verdict.has_run and (other.run is seen.run or _is_rerun(other, seen)):
            return other
    return seen


def _is_rerun(later: Observation, seen: Observation) -> bool:
    """Tells whether `later` repeats `seen`. A run on another device or vLLM does not."""
    if seen.setting and later.setting and seen.setting.device != later.setting.device:
        return False
    if later.build and later.build.patches and not seen.build:
        return False
    return not (seen.build and later.build) or seen.build.channel == later.build.channel


class History:
    """The nights before tonight, indexed by case and by setting."""

    def __init__(self, nights: Iterable[Night]) -> None:
        self.nights = list(nights)
        self.points = {night: points_of(night) for night in self.nights}
        self._by_case: dict[str, list[Point]] = defaultdict(list)
        self._by_setting: dict[Setting, list[Point]] = defaultdict(list)
        for points in self.points.values():
            for point in points:
                self._by_case[point.case].append(point)
                if point.setting and point.runs:
                    self._by_setting[point.setting].append(point)

    def named(self, case: str) -> list[Point]:
        """Returns all of a case's points, in any setting, including those where it did not run."""
        return self._by_case.get(case, [])

    def like(self, point: Point, cases_tonight: Collection[str]) -> list[Point]:
        """Returns the case's earlier points in the same setting, also those under a former name."""
        same = self._by_setting.get(point.setting, []) if point.setting else []
        own = [other for other in same if other.case == point.case]
        renamed = [other for other in same if other.case not in cases_tonight]
        return [p for p in renamed if not own or p.night.started < own[0].night.started] + own
