"""Divides a recorded run into what happens once, in each epoch and for each batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainprobe.commands.plan.budget import Schedule
from trainprobe.commands.speed import pipeline
from trainprobe.commands.speed.seconds import Parts, Seconds
from trainprobe.gpu.timing.step import step_time
from trainprobe.records.activity import Activity
from trainprobe.records.gpu import Gpu
from trainprobe.records.loops import INPUT, PREDICTED, SLOTS, TRAINING, Loop, Times, no_times, plus
from trainprobe.units import format_duration

# Allowances for what the virtual GPU skips. They are not measurements.
_STARTING_CUDA = Seconds(0.5, 2.0, 4.0)
_MAKING_A_PARAMETER = Seconds(1 / 1e9, 1 / 150e6, 1 / 50e6)  # drawing it, or reading it from disk
_COMPILING_AN_OPERATOR = Seconds(0.02, 0.08, 0.3)  # the low end is for a warm cache
_EPOCH_UPDATES = 2  # a pass with fewer goes over the parts of one step


@dataclass
class Feeding:
    """What is known of the machine that will load the data."""

    cpus: int | None = None
    samples_per_second: float | None = None


@dataclass
class Shape:
    """The loops that matter."""

    steps: Loop  # goes from batch to batch
    loader: Loop | None
    outer: Loop | None  # the loop over epochs, where the program has one

    @property
    def rounds(self) -> int:
        """How often the whole training is repeated."""
        around = (self.outer or self.steps).parent
        return around.iterations if around else 1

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
        return Shape(steps, steps if steps.kind == "loader" else loader, _epochs(steps, activity))
    return Shape(_from_steps(activity), loader, None) if len(activity.steps) > 1 else None


def _epochs(steps: Loop, activity: Activity) -> Loop | None:
    """The outermost loop that goes on with one training. A fold builds a new optimizer."""
    found = steps.parent
    while found and (around := found.parent) and activity.optimizers < around.ran:
        found = around
    return found


def schedule_of(
    activity: Activity, shape: Shape, gpu: Gpu | None, imports: float, feeding: Feeding
) -> Schedule:
    """`imports` is the time before the program's first line, and after its last."""
    steps, outer, spread = shape.steps, shape.outer, _spread(activity, gpu)

    def parts(times: Times) -> Parts:
        found = Parts()
        for (part, basis), seconds in zip(SLOTS, times, strict=True):
            found[part] += (
                spread * max(seconds, 0) if basis == "predicted" else Seconds.measured(seconds)
            )
        return found

    seen = parts(steps.lap)
    size = _samples_in_a_lap(activity, shape) * activity.replicas
    if rate := feeding.samples_per_second:
        batch = _at_a_rate(seen, shape.loader, Seconds.measured(size / rate))
    else:
        batch = _with_workers(seen, shape.loader, activity, gpu, feeding.cpus)
    # First iterations take more than their share. Workers start in each pass; the rest is warm-up.
    opening = parts(plus(steps.times, steps.lap, -steps.iterations))
    ran = max(outer.ran if outer else steps.passes, 1)
    epoch = Parts(input=opening["input"]) * (1 / ran)
    if outer is not None:
        around = plus(outer.times, steps.times, -outer.iterations / ran)
        epoch += parts(around) * (1 / outer.iterations)
    whole = outer or steps
    before = Seconds.measured(imports)
    if gpu is not None:
        before += _STARTING_CUDA + _MAKING_A_PARAMETER * activity.parameters
        before += _COMPILING_AN_OPERATOR * activity.compiled_calls
    startup = before + Seconds.measured(whole.began) + opening.without("input").total
    summed = None
    if _reached_its_end(activity, shape):
        summed = parts(activity.times) + Parts(startup=before)
        waited = summed["input"].beyond(seen["input"] * steps.iterations)
        summed["input"] = waited + batch["input"] * steps.iterations
    samples, batches = _length(activity, shape, size)
    batch, epoch = _as_announced(activity, batch, epoch, batches, parts)
    in_rounds = sum(whole.times) * shape.rounds / max(whole.passes, 1)
    finish = Seconds.measured(sum(activity.times) - whole.began - in_rounds)
    return Schedule(
        startup=startup,
        batch=batch,
        epoch=epoch,
        finish=finish,
        batch_size=size,
        samples=samples,
        batches=batches,
        stated_batches=_stated_batches(activity, shape, batches),
        rounds=shape.rounds,
        summed=summed,
        notes=_notes(activity, shape),
    )


