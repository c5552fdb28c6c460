"""Keeps count of the program's loops: their iterations, their time and the memory they leave."""

from collections.abc import Mapping

from trainprobe.records.activity import Activity, Phase
from trainprobe.records.loops import (
    INPUT,
    OTHER,
    VALIDATION,
    Loop,
    Position,
    Trend,
    no_times,
    plus,
)
from trainprobe.worker.devices.base import Device
from trainprobe.worker.observe.phases import Phases
from trainprobe.worker.pace.growth import Ballast, Rates
from trainprobe.worker.pace.laps import Kind
from trainprobe.worker.pace.passes import Family, Pass

LONG = 8  # iterations
_MILESTONES = 512


class Tally:
    def __init__(self, activity: Activity, device: Device, phases: Phases) -> None:
        self.open: list[Pass] = []
        self._activity, self._device, self._phases = activity, device, phases
        self._families: dict[object, Family] = {}
        self._ballast = Ballast()
        self._skipped_steps = 0.0
        self._milestone_gap = 1e-3
        phases.on_peak = self._on_peak

    def work(self) -> tuple[int, int, int]:
        done = self._activity
        return done.updates, done.backwards, done.forwards

    def position(self) -> Position:
        step = self._activity.updates + round(self._skipped_steps)
        for each in reversed(self.open):
            if each.family and each.family.holds_epochs and not each.family.holds_folds:
                return Position(step, each.at + 1 if each.counter is None else each.counter)
        return Position(step)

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
        if this.family is None and self.work() == this.start:
            return False
        clock = self._device.clock
        with clock.paused():
            family = this.family or self._attach(this)
            now = clock.times.copy()
            times, this.mark = plus(now, this.mark, -1), now
            is_warm = this.laps > (family.loop.passes == 1)
            this.lap_times.add(this.lap_kind, times, is_warm)
            if is_warm:
                family.warm, family.warm_count = plus(family.warm, times), family.warm_count + 1
            this.laps += 1
            this.is_outer, this.holds_loop = this.holds_loop, False
            if not this.cut and this.series.is_due:
                if self._phases.current == "evaluation":  # one span, however many calls it has
                    self._phases.split()
                this.series.add(this.at, self._ballast.on_top_of(self._device.live_by_site()))
            if this.laps == 1:
                self._first_lap(this, family)
            self._note_milestone(sum(now))
        return True

    def skip(self, this: Pass, kinds: Mapping[Kind, int]) -> None:
        """Count iterations that will not run, by their kinds."""
        family, count = this.family, sum(kinds.values())
        if family is None or not count:
            return
        clock = self._device.clock
        with clock.paused():
            basis, times = this.lap_times.after(family.laps), no_times()
            for kind, number in kinds.items():
                times = plus(times, basis.mean(kind), number)
            clock.skip(times)
            this.mark = plus(this.mark, times)
            family.warm, family.warm_count = plus(family.warm, times), family.warm_count + count
            steps = family.steps + self.position().step - this.start_step
            self._skipped_steps += count * steps / (family.loop.iterations + this.at)
            self._project(this, family, count)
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
                self.skip(this, {this.lap_kind: this.remaining or 0} if this.laps else {})
            if not this.skipped:
                self._note_trend(this)
            if not this.cut:
                family.left_at = this.at if is_left and this.at > LONG else None
            self._close(this, family)
            self.open.remove(this)
            self._tell_parent(this, family)

    def note_trends(self) -> None:
        for each in self.open:
            if not each.cut:
                self._note_trend(each)

    def finish(self) -> None:
        self._activity.position = self.position()
        for each in reversed(list(self.open)):
            if each.in_body and not each.feeder:
                each.at += 1
            self.end(each, is_left=True)
            if each.family:
                each.family.loop.is_unfinished = True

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

    def _first_lap(self, this: Pass, family: Family) -> None:
        loop, live = family.loop, this.series.first[0].live if this.series.first else {}
        if this.kind == "loader" and loop.trains and not this.is_drawn_from:
            self._phases.is_later_epoch = True
        if loop.trend and family.opening is not None:
            site = loop.trend.site
            gained = live.get(site, 0) - family.opening.get(site, 0)
            expected = family.rates.by_site.get(site, 0) if family.rates else 0
            loop.trend.outlives = (
                0 < 0.75 * expected * loop.iterations / (loop.passes - 1) <= gained
            )
        family.opening = live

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

    def _rates(self, this: Pass) -> Rates | None:
        """A short pass goes by the long one before it, unless a queue has since filled."""
        family = this.family
        assert family is not None
        if family.rates is None or len(this.series.samples) >= LONG * 2:
            family.rates = this.series.rates() or family.rates
        elif len(this.series.first) > 1:
            for site in [
                s for s in family.rates.every_lap if not this.series.gains_in_every_lap(s)
            ]:
                self._ballast.drop(site)
                self._phases.retract()
                family.rates.by_site.pop(site, None)
        return family.rates if family.rates and family.rates.by_site else None

    def _note_trend(self, this: Pass) -> Rates | None:
        if this.family is None:
            return None
        loop, rates = this.family.loop, self._rates(this)
        if rates is None:
            loop.trend = None
            return None
        site = max(rates.by_site, key=rates.by_site.__getitem__)
        if self._device.is_rebuilt(site):  # the old and the new then exist together
            rates.of_peak = max(rates.of_peak, rates.total + rates.by_site[site])
        outlives = bool(loop.trend and loop.trend.outlives)
        at = this.at, loop.iterations + this.at
        loop.trend = Trend(rates.total, rates.of_peak, site, this.series.recent_peak, *at, outlives)
        return rates

    def _project(self, this: Pass, family: Family, count: int) -> None:
        rates = self._rates(this) if this.skipped else self._note_trend(this)
        if rates is not None:
            live = self._device.live_by_site()
            self._phases.split()  # what ran so far stood without it
            for site, rate in rates.by_site.items():
                self._ballast.add(site, rate * count, live.get(site, 0))
            this.series.peak = round(this.series.recent_peak + rates.of_peak * count)
            self._phases.project(this.series.peak)

    def _on_peak(self, peak: int) -> int:
        extra = self._ballast.total(self._device.live_by_site()) if self._ballast else 0
        for each in self.open:
            if peak + extra > each.series.peak:
                each.series.peak = peak + extra
        return extra

    def _note_milestone(self, seconds: float) -> None:
        milestones = self._activity.milestones
        if not milestones or seconds >= milestones[-1][0] + self._milestone_gap:
            milestones.append((seconds, self.position()))
            if len(milestones) > _MILESTONES:
                del milestones[1:-1:2]
                self._milestone_gap = 2 * seconds / _MILESTONES
