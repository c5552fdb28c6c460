"""Decides when a loop has shown all that it is going to, so that the program can move on."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from trainprobe.records.activity import Activity, Lap, Loop
from trainprobe.records.trial import TimingOptions
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.observe.gauge import Gauge

UPDATES = 3  # optimizer state first meets activations in the second
_LAPS = 5  # the first allocates what lasts, and growth takes three more differences to show
_PATIENCE = 12  # steps to wait for the allocator to settle, or for a second optimizer to step
_SUSPICION = 40  # steps to see whether growth that matters levels off, as a bounded queue does
_TIMED_LAPS = (8, 2_000)  # the fewest and the most, of a loop that is being timed
_NEVER_UPDATES = 1024  # backward passes, after which no accumulation is plausible
_RESTARTS = 100  # of an epoch, by a `while` loop that may never end
_RESTARTS_IN_STEP = 4  # of a loop over micro-batches, likewise


class Allowance(NamedTuple):
    """How much more of a loop is cheap enough to simply run."""

    iterations: int
    calls: int  # of modules
    seconds: float


_SHORT = {"for": Allowance(100, 20_000, 10.0), "loader": Allowance(64, 2_000, 2.0)}
_ROLLOUT = Allowance(10_000, 100_000, 20.0)  # what follows may be sized by what it collects
_UNPACED = Allowance(200, 20_000, 10.0)
_UNSHORTENED_SECONDS = 15.0


class Work(NamedTuple):
    updates: int
    backwards: int
    forwards: int
    calls: int

    def since(self, earlier: "Work") -> "Work":
        return Work(*(now - then for now, then in zip(self, earlier, strict=True)))


@dataclass(eq=False)
class Pass:
    """A loop while it runs. Most never touch a model, and are never recorded."""

    loop: Loop
    parent: "Pass | None"
    start: Work
    began: float
    index: int | None = None  # in Activity.loops
    in_body: bool = False
    feeder: "Pass | None" = None  # the loader that a `for` loop merely iterates over
    holds_epochs: bool = False  # each iteration contains a whole training loop
    cut_inside: bool = False
    runs_out: bool = False  # it is short, and will be left to finish
    pending: bool = False  # a loader that has yet to show its largest batches
    wants_more: Callable[[], bool] | None = None  # a trainer library, of a loader that was cut
    extras: int = 0  # batches given for that reason


class Pacer:
    def __init__(
        self, activity: Activity, hooks: Hooks, gauge: Gauge, shorten: bool, capacity: int
    ) -> None:
        self.shorten = shorten
        # Real ranks hang unless all cut at one iteration, so they go by counts, not by readings.
        self.lockstep = False
        self.patient = False
        self.forced: set[str] = set()
        self._forced_at = 1  # the update count; optimizer state must exist first
        self.timing = TimingOptions(0)
        self._hooks = hooks
        self.open: list[Pass] = []
        self.is_warm: Callable[[], bool] = lambda: True  # has every optimizer stepped enough?
        self.stop: Callable[[str], None] = lambda reason: None
        self._activity = activity
        self._gauge = gauge
        self._capacity = capacity
        self._unpaced: Pass | None = None
        self._timed: dict[object, Pass] = {}
        self._restarts: Counter[object] = Counter()

    def work(self) -> Work:
        done = self._activity
        return Work(done.updates, done.backwards, done.forwards, self._hooks.module_calls)

    def begin(self, loop: Loop) -> Pass:
        enclosing = (p for p in reversed(self.open) if p.loop.kind == "for" and not p.feeder)
        parent = next((p for p in enclosing if p.in_body), None)
        loop.begin = self._gauge.moment()
        self.open.append(Pass(loop, parent, self.work(), time.perf_counter()))
        return self.open[-1]

    def lap(self, current: Pass) -> bool:
        """Note the end of an iteration. False if the loop has had nothing to do with a model."""
        work = self.work()
        if current.feeder or work[:3] == current.start[:3]:
            return False
        loop = current.loop
        self._record(current)
        loop.trains = work.backwards > current.start.backwards
        seconds = time.perf_counter() - current.began
        loop.laps.append(Lap(self._gauge.read(current), work.updates, seconds))
        loop.in_order += not loop.cut
        return True

    def end(self, current: Pass) -> None:
        if current not in self.open:
            return
        self.open.remove(current)
        if current.index is not None:
            current.loop.end = self._gauge.read(current)
            self._gauge.leave(current)
            done = self.work().since(current.start)
            in_step = current.loop.trains and done.updates < UPDATES
            weight = _RESTARTS // _RESTARTS_IN_STEP if in_step else 1
            self._restarts[current.loop.kind, current.loop.site] += weight
        if parent := current.parent:
            parent.holds_epochs |= self.work().since(current.start).updates >= UPDATES
            parent.cut_inside |= current.loop.cut or current.cut_inside

    def should_cut(self, current: Pass) -> bool:
        """Whether to skip what is left of the loop. Asked after a lap."""
        if current.holds_epochs and len(current.loop.laps) == self.timing.most_epochs:
            current.loop.cut = self._activity.shortened = True
            return True
        if not self.shorten or current.runs_out or not self._repeats(current):
            return False
        loop = current.loop
        if self._is_being_timed(current):
            return False
        if loop.kind == "for" and any(p.pending and p.loop.laps for p in self.open):
            return False
        is_rollout = not loop.trains and (loop.kind == "for" or self.patient)
        allowance = _ROLLOUT if is_rollout else _SHORT[loop.kind]
        if loop.length is not None and not current.cut_inside:
            current.runs_out = self._within(current, allowance, loop.length - len(loop.laps))
        if current.runs_out or len(loop.laps) == loop.length:
            return False
        loop.cut = self._activity.shortened = True
        return True

    def forces(self, site: str) -> bool:
        """Whether to take a branch now. One in each update, in case an early one ends the loop."""
        if site not in self.forced or self._activity.updates <= self._forced_at:
            return False
        self.forced.remove(site)
        self._forced_at = self._activity.updates
        return True

    def went_round(self, current: Pass) -> None:
        """A lap of a loop that ends is progress, unless an endless one keeps starting it again."""
        outer = current.parent
        while outer is not None and outer.loop.length is None:
            outer = outer.parent
        if outer or self._restarts[current.loop.kind, current.loop.site] < _RESTARTS:
            self.progressed()

    def progressed(self) -> None:
        """The program did something new, or went round a loop that is known to end."""
        if self._unpaced is not None:
            self._gauge.leave(self._unpaced)
            self._unpaced = None

    def stepped(self, new_loop: Callable[[], Loop]) -> None:
        """Count a step against loops that cannot be shortened, and stop one that repeats."""
        done = self._activity
        steps, wanted = done.steps, self.timing.step_seconds
        enough = len(steps) >= _TIMED_LAPS[0] and steps[-1].clock - steps[1].clock >= wanted
        enough = len(steps) >= _PATIENCE if self.lockstep else enough
        if self.timing.steps_only and enough and (done.updates or not done.optimizers):
            self.stop("its steps had been timed")
        if self._unpaced is None:
            self._unpaced = Pass(new_loop(), None, self.work(), time.perf_counter())
            return
        current, work = self._unpaced, self.work()
        seconds = time.perf_counter() - current.began
        current.loop.trains = work.backwards > current.start.backwards
        current.loop.laps.append(Lap(self._gauge.read(current), work.updates, seconds))
        current.loop.in_order += 1
        if self.shorten:
            long = not self._within(current, _UNPACED, len(current.loop.laps))
        else:
            long = seconds > _UNSHORTENED_SECONDS
        if long and self._repeats(current):
            current.loop.cut = True
            self._record(current)
            self.stop("a loop had begun to repeat itself")

    def _is_being_timed(self, current: Pass) -> bool:
        """In a timed run, the first pass of each innermost loop goes on for a while."""
        loop, wanted = current.loop, self.timing.step_seconds
        if self.lockstep:
            return False
        if not wanted or current.holds_epochs or len(loop.laps) >= _TIMED_LAPS[1]:
            return False
        is_first = self._timed.setdefault((loop.site, loop.source), current) is current
        spent = loop.laps[-1].reading.clock - loop.laps[1].reading.clock
        return is_first and spent < (wanted if loop.trains else wanted / 4)

    def _record(self, current: Pass) -> None:
        if current.index is not None:
            return
        if current.parent is not None:
            self._record(current.parent)
            current.loop.parent = current.parent.index
        current.index = len(self._activity.loops)
        current.loop.start = self._gauge.read(current)
        self._activity.loops.append(current.loop)

    def _within(self, current: Pass, allowance: Allowance, iterations: int) -> bool:
        if self.lockstep:  # ranks may not call the same modules, either
            return iterations <= allowance.iterations // 4
        laps = current.loop.laps
        calls = self.work().since(current.start).calls / len(laps)
        seconds = (laps[-1].seconds - laps[0].seconds) / max(len(laps) - 1, 1)
        cost = iterations, iterations * calls, iterations * seconds
        return all(spent <= allowed for spent, allowed in zip(cost, allowance, strict=True))

    def _repeats(self, current: Pass) -> bool:
        loop, done = current.loop, self.work().since(current.start)
        if loop.trains and not done.updates:
            return done.backwards >= _NEVER_UPDATES
        steps = loop.step_laps()
        if len(steps) < (2 if current.holds_epochs else _LAPS):
            return False
        if self.lockstep:
            return len(steps) >= (2 if current.holds_epochs else _PATIENCE)
        if self._grows_on(loop, steps):
            return False
        if len(steps) >= (_LAPS if current.holds_epochs else _PATIENCE):
            return True
        before, last = steps[-2].reading, steps[-1].reading
        new_high = last.peak_allocated > max(lap.reading.peak_allocated for lap in steps[:-1])
        settled = not new_high and last.reserved <= before.reserved and last.held <= before.held
        return settled and (self.is_warm() or not loop.trains)

    def _grows_on(self, loop: Loop, steps: list[Lap]) -> bool:
        """Whether memory is rising fast enough to matter, and has not been watched for long."""
        rises = [b.reading.held - a.reading.held for a, b in pairwise(steps[-4:])]
        if len(steps) >= _SUSPICION or len(rises) < 3 or min(rises) <= 0:
            return False
        return min(rises) * (loop.length or 10**6) > self._capacity / 20
