"""Sums a recorded run, and divides it into what happens once, in each epoch and for each batch."""

import math
from dataclasses import dataclass, replace

from trainprobe.commands.plan.budget import VALIDATION_HOST, Schedule, Written
from trainprobe.commands.plan.shape import Shape, epoch_length, samples_in_a_lap
from trainprobe.commands.speed import pipeline
from trainprobe.commands.speed.seconds import Parts, Seconds
from trainprobe.gpu.timing.step import step_time
from trainprobe.records.activity import Activity
from trainprobe.records.gpu import Gpu
from trainprobe.records.loops import PREDICTED, SLOTS, Loop, Times, no_times, plus
from trainprobe.units import format_duration

# Allowances for what the virtual GPU skips. They are not measurements.
_STARTING_CUDA = Seconds(0.5, 2.0, 4.0)
_MAKING_A_PARAMETER = Seconds(1 / 1e9, 1 / 150e6, 1 / 50e6)  # drawing it, or reading it from disk
_COMPILING_AN_OPERATOR = Seconds(0.02, 0.08, 0.3)  # the low end is for a warm cache
# Times its prediction, within which 19 in 20 published training steps stayed when their model was
# left out of the fit. benchmarks/time_accuracy.py measures that share.
MOST_MARGIN = 1.3
_WORTH_SAYING = 0.1  # of a batch's time, by which its slow end is beyond that margin


@dataclass
class Feeding:
    """What is known of the machine that will load the data."""

    cpus: int | None = None
    samples_per_second: float | None = None


def schedule_of(
    activity: Activity, shape: Shape, gpu: Gpu | None, imports: float, feeding: Feeding
) -> Schedule:
    """`imports` is the time before the program's first line, and after its last."""
    run = _Run(activity, shape, gpu)
    size = samples_in_a_lap(activity, shape) * activity.replicas
    samples, batches = epoch_length(activity, shape, size)
    batch, around = run.batch(size, feeding), run.around_the_stages(imports)
    found = Schedule(around + run.once(), batch, run.epoch(), size, samples, batches, shape.rounds)
    found = replace(found, notes=run.notes(batch))
    if activity.epochs and batches and activity.shortened:
        return run.as_announced(found, activity.epochs, batches)
    return replace(found, written=run.summed(batch, around))


