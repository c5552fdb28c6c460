"""Decides when a run has had its time, and then which loops to thin and when to stop it."""

import math
from collections.abc import Callable
from typing import NoReturn

from trainprobe.records.activity import Activity
from trainprobe.records.loops import Loop
from trainprobe.records.trial import Pace, TimingOptions
from trainprobe.worker.devices.base import Device
from trainprobe.worker.observe.phases import Phases
from trainprobe.worker.pace.budget import Budget
from trainprobe.worker.pace.passes import LONG, Pass
from trainprobe.worker.pace.tally import Tally
from trainprobe.worker.queueing import UnhinderedWatch

# In units of the limit:
_GRACE = 1.9  # for a run, or a first evaluation, that would be over by then
_FINISHING = 3.0  # the same for a verdict's own run, which is then complete
_OUTER = 0.5  # after thinning begins, until loops over epochs are thinned too
_FREE = 0.2  # for setting up and waiting. What a verdict's run takes beyond it comes off the limit,
_LEFT = 0.15  # down to this
_STUCK = 0.5  # past the limit, in a loop that cannot be thinned
_LAST = 2.5  # after thinning begins, until the run is stopped
_TRIVIAL = {True: 0.002, False: 0.03}  # what is left of a loop, by whether it trains

_LATE_CHECKS, _LATE_SECONDS = 400, 20.0  # either must also have passed, for a slow model's sake
_GROWING_LAPS, _GROWING_SECONDS = 300, 5.0  # for a first pass whose memory rises
_WARM_UP = 6  # passes before the time counts, since they are what makes replay possible
_LATER_LAPS = 3
_LARGEST = 3  # laps after a cut, which brings a loader's largest batches first
_SPREAD = 2, 6  # visits among the epochs that are skipped, by how many there is time for
_STAGES = 16  # an outer loop no longer than this lists folds or stages, which all run
_COLD_OPTIMIZERS = 64  # laps to wait for every optimizer to step
_NEVER_UPDATES = 1024  # backward passes, after which no accumulation is plausible
_TIMED_STEPS = 8
_IN_LOCKSTEP = 12  # laps
_STUCK_IN_LOCKSTEP = 100  # steps


