"""Divides a recorded run into what happens once, in each epoch and for each batch."""

import math
from dataclasses import dataclass
from itertools import pairwise

from trainprobe.commands.plan.budget import Schedule
from trainprobe.commands.plan.stretches import Stretches, end_of
from trainprobe.commands.speed.pipeline import main_loader
from trainprobe.commands.speed.seconds import Parts, Seconds, mean, summed
from trainprobe.records.activity import Activity, Lap, Loop, Reading
from trainprobe.records.gpu import Gpu

# Allowances for what the virtual GPU skips. They are not measurements.
_STARTING_CUDA = Seconds(0.5, 2.0, 4.0)
_MAKING_A_PARAMETER = Seconds(1 / 1e9, 1 / 150e6, 1 / 50e6)  # drawing it, or reading it from disk
_EPOCH_UPDATES = 3  # a loop with fewer goes over the parts of one step


@dataclass
class Shape:
    """The loops that matter."""

    passes: list[Loop]  # of the loop that goes from batch to batch
    loader: Loop | None
    outer: Loop | None  # the loop over epochs, where the program's own code has one

    @property
    def counts_steps(self) -> bool:
        """Whether the loop's length is the whole run's, and not an epoch's."""
        return self.passes[0].kind != "loader" and self.outer is None


def shape_of(activity: Activity) -> Shape | None:
    """None if the program did not take two steps."""
    loader = main_loader(activity)
    counters = _counting_loops(activity)
    if loader is None:
        first = max(counters, key=lambda loop: loop.length or len(loop.laps), default=None)
    else:
        first = next((loop for loop in counters if _draws_from(loop, loader)), loader)
    if first is None:
        return Shape([_from_steps(activity)], None, None) if len(activity.steps) > 1 else None
    key = (first.kind, first.site, first.source, first.parent, first.trains)
    passes = [p for p in activity.loops if (p.kind, p.site, p.source, p.parent, p.trains) == key]
    outer = None if first.parent is None else activity.loops[first.parent]
    return Shape([loop for loop in passes if loop.laps], loader, outer)


def schedule_of(
    activity: Activity, shape: Shape, gpu: Gpu | None, imports: float, cpus: int | None
) -> Schedule:
    """`imports` is the time before the program's first line, and after its last."""
    replay, first = Stretches(activity, gpu, cpus), shape.passes[0]
    pace = replay.pace(shape.passes, shape.loader)
    openings = [replay.opening(loop, pace) for loop in shape.passes]
    # Workers start in every epoch. The rest of the first opening is warm-up.
    opening = mean(openings[1:]) if openings[1:] else Parts(input=openings[0]["input"])
    rest, finish = _around_passes(replay, shape)
    startup = Seconds.measured(imports) + openings[0].beyond(opening).total
    startup += replay.between(Reading(), first.begin).total
    if gpu is not None:
        startup += _STARTING_CUDA + _MAKING_A_PARAMETER * activity.parameters
    batch = pace.without("other") + Parts(training=pace["other"]) + replay.occasional(first)
    size = _samples_in_a_lap(activity, shape) * activity.replicas
    samples, batches = _length(activity, shape, size)
    batch, rest = _as_announced(replay, shape, batch, rest, batches)
    return Schedule(
        startup=startup,
        batch=batch,
        epoch=opening + rest,
        finish=finish.total,
        batch_size=size,
        samples=samples,
        batches=batches,
        stated_batches=_stated_batches(activity, shape, batches),
        notes=_notes(replay, shape),
    )


def _counting_loops(activity: Activity) -> list[Loop]:
    """The program's own innermost loops over steps."""
    trains = bool(activity.backwards)
    loops = [p for p in activity.loops if p.kind == "for" and p.trains == trains and p.laps]
    several = [p for p in loops if p.laps[-1].updates - p.laps[0].updates >= _EPOCH_UPDATES - 1]
    if trains and not several:
        return [loop for loop in loops if loop.parent is None]
    parents = {loop.parent for loop in several or loops}
    outer = [id(loop) for index, loop in enumerate(activity.loops) if index in parents]
    return [loop for loop in several or loops if id(loop) not in outer]


def _draws_from(counter: Loop, loader: Loop) -> bool:
    """As in `for step in range(n): batch = next(batches)`."""
    begin, end = loader.begin.clock, end_of(loader).clock
    shared = sum(begin < lap.reading.clock < end for lap in counter.laps)
    return shared > 1 and counter.begin.clock < loader.laps[0].reading.clock < end_of(counter).clock


def _from_steps(activity: Activity) -> Loop:
    """Stands for a `while` loop, or for a library's."""
    laps = [Lap(reading, count + 1, 0.0) for count, reading in enumerate(activity.steps)]
    begin = activity.spans[0].end
    return Loop("steps", None, None, begin, laps=laps, in_order=len(laps), begin=begin)


