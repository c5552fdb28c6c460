"""The measured step time in an answer from a real device."""

import statistics
from dataclasses import replace
from itertools import pairwise

from trainprobe.commands.speed.pipeline import main_loader, sample_rate
from trainprobe.gpu.timing.step import step_windows
from trainprobe.records.activity import Activity, Reading
from trainprobe.records.notices import Notice
from trainprobe.records.results import Fit
from trainprobe.ties import quartiles

_ENOUGH = 3  # steps; with more, the earliest is dropped as warm-up too
_NOISY = 0.25  # the interquartile range, as a share of the median


def with_measured_step(fit: Fit, activity: Activity, is_job: bool) -> Fit:
    times, batches = step_times(activity, is_job)
    if not times:
        return fit
    median, (low, _, high) = statistics.median(times), quartiles(times)
    if len(activity.steps) < 2:
        fit = fit.warned(Notice("time", "Only one step ran, so its time includes the warm-up."))
    elif high - low > _NOISY * median:
        text = f"The {len(times)} timed steps differ widely. Is something else using the machine?"
        fit = fit.warned(Notice("time", text))
    rate = sample_rate(activity, batches, median)
    return replace(
        fit, step_seconds=median, step_range_seconds=(low, high), samples_per_second=rate
    )


def step_times(activity: Activity, is_job: bool) -> tuple[list[float], int]:
    """The time of each step after the first, without waiting for data, and the batches in one."""
    if not activity.backwards:
        times, batches = [_working(a, b) for a, b in pairwise(activity.steps)], 1
    else:
        # Without a loader, what a script does between steps is make its data.
        fed = is_job or main_loader(activity) is not None
        windows = step_windows(activity)
        inside = ([activity.spans[i] for i in window.spans] for window in windows)
        kept = [[span for span in spans if fed or span.phase != "inputs"] for spans in inside]
        times = [sum(_working(span.begin, span.end) for span in spans) for spans in kept]
        batches = statistics.mode(window.batches for window in windows) if windows else 1
    return [time for time in times[len(times) > _ENOUGH :] if time > 0], batches


def _working(begin: Reading, end: Reading) -> float:
    return (end.clock - begin.clock) - (end.waited - begin.waited)
