"""What is the largest batch that fits?"""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from trainprobe.commands.batch.description import BatchResult, preview
from trainprobe.commands.options.entry import Caller, entry
from trainprobe.commands.options.setup import TargetLike, Where, check_epochs, make_target
from trainprobe.commands.search import accumulation, reach
from trainprobe.commands.search.limits import Limits
from trainprobe.commands.search.scales import REAL_SHARE
from trainprobe.commands.search.search import IN_TIMEOUT, Search, search
from trainprobe.commands.speed.timed import GLANCE, timed, with_loader_timing
from trainprobe.commands.verdict.assess import about, assess
from trainprobe.commands.verdict.ranks import global_batch
from trainprobe.commands.verdict.ruling import undecided, with_gaps
from trainprobe.errors import UsageError
from trainprobe.records.batch import Batch, SizeTrial
from trainprobe.records.changes import Flag, Size
from trainprobe.records.notices import Notice
from trainprobe.records.results import Fit
from trainprobe.records.trial import Target, Trial
from trainprobe.records.world import World
from trainprobe.runner.runner import Runner
from trainprobe.runner.targets import command_line, shell_line
from trainprobe.units import format_duration, format_size, parse_fraction
from trainprobe.worker.jobs.flags import job_flags


@entry()
def batch(
    caller: Caller,
    where: Where,
    target: TargetLike | Callable[..., Any],
    args: Sequence[object] = (),
    *,
    input_shape: Sequence[int] | None = None,
    tokens: int | None = None,
    objects: int | None = None,
    precision: str | None = None,
    fraction: float | str = 1.0,
    min: int = 1,
    max: int | None = None,
    multiple_of: int = 1,
    effective_batch: int | None = None,
    epochs: float | None = None,
) -> BatchResult:
    """Find the largest size that fits, by running it in another process.

    `target` is a command line with `{batch}` in it, a `Job`, or a live `nn.Module` with the
    `input_shape` of one sample. Its inputs are floats, or integers below `tokens`. `objects` is
    the most that one image of a detection job holds.
    """
    limits = Limits(min, max, multiple_of, parse_fraction(fraction), effective_batch)
    chosen = make_target(_as_job(target, input_shape, tokens, objects), args, where.set)
    for name, value in (("precision", precision), ("objects", objects)):
        if value is not None and chosen.kind != "job":
            raise UsageError(f"{name} is for a Job or a module. Give a script its own arguments.")
        chosen = chosen if value is None else Flag(f"--{name}", value).edit(chosen)
    check_target(chosen, limits, epochs)
    trials = where.trials(chosen)
    with caller.runner() as runner:
        return search_all(runner, trials, limits, epochs, caller)


def check_target(target: Target, limits: Limits, epochs: float | None = None) -> None:
    """Raise UsageError for what is wrong before any run."""
    sample = Size(limits.sizes()[0]).edit(target)
    check_epochs(epochs)
    flags = job_flags(sample)
    if flags and limits.effective and (flags.inference or flags.accumulate > 1):
        raise UsageError(
            "--effective-batch chooses the accumulation of a training run. "
            "Leave out --accumulate and --inference."
        )


def search_all(
    runner: Runner,
    trials: list[Trial],
    limits: Limits,
    epochs: float | None = None,
    caller: Caller | None = None,
) -> BatchResult:
    target, searches = trials[0].target, []
    if len(trials) == 1:  # several would have to wait for each other
        runner.expect(Size(limits.sizes()[0]).apply(trials[0]))
        trials = [with_loader_timing(trials[0], GLANCE)]
    for found in runner.each(lambda trial: _search_ranks(runner, trial, limits, epochs), trials):
        searches.append(found)
        if caller and len(searches) < len(trials):
            caller.preview(preview(answer(found, target, limits)))
    for found in searches:
        if found.size and found.chosen:
            found.assessments[found.size] = timed(runner, found.chosen)
    records = [each.record for found in searches for each in found.assessments.values()]
    answers = [answer(found, target, limits) for found in searches]
    return BatchResult(results=answers, strict=trials[0].options.strict, **about(target, records))


