"""Whether the program, as it is written, ends within the budget."""

from itertools import pairwise
from typing import NamedTuple

from trainprobe.commands.plan.candidates import Candidate
from trainprobe.commands.speed.seconds import Seconds
from trainprobe.records.activity import Activity
from trainprobe.records.loops import Loop, Position


class Outcome(NamedTuple):
    seconds: float | None
    fits: bool | None
    reason: str


def as_written(candidate: Candidate, staging: Seconds, budget: float) -> Outcome:
    schedule, shape, activity = candidate.schedule, candidate.shape, candidate.assessment.timed
    assert schedule is not None and shape is not None and activity is not None
    if (written := schedule.written) is None:
        endless = next((p for p in activity.loops if p.is_open_ended and p.site), None)
        what = f"the loop at {endless.site}" if endless else "the run"
        return Outcome(None, None, f"nothing says how long {what} is")
    total = written.time.total + staging
    if total.high <= budget:
        return Outcome(total.likely, True, "")
    if total.likely <= budget:
        return Outcome(total.likely, None, "it would be cut off at the slow end of its range")
    before, after = written.time["startup"].likely + staging.likely, written.time["finish"].likely
    share = max(budget - before, 0) / max(total.likely - before - after, 1e-9)
    if share >= 1:
        return Outcome(total.likely, False, "it would be cut off after its last step")
    place = _position_at(activity, shape.stages, share) if written.is_summed else None
    where = f"at about {place}" if place else f"about {share:.0%} of the way through"
    return Outcome(total.likely, False, f"it would be cut off {where}")


def _position_at(activity: Activity, stages: list[Loop], share: float) -> Position | None:
    """Where the run is when this share of the time in its training loops has gone."""
    began = min(stage.began for stage in stages)
    seconds = began + share * sum(sum(stage.times) for stage in stages)
    for (start, a), (end, b) in pairwise([(began, Position()), *activity.milestones]):
        if start <= seconds < end:
            part = (seconds - start) / (end - start)
            step = int(a.step + (b.step - a.step) * part)
            if a.epoch is None or b.epoch is None or b.epoch < a.epoch:
                return Position(step, b.epoch)
            return Position(step, int(a.epoch + (b.epoch - a.epoch) * part))
    return None
