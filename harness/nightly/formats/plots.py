"""The page's drawings: latencies, memory, a figure from night to night, and a failure in time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.analysis.checks.growth import WARM_UP
from harness.core.kinds import Kind
from harness.core.recording.format import Event, EventKind, ExitFields, RequestEvent, TypedKind
from harness.core.recording.reader import Recording
from harness.core.text import counted, megabytes, signal_name
from harness.core.verdict import Failure, MemoryFigures
from harness.nightly.formats.excerpt import Lane
from harness.nightly.night_report import Trend

_MOST_DOTS = 300
_MOST_MEMORY_PLOTS = 8
_LEAST_MEMORY_SPAN = 100e6  # bytes


_COLUMNS = 400  # marks closer than this would only be drawn over each other
_STOPS = (EventKind.SIGNAL, EventKind.FAULT, EventKind.FINISHED)
_JUDGED_AT: dict[str | None, TypedKind[..., Mapping[str, object]]] = {
    "startup": EventKind.READY,
    "shutdown": EventKind.LEFTOVERS,
}
_LEAST_MAGNIFICATION = 3  # for which a close-up is drawn


class Dot(NamedTuple):
    """One point of a plot."""

    x: float  # percentages, from the left and from the top
    y: float
    kind: str = ""


@dataclass
class Plot:
    """A small chart of latencies, of memory, or of one metric from night to night."""

    title: str
    caption: str
    dots: list[Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    band: tuple[float, float] | None = None  # its top and its height
    has_line: bool = False
    warm_up: float = 0  # the width that is shaded


def round_steps(low: float, high: float, most: int) -> list[float]:
    """Returns round values for the ticks of an axis, which divide it into at most `most` steps."""
    rough = (high - low) / most
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    numbers = range(math.ceil(low / step), math.floor(high / step) + 1)
    return [round(number * step, 9) for number in numbers]


def latency_plots(recording: Recording) -> Iterator[Plot]:
    spawned, requests = recording.first(EventKind.SPAWNED), recording.all(EventKind.REQUEST)
    figures: dict[str, Callable[[RequestEvent], float | None]] = {
        "time to first token": lambda request: request.fields.get("first_token_seconds"),
        "inter-token latency": _between_tokens,
        "whole request": lambda request: request.fields.get("seconds"),
    }
    for title, figure in figures.items():
        points = [
            (r.time - (spawned.time if spawned else 0), value, bool(r.fields.get("error")))
            for r in requests
            if (value := figure(r)) is not None
        ]
        if points:
            yield _scatter(title, points)


def memory_plots(figures: Sequence[MemoryFigures]) -> list[Plot]:
    """Plots those that grew most, on one scale, so that a little noise looks like little."""
    shown = sorted(figures, key=lambda one: -one.growth)[:_MOST_MEMORY_PLOTS]
    ranges = (max(one.samples) - min(one.samples) for one in shown)
    top = 1.1 * max([_LEAST_MEMORY_SPAN, *ranges])
    return [_memory_plot(one, top) for one in shown]


def _memory_plot(figures: MemoryFigures, top: float) -> Plot:
    least, last = min(figures.samples), len(figures.samples) - 1
    dots = [
        Dot(_percent(n, last), 100 - _percent(value - least, top))
        for n, value in enumerate(figures.samples)
    ]
    seconds = figures.seconds
    x_ticks = [(_percent(t, seconds), f"{t:g} s") for t in round_steps(0, seconds, 4)]
    y_ticks = _y_ticks(top, lambda value: f"{value / 1e6:g} MB")
    caption = f"above {megabytes(least)}; "
    if figures.growth < _LEAST_MEMORY_SPAN / 100:
        caption += "no lasting growth"
    else:
        caption += f"grew by {megabytes(figures.growth)}, {megabytes(figures.rate)}/s"
    return Plot(figures.name, caption, dots, x_ticks, y_ticks, None, True, 100 * WARM_UP)


def trend_plot(trend: Trend) -> Plot:
    values = [*trend.samples, *filter(None, [trend.value])]
    top = max(*values, min(trend.usual[1], 2 * max(values)) if trend.usual else 0) * 1.1
    last = len(trend.samples)
    dots = [Dot(_percent(n, last), 100 - _percent(value, top)) for n, value in enumerate(values)]
    if trend.value:
        kind = ("bad" if trend.is_worse else "good") if trend.is_unusual else "now"
        dots[-1] = dots[-1]._replace(kind=kind)
    band = None
    if trend.usual:
        low, high = (min(100, _percent(end, top)) for end in trend.usual)
        band = round(100 - high, 2), round(high - low, 2)
    show = trend.metric.format
    y_ticks = _y_ticks(top, lambda value: show(value).removesuffix(" tokens/s"))
    caption = f"now {show(trend.value)}, " if trend.value else ""
    caption += f"usually {show(trend.median)}"
    title, x_ticks = str(trend.metric), [(0.0, f"{last} before"), (100.0, "now")]
    return Plot(title, caption, dots, x_ticks, y_ticks, band, True)


def _scatter(title: str, points: Sequence[tuple[float, float, bool]]) -> Plot:
    """Plots requests, each given as its time, its latency and whether it failed."""
    times = [time for time, _, _ in points]
    margin = max(0.005, (max(times) - min(times)) * 0.03)
    first, last = min(times) - margin, max(times) + margin
    top = max(1e-6, *(value for _, value, _ in points)) * 1.1
    # Of each stretch the slowest, which a plain sample would lose, a usual one and a failed one.
    size = math.ceil(2 * len(points) / _MOST_DOTS)
    shown = set()
    for start in range(0, len(points), size):
        stretch = sorted(points[start : start + size], key=lambda point: point[1])
        shown |= {stretch[-1], stretch[len(stretch) // 2], *[p for p in stretch if p[2]][:1]}
    dots = [
        Dot(
            _percent(time - first, last - first),
            100 - _percent(value, top),
            "bad" if has_failed else "",
        )
        for time, value, has_failed in sorted(shown, key=lambda point: (point[2], point[0]))
    ]
    x_ticks = [(_percent(t - first, last - first), f"{t:g} s") for t in round_steps(first, last, 4)]
    failed = sum(has_failed for _, _, has_failed in points)
    caption = counted(len(points), "request")
    if failed:
        caption += f", {failed} failed"
    y_ticks = _y_ticks(top, lambda value: f"{value:g} s" if top > 2 else f"{value * 1000:g} ms")
    return Plot(title, caption, dots, x_ticks, y_ticks)


def _y_ticks(top: float, show: Callable[[float], str]) -> list[tuple[float, str]]:
    return [
        (100 - _percent(step, top), show(step) if step else "0") for step in round_steps(0, top, 4)
    ]


def _between_tokens(request: RequestEvent) -> float | None:
    first, last = (
        request.fields.get("first_token_seconds"),
        request.fields.get("last_token_seconds"),
    )
    tokens = request.fields.get("tokens") or 0
    return None if first is None or last is None or tokens < 2 else (last - first) / (tokens - 1)


def _percent(value: float, whole: float) -> float:
    return round(100 * value / whole, 2)


class Span(NamedTuple):
    """A stretch of time on a timeline, in percent of the width."""

    left: float
    width: float
    label: str = ""


class Mark(NamedTuple):
    """A moment on a timeline, such as a first error or an exit, in percent of the width."""

    kind: str
    at: float
    title: str


@dataclass
class Track:
    """One row of a timeline: a process, or the harness's requests."""

    label: str
    position: str
    lifetime: Span | None
    output: str  # an SVG path
    marks: list[Mark]
    end: str


