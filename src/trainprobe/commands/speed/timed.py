"""The times that only a run can give: a real device's step, and the data loader's pace."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from trainprobe.commands.speed.pipeline import feed_of, main_loader, with_input
from trainprobe.commands.speed.stopwatch import with_measured_step
from trainprobe.commands.verdict.assess import Assessment, assess
from trainprobe.errors import UsageError
from trainprobe.records.activity import Activity
from trainprobe.records.changes import Flag
from trainprobe.records.notices import Notice
from trainprobe.records.trial import Observe, TimingOptions, Trial
from trainprobe.runner.runner import Runner

GLANCE = TimingOptions(loader_seconds=0.4, step_seconds=0.4, steps_only=True)

_COUNTING_AN_OPERATOR = 50e-6  # seconds that the tensor tracker adds, at the most
_TOLERATED = 0.02  # of a step
_JOB_STEPS = (8, 100)


def assess_timed(
    runner: Runner, trial: Trial, epochs: float | None = None, cpus: int | None = None
) -> Assessment:
    """Like `assess`, with the measured step and the input pipeline."""
    check_cpus(cpus)
    assessment = assess(runner, with_loader_timing(trial, GLANCE), epochs)
    assessment = timed(runner, assessment, cpus)
    return replace(assessment, trial=assessment.trial.doing(trial.task))  # for trials made from it


def assess_each(
    runner: Runner, trials: Sequence[Trial], epochs: float | None = None, cpus: int | None = None
) -> Iterator[Assessment]:
    """In their order, as they are known. The loader is the same on all cards, and is timed once."""
    if len(trials) > 2:  # the first runs alone
        runner.expect(trials[-1])
    first = assess_timed(runner, trials[0], epochs, cpus)
    yield first

    def other(trial: Trial) -> Assessment:
        if trial.gpu is None or first.timed is None:
            return assess_timed(runner, trial, epochs, cpus)
        found = assess(runner, trial, epochs)
        if found.activity.batch_size != first.timed.batch_size:
            return timed(runner, found, cpus)
        return replace(found, fit=with_input(found.fit, first.timed, cpus))

    yield from runner.each(other, trials[1:])


def check_cpus(cpus: int | None) -> None:
    if cpus is not None and (not isinstance(cpus, int) or cpus < 1):
        raise UsageError("--cpus is the number of cores where the run will be, as in --cpus 2.")


def with_loader_timing(trial: Trial, timing: TimingOptions) -> Trial:
    """Not where batches that are read ahead would count as the device's memory."""
    seconds = 0 if trial.device in ("cpu", "mps") else timing.loader_seconds
    return trial.doing(Observe(TimingOptions(seconds, most_epochs=timing.most_epochs)))


def timed(
    runner: Runner, assessment: Assessment, cpus: int | None = None, timing: TimingOptions = GLANCE
) -> Assessment:
    """The assessment with its times, from one more trial if need be."""
    trial, fit = assessment.trial, assessment.fit
    activity = assessment.record.findings
    ran = assessment.record.ending in ("finished", "stopped")
    if activity is None or not ran or not fit.peak_device_bytes:
        return assessment
    if _needs_another_run(trial, activity, timing):
        again = _timed_trial(trial, activity, timing, fit.verdict == "oom")
        record = runner.run(again, why="to time its steps or its loader")
        if record.ending in ("finished", "stopped") and record.findings and record.findings.steps:
            activity = record.findings
        elif trial.device:
            text = (
                f"The run that times the steps failed, so they were timed while memory was "
                f"counted, and may be too slow. {record.detail}"
            )
            fit = fit.warned(Notice("time", text))
    if trial.device and not trial.world:  # real ranks were timed when they were assessed
        fit = with_measured_step(fit, activity, trial.target.kind == "job")
    return replace(assessment, fit=with_input(fit, activity, cpus), timed=activity)


def _needs_another_run(trial: Trial, activity: Activity, timing: TimingOptions) -> bool:
    if trial.device and trial.world:  # real ranks are started together, and only once
        return False
    loader = main_loader(activity)
    untimed = not (trial.task.timing and trial.task.timing.loader_seconds)
    if untimed and loader and loader.workers and not feed_of(activity, loader):
        return True
    if trial.device is None or len(activity.steps) < 2:
        return False
    if not timing.steps_only:
        return True
    a, b = activity.steps[-2:]
    return (b.operators - a.operators) * _COUNTING_AN_OPERATOR > _TOLERATED * (b.clock - a.clock)


def _timed_trial(trial: Trial, seen: Activity, timing: TimingOptions, too_large: bool) -> Trial:
    if trial.device is None:  # only the loader is still to be timed
        if timing.steps_only:
            return replace(trial.doing(Observe(timing)), capped=not too_large)
        return replace(with_loader_timing(trial, timing), capped=not too_large)
    if trial.target.kind == "job" and len(seen.steps) > 1:
        step = statistics.median(b.clock - a.clock for a, b in pairwise(seen.steps))
        steps = min(max(math.ceil(timing.step_seconds / step), _JOB_STEPS[0]), _JOB_STEPS[1])
        trial = Flag("--steps", steps).apply(trial)
    return trial.doing(Observe(timing))
