"""Finds the loops of a recorded run that a plan without a mark makes longer or shorter."""

import math
from dataclasses import dataclass
from itertools import pairwise

from trainprobe.commands.speed import pipeline
from trainprobe.records.activity import Activity
from trainprobe.records.loops import INPUT, PREDICTED, TRAINING, Loop, Position, no_times, plus

_EPOCH_UPDATES = 2  # a pass with fewer goes over the parts of one step
_UNEVEN = 0.08  # of the time in all epochs, by which the first half may be early or late
_WARM_UP = 5.0  # seconds


@dataclass
class Shape:
    steps: Loop  # goes from batch to batch
    loader: Loop | None
    outer: Loop | None  # the loop over epochs, where the program has one
    stages: list[Loop]  # the outermost loops, of which one holds these

    @property
    def whole(self) -> Loop:
        """The loop whose iterations are planned."""
        return self.outer or self.steps

    @property
    def rounds(self) -> int:
        """How often the whole training is repeated."""
        return self.whole.parent.iterations if self.whole.parent else 1

    @property
    def batches(self) -> int:
        """In the whole run, with those of the epochs and rounds that were skipped."""
        count, around = float(self.steps.iterations), self.steps.parent
        while around is not None:
            count, around = count * around.iterations / max(around.ran, 1), around.parent
        return round(count)

    @property
    def counts_steps(self) -> bool:
        """Whether the loop's length is the whole run's, and not an epoch's."""
        return self.steps.kind != "loader" and self.outer is None


def shape_of(activity: Activity) -> Shape | None:
    """None if the program did not take two steps."""
    loader, trains = pipeline.main_loader(activity), bool(activity.backwards)
    loops = [p for p in activity.loops if p.trains == trains and not p.is_drawn_from]
    several = [p for p in loops if p.kind == "loader" or p.updates >= _EPOCH_UPDATES * p.passes]
    candidates = several if trains else loops
    innermost = [p for p in candidates if not any(other.parent is p for other in candidates)]
    if steps := max(innermost, key=lambda loop: sum(loop.times), default=None):
        loader = steps if steps.kind == "loader" else loader
        return Shape(steps, loader, _epochs(steps, activity), [p for p in loops if not p.parent])
    if len(activity.steps) < 2:
        return None
    steps = _from_steps(activity)
    return Shape(steps, loader, None, [steps])


def is_ambiguous(activity: Activity, shape: Shape) -> bool:
    """Whether the program's own number of epochs could mean something else than the plan's."""
    beside = [p for p in activity.loops if p.parent is shape.whole.parent and p.trains and p.site]
    is_nested = shape.outer not in (None, shape.steps.parent)
    is_repeated = shape.outer is not None and shape.outer.passes > shape.rounds
    has_stages = sum(not loop.is_drawn_from for loop in beside) > 1
    return is_nested or is_repeated or has_stages or _is_uneven(activity, shape)


def _is_uneven(activity: Activity, shape: Shape) -> bool:
    """Whether later epochs cost more or less, as when images grow or layers are unfrozen."""
    if shape.outer is None or shape.outer.parent or activity.epochs or shape.outer.iterations < 2:
        return False
    outer, epochs = shape.outer, shape.outer.iterations
    share = epochs // 2 / epochs
    step, seconds = share * activity.position.step, sum(outer.times)
    for (start, a), (end, b) in pairwise([(outer.began, Position()), *activity.milestones]):
        if a.step <= step < b.step:
            reached = start + (end - start) * (step - a.step) / (b.step - a.step)
            return abs(reached - outer.began - share * seconds) > max(_UNEVEN * seconds, _WARM_UP)
    return False


def _epochs(steps: Loop, activity: Activity) -> Loop | None:
    """The outermost loop that goes on with one training. A fold builds a new optimizer."""
    found = steps.parent
    while found and (around := found.parent) and activity.optimizers < around.ran:
        found = around
    return found


def _from_steps(activity: Activity) -> Loop:
    """Stands for a library's own loop, or the built-in one."""
    steps = activity.steps[len(activity.steps) > 2 :]
    count, first, last = len(steps) - 1, steps[0], steps[-1]
    waited = (last.waited - first.waited) / count
    lap = no_times()
    lap[PREDICTED + TRAINING if activity.operators else TRAINING] = (
        last.clock - first.clock
    ) / count - waited
    lap[INPUT] = waited
    loop = Loop("for", None, passes=1, ran=len(activity.steps), lap=lap)
    loop.updates, loop.backwards = activity.updates, activity.backwards
    loop.times = plus(no_times(), lap, loop.ran)
    loop.began = max(activity.steps[-1].clock - sum(loop.times), 0)
    return loop


def samples_in_a_lap(activity: Activity, shape: Shape) -> int:
    steps, loader = shape.steps, shape.loader
    size = (loader and loader.batch_size) or activity.batch_size or 1
    if steps.kind == "loader":
        return size
    # Accumulation draws a batch for each backward pass; two optimizers share one.
    return size * max(round(steps.backwards / max(steps.ran, steps.updates, 1)), 1)


def epoch_length(activity: Activity, shape: Shape, size: int) -> tuple[int | None, int | None]:
    """The samples in an epoch, and its iterations."""
    steps, loader = shape.steps, shape.loader
    if shape.counts_steps:
        samples = activity.samples or (loader and loader.length and loader.samples) or None
        return samples, samples and math.ceil(samples / size)
    ran_out = not (steps.is_open_ended or steps.is_unfinished)
    epochs = max(shape.outer.ran, 1) if shape.outer else steps.passes
    batches = round(steps.iterations / epochs) if ran_out and not activity.epochs else steps.length
    if not batches:
        return None, None
    whole = steps.samples and batches in (steps.samples // size, math.ceil(steps.samples / size))
    return steps.samples if whole else batches * size, batches  # a sampler may take only a part
