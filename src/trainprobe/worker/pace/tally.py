"""Keeps count of the program's loops: their iterations and their time."""

from collections.abc import Mapping

from trainprobe.records.activity import Activity, Phase
from trainprobe.records.loops import (
    INPUT,
    OTHER,
    VALIDATION,
    Loop,
    Position,
    no_times,
    plus,
)
from trainprobe.worker.devices.base import Device
from trainprobe.worker.observe.phases import Phases
from trainprobe.worker.pace.forecast import Forecast
from trainprobe.worker.pace.laps import kind_of
from trainprobe.worker.pace.passes import LONG, Family, Pass
from trainprobe.worker.pace.projector import Projector

_MILESTONES = 512


class Tally:
    def __init__(self, activity: Activity, device: Device, phases: Phases) -> None:
        self.open: list[Pass] = []
        self._activity, self._device, self._phases = activity, device, phases
        self._families: dict[object, Family] = {}
        self._growth = Projector(device, phases, self.open)
        self._skipped_steps = 0.0
        self._milestone_gap = 1e-3

    def work(self) -> tuple[int, int, int]:
        done = self._activity
        return done.updates, done.backwards, done.forwards

    def position(self) -> Position:
        step = self._activity.updates + round(self._skipped_steps)
        for each in reversed(self.open):
            if each.family and each.family.holds_epochs and not each.family.holds_folds:
                return Position(step, each.at + 1 if each.counter is None else each.counter)
        return Position(step)

    def reached(self, step: int) -> None:
        """A trainer knows its count, which a loader that reads ahead would put too low."""
        if self._skipped_steps:
            self._skipped_steps = max(step - self._activity.updates, 0)

    def idle_phase(self) -> Phase:
        """What the program is doing, if it is not running a model."""
        backwards = self._activity.backwards
        training = [p.family for p in self.open if p.family and backwards > p.start[1]]
        if not training:
            return "after training" if self._activity.backwards else "inputs"
        return "between epochs" if all(family.holds_epochs for family in training) else "inputs"

    def begin(self, new: Pass) -> Pass:
        enclosing = (p.feeder or p for p in reversed(self.open) if p.in_body)
        new.parent = next((p for p in enclosing if not p.is_drawn_from), None)
        self._device.clock.tick()
        new.start, new.start_step = self.work(), self.position().step
        new.start_times = new.mark = self._device.clock.times.copy()
        self.open.append(new)
        if self._phases.current in ("between epochs", "after training") and new.kind == "loader":
            self._phases.enter("inputs")
        return new

    def lap(self, this: Pass) -> bool:
        """Note the end of an iteration. False if the loop has had nothing to do with a model."""
        this.at += 1
        if self._activity.updates == this.start[0]:
            this.idle = this.at
        if this.family is None and self.work() == this.start:
            return False
        clock = self._device.clock
        with clock.paused():
            family = this.family or self._attach(this)
            now = clock.times.copy()
            times, this.mark = plus(now, this.mark, -1), now
            is_warm = this.laps > (family.loop.passes == 1)
            if not this.cut:
                this.marks.lap(this.laps + 1, this.at, family.habits)
            holding = [each for each in family.habits.each_lap or () if each.outcome]
            kind = kind_of(this.answers).union(holding)
            this.lap_times.add(kind, times, is_warm)
            this.answered.add(this.answers)
            if is_warm:
                family.warm, family.warm_count = plus(family.warm, times), family.warm_count + 1
            this.laps += 1
            this.is_outer, this.holds_loop = this.holds_loop, False
            self._growth.lap(this, family, kind)
            if this.laps == 1 and this.kind == "loader" and not this.is_drawn_from:
                self._phases.is_later_epoch |= family.loop.trains
            self._note_milestone(sum(now))
        return True

    def cut(self, this: Pass, follows_counters: bool) -> None:
        assert this.family is not None
        this.cut, habits = True, this.family.habits
        this.family.leftovers.add((), self._device.live_by_site(), ())
        if follows_counters:
            this.forecast = Forecast(this.marks.rates(this.at, habits), this.at, habits)

    def skip(self, this: Pass, kinds: Mapping[tuple[bool, ...], int]) -> None:
        """Count iterations that will not run, by their answers to the loop's tests."""
        family, count = this.family, sum(kinds.values())
        if family is None or not count:
            return
        clock = self._device.clock
        with clock.paused():
            mix = this.mix(kinds)
            times = this.times_of(mix)
            clock.skip(times)
            if this.forecast is not None and this.forecast.has_counters:
                this.forecast.advance(count)
                self._activity.has_advanced = True
            this.mark = plus(this.mark, times)
            family.warm, family.warm_count = plus(family.warm, times), family.warm_count + count
            steps = self._steps_in_a_lap(this, family)
            self._skipped_steps += count * steps
            self._activity.is_count_rough |= steps != round(steps)
            self._growth.project(this, family, count, mix)
            this.at, this.skipped = this.at + count, this.skipped + count
            self._note_milestone(sum(clock.times))

    def end(self, this: Pass, is_left: bool = False) -> None:
        """`is_left` says that the program broke out of it."""
        if this not in self.open:
            return
        if this.family is None and (this.feeder or self.work() == this.start):
            self.open.remove(this)
            return
        with self._device.clock.paused():
            family = this.family or self._attach(this)
            if this.cut and not is_left:
                family.loop.is_open_ended |= this.remaining is None
                self.skip(this, {this.answers: this.remaining or 0} if this.laps else {})
            if not this.skipped:
                self._growth.note_trend(this)
            if not this.cut:
                this.marks.rates(this.at - is_left, family.habits)
                tells = this.at > LONG if is_left else this.length is None  # as a generator's end
                family.left_at = this.at if tells else None
            self._close(this, family)
            self.open.remove(this)
            self._tell_parent(this, family)

    def note_trends(self) -> None:
        for each in self.open:
            if not each.cut:
                self._growth.note_trend(each)

    def finish(self) -> None:
        self._activity.position = self.position()
        for each in reversed(list(self.open)):
            if each.in_body and not each.feeder:
                each.at += 1
            self.end(each, is_left=True)
            if each.family:
                each.family.loop.is_unfinished = True

    def _steps_in_a_lap(self, this: Pass, family: Family) -> float:
        """A long wait before the first update, as while a buffer fills, does not come again."""
        steps, laps = self.position().step - this.start_step, this.at - this.idle
        if family.loop.passes == 1 and steps > 1 and this.idle * steps > 2 * laps:
            return (steps - 1) / max(laps - 1, 1)
        return (family.steps + steps) / (family.loop.iterations + this.at)

    def _attach(self, this: Pass) -> Family:
        parent = this.parent and (this.parent.family or self._attach(this.parent))
        key = parent, this.kind, this.site, this.source
        if key not in self._families:
            loop = Loop(this.kind, this.site, parent.loop if parent else None)
            loop.began = sum(this.start_times)
            self._families[key] = Family(loop)
            self._activity.loops.append(loop)
        family = this.family = self._families[key]
        family.loop.passes += 1
        return family

    def _close(self, this: Pass, family: Family) -> None:
        loop, clock = family.loop, self._device.clock
        updates, backwards, _ = (a - b for a, b in zip(self.work(), this.start, strict=True))
        loop.updates, loop.backwards = loop.updates + updates, loop.backwards + backwards
        loop.ran, loop.skipped = loop.ran + this.at - this.skipped, loop.skipped + this.skipped
        loop.length, loop.cut = this.length, loop.cut or this.cut
        loop.is_drawn_from = this.is_drawn_from
        times = plus(clock.times, this.start_times, -1)
        if (
            this.kind == "loader"
            and not (backwards or this.is_drawn_from)
            and self._activity.optimizers
        ):
            for slot in (INPUT, OTHER):  # waiting for its batches is part of validating
                clock.move(times[slot], slot, VALIDATION)
                times[VALIDATION], times[slot] = times[VALIDATION] + times[slot], 0.0
        loop.times = plus(loop.times, times)
        loop.lap = (
            plus(no_times(), family.warm, 1 / family.warm_count)
            if family.warm_count
            else plus(no_times(), loop.times, 1 / max(loop.iterations, 1))
        )
        family.laps = this.lap_times.after(family.laps)
        family.steps += self.position().step - this.start_step
        this.describe(loop)

    def _tell_parent(self, this: Pass, family: Family) -> None:
        updates = self._activity.updates - this.start[0]
        is_epoch = not this.is_drawn_from and updates >= (1 if this.kind == "loader" else 2)
        if (parent := this.parent) and parent.family and not this.is_drawn_from:
            parent.holds_loop |= this.at > LONG or this.is_outer
            parent.family.holds_epochs |= is_epoch
            parent.family.holds_folds |= family.holds_epochs
        self._phases.is_later_epoch &= not is_epoch
        if is_epoch and self._phases.current in ("inputs", "between epochs", "evaluation"):
            self._phases.enter(self.idle_phase())

    def _note_milestone(self, seconds: float) -> None:
        milestones = self._activity.milestones
        if not milestones or seconds >= milestones[-1][0] + self._milestone_gap:
            milestones.append((seconds, self.position()))
            if len(milestones) > _MILESTONES:
                del milestones[1:-1:2]
                self._milestone_gap = 2 * seconds / _MILESTONES
