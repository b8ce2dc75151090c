"""The check for leaks under load: memory, open files, threads and processes that keep growing."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.analysis.checks.growth import FEWEST_SAMPLES, WARM_UP, Growth, growth_of
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.checks.taken_steps import taken_steps
from harness.analysis.logs.roster import Process
from harness.core.kinds import Kind
from harness.core.recording.format import Event, EventKind, UsageFields
from harness.core.text import megabytes, shorten
from harness.core.verdict import MemoryFigures
from harness.scenario.load import SHORTEST_FOR_GROWTH, CaseLimits
from harness.scenario.steps import SLEEP

_CLEAR_BYTES = 100e6  # of growth that gets a note where there is no limit
_CLEAR_COUNT = 64  # more than a pool of threads or compilers has
_COUNTS = {"files": "open files", "threads": "threads", "processes": "processes"}
_POINTS = 41  # of a plot
_LAG = 2.0  # seconds by which a sample of GPU memory can be old


class _Span(NamedTuple):
    """One pattern, or the whole load."""

    name: str
    start: float
    end: float
    limit: int | None

    @property
    def warm(self) -> float:
        return self.start + WARM_UP * (self.end - self.start)


@dataclass(eq=False)
class _Holder:
    """A process, a GPU or the whole server, with its samples."""

    name: str
    process: Process | None = None
    is_gpu: bool = False
    series: dict[str, dict[float, int]] = field(default_factory=lambda: defaultdict(dict))

    def within(self, what: str, start: float, end: float) -> dict[float, int]:
        return {time: value for time, value in self.series[what].items() if start <= time <= end}

    def growth(self, what: str, span: _Span) -> Growth | None:
        samples = self.within(what, span.warm, span.end)
        is_enough = len(samples) >= FEWEST_SAMPLES
        return growth_of(list(samples), list(samples.values())) if is_enough else None

    def memory_growth(self, span: _Span) -> Growth | None:
        """Pages that were mapped before and are only now touched fill a cache or a ring."""
        used, mapped = self.growth("memory", span), self.growth("mapped", span)
        if used and mapped:
            return used._replace(lasting=min(used.lasting, mapped.total))
        return used


def leak_problems(run: RecordedRun) -> list[Problem]:
    """Finds growth beyond `memory_growth`, and a limit that could not be checked."""
    spans = [span for span in _spans(run) if span.limit]
    holders = _holders(run) if spans else []
    problems = [problem for span in spans for problem in _undecided(run, holders, span)]
    return problems + [problem for span in spans for problem in _leaks(run, holders, span)]


def growth_notes(run: RecordedRun) -> list[str]:
    """Says what has grown clearly without a limit, and what a limit has excused."""
    spans, holders = _spans(run), _holders(run)
    # Each leak once, since a pattern is part of the whole load. A failure needs no note.
    first: dict[str, str | None] = {}
    limited = [span for span in spans if span.limit]
    free = [span for span in spans[:-1] if not span.limit] if limited else spans[::-1]
    for span in limited + free:
        for leak in _leaks(run, holders, span, spans[-1].limit or _CLEAR_BYTES):
            note = f"{leak.message}; with limits.memory_growth on {span.name} this can fail"
            first.setdefault(leak.message.partition(" gained ")[0], None if span.limit else note)
    notes = [note for note in first.values() if note][:4]
    for span in spans:
        for holder in holders if span.limit else ():
            growth = holder.memory_growth(span)
            if growth and span.limit and growth.lasting <= span.limit < growth.total:
                notes.append(
                    f"{holder.name} grew by {megabytes(growth.total)} during {span.name}, but "
                    "as a cache does that fills once: in one step, until it was level, or within "
                    "memory that it had mapped before"
                )
    return notes


def unchecked(run: RecordedRun) -> list[str]:
    """Names the limit on growth, if a known failure kept its load from ending well."""
    asked = [run.scenario_keys.get("limits"), *(load.limits.memory_growth for load in run.loads)]
    is_checked = sum(map(bool, asked)) <= sum(bool(span.limit) for span in _spans(run))
    return [] if is_checked else ["the growth of memory"]


def memory_figures(run: RecordedRun) -> list[MemoryFigures]:
    """Returns the course of each of vLLM's own processes and each GPU over the whole load."""
    spans, figures = _spans(run), []
    if not (spans and _is_long_enough(whole := spans[-1])):
        return []
    limits = [span.limit for span in spans if span.limit]
    for holder in _holders(run):
        if not (growth := holder.memory_growth(whole)):
            continue
        is_helper = holder.process and not holder.process.is_vital
        if is_helper and growth.lasting <= min([_CLEAR_BYTES, *limits]):
            continue
        samples = holder.within("memory", whole.start, whole.end)
        times, seconds = list(samples), whole.end - whole.start
        moments = (whole.start + seconds * n / (_POINTS - 1) for n in range(_POINTS))
        shown = [samples[times[max(0, bisect_right(times, moment) - 1)]] for moment in moments]
        rate = round(growth.lasting / growth.seconds)
        figures.append(
            MemoryFigures(holder.name, round(growth.lasting), rate, round(seconds, 1), shown)
        )
    return figures


