"""From the record of a trial to the answer for one GPU."""

from dataclasses import replace

from trainprobe.commands.speed.predicted import with_predicted_step
from trainprobe.commands.verdict import coverage, error, growth
from trainprobe.commands.verdict import peak as peaks
from trainprobe.commands.verdict.peak import Peak
from trainprobe.commands.verdict.timeline import timeline
from trainprobe.records.activity import Activity
from trainprobe.records.notices import Notice
from trainprobe.records.record import Record, activity_of
from trainprobe.records.results import Fit, Growth
from trainprobe.records.trial import Trial
from trainprobe.units import format_size

_ENDLESS = 10**6  # steps; growth that leaves room for as many is only a warning


def is_oom(trial: Trial, record: Record) -> bool:
    """Whether the program ran out of memory and never trained on, however it then ended."""
    if record.ending == "oom":
        return True
    if trial.device in ("cpu", "mps") and record.ending == "host-memory":
        return True
    activity: Activity | None = record.findings
    if activity is None or not activity.failures or record.ending == "unsupported":
        return False
    last = activity.failures[-1]
    if last.phase == "evaluation" and activity.forwards > last.forwards:
        return False
    if activity.optimizers or activity.backwards:
        return activity.updates == last.update
    return activity.forwards == last.forwards


def judge(
    trial: Trial, record: Record, uncapped: Record | None = None, epochs: float | None = None
) -> Fit:
    """`uncapped` is the same trial without a memory limit, after an OOM."""
    activity: Activity | None = record.findings
    fit = Fit(
        gpu=trial.gpu.name if trial.gpu else trial.device or "",
        basis="simulated" if trial.gpu else "measured",
        verdict="unknown",
        capacity_bytes=trial.memory_bytes or (trial.gpu.memory_bytes if trial.gpu else None),
        assumptions=list(record.assumptions),
        traceback=trial.traceback_of(record),
        output=record.output,
    )
    if activity is not None:
        _note_activity(fit, activity)
    if is_oom(trial, record):
        _judge_failure(fit, record, uncapped, epochs)
    elif obstacle := _obstacle(record):
        fit.reason = obstacle
    else:
        assert activity is not None
        fit.verdict = "fits"
        _measure(fit, record, activity, _after_recovery(activity), epochs)
    if trial.gpu and fit.peak_device_bytes:
        return with_predicted_step(fit, activity_of(uncapped or record), trial.gpu)
    return fit


def _note_activity(fit: Fit, activity: Activity) -> None:
    fit.capacity_bytes, fit.updates = activity.capacity, activity.updates
    fit.parameters, fit.batch_size = activity.parameters or None, activity.batch_size
    fit.warnings = list(activity.warnings)
    if activity.others:
        text = f"Other processes hold {format_size(activity.others)}, taken off."
        fit.assumptions.append(Notice("capacity", text))


def _obstacle(record: Record) -> str:
    """Why a run that did not run out of memory still gives no verdict."""
    activity: Activity | None = record.findings
    if record.ending not in ("finished", "stopped") or activity is None:
        failed = record.ending in ("raised", "exited") and not record.is_our_bug
        guessed = failed and activity and activity.guesses
        hint = " It had read values that were only guessed; try --values real." if guessed else ""
        return record.detail + hint
    if not any(span.end.peak_allocated for span in activity.spans):
        return "The program never put a tensor on the device. Check how it chooses its device."
    if not (activity.forwards or activity.backwards) and (activity.optimizers or activity.loaded):
        return "The program ended before it ran its model on the device."
    cut_short = activity.shortened or record.ending == "stopped"
    if cut_short and activity.optimizers and not activity.updates:
        return (
            "The program built an optimizer but never stepped it while it was watched. If it "
            "waits for a warm-up or a full buffer, shorten that with an argument or --set."
        )
    return ""


def _after_recovery(activity: Activity) -> int:
    """The first span to count: that of the first attempt after the last OOM."""
    if not activity.failures:
        return 0
    later = range(activity.failures[-1].span + 1, len(activity.spans))
    attempts = (
        i for i in later if activity.spans[i].phase in ("forward", "evaluation", "backward")
    )
    return next(attempts, len(activity.spans) - 1)


