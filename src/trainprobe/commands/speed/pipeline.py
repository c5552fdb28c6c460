"""Whether the data loader or the device sets the pace."""

from dataclasses import replace

from trainprobe.commands.speed.seconds import Seconds
from trainprobe.records.activity import Activity
from trainprobe.records.loops import INPUT, Feed, Loop
from trainprobe.records.notices import Notice
from trainprobe.records.results import Fit, InputPipeline
from trainprobe.units import format_duration

_SATURATED = 0.75  # of the cores; workers that keep fewer busy are waiting for something else
_WORTH_SAYING = 0.8  # the share of the time that the device works, below which to warn


def main_loader(activity: Activity) -> Loop | None:
    """The loader that feeds most of the training, or else of the inference."""
    trains = bool(activity.backwards)
    passes = [p for p in activity.loops if p.kind == "loader" and p.trains == trains]
    return max(passes, key=lambda loop: loop.iterations, default=None)


def feed_of(activity: Activity, loader: Loop) -> Feed | None:
    alike = (p for p in activity.loops if (p.site, p.samples) == (loader.site, loader.samples))
    return loader.feed or next((p.feed for p in alike if p.feed), None)


def scaled(feed: Feed, workers: int, cores: int, cpus: int) -> float:
    """Seconds for each batch on `cpus` cores as fast as the `cores` that were measured."""
    if cpus == cores:
        return feed.batch_seconds
    if workers > cores and feed.busy >= _SATURATED * cores:
        return feed.batch_seconds * cores / min(workers, cpus)
    return feed.batch_seconds * max(feed.busy / cpus, 1)


def fed(step: Seconds, feed: Feed, workers: int, cores: int, cpus: int | None) -> Seconds:
    """Workers run beside the step. At the slow end, its thread keeps a core from them."""
    loading = Seconds.measured(scaled(feed, workers, cores, cpus or cores))
    shared = (feed.batch_seconds * feed.busy + step.high) / (cpus or cores)
    return step.at_least(loading).at_least(Seconds(high=shared))


def sample_rate(activity: Activity, batches: int, seconds: float) -> float | None:
    """Samples a second on all ranks, if each takes `batches` in that time."""
    size = activity.batch_size
    return size * activity.replicas * batches / seconds if size else None


def with_input(fit: Fit, activity: Activity, cpus: int | None) -> Fit:
    """Needs the fit's step time."""
    loader = main_loader(activity)
    size = fit.global_batch_size or activity.batch_size
    if loader is None or not (fit.samples_per_second and size):
        return fit
    if fit.generation and not activity.backwards:  # a step is then one token, not one batch
        return fit
    step = size / fit.samples_per_second
    if not loader.workers:
        seconds = loader.wait
    elif feed := feed_of(activity, loader):
        seconds = scaled(feed, loader.workers, activity.cores, cpus or activity.cores)
    else:
        return fit
    if not seconds:
        return fit
    # Without workers it still loads while the device works, unless the program waits for that.
    overlaps = loader.workers or (
        fit.basis == "simulated" and seconds - loader.lap[INPUT] > min(seconds, step) / 2
    )
    both = max(seconds, step) if overlaps else seconds + step
    found = InputPipeline(
        batch_seconds=seconds,
        workers=loader.workers,
        cpus=cpus or activity.cores,
        basis="measured" if cpus in (None, activity.cores) else "estimated",
        sets_pace=seconds > step,
        samples_per_second=size / both,
    )
    if step / both < _WORTH_SAYING:
        fit = fit.warned(Notice("input", _advice(fit, found, loader, step / both)))
    return replace(fit, input=found)


def _advice(fit: Fit, found: InputPipeline, loader: Loop, busy: float) -> str:
    subject = "The data loader" + (f" at {loader.site}" if loader.site else "")
    effect = "sets the pace" if found.sets_pace else "slows training"
    if not found.workers:
        cure = "It has no workers; set num_workers."
    elif found.workers < found.cpus:
        cure = f"Raise num_workers from {found.workers}, as there are {found.cpus} cores."
    else:
        cure = "It needs more cores, or less work for each sample."
    return (
        f"{subject} {effect} on {fit.gpu}: it takes {format_duration(found.batch_seconds)} for "
        f"a batch ({found.basis}), so the device works {busy:.0%} of the time. {cure}"
    )