def _spans(run: RecordedRun) -> list[_Span]:
    """Returns each pattern that has ended, and last the whole load as far as it got."""
    spans = []
    for done in run.recording.all(EventKind.PATTERN_DONE):
        if done.fields.get("code", 0) == 0 and run.entrypoint == "serve":
            load = run.loads[done.fields["pattern"]]
            start, limit = done.time - done.fields["seconds"], load.limits.memory_growth
            spans.append(_Span(f"the {load.pattern} load", start, done.time, limit))
    if not spans:
        return []
    whole = CaseLimits.model_validate(run.scenario_keys.get("limits", {})).memory_growth
    is_whole = len(spans) == len(run.loads)  # or it has failed, and is too short for that reason
    return [*spans, _Span("the load", spans[0].start, spans[-1].end, whole if is_whole else None)]


def _is_long_enough(span: _Span) -> bool:
    return span.end - span.start >= SHORTEST_FOR_GROWTH


def _holders(run: RecordedRun) -> list[_Holder]:
    server = _Holder("the server")
    holders: dict[object, _Holder] = {None: server}
    for sample in _samples(run):
        server.series["processes"][sample.time] = len(sample.fields["processes"])
        for usage in sample.fields["processes"]:
            process = run.roster.get(usage["node"], usage["pid"])
            if process not in holders:
                holders[process] = _Holder(_name(run, process), process)
            for what, value in usage.items():
                if what not in ("node", "pid") and isinstance(value, int):
                    holders[process].series[what][sample.time] = value
        for uuid, used in sample.fields["gpus"].items():
            if uuid not in holders:
                holders[uuid] = _gpu(run, uuid)
            holders[uuid].series["memory"][sample.time] = used
    return list(holders.values())


def _samples(run: RecordedRun) -> list[Event[UsageFields]]:
    # What a sleep gives back comes again, which is no growth.
    sleeps = [one for one in taken_steps(run) if one.step.name == SLEEP]
    gaps = [(one.began, one.back.answered + _LAG if one.back else math.inf) for one in sleeps]
    samples = (
        e for e in run.recording.all(EventKind.USAGE) if run.ready <= e.time <= run.load_done
    )
    return [e for e in samples if not any(start <= e.time <= end for start, end in gaps)]


def _name(run: RecordedRun, process: Process) -> str:
    label = run.roster.label(process)
    is_named = process.is_vital or not process.titles
    return label if is_named else f"{label} ({shorten(process.titles[-1], 60)})"


def _gpu(run: RecordedRun, uuid: str) -> _Holder:
    index = next(gpu["index"] for gpu in run.manifest["gpus"] if gpu["uuid"] == uuid)
    ranks = {
        run.roster.get(user["node"], user["pid"])
        for event in run.recording.all(EventKind.GPU_PROCESSES)
        for user in event.fields["processes"]
        if user["gpu"] == uuid and "pid" in user
    }
    rank = ranks.pop() if len(ranks) == 1 else None
    return _Holder(f"GPU {index}" + (f" ({run.roster.label(rank)})" if rank else ""), rank, True)