@dataclass
class TimelinePlot:
    """A stretch of a failed run, with a track for each process."""

    title: str
    start: float  # in the recording's time
    end: float
    phases: list[Span]
    ticks: list[tuple[float, str]]
    tracks: list[Track]

    @property
    def longest_name(self) -> int:
        return max(len(f"{track.label} {track.position}") for track in self.tracks)


def cause_time(recording: Recording, lanes: Sequence[Lane], failure: Failure) -> float:
    """Returns when the root cause happened: the time of its line, or else of the closest event."""
    times = [line.time for lane in lanes for line in lane.lines if line.number == failure.line]
    times += [event.time for event in recording.all(EventKind.GAVE_UP)]
    times += [lane.exit.time for lane in lanes if lane.exit and lane.label == failure.process]
    if failure.phase in _JUDGED_AT and failure.kind is not Kind.REQUEST_FAILED:
        times += [event.time for event in recording.all(_JUDGED_AT[failure.phase])]
    times += [r.time for r in recording.all(EventKind.REQUEST) if r.fields.get("error")]
    ends = (EventKind.LOAD_DONE, *_STOPS)
    times += [event.time for event in recording.events if event.kind in ends]
    return times[0] if times else recording.events[-1].time


def cause_lane(lanes: Sequence[Lane], failure: Failure) -> Lane | None:
    """Returns the lane of the rank that failed, even if another process logged the error."""
    by_label = {lane.label: lane for lane in lanes}
    server = "" if failure.replica is None else f"{failure.role}{failure.replica}-"
    server += "restarted-" if (failure.process or "").startswith(f"{server}restarted-") else ""
    return by_label.get(f"{server}rank{failure.rank}") or by_label.get(failure.process or "")