class _Run:
    def __init__(self, activity: Activity, shape: Shape, gpu: Gpu | None) -> None:
        self._activity, self._shape, self._gpu = activity, shape, gpu
        self._spread = _spread(activity, gpu)
        self._in_stages = no_times()
        for stage in shape.stages:
            self._in_stages = plus(self._in_stages, stage.times)
        # First iterations take more than their share: workers start in each pass, and the rest
        # is warm-up.
        self._opening = self._parts(
            plus(shape.steps.times, shape.steps.lap, -shape.steps.iterations)
        )

    def batch(self, size: int, feeding: Feeding) -> Parts:
        seen, loader = self._parts(self._shape.steps.lap), self._shape.loader
        step, workers = seen.without("input"), loader.workers if loader else 0
        if rate := feeding.samples_per_second:
            loading = Seconds.measured(size / rate)
            return step + Parts(input=loading.beyond(step.total) if workers else loading)
        if not (loader and workers and (feed := pipeline.feed_of(self._activity, loader))):
            return seen
        both = pipeline.fed(step.total, feed, workers, self._activity.cores, feeding.cpus)
        as_seen = seen["input"] if self._gpu is None and feeding.cpus is None else Seconds()
        return step + Parts(input=both.beyond(step.total).at_least(as_seen))

    def epoch(self) -> Parts:
        """Besides its batches."""
        steps, outer = self._shape.steps, self._shape.outer
        ran = max(outer.ran if outer else steps.passes, 1)
        found = Parts(input=self._opening["input"]) * (1 / ran)
        if outer is not None:
            around = plus(outer.times, steps.times, -outer.iterations / ran)
            found += self._parts(around) * (1 / outer.iterations)
        return found

    def once(self) -> Parts:
        """Warming up, the other stages of training, and what lies between rounds."""
        shape = self._shape
        planned = shape.rounds / max(shape.outer.passes, 1) if shape.outer else 1
        others = self._parts(plus(self._in_stages, shape.whole.times, -planned))
        return others + Parts(startup=self._opening.without("input").total)

    def around_the_stages(self, imports: float) -> Parts:
        activity = self._activity
        began = min(stage.began for stage in self._shape.stages)
        startup = Seconds.measured(imports + began)
        if self._gpu is not None:
            startup += _STARTING_CUDA + _MAKING_A_PARAMETER * activity.parameters
            startup += _COMPILING_AN_OPERATOR * activity.compiled_calls
        after = sum(activity.times) - began - sum(self._in_stages)
        return Parts(startup=startup, finish=Seconds.measured(after))

    def summed(self, batch: Parts, around: Parts) -> Written | None:
        """None if nothing says where training ends."""
        activity, steps, batches = self._activity, self._shape.steps, self._shape.batches
        loops = [p for p in activity.loops if p.trains == steps.trains and not p.is_drawn_from]
        if not steps.site or any(loop.is_open_ended or loop.is_unfinished for loop in loops):
            return None
        found = self._parts(self._in_stages)
        others = found["input"].beyond(self._parts(steps.lap)["input"] * batches)
        found["input"] = others + batch["input"] * batches
        return Written(around + found, batches, is_summed=True)

    def as_announced(self, found: Schedule, epochs: float, batches: int) -> Schedule:
        """A trainer library says how often it evaluates and saves, which thinning would blur."""
        activity, batch, epoch = self._activity, found.batch, found.epoch
        scoring = [p for p in activity.loops if p.kind == "loader" and not p.trains and p.parent]
        by_data = {(p.samples, p.batch_size): self._evaluation(p) for p in scoring}
        saved = self._parts(plus(activity.times, activity.skipped_times, -1))["saving"]
        for name, count, one in (
            ("validation", activity.evaluations, sum(by_data.values(), Seconds())),
            ("saving", activity.saves, saved * (1 / max(activity.saves_seen, 1))),
        ):
            if count is None:
                continue
            replaced = (name, VALIDATION_HOST) if name == "validation" else (name,)
            batch, epoch = batch.without(*replaced), epoch.without(*replaced)
            if count == math.ceil(epochs):
                epoch[name] = one
            else:
                batch[name] = one * (count / (epochs * batches))
        stated = math.ceil(epochs * batches)
        time = found.once + batch * stated + epoch * math.ceil(epochs)
        return replace(found, batch=batch, epoch=epoch, written=Written(time, stated))

    def notes(self, batch: Parts) -> list[str]:
        activity, shape = self._activity, self._shape
        notes = [
            f"Nothing says how long the loop at {loop.site} is, so the plan counts only the "
            f"{loop.ran:,} iterations that were run. Keep time back for it with --reserve."
            for loop in activity.loops
            if loop.is_open_ended and loop not in (shape.steps, shape.outer)
        ]
        if activity.compiled_calls:
            allowance = format_duration(_COMPILING_AN_OPERATOR.likely * activity.compiled_calls)
            notes.append(
                f"Start-up has {allowance} for torch.compile: an allowance, not a measurement."
            )
        beyond = sum(shape.steps.lap[PREDICTED:]) * (self._spread.high - MOST_MARGIN)
        if beyond > _WORTH_SAYING * batch.total.likely:
            notes.append(
                f"At the slow end, the steps could take {self._spread.high:.1f} times as "
                f"long as predicted, and the plan allows {MOST_MARGIN}. Keep time back with "
                "--reserve if the limit is strict."
            )
        return notes

    def _evaluation(self, loader: Loop) -> Seconds:
        return self._parts(loader.lap).total * (loader.length or loader.ran)

    def _parts(self, times: Times) -> Parts:
        found, spread = Parts(), replace(self._spread, high=min(self._spread.high, MOST_MARGIN))
        for (part, basis), seconds in zip(SLOTS, times, strict=True):
            if basis == "predicted":
                found[part] += spread * max(seconds, 0)
            else:
                is_host = self._gpu is not None and part == "validation"
                found[VALIDATION_HOST if is_host else part] += Seconds.measured(seconds)
        return found


def _spread(activity: Activity, gpu: Gpu | None) -> Seconds:
    """The range of one predicted second."""
    step = gpu and step_time(activity, gpu)
    if not step or not (seconds := step.prediction.seconds):
        return Seconds(1, 1, 1)
    return Seconds(step.prediction.low / seconds, 1, step.prediction.high / seconds)