def _undecided(run: RecordedRun, holders: list[_Holder], span: _Span) -> Iterator[Problem]:
    if not _is_long_enough(span):
        why = f"{span.name} took {span.end - span.start:.1f} s of the {SHORTEST_FOR_GROWTH:g} s"
        why += " that it needs; make it longer"
    elif lacking := _unsampled(run, holders, span):
        why = f"{span.name} has too few samples of {', '.join(lacking)}"
    else:
        return
    message = f"memory_growth is not checked: {why}"
    yield Problem(Kind.MACHINE, span.end, message, is_machine=True, is_unchecked=True)


def _unsampled(run: RecordedRun, holders: list[_Holder], span: _Span) -> list[str]:
    measured = [holder for holder in holders if holder.growth("memory", span)]
    processes = {holder.process for holder in measured if not holder.is_gpu}
    if not processes:
        return ["vLLM's processes"]
    processes |= {exit.process for exit in run.detector.exits if exit.time < span.end}
    lacking = [run.roster.label(rank) for rank in run.roster.holders if rank not in processes]
    has_gpus = sum(holder.is_gpu for holder in measured) == len(run.manifest["gpus"])
    return lacking if has_gpus else [*lacking, "a GPU"]


def _leaks(
    run: RecordedRun, holders: list[_Holder], span: _Span, clear: float = _CLEAR_BYTES
) -> list[Problem]:
    """Returns the leaks of memory, the fastest first, and then the others."""
    if not _is_long_enough(span):
        return []
    # A helper that has ended, such as a compiler, has given everything back.
    last = max(holders[0].series["processes"], default=None)
    holders = [
        h for h in holders if not h.process or h.process.is_vital or last in h.series["memory"]
    ]
    grown = [(growth, h) for h in holders if (growth := h.memory_growth(span))]
    problems = []
    for growth, holder in sorted(grown, key=lambda pair: -pair[0].lasting):
        if growth.lasting > (span.limit or clear):
            message = (
                f"{_memory_of(run, holder)} keeps growing; {holder.name} gained "
                f"{megabytes(growth.lasting / growth.seconds)}/s during {span.name}, "
                f"{megabytes(growth.lasting)} in {growth.seconds:.0f} s after the warm-up"
            )
            message += f", above the limit of {megabytes(span.limit)}" if span.limit else ""
            problems.append(_leak(span, message, holder))
    for holder in holders:
        for what, name in _COUNTS.items():
            if (growth := holder.growth(what, span)) and _stays(holder, what, span, growth):
                message = (
                    f"the number of {name} keeps growing; {holder.name} gained "
                    f"{growth.lasting / growth.seconds:.2g} a second during {span.name}, "
                    f"{growth.lasting:.0f} in {growth.seconds:.0f} s after the warm-up"
                )
                problems.append(_leak(span, message, holder))
    return problems


def _stays(holder: _Holder, what: str, span: _Span, growth: Growth) -> bool:
    """A queue that grows has a socket for each request, which the idle server has closed."""
    samples = holder.series[what]
    first = min(holder.within(what, span.warm, span.end).values())
    return min(growth.lasting, samples[max(samples)] - first) > _CLEAR_COUNT


def _leak(span: _Span, message: str, holder: _Holder) -> Problem:
    return Problem(Kind.RESOURCE_LEAK, span.end, message, holder.process)


def _memory_of(run: RecordedRun, holder: _Holder) -> str:
    """These words are the signature, so they name no rank, rate or pattern."""
    if holder.is_gpu or not holder.process:
        return "GPU memory"
    if holder.process.holds_rank:
        return "a rank's host memory"
    labels = {"engine": "an engine", "api-server": "an API server", "launcher": "an API server"}
    role = run.roster.label(holder.process).rstrip("0123456789")
    return f"{labels.get(role, 'a helper process')}'s memory"