def timelines(recording: Recording, lanes: Sequence[Lane], failure: Failure) -> list[TimelinePlot]:
    """Draws the whole run and a close-up, since startup takes minutes and a crash a second."""
    drawing = _Drawing(recording, lanes, failure)
    start, moment = drawing.origin, drawing.moment
    end = max(start + 0.01, moment, recording.events[-1].time)
    after = [t for lane in lanes for t in _error_times(lane, moment)[:1] if t >= moment]
    after += [lane.exit.time for lane in lanes if lane.exit]
    reach = min(30.0, max(0.2, max(after, default=moment) - moment))
    near = max(start, moment - reach / 3), min(end, moment + reach * 1.1)
    views = [drawing.view("The whole run", start, end)]
    if 0 < (near[1] - near[0]) * _LEAST_MAGNIFICATION < end - start:
        views.append(drawing.view("Around the root cause", *near))
    return views


def _error_times(lane: Lane, moment: float) -> list[float]:
    """Returns the times of a lane's errors, from shortly before the root cause on."""
    return [line.time for line in lane.lines if line.is_error_line and line.time >= moment - 5]


class _Drawing:
    """Lays out the timelines of one recording."""

    def __init__(self, recording: Recording, lanes: Sequence[Lane], failure: Failure) -> None:
        self._recording, self._lanes, self._blamed = recording, lanes, cause_lane(lanes, failure)
        self.origin = (recording.first(EventKind.SPAWNED) or recording.events[0]).time
        self.moment = cause_time(recording, lanes, failure)
        self._start = self._end = 0.0

    def view(self, title: str, start: float, end: float) -> TimelinePlot:
        self._start, self._end = start, end
        steps = round_steps(start - self.origin, end - self.origin, 7)
        ticks = [(self._x(step + self.origin), f"{step:g} s") for step in steps]
        tracks = [*map(self._track, self._lanes), self._harness()]
        return TimelinePlot(title, start, end, list(self._phases()), ticks, tracks)

    def _phases(self) -> Iterator[Span]:
        listening = self._recording.first(EventKind.LISTENING)
        stop = next((e.time for e in self._recording.events if e.kind in _STOPS), math.inf)
        serving = min(listening.time if listening else math.inf, stop)
        for label, first, last in (
            ("startup", self.origin, serving),
            ("serving", serving, stop),
            ("shutdown", stop, math.inf),
        ):
            yield from filter(None, [self._span(first, last, label)])

    def _track(self, lane: Lane) -> Track:
        started = min(lane.active, default=None) if lane.started is None else lane.started
        last = lane.exit.time if lane.exit else math.inf
        lifetime = None if started is None or lane.label == "others" else self._span(started, last)
        marks = [("error", time, "first error") for time in _error_times(lane, self.moment)[:1]]
        end = "never seen" if started is None else ""
        if lane.exit:
            marks.append(("exit", lane.exit.time, end := _exit_words(lane.exit)))
        if lane is self._blamed:
            marks.append(("cause", self.moment, "root cause"))
        output = self._path(lane.active)
        return Track(lane.label, lane.position, lifetime, output, self._marks(marks), end)

    def _harness(self) -> Track:
        """Returns the track of the harness's own requests and signals."""
        requests = self._recording.all(EventKind.REQUEST)
        failed = [request.time for request in requests if request.fields.get("error")]
        marks = [("error", time, "first failed request") for time in failed[:1]]
        for event in self._recording.events:
            if event.kind in (*_STOPS, EventKind.GAVE_UP, EventKind.READY):
                what = (event.kind, event.fields.get("signal"), event.fields.get("stage"))
                marks.append(("action", event.time, " ".join(map(str, filter(None, what)))))
        if self._blamed is None:
            marks.append(("cause", self.moment, "root cause"))
        output = self._path(request.time for request in requests)
        end = f"{len(failed)} of {len(requests)} failed" if requests else ""
        return Track("requests", "", None, output, self._marks(marks), end)

    def _marks(self, marks: Iterable[tuple[str, float, str]]) -> list[Mark]:
        return [
            Mark(kind, self._x(time), f"{title}, at {time - self.origin:.3f} s")
            for kind, time, title in marks
            if self._start <= time <= self._end
        ]

    def _path(self, times: Iterable[float]) -> str:
        inside = (time for time in times if self._start <= time <= self._end)
        columns = sorted({round(self._x(time) * _COLUMNS / 100) for time in inside})
        return "".join(f"M{column * 100 / _COLUMNS:g} 0v1" for column in columns)

    def _span(self, first: float, last: float, label: str = "") -> Span | None:
        first, last = max(first, self._start), min(last, self._end)
        if first >= last:
            return None
        return Span(self._x(first), round(self._x(last) - self._x(first), 2), label)

    def _x(self, time: float) -> float:
        return round(100 * (time - self._start) / (self._end - self._start), 2)


def _exit_words(event: Event[ExitFields]) -> str:
    code = event.fields.get("code")
    if code is None:
        return "ended"
    return f"exit {code}" if code >= 0 else signal_name(-code)
