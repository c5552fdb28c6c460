"""Memory that grows with each iteration: how fast, and how far a run of some length takes it."""

import math
from dataclasses import dataclass

from trainprobe.records.activity import Activity
from trainprobe.records.loops import Loop
from trainprobe.records.results import Growth


@dataclass(frozen=True)
class Length:
    """Of a run other than the one that the program is written for."""

    epochs: float
    batches: int | None = None  # in each


@dataclass(frozen=True)
class Projection:
    growth: Growth
    extra: int  # bytes beyond the program's own peak, at the length that was asked about
    is_seen: bool  # every iteration of it ran


def project(activity: Activity, room: int, length: Length | None = None) -> list[Projection]:
    """`room` is what may be allocated. An epoch loop that grows as its batches do is left out."""
    growing = [loop for loop in activity.loops if loop.trend and not loop.is_drawn_from]
    inner = {(id(p.parent), p.trend.site) for p in growing if p.trend}
    own = [p for p in growing if p.trend and (id(p), p.trend.site) not in inner]
    return [_project(loop, room, length, activity) for loop in own]


def _project(loop: Loop, room: int, length: Length | None, activity: Activity) -> Projection:
    trend, parent = loop.trend, loop.parent
    assert trend is not None
    lasts = trend.outlives or bool(parent and parent.trend and parent.trend.site == trend.site)
    written = _iterations(loop, lasts)
    total = written if length is None else _at_length(loop, length, lasts, activity) or written
    done = trend.in_all if lasts else trend.in_pass
    fitting = max(done + int((room - trend.peak) / trend.peak_rate), 0)
    growth = Growth(
        "training" if loop.trains else "evaluation",
        round(trend.rate),
        total,
        fitting,
        lasts,
        str(trend.site) if trend.site else None,
        str(loop.site) if loop.site else None,
    )
    counted = written or (loop.iterations if lasts else done)
    extra = round(trend.peak_rate * (total - counted)) if total else 0
    is_seen = not any(each.cut for each in (loop, parent) if each) and activity.stopped_at is None
    return Projection(growth, extra, is_seen and not extra)


def _iterations(loop: Loop, lasts: bool) -> int | None:
    """Over which it grows, as the program is written."""
    if loop.length is None:
        return (
            None
            if loop.is_open_ended or loop.is_unfinished
            else loop.iterations // (1 if lasts else loop.passes)
        )
    if not lasts:
        return loop.length
    parent = loop.parent
    epochs = parent and ((parent.length and parent.length * parent.passes) or parent.iterations)
    return loop.length * max(epochs or 0, loop.passes)


def _at_length(loop: Loop, length: Length, lasts: bool, activity: Activity) -> int | None:
    if any(other.parent is loop and other.trains for other in activity.loops):
        return math.ceil(length.epochs)
    batches = (length.batches if loop.trains else None) or loop.length
    # One pass cannot show that what it gathers is freed at its end.
    is_kept = lasts or (loop.trains and loop.passes == 1)
    return batches and math.ceil(batches * (length.epochs if is_kept else 1))