def _around_passes(replay: Stretches, shape: Shape) -> tuple[Parts, Parts]:
    """What an epoch holds besides its batches, and what follows the last epoch."""
    if shape.outer is not None:
        return _within_epochs(replay, shape, shape.outer)
    passes = shape.passes
    gaps = [replay.between(end_of(a), b.begin, steps=False) for a, b in pairwise(passes)]
    tail = replay.between(end_of(passes[-1]), replay.end, steps=False)
    if shape.counts_steps:
        return Parts(), tail
    rest = _usual(gaps) if gaps else tail.without("other", "training")
    return rest, tail.beyond(rest)


def _within_epochs(replay: Stretches, shape: Shape, outer: Loop) -> tuple[Parts, Parts]:
    def rest(begin: Reading, end: Reading) -> Parts | None:
        inside = (p for p in shape.passes if begin.clock <= p.begin.clock < end.clock)
        if (loop := next(inside, None)) is None:
            return None
        before = replay.between(begin, loop.begin)
        if loop is shape.passes[0]:  # a trainer library sets itself up here
            before = before.without("other")
        return before + replay.between(end_of(loop), end, steps=False)

    ends = [lap.reading for lap in outer.laps[: outer.in_order]] or [outer.end or replay.end]
    seen = [found for a, b in pairwise([outer.begin, *ends]) if (found := rest(a, b)) is not None]
    usual = _usual(seen)
    occasional = summed(
        found.beyond(usual) * visit.share
        for visit in outer.visits
        if visit.share and (found := rest(visit.begin, visit.end))
    )
    return usual + occasional, replay.between(outer.end or replay.end, replay.end)


def _usual(epochs: list[Parts]) -> Parts:
    """The first epoch warms up. Saving is often for improvements, which any epoch may bring."""
    usual = mean(epochs[1:] or epochs)
    for epoch in epochs:
        usual["saving"] = usual["saving"].at_least(epoch["saving"])
    return usual


def _as_announced(
    replay: Stretches, shape: Shape, batch: Parts, epoch: Parts, batches: int | None
) -> tuple[Parts, Parts]:
    """A trainer library is hurried to its evaluations and saves, and says how many are real."""
    activity, outer = replay.activity, shape.outer
    if not (activity.epochs and batches and outer):
        return batch, epoch
    begin, end = shape.passes[0].laps[0].reading, outer.end or replay.end
    scored = {
        loop.source: loop
        for loop in activity.loops
        if loop.laps and not loop.trains and begin.clock < loop.begin.clock < end.clock
    }
    saves = {s.update for s in activity.spans if s.phase == "saving" and s.end.clock <= end.clock}
    saving = replay.as_run(outer.begin, end)["saving"] * (1 / (len(saves) or 1))
    for name, count, one in (
        ("validation", activity.evaluations, summed(map(replay.whole, scored.values())).total),
        ("saving", activity.saves, saving),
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
    first, loader = shape.passes[0], shape.loader
    size = (loader and loader.batch_size) or activity.batch_size or 1
    if first.kind == "loader" or len(first.laps) < 2:
        return size
    begin, end = first.laps[0].reading.clock, first.laps[-1].reading.clock
    inside = [span for span in activity.spans if begin < span.end.clock <= end]
    updates = first.laps[-1].updates - first.laps[0].updates
    passes = sum(span.phase == "backward" for span in inside)
    # Accumulation draws a batch for each backward pass; two optimizers share one.
    return size * max(round(passes / max(len(first.laps) - 1, updates)), 1)


def _length(activity: Activity, shape: Shape, size: int) -> tuple[int | None, int | None]:
    """The samples in an epoch, and its iterations."""
    first, loader = shape.passes[0], shape.loader
    if shape.counts_steps:
        samples = activity.samples or (loader and loader.length and loader.samples) or None
        return samples, samples and math.ceil(samples / size)
    ran_out = first.kind == "for" and not first.cut and len(shape.passes) > 1
    batches = first.length or (len(first.laps) if ran_out else None)
    if batches is None:
        return None, None
    whole = first.samples and batches in (first.samples // size, math.ceil(first.samples / size))
    return first.samples if whole else batches * size, batches  # a sampler may take only a part


def _stated_batches(activity: Activity, shape: Shape, batches: int | None) -> int | None:
    """Iterations in the whole run, as the program is written."""
    if shape.counts_steps:
        return shape.passes[0].length
    epochs = activity.epochs or (shape.outer and shape.outer.length)
    return math.ceil(epochs * batches) if epochs and batches else None


def _notes(replay: Stretches, shape: Shape) -> list[str]:
    notes = [
        f"Nothing says how long the loop at {loop.site} is, so the plan counts only the "
        f"{len(loop.laps)} iterations that were run. Keep time back for it with --reserve."
        for loop in {loop.site: loop for loop in replay.cut_short}.values()
    ]
    if shape.outer is not None and shape.outer.parent is not None:
        site = replay.activity.loops[shape.outer.parent].site
        notes.append(f"The loop at {site} repeats the training; the epochs are for all its rounds.")
    return notes
