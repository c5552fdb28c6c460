"""Finds memory that grows with each iteration, and projects it over the iterations not run."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from trainprobe.records.activity import Activity, Allocation, Lap, Loop
from trainprobe.records.results import Growth

_EVIDENCE = 3  # consecutive rises


@dataclass(frozen=True)
class Projection:
    growth: Growth
    peak_allocated: int  # by the end of the real run; for a loop of unknown length, so far


def project(activity: Activity, room: int, epochs: float | None = None) -> list[Projection]:
    """`room` is what may be allocated. One projection for each loop that was cut short."""
    found: dict[object, Projection] = {}
    for loop in activity.loops:
        rate = _rate(activity, loop)
        if rate and (projection := _project(activity, loop, rate, room, epochs)):
            found.setdefault((loop.site, loop.source), projection)
    return _without_repeats(list(found.values()))


def _rate(activity: Activity, loop: Loop) -> float:
    """Bytes gained in each iteration, or 0."""
    steps = loop.step_laps()[-2 * _EVIDENCE - 1 :]
    steps = steps[1:] if steps and steps[0] is loop.laps[0] else steps  # the first sets things up
    pairs = [(a.reading, b.reading) for a, b in pairwise(steps)]
    rises = [b.held - a.held for a, b in pairs]
    if len(rises) < _EVIDENCE:
        return 0
    laps = [index for index, lap in enumerate(loop.laps) if lap is steps[0] or lap is steps[-1]]
    per_step = (laps[-1] - laps[0]) / len(rises)
    # When batch sizes vary, so does what is in use. Then it takes ever more blocks to be a leak,
    # or results that are concatenated as they come.
    more_blocks = all(b.blocks > a.blocks for a, b in pairs[-_EVIDENCE:])
    if (
        more_blocks
        and loop.varies
        and (kept := _survivors(activity, steps[0], steps[-3], steps[-1]))
    ):
        return sum(a.size for a in kept) / (len(rises) - 2) / per_step
    steady = min(rises) > 0 and (not loop.varies or (not loop.trains and len(rises) > _EVIDENCE))
    return max(statistics.fmean(rises) / per_step, 0) if more_blocks or steady else 0


def _survivors(activity: Activity, begin: Lap, end: Lap, until: Lap) -> list[Allocation]:
    """What was allocated between two laps and was still alive at a later one."""
    since, before, last = begin.reading.tick, end.reading.tick, until.reading.tick
    born = (a for a in activity.allocations if since < a.born <= before and not a.role)
    return [a for a in born if a.died is None or a.died > last]


def _kept(activity: Activity, steps: list[Lap]) -> list[Allocation]:
    """What one iteration left for two more, or else for the next."""
    lasting = _survivors(activity, steps[-4], steps[-3], steps[-1])
    return lasting or _survivors(activity, steps[-2], steps[-1], steps[-1])


def _highest_while_alive(activity: Activity, kept: list[Allocation]) -> int:
    """Validation outputs often stay until the next validation, under a whole epoch of training."""
    if not kept:
        return 0
    largest = max(kept, key=lambda allocation: allocation.size)
    peaks = [
        later.end.peak_allocated
        for earlier, later in pairwise(activity.spans)
        if largest.born <= earlier.end.tick and later.end.tick <= (largest.died or math.inf)
    ]
    return max(peaks, default=0)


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
    kept = _kept(activity, loop.step_laps())
    base = max(base, _highest_while_alive(activity, kept))
    slope = rate * _peak_factor(loop)
    if outlives:  # every later phase stands on top of it
        base = max(base, *(span.end.peak_allocated for span in activity.spans))
    growth = Growth(
        "training" if loop.trains else "evaluation",
        round(rate),
        total,
        run + max(int((room - base) / slope), 0),
        outlives,
        _line(kept),
        str(loop.site) if loop.site else None,
    )
    return Projection(growth, base + round(slope * ((total or run) - run)))


def _peak_factor(loop: Loop) -> float:
    """2 where results are concatenated as they come: old and new then exist together."""
    steps = loop.step_laps()
    return 2 if steps[-1].reading.blocks <= steps[-_EVIDENCE - 1].reading.blocks else 1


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


def _line(kept: list[Allocation]) -> str | None:
    sizes: Counter[str] = Counter()
    for allocation in kept:
        sizes[str(allocation.site or "")] += allocation.size
    return (sizes.most_common(1)[0][0] or None) if sizes else None


def _without_repeats(projections: list[Projection]) -> list[Projection]:
    """An epoch loop grows because its batch loop does. Keep the larger projection of each line."""
    projections.sort(key=lambda projection: projection.peak_allocated, reverse=True)
    kept: dict[object, Projection] = {}
    for projection in projections:
        found = projection.growth
        key = found.line or found.phase
        first = kept.setdefault(key, projection).growth
        # Episodes of unknown length were cut short, so the loop around them grew too little.
        if found.iterations is None and (first.iterations or math.inf) <= first.iterations_that_fit:
            kept.setdefault((key, None), projection)
    return list(kept.values())
