"""How long any stretch of a recorded run would take in full, on the device that it stands for.

Loops that were shortened are counted at their real length. On the virtual GPU, operators take
their predicted time, and the time that the simulator spent on them is left out.
"""

import statistics
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from trainprobe.commands.speed import pipeline
from trainprobe.commands.speed.seconds import Parts, Seconds, summed
from trainprobe.gpu.timing.step import span_seconds
from trainprobe.records.activity import Activity, Lap, Loop, Reading
from trainprobe.records.gpu import Gpu
from trainprobe.ties import quartiles

# An allowance, not a measurement: a simulated checkpoint is mostly holes.
_WRITING_A_BYTE = Seconds(1 / 2e9, 1 / 500e6, 1 / 150e6)
_UNTOLD = 1e-3  # seconds between two steps
_ENOUGH = 3  # steps to average; with more, the earliest is dropped as warm-up too
_PARTS = {
    "forward": "training",
    "backward": "training",
    "optimizer": "training",
    "evaluation": "validation",
    "saving": "saving",
}


class Stretches:
    """`gpu` is None for a run on a real device."""

    def __init__(self, activity: Activity, gpu: Gpu | None, cpus: int | None = None) -> None:
        self.activity = activity
        self.cut_short: list[Loop] = []  # loops that were met, and whose length nothing says
        self._cpus = cpus
        self._ends = [Reading(), *(span.end for span in activity.spans)]
        self._clocks = [end.clock for end in self._ends]
        self._predicted = span_seconds(activity, gpu) if gpu else None
        loops = (loop for loop in activity.loops if loop.laps and loop.kind != "steps")
        self._loops = sorted(loops, key=lambda loop: (loop.begin.clock, -end_of(loop).clock))
        self._overhead = self._seconds_per_operator()

    @property
    def end(self) -> Reading:
        return self._ends[-1]

    def between(self, begin: Reading, end: Reading, *, steps: bool = True) -> Parts:
        """`steps` False leaves out training outside loops, which belongs to the loop before it."""
        found = Parts()
        for a, b, loop in self._stretches(begin, end):
            stretch = self._straight(a, b, in_lap=False)
            found += stretch if steps else stretch.without("training")
            found += self.whole(loop) if loop else Parts()
        return found

    def as_run(self, begin: Reading, end: Reading) -> Parts:
        """With loops as short as they were."""
        return self._straight(begin, end, in_lap=False)

    def whole(self, loop: Loop) -> Parts:
        if loop.cut and loop.length is None and loop not in self.cut_short:
            self.cut_short.append(loop)
        count = loop.length if loop.cut and loop.length else len(loop.laps)
        pace = self.pace([loop], loop)
        found = self.opening(loop, pace) + (pace + self.occasional(loop)) * count
        validates = self.activity.backwards and not loop.trains
        return Parts(validation=found.total) if validates else found

    def pace(self, passes: list[Loop], loader: Loop | None) -> Parts:
        """The mean iteration after warm-up, with its wait for `loader`."""
        steps = _steady_steps(passes)
        if loader and loader.cut and passes[0].kind != "loader":  # later draws were repeats
            until = loader.laps[loader.in_order - 1].reading.clock
            steps = [step for step in steps if step[1].clock <= until] or steps
        costs = [self._laps(begin, end) for begin, end, _ in steps]
        pace = summed(costs) * (1 / sum(count for *_, count in steps))
        if self._predicted is None:
            each = [cost.total.likely / n for cost, (*_, n) in zip(costs, steps, strict=True)]
            low, _, high = quartiles(each)
            pace = _widened(pace, low, high)
        if loader and loader.workers and (feed := pipeline.feed_of(self.activity, loader)):
            step = pace.without("input").total
            both = pipeline.fed(step, feed, loader.workers, self.activity.cores, self._cpus)
            as_seen = self._predicted is None and self._cpus is None
            pace["input"] = both.beyond(step).at_least(pace["input"] if as_seen else Seconds())
        return pace

    def opening(self, loop: Loop, pace: Parts) -> Parts:
        """What a pass's first iterations take beyond their share: starting workers, warming up."""
        laps = loop.laps[: loop.in_order][:2] or loop.laps[:1]
        return self._laps(loop.begin, laps[-1].reading).beyond(pace * len(laps))

    def occasional(self, loop: Loop) -> Parts:
        """For each iteration, its share of what only some do, as under `if step % 500 == 0`."""
        visits = (visit for visit in loop.visits if visit.share)
        extras = (self.between(v.begin, v.end, steps=False) * v.share for v in visits)
        return summed(extras).without("input")

    def _laps(self, begin: Reading, end: Reading) -> Parts:
        return summed(
            self._straight(a, b, in_lap=True) + (self.whole(loop) if loop else Parts())
            for a, b, loop in self._stretches(begin, end, proper=True)
        )

    def _stretches(
        self, begin: Reading, end: Reading, proper: bool = False
    ) -> Iterator[tuple[Reading, Reading, Loop | None]]:
        """The outermost loops inside, each with the stretch before it, and then what is left."""
        start = begin.clock
        for loop in self._loops:
            inside = begin.clock <= loop.begin.clock and end_of(loop).clock <= end.clock
            if inside and not (proper and loop.begin.clock == start):
                yield begin, loop.begin, loop
                begin = end_of(loop)
        yield begin, end, None

    def _straight(self, begin: Reading, end: Reading, in_lap: bool) -> Parts:
        found = Parts()
        for index in range(bisect_right(self._clocks, begin.clock) - 1, len(self._ends) - 1):
            a = max(begin, self._ends[index], key=lambda reading: reading.clock)
            b = min(end, self._ends[index + 1], key=lambda reading: reading.clock)
            if a.clock >= end.clock:
                break
            found["input"] += Seconds.measured(b.waited - a.waited)
            part = _PARTS.get(self.activity.spans[index].phase, "other")
            found[part] += self._piece(index, a, b, in_lap)
        return found

    def _piece(self, index: int, a: Reading, b: Reading, in_lap: bool) -> Seconds:
        """Part of one span, without its waiting."""
        wall = (b.clock - a.clock) - (b.waited - a.waited)
        if self._predicted is None:
            return Seconds.measured(wall)
        span, operators = self.activity.spans[index], b.operators - a.operators
        found = Seconds()
        if operators and (whole := self._predicted[index]):
            share = operators / (span.end.operators - self._ends[index].operators)
            found = Seconds(whole.low, whole.seconds, whole.high) * share
        if _PARTS.get(span.phase) == "training" or (span.phase == "evaluation" and in_lap):
            return found  # the program's own Python is lost among the simulator's
        host = Seconds.measured(wall - operators * self._overhead)
        if in_lap:  # this little may all be the simulator's, so only the slow end counts it
            doubt = _UNTOLD + operators * self._overhead
            host = host.beyond(Seconds(doubt, doubt, 0))
        return found + host.at_least(_WRITING_A_BYTE * span.saved_bytes)

    def _seconds_per_operator(self) -> float:
        """What the simulator takes, judged by the spans that hold little else."""
        rates = [
            ((b.clock - a.clock) - (b.waited - a.waited)) / (b.operators - a.operators)
            for (a, b), span in zip(pairwise(self._ends), self.activity.spans, strict=True)
            if b.operators > a.operators and span.phase in ("forward", "backward", "evaluation")
        ]
        return statistics.median(rates or [0])