def _judge_failure(fit: Fit, record: Record, uncapped: Record | None, epochs: float | None) -> None:
    activity: Activity | None = record.findings
    fit.reason = record.detail
    if uncapped is not None and not _obstacle(uncapped):
        _note_activity(fit, activity_of(uncapped))
        _measure(fit, uncapped, activity_of(uncapped), 0, epochs)
        fit.covers = f"The figures are from a second run without the limit. {fit.covers}"
        fit.needed_bytes = fit.peak_device_bytes
    elif activity is not None and fit.basis == "measured":
        _measure(fit, record, activity, 0, epochs)
        fit.covers, fit.headroom_bytes = "The figures stop at the failure; it needs more.", None
    elif uncapped is not None:
        text = f"How much it needs is unknown. Without the limit: {_obstacle(uncapped)}"
        fit.warnings.append(Notice("capacity", text))
    fit.verdict = "oom"
    if activity is not None and activity.failures:
        failure = activity.failures[-1]
        fit.oom_line = str(failure.site) if failure.site else None
        fit.peak_phase = fit.peak_phase or peaks.peak_phase(failure.phase)
        when = f"the {failure.phase} phase"
        if failure.phase not in ("setup", "evaluation", "saving"):
            when += f" of step {failure.update + 1}"
        size = f" when it asked for {format_size(failure.tried)}" if failure.tried else ""
        place = f" at {failure.site}" if failure.site else ""
        fit.reason = f"It ran out of memory in {when}{size}{place}."


def _measure(
    fit: Fit, record: Record, activity: Activity, first: int, epochs: float | None
) -> None:
    peak = peaks.find_peak(activity, first)
    live = peaks.live_at_peak(activity, peak)
    fit.breakdown_bytes = peaks.breakdown(activity, peak, live)
    fit.phases = peaks.phase_table(activity, first)
    fit.timeline = timeline(activity)
    fit.largest_modules = peaks.largest_modules(live)
    fit.largest_lines = peaks.largest(live, lambda allocation: str(allocation.site or ""))
    fit.covers = coverage.covers(record, activity)
    fit.not_reached = coverage.not_reached(record, activity)
    fit.warnings += coverage.untaken(record, activity)
    fit.assumptions += coverage.assumptions(activity)
    peak = _with_growth(fit, activity, peak, epochs)
    fit.peak_allocated_bytes, fit.peak_reserved_bytes = peak.allocated, peak.reserved
    fit.peak_device_bytes, fit.peak_phase = peak.device, peak.phase
    fit.headroom_bytes = activity.capacity - peak.device
    simulated = fit.basis == "simulated"
    low, high = error.device_range(activity, peak) if simulated else (peak.device, peak.device)
    fit.peak_device_range_bytes = (low, high)
    if fit.verdict != "fits":
        return
    if peak.allocated + peak.outside > activity.capacity:  # by projection, or on the CPU
        fit.verdict, fit.needed_bytes = "oom", peak.device
        fit.reason = fit.reason or f"It took {format_size(peak.device)}, which is over the limit."
    elif high > activity.capacity:
        fit.verdict = "tight"


def _with_growth(fit: Fit, activity: Activity, peak: Peak, epochs: float | None) -> Peak:
    """The peak at the end of the real run. Cached free blocks are assumed to stay as they are."""
    projections = growth.project(activity, activity.capacity - peak.outside, epochs)
    for projection in projections:
        _note_growth(fit, projection.growth, projection.peak_allocated > 1.01 * peak.allocated)
    highest = max(projections, key=lambda projection: projection.peak_allocated, default=None)
    if highest is None or highest.peak_allocated <= peak.allocated:
        return peak
    extra = fit.breakdown_bytes["growth"] = highest.peak_allocated - peak.allocated
    phase = peak.phase if highest.growth.phase == "training" else "evaluation"
    return replace(
        peak, allocated=highest.peak_allocated, reserved=peak.reserved + extra, phase=phase
    )


def _note_growth(fit: Fit, found: Growth, raises_peak: bool) -> None:
    fit.growth.append(found)
    each = format_size(found.bytes_per_iteration)
    text = f"Memory grows by {each} in each {found.phase} iteration"
    text += f" (allocated at {found.line})" if found.line else ""
    lasts = f"runs out after about {found.iterations_that_fit:,}"
    if found.iterations is None:
        if found.iterations_that_fit < _ENDLESS and fit.verdict == "fits":
            fit.verdict = "unknown"
            fit.reason = f"{text} and {lasts}, and nothing says how long the loop is."
        else:
            fit.warnings.append(Notice("growth", f"{text}, and {lasts}."))
    elif found.iterations_that_fit < found.iterations:
        fit.reason = fit.reason or f"{text} and {lasts} of {found.iterations:,}."
        fit.oom_line = fit.oom_line or found.line
    elif raises_peak:
        text += f". The peak includes all {found.iterations:,} of them."
        fit.warnings.append(Notice("growth", text))
