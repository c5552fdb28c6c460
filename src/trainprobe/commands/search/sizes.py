"""Which size to try next. A curve only ever chooses a trial; it never gives the answer.

The search ends at a size that is good while the next allowed one is not. Memory need not rise
with the size, so a still larger one may be good too.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Outcome = Literal["good", "over", "error"]

_START = 8
_FIRST_LEAP, _LEAP = 16, 8  # a size may be an image's side, and its cost a square or a cube
_APART = 1.15  # closer sizes differ more by fragmentation than by slope
_PATIENCE = 4  # trials that may pass without halving the interval
EXACT, _PARTS = 1 << 16, 100  # above that size, a limit of memory is found to one such part
_OVERSHOOT = 0.03  # of a curve that knows nothing of fragmentation


@dataclass(frozen=True)
class Probe:
    size: int
    outcome: Outcome
    load: float | None = None  # the memory that it took, where 1 is the limit
    fixed: float = 0.0  # the part of the load that no size would change


def next_size(
    probes: Sequence[Probe],
    sizes: Sequence[int],
    hints: Sequence[Probe] = (),
    counts: Sequence[int] = (),
    is_costly: bool = False,
) -> int | None:
    """One of the ascending `sizes`, or None when done.

    `hints` only inform the curve. `counts` are the lengths of the program's data sets.
    A search that `is_costly` does not tell close sizes apart, however small they are.
    """
    low, high = bracket(probes)
    if low is None and high is None:
        return _opening(probes, sizes, hints)
    if low and high and high.outcome == "error" and (beyond := _past_hole(probes, sizes, high)):
        return beyond
    slack = _slack(low, high, is_costly)
    if not (left := _worth_trying(_between(sizes, low, high), low, high, slack)):
        return None
    if low and high and (high.outcome == "error" or _is_slow(probes, sizes)):
        return _halve(probes, left, low, high, counts)
    guess = _crossing([*probes, *hints], low, high)
    if guess and (is_costly or guess > EXACT):  # so that it and the next stand on either side
        guess -= guess // _PARTS // 2
    if high is None:
        assert low is not None
        leap = low.size * (_FIRST_LEAP if len(probes) == 1 else _LEAP)
        if len(probes) > 1 and sizes[-1] in counts:  # a batch, whose cost is a line
            leap = sizes[-1]
        stalled = sum(p.size * _APART > low.size for p in probes) - _PATIENCE
        wanted = max(leap if guess is None else guess, low.size + 2**stalled)
        return _at_most(left, min(wanted, leap))
    if guess is None or (guess >= high.size and high.load is None):
        return _retreat(probes, left, low, high, guess)
    misses = sum(high.size <= p.size < high.size * _APART for p in probes)
    if low is None:
        guess = min(guess, high.size - 2 ** (misses - _PATIENCE))
    elif slack and misses > 1:  # the figures mislead, so it steps back further each time
        guess = min(guess, max(high.size - slack * 3 ** (misses - 1), (low.size + high.size) / 2))
    return _at_most(left, guess)


def bracket(probes: Sequence[Probe]) -> tuple[Probe | None, Probe | None]:
    """The largest good size and what stops it. With none good, the errors below the first over."""
    ordered = sorted(probes, key=lambda probe: probe.size)
    if good := [probe for probe in ordered if probe.outcome == "good"]:
        return good[-1], next((p for p in ordered if p.size > good[-1].size), None)
    over = next((probe for probe in ordered if probe.outcome == "over"), None)
    if over is None:
        return None, None
    return next((p for p in reversed(ordered) if p.size < over.size), None), over


def _opening(probes: Sequence[Probe], sizes: Sequence[int], hints: Sequence[Probe]) -> int | None:
    """Until a size runs: it may be too small for the model, or too large for the data."""
    guess = _crossing(hints, None, None)
    start = _at_most(sizes, _START if guess is None else guess)
    ladder = (start, sizes[0], start * _LEAP, 2, start * _LEAP * 4)
    tried = {probe.size for probe in probes}
    return next((size for step in ladder if (size := _at_most(sizes, step)) not in tried), None)


def _past_hole(probes: Sequence[Probe], sizes: Sequence[int], error: Probe) -> int | None:
    """A lone error may belong to that size only, as when its last batch holds one sample."""
    above = [probe for probe in probes if probe.size > error.size]
    following = _between(sizes, error, None)[:1]
    if not following or any(p.outcome == "error" or p.size == following[0] for p in above):
        return None
    return following[0]


def _between(sizes: Sequence[int], low: Probe | None, high: Probe | None) -> Sequence[int]:
    first = bisect_right(sizes, low.size) if low else 0
    return sizes[first : bisect_left(sizes, high.size) if high else len(sizes)]


def _slack(low: Probe | None, high: Probe | None, is_costly: bool) -> int:
    """How far below a limit the answer may be. Any limit other than memory is exact."""
    end = low or high
    if end is None or (high and high.outcome == "error") or not (is_costly or end.size > EXACT):
        return 0
    return end.size // (_PARTS + (low is None))


def _worth_trying(
    left: Sequence[int], low: Probe | None, high: Probe | None, slack: int
) -> Sequence[int]:
    """None nearer to an end than is needed to finish there."""
    if low and high and high.size - low.size <= slack:
        return ()
    first = max(bisect_right(left, low.size + slack) - 1, 0) if low else 0
    last = min(bisect_left(left, high.size - slack) if high else len(left), len(left) - 1)
    return left[min(first, last) : max(first, last) + 1]


def _at_most(sizes: Sequence[int], value: float) -> int:
    return sizes[max(bisect_right(sizes, value) - 1, 0)]


def _is_slow(probes: Sequence[Probe], sizes: Sequence[int]) -> bool:
    low, high = bracket(probes[:-_PATIENCE])
    if low is None or high is None:
        return False
    return len(_between(sizes, *bracket(probes))) * 4 > len(_between(sizes, low, high))


def _halve(
    probes: Sequence[Probe], left: Sequence[int], low: Probe, high: Probe, counts: Sequence[int]
) -> int:
    """Limits that raise an error tend to be a data set's length, or a power of two."""
    if high.outcome == "error":
        if (guess := _crossing(probes, low, None)) and guess < left[len(left) // 2]:
            return _at_most(left, guess)
        if low.size in counts:
            return left[0]
        if count := next((count for count in counts if count in left), None):
            return count
        power = 1 << (left[-1].bit_length() - 1)
        if power in left:
            return power
        if low.size.bit_count() == 1:
            return left[0]
    return left[(len(left) - 1) // 2]


def _retreat(
    probes: Sequence[Probe],
    left: Sequence[int],
    low: Probe | None,
    high: Probe,
    guess: float | None,
) -> int:
    """Step back from a failure that gave no figure, further after each one."""
    if low is None:
        return _at_most(left, high.size / 4)
    middle = left[(len(left) - 1) // 2]
    if guess is None:
        return middle
    misses = sum(probe.outcome == "over" and probe.load is None for probe in probes)
    return max(middle, _at_most(left, high.size * (1 - _OVERSHOOT * 2 ** (misses - 1))))


def _crossing(probes: Sequence[Probe], low: Probe | None, high: Probe | None) -> float | None:
    """Where the load would reach 1, from the nearest figure and a slope."""
    points = {probe: probe.load for probe in probes if probe.load}
    ends = [end for end in (low, high) if end in points] or list(points)
    if not ends:
        return None
    near = min(ends, key=lambda probe: abs(points[probe] - 1))
    load, fixed = points[near], near.fixed
    far = [p for p in points if not near.size / _APART < p.size < near.size * _APART]
    if not far:
        return near.size * max(1 - fixed, 0) / (load - fixed) if load > fixed else None
    other = min(far, key=lambda probe: abs(math.log(probe.size / near.size)))
    slope = (points[other] - load) / (other.size - near.size)
    if slope <= 0:
        return None if load <= 1 else 0
    if fixed < min(load, points[other], 1):
        rise = (points[other] - fixed) / (load - fixed)
        power = math.log(rise) / math.log(other.size / near.size)
        if power > 1:
            return near.size * ((1 - fixed) / (load - fixed)) ** (1 / power)
    return near.size + (1 - load) / slope
