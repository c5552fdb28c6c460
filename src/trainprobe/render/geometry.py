"""Where the marks of a chart go, in percent of its box, so that text keeps its size on a phone."""

import itertools
import math
from dataclasses import dataclass

from trainprobe.render import blocks as b
from trainprobe.units import format_size

_MOST_HEADROOM = 2.5  # a capacity further above the peak would flatten the chart


@dataclass(frozen=True)
class Scale:
    top: float
    ticks: list[tuple[float, str]]  # height, label
    capacity: tuple[float, str] | None
    bottom: float = 0.0

    def y(self, value: float) -> float:
        return round(100 - 100 * (value - self.bottom) / (self.top - self.bottom), 2)


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    text: str
    kind: str = ""
    width: float = 0.0


@dataclass(frozen=True)
class Plot:
    scale: Scale
    line: str  # SVG points
    marks: list[Mark]
    areas: list[tuple[str, str]]  # category and SVG points, from the back to the front
    phases: list[Mark]
    labels: list[Mark]  # along the bottom


def over_time(block: b.MemoryOverTime) -> Plot:
    timeline = block.timeline
    count = len(timeline.phases)
    scale = _scale(max(timeline.device_bytes), block.capacity, "bytes")

    def outline(values: list[int]) -> str:  # each sample is a level stretch
        return " ".join(
            f"{100 * edge / count:.2f},{scale.y(value)}"
            for index, value in enumerate(values)
            for edge in (index, index + 1)
        )

    areas, level = [], [0] * count
    for category, values in timeline.categories_bytes.items():
        level = [below + value for below, value in zip(level, values, strict=False)]
        if any(values):
            areas.append((category, f"0,100 {outline(level)} 100,100"))
    fullest = max(range(len(level)), key=level.__getitem__)
    text = f"peak: {format_size(level[fullest])} allocated"
    peak = Mark(round(100 * (fullest + 0.5) / count, 2), scale.y(level[fullest]), text)
    return Plot(
        scale, outline(timeline.device_bytes), [peak], areas[::-1], _runs(timeline.phases), []
    )


def curve(block: b.Curve) -> Plot:
    points = sorted(block.points, key=lambda point: point.x)
    scale = _scale(max(point.y for point in points), block.capacity, block.unit)
    widest = 1.05 * points[-1].x or 1
    marks = [Mark(round(100 * p.x / widest, 2), scale.y(p.y), p.text, p.tone) for p in points]
    return Plot(scale, " ".join(f"{m.x},{m.y}" for m in marks), marks, [], [], _labels(widest))


def line(block: b.Line) -> Plot:
    bottom = 1.1 * min(0, *block.values)
    top = 1.1 * max(0, *block.values) or -bottom / 10 or 1
    scale, widest = Scale(top, [], None, bottom), max(block.steps) or 1
    rounds = _round_values(max(top, -bottom))
    levels = [value for value in (0, *rounds, *(-v for v in rounds)) if bottom <= value <= top]
    scale.ticks.extend((scale.y(value), f"{value:.3g}") for value in levels)
    points = list(zip(block.steps, block.values, strict=False))
    if block.holds:
        corners = [(step, before) for (_, before), (step, _) in itertools.pairwise(points)]
        points[1:] = [point for pair in zip(corners, points[1:], strict=True) for point in pair]
    outline = " ".join(f"{100 * step / widest:.2f},{scale.y(value)}" for step, value in points)
    return Plot(scale, outline, [], [], [], _labels(widest))


def _labels(widest: float) -> list[Mark]:
    return [Mark(100 * x / widest, 0, f"{x:,.0f}") for x in _round_values(widest) if x % 1 == 0]


def _runs(phases: list[str]) -> list[Mark]:
    marks, start = [], 0
    for phase, run in itertools.groupby(phases):
        length = len(list(run))
        x, width = (round(100 * value / len(phases), 2) for value in (start, length))
        marks.append(Mark(x, 0, phase, phase, width))
        start += length
    return marks


def _scale(highest: float, capacity: int | None, unit: str) -> Scale:
    in_view = capacity is not None and capacity <= _MOST_HEADROOM * highest
    top = 1.2 * max(highest, (capacity or 0) * in_view) or 1
    if unit == "bytes":
        size = 1024 ** max(int(math.log(max(top, 1), 1024)), 0)
        ticks = [
            (v * size, format_size(round(v * size)).replace(".00", ""))
            for v in _round_values(top / size)
        ]
    else:
        ticks = [(value, f"{value:,g}") for value in _round_values(top)]
    scale = Scale(top, [], None)
    line = None
    if capacity is not None:
        label = f"capacity: {format_size(capacity)}" + ("" if in_view else ", off the scale")
        line = (scale.y(capacity) if in_view else 0, label)
    return Scale(top, [(scale.y(value), text) for value, text in ticks], line)


def _round_values(top: float) -> list[float]:
    """Up to five round numbers between zero and `top`."""
    power = 10 ** math.floor(math.log10(top / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 5)
    return [step * count for count in range(1, 6) if step * count < 0.96 * top]
