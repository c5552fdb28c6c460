"""Judges a learning rate over the whole run."""

from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise

from trainprobe.records.checks import Check, Rates
from trainprobe.records.wording import count
from trainprobe.worker.tasks.check.whole_run.heading import steps_to_see
from trainprobe.worker.tasks.check.whole_run.rates import Curve

# A schedule dies if it stays below this share of its peak for this share of the run.
_DEAD = ((1e-7, 0.3), (1.01e-4, 0.6), (1.01e-3, 0.8))
# Or if it has finished falling to this share of its peak by this share of the run.
_SPENT = ((0.0101, 0.1), (0.101, 0.03))
_SHORT = 50  # updates; such a run is a trial, cut short on purpose
_WARM = 0.9  # of the planned peak
_LATE = 0.75  # of a thinned run, from where its rate stands for the last
_CLIMB = 0.1  # of the fall, after the lowest point
_SHOWN = 240  # points


def judge(curve: Curve, steps: int | None, is_guessed: bool) -> Check:
    """`is_guessed` says that scores which could steer the rate were not the real run's."""
    curve = _without_false_start(curve)
    whole = max(steps or 0, curve.end)
    if is_guessed and len(curve.points) > 1 and (curve.follows_scores or _changes_rarely(curve)):
        return Check(
            "learning", "pass", "The learning rate may follow scores, so its course was not judged."
        )
    fault = _past_its_end(curve, whole)
    if whole >= _SHORT:
        fault = fault or _dies(curve, whole) or _stays_cold(curve, steps)
    if fault:
        return Check("learning", "fail", fault)
    if _is_rising(curve) and not (curve.is_known and steps):
        return Check(
            "learning",
            "skip",
            f"The learning rate was still rising after {count(curve.exact_until, 'update')}, and "
            "the rest of its course is not known. --thorough follows it to the end.",
        )
    if steps_to_see(curve, steps):
        return Check(
            "learning",
            "skip",
            f"{_course(curve)} At that pace its schedule would end well before the run's "
            f"{count(whole, 'update')}. --thorough shows what it does then.",
        )
    return Check("learning", "pass", _course(curve))


def _without_false_start(curve: Curve) -> Curve:
    """A warm-up that is applied after each update leaves the first at the full rate."""
    points = curve.points
    is_false = len(points) > 2 and points[1][0] == points[0][0] + 1
    is_false = is_false and points[0][1] > points[1][1] < points[2][1]
    return replace(curve, points=points[1:]) if is_false else curve


def _course(curve: Curve) -> str:
    last = curve.end if curve.is_known else curve.exact_until
    rates = [rate for step, rate in curve.points if step < last] or [curve.points[0][1]]
    if len(curve.points) == 1:
        return f"{curve.name}'s learning rate stays at {rates[0]:.3g}."
    peak = f", peaks at {max(rates):.3g}" if max(rates) > max(rates[0], rates[-1]) else ""
    course = f"starts at {rates[0]:.3g}{peak} and is {rates[-1]:.3g} at step {last:,}"
    rest = "" if curve.is_known and not curve.is_partial else ", where thinning began"
    return f"{curve.name}'s learning rate {course}{rest}."


