"""Whether the program, as it is written, ends within the budget."""

from itertools import pairwise
from typing import NamedTuple

from trainprobe.commands.plan.candidates import Candidate
from trainprobe.commands.speed.seconds import Seconds
from trainprobe.records.activity import Activity
from trainprobe.records.loops import Position


class Written(NamedTuple):
    seconds: float | None
    fits: bool | None
    reason: str


def as_written(candidate: Candidate, staging: Seconds, budget: float) -> Written:
    schedule, activity = candidate.schedule, candidate.assessment.timed
    assert schedule is not None and activity is not None
    if (parts := schedule.as_written()) is None:
        endless = next((p for p in activity.loops if p.is_open_ended and p.site), None)
        what = f"the loop at {endless.site}" if endless else "the run"
        return Written(None, None, f"nothing says how long {what} is")
    total = parts.total + staging
    if total.high <= budget:
        return Written(total.likely, True, "")
    if total.likely <= budget:
        return Written(total.likely, None, "it would be cut off at the slow end of its range")
    before = parts["startup"].likely + staging.likely
    share = max(budget - before, 0) / max(total.likely - before, 1e-9)
    place = _position_at(activity, share) if schedule.summed else None
    where = f"at about {place}" if place else f"about {share:.0%} of the way through"
    return Written(total.likely, False, f"it would be cut off {where}")


def _position_at(activity: Activity, share: float) -> Position | None:
    """Where the run is when this share of its time has gone."""
    seconds = share * sum(activity.times)
    for (start, a), (end, b) in pairwise([(0.0, Position()), *activity.milestones]):
        if start <= seconds < end:
            part = (seconds - start) / (end - start)
            step = int(a.step + (b.step - a.step) * part)
            if a.epoch is None or b.epoch is None or b.epoch < a.epoch:
                return Position(step, b.epoch)
            return Position(step, int(a.epoch + (b.epoch - a.epoch) * part))
    return None
