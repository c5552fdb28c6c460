"""Where a schedule that was written by hand is heading, going by the steps that ran.

This proves nothing, since the program may stop at a floor. It says how far a longer run must go.
"""

import math
from itertools import pairwise

from trainprobe.worker.tasks.check.whole_run.rates import Curve

_EARLY = 0.9  # of the run
_PAST = 1.4  # times the step at which it would end, to see what it does next
_DEAD = 1e-4  # of its rate now
_STRAIGHT = 1e-12


def steps_to_see(curve: Curve, steps: int | None) -> int | None:
    """None unless it would end well before the run does, or still be warming up by then."""
    if curve.is_known or curve.is_partial or not steps:
        return None
    if curve.points[-1][0] < _EARLY * curve.end and curve.points[-1][0] >= curve.exact_until:
        return None  # it has been seen to come to rest
    points = [point for point in curve.points if 0 < point[0] < curve.exact_until]
    spacing = len(points) // 8
    if not spacing:
        return None
    places, rates = zip(*points[-1 - 3 * spacing :: spacing], strict=True)
    width = places[3] - places[2]
    first, second, third = (rates[at + 1] - rates[at] for at in range(3))
    rises = [after[1] > before[1] for before, after in pairwise(points)]
    if False in rises and True in rises[rises.index(False) :]:
        is_bent = not math.isclose(second, third, rel_tol=1e-6)
        # A second cycle is meant, unless this is a cosine that has just begun to climb.
        return min(2 * places[3], steps) if rises[-1] and is_bent else None
    if places[1] - places[0] != width or first * third <= 0 or not second:
        return None
    if second > 0:
        return (
            steps if rates[3] + third * (steps - places[3]) / width < curve.planned_peak else None
        )
    end = places[3] + width * _widths_left(rates[3], -first, -second, -third)
    return min(math.ceil(_PAST * end), steps) if end < _EARLY * steps else None


def _widths_left(rate: float, first: float, second: float, third: float) -> float:
    """Three falls in a row tell a line, an exponential and a cosine apart."""
    bend = (first + third) / (2 * second)
    if abs(bend - 1) < _STRAIGHT:
        return rate / third
    if bend > 1:
        is_exponential = math.isclose(first * third, second * second, rel_tol=1e-9)
        return math.log(_DEAD) / math.log(third / second) if is_exponential else math.inf
    turn = math.acos(max(bend, 0))
    phase = math.atan2(second, (third - first) / (2 * math.sin(turn)))
    return (math.pi - phase) / turn - 1.5