def end_of(loop: Loop) -> Reading:
    """Of its last iteration. An iterator may be kept long after that."""
    ends = [loop.laps[-1].reading, *(visit.end for visit in loop.visits[-1:])]
    return max(ends, key=lambda reading: reading.clock)


def _steady_steps(passes: list[Loop]) -> list[tuple[Reading, Reading, int]]:
    """From one update to the next, with the number of iterations between them."""
    steps: list[tuple[Reading, Reading, int]] = []
    cold = set()
    for loop in passes:
        places = {id(lap): place for place, lap in enumerate(loop.laps)}
        for a, b in pairwise(_comparable(loop)):
            if places[id(a)] < (loop.feed.batches if loop.feed else 0):
                cold.add(len(steps))  # its batch had been read ahead, so the workers were idle
            steps.append((a.reading, b.reading, places[id(b)] - places[id(a)]))
    if not steps:  # passes of a single batch
        return [(passes[-1].begin, passes[-1].laps[0].reading, 1)]
    warm = [step for place, step in enumerate(steps) if place and place not in cold]
    return warm if len(warm) >= _ENOUGH else steps[len(steps) > _ENOUGH :]


def _comparable(loop: Loop) -> list[Lap]:
    stepped = loop.step_laps()
    return stepped if len(stepped) > 1 else loop.laps[: loop.in_order]


def _widened(pace: Parts, low: float, high: float) -> Parts:
    """So that its range takes in these two totals."""
    total = pace.total
    if not total.likely:
        return pace
    less, more = min(low, total.low) / total.likely, max(high, total.high) / total.likely
    return Parts(
        {k: replace(s, low=s.likely * less, high=s.likely * more) for k, s in pace.items()}
    )
