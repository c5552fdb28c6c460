"""Finds memory that grows with each iteration, and projects it over the iterations not run."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from trainprobe.data.activity import Activity, Lap, Loop
from trainprobe.data.results import Growth

_EVIDENCE = 3  # consecutive rises


@dataclass(frozen=True)
class Projection:
    growth: Growth
    peak_allocated: int  # by the end of the real run; for a loop of unknown length, so far


def project(activity: Activity, room: int, epochs: float | None = None) -> list[Projection]:
    """`room` is what may be allocated. One projection for each loop that was cut short."""
    found: dict[object, Projection] = {}
    for loop in activity.loops:
        if (rate := _rate(loop)) and (projection := _project(activity, loop, rate, room, epochs)):
            found.setdefault((loop.site, loop.source), projection)
    return _without_repeats(list(found.values()))


def _rate(loop: Loop) -> float:
    """Bytes gained in each iteration, or 0."""
    steps = loop.step_laps()[-2 * _EVIDENCE - 1 :]
    steps = steps[1:] if steps and steps[0] is loop.laps[0] else steps  # the first sets things up
    pairs = [(a.reading, b.reading) for a, b in pairwise(steps)]
    rises = [b.held - a.held for a, b in pairs]
    if len(rises) < _EVIDENCE:
        return 0
    # When batch sizes vary, so does what is in use. Then it takes ever more blocks to be a leak.
    more_blocks = all(b.blocks > a.blocks for a, b in pairs[-_EVIDENCE:])
    if not (more_blocks or (min(rises) > 0 and not loop.varies) or _rises_throughout(loop)):
        return 0
    laps = [index for index, lap in enumerate(loop.laps) if lap is steps[0] or lap is steps[-1]]
    return max(statistics.fmean(rises) * len(rises) / (laps[-1] - laps[0]), 0)


def _rises_throughout(loop: Loop) -> bool:
    held = [lap.reading.held for lap in loop.step_laps()]
    return len(held) > 3 * _EVIDENCE and all(a < b for a, b in pairwise(held))


def _project(
    activity: Activity, loop: Loop, rate: float, room: int, epochs: float | None
) -> Projection | None:
    outlives = _outlives(activity, loop, rate)
    passes = _passes(activity, loop, epochs) if outlives else 1
    same = _same_loop(activity, loop) if outlives else [loop]
    run = sum(len(other.laps) for other in same)
    total = None if loop.length is None else math.ceil(loop.length * passes)
    if loop.released_every and not outlives:
        total = min(total or loop.released_every, loop.released_every)
    if (total is None and not loop.cut) or (total is not None and total <= run):
        return None  # it ran in full, so the peak already has it
    base = max(lap.reading.peak_allocated for other in same for lap in other.laps)
    slope = rate * _peak_factor(loop, rate)
    if outlives:  # every later phase stands on top of it
        base = max(base, *(span.end.peak_allocated for span in activity.spans))
    growth = Growth(
        "training" if loop.trains else "evaluation",
        round(rate),
        total,
        run + max(int((room - base) / slope), 0),
        outlives,
        _line(activity, loop.step_laps()),
        str(loop.site) if loop.site else None,
    )
    return Projection(growth, base + round(slope * ((total or run) - run)))


def _peak_factor(loop: Loop, rate: float) -> float:
    """2 where results are concatenated as they come: old and new then exist together."""
    steps = loop.step_laps()[-_EVIDENCE - 1 :]
    first, last = steps[0].reading, steps[-1].reading
    replaced = last.blocks == first.blocks
    steep = last.peak_allocated - first.peak_allocated > 1.5 * rate * (len(steps) - 1)
    return 2 if (replaced and not loop.trains) or (steep and not loop.varies and replaced) else 1


def _same_loop(activity: Activity, loop: Loop) -> list[Loop]:
    key = (loop.kind, loop.site, loop.source, loop.trains)
    return [o for o in activity.loops if (o.kind, o.site, o.source, o.trains) == key and o.laps]


def _outlives(activity: Activity, loop: Loop, rate: float) -> bool:
    """Whether one pass's growth is still there when the next has got as far."""
    passes = _same_loop(activity, loop)
    if len(passes) < 2 or min(len(passes[0].laps), len(passes[1].laps)) < 2:
        return False
    earlier, later = passes[-2:] if len(passes[-1].laps) > 1 else passes[:2]
    gained = later.laps[1].reading.held - earlier.laps[1].reading.held
    return gained >= 0.75 * rate * len(earlier.laps)


def _passes(activity: Activity, loop: Loop, epochs: float | None) -> float:
    if stated := epochs or activity.epochs:
        return stated
    if loop.parent is not None and (length := activity.loops[loop.parent].length):
        return length
    return len(_same_loop(activity, loop))


def _line(activity: Activity, steps: list[Lap]) -> str | None:
    """The line that made what was alive two iterations later, or else the largest survivor."""
    begin, end, last = (steps[i].reading.tick for i in (-4, -3, -1))
    for since, until in ((begin, end), (steps[-2].reading.tick, last)):
        sizes: Counter[str] = Counter()
        for a in activity.allocations:
            if since < a.born <= until and (a.died is None or a.died > last) and not a.role:
                sizes[str(a.site or "")] += a.size
        if sizes:
            return sizes.most_common(1)[0][0] or None
    return None


def _without_repeats(projections: list[Projection]) -> list[Projection]:
    """An epoch loop grows because its batch loop does. Keep the larger projection of each line."""
    projections.sort(key=lambda projection: projection.peak_allocated, reverse=True)
    kept: dict[object, Projection] = {}
    for projection in projections:
        kept.setdefault(projection.growth.line or projection.growth.phase, projection)
    return list(kept.values())
