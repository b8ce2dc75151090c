"""Small plots: each request's latency, and a figure from night to night."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.history.speed import Trend
from harness.record.format import EventKind, RequestEvent
from harness.record.reader import Recording
from harness.text import counted

_MOST_DOTS = 300


class Dot(NamedTuple):
    x: float  # percentages, from the left and from the top
    y: float
    kind: str = ""


@dataclass
class Plot:
    title: str
    caption: str
    dots: list[Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    band: tuple[float, float] | None = None  # its top and its height
    has_line: bool = False


def round_steps(low: float, high: float, most: int) -> list[float]:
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


def trend_plot(trend: Trend) -> Plot:
    values = [*trend.samples, *filter(None, [trend.value])]
    top = max(*values, min(trend.usual[1], 2 * max(values)) if trend.usual else 0) * 1.1
    last = len(trend.samples)
    dots = [Dot(_share(n, last), 100 - _share(value, top)) for n, value in enumerate(values)]
    if trend.value:
        kind = ("bad" if trend.is_worse else "good") if trend.is_unusual else "now"
        dots[-1] = dots[-1]._replace(kind=kind)
    band = None
    if trend.usual:
        low, high = (min(100, _share(end, top)) for end in trend.usual)
        band = round(100 - high, 2), round(high - low, 2)
    show = trend.metric.format
    y_ticks = _y_ticks(top, lambda value: show(value).removesuffix(" tokens/s"))
    caption = f"now {show(trend.value)}, " if trend.value else ""
    caption += f"usually {show(trend.median)}"
    title, x_ticks = str(trend.metric), [(0.0, f"{last} before"), (100.0, "now")]
    return Plot(title, caption, dots, x_ticks, y_ticks, band, True)


def _scatter(title: str, points: Sequence[tuple[float, float, bool]]) -> Plot:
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
        Dot(_share(time - first, last - first), 100 - _share(value, top), "bad" * has_failed)
        for time, value, has_failed in sorted(shown, key=lambda point: (point[2], point[0]))
    ]
    x_ticks = [(_share(t - first, last - first), f"{t:g} s") for t in round_steps(first, last, 4)]
    failed = sum(has_failed for _, _, has_failed in points)
    caption = counted(len(points), "request") + f", {failed} failed" * bool(failed)
    y_ticks = _y_ticks(top, lambda value: f"{value:g} s" if top > 2 else f"{value * 1000:g} ms")
    return Plot(title, caption, dots, x_ticks, y_ticks)


def _y_ticks(top: float, show: Callable[[float], str]) -> list[tuple[float, str]]:
    return [
        (100 - _share(step, top), show(step) if step else "0") for step in round_steps(0, top, 4)
    ]


def _between_tokens(request: RequestEvent) -> float | None:
    first, last = (
        request.fields.get("first_token_seconds"),
        request.fields.get("last_token_seconds"),
    )
    tokens = request.fields.get("tokens") or 0
    return None if first is None or last is None or tokens < 2 else (last - first) / (tokens - 1)


def _share(value: float, whole: float) -> float:
    return round(100 * value / whole, 2)