def shown(curve: Curve) -> Rates:
    points = curve.points
    if len(points) > _SHOWN:  # as many spread over its changes as over the run
        every, stretch = len(points) // (_SHOWN // 2) + 1, curve.end / (_SHOWN // 2)
        chosen = {step // stretch: (step, rate) for step, rate in points}
        points = sorted({*points[::every], *chosen.values(), max(points, key=lambda p: p[1])})
    points = [*points, *[(curve.end - 1, points[-1][1])] * (points[-1][0] < curve.end - 1)]
    start = curve.exact_until + 1 if curve.is_projected else None
    return Rates(curve.name, [step + 1 for step, _ in points], [r for _, r in points], start)


def _past_its_end(curve: Curve, whole: int) -> str:
    name, sure = _name(curve), (1 - curve.slack) * whole
    points = [point for point in curve.points if point[0] < sure] or curve.points[:1]
    fix = f"Give it the length of the whole run, in the unit that it is stepped in.{_pace(curve)}"
    if curve.error and curve.end < sure:
        where = f"by step {curve.end:,} of {whole:,}"
        return f"{name} runs past its end, and {where} it raises {curve.error}. {fix}"
    floor = -1e-2 * max(rate for _, rate in points)
    if any(rate < floor for _, rate in points):
        where = f"step {next(step for step, rate in points if rate < 0) + 1:,} of {whole:,}"
        return f"{name} runs past its end: the learning rate is negative from {where}. {fix}"
    # The few steps that ran after thinning may lie too far apart to show the curve's shape.
    close = [point for point in points if point[0] < curve.exact_until] or points
    if (lowest := _turning_point(close) or _turning_point(points)) is not None:
        where = f"step {lowest + 1:,} of {whole:,}"
        return f"{name} runs past its end at {where}, and the learning rate climbs again. {fix}"
    return ""


def _turning_point(points: list[tuple[int, float]]) -> int | None:
    """A cosine that goes on retraces its fall. Restarts jump, and triangles turn sharply."""
    steps, rates = zip(*points, strict=True)
    falls = [after < before for before, after in pairwise(rates)]
    top = falls.index(True) if True in falls else len(falls)
    if False not in falls[top:] or (low := falls.index(False, top)) - top < 3:
        return None

    def height(offset: float) -> float:
        """Above the lowest point, as a share of the fall."""
        at = max(bisect_right(steps, steps[low] + offset) - 1, 0)
        return (rates[at] - rates[low]) / (rates[top] - rates[low])

    length, gap = steps[low] - steps[top], steps[low] - steps[low - 1]
    near, reach = max(length // 8 // gap, 1) * gap, min(length, steps[-1] - steps[low])
    offsets = [reach * part // 8 // gap * gap for part in range(9)]
    # Half a gap on, since a thinned run's steps are not evenly spaced.
    pairs = [(height(gap / 2 - offset), height(gap / 2 + offset)) for offset in offsets]
    is_smooth = height(gap / 2 - 2 * near) > 2.5 * height(gap / 2 - near)
    is_mirrored = all(abs(before - after) < 0.1 for before, after in pairs)
    return steps[low] if is_smooth and is_mirrored and pairs[-1][1] >= _CLIMB else None


def _dies(curve: Curve, whole: int) -> str:
    points, start = curve.points, curve.points[0][0]
    peak, length = max(rate for _, rate in points), curve.end - start
    if peak <= 0 or length < _SHORT or len(points) < 2 or points[-1][1] > points[-2][1]:
        return ""
    dead = []
    for level, share in _DEAD:
        alive = max(at for at, (_, rate) in enumerate(points) if rate >= level * peak)
        dead += [p for p in points[alive + 1 : alive + 2] if curve.end - p[0] >= share * length]
    falling = points[-1][0] - start
    # A counter that thinning held back may have more to do later.
    if curve.is_known or curve.exact_until - start >= 3 * falling:
        is_spent = (
            points[-1][1] <= low * peak and falling <= part * length for low, part in _SPENT
        )
        dead += points[-1:] * any(is_spent)
    if not dead:
        return ""
    step, rate = min(dead)
    return (
        f"{_name(curve)} dies early: the learning rate falls from {peak:.3g} to {rate:.3g} by "
        f"step {step + 1:,} of {whole:,}, and never recovers. Step a schedule that counts epochs "
        f"once for each epoch, or give it the run's length in updates.{_pace(curve)}"
    )


def _stays_cold(curve: Curve, steps: int | None) -> str:
    points, last = curve.points, curve.points[-1][1]
    if not steps:
        return ""
    is_low = last / (1 if curve.is_known else _LATE) < _WARM * curve.planned_peak
    if curve.scheduler and curve.gap is None and len(points) == 1:
        if not (0 < last < 0.5 * curve.planned_peak):
            return ""
        return (
            f"{curve.scheduler} is never stepped, so the learning rate stays at {last:.3g} of the "
            f"planned {curve.planned_peak:.3g}. Call its step() after the optimizer's."
        )
    is_to_the_end = curve.end >= 0.95 * steps and (curve.is_known or _is_straight(curve))
    if not (is_to_the_end and _is_rising(curve)):
        return ""
    # A rate that is set by hand may ignore the one that the optimizer was given.
    is_unplanned = not curve.scheduler and last > 1.5 * curve.planned_peak and _is_straight(curve)
    if not (is_low or is_unplanned):
        return ""
    planned = f" of the planned {curve.planned_peak:.3g}" if is_low else ""
    return (
        f"{_name(curve)} never leaves its warm-up: after all {count(steps, 'update')} the learning "
        f"rate is still rising, at {last:.3g}{planned}. Shorten the warm-up, or step it after "
        f"every update.{_pace(curve)}"
    )


def _is_rising(curve: Curve) -> bool:
    """From the start, and until the end."""
    points = curve.points
    if len(points) < 2 or any(after[1] < before[1] for before, after in pairwise(points)):
        return False
    longest = max(after[0] - before[0] for before, after in pairwise(points))
    return curve.end - points[-1][0] <= longest + 1


def _is_straight(curve: Curve) -> bool:
    """Against the real run's steps. It is not, if it follows a counter that thinning held back."""
    if len(curve.points) < 4:
        return False
    (first, low), (near, next_rate) = curve.points[1:3]
    slope = (next_rate - low) / max(near - first, 1)
    # Not the last point alone: a rate that was set before a jump is still in use just after it.
    late = (point for point in curve.points if point[0] >= _LATE * curve.end)
    return any(abs(rate - low - slope * (at - first)) < 0.05 * (rate - low) for at, rate in late)


def _changes_rarely(curve: Curve) -> bool:
    """As a rate does that the program itself lowers when a score has not improved."""
    steps = [step for step, _ in curve.points[:4]]
    is_each_update = len(steps) > 2 and steps[-1] - steps[-2] <= 1
    return not (
        curve.scheduler or is_each_update or (len(steps) > 1 and steps[1] < curve.first_evaluation)
    )


def _name(curve: Curve) -> str:
    return curve.scheduler or f"The schedule of {curve.name}"


def _pace(curve: Curve) -> str:
    if not (curve.gap and curve.site):
        return ""
    every = "every update" if round(curve.gap) == 1 else f"every {curve.gap:,.0f} updates"
    return f" It is stepped at {curve.site}, after {every}."