class Pacer(Tally):
    stop: Callable[[str], NoReturn]

    def __init__(
        self, activity: Activity, device: Device, phases: Phases, pace: Pace, timing: TimingOptions
    ) -> None:
        super().__init__(activity, device, phases)
        self.pace, self.timing = pace, timing
        self.budget = Budget(timing.step_seconds or pace.limit)
        self._whole = UnhinderedWatch()  # of the trial, with what the budget does not count
        # Real ranks hang unless all cut at one iteration, so they go by counts, not by the clock.
        self.lockstep = False
        self.is_held = False  # the program is in a call that must be seen to its end
        self.is_warm: Callable[[], bool] = lambda: True  # has every optimizer stepped enough?
        self._thinned_at = math.inf
        self._guided_at = math.inf  # backward passes
        self._is_growing = True  # as last looked at
        self._checks = self._late_checks = 0
        self._last_lap = 0.0, 0  # of a loop that could be thinned: the seconds and the checks

    def begin(self, new: Pass) -> Pass:
        new.start_seconds = self.budget.seconds()
        return super().begin(new)

    def should_cut(self, this: Pass) -> bool:
        """Whether to skip what is left of the loop. Asked after a lap."""
        with self._device.clock.paused():
            return self._decide(this)

    def _decide(self, this: Pass) -> bool:
        assert this.family is not None
        seconds = self.budget.seconds()
        lap, this.lapped = seconds - this.lapped, seconds
        if not this.is_drawn_from:
            self._last_lap = seconds, self._checks
        if this.family.holds_epochs and this.laps == self.timing.most_epochs:
            this.length, this.cut = this.at, True
            return True
        if self.budget.limit == math.inf or not (self.lockstep or self._is_past_limit(seconds)):
            return False
        if this.is_drawn_from or self._phases.current == "forward":  # a graph is being built
            return False
        if this.remaining is not None and this.remaining <= 2:
            return False
        if not (self._has_shown(this) and self._is_due(this, seconds)):
            return False
        if self._activity.updates > this.start[0]:
            each = (self._activity.backwards - this.start[1]) / this.laps
            self._guided_at = min(self._guided_at, self._activity.backwards + _LARGEST * each)
        this.is_in_lockstep = self.lockstep
        if this.is_outer and not self.lockstep:
            affordable = _OUTER * self._allowed(seconds) / max(lap, 1e-3)
            this.spread = int(min(max(affordable, _SPREAD[0]), _SPREAD[1]))
        self._thinned_at = min(self._thinned_at, seconds)
        self._activity.thinned_from = self._activity.thinned_from or self.position()
        # Real ranks may not have made the same comparisons, and a validation counts only its own.
        is_scoring = this.kind == "loader" and self._activity.backwards == this.start[1]
        self.cut(this, self.pace.advances and not (self.lockstep or is_scoring))
        return True

    def stepped(self) -> None:
        done, wanted = self._activity, self.timing.step_seconds
        if self.timing.steps_only and (done.updates or not done.optimizers):
            steps = done.steps
            enough = len(steps) >= _TIMED_STEPS and steps[-1].clock - steps[1].clock >= wanted
            if len(steps) >= _IN_LOCKSTEP if self.lockstep else enough:
                self.stop("its steps had been timed")
        self.check()

    def check(self) -> None:
        """Stop a run that thinning does not end, as in a library's own loop."""
        done, limit = self._activity, self.budget.limit
        self._checks += 1
        passes = done.backwards if done.optimizers else done.forwards
        if passes >= _WARM_UP or self._checks > 8 * _WARM_UP or self.pace.is_guide:
            self.budget.start()
        if self.pace.is_guide and self._has_guided():
            self.stop("it had shown enough to guide a search")
        if limit == math.inf or self.is_held or (self._checks % 4 and not self.lockstep):
            return
        if self.lockstep:
            is_over = done.updates > _STUCK_IN_LOCKSTEP * 20
            is_stuck = self._checks - self._last_lap[1] > _STUCK_IN_LOCKSTEP * 2
        else:
            seconds, (lap_seconds, lap_checks) = self.budget.seconds(), self._last_lap
            overtime = seconds - min(self._thinned_at, _GRACE * limit)
            self._late_checks += 4 * (overtime > 0)
            is_over = overtime > _LAST * limit
            is_over &= self._late_checks > _LATE_CHECKS or overtime > _LATE_SECONDS
            is_stuck = seconds > max(lap_seconds, limit) + _STUCK * limit
            is_stuck &= self._checks - lap_checks > 16 * LONG
        if (is_over or is_stuck) and self._has_trained():
            self.stop("its time was up")

    def _allowed(self, seconds: float) -> float:
        """A slow start and waits for other processes leave less, so the answer is still quick."""
        limit = self.budget.limit
        if self.pace.effort < 1 or self.timing.step_seconds:
            return limit
        besides = self.pace.spent + self._whole.seconds() - seconds - _FREE * limit
        return max(limit - max(besides, 0), _LEFT * limit)

    def _is_past_limit(self, seconds: float) -> bool:
        """The time is cut short only for a run that is far from ending within it."""
        limit = self.budget.limit
        if seconds >= min(limit, self._thinned_at):
            return True
        is_late = seconds >= _LEFT * limit and seconds >= self._allowed(seconds)
        return is_late and self._rest_of_run(seconds) > 2 * _FINISHING * limit

    def _has_trained(self) -> bool:
        done = self._activity
        is_building = self._phases.current == "forward" and not done.backwards
        return not is_building and (done.updates >= 3 or not 0 < done.backwards < _NEVER_UPDATES)

    def _has_guided(self) -> bool:
        """Whether it has had its time, and one loop has trained on its largest batches."""
        done = self._activity
        if self.is_held or self.lockstep or self.budget.seconds() < _GRACE * self.budget.limit:
            return False
        has_ended = any(_has_followed_its_last_batch(loop, done) for loop in done.loops)
        has_shown = has_ended or done.backwards >= self._guided_at
        return has_shown and done.updates >= _LATER_LAPS and self.is_warm()

    def _has_shown(self, this: Pass) -> bool:
        """Whether it has run for long enough to stand for the rest."""
        assert this.family is not None
        is_first = this.family.loop.passes == 1
        updates, backwards, _ = (a - b for a, b in zip(self.work(), this.start, strict=True))
        if this.is_outer:
            return this.laps >= _LATER_LAPS + is_first
        if this.laps < (LONG if is_first and not self.pace.is_guide else _LATER_LAPS):
            return False
        if not backwards:
            return True
        if updates < 2 + is_first:
            return backwards >= _NEVER_UPDATES
        return self.is_warm() or this.laps >= _COLD_OPTIMIZERS

    def _is_due(self, this: Pass, seconds: float) -> bool:
        assert this.family is not None
        if self.lockstep:
            return self._is_due_in_lockstep(this)
        limit, trains = self.budget.limit, self._activity.backwards > this.start[1]
        grace = _FINISHING if self.pace.effort >= 1 else _GRACE
        if self._thinned_at == math.inf and seconds + self._rest_of_run(seconds) < grace * limit:
            return False
        outer_time = min(self._thinned_at, limit) + _OUTER * self._allowed(seconds)
        if this.is_outer:
            untold = this.laps if this.family.holds_folds else math.inf  # as from KFold.split
            return seconds > outer_time and (this.length or untold) > _STAGES
        has_time = self._thinned_at == math.inf and seconds < _GRACE * limit
        if this.family.loop.passes == 1 and this.laps < _GROWING_LAPS:
            has_time |= seconds - this.start_seconds < self.pace.effort * _GROWING_SECONDS
        if has_time and self._grows_too_far(this):
            return False  # running on may show a queue filling, or the OOM itself
        rest = self._rest(this, seconds)
        if rest < _TRIVIAL[trains] * limit:
            return False
        if trains or not self._activity.optimizers:
            return True
        # What follows an evaluation or a rollout may need all that it collects.
        if this.family.loop.passes == 1 and seconds + rest < min(self._thinned_at, limit) + limit:
            return False
        return not self.pace.patient and (this.kind == "loader" or seconds > outer_time)

    def _grows_too_far(self, this: Pass) -> bool:
        if this.laps % LONG:
            return self._is_growing
        rates = this.series.rates()
        gain = rates.total * (this.remaining or math.inf) if rates and rates.by_site else 0
        self._is_growing = gain > this.series.recent_peak / 10
        return self._is_growing

    def _is_due_in_lockstep(self, this: Pass) -> bool:
        is_short = this.length is not None and this.length <= 2 * _IN_LOCKSTEP
        return this.is_outer or (this.laps >= _IN_LOCKSTEP and not is_short)

    def _rest(self, this: Pass, seconds: float, part: float = 0.0) -> float:
        """Seconds that it would still take, when `part` of its current iteration is done."""
        if this.remaining is None:
            return math.inf
        done = this.at - this.skipped + part
        return (seconds - this.start_seconds) * (this.remaining - part) / max(done, 1e-9)

    def _rest_of_run(self, seconds: float) -> float:
        part, rest = 0.0, math.inf
        for each in reversed([p for p in self.open if p.family and not p.is_drawn_from]):
            rest = self._rest(each, seconds, part)
            part = (each.at + part) / each.length if each.length else 0.0
        return rest


def _has_followed_its_last_batch(loop: Loop, done: Activity) -> bool:
    """A short batch cuts up the cache, which shows when full ones come after it."""
    if not loop.updates:  # which counts whole passes only
        return False
    ends_short = bool(loop.samples and loop.batch_size and loop.samples % loop.batch_size)
    if loop.cut or not ends_short or loop.ran > (loop.length or 0):
        return True
    return done.backwards >= loop.backwards * (1 + _LARGEST / loop.ran)