def _search_ranks(runner: Runner, trial: Trial, limits: Limits, epochs: float | None) -> Search:
    """The effective batch is that of all ranks together."""
    if not (limits.effective and trial.world):
        return search(runner, trial, limits, epochs=epochs, is_hasty=True)
    # Ranks that split a layer share their batch, and only a run shows that.
    probe = assess(runner, Size(limits.sizes()[0]).apply(replace(trial, pace=trial.pace.guide())))
    replicas = probe.activity.replicas if probe.record.findings else trial.world.size
    if limits.effective % replicas:
        raise UsageError(
            f"--effective-batch must be a multiple of {replicas}, to go round the ranks."
        )
    each = replace(limits, effective=limits.effective // replicas)
    return search(runner, trial, each, epochs=epochs, is_hasty=True)


def answer(found: Search, target: Target, limits: Limits) -> Batch:
    shown = found.size or found.obstacle or 0
    fit = found.assessments[shown].fit
    result = Batch(**vars(fit), limited_by=found.limited_by, limit=_limit(found, limits))
    result.batch_size, result.assumptions = found.size, list(fit.assumptions)
    if fit.world_size:
        activity = found.assessments[shown].activity
        result.global_batch_size = global_batch(found.size, activity)
    for size, each in found.assessments.items():
        note = _objection(found, size) if each.fit.verdict in ("fits", "unknown") else ""
        figures = each.fit.verdict, each.fit.peak_device_bytes
        result.trials.append(SizeTrial(size, *figures, note, each.fit.samples_per_second))
    if fit.basis == "measured" and limits.fraction > REAL_SHARE:
        text = f"Sizes were held to {REAL_SHARE:.0%} of the memory, since real runs vary."
        result.assumptions.append(Notice("capacity", text))
    if found.size is not None:
        _add_use(result, found, target, limits)
    elif found.limited_by in ("error", "no-effect"):
        return undecided(result, result.reason or result.limit)
    return with_gaps(result, ["a larger size may fit too"] * (found.limited_by == "time"))


def cannot_shrink(size: int, fit: Fit) -> str:
    """What the smallest size takes, and what dominates it."""
    parts = fit.breakdown_bytes
    if not (parts and fit.peak_device_bytes):
        return f"at {size}: {fit.reason}"
    largest = sorted(parts, key=parts.__getitem__, reverse=True)[:2]
    shares = " and ".join(f"{k.replace('_', ' ')} ({format_size(parts[k])})" for k in largest)
    takes = "takes" if fit.basis == "simulated" or fit.verdict != "oom" else "takes more than"
    return (
        f"at {size} it {takes} {format_size(fit.peak_device_bytes)}, in the {fit.peak_phase} "
        f"phase. The largest parts are {shares}."
    ) + " That is within the prediction's error of running out." * (fit.verdict == "tight")


def _as_job(target: Any, shape: Sequence[int] | None, tokens: int | None, objects: Any) -> Any:
    torch = sys.modules.get("torch")  # whoever holds a module has imported it
    if torch is None or not isinstance(target, torch.nn.Module):
        if shape is not None or tokens is not None:
            raise UsageError("input_shape and tokens describe the input of a live nn.Module.")
        return target
    if shape is None:
        raise UsageError("Give the shape of one sample, as in input_shape=(3, 224, 224).")
    from trainprobe.worker.jobs.live import job_from_module

    return job_from_module(target, shape, tokens=tokens, detects=objects is not None)


def _add_use(result: Batch, found: Search, target: Target, limits: Limits) -> None:
    """How to use the size, and what it does to the count of updates."""
    size, chosen = found.size, found.chosen
    assert size is not None and chosen is not None
    filled, activity = Size(size).edit(target), chosen.activity
    if limits.effective:
        result.accumulation_steps = steps = limits.effective // (size * activity.replicas)
        result.assumptions += [accumulation.ASSUMPTION] * (steps > 2)
        if target.kind == "job" and steps > 1:
            filled = Flag("--accumulate", steps).edit(filled)
        if samples := reach.data_size(activity, size):
            result.updates_per_epoch = -(-samples // limits.effective)
    result.command_line = _command(filled, chosen.trial.world)
    given = {n: each.fit.batch_size for n, each in found.assessments.items() if each.fit.batch_size}
    follows = any(n == seen for n, seen in given.items()) and len({*given.values()}) > 1
    if follows and given.get(size, size) < size:
        short = f"At {size}, the model was given a batch of only {given[size]}."
        result.warnings = [*result.warnings, Notice("batch", short)]
    if found.limited_by == "error" and found.obstacle:
        result.traceback = found.assessments[found.obstacle].fit.traceback


def _command(target: Target, world: World | None) -> str | None:
    if target.payload is not None:
        return None
    if target.kind in ("job", "notebook"):
        return command_line(target)
    constants = ", ".join(f"{name} = {value}" for name, value in target.settings.items())
    return shell_line(target, world) + (f"  # with {constants}" if constants else "")


def _objection(found: Search, size: int) -> str:
    if size in found.objections:
        return found.objections[size]
    fit = found.assessments[size].fit
    beyond = found.ceiling and size > found.ceiling and found.limited_by != "no-effect"
    if beyond and fit.verdict == "fits":
        return "The model was given less than this."
    return fit.reason


def _limit(found: Search, limits: Limits) -> str:
    cause, stop = found.limited_by, found.obstacle
    if cause == "no-effect":
        sizes = f"{min(found.assessments)} and {max(found.assessments)}"
        return f"The placeholder changes nothing: {sizes} take the same memory. Is it used?"
    if cause == "time" and found.untried:
        size, seconds = found.untried
        return (
            f"Larger sizes were not tried: at {size}, the program's own work on the CPU would take "
            f"over {format_duration(seconds)} in each trial. To go on, pass "
            f"--timeout {math.ceil(2 * IN_TIMEOUT * seconds / 60)}m."
        )
    if stop is None:
        return {
            "dataset": f"The data set has only {found.ceiling} samples.",
            "plateau": f"Beyond {found.ceiling}, the model is given nothing more.",
            "effective-batch": "The whole effective batch fits at once.",
        }.get(cause, "It is the largest size allowed.")
    fit = found.assessments[stop].fit
    if cause in ("error", "dataset"):
        opening = "The size" if found.size else "No size ran. The size"
        why = _objection(found, stop)
        return f"{opening} {stop} failed, and not by running out of memory on the device. {why}"
    share = f" in {limits.fraction * 100:g}% of the memory" * (cause == "fraction")
    if found.size is None:
        return f"Nothing fits{share}: {cannot_shrink(stop, fit)}"
    allowed = limits.sizes()
    is_next = allowed[bisect_right(allowed, found.size)] == stop
    following = "The next size" if is_next else "The next size that was tried"
    if fit.verdict == "tight":
        return f"{following}, {stop}, is within the prediction's error of running out of memory."
    return f"{following}, {stop}, does not fit{share}."