def _reached_its_end(activity: Activity, shape: Shape) -> bool:
    """Whether the run's clock counted everything. A thinned trainer's jumps are not counted."""
    is_cut_short = any(loop.is_open_ended or loop.is_unfinished for loop in activity.loops)
    return bool(shape.steps.site) and not (is_cut_short or (activity.epochs and activity.shortened))


def _spread(activity: Activity, gpu: Gpu | None) -> Seconds:
    """The range of one predicted second."""
    step = gpu and step_time(activity, gpu)
    if not step or not (seconds := step.prediction.seconds):
        return Seconds(1, 1, 1)
    return Seconds(step.prediction.low / seconds, 1, step.prediction.high / seconds)


def _at_a_rate(batch: Parts, loader: Loop | None, loading: Seconds) -> Parts:
    step = batch.without("input")
    return step + Parts(input=loading.beyond(step.total) if loader and loader.workers else loading)


def _with_workers(
    batch: Parts, loader: Loop | None, activity: Activity, gpu: Gpu | None, cpus: int | None
) -> Parts:
    if not (loader and loader.workers and (feed := pipeline.feed_of(activity, loader))):
        return batch
    step = batch.without("input").total
    both = pipeline.fed(step, feed, loader.workers, activity.cores, cpus)
    as_seen = batch["input"] if gpu is None and cpus is None else Seconds()
    return batch.without("input") + Parts(input=both.beyond(step).at_least(as_seen))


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


def _as_announced(
    activity: Activity,
    batch: Parts,
    epoch: Parts,
    batches: int | None,
    parts: Callable[[Times], Parts],
) -> tuple[Parts, Parts]:
    """A trainer library says how often it evaluates and saves, which thinning would blur."""
    if not (activity.epochs and batches and activity.shortened):
        return batch, epoch
    scoring = [p for p in activity.loops if p.kind == "loader" and not p.trains and p.parent]
    by_data = {(p.samples, p.batch_size): parts(p.lap).total * (p.length or p.ran) for p in scoring}
    saved = parts(plus(activity.times, activity.skipped_times, -1))["saving"]
    for name, count, one in (
        ("validation", activity.evaluations, sum(by_data.values(), Seconds())),
        ("saving", activity.saves, saved * (1 / max(activity.saves_seen, 1))),
    ):
        if count is None:
            continue
        batch, epoch = batch.without(name), epoch.without(name)
        if count == math.ceil(activity.epochs):
            epoch[name] = one
        else:
            batch[name] = one * (count / (activity.epochs * batches))
    return batch, epoch


def _samples_in_a_lap(activity: Activity, shape: Shape) -> int:
    steps, loader = shape.steps, shape.loader
    size = (loader and loader.batch_size) or activity.batch_size or 1
    if steps.kind == "loader":
        return size
    # Accumulation draws a batch for each backward pass; two optimizers share one.
    return size * max(round(steps.backwards / max(steps.ran, steps.updates, 1)), 1)


def _length(activity: Activity, shape: Shape, size: int) -> tuple[int | None, int | None]:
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


def _stated_batches(activity: Activity, shape: Shape, batches: int | None) -> int | None:
    """Iterations in the whole run, as the program is written."""
    loops = [loop for loop in (shape.steps, shape.outer) if loop]
    if activity.epochs and batches:
        return math.ceil(activity.epochs * batches)
    if shape.steps.site is None or any(p.is_open_ended or p.is_unfinished for p in loops):
        return None
    return shape.outer.iterations * batches if shape.outer and batches else shape.steps.iterations


def _notes(activity: Activity, shape: Shape) -> list[str]:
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
    if shape.outer is not None and (rounds := shape.outer.parent) is not None:
        notes.append(
            f"The loop at {rounds.site} repeats the training {shape.rounds:,} times, and each "
            "round is counted with all the epochs."
        )
    whole = shape.outer or shape.steps
    is_nested = shape.outer not in (None, shape.steps.parent)
    stages = [p for p in activity.loops if p.trains and p.parent is whole.parent and p.site]
    if is_nested or len([p for p in stages if not p.is_drawn_from]) > 1:
        notes.append(
            f"The plan counts iterations of the loop at {whole.site}. To plan another setting, "
            "mark it with {epochs} or {steps}, as in --set EPOCHS={epochs}."
        )
    return notes
